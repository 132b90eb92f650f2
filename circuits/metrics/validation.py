"""Validates a task's answers against its metric and against the model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from ..prompts.selection import argsort_pairs
from ..prompts.task import Task

ID_SAMPLE_SIZE = 16  # the maximum number of pairs that `check_answer_ids` evaluates


def check_metric(task: Task) -> None:
    """Raise a ValueError if the metric of `task` needs answers, wrong answers or texts that the task lacks."""
    if task.metric == "text_logprob" and task.is_paired:
        raise ValueError(
            "The metric text_logprob scores each text on its own tokens, so clean and corrupt values are not "
            "comparable. Use Task.from_texts([pair.clean for pair in task]), or a metric of the answers."
        )
    if task.metric in ("logit_diff", "logit_margin", "prob_diff", "logprob") and not task.has_answers:
        raise ValueError(
            f"The metric {task.metric} needs answers, but the task {task.name!r} has none. Add them, or use "
            'metric="text_logprob" (--metric text_logprob), the mean log-probability of each text.'
        )
    if task.metric not in ("logit_diff", "logit_margin"):
        return
    pair_index = next((index for index, pair in enumerate(task) if pair.wrong is None), None)
    if pair_index is None:
        return
    problem = (
        f"In {task.describe_origin(pair_index)}: there is no wrong answer, and the metric {task.metric} needs one."
    )
    answers = task[pair_index].answers
    if len(answers) == 2:
        raise ValueError(
            f"{problem} Its two answers, {answers[0]!r} and {answers[1]!r}, both count as right. If they are "
            '[right, wrong], pass the second as wrong=. If both are correct, use metric="logprob".'
        )
    raise ValueError(f'{problem} Add one, or use metric="logprob" (--metric logprob), which needs none.')


def check_answer_ids(model: Any, task: Task, compute_logprobs: Callable[[Task], Float[np.ndarray, " pair"]]) -> None:
    """Reject answer ids from a file if `model` assigns them a lower probability than a uniform distribution does.

    Most ids of one tokenizer are in range for another, so a range check does not detect a tokenizer mismatch. The
    sample of pairs is selected by content, so the outcome is independent of pair order and batch size.

    Args:
        model: The model to run. The check is skipped if it has no tokenizer.
        task: The task to check. The check is skipped unless it was read from a file or a table.
        compute_logprobs: Returns the metric value of each clean prompt of a task whose metric is `"logprob"`.

    Raises:
        ValueError: The median log-probability per answer token is more than 1 nat below the uniform one.
    """
    if not task.origins or not task.has_answers or getattr(model, "tokenizer", None) is None:
        return
    pair_indices = [index for index in argsort_pairs(task) if not isinstance(task[index].answers[0], str)]
    if not pair_indices:
        return
    stride = math.ceil(len(pair_indices) / ID_SAMPLE_SIZE)
    pair_indices = pair_indices[::stride]
    sample = task.replace(pairs=[task[index] for index in pair_indices], metric="logprob")
    token_logprobs = compute_logprobs(sample) / [len(pair.answers[0]) for pair in sample]
    median_index = token_logprobs.argsort()[len(pair_indices) // 2]
    if token_logprobs[median_index] < -math.log(model.cfg.d_vocab) - 1:
        answer_ids = sample[median_index].answers[0]
        probability = math.exp(token_logprobs[median_index])
        raise ValueError(
            f"In {task.describe_origin(pair_indices[median_index])}: the answer {list(answer_ids)} decodes to "
            f"{model.tokenizer.decode(answer_ids)!r}, and the model assigns such answers a probability of about "
            f"{probability:.0e}. The ids probably come from another tokenizer. Provide the answers as text, in columns "
            "named answer and wrong."
        )
