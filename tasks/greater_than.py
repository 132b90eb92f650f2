"""Builds the greater-than task (Hanna et al., arXiv 2305.00586)."""

from random import Random
from typing import Any

from circuits.prompts.pairs import PromptPair
from circuits.prompts.task import Task
from circuits.prompts.task_rows import partition_years

from .builder import TaskBuilder, get_published_circuit_settings

GREATER_THAN_CIRCUIT = {
    "year reader": ("a5.h1", "a5.h5", "a6.h9", "a7.h10", "a8.h8", "a8.h11", "a9.h1"),
    "comparison": ("m8", "m9", "m10", "m11"),
}
TEMPLATES = tuple(
    f"{opening} from the year {{century}}{{YY}} to the year {{again}}"
    for opening in (
        "The {noun} lasted",
        "The {noun} ran",
        "The {noun} continued",
        "The {noun} went on",
        "The {noun} stretched",
        "The {noun} extended",
        "That {noun} dragged on",
        "Their {noun} endured",
        "The great {noun} lasted",
        "Records show that the {noun} ran",
        "It is said that the {noun} continued",
        "This {noun} took place",
    )
)
NOUNS = """war reign dynasty famine siege voyage project marriage alliance campaign dispute drought exile expedition
feud occupation partnership rebellion rivalry strike trial truce journey conflict treaty plague construction"""


def greater_than(model: Any, n: int = 128, *, seed: int = 0, **settings: Any) -> Task:
    """Build a greater-than task with `n` pairs, in which an end year must exceed a start year.

    After "The war lasted from the year 1732 to the year 17", the correct answers are 33 to 99 and the wrong answers
    are 00 to 32. In the corrupt prompt, the start year ends in 01. Probabilities come from a softmax over the full
    vocabulary, and are not renormalized over the years.

    Args:
        model: The model whose tokenizer selects the words, so that both prompts have equal token length.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric `prob_diff` and the positions `noun`, `century`, `YY` and `end`. On GPT-2 small,
        its `published` circuit is `GREATER_THAN_CIRCUIT`.

    Raises:
        ValueError: `n` or a setting is invalid, or the word lists yield fewer than `n` distinct pairs.

    Example:
        >>> pair = tasks.greater_than(gpt2, n=4)[0]
        >>> pair.clean, pair.answers[0]
        ('That siege dragged on from the year 1452 to the year 14', '53')
    """
    defaults = {
        "name": "greater_than",
        "metric": "prob_diff",
        **get_published_circuit_settings(model, GREATER_THAN_CIRCUIT),
    }
    builder = TaskBuilder(model, n, defaults | settings)
    tokenizer = builder.tokenizer
    nouns = builder.filter_equal_length_words(NOUNS.split())

    def has_token_boundary(century: int, year: int) -> bool:
        """Return whether the tokenization of `century` followed by the two-digit `year` has a boundary between them."""
        joint_ids = tokenizer.encode_answer("year", f"{century}{year:02}")
        century_ids = tokenizer.encode_answer("year", str(century))
        return joint_ids == century_ids + tokenizer.encode_answer(f"year {century}", f"{year:02}")

    all_years = [(century, year) for century in range(11, 18) for year in range(2, 99)]
    separable_years = [
        (century, year)
        for century, year in all_years
        if has_token_boundary(century, year) and has_token_boundary(century, 1)
    ]

    def sample_pair(rng: Random, template_index: int) -> PromptPair:
        template = TEMPLATES[template_index]
        century, year = rng.choice(separable_years or all_years)
        values = {"noun": rng.choice(nouns), "century": century, "again": century}
        clean, positions = builder.fill_template(template, values | {"YY": f"{year:02}"})
        del positions["again"]
        corrupt = template.format(**values, YY="01")
        return PromptPair(clean, corrupt, *partition_years(year), positions=positions, template=template)

    return builder.sample_task(sample_pair, len(TEMPLATES), seed)
