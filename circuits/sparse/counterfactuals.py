"""Computes two losses on mined counterfactual pairs: the student-teacher mismatch, and a top-k circuit's error.

A pair's metric is `direction · logits` at its target position, where `direction` is the teacher's clean distribution
minus its corrupt distribution. This generalizes a logit difference. The teacher's gap equals the symmetric KL.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..metrics.circuit_statistics import compute_kl_divergence
from .student import HeadPatch

MIN_GAP = 1.0  # the lower bound of the denominator of a relative gap error, in nats
CIRCUIT_FRACTIONS = (1 / 72, 1 / 9)  # the range of circuit sizes as fractions of all heads: 2 to 16 in GPT-2
ATTRIBUTION_MASK_RANGE = (0.25, 0.75)  # the interpolation range for attribution, where 0 is corrupt and 1 is clean

PairLogprobs = Float[Tensor, "side pair selected"]
PatchedForwardFn = Callable[[HeadPatch], Float[Tensor, "pair selected"]]
"""Maps a patch to the student's log-probabilities at the target positions of the clean windows."""


@dataclass(frozen=True)
class PairMetric:
    """The metric for a batch of counterfactual pairs, defined by the teacher's log-probabilities at the targets."""

    teacher_logprobs: PairLogprobs

    def compute_gap_errors(
        self, clean_logprobs: Float[Tensor, "pair selected"], corrupt_logprobs: Float[Tensor, "pair selected"]
    ) -> Float[Tensor, " pair"]:
        """Return the student's clean-minus-corrupt metric gap minus the teacher's gap, for each pair.

        The error is relative to the teacher's gap, or to `MIN_GAP` if that is larger.
        """
        teacher_clean, teacher_corrupt = self.teacher_logprobs
        direction = teacher_clean.exp() - teacher_corrupt.exp()
        teacher_gap = (direction * (teacher_clean - teacher_corrupt)).sum(-1)
        gap = (direction * (clean_logprobs - corrupt_logprobs)).sum(-1)
        return (gap - teacher_gap) / teacher_gap.clamp_min(MIN_GAP)

    def compute_matching_losses(self, student_logprobs: PairLogprobs) -> Float[Tensor, " pair"]:
        """Return the KL from the teacher to `student_logprobs`, averaged over sides, plus the absolute gap error."""
        kl = compute_kl_divergence(self.teacher_logprobs, student_logprobs).mean(0)
        return kl + self.compute_gap_errors(*student_logprobs).abs()


def compute_circuit_errors(
    metric: PairMetric,
    run_patched: PatchedForwardFn,
    corrupt_logprobs: Float[Tensor, "pair selected"],
    corrupt_head_outputs: list[Tensor],
    uniform: Float[Tensor, "pair 2"],
) -> Float[Tensor, " pair"]:
    """Return each pair's absolute gap error when all but its top-ranked heads are patched from the corrupt run.

    Heads are ranked by a one-sample estimate of integrated gradients.

    Args:
        metric: The metric of the pairs.
        run_patched: The student's forward pass on the clean windows.
        corrupt_logprobs: The student's log-probabilities at the targets of the corrupt windows.
        corrupt_head_outputs: The student's z on the corrupt windows, for each attention layer.
        uniform: Samples from U(0, 1) that select the interpolation point and the log-uniform circuit size.
    """
    heads_per_layer = corrupt_head_outputs[0].shape[2]
    head_count = len(corrupt_head_outputs) * heads_per_layer

    def compute_errors(keep_mask: Tensor, sources: list[Tensor]) -> Tensor:
        layer_masks = [layer_mask.contiguous() for layer_mask in keep_mask.split(heads_per_layer, 1)]
        return metric.compute_gap_errors(run_patched(HeadPatch(layer_masks, sources)), corrupt_logprobs)

    # The mask and the sources require gradients in both passes, so that the passes share one compiled graph.
    min_mask, max_mask = ATTRIBUTION_MASK_RANGE
    attribution_mask = (min_mask + (max_mask - min_mask) * uniform[:, :1]).repeat(1, head_count).requires_grad_()
    detached_sources = [source.detach().requires_grad_() for source in corrupt_head_outputs]
    (attributions,) = torch.autograd.grad(compute_errors(attribution_mask, detached_sources).sum(), attribution_mask)
    min_log_size, max_log_size = (math.log(max(fraction * head_count, 1)) for fraction in CIRCUIT_FRACTIONS)
    sizes = (min_log_size + (max_log_size - min_log_size) * uniform[:, 1:]).exp().round()
    circuit_mask = (rank_heads(attributions) < sizes).float().requires_grad_()
    return compute_errors(circuit_mask, corrupt_head_outputs).abs()


def rank_heads(attributions: Float[Tensor, "pair head"]) -> Tensor:
    """Return each head's rank within its row of `attributions`, where rank 0 is the largest."""
    return attributions.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
