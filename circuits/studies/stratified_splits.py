"""Stratified, grouped splits of labelled examples, and the names of the studies' datasets."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
lazy from sklearn.model_selection import StratifiedGroupKFold

from ..config import emit_warning
from ..prompts.splits import find_linked_clusters

MIN_CLASS_SIZE = 2  # the minimum number of examples of each class in each split


def create_stratified_splits(
    labels: Int[np.ndarray, " example"],
    keys: Sequence[tuple[Hashable, Hashable]],
    fold_counts: Sequence[int],
    seed: int,
    class_names: Sequence[str],
) -> tuple[list[Int[np.ndarray, " _"]], tuple[str, ...]]:
    """Split the examples so that each split contains all classes, and no prompt occurs in two splits.

    A group is also confined to one split, unless its class has too few groups to appear in all splits. Smaller
    `fold_counts` are tried before any group is divided between splits.

    Args:
        labels: Each example's class index.
        keys: Each example's prompt and group. The group may be None.
        fold_counts: The relative size of each split.
        seed: The seed of the shuffle.
        class_names: The name of each class, for messages.

    Returns:
        The example indices of each split, and a note if groups leak between splits.

    Raises:
        ValueError: If a class has too few distinct prompts.
    """
    class_indices = list(range(len(class_names)))

    def assign_groups(ungrouped_classes: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return each example's group id and each class's group count, ignoring the groups of `ungrouped_classes`."""
        link_keys = [
            [("prompt", prompt), *([] if group is None or label in ungrouped_classes else [("group", group)])]
            for (prompt, group), label in zip(keys, labels, strict=True)
        ]
        group_ids = np.empty(len(labels), int)
        for group_id, example_indices in enumerate(find_linked_clusters(link_keys)):
            group_ids[example_indices] = group_id
        return group_ids, np.array([len(set(group_ids[labels == label])) for label in class_indices])

    _, group_counts = assign_groups([])
    fallbacks = [np.flatnonzero(group_counts < minimum).tolist() for minimum in (len(fold_counts), sum(fold_counts))]
    for ungrouped_classes in ([], *fallbacks, class_indices):
        group_ids, group_counts = assign_groups(ungrouped_classes)
        for counts in _iterate_reduced_fold_counts(fold_counts):
            if group_counts.min() < sum(counts):
                continue
            splitter = StratifiedGroupKFold(sum(counts), shuffle=True, random_state=seed)
            folds = iter([test_indices for _, test_indices in splitter.split(labels, labels, group_ids)])
            splits = [np.sort(np.concatenate([next(folds) for _ in range(count)])) for count in counts]
            if min(np.bincount(labels[split], minlength=len(class_names)).min() for split in splits) >= MIN_CLASS_SIZE:
                return splits, _warn_about_leakage([class_names[label] for label in ungrouped_classes], len(splits))
    raise ValueError(
        f"{class_names[int(group_counts.argmin())]!r} has {group_counts.min()} distinct prompts, which are too few "
        "for a held-out set. Add examples that are not duplicates."
    )


def _iterate_reduced_fold_counts(fold_counts: Sequence[int]) -> Iterator[list[int]]:
    """Yield `fold_counts`, then successive copies with the largest count decremented, until all counts are 1."""
    counts = list(fold_counts)
    yield counts.copy()
    while max(counts) > 1:
        counts[counts.index(max(counts))] -= 1
        yield counts.copy()


def _warn_about_leakage(class_names: Sequence[str], min_group_count: int) -> tuple[str, ...]:
    """Emit and return a note that the groups of `class_names` span several splits, unless there are no such classes."""
    if not class_names:
        return ()
    note = (
        f"Entire groups could not be held out for {', '.join(class_names)}, so held-out scores may be optimistic. "
        f"Each class needs at least {min_group_count} groups of similar size."
    )
    emit_warning(note)
    return (note,)


def get_dataset_name(data: Any, default_name: str) -> str:
    """Return `default_name` if `data` is None, the file stem if it is one path, and otherwise a generic name."""
    data = data[0] if isinstance(data, list) and len(data) == 1 else data
    if data is None:
        return default_name
    return Path(data).stem if isinstance(data, str | PathLike) else "given data"


def is_dataset_mapping(data: Any) -> bool:
    """Return whether `data` is `{label: dataset}`, as opposed to a single table or a dict of columns."""
    return isinstance(data, Mapping) and not {"question", "prompt"} & {str(key).lower() for key in data}
