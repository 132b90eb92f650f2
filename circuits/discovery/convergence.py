"""Detects convergence of the member ranking in a mask-learning stage, for early stopping.

1. Average the mask logits over consecutive windows of `WINDOW_STEPS` steps, which reduces the minibatch noise.
2. Compare the rankings of the last two windows by their mean top-k overlap, for k across the stage's size range.
3. Stop if that overlap is at least `MIN_OVERLAP`, unless the ranking has a low overlap with the initial ranking.
4. Use the mean logits of both windows.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

WINDOW_STEPS = 8
MIN_STEPS = 3 * WINDOW_STEPS  # the first window resembles the initial ranking, so it is never compared
MIN_OVERLAP = 0.92
# A large change from the initial ranking indicates interacting members. Such a ranking improves until the last step.
MIN_INITIAL_OVERLAP = 0.72
OVERLAP_SIZE_COUNT = 8


class ConvergenceMonitor:
    """Tracks the mask logits of one `MaskLearner` for early stopping, with one device synchronisation per window.

    Args:
        logits: The learner's logits, which start in descending order and are updated in place.
        size_range: The minimum and maximum circuit size of the training stage.
        stop_steps: The step counts at which early stopping is allowed.
    """

    def __init__(self, logits: Float[Tensor, " member"], size_range: tuple[int, int], stop_steps: range) -> None:
        self._logits = logits
        self._sizes = np.unique(np.geomspace(*size_range, OVERLAP_SIZE_COUNT).round().astype(int)).tolist()
        self._stop_steps = stop_steps
        self._step_count = 0
        self._window_sum = torch.zeros_like(logits)
        self._previous_sum: Float[Tensor, " member"] | None = None

    def accumulate_logits(self) -> None:
        """Add the current logits to the window's running sum. This operation can be captured in a CUDA graph."""
        self._window_sum += self._logits

    def finish_step(self) -> Float[Tensor, " member"] | None:
        """Count one step. Return the mean logits of the last two windows if the ranking has converged, else None."""
        self._step_count += 1
        if self._step_count % WINDOW_STEPS or self._step_count >= self._stop_steps.stop:
            return None
        previous_sum = self._previous_sum
        current_sum = self._previous_sum = self._window_sum.cpu().clone()
        self._window_sum.zero_()
        if previous_sum is None or self._step_count not in self._stop_steps:
            return None
        mean_logits = (previous_sum + current_sum) / (2 * WINDOW_STEPS)
        overlap = compute_top_k_overlap(previous_sum.numpy(), current_sum.numpy(), self._sizes)
        initial_logits = -np.arange(len(mean_logits), dtype=float)
        initial_overlap = compute_top_k_overlap(initial_logits, mean_logits.numpy(), self._sizes)
        return mean_logits if overlap >= MIN_OVERLAP and initial_overlap >= MIN_INITIAL_OVERLAP else None


def compute_top_k_overlap(
    first_logits: Float[np.ndarray, " member"], second_logits: Float[np.ndarray, " member"], sizes: list[int]
) -> float:
    """Return the fraction of top-k indices common to both logit vectors, averaged over k in `sizes`."""
    ranks = np.argsort(-np.stack([first_logits, second_logits]), kind="stable").argsort()
    max_ranks = ranks.max(0)
    return float(np.mean([(max_ranks < size).sum() / min(size, len(max_ranks)) for size in sizes]))
