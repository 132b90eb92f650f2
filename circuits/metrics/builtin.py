"""Defines the built-in metrics as functions of answer log-probabilities, with one value per prompt.

A higher value is always better. `relative_logprobs` are log-probabilities up to an additive constant per row, which
cancels in a difference, so the logits of single-token answers can be passed without a softmax.
"""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from .answer_table import AnswerTable
from .circuit_statistics import compute_kl_divergence


def compute_logit_diff(relative_logprobs: Float[Tensor, "row answer"], answers: AnswerTable) -> Float[Tensor, " row"]:
    """Compute the mean of `relative_logprobs` over the correct answers, minus the mean over the wrong answers."""
    correct_mean = _compute_masked_mean(relative_logprobs, answers.correct_mask)
    return correct_mean - _compute_masked_mean(relative_logprobs, answers.wrong_mask)


def compute_logit_margin(relative_logprobs: Float[Tensor, "row answer"], answers: AnswerTable) -> Float[Tensor, " row"]:
    """Compute the mean of `relative_logprobs` over the correct answers, minus the maximum over the wrong answers."""
    correct_mean = _compute_masked_mean(relative_logprobs, answers.correct_mask)
    return correct_mean - _mask_logprobs(relative_logprobs, answers.wrong_mask).amax(1)


def compute_prob_diff(logprobs: Float[Tensor, "row answer"], answers: AnswerTable) -> Float[Tensor, " row"]:
    """Compute the total probability of the correct `answers`, minus the total probability of the wrong ones."""
    signs = answers.correct_mask.float() - answers.wrong_mask.float()
    return (logprobs.exp() * signs).sum(1)


def compute_logprob(logprobs: Float[Tensor, "row answer"], answers: AnswerTable) -> Float[Tensor, " row"]:
    """Compute the logarithm of the total probability of the correct `answers`, in nats."""
    return _mask_logprobs(logprobs, answers.correct_mask).logsumexp(1)


def compute_negative_kl(
    reference_logprobs: Float[Tensor, "row token vocab"], logits: Float[Tensor, "row token vocab"], answers: AnswerTable
) -> Float[Tensor, " row"]:
    """Compute -KL(`reference_logprobs` || softmax of `logits`) in nats, summed over the first answer's tokens."""
    divergence = compute_kl_divergence(reference_logprobs, logits.log_softmax(-1))
    return -(divergence * answers.token_mask[:, 0]).sum(1)


def compute_preference(relative_logprobs: Float[Tensor, "row answer"], answers: AnswerTable) -> Float[Tensor, " row"]:
    """Return 1 where some correct answer has a higher `relative_logprobs` value than all wrong answers, else 0."""
    max_correct = _mask_logprobs(relative_logprobs, answers.correct_mask).amax(1)
    max_wrong = _mask_logprobs(relative_logprobs, answers.wrong_mask).amax(1)
    return (max_correct > max_wrong).float()


def _compute_masked_mean(
    values: Float[Tensor, "row answer"], mask: Bool[Tensor, "row answer"]
) -> Float[Tensor, " row"]:
    return (values * mask).sum(1) / mask.sum(1)


def _mask_logprobs(
    logprobs: Float[Tensor, "row answer"], mask: Bool[Tensor, "row answer"]
) -> Float[Tensor, "row answer"]:
    """Set `logprobs` to -inf where `mask` is False."""
    return logprobs.masked_fill(~mask, -torch.inf)
