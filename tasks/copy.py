"""Builds the induction task, in which a model copies a random token sequence."""

from numbers import Integral
from random import Random
from typing import Any

from circuits.prompts.pairs import PromptPair
from circuits.prompts.task import Task

from .builder import TaskBuilder

MAX_TOKENS = 2**25  # the limit on `n * length`


def copy(model: Any, n: int = 128, *, seed: int = 0, length: int = 8, **settings: Any) -> Task:
    """Build an induction task with `n` pairs, each a random token sequence followed by its repetition.

    The clean prompt is `length` distinct tokens followed by the same tokens without the last, which is the answer.
    In the corrupt prompt, the first sequence ends in another token, which is the wrong answer. All prompts have the
    same repetition distance, so the task does not distinguish induction from copying at a fixed offset.

    Args:
        model: The model whose vocabulary is sampled. Prompts are token ids, so it needs no tokenizer.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        length: The number of tokens in the sequence, at least 2.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric `logit_diff` and the positions `match` (the first occurrence of the last token),
        `source` (the answer's occurrence) and `end`.

    Raises:
        ValueError: `n` or a setting is invalid, or `length` exceeds the model's context or vocabulary.

    Example:
        >>> pair = tasks.copy(model, n=4, length=3)[0]
        >>> pair.clean, pair.answer
        ((6, 0, 2, 6, 0), 2)
    """
    builder = TaskBuilder(model, n, {"name": "copy", **settings})
    tokenizer = builder.tokenizer
    token_ids = tokenizer.get_word_ids(model.cfg.d_vocab)
    max_length = min(len(token_ids) - 1, (model.cfg.n_ctx + 1) // 2)
    if not isinstance(length, Integral) or not 2 <= length <= max_length:
        raise ValueError(f"length is {length}, but it must be from 2 to {max_length}.")
    if n * length > MAX_TOKENS:
        raise ValueError(f"n × length is {n * length:,}, but it must be at most {MAX_TOKENS:,}. Lower n or length.")
    bos_ids = [] if tokenizer.bos_id is None or settings.get("bos") is False else [tokenizer.bos_id]
    positions = {"match": length - 2, "source": length - 1, "end": 2 * length - 2}

    def sample_pair(rng: Random, _: int) -> PromptPair:
        *prefix, answer, wrong = rng.sample(token_ids, length + 1)
        clean = [*bos_ids, *prefix, answer, *prefix]
        corrupt = [*bos_ids, *prefix, wrong, *prefix]
        return PromptPair(clean, corrupt, answer, wrong, positions=positions)

    return builder.sample_task(sample_pair, 1, seed)
