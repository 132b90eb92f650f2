"""Builds the indirect object identification (IOI) task (Wang et al., arXiv 2211.00593)."""

from collections.abc import Sequence
from random import Random
from typing import Any

from circuits.prompts.pairs import PromptPair
from circuits.prompts.task import Task
from circuits.prompts.word_lists import NAMES

from .builder import TaskBuilder, get_published_circuit_settings

IOI_CIRCUIT = {
    "name mover": ("a9.h9", "a9.h6", "a10.h0"),
    "backup name mover": ("a10.h10", "a10.h6", "a10.h2", "a10.h1", "a11.h2", "a9.h7", "a9.h0", "a11.h9"),
    "negative name mover": ("a10.h7", "a11.h10"),
    "S-inhibition": ("a7.h3", "a7.h9", "a8.h6", "a8.h10"),
    "induction": ("a5.h5", "a5.h8", "a5.h9", "a6.h9"),
    "duplicate token": ("a0.h1", "a0.h10", "a3.h0"),
    "previous token": ("a2.h2", "a4.h11"),
}
IOI_TEMPLATES = (
    "When {A} and {B} walked into the {place}, {S} gave the {thing} to",
    "After {A} and {B} left the {place}, {S} handed a {thing} to",
    "While {A} and {B} were waiting at the {place}, {S} passed the {thing} to",
    "Once {A} and {B} had reached the {place}, {S} offered a {thing} to",
    "As {A} and {B} were leaving the {place}, {S} gave a {thing} to",
    "Before {A} and {B} drove to the {place}, {S} handed the {thing} to",
    "Yesterday {A} and {B} met at the {place}, and {S} gave a {thing} to",
    "Later, {A} and {B} stopped by the {place}. {S} handed a {thing} to",
    "That morning {A} and {B} visited the {place}. {S} gave the {thing} to",
    "On Monday, {A} and {B} went to the {place}, where {S} sold a {thing} to",
    "Because {A} and {B} were bored at the {place}, {S} threw a {thing} to",
    "Last week {A} and {B} sat outside the {place}. {S} showed a {thing} to",
    "When {A} and {B} got back from the {place}, {S} wanted to give the {thing} to",
    "After {A} and {B} found a {thing} near the {place}, {S} passed it to",
    "While {A} and {B} were cleaning the {place}, {S} brought a {thing} to",
    "Today {A} and {B} bought a {thing} at the {place}, and {S} gave it to",
    "The day {A} and {B} first saw the {place}, {S} lent a {thing} to",
    "Since {A} and {B} both worked at the {place}, {S} sent a {thing} to",
    "At noon {A} and {B} arrived at the {place}. Then {S} handed the {thing} to",
    "Although {A} and {B} were late for the {place}, {S} stopped to give a {thing} to",
)
CLAUSES = (
    "which had been closed for most of the long and rainy winter",
    "not far from the old bridge at the very edge of the town",
    "on a day when hardly anyone else had bothered to go outside",
    "with the wind blowing hard and the sky growing darker by the minute",
    "just as the bells across the river began to ring for the hour",
    "after a slow journey that had taken up much of the afternoon",
    "while a small crowd was starting to gather across the street",
    "in the middle of the busiest week that anyone could remember",
)
LOCATIONS = "store park school office station market library garden beach museum hotel hospital restaurant church farm"
OBJECTS = "book ball ring drink key letter bag ticket gift coin pen map flower cake bottle hat"
CORRUPTIONS = ("third", "swap", "abc")


def ioi(
    model: Any,
    n: int = 128,
    *,
    seed: int = 0,
    corruption: str = "third",
    templates: Sequence[str] = IOI_TEMPLATES,
    **settings: Any,
) -> Task:
    """Build an indirect object identification task with `n` pairs.

    After "When Mary and John walked into the store, John gave the ball to", the correct answer is the indirect object
    " Mary" and the wrong answer is the subject " John". Both orders of the names are sampled. The templates are
    model-written, and differ from those of Wang et al.

    Args:
        model: The model whose tokenizer selects the words, so that both prompts have equal token length.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        corruption: `"third"` replaces the subject's second mention with a new name, `"swap"` replaces it with the
            indirect object, and `"abc"` replaces all three mentions with distinct new names.
        templates: Format strings with each of `{A}`, `{B}` and `{S}` once, and optionally `{place}` and `{thing}`.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric `logit_diff` and the positions `IO`, `S1`, `S1+1`, `S2` and `end`. On GPT-2 small,
        its `published` circuit is `IOI_CIRCUIT`.

    Raises:
        ValueError: An argument is invalid, or the templates yield fewer than `n` distinct pairs.

    Example:
        >>> pair = tasks.ioi(gpt2, n=4)[0]
        >>> pair.clean, pair.answer
        ('When Simon and Jason got back from the park, Jason wanted to give the flower to', ' Simon')
    """
    builder = TaskBuilder(model, n, {"name": "ioi", **get_published_circuit_settings(model, IOI_CIRCUIT), **settings})
    return _sample_task(builder, seed, corruption, templates, clause_count=0)


def ioi_long(model: Any, n: int = 128, *, seed: int = 0, corruption: str = "third", **settings: Any) -> Task:
    """Build an indirect object identification task with `n` pairs, whose prompts have at least 40 tokens.

    Each template of `ioi` receives three clauses between the subject's two mentions. The clauses contain no names,
    so they increase the distance between the mentions but add no distractor.

    Args:
        model: The model whose tokenizer selects the words, so that both prompts have equal token length.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        corruption: `"third"`, `"swap"` or `"abc"`, as in `ioi`.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric and positions of `ioi`, and no published circuit.

    Raises:
        ValueError: An argument is invalid, or the templates yield fewer than `n` distinct pairs.

    Example:
        >>> pair = tasks.ioi_long(gpt2, n=4)[0]
        >>> pair.positions
        {'IO': 1, 'S1': 3, 'S2': 49, 'end': 55, 'S1+1': 4}
    """
    builder = TaskBuilder(model, n, {"name": "ioi_long", **settings})
    return _sample_task(builder, seed, corruption, IOI_TEMPLATES, clause_count=3)


def _sample_task(builder: TaskBuilder, seed: int, corruption: str, templates: Sequence[str], clause_count: int) -> Task:
    """Sample IOI pairs from `templates` in both name orders, with `clause_count` filler clauses after `{place}`."""
    if corruption not in CORRUPTIONS:
        raise ValueError(f"There is no corruption {corruption!r}. Use {', '.join(CORRUPTIONS)}.")
    templates = [templates] if isinstance(templates, str) else templates
    for template in templates:
        if any(template.count(slot) != 1 for slot in ("{A}", "{B}", "{S}")):
            raise ValueError(f"The template {template!r} must have each of {{A}}, {{B}} and {{S}} once.")
    names = builder.filter_equal_length_words(NAMES.split())
    locations = builder.filter_equal_length_words(LOCATIONS.split())
    objects = builder.filter_equal_length_words(OBJECTS.split())

    def sample_pair(rng: Random, combined_index: int) -> PromptPair:
        template_index, name_order = divmod(combined_index, 2)
        template = templates[template_index]
        format_string = _build_format_string(template, bool(name_order), clause_count)
        indirect_object, subject, *other_names = rng.sample(names, 5)
        values = {
            "IO": indirect_object,
            "S1": subject,
            "S2": subject,
            "place": rng.choice(locations),
            "thing": rng.choice(objects),
        }
        replacements = {
            "third": {"S2": other_names[0]},
            "swap": {"S2": indirect_object},
            "abc": dict(zip(("IO", "S1", "S2"), other_names, strict=True)),
        }
        clean, slot_positions = builder.fill_template(format_string, values)
        positions = {name: slot_positions[name] for name in ("IO", "S1", "S2", "end")}
        positions["S1+1"] = positions["S1"] + 1 if isinstance(positions["S1"], int) else positions["S1"][1]
        corrupt = format_string.format(**values | replacements[corruption])
        return PromptPair(clean, corrupt, f" {indirect_object}", f" {subject}", positions=positions, template=template)

    return builder.sample_task(sample_pair, 2 * len(templates), seed)


def _build_format_string(template: str, is_subject_first: bool, clause_count: int) -> str:
    """Rename the name slots of `template` to `IO`, `S1` and `S2`, and insert `clause_count` clauses."""
    first_slot, second_slot = ("{S1}", "{IO}") if is_subject_first else ("{IO}", "{S1}")
    format_string = template.replace("{A}", first_slot).replace("{B}", second_slot).replace("{S}", "{S2}")
    # Seeding by `template` gives all of its prompts the same length, which mean ablation averages over.
    clauses = "".join(f", {clause}" for clause in Random(template).sample(CLAUSES, clause_count))
    return format_string.replace("{place}", "{place}" + clauses)
