"""Batches the mask learning of several searches, such as those of different seeds, splits and criteria.

1. Each search is a generator. It yields its member ranking with a `Schedule`, and receives the learned ranking.
2. Each pending training stage gets a `MaskLearner`.
3. A step runs one minibatch per learner in a single forward and backward pass, with one mask per row.
4. Under the GPU schedule the minibatches repeat, so steps are replayed as CUDA graphs.
5. Between steps, a learner whose ranking has converged is removed from the batch.

The minibatches, circuit sizes and updates of a search do not depend on the other searches in the batch.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from .. import config
from ..engine import copy_to_device
from ..metrics.model_output import ModelOutput
from ..runtime.stopping import run_until_stopped
from .mask_learner import MaskLearner, Schedule, TrainingSet
from .minibatches import BASE_ROW_COUNT, MAX_MASK_ELEMENTS, Minibatch
from .scoring import CircuitScorer, Indices

LearningRounds = Generator[tuple[Indices, Schedule], Indices, Indices]
"""A generator that yields the training stages of one search, and returns its final member ranking."""
StepBatch = tuple[tuple[MaskLearner, Minibatch], ...]
SUFFICIENT_EFFECT = 0.95


@torch.inference_mode(False)
def run_searches(
    scorer: CircuitScorer, searches: Sequence[LearningRounds], training_sets: Sequence[TrainingSet]
) -> dict[int, Indices]:
    """Train each of `searches` on its element of `training_sets`, and return a member ranking per search index.

    On timeout or interrupt, return the current rankings and omit searches that have not started.
    """
    orders: dict[int, Indices] = {}
    learners: dict[int, MaskLearner] = {}  # the learners of the current training stage, by search index

    def collect_orders() -> None:
        orders.update({index: learner.get_member_ranking() for index, learner in learners.items()})
        learners.clear()

    def run_rounds() -> None:
        active_indices = list(range(len(searches)))
        while active_indices:
            for index in active_indices:
                search = searches[index]
                try:
                    order, schedule = search.send(orders[index]) if index in orders else next(search)
                except StopIteration as stop:
                    orders[index] = stop.value
                else:
                    learners[index] = MaskLearner(scorer, order, schedule, training_sets[index])
            if active_indices := list(learners):
                _train_learners(scorer, list(learners.values()))
                collect_orders()

    run_until_stopped(run_rounds)
    collect_orders()
    return orders


def is_sufficient(scorer: CircuitScorer, metric_values: Float[np.ndarray, " pair"], pair_indices: list[int]) -> bool:
    """Return whether the explained effect of `metric_values` on `pair_indices` is at least `SUFFICIENT_EFFECT`."""
    return bool(scorer.compute_explained_effect(metric_values, pair_indices) >= SUFFICIENT_EFFECT)


def _train_learners(scorer: CircuitScorer, learners: list[MaskLearner]) -> None:
    """Run the optimisation steps of `learners`, with as many learners per step as the mask size allows."""
    runner = scorer.runner
    masks = scorer.masks
    run_step = runner.build_step_runner(scorer.empty_circuit)
    row_count = learners[0].row_count
    if scorer.level_properties.has_edge_members and row_count == BASE_ROW_COUNT:
        group_size = 1  # a forward pass computes every node that any row requires, which is too slow on a CPU
    else:
        group_size = max(MAX_MASK_ELEMENTS // (row_count * masks.column_count * masks.position_groups.count), 1)
    by_pool = not runner.can_cache_base_runs(scorer.empty_circuit)
    step_count = sum(len(learner.minibatches) for learner in learners)
    with torch.enable_grad(), config.create_progress_bar("Learning a mask", step_count) as progress_bar:
        for batch in _group_steps(learners, group_size, by_pool):
            run_step(batch, partial(_run_training_step, scorer, batch))
            for learner, _ in batch:
                learner.check_convergence()
            progress_bar.update(len(batch))


def _group_steps(learners: list[MaskLearner], group_size: int, by_pool: bool) -> Iterator[StepBatch]:
    """Yield the minibatches of `learners` in order, with at most `group_size` learners per step, until they converge.

    If `by_pool` is True, consecutive steps use minibatches with the same `Minibatch.pool` for as long as possible,
    so that they reuse cached base runs.
    """
    queues = {learner: deque(learner.minibatches) for learner in learners}
    pool: tuple[int, ...] = ()
    while active_learners := [learner for learner in learners if queues[learner] and not learner.has_converged]:
        if by_pool:
            next_pools = [queues[learner][0].pool for learner in active_learners]
            pool = pool if pool in next_pools else next_pools[0]
            active_learners = [learner for learner in active_learners if queues[learner][0].pool == pool]
        yield tuple((learner, queues[learner].popleft()) for learner in active_learners[:group_size])


def _run_training_step(scorer: CircuitScorer, batch: StepBatch) -> None:
    """Run one forward and backward pass on `batch` and update each learner, without host synchronisation."""
    runner = scorer.runner
    masks = scorer.masks
    learners = [learner for learner, _ in batch]
    all_logits = torch.cat([learner.logits for learner in learners]).requires_grad_()
    logit_counts = [len(learner.logits) for learner in learners]
    keep_masks = [
        learner.build_keep_mask(logits, len(minibatch.pairs))
        for (learner, minibatch), logits in zip(batch, all_logits.split(logit_counts), strict=True)
    ]
    support = masks.build_keep_mask([learner.candidates for learner in learners])
    pair_indices = [index for _, minibatch in batch for index in minibatch.pairs]
    intervention = masks.build_intervention(
        torch.cat(keep_masks), scorer.source_run, masks.position_groups.table, support
    )
    intervention = replace(intervention, pair_indices=torch.tensor(pair_indices))
    loss_terms = np.concatenate([learner.get_loss_terms(minibatch) for learner, minibatch in batch])
    uses_kl = any(learner.kl_weight for learner in learners)

    def compute_loss(output: ModelOutput, variant_indices: Int[Tensor, " case"]) -> Float[Tensor, " case"]:
        device_terms = copy_to_device(torch.from_numpy(loss_terms), variant_indices.device)
        full_metric, gap, overshoot_weight, kl_weight = device_terms[variant_indices].T
        overshoot = (runner.compute_metric(output) - full_metric) / gap
        loss = torch.maximum(-overshoot, overshoot_weight * overshoot)
        return (
            loss - kl_weight * output.compute_metric("kl") if uses_kl else loss
        )  # the `kl` metric is the negated divergence

    pool = list(dict.fromkeys(index for _, minibatch in batch for index in minibatch.pool))
    gradient = runner.compute_gradient(intervention, all_logits, sorted(set(pair_indices)), pool, compute_loss)
    for learner, learner_gradient in zip(learners, gradient.split(logit_counts), strict=True):
        learner.apply_gradient(learner_gradient)
