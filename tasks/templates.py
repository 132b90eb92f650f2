"""Builds a task from user-defined templates and word lists."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from random import Random
from string import Formatter
from typing import Any

from circuits.config import emit_warning
from circuits.config.notes import store_warnings
from circuits.prompts.pairs import Chat, Position, PromptPair
from circuits.prompts.task import Task

from .builder import TaskBuilder, Template, TooFewPairsError, get_slot_names, get_turn_contents

UNEQUAL_LENGTHS_REASON = "their prompts differ in token length (align_end=True keeps those)"
OVERLAPPING_SLOTS_REASON = "two slots overlap in one token"


@store_warnings
def from_template(
    model: Any,
    clean: Any,
    corrupt: Any,
    answer: str | Sequence[str],
    wrong: str | Sequence[str] | None = None,
    *,
    words: Mapping[str, Sequence[Any]],
    n: int = 128,
    seed: int = 0,
    **settings: Any,
) -> Task:
    """Build a task with `n` pairs by filling the `{slots}` of `clean` and `corrupt` from `words`.

    A sampled pair is rejected if two slots overlap in one token, or if its prompts differ in token length and
    `align_end` is False. Rejection can bias the sample towards some words, so the task's `notes` count it.

    Args:
        model: The model whose tokenizer determines token lengths and positions.
        clean: The clean template, as a format string or a list of chat messages, or a list of such templates.
        corrupt: The corrupt template, or a list with one for each clean template.
        answer: The format string of the correct answer, or a list of alternatives.
        wrong: The format string of the wrong answer, or a list of alternatives.
        words: Maps a slot to its word list. A key such as `"A B C"` samples several slots from one list without
            replacement. A word may be a tuple or a dict, which a template indexes as in `{country[capital]}`.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task in which each slot of the clean template is a named position: `B`, or `B1` and `B2` if it occurs twice.
        The word of each slot is a label.

    Raises:
        ValueError: A slot has no word list or a reserved name, or there are fewer than `n` valid pairs.

    Example:
        >>> words = {"A B": ["w10", "w11", "w12"]}
        >>> pair = tasks.from_template(text_model, "w3 {A} w4", "w3 {B} w4", "{A}", "{B}", words=words, n=4)[0]
        >>> pair.clean, pair.corrupt, pair.positions
        ('w3 w11 w4', 'w3 w10 w4', {'A': 1, 'end': 2})
    """
    sampler = TemplateSampler(TaskBuilder(model, n, settings), clean, corrupt, answer, wrong, words)
    try:
        task = sampler.sample_task(n, seed)
    except TooFewPairsError as error:
        raise ValueError(" ".join([str(error), *sampler.describe_rejections()])) from None
    for message in sampler.describe_rejections():
        emit_warning(message)
    return task


class TemplateSampler:
    """Samples pairs from templates and word lists, and counts rejections. The parameters are as in `from_template`."""

    def __init__(
        self,
        builder: TaskBuilder,
        clean: Any,
        corrupt: Any,
        answer: Any,
        wrong: Any,
        words: Mapping[str, Sequence[Any]],
    ) -> None:
        self._builder = builder
        self._answer_template = answer
        self._wrong_template = wrong
        self._clean_templates = _parse_templates(clean)
        self._corrupt_templates = _parse_templates(corrupt)
        if len(self._clean_templates) != len(self._corrupt_templates) or not self._clean_templates:
            raise ValueError(
                f"There are {len(self._clean_templates)} clean and {len(self._corrupt_templates)} corrupt templates. "
                "Pass one corrupt template for each clean template."
            )
        self._slot_names = [get_slot_names(template) for template in self._clean_templates]
        self._word_lists = _parse_word_lists(words)
        self._rejection_reasons: dict[Any, str] = {}  # by sampled prompt pair; an empty string if it is valid

    def sample_task(self, pair_count: int, seed: int) -> Task:
        """Sample the task, after checking that `pair_count` does not exceed the number of word combinations."""
        permutation_counts = (math.perm(len(words), len(slots)) for slots, words in self._word_lists.items())
        max_count = len(self._clean_templates) * math.prod(permutation_counts)
        if pair_count > max_count:
            raise ValueError(
                f"Only {max_count:,} different pairs can be made from these templates and words, and n is "
                f"{pair_count:,}. Lower n, or add words or templates."
            )
        return self._builder.sample_task(self._sample_pair, len(self._clean_templates), seed, self._validate_pair)

    def describe_rejections(self) -> list[str]:
        """Return one message for each rejection reason, with its count of distinct pairs."""
        counts = Counter(filter(None, self._rejection_reasons.values()))
        return [
            f"Dropped {count} of {len(self._rejection_reasons)} sampled pairs, because {reason}."
            for reason, count in counts.items()
        ]

    def _sample_pair(self, rng: Random, template_index: int) -> PromptPair:
        values = {
            slot: word
            for slots, words in self._word_lists.items()
            for slot, word in zip(slots, rng.sample(words, len(slots)), strict=True)
        }
        template = self._clean_templates[template_index]
        corrupt_template = self._corrupt_templates[template_index]
        try:
            clean, positions = self._builder.fill_template(template, values)
            corrupt, corrupt_slots = self._builder.locate_slots(corrupt_template, values)
            answer = _format_answers(self._answer_template, values)
            wrong = _format_answers(self._wrong_template, values)
        except (KeyError, IndexError) as error:
            raise ValueError(f"A template references {error}, but words has only {', '.join(values)}.") from None
        names = self._slot_names[template_index]
        corrupt_positions = {}
        # Slots correspond in order, except that prompts of equal length with different literal text match by index.
        if len(names) == len(corrupt_slots) and (
            _get_literals(template) == _get_literals(corrupt_template)
            or not self._builder.have_equal_lengths(clean, corrupt)
        ):
            slots = zip(names, corrupt_slots, strict=True)
            corrupt_positions = {name: slot for name, slot in slots if slot is not None and name in positions}
        return PromptPair(
            clean,
            corrupt,
            answer,
            wrong,
            positions=positions,
            corrupt_positions=None if corrupt_positions.items() <= positions.items() else corrupt_positions,
            template=template if isinstance(template, str) else " | ".join(map(": ".join, template.turns)),
            labels=_build_labels(values),
        )

    def _validate_pair(self, pair: PromptPair) -> bool:
        """Return whether `pair` passes the token checks, and record the reason if it does not."""
        reason = ""
        if _has_overlapping_positions([position for name, position in pair.positions.items() if name != "end"]):
            reason = OVERLAPPING_SLOTS_REASON
        elif not (self._builder.align_end or self._builder.have_equal_lengths(pair.clean, pair.corrupt)):
            reason = UNEQUAL_LENGTHS_REASON
        self._rejection_reasons[pair.clean, pair.corrupt] = reason
        return not reason


def _parse_templates(templates: Any) -> list[Template]:
    """Normalize `templates`, which is one string or message list or a list of them, to a list."""
    if isinstance(templates, str) or any(isinstance(item, Mapping) for item in templates):
        templates = [templates]
    return [
        template if isinstance(template, str) else Chat.from_messages(template, "template") for template in templates
    ]


def _parse_word_lists(words: Mapping[str, Sequence[Any]]) -> dict[tuple[str, ...], list[Any]]:
    """Split each key of `words` into slot names, and deduplicate its word list."""
    slot_counts = Counter(slot for key in words for slot in key.split())
    if repeated_slots := [slot for slot, count in slot_counts.items() if count > 1]:
        raise ValueError(f"words names the slot {repeated_slots[0]!r} twice, but a slot has one list. Remove one.")
    word_lists = {}
    for key, word_list in words.items():
        slots = tuple(key.split())
        distinct_words = list({repr(word): word for word in word_list}.values())
        if len(distinct_words) < len(slots) or isinstance(word_list, str):
            raise ValueError(f"The slots {' '.join(slots)} need a list of at least {len(slots)} different words.")
        word_lists[slots] = distinct_words
    return word_lists


def _format_answers(templates: str | Sequence[str] | None, values: Mapping[str, Any]) -> Any:
    if isinstance(templates, str):
        return templates.format(**values)
    return templates and [template.format(**values) for template in templates]


def _get_literals(template: Template) -> list[list[str]]:
    return [[literal for literal, *_ in Formatter().parse(content)] for content in get_turn_contents(template)]


def _has_overlapping_positions(positions: Sequence[Position]) -> bool:
    """Return whether two consecutive `positions`, which must be in prompt order, have a token in common."""
    spans = [
        (0, position, position + 1) if isinstance(position, int) else (0, *position)[-3:] for position in positions
    ]
    return any(
        turn == next_turn and stop > next_start for (turn, _, stop), (next_turn, next_start, _) in pairwise(spans)
    )


def _build_labels(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a label for each slot in `values`. A tuple or dict has one label per item, named `slot[key]`."""
    labels: dict[str, Any] = {}
    for slot, word in values.items():
        if isinstance(word, Mapping | tuple | list):
            items = word.items() if isinstance(word, Mapping) else enumerate(word)
            labels |= {f"{slot}[{key}]": item for key, item in items}
        else:
            labels[slot] = word
    return labels
