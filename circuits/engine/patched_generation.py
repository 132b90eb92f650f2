"""Generates tokens under the variants of an intervention, with one row per (variant, prompt) case.

1. Split the cases into chunks whose KV caches fit the memory budget.
2. Run each distinct prompt of a chunk once without patches, and copy its keys and values to the rows of its variants.
3. Recompute each row's prompt from the first layer and token that its variant changes. That gives its first token.
4. At each later step, run the latest token of all unfinished rows in one forward pass.

If a patch reads the corrupt run, each row has a second sequence: the corrupt prompt, followed by the row's generated
tokens. A resampled source is a fixed text of the maximum sequence length. A backend without a KV cache reruns complete
sequences at each step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from jaxtyping import Int
from torch import Tensor

from ..prompts.encoding import EncodedPair
from .ablations import CorpusMeans
from .chunk_decoder import ChunkDecoder, list_history_sites
from .execution.resampling import SourceSampler
from .execution.token_means import TokenMeans
from .forward_plan import HookSite
from .interventions import ActivationSource, EdgeEdit, Intervention, SingleStagePatch, list_hook_sites
from .job import Chunk, Job
from .memory import MemoryBudget, check_free_memory
from .model_runtime import ModelRuntime
from .token_sampler import TokenSampler
from .validation import check_links, check_resampling, check_token_count


@dataclass(frozen=True)
class PatchedGenerator:
    """Generates a completion of each clean prompt under each variant of `intervention`.

    Attributes:
        runtime: The model and its backend, validated up to the longest complete sequence.
        pairs: The prompts. Each has one placeholder answer of `max_new_tokens` tokens, so `pair.length` and the
            position groups of the patches cover the generated tokens.
        intervention: Single-stage patches of the clean run.
        corpus_means: The values of `ActivationSource.CORPUS_MEAN`. By default they are the means over the prompts.
        seed: The seed of `ActivationSource.RESAMPLE`.
        sampler: Selects the tokens.
        max_new_tokens: The maximum number of tokens per case.
        stop_ids: The token ids that end a case.
    """

    runtime: ModelRuntime
    pairs: Sequence[EncodedPair]
    intervention: Intervention
    corpus_means: CorpusMeans | None
    seed: int
    sampler: TokenSampler
    max_new_tokens: int
    stop_ids: tuple[int, ...]

    @torch.inference_mode(False)
    @torch.no_grad()
    def generate_tokens(self) -> Int[Tensor, "variant pair step"]:
        """Return the generated token ids on the CPU. A stop token is included, and `PADDING_ID` follows it."""
        variant_count = self.intervention.variant_count
        self._check_patches()
        self.token_means.compute_means(self.get_source_sites(ActivationSource.CORPUS_MEAN))
        means = self.corpus_means and self.corpus_means.values
        cache_key = self.pairs, self.intervention, means, self.seed, self.sampler, self.stop_ids
        job = Job(self.budget, [self.runtime], lambda: cache_key, "Generating")

        def generate_chunk(chunk: Chunk) -> Int[Tensor, "case step"]:
            case_indices = torch.tensor(chunk)
            order = self.start_layers[case_indices % variant_count].argsort(stable=True)
            sorted_cases = case_indices[order]
            decoder = ChunkDecoder(self, sorted_cases % variant_count, sorted_cases // variant_count)
            return decoder.generate_tokens(job)[order.argsort()]

        token_ids = job.map_rows(len(self.pairs) * variant_count, self._split_cases, generate_chunk)
        return token_ids.unflatten(0, (len(self.pairs), variant_count)).transpose(0, 1)

    @cached_property
    def budget(self) -> MemoryBudget:
        return MemoryBudget(self.runtime)

    @cached_property
    def patches(self) -> list[SingleStagePatch]:
        return self.intervention.first_stage_patches

    @cached_property
    def start_layers(self) -> Int[Tensor, " variant"]:
        """For each variant, the index of the first patched layer, or of the last layer if no layer is patched."""
        layers = torch.full((self.intervention.variant_count,), self.runtime.dimensions.n_layers - 1)
        for patch in self.patches:
            for hook_site, mask in patch.masks.items():
                layers = torch.where(mask.any((1, 2)), layers.clamp_max(hook_site.layer), layers)
        return self.runtime.backend.get_start_index(layers)

    @cached_property
    def kv_sites(self) -> list[HookSite]:
        """The hook sites of the KV cache, or an empty list if the backend has no KV cache."""
        has_cache = bool(self.runtime.backend.capabilities.resume_sites)
        return list_hook_sites(self.runtime.dimensions, ("keys", "values")) if has_cache else []

    @cached_property
    def token_means(self) -> TokenMeans:
        return TokenMeans(self.runtime, [pair.clean for pair in self.pairs], self.corpus_means)

    @cached_property
    def source_sampler(self) -> SourceSampler:
        return SourceSampler(self.pairs, self.seed)

    @cached_property
    def edited_sites(self) -> set[HookSite]:
        """The hook sites at which the patches have hooks."""
        reader_sites = (site for patch in self.patches if isinstance(patch, EdgeEdit) for site in patch.reader_masks)
        return self.intervention.required_sites.union(reader_sites)

    def get_source_sites(self, source_run: ActivationSource) -> set[HookSite]:
        """Return the hook sites at which the patches read `source_run`."""
        return {site for patch in self.patches if patch.source_run is source_run for site in patch.required_sites}

    def estimate_pass_bytes(self, token_count: int, length: int) -> int:
        """Estimate one row's peak bytes in a pass that computes `token_count` tokens of a sequence of `length`."""
        return self.budget.estimate_forward_bytes(token_count, 1, length, edited_sites=self.edited_sites)

    def _check_patches(self) -> None:
        """Raise ValueError unless the model has the edited sites, and the prompts can supply the ablated values."""
        self.runtime.check_sites(hook_site.site for hook_site in self.intervention.required_sites)
        if any(hook_site.site == "link" for patch in self.patches for hook_site in patch.masks):
            check_links(self.runtime)
        if self.get_source_sites(ActivationSource.RESAMPLE):
            check_resampling(self.pairs)
        if self.corpus_means is not None:
            self.corpus_means.check_model(self.runtime.dimensions)
        elif self.get_source_sites(ActivationSource.CORPUS_MEAN):
            check_token_count(self.pairs)

    def _estimate_case_bytes(self, length: int) -> int:
        """Estimate the peak bytes of one case of `length` tokens: the maximum of its caches and one decoding step."""
        dimensions = self.runtime.dimensions
        row_sites = [*self.kv_sites, *(site for patch in self.patches for site in list_history_sites(patch))]
        if corrupt_sites := self.get_source_sites(ActivationSource.CORRUPT):
            row_sites += [*self.kv_sites, *corrupt_sites]
        row_sites += self.get_source_sites(ActivationSource.RESAMPLE)
        row_elements = sum(dimensions.estimate_activation_width(*site, length) for site in row_sites)
        # The variants of a prompt share one recording of those sites and of the residual stream.
        shared_elements = (row_elements + dimensions.n_layers * dimensions.d_model) // self.intervention.variant_count
        cache_bytes = (row_elements + shared_elements) * length * self.runtime.dtype.itemsize
        return max(cache_bytes, self.estimate_pass_bytes(1 if self.kv_sites else length, length))

    def _split_cases(self, case_indices: Chunk) -> list[Chunk]:
        """Split `case_indices` into chunks of similar prompt length that fit the budget."""
        variant_count = self.intervention.variant_count
        supports_mixed_lengths = self.runtime.backend.capabilities.supports_mixed_lengths

        def get_lengths(case_index: int) -> tuple[int, int, int]:
            pair = self.pairs[case_index // variant_count]
            return pair.length, len(pair.clean), len(pair.corrupt)

        chunks = []
        sorted_indices = sorted(case_indices, key=get_lengths, reverse=True)
        for _, group in groupby(sorted_indices, lambda index: supports_mixed_lengths or get_lengths(index)):
            remaining = list(group)
            while remaining:
                case_bytes = self._estimate_case_bytes(get_lengths(remaining[0])[0])
                check_free_memory(case_bytes, "Generating from one prompt", self.runtime.device)
                max_size = self.budget.clamp_batch_size(self.budget.size // case_bytes)
                chunk_size = -(-len(remaining) // -(-len(remaining) // max_size))  # avoids a small last chunk
                chunks.append(remaining[:chunk_size])
                remaining = remaining[chunk_size:]
        return chunks
