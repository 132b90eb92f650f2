"""Schedules mask learning for edges, which are too many to rank in a single training stage.

1. Find the smallest prefix of the current ranking that is sufficient on the training pairs.
2. Learn a new ranking of the top candidates, for circuit sizes up to about that prefix length.
3. Repeat with the new ranking, whose sufficient prefix is shorter.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np
from jaxtyping import Float

from ..patching.attribution import estimate_effects
from .curves import build_size_grid
from .mask_learner import Schedule
from .mask_learning import LearningRounds, is_sufficient
from .scoring import CircuitScorer, Indices

MAX_SIZE_FOR_MEAN = 1000  # bounds the initial size when the criterion is the explained effect
MAX_SIZE_FOR_ERROR = 4000  # bounds it when the criterion is the per-prompt error
FIRST_ROUND_ERROR = 0.07  # each stage trains up to the circuit size that reaches its per-prompt error
SECOND_ROUND_ERROR = 0.13
MIN_CANDIDATE_COUNT = 40
TAIL_START = 500  # the rank from which a single edge has little effect on the mean
MAX_RANK_RATIO = 1.5  # in the tail, an edge may precede one of opposite sign if its rank is at most this multiple


def learn_edge_ranking_for_mean(scorer: CircuitScorer, order: Indices, pair_indices: list[int]) -> LearningRounds:
    """Yield training stages that optimise the edge ranking `order` for the mean metric on `pair_indices`.

    The objective is a small top-k circuit whose mean metric equals the full model's.
    """

    def find_sufficient_size(max_size: int) -> int:
        is_accepted = partial(is_sufficient, scorer, pair_indices=pair_indices)
        return _find_min_accepted_size(scorer, order[:max_size], 1.25, is_accepted)

    size = find_sufficient_size(MAX_SIZE_FOR_MEAN)
    if size > MAX_SIZE_FOR_MEAN / 2:
        # One metric value per prompt underdetermines hundreds of edges, so this stage adds the KL divergence.
        size_range = (size // 10, 2 * size // 3)
        schedule = Schedule(2 * size, size_range, step_count=80, learning_rate=0.2, overshoot_weight=1, kl_weight=3)
        order = yield order, schedule
        size = find_sufficient_size(size)

    candidate_count = max(2 * size, MIN_CANDIDATE_COUNT)
    size_range = (max(size // 8, 1), size)
    order = yield order, Schedule(candidate_count, size_range, step_count=120, learning_rate=0.14, overshoot_weight=0.5)
    size = find_sufficient_size(size)

    # The validation pairs may require more edges. Rewarding overshoot makes them reach the acceptance interval too.
    candidate_count = max(3 * size, MIN_CANDIDATE_COUNT)
    size_range = (max(round(0.6 * size), 1), round(1.3 * size))
    schedule = Schedule(candidate_count, size_range, step_count=120, learning_rate=0.08, overshoot_weight=-0.5)
    return (yield order, schedule)


def learn_edge_ranking_for_error(scorer: CircuitScorer, order: Indices, pair_indices: list[int]) -> LearningRounds:
    """Yield training stages that optimise the edge ranking `order` for per-prompt error on `pair_indices`."""

    def is_within_error(max_error: float, metric_values: Float[np.ndarray, " pair"]) -> bool:
        return scorer.compute_prompt_error(metric_values, pair_indices) <= max_error

    size = min(len(order) // 2, MAX_SIZE_FOR_ERROR)
    for max_error, step_count, kl_weight in ((FIRST_ROUND_ERROR, 100, 1.0), (SECOND_ROUND_ERROR, 150, 0.0)):
        size = _find_min_accepted_size(scorer, order[: max(size, 1)], 1.5, partial(is_within_error, max_error))
        schedule = Schedule(
            candidate_count=max(2 * size, MIN_CANDIDATE_COUNT),
            size_range=(max(size // 12, 1), size),
            step_count=step_count,
            learning_rate=0.12,
            overshoot_weight=1.0,
            kl_weight=kl_weight,
        )
        order = yield order, schedule
    return order


def interleave_low_ranked_edges(scorer: CircuitScorer, order: Indices) -> Indices:
    """Interleave the positive- and negative-effect edges of the ranking `order` after rank `TAIL_START`.

    The effects of the edges that a top-k circuit omits then cancel. Each effect is too small for mask learning,
    but their sum shifts the explained effect by 0.01 to 0.02.
    """
    sizes = [size for size in build_size_grid(len(order), 1, 1.5) if size >= TAIL_START]
    if len(sizes) < 2:
        return order
    effects = estimate_effects(scorer.runner, scorer.scope, steps=1).mean(1, dtype=float)[order] / scorer.gaps.mean()
    metric_values = scorer.evaluate_subsets([order[:size] for size in sizes], low_precision=True)
    explained = scorer.compute_explained_effect(metric_values)
    # The target for each prefix is its sum of estimated effects plus its measured deficit in explained effect.
    prefix_sums = np.append(0, effects.cumsum())
    target_sums = np.interp(np.arange(len(order)), sizes, prefix_sums[sizes] + explained[-1] - explained)

    ranks = list(range(sizes[0]))
    effect_sum = prefix_sums[sizes[0]]
    tail_ranks = np.arange(sizes[0], len(order))
    positive = deque(tail_ranks[effects[tail_ranks] >= 0])
    negative = deque(tail_ranks[effects[tail_ranks] < 0])
    while positive and negative:
        preferred, fallback = (positive, negative) if effect_sum < target_sums[len(ranks)] else (negative, positive)
        queue = preferred if preferred[0] <= MAX_RANK_RATIO * fallback[0] else fallback
        ranks.append(queue.popleft())
        effect_sum += effects[ranks[-1]]
    return order[[*ranks, *positive, *negative]]


def _find_min_accepted_size(
    scorer: CircuitScorer, order: Indices, growth: float, is_accepted: Callable[[Float[np.ndarray, " pair"]], bool]
) -> int:
    """Return the smallest k on a geometric grid such that the circuit `order[:k]` satisfies `is_accepted`.

    The grid has ratio `growth`. The result is `len(order)` if no circuit is accepted.
    """
    sizes = build_size_grid(len(order), 1, growth)[1:]
    metric_values = scorer.evaluate_subsets_lazily((order[:size] for size in sizes), low_precision=True)
    return next((size for size, values in zip(sizes, metric_values, strict=True) if is_accepted(values)), len(order))
