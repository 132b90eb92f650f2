"""Builds the patches that edit individual edges, and checks that a model supports them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce

import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component, Edge
from ..model_dimensions import ModelDimensions
from ..models.additivity import check_additive_architecture
from ..models.introspection import UnsupportedOperationError
from ..models.validation import compute_relative_error
from ..nn.attention import HeadOutputProjection
from ..nn.functional import identity
from ..nn.sequence_batch import PackedIndex
from .forward_plan import ForwardPlan, HookSite
from .interventions import EdgeEdit, FunctionEdit, PositionCopy, Replacement, build_node_masks, get_hook_site
from .model_runtime import MAX_ROUNDING_ERROR, ModelRuntime
from .position_groups import PositionGroups
from .validation import NOT_ADDITIVE_MESSAGE, check_layer_sums


def get_reader_input(dimensions: ModelDimensions, reader: Component) -> Component:
    """Return the component that identifies the residual-stream input of `reader`."""
    if reader.site == "logits":
        return Component("resid", dimensions.n_layers)
    return Component(f"{reader.site}_input", reader.layer, reader.index)


def build_edge_edit(
    runtime: ModelRuntime,
    edges_by_variant: Sequence[Collection[Edge]],
    position_groups: PositionGroups,
    build_operation: Callable[[Mapping[HookSite, Tensor]], Replacement | FunctionEdit | PositionCopy],
) -> EdgeEdit:
    """Build the patch in which variant `i` edits `edges_by_variant[i]`. All edges must have the same source.

    `build_operation` converts the masks at the source's hook site to the patch that edits its output.
    """
    (source,) = {edge.source for edges in edges_by_variant for edge in edges}
    inputs_by_variant = [
        [get_reader_input(runtime.dimensions, edge.reader).at(edge.position) for edge in edges]
        for edges in edges_by_variant
    ]
    reader_masks = build_node_masks(runtime.dimensions, inputs_by_variant, position_groups)
    source_mask = reduce(torch.logical_or, (mask.any(2, keepdim=True) for mask in reader_masks.values()))
    operation = build_operation({get_hook_site(source): source_mask})
    compute_output: Callable[[Tensor], Tensor] = identity
    if source.site == "head":
        compute_output = partial(_project_head, runtime.output_projections[source.layer], source.index)
    return EdgeEdit(
        operation.masks, operation.source_run, operation.group_table, operation, compute_output, reader_masks
    )


@torch.no_grad()
def check_edge_edits(runtime: ModelRuntime) -> None:
    """Raise `UnsupportedOperationError` unless `runtime` has an additive residual stream with per-reader input hooks.

    On the hook backend, adding a vector to the input of every reader must equal adding it to the embedding.
    """
    check_additive_architecture(runtime.model)
    if runtime.backend.capabilities.has_exact_edges:
        return
    check_layer_sums(runtime)
    dimensions = runtime.dimensions
    offset = torch.linspace(-1, 1, dimensions.d_model).to(runtime.device, runtime.dtype)

    def add_offset(activation: Tensor, tokens: PackedIndex) -> Tensor:
        return activation + offset

    def compute_logits(hook_sites: Collection[HookSite]) -> Tensor:
        return runtime.backend.run(runtime.examples, ForwardPlan(dict.fromkeys(hook_sites, (add_offset,)))).logits

    input_sites = {get_hook_site(get_reader_input(dimensions, reader)) for reader in dimensions.reader_indices}
    error = compute_relative_error(compute_logits(input_sites), compute_logits([HookSite("resid", 0)]))
    if not error <= max(runtime.tolerance, MAX_ROUNDING_ERROR):
        raise UnsupportedOperationError(NOT_ADDITIVE_MESSAGE)


def _project_head(
    projection: HeadOutputProjection, head: int, z: Float[Tensor, "token head d_head"]
) -> Float[Tensor, "token d_model"]:
    """Return the contribution of `head` to the residual stream, for the layer's head outputs `z`."""
    if projection.couples_heads:
        return projection.project_per_head(z)[:, head]
    return projection.project_per_head(z[:, head, None], torch.arange(head, head + 1, device=z.device))[:, 0]
