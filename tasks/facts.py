"""Builds the factual recall task on countries and their capitals."""

from typing import Any

from circuits.prompts.task import Task
from circuits.prompts.word_lists import CAPITALS

from .builder import TaskBuilder
from .templates import TemplateSampler

TEMPLATES = (
    "The capital of {} is the city of",
    "The capital city of {} is called",
    "Everyone knows that the capital of {} is",
    "The government of {} meets in its capital,",
    "She flew to {} and landed in the capital,",
    "Our tour of {} began in the capital city,",
    "The embassy in {} is in the capital,",
    "In {}, the capital is the city of",
    "He left rural {} and moved to its capital,",
    "The parliament of {} sits in the city of",
    "News from {} reached us from the capital,",
    "On a map of {}, the capital is marked as",
)


def facts(model: Any, n: int = 128, *, seed: int = 0, **settings: Any) -> Task:
    """Build a factual recall task with `n` pairs, which asks for the capital of a country.

    After "The capital of France is the city of", the correct answer is " Paris". The corrupt prompt names another
    country, whose capital is the wrong answer. Only single-token capitals are used if the tokenizer has at least 12.

    Args:
        model: The model whose tokenizer selects the words, so that both prompts have equal token length.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric `logit_diff` and the positions `subject` and `end`.

    Raises:
        ValueError: `n` or a setting is invalid, or the word lists yield fewer than `n` distinct pairs.

    Example:
        >>> pair = tasks.facts(gpt2, n=4)[0]
        >>> pair.clean, pair.answer
        ('The embassy in Hungary is in the capital,', ' Budapest')
    """
    builder = TaskBuilder(model, n, {"name": "facts", **settings})
    entries = list(CAPITALS.items())
    single_token_entries = [
        (country, city) for country, city in entries if len(builder.tokenizer.encode_answer("of", city)) == 1
    ]
    sampler = TemplateSampler(
        builder,
        [template.format("{subject[0]}") for template in TEMPLATES],
        [template.format("{other[0]}") for template in TEMPLATES],
        " {subject[1]}",
        " {other[1]}",
        words={"subject other": single_token_entries if len(single_token_entries) >= 12 else entries},
    )
    return sampler.sample_task(n, seed)
