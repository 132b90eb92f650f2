"""Converts subsets of members to interventions, and evaluates the task metric under them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Ablation, Component, Member
from ..config import emit_warning
from ..engine import (
    ActivationSource,
    Intervention,
    MeasureFn,
    MemberMasks,
    PositionGroupTable,
    Scope,
    TaskRunner,
    copy_to_device,
    get_residual_stream_sites,
    resolve_ablation,
)
from ..metrics import circuit_statistics
from ..metrics.model_output import ModelOutput
from ..results.gap_validation import check_gap
from ..results.statistics import is_consistent_with_zero
from ..sites import get_level_properties

Indices = Int[np.ndarray, " _"]
Subset = Sequence[int] | np.ndarray
"""Indices into `CircuitScorer.members`."""


class CircuitScorer:
    """Evaluates the clean prompts with a subset of `members` retained and the rest of `scope` ablated.

    Args:
        runner: The model and the pairs to evaluate.
        scope: The level, layers and positions in which members outside the subset are ablated.
        members: The members that subsets index. The default is all members of `scope`.
        ablation: The source of the ablated activations. The default is the runner's.
    """

    def __init__(
        self,
        runner: TaskRunner,
        scope: Scope,
        members: Sequence[Member] | None = None,
        ablation: Ablation | None = None,
    ) -> None:
        self.runner = runner
        self.scope = scope
        self.level = scope.level
        self.level_properties = get_level_properties(scope.level)
        self.ablation = resolve_ablation(runner.task, ablation or runner.ablation)
        self.source_run = ActivationSource(self.ablation)
        self._members = members
        self._empty_cache_key = ("empty", scope.level, scope.layers, self.ablation)
        if members is None and self.level_properties.has_edge_members:  # avoids constructing each `Edge`
            position_groups = runner.get_position_groups(Component("input", position=name) for name in scope.positions)
            self.masks = MemberMasks(runner.dimensions, scope, None, position_groups)
        else:
            self.masks = MemberMasks(runner.dimensions, scope, self.members, runner.get_position_groups(self.members))

    @cached_property
    def members(self) -> Sequence[Member]:
        return self.scope.list_members(self.runner.dimensions) if self._members is None else self._members

    @cached_property
    def names(self) -> list[str]:
        if self._members is None:
            return self.scope.list_member_names(self.runner.dimensions)
        return list(map(str, self._members))

    @cached_property
    def empty_circuit(self) -> Intervention:
        """The intervention that ablates every member."""
        return self.masks.build_intervention(self.masks.build_keep_mask([[]]), self.source_run, None)

    @cached_property
    def full_metric(self) -> Float[np.ndarray, " pair"]:
        """The metric values of the full model. The base runs also record the hook sites that circuits require."""
        if self.level_properties.has_edge_members:
            return self.runner.get_baseline_metrics(get_residual_stream_sites(self.runner.dimensions))[0]
        return self.runner.get_baseline_metrics(self.empty_circuit.required_sites)[0]

    @cached_property
    def empty_metric(self) -> Float[np.ndarray, " pair"]:
        """The metric values of the empty circuit. Raises `ZeroGapError` if their mean equals the full model's."""
        cache = self.runner.result_cache
        if self._empty_cache_key not in cache:
            cache[self._empty_cache_key] = self.evaluate_subsets([[]])[0]
        metric_values = cache[self._empty_cache_key]
        check_gap(self.runner, self.full_metric, metric_values, "The full model and the empty circuit")
        gaps = self.full_metric - metric_values
        if not self.runner.task.is_paired and is_consistent_with_zero(gaps, self.runner.clusters):
            emit_warning(
                "The full model and the empty circuit do not differ significantly on these texts, so the explained "
                "effect is mostly noise. Add texts, or use a level or an ablation that removes more."
            )
        return metric_values

    @cached_property
    def empty_kl(self) -> Float[np.ndarray, " pair"]:
        return self.evaluate_metric_and_kl([])[1]

    @cached_property
    def gaps(self) -> Float[np.ndarray, " pair"]:
        return self.full_metric - self.empty_metric

    @property
    def lookahead(self) -> int:
        """The number of circuits that the device evaluates with about the latency of one. It is 1 on a CPU."""
        return min(max(2 * self.runner.min_microbatch_size // len(self.runner), 1), self.masks.block_size)

    def evaluate_subsets(
        self,
        subsets: Sequence[Subset],
        measure: MeasureFn | None = None,
        *,
        complement: bool = False,
        low_precision: bool = False,
    ) -> Float[np.ndarray, "subset pair ..."]:
        """Return the metric value on each pair with each of `subsets` retained.

        Args:
            subsets: One set of member indices for each circuit.
            measure: A function of the model output that replaces the task metric.
            complement: Whether to ablate each subset and retain the rest of the scope instead.
            low_precision: Whether bfloat16 is allowed. Reported values must not use it.
        """
        masks = self.masks

        def build_intervention(chunk: Sequence[Subset]) -> Intervention:
            keep_mask = masks.build_keep_mask(chunk)
            return masks.build_intervention(
                ~keep_mask if complement else keep_mask, self.source_run, masks.position_groups.table
            )

        return self.runner.evaluate_variants(
            subsets,
            build_intervention,
            measure,
            label="Scoring circuits",
            block_size=masks.block_size,
            low_precision=low_precision,
        )

    def map_subsets_lazily[Value](
        self, evaluate: Callable[[Sequence[Any]], Iterable[Value]], subsets: Iterable[Subset]
    ) -> Iterator[Value]:
        """Apply `evaluate` to `subsets` in chunks of `lookahead`, so that the caller can stop at the first match."""
        for chunk in batched(subsets, self.lookahead):  # noqa: B911
            yield from evaluate(chunk)

    def evaluate_subsets_lazily(
        self, subsets: Iterable[Subset], low_precision: bool = False
    ) -> Iterator[Float[np.ndarray, " pair"]]:
        """Yield the metric values of each of `subsets`, evaluated on demand."""
        return self.map_subsets_lazily(partial(self.evaluate_subsets, low_precision=low_precision), subsets)

    def evaluate_pair_rankings(
        self, orders: Int[np.ndarray, "member pair"], sizes: Sequence[int]
    ) -> Float[np.ndarray, "size pair"]:
        """Return the metric values of top-k circuits for each k in `sizes`. `orders` holds one ranking per pair."""
        masks = self.masks
        pair_count = len(self.runner)
        group_table = self.runner.build_per_pair_group_table(range(pair_count), masks.position_groups)

        def build_intervention(chunk: Sequence[int]) -> Intervention:
            keep_mask = masks.build_keep_mask([top_indices for size in chunk for top_indices in orders[:size].T])
            keep_mask = keep_mask.view(len(chunk), -1, masks.column_count)
            return masks.build_intervention(keep_mask, self.source_run, group_table)

        block_size = max(masks.block_size // pair_count, 1)
        return self.runner.evaluate_variants(sizes, build_intervention, label="Scoring circuits", block_size=block_size)

    def evaluate_metric_and_kl(self, subset: Subset) -> Float[np.ndarray, "2 pair"]:
        """Return the metric values and the KL divergences from the full model, with `subset` retained.

        If the empty circuit is not cached yet, it is evaluated in the same call. With an internal metric, the forward
        pass computes no logits, so the KL divergences are NaN.
        """

        def compute_metric_and_kl(output: ModelOutput) -> Float[Tensor, "row 2"]:
            return torch.stack([self.runner.compute_metric(output), -output.compute_metric("kl")], 1)

        cache = self.runner.result_cache
        subsets = [subset] if self._empty_cache_key in cache else [subset, []]
        if self.runner.metric_reader is None:
            values = self.evaluate_subsets(subsets, compute_metric_and_kl)
        else:
            values = np.pad(self.evaluate_subsets(subsets)[..., None], [(0, 0), (0, 0), (0, 1)], constant_values=np.nan)
        cache.setdefault(self._empty_cache_key, values[-1, :, 0])
        return values[0].T

    def compute_mask_gradients(self, subset: Indices) -> Float[np.ndarray, "member pair"]:
        """Return the gradient of the metric with respect to each mask weight of `subset`, with `subset` retained."""
        gradients = np.zeros((len(subset), len(self.runner)))
        if not len(subset):
            return gradients
        masks = self.masks
        keep_mask = masks.build_keep_mask([subset])
        member_indices, select_columns = masks.get_member_columns(subset)

        def build_intervention(perturbation: Tensor, group_table: PositionGroupTable) -> Intervention:
            perturbation = perturbation.to(self.runner.runtime.mask_device)
            pair_count = -(-perturbation.shape[1] // masks.position_groups.count)
            pair_masks = copy_to_device(keep_mask, perturbation.device).repeat(1, pair_count, 1)
            return masks.build_intervention(pair_masks + perturbation, self.source_run, group_table, support=keep_mask)

        column_gradients = self.runner.compute_pair_gradients(
            build_intervention, masks.column_count, masks.position_groups, select_columns
        )
        np.add.at(gradients, member_indices, column_gradients)
        return gradients

    def drop_dangling_edges(self, subset: Indices) -> Indices:
        """Return the edges of `subset` that lie on a path from the input to the metric. The others have no effect.

        Under mean or zero ablation, return all of `subset`, since a node without retained inputs can have an effect.
        """
        if (
            not self.level_properties.has_edge_members
            or not len(subset)
            or self.ablation not in ("corrupt", "resample")
        ):
            return subset
        columns = self.masks.edge_columns[subset]
        if (reader := self.runner.metric_reader) is not None:  # the metric's node replaces the logits' inputs
            dimensions = self.runner.dimensions
            first_output_column = dimensions.valid_edge_mask.size - len(dimensions.source_indices)
            subset, columns = subset[columns < first_output_column], columns[columns < first_output_column]
            columns = np.append(columns, first_output_column + dimensions.source_indices[reader.component.node])
        is_connected = self.runner.runtime.reachability.find_connected_edges(columns)[: len(subset)]
        return subset[is_connected]

    def compute_explained_effect(
        self, metric_values: Float[np.ndarray, "*subset pair"], pair_indices: list[int] | None = None
    ) -> Any:
        """Return the explained effect of `metric_values` on `pair_indices`, by default on all pairs."""
        return circuit_statistics.compute_explained_effect(*self._select_pairs(metric_values, pair_indices))

    def compute_prompt_error(
        self, metric_values: Float[np.ndarray, "*subset pair"], pair_indices: list[int] | None = None
    ) -> Any:
        """Return the per-prompt error of `metric_values` on `pair_indices`, by default on all pairs."""
        return circuit_statistics.compute_prompt_error(*self._select_pairs(metric_values, pair_indices))

    def _select_pairs(self, metric_values: np.ndarray, pair_indices: list[int] | None) -> tuple[np.ndarray, ...]:
        """Return `metric_values`, `full_metric` and `empty_metric`, restricted to `pair_indices`."""
        arrays = (metric_values, self.full_metric, self.empty_metric)
        return arrays if pair_indices is None else tuple(array[..., pair_indices] for array in arrays)
