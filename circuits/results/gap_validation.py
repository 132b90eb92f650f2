"""Checks that the metric gap, the denominator of normalized effects, exceeds rounding and sampling error.

An unpaired task has no clean-to-corrupt gap and its effects are not normalized, so it passes those checks.
"""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float

from .statistics import is_consistent_with_zero
lazy from ..engine import HookSite, TaskRunner  # loading a saved result must not import the engine


class ZeroGapError(ValueError):
    """Raised if the metric difference that normalizes effects is indistinguishable from zero."""


def check_gap(
    runner: TaskRunner, upper_values: Float[np.ndarray, " pair"], lower_values: Float[np.ndarray, " pair"], subject: str
) -> None:
    """Raise ZeroGapError if the means of `upper_values` and `lower_values` are equal up to rounding error.

    Args:
        runner: Provides the metric and the model's numerical tolerance.
        upper_values: The metric values that correspond to a normalized effect of 1.
        lower_values: The metric values that correspond to a normalized effect of 0.
        subject: The names of the two runs, as the subject of the error message.
    """
    # Probabilities, activations and custom metrics can be arbitrarily small, so they have only a relative tolerance.
    metric = runner.task.resolved_metric
    absolute_tolerance = 0.0 if metric.name == "prob_diff" or metric.is_function or not metric.reads_logits else 1e-6
    magnitude_sum = np.abs(upper_values).mean() + np.abs(lower_values).mean()
    tolerance = runner.runtime.tolerance / 10 * magnitude_sum / 2 + absolute_tolerance
    if not abs(upper_values.mean() - lower_values.mean()) > tolerance:
        condition = "the corrupt prompts change the answer" if runner.task.is_paired else "the metric is informative"
        raise ZeroGapError(
            f"{subject} have the same mean metric ({upper_values.mean():.6g} and {lower_values.mean():.6g}), so "
            f"effects normalized by their difference would be noise. Check that {condition}, "
            "with circuits.summarize(model, task)."
        )


def check_base_gap(runner: TaskRunner) -> None:
    """Raise ZeroGapError if the gap between the clean and corrupt runs of `runner` is within rounding error."""
    clean_values, corrupt_values = runner.get_baseline_metrics()
    if runner.task.is_paired:
        check_gap(runner, clean_values, corrupt_values, "The clean and the corrupt prompts")


def has_significant_gap(runner: TaskRunner) -> bool:
    """Return False if a t-test cannot distinguish the clean-to-corrupt metric gap of `runner` from 0.

    Return True otherwise, including for an unpaired task or one with too few pairs to test.
    """
    clean_values, corrupt_values = runner.get_baseline_metrics()
    return not (runner.task.is_paired and is_consistent_with_zero(clean_values - corrupt_values, runner.clusters))


def check_significant_gap(runner: TaskRunner) -> None:
    """Raise ZeroGapError if the gap of `runner` is within rounding error or is not statistically significant."""
    check_base_gap(runner)
    if has_significant_gap(runner):
        return
    clean_values, corrupt_values = runner.get_baseline_metrics()
    raise ZeroGapError(
        f"The gap between the clean and the corrupt metric values ({clean_values.mean():.4g} against "
        f"{corrupt_values.mean():.4g}) is not significantly different from 0 on {len(runner)} pairs, so a circuit "
        "would fit noise. Check that the model performs this task with circuits.summarize(model, task), or add pairs."
    )


def check_gap_on_first_batch(runner: TaskRunner, hook_sites: Collection[HookSite]) -> None:
    """Raise `ZeroGapError` if the clean-to-corrupt gap is zero on the first batch of `runner` and on all pairs.

    The other batches are run only if the first batch's gap is zero. The same forward passes cache the activations at
    `hook_sites` for the caller.
    """
    clean_values, corrupt_values = runner.get_first_batch_metrics(hook_sites)
    if not runner.task.is_paired:
        return
    try:
        check_gap(runner, clean_values, corrupt_values, "The first prompts")
    except ZeroGapError:
        check_base_gap(runner)
