"""Builds the pairs of a task that has no corrupt prompts."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any

from ..io.tables import collect_items, is_data_frame
from .pairs import Chat, PromptPair, convert_to_python_value


def build_unpaired_prompts(texts: Any, columns: Mapping[str, Any]) -> list[PromptPair]:
    """Return a pair with no corrupt prompt for each of `texts`.

    Args:
        texts: One string, or an iterable of prompts.
        columns: The parameters `answers`, `wrong`, `positions` and `labels` of `Task.from_texts`.
    """
    if isinstance(texts, PathLike | Mapping) or is_data_frame(texts):
        raise ValueError(
            f"texts is a {type(texts).__name__}, but it must be a list of prompts. Use Task.from_file for a file, and "
            "Task.from_table for a table or dataset."
        )
    prompts = _to_list("texts", texts)
    if not prompts:
        raise ValueError("texts is empty. Pass at least one text.")
    if all(isinstance(item, int) for item in prompts) or all(isinstance(item, Mapping) for item in prompts):
        prompts = [prompts]  # the token ids or the messages of a single prompt
    answers, wrong, positions, labels = (_to_column(name, columns[name], len(prompts)) for name in columns)
    pairs = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, str) and not prompt.strip():
            raise ValueError(f"Text {index} is {prompt!r}, but a text must not be empty or blank. Remove it.")
        try:
            pair = PromptPair(
                prompt, None, answers[index], wrong[index], positions=positions[index], labels=labels[index]
            )
        except ValueError as error:
            raise ValueError(f"In text {index}: {error}") from None
        pairs.append(pair)
    return pairs


def select_default_metric(pairs: Sequence[PromptPair]) -> str:
    """Return the default metric name for the unpaired `pairs`, based on whether `answer` and `wrong` are set."""
    if any(pair.wrong is not None for pair in pairs):
        return "logit_diff"
    return "logprob" if pairs[0].answers else "text_logprob"


def _to_list(parameter: str, values: Any) -> list[Any]:
    values = convert_to_python_value(values)
    is_single_value = isinstance(values, str | Chat) or not isinstance(values, Iterable)
    return [values] if is_single_value else collect_items(values, parameter)


def _to_column(parameter: str, values: Any, text_count: int) -> list[Any]:
    """Convert `values` to a list of `text_count` entries. None or a single mapping is repeated for each text."""
    if values is None or isinstance(values, Mapping):
        return [values] * text_count
    column = _to_list(parameter, values)
    if len(column) != text_count:
        raise ValueError(f"{parameter} has {len(column)} entries, but there are {text_count} texts. Pass one per text.")
    return column
