"""Converts selections of a task's pairs to lists of indices."""

from collections.abc import Iterable, Sequence
from typing import Any

from .pairs import PromptPair, convert_to_python_value

Selection = Iterable[int] | Iterable[bool] | slice
"""Indices, which may be negative or repeated, a boolean mask with one value per pair, or a slice."""


def resolve_selection(selection: Selection, pair_count: int) -> list[int]:
    """Convert `selection` to non-negative indices into `pair_count` pairs, preserving its order.

    Raises:
        ValueError: `selection` is empty, is a mask of the wrong length, or contains an invalid index.
    """
    advice = f"Pass indices from 0 to {pair_count - 1}, or one boolean per pair."
    if isinstance(selection, slice):
        selection = range(pair_count)[selection]
    if not isinstance(selection, Iterable) or not getattr(selection, "ndim", 1):
        raise ValueError(f"The selection is {selection!r}, but it must be a list. {advice}")
    items: list[Any] = list(map(convert_to_python_value, selection))
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != pair_count:
            raise ValueError(f"The mask has {len(items)} values, but the task has {pair_count} pairs. {advice}")
        items = [index for index, is_selected in enumerate(items) if is_selected]
    if not items:
        raise ValueError("The selection is empty. Select at least one pair.")
    for item in items:
        if isinstance(item, bool) or not isinstance(item, int) or not -pair_count <= item < pair_count:
            raise ValueError(f"{item!r} selects no pair. {advice}")
    return [item % pair_count for item in items]


def argsort_pairs(pairs: Sequence[PromptPair]) -> list[int]:
    """Return the indices that sort `pairs` by content, so that seeded sampling is independent of their order."""
    sort_keys = [repr((pair.clean, pair.corrupt, pair.answers, pair.wrong_answers, pair.template)) for pair in pairs]
    return sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
