"""Compares each built-in metric with its definition, evaluated on the model's logits."""

from functools import cache

import numpy as np
import pytest
import torch

import circuits
from circuits import PromptPair, Task

PAIRS = {
    "single_token": [
        PromptPair([3, 4, 5], [3, 9, 5], [7, 8], [10, 11, 12]),
        PromptPair([6, 7, 8, 9], [6, 7, 3, 9], 20, 21),
    ],
    "multi_token": [
        PromptPair([3, 4, 5], [3, 9, 5], [[7, 8], [7, 9, 10]], [[11], [12, 13]]),
        PromptPair([6, 7, 8, 9], [6, 7, 3, 9], 20, [[21, 22]]),
    ],
}


@cache
def compute_answer_logprobs(model, prompt, answer):
    """Return the teacher-forced log-probabilities over the vocabulary at each position of `answer`."""
    logits = model(torch.tensor([prompt + answer[:-1]]))[0, -len(answer) :]
    return logits.detach().log_softmax(-1)


def compute_reference_metric(model, metric, pair, prompt):
    def sum_logprobs(answer):
        return compute_answer_logprobs(model, prompt, answer)[range(len(answer)), answer].sum()

    correct = torch.stack([sum_logprobs(answer) for answer in pair.answers])
    wrong = torch.stack([sum_logprobs(answer) for answer in pair.wrong_answers])
    clean_logprobs = compute_answer_logprobs(model, pair.clean, pair.answers[0])
    logprobs = compute_answer_logprobs(model, prompt, pair.answers[0])
    return {
        "logit_diff": correct.mean() - wrong.mean(),
        "logit_margin": correct.mean() - wrong.max(),
        "prob_diff": correct.exp().sum() - wrong.exp().sum(),
        "logprob": correct.exp().sum().log(),
        "kl": -(clean_logprobs.exp() * (clean_logprobs - logprobs)).sum(),
    }[metric].item()


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("answers", PAIRS)
@pytest.mark.parametrize("metric", ["logit_diff", "logit_margin", "prob_diff", "logprob", "kl"])
def test_metric_matches_reference_definition(get_model_and_reference, backend, family, answers, metric):
    model = get_model_and_reference(family)[0]
    pairs = PAIRS[answers]
    summary = circuits.summarize(model, Task(pairs, metric=metric))
    for side in ("clean", "corrupt"):
        expected = [compute_reference_metric(model, metric, pair, getattr(pair, side)) for pair in pairs]
        np.testing.assert_allclose(getattr(summary, side), expected, atol=2e-5)
