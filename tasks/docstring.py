"""Builds the docstring task (Heimersheim and Janiak, "A circuit for Python docstrings")."""

from itertools import product
from random import Random
from typing import Any

from circuits.prompts.pairs import PromptPair
from circuits.prompts.task import Task

from .builder import TaskBuilder

ARGUMENTS = """data name file value size state key line path index text user model node field result target
source count port config image token shape label page group order table query host event color score"""
FILLERS = """oil river table market garden window summer paper engine island coffee bridge winter letter forest
silver doctor mountain village ticket machine season circle dinner"""
LAYOUTS = tuple(product((0, 1, 2), (2, 3), (0, 1)))
"""The counts of leading undocumented arguments, documented arguments, and arguments after the answer."""


def docstring(model: Any, n: int = 128, *, seed: int = 0, **settings: Any) -> Task:
    """Build a task with `n` pairs, in which a Python docstring ends at `:param` before the next argument's name.

    In the corrupt prompt, the documented arguments and the answer have other names, and the docstring no longer
    repeats the signature. The wrong answers are the other argument names of both prompts, except `self`.

    Args:
        model: The model whose tokenizer selects the words, so that both prompts have equal token length.
        n: The number of distinct pairs.
        seed: The seed of the sampler.
        **settings: Keyword arguments of `Task`.

    Returns:
        A task with the metric `logit_margin`. Its positions are `answer_def` (the answer in the signature),
        `previous_def` and `previous_doc` (the preceding argument in the signature and the docstring), and `end`.

    Raises:
        ValueError: `n` or a setting is invalid, or the word lists yield fewer than `n` distinct pairs.

    Example:
        >>> pair = tasks.docstring(gpt2, n=4)[0]
        >>> pair.clean.splitlines()[0], pair.answer
        ('def garden(self, count, path, key, port, page):', ' page')
    """
    builder = TaskBuilder(model, n, {"name": "docstring", "metric": "logit_margin", **settings})
    arguments = builder.filter_equal_length_words(ARGUMENTS.split(), min_count=16)
    fillers = builder.filter_equal_length_words([word for word in FILLERS.split() if word not in arguments])

    def sample_phrase(rng: Random, word_count: int) -> str:
        return " ".join(rng.sample(fillers, word_count))

    def sample_pair(rng: Random, layout_index: int) -> PromptPair:
        leading_count, documented_count, trailing_count = LAYOUTS[layout_index]
        constant_count = leading_count + trailing_count
        names = rng.sample(arguments, constant_count + 3 * documented_count + 2)
        leading_names = names[:leading_count]
        trailing_names = names[leading_count:constant_count]
        documented_names = names[constant_count : constant_count + documented_count]
        answer, *corrupt_names = names[constant_count + documented_count :]

        signature_slots = [f"def{index}" for index in range(documented_count - 1)] + ["previous_def", "answer_def"]
        docstring_slots = [f"doc{index}" for index in range(documented_count - 1)] + ["previous_doc"]
        signature = ", ".join(["self", *leading_names, *(f"{{{slot}}}" for slot in signature_slots), *trailing_names])
        parameter_lines = "".join(f"    :param {{{slot}}}: {sample_phrase(rng, 2)}\n" for slot in docstring_slots)
        function_name = sample_phrase(rng, 1)
        summary = sample_phrase(rng, 3)
        format_string = f'def {function_name}({signature}):\n    """{summary}\n\n{parameter_lines}    :param'

        slots = signature_slots + docstring_slots
        clean_values = dict(zip(slots, [*documented_names, answer, *documented_names], strict=True))
        clean, slot_positions = builder.fill_template(format_string, clean_values)
        corrupt = format_string.format(**dict(zip(slots, corrupt_names, strict=True)))
        positions = {name: slot_positions[name] for name in ("previous_def", "answer_def", "previous_doc", "end")}
        wrong = [f" {name}" for name in names if name != answer]
        template = f"{leading_count} before, {documented_count} documented, {trailing_count} after"
        return PromptPair(clean, corrupt, f" {answer}", wrong, positions=positions, template=template)

    return builder.sample_task(sample_pair, len(LAYOUTS), seed)
