"""Computes the held-out curves of the mask protocol, on a grid of sizes that is dense only near `ERROR_LEVELS`.

1. Evaluate every `COARSE_STRIDE`th size of the grid, for all splits.
2. Evaluate the other sizes in each interval where any split's error can cross one of `ERROR_LEVELS`.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from jaxtyping import Float

from ..discovery.curves import Curve, compute_curve
from ..discovery.scoring import CircuitScorer, Indices
from .size_ratios import ERROR_LEVELS, Splits

Bipartition = tuple[list[int], list[int]]
"""The pair indices of the two halves of a task."""
COARSE_STRIDE = 3  # in grid points
ERROR_MARGIN_FACTOR = 1.25  # widens the range of `ERROR_LEVELS`, since a bootstrap resample shifts the errors


def compute_split_curves(
    scorer: CircuitScorer, bipartitions: Sequence[Bipartition], orders: Sequence[Indices], grid: list[int], seed: int
) -> Splits:
    """Evaluate each member ranking in `orders` on its held-out prompt pairs, at the same circuit sizes.

    Args:
        scorer: The circuit scorer for all prompt pairs.
        bipartitions: The partitions of the pair indices into two halves.
        orders: The member indices by descending importance, one ranking learned on each half of each bipartition.
        grid: The candidate sizes, ascending from 0 to the member count.
        seed: The bootstrap seed.
    """
    evaluation_halves = [half for bipartition in bipartitions for half in bipartition[::-1]]
    values_by_size = {
        0: np.tile(scorer.empty_metric, (len(orders), 1)),
        grid[-1]: np.tile(scorer.full_metric, (len(orders), 1)),
    }
    values_by_size |= _evaluate_sizes(scorer, bipartitions, orders, sorted({1, *grid[::COARSE_STRIDE]} - {0, grid[-1]}))
    errors_by_size = {
        size: np.array(list(map(scorer.compute_prompt_error, values, evaluation_halves, strict=True)))
        for size, values in values_by_size.items()
    }
    values_by_size |= _evaluate_sizes(scorer, bipartitions, orders, _select_fine_sizes(grid, errors_by_size))

    sizes = np.array(sorted(values_by_size))
    tables = np.stack([values_by_size[size] for size in sorted(values_by_size)], 1)
    curves = []
    for order, table, pair_indices in zip(orders, tables, evaluation_halves, strict=True):
        curve = replace(compute_curve(scorer, order, "held-out", seed, [0]), sizes=sizes, scores=table)
        curves.append(_select_curve_pairs(scorer, curve, pair_indices))
    return Splits(tuple(curves), tuple(map(np.array, evaluation_halves)), scorer.runner.clusters)


def _evaluate_sizes(
    scorer: CircuitScorer, bipartitions: Sequence[Bipartition], orders: Sequence[Indices], sizes: list[int]
) -> dict[int, Float[np.ndarray, "split pair"]]:
    """Return the metric per split and pair at each of `sizes`. Only a split's held-out pairs have valid values."""
    distinct_sizes = [size for size in sizes if len({np.sort(order[:size]).tobytes() for order in orders}) > 1]
    values_by_size = {size: np.empty((len(orders), len(scorer.runner))) for size in sizes}
    for index, (first_half, _) in enumerate(bipartitions):
        # Each pair uses the ranking learned on the opposite half, so one pass evaluates both splits.
        pair_orders = np.tile(orders[2 * index], (len(scorer.runner), 1))
        pair_orders[first_half] = orders[2 * index + 1]
        # Outside `distinct_sizes`, all rankings select the same members, so the first bipartition's values are reused.
        pending_sizes = distinct_sizes if index else sizes
        table = scorer.evaluate_pair_rankings(pair_orders.T, pending_sizes)
        for size, values in zip(pending_sizes, table, strict=True):
            values_by_size[size][2 * index :] = values
    return values_by_size


def _select_fine_sizes(grid: list[int], errors_by_size: dict[int, Float[np.ndarray, " split"]]) -> list[int]:
    """Return the unevaluated sizes of `grid` at which the error curve may last cross one of `ERROR_LEVELS`.

    `errors_by_size` maps each evaluated size to its error per split. The sizes between two consecutive keys are
    selected if, for any split, the error at the larger size is at most `max_error` and either error is at least
    `min_error`. These bounds are the range of `ERROR_LEVELS`, widened by `ERROR_MARGIN_FACTOR`.
    """
    min_error = ERROR_LEVELS[0] / ERROR_MARGIN_FACTOR
    max_error = ERROR_LEVELS[-1] * ERROR_MARGIN_FACTOR
    fine_sizes = []
    for left_size, right_size in pairwise(sorted(errors_by_size)):
        left_errors, right_errors = errors_by_size[left_size], errors_by_size[right_size]
        if ((right_errors <= max_error) & (np.maximum(left_errors, right_errors) >= min_error)).any():
            fine_sizes += [size for size in grid if left_size < size < right_size]
    return fine_sizes


def _select_curve_pairs(scorer: CircuitScorer, curve: Curve, pair_indices: list[int]) -> Curve:
    """Restrict `curve`, which covers all pairs of `scorer`, to `pair_indices`."""
    clusters = scorer.runner.clusters.select(pair_indices)
    return replace(
        curve,
        scores=curve.scores[:, pair_indices],
        full=curve.full[pair_indices],
        empty=curve.empty[pair_indices],
        provenance=replace(curve.provenance, n_pairs=len(pair_indices), clusters=clusters),
    )
