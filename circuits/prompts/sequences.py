"""Compares token sequences and strings."""

from collections.abc import Hashable, Sequence


def count_common_prefix(*sequences: Sequence[Hashable]) -> int:
    """Return the length of the longest common prefix of `sequences`."""
    differing_indices = (index for index, items in enumerate(zip(*sequences, strict=False)) if len(set(items)) > 1)
    return next(differing_indices, min(map(len, sequences)))
