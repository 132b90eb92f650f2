"""Runs an intervention on one batch of pairs.

1. The scheduler packs the (variant, pair) cases that can differ from the base run into microbatches.
2. Each microbatch gets a `ForwardPlan`: the patches' hooks, the base run's cache, and the layer at which to resume.
3. The backend runs the plan. A `PathReplacement` takes two passes, of which the first records its source activations.
4. A measure reads each pass's output. Unscheduled cases take the base run's value.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...components import get_host_site
from ...metrics.model_output import ModelOutput, Readout
from ...models.introspection import UnsupportedOperationError
from ...nn.sequence_batch import PackedIndex
from ...runtime.devices import copy_to_device
from ...sites import get_site_properties
from ..backends.protocol import Backend
from ..forward_plan import LAYER_SITES, CacheView, ForwardPlan, HookFn, HookSite, StopForward
from ..interventions import ActivationSource, Intervention, PathReplacement, Replacement, SingleStagePatch
from ..memory import MemoryBudget
from .batch import MeasureFn, Microbatch, PairBatch, record_activation
from .edge_streams import EdgeStreamFactory
from .recorded_runs import ActivationRecorder
from .scheduler import ScheduledPass, schedule_passes

LossFn = Callable[[ModelOutput, Tensor], Tensor]
"""Computes a loss per case, from the output and each case's variant index on the device."""
SITES_BEFORE_HEAD_OUTPUT = LAYER_SITES[: LAYER_SITES.index("head")]


@dataclass(frozen=True)
class BatchExecutor:
    """Runs interventions on `batch`, whose clean and corrupt runs must already be recorded.

    If `stops_at_metric` is True, each forward pass exits early at the internal metric's site and computes no logits.
    """

    recorder: ActivationRecorder
    batch: PairBatch
    budget: MemoryBudget
    backend: Backend
    stops_at_metric: bool = False

    def evaluate_intervention(
        self, intervention: Intervention, measure: MeasureFn, report_progress: Callable[[int], object]
    ) -> Float[Tensor, "variant pair ..."]:
        """Evaluate `measure` for each variant and pair, and call `report_progress` with each pass's case count.

        The result stays on the device, so that the passes need no synchronisation.
        """
        base_values = measure(self.batch.build_output(self.batch.recordings[intervention.base_run].readout))
        values = base_values.expand(intervention.variant_count, *base_values.shape).clone()
        for microbatch, output in self._iterate_outputs(intervention):
            variant_indices = copy_to_device(microbatch.variant_indices, values.device)
            pair_indices = copy_to_device(microbatch.pair_indices, values.device)
            values[variant_indices, pair_indices] = measure(output)
            report_progress(len(pair_indices))
        return values

    @torch.enable_grad()
    def compute_gradient(
        self, intervention: Intervention, leaf: Tensor, task_indices: Sequence[int], compute_loss: LossFn
    ) -> Tensor:
        """Compute the gradient of the loss with respect to `leaf`, summed over variants and pairs in `task_indices`."""
        gradient = torch.zeros_like(leaf)
        pair_mask = torch.isin(self.batch.task_indices, torch.tensor(task_indices))
        for microbatch, output in self._iterate_outputs(intervention, pair_mask):
            loss = compute_loss(output, copy_to_device(microbatch.variant_indices, self.batch.runtime.device)).sum()
            if not loss.requires_grad:
                raise UnsupportedOperationError(
                    "The metric has no gradient. Compute it from the logits with differentiable torch operations."
                )
            # All passes share the graph from `leaf` to the masks, so it is retained.
            gradient += torch.autograd.grad(loss, leaf, retain_graph=True)[0]
            del output, loss  # frees this pass's graph before the next pass runs
        return gradient

    def _iterate_outputs(
        self, intervention: Intervention, pair_mask: Bool[Tensor, " pair"] | None = None
    ) -> Iterator[tuple[Microbatch, ModelOutput]]:
        """Run each scheduled pass on the pairs in `pair_mask`, and yield its microbatch and output."""
        edges = intervention.edges
        factory = None if edges is None else EdgeStreamFactory(self.recorder, self.batch, self.backend, edges)
        for scheduled in schedule_passes(self.batch, intervention, self.budget, pair_mask, self.stops_at_metric):
            microbatch = scheduled.microbatch
            # No local variable holds the output, so that the caller can free its graph.
            yield (
                microbatch,
                self.batch.build_output(self._run_pass(intervention, scheduled, factory), microbatch.pair_indices),
            )

    def _run_pass(
        self, intervention: Intervention, scheduled: ScheduledPass, factory: EdgeStreamFactory | None
    ) -> Readout:
        """Run `intervention` on the microbatch of `scheduled`."""
        microbatch = scheduled.microbatch
        if intervention.first_stage is not intervention:
            return self._run_path_passes(intervention, scheduled)

        def run_plan(plan: ForwardPlan) -> Readout:
            run_forward = partial(self.backend.run, microbatch.sequences, plan)
            return run_forward(None if factory is None else factory.build_stream(microbatch, run_forward))

        return self.batch.run_plan(
            run_plan, self._build_plan(intervention, scheduled), microbatch, self.stops_at_metric
        )

    def _run_path_passes(self, intervention: Intervention, scheduled: ScheduledPass) -> Readout:
        """Run both forward passes of a `PathReplacement`: record the receivers' inputs, then patch those inputs."""
        (patch,) = intervention.patches
        assert isinstance(patch, PathReplacement)
        microbatch = scheduled.microbatch
        source_cache = self._record_receiver_inputs(patch.source_intervention, scheduled, patch.masks)
        hooks = self.recorder.build_patch_hooks(self.batch, microbatch, patch, source_cache)
        second_pass = replace(scheduled, start_layer=min(hook_site.layer for hook_site in patch.masks))
        plan = self._build_plan(Intervention(intervention.base_run), second_pass, hooks)
        run_plan = partial(self.backend.run, microbatch.sequences)
        return self.batch.run_plan(run_plan, plan, microbatch, self.stops_at_metric)

    def _record_receiver_inputs(
        self, intervention: Intervention, scheduled: ScheduledPass, hook_sites: Collection[HookSite]
    ) -> CacheView:
        """Run `intervention` up to the last of `hook_sites`, and return those sites' activations before patching."""
        sequences = scheduled.microbatch.sequences
        base_cache = self.recorder.build_view(self.batch, intervention.base_run, scheduled.microbatch, hook_sites)
        cache = {
            hook_site: base_cache.gather_rows(hook_site)
            for hook_site in hook_sites
            if hook_site.layer < scheduled.start_layer
        }

        def record_input(hook_site: HookSite, activation: Tensor, tokens: PackedIndex) -> Tensor:
            record_activation(cache, hook_site, sequences, None, activation, tokens)
            if len(cache) == len(hook_sites):
                raise StopForward
            return activation

        if len(cache) < len(hook_sites):
            hooks: dict[HookSite, HookFn] = {hook_site: partial(record_input, hook_site) for hook_site in hook_sites}
            plan = self._build_plan(intervention, scheduled, hooks)
            with suppress(StopForward):
                self.backend.run(sequences, replace(plan, output_tokens_only=False))
        return CacheView(cache, torch.arange(len(sequences.ids), device=sequences.device))

    def _build_plan(
        self, intervention: Intervention, scheduled: ScheduledPass, pre_hooks: dict[HookSite, HookFn] | None = None
    ) -> ForwardPlan:
        """Build the plan of one pass. `pre_hooks` run before the patches, and force their sites to be computed."""
        microbatch, start_layer = scheduled.microbatch, scheduled.start_layer
        pre_hooks = pre_hooks or {}
        variant_indices = microbatch.variant_indices.unique()
        patches = [_drop_zero_masks(patch, variant_indices) for patch in intervention.first_stage_patches]
        if self.stops_at_metric and (reader := self.batch.metric_reader) is not None:
            patches = [
                replace(patch, masks={site: mask for site, mask in patch.masks.items() if reader.depends_on(site)})
                for patch in patches
            ]
        hooks = self.recorder.build_hooks(self.batch, microbatch, [*patches, *self.recorder.knockouts])
        for hook_site, hook in pre_hooks.items():
            hooks[hook_site].insert(0, hook)

        skipped_sites = _find_fully_replaced_sites(patches, variant_indices)
        has_heads = start_layer not in self.batch.runtime.dimensions.linear_layers
        changes_head_inputs = any(
            layer == start_layer and get_host_site(site) in SITES_BEFORE_HEAD_OUTPUT for site, layer in hooks
        )
        if has_heads and not changes_head_inputs:  # the start layer's heads then have their base-run outputs
            skipped_sites.add(HookSite("head", start_layer))
        for site, layer in pre_hooks:
            skipped_sites.discard(HookSite("mlp" if get_site_properties(site).is_inside_mlp else site, layer))
        base_cache = self.recorder.build_view(self.batch, intervention.base_run, microbatch, ())
        needs_all_tokens = any(patch.needs_all_tokens and patch.masks for patch in patches)
        return ForwardPlan(hooks, base_cache, start_layer, frozenset(skipped_sites), not needs_all_tokens)


def check_gradient(gradient: Tensor) -> Tensor:
    """Return `gradient`, or raise if it has a NaN or infinite entry. The check synchronises with the device."""
    if not gradient.sum().isfinite():
        raise UnsupportedOperationError(
            "The metric's gradient is NaN or infinite on some prompts. Check it for a root or a logarithm of 0, "
            "load the model in float32, or use exact patching without top=."
        )
    return gradient


def _drop_zero_masks(patch: SingleStagePatch, variant_indices: Int[Tensor, " variant"]) -> SingleStagePatch:
    """Return `patch` without the masks that are zero for all of `variant_indices` and require no gradient."""
    masks = {
        hook_site: mask
        for hook_site, mask in patch.masks.items()
        if mask.requires_grad or mask[variant_indices % len(mask)].any()
    }
    return replace(patch, masks=masks)


def _find_fully_replaced_sites(
    patches: Sequence[SingleStagePatch], variant_indices: Int[Tensor, " variant"]
) -> set[HookSite]:
    """Return the head and MLP sites that `patches` overwrite entirely in all of `variant_indices`."""
    return {
        hook_site
        for patch in patches
        if isinstance(patch, Replacement)
        # Corpus-mean ablation skips the first token, so another patch can change it.
        if patch.source_run is not ActivationSource.CORPUS_MEAN or len(patches) == 1
        for hook_site, mask in patch.masks.items()
        if hook_site.site in ("head", "mlp") and mask.dtype == torch.bool and mask[variant_indices % len(mask)].all()
    }
