"""Replaces the residual stream with a separate input for each reader, so that individual edges can be patched.

A source writes to the residual stream: the embedding, a head or an MLP. A reader is an input of a node: a head's q, k
or v, an MLP, or the logits. An edge connects a source to a downstream reader. `PatchedEdgeStream` works as follows:

1. When a source has run, store its delta: its output minus its output in the ablated run.
2. Compute each reader's input as the ablated run's residual plus the sum of `mask[reader, source] * delta[source]`.

`mask` is a keep mask: 1 preserves an edge and 0 ablates it. A source with no preserved edge need not run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from ...components import Component
from ...model_dimensions import ModelDimensions
from ...nn.attention import Attention, HeadOutputProjection
from ...nn.sequence_batch import PackedIndex
from ...runtime.devices import copy_to_device
from ..forward_plan import CacheView, HookSite

Resid = Float[Tensor, "token d_model"]
HeadVectors = Float[Tensor, "token head d_head"]


class EdgeStream(Protocol):
    """A replacement for the residual stream. A backend calls its methods in execution order."""

    def write_embeddings(self, embeddings: Resid) -> None:
        """Record `embeddings` as the output of the first source."""

    def get_computed_heads(self, layer: int) -> Int[Tensor, " head"]:
        """Return the indices of the heads in `layer` that the backend must compute."""

    def read_head_inputs(self, layer: int) -> Float[Tensor, "token qkv head d_model"]:
        """Return the q, k and v inputs of the computed heads in `layer`."""

    def project_qkv(self, layer: int, attention: Attention) -> Float[Tensor, "token qkv head d_head"] | None:
        """Return q, k and v before QK-norm, or None if the backend must project `read_head_inputs` itself."""

    def write_head_outputs(self, layer: int, z: HeadVectors) -> None:
        """Record the outputs `z` of the computed heads in `layer`."""

    def is_computed(self, node: Component) -> bool:
        """Return whether the backend must compute `node`, which is an MLP or a linear attention layer."""

    def read_input(self, node: Component) -> Resid:
        """Return the input of `node`, which is an MLP, a linear attention layer or the logits."""

    def write_output(self, node: Component, output: Resid) -> None:
        """Record the `output` of `node`, which is an MLP or a linear attention layer."""


@dataclass(frozen=True)
class EdgeContext:
    """The inputs of an edge stream for one forward pass."""

    dimensions: ModelDimensions
    output_projections: Mapping[int, HeadOutputProjection]  # by layer
    ablated_cache: CacheView  # the run in which all nodes are ablated
    tokens: PackedIndex
    output_indices: Int[Tensor, " output"]  # the output tokens' indices in `tokens`
    mask: Shaped[Tensor, "position_group reader source"]  # the keep mask
    position_group: Int[Tensor, " token"]  # each token's index on the first axis of `mask`

    def get_ablated_activation(self, site: str, layer: int) -> Tensor:
        """Return the ablated run's activation at `site` in `layer`."""
        return self.ablated_cache.gather_tokens(HookSite(site, layer), self.tokens)

    def compute_head_deltas(
        self, layer: int, z: HeadVectors, heads: Int[Tensor, " head"]
    ) -> Float[Tensor, "token head d_model"]:
        """Return the residual-stream contribution of each of `heads` for outputs `z`, minus its ablated-run value."""
        projection = self.output_projections[layer]
        ablated_z = self.get_ablated_activation("head", layer)
        if projection.couples_heads:
            return projection.project_per_head(z) - projection.project_per_head(ablated_z)
        return projection.project_per_head(z - ablated_z[:, heads], heads)


@dataclass(frozen=True)
class NodeSchedule:
    """Marks the sources that a forward pass computes or reuses. All other sources are skipped."""

    computed: Bool[np.ndarray, " source"]
    needs_all_tokens: Bool[np.ndarray, " source"]  # where false, an MLP is computed at the output tokens only
    reused: Bool[np.ndarray, " source"]  # the delta is copied from an earlier forward pass


@dataclass(frozen=True)
class SourceDeltas:
    """The outputs of `sources` in one forward pass, minus their outputs in the ablated run."""

    sources: Int[np.ndarray, " selected"]
    values: Float[Tensor, "token selected d_model"]


class PatchedEdgeStream:
    """An `EdgeStream` that gives each reader the ablated residual plus the mask-weighted sum of the source deltas.

    Args:
        context: The mask and the ablated run.
        schedule: The sources to compute or reuse.
        reused_deltas: The deltas of an earlier forward pass, which must include all of `schedule.reused`.
    """

    def __init__(self, context: EdgeContext, schedule: NodeSchedule, reused_deltas: SourceDeltas | None = None) -> None:
        self._context = context
        self._schedule = schedule
        # Reused sources come first in the buffer. Exposing them to all readers is safe, since the mask is causal.
        self._sources = np.concatenate([np.flatnonzero(schedule.reused), np.flatnonzero(schedule.computed)])
        self._buffer_offsets = np.cumsum([schedule.reused.sum(), *schedule.computed]).tolist()  # by source index
        readers, heads = _list_computed_readers(context.dimensions, schedule.computed)
        # Select once and split, since the backward pass of each separate selection would allocate a full-size mask.
        mask = context.mask.index_select(1, self._create_index_tensor(np.concatenate(list(readers.values()))))
        mask = mask.index_select(2, self._create_index_tensor(self._sources))
        self._masks = dict(zip(readers, mask.split([len(indices) for indices in readers.values()], 1), strict=True))
        all_heads = self._create_index_tensor(np.concatenate(list(heads.values())))
        self._heads = dict(zip(heads, all_heads.split([len(indices) for indices in heads.values()]), strict=True))
        self._deltas = _DeltaBuffer(context.get_ablated_activation("resid", 0), len(self._sources))
        if reused_deltas is not None:
            reused_indices = self._create_index_tensor(np.flatnonzero(schedule.reused[reused_deltas.sources]))
            self._deltas.append(reused_deltas.values.index_select(1, reused_indices))

    @property
    def source_deltas(self) -> SourceDeltas:
        """The deltas of all computed and reused sources, valid after the forward pass."""
        return SourceDeltas(self._sources, self._deltas.tensors["value"])

    def write_embeddings(self, embeddings: Resid) -> None:
        self._deltas.append((embeddings - self._context.get_ablated_activation("resid", 0))[:, None])

    def get_computed_heads(self, layer: int) -> Int[Tensor, " head"]:
        return self._heads[layer]

    def read_head_inputs(self, layer: int) -> Float[Tensor, "token qkv head d_model"]:
        inputs = self._compute_inputs(Component("q", layer), self._context.get_ablated_activation("resid", layer))
        return inputs.unflatten(1, (3, -1))

    def project_qkv(self, layer: int, attention: Attention) -> None:
        return None

    def write_head_outputs(self, layer: int, z: HeadVectors) -> None:
        self._deltas.append(self._context.compute_head_deltas(layer, z, self._heads[layer]))

    def is_computed(self, node: Component) -> bool:
        return bool(self._schedule.computed[self._context.dimensions.source_indices[node]])

    def read_input(self, node: Component) -> Resid:
        context = self._context
        if node.site == "mlp" and not context.dimensions.parallel:
            ablated_resid = context.get_ablated_activation("resid", node.layer + 1) - context.get_ablated_activation(
                "mlp", node.layer
            )
        else:
            layer = context.dimensions.n_layers if node.site == "logits" else node.layer
            ablated_resid = context.get_ablated_activation("resid", layer)
        inputs = self._compute_inputs(node, ablated_resid)[:, 0]
        return inputs.index_select(0, context.output_indices) if self._is_output_only(node) else inputs

    def write_output(self, node: Component, output: Resid) -> None:
        ablated_output = self._context.get_ablated_activation(node.site, node.layer)
        if self._is_output_only(node):
            output = ablated_output.index_copy(0, self._context.output_indices, output)
        self._deltas.append((output - ablated_output)[:, None])

    def _is_output_only(self, node: Component) -> bool:
        """Return whether `node` is an MLP that is computed at the output tokens only."""
        source_indices = self._context.dimensions.source_indices
        return node.site == "mlp" and not self._schedule.needs_all_tokens[source_indices[node]]

    def _create_index_tensor(self, indices: Int[np.ndarray, " _"]) -> Int[Tensor, " _"]:
        return copy_to_device(torch.from_numpy(indices), self._context.mask.device)

    def _compute_inputs(self, first_reader: Component, ablated_resid: Resid) -> Float[Tensor, "token reader d_model"]:
        """Return the inputs of the sublayer whose readers start at `first_reader`."""
        source_count = self._buffer_offsets[self._context.dimensions.count_upstream_sources(first_reader)]
        mask = self._masks[first_reader][..., :source_count].index_select(0, self._context.position_group)
        return self._deltas.compute_masked_sum(mask.to(ablated_resid.dtype), ablated_resid)


def _list_computed_readers(
    dimensions: ModelDimensions, computed: Bool[np.ndarray, " source"]
) -> tuple[dict[Component, Int[np.ndarray, " _"]], dict[int, Int[np.ndarray, " _"]]]:
    """Return the reader indices of the `computed` nodes, and the indices of the computed heads.

    The first dict is keyed by each sublayer's first reader, and the second by layer.
    """
    reader_indices = dimensions.reader_indices
    source_indices = dimensions.source_indices
    logits = Component("logits")
    readers = {logits: np.array([reader_indices[logits]])}
    heads = {}
    for layer in range(dimensions.n_layers):
        if layer not in dimensions.linear_layers:
            first_head_index = source_indices[Component("head", layer)]
            heads[layer] = np.flatnonzero(computed[first_head_index : first_head_index + dimensions.n_heads])
            first_reader = Component("q", layer)
            qkv_offsets = dimensions.n_heads * np.arange(3)[:, None]
            readers[first_reader] = (reader_indices[first_reader] + qkv_offsets + heads[layer]).flatten()
        for node in (Component("attn", layer), Component("mlp", layer)):
            if node in source_indices and computed[source_indices[node]]:
                readers[node] = np.array([reader_indices[node]])
    return readers, heads


class _DeltaBuffer:
    """A preallocated, differentiable buffer of source deltas, to which the forward pass appends.

    Autograd would copy the full buffer on each in-place write. Instead, gradients accumulate in a second buffer, and a
    scalar `dependency` tensor passes through all operations so that the backward pass visits them in reverse order.
    """

    def __init__(self, like: Resid, source_count: int) -> None:
        self.tensors = {"value": like.new_empty(len(like), source_count, like.shape[1])}
        self._dependency = like.new_zeros(())
        self._length = 0

    def append(self, deltas: Float[Tensor, "token source d_model"]) -> None:
        span = slice(self._length, self._length + deltas.shape[1])
        self._dependency = _WriteDeltas.apply(self._dependency, deltas, self.tensors, span)
        self._length = span.stop

    def compute_masked_sum(
        self, mask: Float[Tensor, "token reader source"], ablated_resid: Resid
    ) -> Float[Tensor, "token reader d_model"]:
        """Return `ablated_resid + mask @ deltas`, using the first `mask.shape[2]` sources in the buffer."""
        self._dependency, inputs = _SumDeltas.apply(self._dependency, mask, ablated_resid, self.tensors)
        return inputs


class _WriteDeltas(torch.autograd.Function):
    """Copies deltas into the buffer, and reads their accumulated gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, dependency: Tensor, deltas: Tensor, tensors: dict[str, Tensor], span: slice) -> Tensor:
        tensors["value"][:, span] = deltas
        ctx.tensors = tensors
        ctx.span = span
        return dependency.clone()

    @staticmethod
    def backward(ctx: Any, dependency: Tensor) -> Any:  # type: ignore[override]
        return dependency, ctx.tensors["gradient"][:, ctx.span], None, None


class _SumDeltas(torch.autograd.Function):
    """Computes the mask-weighted sum of the buffer, and accumulates the deltas' gradient in the backward pass."""

    @staticmethod
    def forward(ctx: Any, dependency: Tensor, mask: Tensor, ablated_resid: Tensor, tensors: dict[str, Tensor]) -> Any:
        ctx.mask = mask.detach()
        ctx.tensors = tensors
        return dependency.clone(), torch.baddbmm(ablated_resid[:, None], mask, tensors["value"][:, : mask.shape[2]])

    @staticmethod
    def backward(ctx: Any, dependency: Tensor, gradient: Tensor) -> Any:  # type: ignore[override]
        tensors = ctx.tensors
        source_count = ctx.mask.shape[2]
        if "gradient" not in tensors:
            tensors["gradient"] = torch.zeros_like(tensors["value"])
        if gradient.shape[1] == 1:
            tensors["gradient"][:, :source_count].addcmul_(ctx.mask.mT, gradient)
        else:
            tensors["gradient"][:, :source_count].baddbmm_(ctx.mask.mT, gradient)
        return dependency, torch.bmm(gradient, tensors["value"][:, :source_count].mT), None, None
