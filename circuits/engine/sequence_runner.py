"""Runs a model on unpaired token sequences. It is the engine's interface for methods that use no prompt pairs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from ..components import Component
from ..metrics.model_output import Readout
from ..nn.functional import upcast
from ..nn.sequence_batch import PackedIndex, SequenceBatch
from .forward_plan import CacheView, ForwardPlan, HookFn, HookSite, StopForward
from .generation import TokenSelector, generate_tokens
from .interventions import list_hook_sites
from .job import Chunk, ChunkFn, Job
from .memory import MemoryBudget, check_free_memory
from .model_runtime import ModelRuntime

TokenIds = Sequence[int]
HookMap = Mapping[HookSite, Sequence[HookFn]]


class SequenceRunner:
    """Runs token sequences under hooks, in batches that fit the memory budget.

    In each method, `cache_key` must hold all inputs that determine the result and are not arguments of that method.
    It enters the digest by which the `Job` is checkpointed and compared across processes.
    """

    def __init__(self, runtime: ModelRuntime) -> None:
        self.runtime = runtime
        self.budget = MemoryBudget(runtime)
        self.model = runtime.model
        self.dimensions = runtime.dimensions
        self.device = runtime.device

    @classmethod
    def from_model(
        cls, model: Any, examples: Iterable[TokenIds], sites: Iterable[str] = (), dictionaries: Any = None
    ) -> SequenceRunner:
        """Validate `model` on `examples`, which must include the longest sequence, and for hooks at `sites`."""
        with torch.inference_mode(False):
            runtime = ModelRuntime(model, examples, dictionaries=dictionaries)
            runtime.check_sites(site for site in sites if runtime.dimensions.get_layers_with_site(site))
        return cls(runtime)

    def run_forward(
        self, sequences: Sequence[TokenIds], hooks: HookMap, output_start: Sequence[int] | None = None
    ) -> Readout:
        """Run `sequences` with `hooks`, and return the output from `output_start` (default: the last token)."""
        batch = SequenceBatch.from_sequences(sequences, self.device, output_start)
        return self.runtime.backend.run(batch, ForwardPlan(hooks))

    def run_to_hook_site(self, last_site: HookSite, sequences: Sequence[TokenIds], hooks: HookMap) -> None:
        """Run one forward pass that stops after the hooks at `last_site`."""

        def stop_forward(activation: Tensor, tokens: PackedIndex) -> Tensor:
            raise StopForward

        with suppress(StopForward):
            self.run_forward(sequences, {**hooks, last_site: [*hooks.get(last_site, ()), stop_forward]})

    @property
    def kv_cache_sites(self) -> list[HookSite]:
        """The hook sites of the backend's KV cache, or an empty list for the hook backend."""
        resume_sites = self.runtime.backend.capabilities.resume_sites
        return list_hook_sites(self.dimensions, [site for site in ("keys", "values") if site in resume_sites])

    def run_last_token_edit(
        self, sequences: Sequence[TokenIds], recording_hooks: HookMap, edited_site: HookSite, edit: HookFn
    ) -> tuple[Readout, Readout]:
        """Return the output at each row's last token, without and with `edit` applied at that token only.

        `recording_hooks` must not change activations. They run once on each unedited token. With a KV cache,
        the edited run recomputes one token per row.
        """
        batch = SequenceBatch.from_sequences(sequences, self.device)
        last_positions = batch.output_start.to(self.device)
        backend = self.runtime.backend
        kv_cache: dict[HookSite, Tensor] = {}

        def record_entries(hook_site: HookSite, entries: Tensor, tokens: PackedIndex) -> Tensor:
            kv_cache[hook_site] = tokens.pad(entries)
            return entries

        def edit_last_token(activation: Tensor, tokens: PackedIndex) -> Tensor:
            is_last = (tokens.pos == last_positions[tokens.row]).view(-1, *[1] * (activation.ndim - 1))
            return torch.where(is_last, edit(activation, tokens), activation)

        cache_hooks = {hook_site: [partial(record_entries, hook_site)] for hook_site in self.kv_cache_sites}
        intact = backend.run(batch, ForwardPlan({**recording_hooks, **cache_hooks}))
        plan = ForwardPlan()
        if kv_cache:
            batch = replace(batch, active_start=batch.output_start)
            plan = ForwardPlan(base_cache=CacheView(kv_cache, torch.arange(len(sequences), device=self.device)))
            # Passes of equal shape have equal rounding errors, which then cancel in their difference.
            intact = backend.run(batch, plan)
        return intact, backend.run(batch, replace(plan, hook_fns={edited_site: [edit_last_token]}))

    def map_sequences(
        self,
        sequences: Sequence[TokenIds],
        compute: ChunkFn,
        label: str | None,
        cache_key: Any = (),
        requires_grad: bool = False,
        hook_sites: Collection[HookSite] = (),
    ) -> Shaped[Tensor, "sequence ..."]:
        """Call `compute` on chunks of indices into `sequences` that each fit one pass, and return its rows in order.

        The memory estimate includes the activations at `hook_sites`. A `label` of None shows no progress bar.
        """
        if requires_grad:
            self.runtime.check_gradients()

        def estimate_bytes(length: int) -> int:
            recording_bytes = self.budget.estimate_recording_bytes(hook_sites, length) if hook_sites else 0
            return recording_bytes + self.budget.estimate_forward_bytes(length, 1, length, requires_grad, hook_sites)

        with torch.inference_mode(False), torch.set_grad_enabled(requires_grad):
            return self._map_sequences_by_length(
                sequences, estimate_bytes, lambda chunk: compute(chunk).detach(), label, (compute, cache_key)
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def map_items[Item](
        self, items: Sequence[Item], compute: Callable[[Item], Tensor], label: str, cache_key: Any
    ) -> Shaped[Tensor, "item ..."]:
        """Call `compute` on each of `items` separately, and stack the results."""
        job = Job(self.budget, [self.runtime], lambda: (items, compute, cache_key), label)
        return job.map_rows(
            len(items), lambda indices: [[index] for index in indices], lambda chunk: compute(items[chunk[0]])[None]
        )

    @torch.inference_mode(False)
    def generate_tokens(
        self,
        prompts: Sequence[TokenIds],
        new_token_count: int,
        build_selector: Callable[[Chunk], TokenSelector],
        cache_key: Any = (),
    ) -> Int[Tensor, "sequence step"]:
        """Generate `new_token_count` tokens per prompt. `build_selector` maps prompt indices to a `TokenSelector`."""

        def generate_chunk(chunk: Chunk) -> Tensor:
            chunk_prompts = [prompts[index] for index in chunk]
            selector = build_selector(chunk)
            return generate_tokens(self.runtime.backend, chunk_prompts, new_token_count, selector, self.device)

        estimate_bytes = partial(self.budget.estimate_generation_bytes, new_token_count=new_token_count)
        return self._map_sequences_by_length(
            prompts, estimate_bytes, generate_chunk, "Generating", (new_token_count, cache_key)
        )

    def compute_span_means(
        self, sequences: Sequence[TokenIds], hook_sites: Sequence[HookSite], spans: Sequence[range]
    ) -> Float[Tensor, "sequence site ..."]:
        """Average the activations at `hook_sites`, which must be in execution order, over each sequence's span."""

        def average_chunk(chunk: Chunk) -> Tensor:
            means: list[Tensor] = []
            hook = self.build_span_mean_hook([spans[index] for index in chunk], means)
            hooks = {hook_site: [hook] for hook_site in hook_sites}
            self.run_to_hook_site(hook_sites[-1], [sequences[index] for index in chunk], hooks)
            return torch.stack(means, 1)

        return self.map_sequences(sequences, average_chunk, "Recording", (hook_sites, spans))

    @torch.no_grad()
    def record_attention_patterns(
        self, sequences: Sequence[TokenIds], heads: Sequence[Component], hooks: HookMap | None = None
    ) -> list[Tensor]:
        """Return the attention patterns of `heads` for each sequence, as `[head, query, key]` tensors on the CPU."""
        layers = sorted({head.layer for head in heads})
        layer_patterns: list[Tensor] = []
        recording_hooks = {HookSite("pattern", layer): [build_recording_hook(layer_patterns)] for layer in layers}
        self.run_to_hook_site(HookSite("pattern", layers[-1]), sequences, {**(hooks or {}), **recording_hooks})
        head_patterns = [layer_patterns[layers.index(head.layer)][:, head.index] for head in heads]
        packed_patterns = upcast(torch.stack(head_patterns)).cpu()
        return [pattern[..., : pattern.shape[1]] for pattern in packed_patterns.split(list(map(len, sequences)), 1)]

    def build_span_predicate(self, spans: Sequence[range]) -> Callable[[Tensor, Tensor], Bool[Tensor, "..."]]:
        """Build a function of row indices and positions that tests whether each position is in `spans[row]`."""
        starts, stops = torch.tensor([(span.start, span.stop) for span in spans], device=self.device).T
        return lambda rows, positions: (starts[rows] <= positions) & (positions < stops[rows])

    def build_span_mean_hook(self, spans: Sequence[range], means: list[Tensor]) -> HookFn:
        """Build a read-only hook that appends each row's mean activation over `spans[row]` to `means`."""
        is_in_span = self.build_span_predicate(spans)
        span_lengths = torch.tensor(list(map(len, spans)), device=self.device)

        def record_means(activation: Tensor, tokens: PackedIndex) -> Tensor:
            is_in_row = tokens.row == torch.arange(len(spans), device=self.device)[:, None]
            weights = (is_in_row & is_in_span(tokens.row, tokens.pos)) / span_lengths[:, None]
            upcast_activation = upcast(activation)
            means.append(torch.tensordot(weights.to(upcast_activation), upcast_activation, 1))
            return activation

        return record_means

    def build_attention_knockout_hooks(self, spans: Sequence[range]) -> dict[HookSite, list[HookFn]]:
        """Build hooks that mask attention from all later tokens to `spans[row]`, in all layers."""
        if self.dimensions.linear_layers:
            raise ValueError(
                "Attention knockout needs attention scores, which this model's linear attention does not have. "
                "Use another model."
            )
        is_in_span = self.build_span_predicate(spans)
        stops = torch.tensor([span.stop for span in spans], device=self.device)

        def mask_scores(
            scores: Float[Tensor, "token head key"], tokens: PackedIndex
        ) -> Float[Tensor, "token head key"]:
            key_positions = torch.arange(scores.shape[2], device=self.device)
            is_after_span = tokens.pos >= stops[tokens.row]
            is_masked = is_in_span(tokens.row[:, None], key_positions) & is_after_span[:, None]
            return scores.masked_fill(is_masked[:, None], -torch.inf)

        return {HookSite("scores", layer): [mask_scores] for layer in range(self.dimensions.n_layers)}

    def _map_sequences_by_length(
        self,
        sequences: Sequence[TokenIds],
        estimate_bytes: Callable[[int], int],
        compute: ChunkFn,
        label: str | None,
        cache_key: Any,
    ) -> Shaped[Tensor, "sequence ..."]:
        """Call `compute` on chunks of `sequences`, longest first. `estimate_bytes(length)` gives bytes per sequence."""
        lengths = [len(sequence) for sequence in sequences]
        budget = self.budget
        check_free_memory(estimate_bytes(max(lengths)), "Running one prompt", self.device)
        supports_mixed_lengths = self.runtime.backend.capabilities.supports_mixed_lengths

        def split_indices(indices: Chunk) -> list[Chunk]:
            chunks = []
            sorted_indices = sorted(indices, key=lambda index: -lengths[index])
            for _, group in groupby(sorted_indices, lambda index: supports_mixed_lengths or lengths[index]):
                bucket = list(group)
                start = 0
                while start < len(bucket):
                    chunk_size = budget.clamp_batch_size(budget.size // estimate_bytes(lengths[bucket[start]]))
                    chunks.append(bucket[start : start + chunk_size])
                    start += chunk_size
            return chunks

        job = Job(budget, [self.runtime], lambda: (sequences, cache_key), label)
        return job.map_rows(len(lengths), split_indices, compute)


def build_recording_hook(activations: list[Tensor]) -> HookFn:
    """Build a read-only hook that appends the packed activation to `activations`."""

    def record_activation(activation: Tensor, tokens: PackedIndex) -> Tensor:
        activations.append(activation)
        return activation

    return record_activation
