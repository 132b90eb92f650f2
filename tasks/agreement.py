"""Builds the subject-verb agreement task (after Linzen et al., arXiv 1611.01368)."""

from random import Random
from typing import Any

from circuits.prompts.pairs import PromptPair
from circuits.prompts.task import Task

from .builder import TaskBuilder

TEMPLATES = (
    "The {subject} near the {distractor}",
    "The {subject} behind the {distractor}",
    "The {subject} next to the {distractor}",
    "The {subject} in front of the {distractor}",
    "The old {subject} beside the {distractor}",
    "The {subject} with the young {distractor}",
    "I think that the {subject} near the {distractor}",
    "She said that the {subject} behind the {distractor}",
    "Today the {subject} across from the {distractor}",
    "We know that the new {subject} with the {distractor}",
    "It seems that the {subject} opposite the {distractor}",
    "Of course, the {subject} close to the {distractor}",
)
NOUNS = """author doctor teacher farmer pilot lawyer student driver singer officer manager painter nurse senator
banker worker player writer soldier customer friend girl boy king artist actor guest athlete dog cat"""
VERBS = {"singular": " is", "plural": " are"}


def agreement(model: Any, n: int = 128, *, seed: int = 0, **settings: Any) -> Task:
    """Build a subject-verb agreement task with `n` pairs, in which a distractor noun follows the subject.

    After "The authors near the pilot", the correct answer is " are" and the wrong answer is " is". The corrupt prompt
    changes the grammatical number of the subject. Only these two verbs are tested.

    Args:
        model: The model whose tokenizer selects the words, so that both prompts have equal token length.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric `logit_diff` and the positions `subject` and `end`. The label `number` is `"singular"`
        or `"plural"`, and the label `distractor` is `"same"` or `"other"`, relative to the subject's number.

    Raises:
        ValueError: `n` or a setting is invalid, or the word lists yield fewer than `n` distinct pairs.

    Example:
        >>> pair = tasks.agreement(gpt2, n=4)[0]
        >>> pair.clean, pair.answer
        ('I think that the officer near the pilots', ' is')
    """
    builder = TaskBuilder(model, n, {"name": "agreement", **settings})

    def sample_pair(rng: Random, template_index: int) -> PromptPair:
        template = TEMPLATES[template_index]
        subject, distractor = rng.sample(NOUNS.split(), 2)
        number, opposite_number = rng.sample(list(VERBS), 2)
        has_same_number = rng.random() < 0.5
        distractor = _inflect_noun(distractor, number if has_same_number else opposite_number)
        values = {"subject": _inflect_noun(subject, number), "distractor": distractor}
        clean, positions = builder.fill_template(template, values)
        del positions["distractor"]  # it overlaps `end`
        corrupt = template.format(subject=_inflect_noun(subject, opposite_number), distractor=distractor)
        labels = {"number": number, "distractor": "same" if has_same_number else "other"}
        return PromptPair(
            clean, corrupt, VERBS[number], VERBS[opposite_number], positions=positions, template=template, labels=labels
        )

    return builder.sample_task(sample_pair, len(TEMPLATES), seed)


def _inflect_noun(noun: str, number: str) -> str:
    return f"{noun}s" if number == "plural" else noun
