"""Holds the trainable state of one search: one logit per candidate member, and the top-k masks derived from them.

The method adapts Matryoshka attribution (arXiv 2609.25518). Unlike a ranking by attribution, it accounts for members
that interact or cancel.

1. Initialise each candidate's logit to −log(rank).
2. For each row of a minibatch, sample a size k, and relax the top-k mask of the logits to a sigmoid that sums to k.
3. Update the logits by Adam on the rows' losses, while the sigmoid temperature decreases.
4. Stop after the last step, or when the ranking has converged (`convergence`). Sort the candidates by descending logit.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..engine import check_gradient, copy_to_device
from .convergence import MIN_STEPS, ConvergenceMonitor
from .minibatches import Minibatch, draw_minibatches, get_row_count
from .scoring import CircuitScorer, Indices

TEMPERATURES = (0.35, 0.15)  # at the first and last step, so that the final masks are close to binary
MIN_WEIGHT = 0.01  # smaller mask weights are set to 0, so that the forward pass can skip unused nodes
DECAY_FRACTION = 0.4  # the final fraction of the steps, over which the learning rate decays
BISECTION_STEPS = 24
LEARNING_RATE_COLUMN, TEMPERATURE_COLUMN, FIRST_SIZE_COLUMN = range(3)  # of the step table


@dataclass(frozen=True)
class Schedule:
    """The hyperparameters of one training stage of mask learning."""

    candidate_count: int  # the number of top-ranked members that get a trainable mask logit
    size_range: tuple[int, int]  # k is sampled log-uniformly from this range
    step_count: int  # on a CPU; see `draw_minibatches`
    learning_rate: float
    overshoot_weight: float  # the loss weight of a metric above the full model's; a metric below it has weight 1
    kl_weight: float = 0.0  # the loss weight of the KL from the full model, divided by the empty circuit's KL
    can_stop_early: bool = False  # whether the stage ends when the member ranking has converged


@dataclass(frozen=True)
class TrainingSet:
    """The training pairs and the random seed of one search."""

    pairs: list[int]  # indices into the scorer's task
    pools: list[list[int]]  # from `TaskRunner.split_into_pools`, on `pairs` or a superset
    seed: int


class MaskLearner:
    """Optimises the mask logits of one training stage. Its logits and optimiser state stay on `mask_device`."""

    def __init__(self, scorer: CircuitScorer, order: Indices, schedule: Schedule, training_set: TrainingSet) -> None:
        device = scorer.runner.runtime.mask_device
        rng = np.random.default_rng(training_set.seed)
        pair_indices = training_set.pairs
        self.candidates, self._remaining_members = np.split(order, [schedule.candidate_count])
        self._masks = scorer.masks.select_members(self.candidates, device)
        self.row_count = get_row_count(scorer.runner, scorer.masks)
        self.minibatches = draw_minibatches(pair_indices, training_set.pools, self.row_count, schedule.step_count, rng)
        self._step_table = copy_to_device(_build_step_table(self.minibatches, schedule, rng), device)
        self._step_index = torch.zeros(1, dtype=torch.long, device=device)

        self._full_metric = scorer.full_metric
        self._gap = float(scorer.gaps[pair_indices].mean())
        self._overshoot_weight = schedule.overshoot_weight
        self.kl_weight = 0.0
        if schedule.kl_weight and scorer.runner.metric_reader is None:  # an internal metric yields no logits
            self.kl_weight = schedule.kl_weight / max(float(scorer.empty_kl[pair_indices].mean()), 1e-9)

        self.logits = -torch.arange(1, len(self.candidates) + 1, device=device).log()
        self._learning_rate = torch.zeros((), device=device)
        self._optimizer = torch.optim.Adam(
            [self.logits], self._learning_rate, fused=True, capturable=device.type == "cuda"
        )
        self.has_converged = False
        stop_steps = _get_stop_steps(self.minibatches) if schedule.can_stop_early else None
        self._monitor = ConvergenceMonitor(self.logits, schedule.size_range, stop_steps) if stop_steps else None

    def get_loss_terms(self, minibatch: Minibatch) -> Float[np.ndarray, "row 4"]:
        """Return the full-model metric value, gap, overshoot weight and KL weight for each row of `minibatch`."""
        constants = (self._gap, self._overshoot_weight, self.kl_weight)
        return np.array([(self._full_metric[index], *constants) for index in minibatch.pairs], dtype=np.float32)

    def build_keep_mask(
        self, logits: Float[Tensor, " member"], row_count: int
    ) -> Float[Tensor, "row position_group column"]:
        """Return `row_count` relaxed top-k masks for the current step, differentiable with respect to `logits`."""
        step = self._step_table.index_select(0, self._step_index)[0]
        sizes = step[FIRST_SIZE_COLUMN : FIRST_SIZE_COLUMN + row_count]
        weights = _relax_top_k(logits / step[TEMPERATURE_COLUMN], sizes)
        # A GPU accumulates a mask's gradient in a nondeterministic order. In float64, rounding removes the difference.
        return self._masks.scatter_weights(weights if weights.device.type == "cpu" else weights.double())

    def apply_gradient(self, gradient: Float[Tensor, " member"]) -> None:
        """Update `logits` by one Adam step on `gradient`, and increment the step index."""
        self._learning_rate.copy_(self._step_table.index_select(0, self._step_index)[0, LEARNING_RATE_COLUMN])
        self.logits.grad = gradient
        self._optimizer.step()
        self.logits.grad = None
        self._step_index += 1
        if self._monitor is not None:
            self._monitor.accumulate_logits()

    def check_convergence(self) -> None:
        """Set `has_converged` and the final `logits` if the ranking has converged. Call it once after each step."""
        if self._monitor is not None and (mean_logits := self._monitor.finish_step()) is not None:
            self.logits = mean_logits
            self.has_converged = True

    def get_member_ranking(self) -> Indices:
        """Return the member ranking: `candidates` by descending logit, then the other members in their input order."""
        permutation = check_gradient(self.logits.cpu()).argsort(descending=True, stable=True).numpy()
        return np.concatenate([self.candidates[permutation], self._remaining_members])


def _get_stop_steps(minibatches: list[Minibatch]) -> range:
    """Return the step counts at which early stopping is allowed: after one epoch, and before learning rate decay.

    A decaying learning rate stabilises any ranking, which would be misdetected as convergence.
    """
    first_steps: dict[int, int] = {}
    for step, minibatch in enumerate(minibatches, 1):
        for pair_index in minibatch.pairs:
            first_steps.setdefault(pair_index, step)
    return range(max(MIN_STEPS, *first_steps.values()), round((1 - DECAY_FRACTION) * len(minibatches)) + 1)


def _build_step_table(
    minibatches: list[Minibatch], schedule: Schedule, rng: np.random.Generator
) -> Float[Tensor, "step column"]:
    """Return each step's learning rate, temperature, and one circuit size k per row by stratified sampling."""
    row_counts = [len(minibatch.pairs) for minibatch in minibatches]
    table = np.zeros((len(minibatches), FIRST_SIZE_COLUMN + max(row_counts)), dtype=np.float32)
    progress = np.arange(len(table)) / len(table)
    table[:, LEARNING_RATE_COLUMN] = schedule.learning_rate * np.minimum((1 - progress) / DECAY_FRACTION + 0.05, 1)
    table[:, TEMPERATURE_COLUMN] = np.interp(progress, (0, 1), TEMPERATURES)
    log_min, log_max = np.log(schedule.size_range)
    for sizes, row_count in zip(table[:, FIRST_SIZE_COLUMN:], row_counts, strict=True):
        quantiles = (rng.permutation(row_count) + rng.random(row_count)) / row_count
        sizes[:row_count] = np.exp(log_min + (log_max - log_min) * quantiles).round()
    return torch.from_numpy(table)


def _relax_top_k(logits: Float[Tensor, " member"], sizes: Float[Tensor, " row"]) -> Float[Tensor, "row member"]:
    """Return sigmoid(`logits` − threshold), with a threshold per row that bisection sets so the rows sum to `sizes`."""
    with torch.no_grad():
        threshold = ((logits.max() + logits.min()) / 2).repeat(len(sizes), 1)
        radius = (logits.max() - logits.min()) / 2 + 10
        for step in range(1, BISECTION_STEPS + 1):
            excess = torch.sigmoid(logits - threshold).sum(1, keepdim=True) - sizes[:, None]
            threshold.addcmul_(excess.sign(), radius, value=0.5**step)
        slope = torch.sigmoid(logits - threshold) * torch.sigmoid(threshold - logits)
    # `shift` is 0 in the forward pass. It supplies the threshold's implicit gradient, which keeps each row's sum fixed.
    shift = (slope * (logits - logits.detach())).sum(1, keepdim=True) / slope.sum(1, keepdim=True).clamp_min(1e-9)
    weights = torch.sigmoid(logits - threshold - shift)
    return weights - weights.detach() * (weights < MIN_WEIGHT)
