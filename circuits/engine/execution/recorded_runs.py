"""Records the source activations of patches, one batch at a time, and builds the hooks that apply the patches."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from ...prompts.encoding import Side
from ...runtime.devices import copy_to_device
from ..ablations import CorpusMeans
from ..features.hooks import append_hook
from ..forward_plan import ActivationCache, CacheView, HookFn, HookSite
from ..interventions import (
    ActivationSource,
    GradientMask,
    NodePatch,
    Replacement,
    SingleStagePatch,
    build_all_node_masks,
    list_hook_sites,
)
from ..model_runtime import ModelRuntime
from .batch import Microbatch, PairBatch, Recording
from .batching import BatchCache
from .blending import PatchHookBuilder
from .means import MeanActivations
from .resampling import SourceSampler
from .scheduler import get_token_groups
from .token_means import TokenMeans, skip_first_token

LARGE_SITES = ("scores", "pattern", "neuron", "expert")


class ActivationRecorder:
    """Records the activations of each `ActivationSource` on first use, and caches them in `PairBatch.recordings`.

    Args:
        batches: The task's batches.
        knockout: A patch to apply in all runs except `ActivationSource.INTACT_CORRUPT` and `RESAMPLE`.
        source_runtime: The model that `ActivationSource.SOURCE_MODEL` runs.
        corpus_means: The values of `ActivationSource.CORPUS_MEAN`. The default is the mean over the clean prompts.
        seed: The seed of `ActivationSource.RESAMPLE`.
    """

    def __init__(
        self,
        batches: BatchCache,
        knockout: Replacement | None,
        source_runtime: ModelRuntime | None,
        corpus_means: CorpusMeans | None = None,
        seed: int = 0,
    ) -> None:
        self.runtime = batches.runtime
        self.source_runtime = source_runtime
        self.means = MeanActivations(batches)
        self.token_means = TokenMeans(self.runtime, [pair.clean for pair in batches.encoded_pairs], corpus_means)
        self._source_sampler = SourceSampler(batches.encoded_pairs, seed)
        self.knockouts = () if knockout is None else (knockout,)

    def get_recording(self, batch: PairBatch, run: ActivationSource, hook_sites: Collection[HookSite]) -> Recording:
        """Return the recording of `run` on `batch`. It is recorded again if it lacks any of `hook_sites`."""
        if run.side not in batch.sides:
            raise ValueError("This call reads corrupt prompts, but the task has none. Use a task of prompt pairs.")
        required_sites = set(hook_sites)
        if run is ActivationSource.RESAMPLE and run not in batch.recordings:
            # Each pass requests only its own sites, so those of later passes are taken from the clean run.
            required_sites.update(getattr(batch.recordings.get(ActivationSource.CLEAN), "activations", ()))
        if run in batch.recordings and not batch.recordings[run].activations.keys() >= required_sites:
            # Previously recorded sites are kept for later calls, except those that take too much memory.
            previous_sites = list(batch.recordings.pop(run).activations)
            required_sites.update(hook_site for hook_site in previous_sites if hook_site.site not in LARGE_SITES)
        if run not in batch.recordings:
            batch.recordings[run] = self._record_run(batch, run, required_sites)
        return batch.recordings[run]

    def record_base_runs(self, batch: PairBatch, hook_sites: Collection[HookSite]) -> None:
        """Ensure that the clean and corrupt runs of `batch` are recorded at `hook_sites`."""
        # The corrupt run is requested first, because it records the clean run with the keys and values that it reuses.
        for side in reversed(batch.sides):
            self.get_recording(batch, ActivationSource(side), hook_sites)

    def record_patched_run(
        self, batch: PairBatch, hook_sites: Collection[HookSite], side: Side, patches: Sequence[SingleStagePatch]
    ) -> ActivationCache:
        """Run `side` of `batch` under `patches`, and return its activations at `hook_sites` without caching them."""
        microbatch = batch.build_full_microbatch(side)
        hooks = self.build_hooks(batch, microbatch, [*patches, *self.knockouts])
        return batch.record_activations(self.runtime, microbatch, hook_sites, hooks).activations

    def build_view(
        self, batch: PairBatch, run: ActivationSource, microbatch: Microbatch, hook_sites: Collection[HookSite]
    ) -> CacheView:
        """Build a view of `run` at `hook_sites` for `microbatch`. `run` must not be `ActivationSource.ZERO`."""
        if run is ActivationSource.MEAN:
            return self.means.build_view(batch, microbatch, hook_sites)
        if run is ActivationSource.CORPUS_MEAN:
            return self.token_means.build_view()
        return batch.build_view(self.get_recording(batch, run, hook_sites).activations, run.side, microbatch)

    def build_hooks(
        self, batch: PairBatch, microbatch: Microbatch, patches: Sequence[SingleStagePatch]
    ) -> dict[HookSite, list[HookFn]]:
        """Build the hooks that apply `patches` to `microbatch` in order, each from its recorded source run."""
        hooks: dict[HookSite, list[HookFn]] = defaultdict(list)
        for patch in patches:
            source_cache = None
            if patch.source_run is not ActivationSource.ZERO:
                source_cache = self.build_view(batch, patch.source_run, microbatch, patch.required_sites)
            for hook_site, hook in self.build_patch_hooks(batch, microbatch, patch, source_cache).items():
                append_hook(hooks, hook_site, hook)
        return hooks

    def build_patch_hooks(
        self, batch: PairBatch, microbatch: Microbatch, patch: NodePatch, source_cache: CacheView | None
    ) -> dict[HookSite, HookFn]:
        """Build the hooks that apply `patch` to `microbatch`, reading `source_cache`, or zeros if that is None."""
        device = self.runtime.device
        pair_indices = microbatch.row_pair_indices
        token_groups = get_token_groups(batch, microbatch.side, patch.group_table)
        base_cache = None
        if patch.reads_base_run:
            base_cache = self.build_view(batch, ActivationSource(microbatch.side), microbatch, patch.required_sites)
        builder = PatchHookBuilder(
            variant_indices=copy_to_device(microbatch.variant_indices[microbatch.case_indices], device),
            task_indices=copy_to_device(batch.task_indices[pair_indices], device),
            token_groups=copy_to_device(token_groups[pair_indices], device),
            source_cache=source_cache,
            base_cache=base_cache,
            head_count=self.runtime.dimensions.n_heads,
        )
        hooks = builder.build_hooks(patch)
        if isinstance(patch, GradientMask) and patch.source_run is ActivationSource.CORPUS_MEAN:
            return {hook_site: skip_first_token(hook) for hook_site, hook in hooks.items()}
        return hooks

    def _record_run(self, batch: PairBatch, run: ActivationSource, hook_sites: Collection[HookSite]) -> Recording:
        """Run all pairs of `batch` as `run` specifies, and record `hook_sites`."""
        runtime = self.runtime
        patches = self.knockouts
        if run is ActivationSource.SOURCE_MODEL:
            assert self.source_runtime is not None
            runtime = self.source_runtime
        elif run in (ActivationSource.INTACT_CORRUPT, ActivationSource.RESAMPLE):
            patches = ()
        elif run.ablation is not None:
            patches = (Replacement(build_all_node_masks(runtime.dimensions), run.ablation),)

        # Attention is causal, so the corrupt run equals the clean run on the prompts' common prefix.
        prefix_cache: ActivationCache | None = None
        start_positions = torch.zeros_like(batch.prefix_lengths)
        if run is ActivationSource.CORRUPT and batch.is_aligned:
            start_positions = runtime.backend.get_start_index(batch.prefix_lengths)
        if start_positions.any():
            kv_sites = list_hook_sites(runtime.dimensions, ("keys", "values"))
            prefix_cache = self.get_recording(batch, ActivationSource.CLEAN, [*hook_sites, *kv_sites]).activations
        microbatch = batch.build_full_microbatch(run.side, start_positions)
        if run is ActivationSource.RESAMPLE:
            pairs = (batch.encoded_pairs[index] for index in microbatch.row_pair_indices.tolist())
            ids = torch.tensor([self._source_sampler.sample_source(pair, batch.padded_length) for pair in pairs])
            microbatch = replace(microbatch, sequences=replace(microbatch.sequences, ids=ids))
        hooks = self.build_hooks(batch, microbatch, patches)
        is_base_run = run in (ActivationSource.CLEAN, ActivationSource.CORRUPT)
        return batch.record_activations(runtime, microbatch, hook_sites, hooks, prefix_cache, is_base_run)
