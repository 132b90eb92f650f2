"""Stores the token sequences and KV caches of one `PatchedGenerator` chunk, and runs prefill and decoding."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..nn.functional import repeat_kv
from ..nn.sequence_batch import PackedIndex, SequenceBatch
from ..prompts.encoding import Side
from ..prompts.tokenization import Ids
from ..runtime.devices import copy_to_device
from .execution.aligned_view import AlignedCacheView
from .execution.blending import PatchHookBuilder
from .features.hooks import append_hook
from .forward_plan import CacheView, ForwardPlan, HookFn, HookSite, InPlaceCacheView, StopForward
from .interventions import ActivationSource, SingleStagePatch, list_hook_sites
from .job import Job, split_indices_evenly
from .model_runtime import ModelRuntime
lazy from .patched_generation import PatchedGenerator

PADDING_ID = -1  # fills the steps after a stop token
MIN_PREFILL_TOKENS = 64  # a smaller pass is memory-bound, so it is merged with the next start layer's pass
_KV_SITES = {
    "k": "keys",
    "k_input": "keys",
    "v": "values",
    "v_input": "values",
}  # the cache that each site's hook widens
RowCache = dict[HookSite, Tensor]
"""Activations as `[row, pos, ...]`."""


@dataclass
class _Sequences:
    """The clean or corrupt token sequences of a chunk, including generated tokens, and their cached activations."""

    ids: Int[Tensor, "row pos"]
    lengths: Int[Tensor, " row"]
    cache: RowCache

    def append_tokens(
        self, token_ids: Int[Tensor, " row"], is_unfinished: Bool[Tensor, " row"], runtime: ModelRuntime
    ) -> SequenceBatch:
        """Append `token_ids` to the unfinished rows, and return a batch in which finished rows have no active token."""
        self.ids[is_unfinished, self.lengths[is_unfinished]] = token_ids[is_unfinished]
        output_start = self.lengths
        self.lengths = self.lengths + is_unfinished
        active_start = torch.where(is_unfinished, runtime.backend.get_start_index(output_start), self.lengths)
        return SequenceBatch(self.ids, active_start, output_start, self.lengths, runtime.device)


class ChunkDecoder:
    """Generates tokens for one chunk of (variant, prompt) cases, whose rows must be sorted by start layer."""

    def __init__(
        self, generator: PatchedGenerator, variant_indices: Int[Tensor, " row"], pair_indices: Int[Tensor, " row"]
    ) -> None:
        self._generator = generator
        self._runtime = runtime = generator.runtime
        self._variant_indices = variant_indices
        self._pair_indices = pair_indices
        distinct_indices, self._prompt_indices = pair_indices.unique(return_inverse=True)
        self._pairs = [generator.pairs[index] for index in distinct_indices.tolist()]
        self._length = max(pair.length for pair in self._pairs)
        self._row_indices = torch.arange(len(pair_indices), device=runtime.device)
        self._device_prompt_indices = copy_to_device(self._prompt_indices, runtime.device)

        prompts = [pair.clean for pair in self._pairs]
        self._source: _Sequences | None = None
        self._corrupt_sites = generator.get_source_sites(ActivationSource.CORRUPT)
        if self._corrupt_sites:
            corrupt_prompts = [pair.corrupt for pair in self._pairs]
            recording = self._record_prompts(corrupt_prompts, [*generator.kv_sites, *self._corrupt_sites])
            self._source = self._build_sequences(corrupt_prompts, recording)
        self._resampled_cache: RowCache = {}
        if resampled_sites := generator.get_source_sites(ActivationSource.RESAMPLE):
            sources = [generator.source_sampler.sample_source(pair, pair.length) for pair in self._pairs]
            self._resampled_cache = self._record_prompts(sources, resampled_sites)
        history_sites = [list_history_sites(patch) for patch in generator.patches]
        resid_sites = list_hook_sites(runtime.dimensions, ["resid"]) if generator.kv_sites else []
        shared_sites = {*generator.kv_sites, *resid_sites, *(site for sites in history_sites for site in sites)}
        recording = self._record_prompts(prompts, shared_sites)
        self._residuals = {hook_site: recording[hook_site] for hook_site in resid_sites}
        # Each patch has a separate history, because the patches before it can change the activation that it reads.
        self._histories = [self._expand_to_rows(recording, sites) for sites in history_sites]
        self._sequences = self._build_sequences(prompts, {site: recording[site] for site in generator.kv_sites})
        cache = self._sequences.cache
        for site, layer in generator.edited_sites:
            if site in _KV_SITES and (kv_site := HookSite(_KV_SITES[site], layer)) in cache:
                cache[kv_site] = repeat_kv(cache[kv_site], runtime.dimensions.n_heads)

    def generate_tokens(self, job: Job) -> Int[Tensor, "row step"]:
        """Generate until all rows have a stop token or `max_new_tokens` tokens, and report progress to `job`."""
        generator, runtime = self._generator, self._runtime
        token_ids = torch.full((len(self._pair_indices), generator.max_new_tokens), PADDING_ID)
        token_ids[:, 0] = torch.cat(list(self._prefill_rows()))
        self._residuals.clear()
        final_ids = torch.tensor([*generator.stop_ids, PADDING_ID])
        plan = self._build_plan(slice(None), None)
        for step in range(1, generator.max_new_tokens):
            is_unfinished = ~torch.isin(token_ids[:, step - 1], final_ids)
            if not is_unfinished.any():
                break
            if self._source is not None:
                batch = self._source.append_tokens(token_ids[:, step - 1], is_unfinished, runtime)
                self._record_batch(batch, self._corrupt_sites, self._source.cache, has_cached_prefix=True)
            batch = self._sequences.append_tokens(token_ids[:, step - 1], is_unfinished, runtime)
            logits = runtime.backend.run(batch, plan).logits
            pair_indices = self._pair_indices[is_unfinished]
            token_ids[is_unfinished, step] = generator.sampler.select_tokens(logits, pair_indices, step)
            job.advance_progress(len(token_ids) / generator.max_new_tokens)
        return token_ids

    def _prefill_rows(self) -> Iterator[Int[Tensor, " _"]]:
        """Recompute the prompt tokens that the patches change, and yield the first tokens of consecutive rows."""
        ids, lengths = self._sequences.ids, self._sequences.lengths
        is_changed = torch.arange(self._length) >= lengths[:, None] - 1
        for patch in self._generator.patches:
            for mask in patch.masks.values():
                is_changed |= mask.any(2)[self._variant_indices].gather(1, self._get_token_groups(patch))
        active_start = self._runtime.backend.get_start_index(is_changed.byte().argmax(1))
        start_layers = self._generator.start_layers[self._variant_indices].tolist()
        for rows in self._split_rows((lengths - active_start).tolist(), start_layers):
            batch = SequenceBatch(ids[rows], active_start[rows], lengths[rows] - 1, lengths[rows], self._runtime.device)
            logits = self._runtime.backend.run(batch, self._build_plan(rows, start_layers[rows.start])).logits
            yield self._generator.sampler.select_tokens(logits, self._pair_indices[rows], 0)

    def _split_rows(self, token_counts: Sequence[int], start_layers: Sequence[int]) -> Iterator[slice]:
        """Yield row slices that each fit one forward pass, split at `start_layers` changes if large enough."""
        budget = self._generator.budget
        min_tokens = max(self._runtime.min_pass_tokens, MIN_PREFILL_TOKENS)
        start = pass_tokens = pass_bytes = 0
        for row, token_count in enumerate(token_counts):
            row_bytes = self._generator.estimate_pass_bytes(token_count, self._length)
            is_new_layer = start_layers[row] > start_layers[row - 1] and pass_tokens >= min_tokens
            if row > start and (is_new_layer or pass_bytes + row_bytes > budget.size):
                yield slice(start, row)
                start, pass_tokens, pass_bytes = row, 0, 0
            pass_tokens += token_count
            pass_bytes += row_bytes
        yield slice(start, len(token_counts))

    def _build_plan(self, rows: slice, start_layer: int | None) -> ForwardPlan:
        """Build the plan that applies the patches to `rows`, and updates their caches in place."""
        device = self._runtime.device
        variant_indices = self._variant_indices[rows]
        prompt_indices = self._device_prompt_indices[rows]
        hooks: dict[HookSite, list[HookFn]] = defaultdict(list)
        for patch, history in zip(self._generator.patches, self._histories, strict=True):
            masks = {site: mask for site, mask in patch.masks.items() if mask[variant_indices.unique()].any()}
            builder = PatchHookBuilder(
                variant_indices=copy_to_device(variant_indices, device),
                task_indices=copy_to_device(self._pair_indices[rows], device),
                token_groups=copy_to_device(self._get_token_groups(patch)[rows], device),
                source_cache=self._build_source_view(patch, rows),
                base_cache=InPlaceCacheView(_select_rows(history, rows), prompt_indices),
                head_count=self._runtime.dimensions.n_heads,
            )
            for hook_site, hook in builder.build_hooks(replace(patch, masks=masks)).items():
                append_hook(hooks, hook_site, hook)
        # The KV cache has one entry per row, and the residuals have one per prompt.
        base_cache = InPlaceCacheView(_select_rows(self._sequences.cache, rows) | self._residuals, prompt_indices)
        needs_all_tokens = any(patch.needs_all_tokens for patch in self._generator.patches)
        return ForwardPlan(hooks, base_cache, start_layer, output_tokens_only=not needs_all_tokens)

    def _build_source_view(self, patch: SingleStagePatch, rows: slice) -> CacheView | None:
        """Build the view of the activations that `patch` reads for `rows`, or return None if it reads no other run."""
        row_indices = self._row_indices[rows]
        if patch.source_run is ActivationSource.CORPUS_MEAN:
            return self._generator.token_means.build_view()
        if patch.source_run is ActivationSource.RESAMPLE:
            return CacheView(self._resampled_cache, self._device_prompt_indices[rows])
        if patch.source_run is not ActivationSource.CORRUPT:
            return None
        assert self._source is not None
        if all(pair.alignment is None for pair in self._pairs):
            return CacheView(self._source.cache, row_indices)
        forward, backward = (
            self._map_positions(*sides)[rows] for sides in (("clean", "corrupt"), ("corrupt", "clean"))
        )
        return AlignedCacheView(self._source.cache, row_indices, forward, inverse_positions=backward)

    def _map_positions(self, side: Side, target_side: Side) -> Int[Tensor, "row pos"]:
        """Return the aligned position on `target_side` of each position on `side`."""
        maps = pad_sequence([torch.tensor(pair.map_indices(side, target_side)) for pair in self._pairs], True)
        return copy_to_device(maps.clamp_max(self._length - 1)[self._prompt_indices], self._runtime.device)

    def _get_token_groups(self, patch: SingleStagePatch) -> Int[Tensor, "row pos"]:
        if patch.group_table is None:
            return torch.zeros(len(self._pair_indices), self._length, dtype=torch.long)
        return patch.group_table[self._pair_indices, : self._length]

    def _pad_prompts(self, prompts: Sequence[Ids]) -> tuple[Int[Tensor, "prompt pos"], Int[Tensor, " prompt"]]:
        """Return `prompts` padded to the maximum sequence length, and their unpadded lengths."""
        ids = torch.tensor([[*prompt, *[0] * (self._length - len(prompt))] for prompt in prompts])
        return ids, torch.tensor(list(map(len, prompts)))

    def _build_sequences(self, prompts: Sequence[Ids], recording: RowCache) -> _Sequences:
        ids, lengths = (tensor[self._prompt_indices] for tensor in self._pad_prompts(prompts))
        return _Sequences(ids, lengths, self._expand_to_rows(recording, recording))

    def _expand_to_rows(self, recording: RowCache, hook_sites: Collection[HookSite]) -> RowCache:
        """Copy the per-prompt activations in `recording` at `hook_sites` to each prompt's rows."""
        return {site: recording[site].index_select(0, self._device_prompt_indices) for site in hook_sites}

    def _record_prompts(self, prompts: Sequence[Ids], hook_sites: Collection[HookSite]) -> RowCache:
        """Run `prompts` without patches, and return their activations at `hook_sites`."""
        if not hook_sites:
            return {}
        ids, lengths = self._pad_prompts(prompts)
        max_size = self._generator.budget.size // self._generator.estimate_pass_bytes(int(lengths.max()), self._length)
        caches: list[RowCache] = []
        for chunk in split_indices_evenly(max(max_size, 1), list(range(len(ids)))):
            chunk_lengths = lengths[chunk]
            batch = SequenceBatch(ids[chunk], 0 * chunk_lengths, chunk_lengths - 1, chunk_lengths, self._runtime.device)
            caches.append({})
            self._record_batch(batch, hook_sites, caches[-1], has_cached_prefix=False)
        return {site: torch.cat([cache.pop(site) for cache in caches]) for site in hook_sites}

    def _record_batch(
        self, batch: SequenceBatch, hook_sites: Collection[HookSite], cache: RowCache, *, has_cached_prefix: bool
    ) -> None:
        """Run `batch` without patches until the last of `hook_sites`, and write their activations to `cache`."""
        pending_sites = set(hook_sites)

        def record_activation(
            hook_site: HookSite, activation: Float[Tensor, "token ..."], tokens: PackedIndex
        ) -> Tensor:
            if hook_site not in cache:
                cache[hook_site] = activation.new_zeros(*batch.ids.shape, *activation.shape[1:])
            cache[hook_site][tokens.row, tokens.pos] = activation
            pending_sites.discard(hook_site)
            if not pending_sites:
                raise StopForward
            return activation

        hooks = {hook_site: [partial(record_activation, hook_site)] for hook_site in hook_sites}
        base_cache = InPlaceCacheView(cache, self._row_indices) if has_cached_prefix else None
        with suppress(StopForward):
            self._runtime.backend.run(batch, ForwardPlan(hooks, base_cache))


def list_history_sites(patch: SingleStagePatch) -> list[HookSite]:
    """Return the hook sites at which `patch` reads earlier tokens of the patched run."""
    if not patch.reads_base_run:
        return []
    return [HookSite("v", hook_site.layer) if hook_site.site == "link" else hook_site for hook_site in patch.masks]


def _select_rows(cache: RowCache, rows: slice) -> RowCache:
    """Return views of `rows` of the tensors in `cache`."""
    return {hook_site: activations[rows] for hook_site, activations in cache.items()}
