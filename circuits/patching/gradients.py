"""First-order estimates of the effects of many interventions, from one backward pass per interpolation step.

1. Attach a mask of zeros to every member. A mask value of 1 would apply that member's intervention.
2. Run the model once per interpolation step, and differentiate each pair's metric with respect to the masks.
3. Average the gradients over the steps.
"""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Component
from ..engine import (
    ActivationSource,
    EdgeGradientMask,
    GradientMask,
    HookSite,
    Intervention,
    PositionGroups,
    PositionGroupTable,
    Replacement,
    Scope,
    TaskRunner,
    check_free_memory,
    get_hook_site,
)


def compute_node_gradients(
    runner: TaskRunner,
    components: Sequence[Component],
    base_run: ActivationSource,
    source_run: ActivationSource,
    interpolation_weights: Sequence[float],
) -> Float[np.ndarray, "component pair"]:
    """Estimate the metric change when each of `components` is patched from `source_run` into `base_run`.

    The gradient is averaged over one run per value of `interpolation_weights`. A weight of 0 uses the embeddings of
    `base_run`, and a weight of 1 those of the pair's other prompt.
    """
    hook_sites = dict.fromkeys(map(get_hook_site, components))
    unit_counts = [runner.dimensions.count_components(*hook_site) for hook_site in hook_sites]
    offsets = dict(zip(hook_sites, np.cumsum([0, *unit_counts]).tolist(), strict=False))

    def build_intervention(mask: Tensor, group_table: PositionGroupTable) -> Intervention:
        masks = dict(zip(hook_sites, mask.split(unit_counts, 2), strict=True))
        interpolation = _build_embedding_interpolation(base_run, interpolation_weights)
        return Intervention(base_run, (interpolation, GradientMask(masks, source_run, group_table)))

    return _compute_mask_gradients(
        runner,
        build_intervention,
        column_count=sum(unit_counts),
        columns=np.array([offsets[get_hook_site(component)] + component.index for component in components]),
        positions=[component.position for component in components],
        position_groups=runner.get_position_groups(components),
        step_count=len(interpolation_weights),
    )


def compute_edge_gradients(
    runner: TaskRunner, positions: Sequence[str], interpolation_weights: Sequence[float]
) -> Float[np.ndarray, "edge pair"]:
    """Compute (the source's clean − ablated output) · (the mean gradient at the reader's input) for every edge.

    If `positions` is not empty, each edge has one row per position. `interpolation_weights` is as in
    `compute_node_gradients`, with the clean run as the base.
    """
    valid_edge_mask = runner.dimensions.valid_edge_mask

    def build_intervention(mask: Tensor, group_table: PositionGroupTable) -> Intervention:
        edges = EdgeGradientMask(mask.unflatten(2, valid_edge_mask.shape), runner.ablation_source, group_table)
        interpolation = _build_embedding_interpolation(ActivationSource.CLEAN, interpolation_weights)
        return Intervention(ActivationSource.CLEAN, (interpolation,), edges)

    edge_columns = np.flatnonzero(valid_edge_mask)
    edge_positions: list[str | None] = [*positions] or [None]
    gradients = _compute_mask_gradients(
        runner,
        build_intervention,
        column_count=valid_edge_mask.size,
        columns=edge_columns.repeat(len(edge_positions)),
        positions=edge_positions * len(edge_columns),
        position_groups=runner.get_position_groups(Component("input", position=name) for name in positions),
        step_count=len(interpolation_weights),
    )
    # The mask's gradient is that of corrupt − clean. Unlike negation, subtraction from 0 does not produce -0.0.
    return np.subtract(0, gradients, out=gradients)


def compute_link_gradients(runner: TaskRunner, scope: Scope, steps: int) -> Float[np.ndarray, "member pair"]:
    """Integrate the gradient of each link's keep weight, as all weights in `scope` rise together from 0 to 1.

    The integral uses the midpoint rule with `steps` intervals. Its sum over all links approximates their joint effect.
    """
    dimensions = runner.dimensions
    links = cast(list[Component], scope.list_members(dimensions))
    position_groups = runner.get_position_groups(links)
    hook_sites = scope.list_hook_sites(dimensions)
    key_count = len(scope.positions)
    key_to_groups = torch.zeros(key_count, position_groups.count)
    for key_index, key in enumerate(scope.positions):
        key_to_groups[key_index, position_groups.by_position[key]] = 1
    ablation_weights = ((torch.arange(steps) + 0.5) / steps)[:, None, None]

    def build_intervention(keep_offsets: Tensor, group_table: PositionGroupTable) -> Intervention:
        offsets_by_key = keep_offsets.unflatten(2, (len(hook_sites), dimensions.n_heads, key_count))
        offsets_by_group = offsets_by_key @ key_to_groups.to(keep_offsets.device)
        masks = {
            hook_site: ablation_weights.to(keep_offsets.device) - layer_offsets.flatten(2)
            for hook_site, layer_offsets in zip(hook_sites, offsets_by_group.unbind(2), strict=True)
        }
        return Intervention(ActivationSource.CLEAN, (Replacement(masks, runner.ablation_source, group_table),))

    head_offsets = {hook_site.layer: index * dimensions.n_heads for index, hook_site in enumerate(hook_sites)}
    key_indices = {key: index for index, key in enumerate(scope.positions)}
    columns = [(head_offsets[link.layer] + link.index) * key_count + key_indices[str(link.key)] for link in links]
    return _compute_mask_gradients(
        runner,
        build_intervention,
        column_count=len(hook_sites) * dimensions.n_heads * key_count,
        columns=np.array(columns),
        positions=[link.position for link in links],
        position_groups=position_groups,
        step_count=steps,
    )


def _build_embedding_interpolation(base_run: ActivationSource, weights: Sequence[float]) -> Replacement:
    """Build a patch with one variant per weight, which interpolates the embeddings towards the other prompt's."""
    mask = torch.tensor(weights, dtype=torch.float)[:, None, None]
    other_run = ActivationSource.CORRUPT if base_run is ActivationSource.CLEAN else ActivationSource.CLEAN
    return Replacement({HookSite("resid", 0): mask}, other_run if any(weights) else base_run)  # a task may be unpaired


def _compute_mask_gradients(
    runner: TaskRunner,
    build_intervention: Callable[[Tensor, PositionGroupTable], Intervention],
    *,
    column_count: int,
    columns: Int[np.ndarray, " member"],
    positions: Sequence[str | None],
    position_groups: PositionGroups,
    step_count: int,
) -> Float[np.ndarray, "member pair"]:
    """Compute the gradient of each pair's metric with respect to each member's mask entry, averaged over steps.

    Args:
        runner: The task runner.
        build_intervention: Maps a mask of zeros and its position group table to an intervention.
        column_count: The size of the mask's last axis.
        columns: Each member's index along that axis.
        positions: Each member's position name, or None for all tokens.
        position_groups: The position groups that cover `positions`.
        step_count: The number of variants in the intervention.
    """
    check_free_memory(8 * len(columns) * len(runner), f"Storing {len(columns):,} effects for each pair")
    position_indices = {name: index for index, name in enumerate(position_groups.by_position)}
    rows = np.array([position_indices[position] for position in positions])
    mask_indices = torch.from_numpy(np.stack([rows, columns]))
    gradient_sums = runner.compute_pair_gradients(build_intervention, column_count, position_groups, mask_indices)
    return np.divide(gradient_sums, step_count, out=gradient_sums)
