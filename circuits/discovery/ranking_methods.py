"""Ranks the members of a scope by mask learning, EAP-IG or ACDC. A ranking is an array of member indices."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from .. import config
from ..components import Edge
from ..engine import Scope, TaskRunner
from ..patching.attribution import estimate_effects
from ..runtime.stopping import run_until_stopped
from . import edge_ranking
from .mask_learner import Schedule, TrainingSet
from .mask_learning import LearningRounds, is_sufficient, run_searches
from .scoring import CircuitScorer, Indices

Attributions = Float[np.ndarray, "member pair"]
METHODS = ("mask", "gradient", "acdc")
HEAD_STEPS = 80  # the maximum number of optimisation steps for the per-prompt error, at every level except edges
LEARNING_RATE = 0.2
INITIAL_INTEGRATION_STEPS = 3
CANDIDATE_FACTOR = 3  # the number of mask logits, as a multiple of the effective member count
MIN_EFFECTIVE_COUNT = 144
MAX_EFFECTIVE_COUNT = 2400
ACDC_THRESHOLD = 0.01  # a fraction of the empty circuit's KL divergence


def compute_initial_attributions(runner: TaskRunner, scope: Scope, method: str = "mask") -> Attributions:
    """Return EAP-IG attributions, with MIB's settings if `method` is `"gradient"`, else fewer integration steps."""
    if method == "gradient":
        return estimate_effects(runner, scope, mib=True)
    return estimate_effects(runner, scope, INITIAL_INTEGRATION_STEPS)


def build_training_set(runner: TaskRunner, seed: int, pair_indices: list[int] | None = None) -> TrainingSet:
    """Return a `TrainingSet` of `pair_indices`, by default all pairs, batched independently of the other pairs."""
    if pair_indices is None:
        pair_indices = list(range(len(runner)))
    return TrainingSet(pair_indices, runner.split_into_pools(pair_indices), seed)


def learn_member_rankings(
    scorer: CircuitScorer, attributions: Attributions, searches: Sequence[tuple[TrainingSet, bool]]
) -> list[Indices]:
    """Return one member ranking for each of `searches`. Mask learning reorders the top members by attribution.

    Args:
        scorer: The scorer on the union of the training sets.
        attributions: The attributions from which each ranking is initialised.
        searches: Each search's training set, and whether it minimises the per-prompt error at every circuit size.
            Otherwise it matches the mean metric.
    """
    rounds = []
    for training_set, minimizes_error in searches:
        learn_order = _learn_ranking_for_error if minimizes_error else _learn_ranking_for_mean
        rounds.append(learn_order(scorer, attributions[:, training_set.pairs], training_set.pairs))
    orders = run_searches(scorer, rounds, [training_set for training_set, _ in searches])
    return [
        orders[index] if index in orders else _rank_members_by_mean_magnitude(attributions[:, training_set.pairs])
        for index, (training_set, _) in enumerate(searches)
    ]


def rank_members_by_error(scorer: CircuitScorer, attributions: Attributions, seed: int) -> Indices:
    """Return a member ranking that is learned on all pairs of `scorer` to minimise the per-prompt error."""
    return learn_member_rankings(scorer, attributions, [(build_training_set(scorer.runner, seed), True)])[0]


def rank_members_by_gradient(attributions: Attributions) -> Indices:
    """Return the member indices by descending absolute value of the mean of `attributions`."""
    return np.argsort(-np.abs(attributions.mean(1, dtype=float)), kind="stable")


def rank_members_by_acdc(scorer: CircuitScorer) -> Indices:
    """Return the member indices of `scorer`, ranked by ACDC (Conmy et al., arXiv 2304.14997).

    In reverse topological order, a member is removed if that increases the KL divergence by less than the threshold.
    Retained members rank first. Within each group, members are sorted by descending KL increase. On timeout or
    interrupt, untested members are treated as retained.
    """
    members = scorer.members
    is_retained = np.ones(len(members), bool)
    kl_increases = np.zeros(len(members))
    threshold = ACDC_THRESHOLD * scorer.evaluate_metric_and_kl([])[1].mean()

    def test_members() -> None:
        current_kl = 0.0
        for index in config.create_progress_bar("ACDC", len(members), reversed(range(len(members)))):
            if not is_retained[index]:
                continue
            retained_indices = np.flatnonzero(is_retained)
            kl = float(scorer.evaluate_metric_and_kl(retained_indices[retained_indices != index])[1].mean())
            kl_increases[index] = kl - current_kl
            is_retained[index] = kl_increases[index] >= threshold
            if not is_retained[index]:
                current_kl += kl_increases[index]
            member = members[index]
            if isinstance(member, Edge) and member.source.site == "input":  # the last edge into this reader
                connected_indices = scorer.drop_dangling_edges(np.flatnonzero(is_retained))
                is_retained[:] = np.isin(np.arange(len(members)), connected_indices)

    run_until_stopped(test_members)
    return np.lexsort((-kl_increases, ~is_retained))


def _learn_ranking_for_mean(
    scorer: CircuitScorer, attributions: Attributions, pair_indices: list[int]
) -> LearningRounds:
    """Yield training stages that learn a ranking whose top-k circuits match the mean metric on `pair_indices`."""
    if scorer.level_properties.has_edge_members:
        return (
            yield from edge_ranking.learn_edge_ranking_for_mean(
                scorer, _rank_members_by_mean_magnitude(attributions), pair_indices
            )
        )
    effective_count = _count_effective_members(scorer, attributions)
    min_size = max(effective_count // 24, 1)
    max_size = max(effective_count // 6, 2)
    candidate_count = CANDIDATE_FACTOR * effective_count
    schedule = Schedule(
        candidate_count, (min_size, max_size), step_count=150, learning_rate=LEARNING_RATE, overshoot_weight=0.0
    )
    # Candidates are selected by magnitude, since the attribution of a required member can have the wrong sign.
    candidates, remaining_members = np.split(rank_members_by_gradient(attributions), [candidate_count])
    # Members with negative attribution rank last, and stay last because overshoot has no loss weight.
    clean_metric, corrupt_metric = scorer.runner.get_baseline_metrics()
    gaps = clean_metric - corrupt_metric if scorer.ablation == "corrupt" else scorer.gaps
    signed_attributions = attributions.mean(1) * np.sign(gaps[pair_indices].mean())
    candidates = candidates[np.argsort(-signed_attributions[candidates], kind="stable")]
    order = yield np.concatenate([candidates, remaining_members]), schedule
    # Beyond `max_size` the ranking is close to the attribution ranking, which can add hundreds of extra members.
    if len(order) > effective_count:
        metric_values = scorer.evaluate_subsets([order[:max_size]], low_precision=True)[0]
        if not is_sufficient(scorer, metric_values, pair_indices):
            order = yield order, replace(schedule, size_range=(max_size, effective_count))
    return order


def _learn_ranking_for_error(
    scorer: CircuitScorer, attributions: Attributions, pair_indices: list[int]
) -> LearningRounds:
    """Yield training stages that learn a ranking that minimises the per-prompt error on `pair_indices`."""
    order = _rank_members_by_mean_magnitude(attributions)
    if scorer.level_properties.has_edge_members:
        return (yield from edge_ranking.learn_edge_ranking_for_error(scorer, order, pair_indices))
    effective_count = _count_effective_members(scorer, attributions)
    size_range = (max(effective_count // 48, 1), max(min(effective_count, len(order) // 2), 2))
    schedule = Schedule(CANDIDATE_FACTOR * effective_count, size_range, HEAD_STEPS, LEARNING_RATE, overshoot_weight=1.0)
    # The convergence test is calibrated only for heads and nodes without positions.
    can_stop_early = scorer.level_properties.has_node_members and not scorer.scope.positions
    return (yield order, replace(schedule, can_stop_early=can_stop_early))


def _rank_members_by_mean_magnitude(attributions: Attributions) -> Indices:
    """Return the member indices by descending mean of |`attributions`|, in which opposite signs do not cancel."""
    return np.argsort(-np.abs(attributions).mean(1), kind="stable")


def _count_effective_members(scorer: CircuitScorer, attributions: Attributions) -> int:
    """Return the member count from which mask learning derives its range of circuit sizes.

    Each head or node counts once, regardless of positions. At other levels few members have an effect, so the count
    is the number that accounts for half of the absolute attribution, clamped to a fixed range.
    """
    if scorer.level_properties.has_node_members:
        return Scope(scorer.level, scorer.scope.layers).count_members(scorer.runner.dimensions)
    cumulative_attribution = np.sort(np.abs(attributions.mean(1)))[::-1].cumsum()
    top_count = int(np.searchsorted(cumulative_attribution, cumulative_attribution[-1] / 2)) + 1
    return min(max(top_count, MIN_EFFECTIVE_COUNT), MAX_EFFECTIVE_COUNT, len(attributions))
