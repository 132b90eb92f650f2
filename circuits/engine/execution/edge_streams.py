"""Builds the edge stream for each forward pass of an edge operation, so that it computes as few nodes as possible.

1. Convert the operation's mask to keep weights, `1 - mask`. A stream adds the kept edges to the fully ablated run.
2. Skip each node that no path of kept edges connects to the logits.
3. If the variants differ in few edges, as the single-edge removals from one circuit do, run the union of their kept
   edges once. Each variant then recomputes only the nodes downstream of its difference from the union.
4. If a pass holds several variants, give each row its variant's mask, and compute the nodes that any row needs.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from ...nn.sequence_batch import PackedIndex
from ...runtime.devices import copy_to_device
from ..backends.protocol import Backend
from ..edges.gradients import GradientEdgeStream
from ..edges.streams import EdgeContext, EdgeStream, NodeSchedule, PatchedEdgeStream, SourceDeltas
from ..forward_plan import CacheView
from ..interventions import ActivationSource, Complement, EdgeGradientMask, EdgeOperation, get_residual_stream_sites
from .batch import Microbatch, PairBatch
from .recorded_runs import ActivationRecorder
from .scheduler import get_token_groups

MIN_SAVED_PASSES = 1.5  # the union costs one pass, so it runs only if it saves more than this number of passes


class EdgeStreamFactory:
    """Builds the `EdgeStream`s of one edge operation on one batch."""

    def __init__(
        self, recorder: ActivationRecorder, batch: PairBatch, backend: Backend, operation: EdgeOperation
    ) -> None:
        self._recorder = recorder
        self._batch = batch
        self._backend = backend
        self._operation = operation
        self._runtime = recorder.runtime
        # The corrupt run is a fixed point: a node with only corrupt inputs has its corrupt output, and is skipped.
        self._is_fixed_point = operation.source_run is ActivationSource.CORRUPT and batch.is_aligned
        self._union_deltas: dict[tuple[int, ...], SourceDeltas] = {}  # for the latest pass's pair indices only

    def build_stream(self, microbatch: Microbatch, run_forward: Callable[[EdgeStream], object]) -> EdgeStream:
        """Build the `EdgeStream` for `microbatch`.

        If node outputs can be reused, `run_forward` is first called with a stream for the union of all variants' edges.
        """
        keep_masks = self._keep_masks
        variant_indices, mask_indices = (microbatch.variant_indices % len(keep_masks)).unique(return_inverse=True)
        if len(variant_indices) < len(keep_masks):
            keep_masks = keep_masks.index_select(0, copy_to_device(variant_indices, keep_masks.device))
        context = self._build_context(microbatch, keep_masks, mask_indices)
        if isinstance(self._operation, EdgeGradientMask):
            return GradientEdgeStream(context, self._build_view(ActivationSource.CLEAN, microbatch))
        if len(variant_indices) > 1 or self._operation.mask.requires_grad:
            return PatchedEdgeStream(context, self._schedule_nodes(keep_masks.detach().flatten(0, 1)))

        schedule = self._variant_schedules[int(variant_indices)]
        if not schedule.reused.any():
            return PatchedEdgeStream(context, schedule)
        pair_indices = tuple(microbatch.pair_indices.tolist())
        if pair_indices not in self._union_deltas:
            self._union_deltas.clear()
            union_context = replace(context, mask=copy_to_device(self._union_mask, self._runtime.device))
            union_stream = PatchedEdgeStream(union_context, self._schedule_nodes(self._union_mask))
            run_forward(union_stream)
            self._union_deltas[pair_indices] = union_stream.source_deltas
        return PatchedEdgeStream(context, schedule, self._union_deltas[pair_indices])

    @cached_property
    def _keep_masks(self) -> Shaped[Tensor, "variant position_group reader source"]:
        """The keep weights, `1 - mask`. For an `EdgeReplacement`, entries that are not valid edges are 0."""
        mask = self._operation.mask
        if isinstance(mask, Complement):
            keep_masks = mask.keep_mask
        elif mask.dtype == torch.bool:
            keep_masks = ~mask
        else:
            keep_masks = 1 - mask
        if isinstance(self._operation, EdgeGradientMask):
            return keep_masks
        valid_edge_mask = torch.from_numpy(self._runtime.dimensions.valid_edge_mask)
        return keep_masks * copy_to_device(valid_edge_mask, keep_masks.device)

    @cached_property
    def _union_mask(self) -> Shaped[Tensor, "position_group reader source"]:
        """The maximum keep weight of each edge over all variants."""
        return self._keep_masks.amax(0)

    @cached_property
    def _variant_schedules(self) -> list[NodeSchedule]:
        """Each variant's `NodeSchedule`. Nodes are reused if that saves more than `MIN_SAVED_PASSES` passes."""
        schedules = [self._schedule_nodes(keep_mask) for keep_mask in self._keep_masks]
        if (
            len(schedules) == 1
            or self._batch.metric_reader is not None
            or not self._backend.capabilities.can_skip_nodes
        ):
            return schedules
        union_edges = self._union_mask.any(0).numpy()
        reuse_schedules = []
        for keep_mask, schedule in zip(self._keep_masks, schedules, strict=True):
            changed_readers = (keep_mask != self._union_mask).any(2).any(0).numpy()
            changed_nodes = self._runtime.reachability.find_downstream_nodes(union_edges, changed_readers)
            is_reused = schedule.computed & ~changed_nodes
            is_reused[0] = False  # each pass writes the embedding
            reuse_schedules.append(replace(schedule, computed=schedule.computed & ~is_reused, reused=is_reused))
        reused_node_count = sum(schedule.reused.sum() for schedule in reuse_schedules)
        saved_passes = reused_node_count / self._schedule_nodes(self._union_mask).computed.sum()
        return reuse_schedules if saved_passes > MIN_SAVED_PASSES else schedules

    def _schedule_nodes(self, keep_mask: Shaped[Tensor, "_ reader source"]) -> NodeSchedule:
        """Return the nodes that a pass must compute for the edges with a nonzero weight in `keep_mask`."""
        no_nodes = np.zeros(keep_mask.shape[2], bool)
        if not self._backend.capabilities.can_skip_nodes:
            return NodeSchedule(~no_nodes, ~no_nodes, no_nodes)
        # Reading a device tensor would synchronise, so a superset of its nonzero entries is used.
        if keep_mask.device.type == "cpu":
            support = keep_mask.any(0).numpy()
        elif isinstance(mask := self._operation.mask, Complement) and mask.support is not None:
            support = mask.support.numpy()
        else:
            support = self._runtime.dimensions.valid_edge_mask
        reachability = self._runtime.reachability
        if (reader := self._batch.metric_reader) is not None:
            # The metric's node counts as an output. Its hook indexes all heads of the layer, at all tokens.
            source_indices = self._runtime.dimensions.source_indices
            metric_node = reader.component.node
            support = support.copy()
            support[-1, source_indices[metric_node]] = True
            is_required = [(node.site, node.layer) == (metric_node.site, metric_node.layer) for node in source_indices]
            active_nodes = reachability.find_active_nodes(support, self._is_fixed_point) | is_required
            return NodeSchedule(active_nodes, active_nodes, no_nodes)
        active_nodes = reachability.find_active_nodes(support, self._is_fixed_point)
        return NodeSchedule(active_nodes, reachability.find_key_value_ancestors(support, active_nodes), no_nodes)

    def _build_context(
        self,
        microbatch: Microbatch,
        keep_masks: Shaped[Tensor, "variant position_group reader source"],
        mask_indices: Int[Tensor, " case"],
    ) -> EdgeContext:
        """Build the `EdgeContext` in which case `i` of `microbatch` uses `keep_masks[mask_indices[i]]`."""
        runtime, sequences = self._runtime, microbatch.sequences
        tokens = sequences.active_tokens
        if isinstance(self._operation, EdgeGradientMask):
            # All variants repeat the first variant's rows, and the stream sums their gradients.
            row_variants = microbatch.variant_indices[microbatch.case_indices]
            row_count = int((row_variants == row_variants[0]).sum())
            starts, stops = sequences.active_start[:row_count], sequences.lengths[:row_count]
            tokens = PackedIndex.from_ranges(starts, stops, runtime.device)
        ablated_run = self._operation.source_run
        if not self._is_fixed_point:
            ablated_run = ActivationSource.from_full_ablation(ablated_run)
        # The variant axis is merged into the position-group axis, so that one index selects a token's mask.
        groups = get_token_groups(self._batch, "clean", self._operation.group_table)[microbatch.row_pair_indices]
        groups = groups + mask_indices[microbatch.case_indices, None] * keep_masks.shape[1]
        return EdgeContext(
            runtime.dimensions,
            self._backend.convert_output_projections(runtime.output_projections),
            self._build_view(ablated_run, microbatch),
            tokens,
            sequences.output_indices,
            copy_to_device(keep_masks.flatten(0, 1), runtime.device),
            copy_to_device(groups, runtime.device)[tokens.row, tokens.pos],
        )

    def _build_view(self, run: ActivationSource, microbatch: Microbatch) -> CacheView:
        """Build a view of the residual stream and all node outputs in `run`."""
        hook_sites = get_residual_stream_sites(self._runtime.dimensions)
        return self._recorder.build_view(self._batch, run, microbatch, hook_sites)
