"""Derives position names for a task that declares none, and applies stored position rules to another task.

1. In each clean prompt, find the candidate tokens of each kind: `changed`, `answer`, `wrong` and `slot`.
2. In that order of priority, group the unassigned candidates of a kind into contiguous spans.
3. Name the spans that all pairs have, or the spans that stored `PositionRules` name.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..config.notes import record_notes
from .encoding import EncodedPair, encode_task, get_derived_names
from .position_rules import VARYING, Layout, PositionRules, get_varying_indices
from .task import Task

_DERIVED_NAME = re.compile(r"(changed|answer|wrong|slot)\d*")


def name_positions(model: Any, task: Task) -> Task:
    """Return `task` with named positions derived from its tokens, unless its pairs already have a name in common.

    `changed` is where the clean and corrupt prompts differ. `answer` and `wrong` are where the clean prompt contains
    the token ids of a correct or a wrong answer. `slot` is where the clean prompts of one template differ from each
    other. A kind is named only if all pairs have it, and multiple spans of one kind are numbered, as in `changed2`.

    Slots depend on the set of pairs, so call this function before selecting subsets that will be compared.

    Args:
        model: The model whose tokenizer defines the token indices. It is not run.
        task: The task to annotate.

    Returns:
        A task whose pairs hold the derived spans in `positions`, or `task` itself if it has named positions.

    Raises:
        ValueError: `task` cannot be tokenized for `model`.

    Example:
        >>> pairs = [circuits.PromptPair([3, filler, 1, 7], [3, filler, 2, 7], 0, 2) for filler in (4, 5, 6)]
        >>> circuits.name_positions(model, circuits.Task(pairs))[0].positions
        {'changed': (2, 3), 'slot': (1, 2)}
    """
    encoded_pairs = encode_task(model, task)
    return task if encoded_pairs[0].common_position_names else _derive_positions(task, encoded_pairs, None)


def get_derived_kind(name: str) -> str | None:
    """Return the derived position `name` without its ordinal, such as `slot` for `slot2`, or None if not derived."""
    match = _DERIVED_NAME.fullmatch(name)
    return None if match is None else match[1]


def get_position_rules(task: Task, encoded_pairs: Sequence[EncodedPair]) -> PositionRules:
    """Return the stored rules of `task`, or else rules for the names that all `encoded_pairs` declare."""
    return task.position_rules or PositionRules(encoded_pairs[0].common_position_names)


def derive_used_positions(model: Any, task: Task, used_names: Collection[str]) -> Task:
    """Return `task` with token-derived positions added if `used_names` includes a derived name or `other`.

    On a task that declares no positions, `other` excludes all derived positions, including unused ones, so that it
    covers the same tokens in each call.
    """
    # `task` may have any type here: `encode_task` raises the error for an invalid one.
    uses_remainder = "other" in used_names and getattr(task, "position_rules", None) is None
    derived_names = {name for name in used_names if get_derived_kind(name)}
    if derived_names == {"answer"} and not uses_remainder and isinstance(task, Task):
        return _resolve_answer_position(model, task)
    return name_positions(model, task) if uses_remainder or derived_names else task


def _resolve_answer_position(model: Any, task: Task) -> Task:
    """Return `task` with the position `answer`: token-derived if each paired prompt contains its answer.

    Otherwise `answer` is the built-in position, which covers the tokens that predict the answer.
    """
    derived_task = name_positions(model, task) if task.is_paired else task
    if derived_task is task or "answer" not in get_derived_names(derived_task):
        return task
    record_notes(
        [
            "Each prompt contains its answer, so the position answer is that occurrence. For the tokens that predict "
            "the answer, use end, or answer+0, answer+1 and so on."
        ]
    )
    return derived_task


def resolve_circuit_positions(model: Any, task: Task, rules: PositionRules | None, used_names: Collection[str]) -> Task:
    """Return `task` with the positions `used_names` of a circuit, defined by `rules` or else derived from `task`."""
    if rules is not None:
        return apply_position_rules(model, task, rules, used_names)
    derived_task = derive_used_positions(model, task, used_names)
    if derived_task is not task and (derived_rules := derived_task.position_rules) is not None:
        remainder_note = f" {derived_rules.describe_remainder()}" if "other" in used_names else ""
        if remainder_note or "slot" in map(get_derived_kind, used_names):
            record_notes([f"The task names no positions, so they were derived from these pairs.{remainder_note}"])
    return derived_task


def apply_position_rules(model: Any, task: Task, rules: PositionRules | None, used_names: Collection[str]) -> Task:
    """Return `task` with each of `used_names` at the tokens that `rules` define.

    Raises:
        ValueError: A pair lacks a position in `used_names`, or a position that `other` must exclude.
    """
    if rules is None or not rules.applies_to(used_names) or rules == task.position_rules:
        return task
    uses_remainder = rules.remainder_name in used_names
    required_names = [name for name in rules.names if name != "end" and (uses_remainder or name in used_names)]
    encoded_pairs = encode_task(model, task)
    # `Task(pairs)` converts derived positions to declared ones, but their names can still be derived on another task.
    is_derivable = all(map(get_derived_kind, rules.names)) and not any(pair.declared_names for pair in encoded_pairs)
    if rules.is_derived or (is_derivable and (rules.names or task.position_rules)):
        task = _derive_positions(task, encoded_pairs, rules)
        encoded_pairs = encode_task(model, task)
    else:
        task = task.replace(position_rules=rules)
    for index, pair in enumerate(encoded_pairs):
        if missing_names := [name for name in required_names if name not in pair.positions]:
            usage = "uses" if missing_names[0] in used_names else f"excludes from {rules.remainder_name!r}"
            raise ValueError(
                f"In {task.describe_origin(index)}: there is no position {missing_names[0]!r}, which the circuit or "
                f"ranking {usage}. Use prompts with the structure of its original task, or declare the position with "
                "PromptPair(..., positions=...)."
            )
    return task


def _derive_positions(task: Task, encoded_pairs: Sequence[EncodedPair], rules: PositionRules | None) -> Task:
    """Return `task` with token-derived positions, named by `rules`, or inferred from all pairs if `rules` is None.

    A pair that has no span for a name omits that name, and a position that a pair declares is unchanged.
    """
    unassigned_indices = [set(pair.content_range) - {len(pair.clean) - 1} for pair in encoded_pairs]
    stale_names = get_derived_names(task)
    positions = [{name: span for name, span in pair.positions.items() if name not in stale_names} for pair in task]
    slot_indices, layouts = _find_slots(encoded_pairs, rules or PositionRules())
    candidates_by_kind: dict[str, Sequence[Iterable[int]]] = {  # in descending order of priority
        "changed": [_find_changed_indices(pair) for pair in encoded_pairs],
        "answer": [_find_answer_indices(pair.clean, pair.answers) for pair in encoded_pairs],
        "wrong": [_find_answer_indices(pair.clean, pair.wrong) for pair in encoded_pairs],
        "slot": slot_indices,
    }
    all_names: list[str] = []
    for kind, candidates in candidates_by_kind.items():
        spans_by_pair = [
            _group_into_spans(sorted(unassigned.intersection(indices)))
            for unassigned, indices in zip(unassigned_indices, candidates, strict=True)
        ]
        if rules is None:
            names = _generate_position_names(kind, spans_by_pair)
        else:
            names = [name for name in rules.names if get_derived_kind(name) == kind]
        all_names += names
        # An unnumbered name denotes the first span. Numbered names and slots require one span per name.
        requires_equal_count = names != [kind] or kind == "slot"
        for index, spans in enumerate(spans_by_pair):
            if requires_equal_count and len(spans) != len(names):
                continue
            for name, span in zip(names, spans, strict=False):
                if name not in encoded_pairs[index].declared_names:
                    offset = encoded_pairs[index].content_range.start
                    positions[index][name] = (span.start - offset, span.stop - offset)
                unassigned_indices[index] -= set(span)
    has_slots = "slot" in map(get_derived_kind, all_names)
    return replace(
        task,
        pairs=[pair.replace(positions=pair_positions) for pair, pair_positions in zip(task, positions, strict=True)],
        position_rules=PositionRules(tuple(all_names), is_derived=True, layouts=layouts if has_slots else ()),
    )


def _generate_position_names(kind: str, spans_by_pair: Sequence[Sequence[range]]) -> list[str]:
    """Return position names for the spans of `kind`: one per span, or at most one if the span counts differ."""
    span_counts = set(map(len, spans_by_pair))
    if len(span_counts) > 1:
        return [kind] if 0 not in span_counts and kind != "slot" else []
    span_count = span_counts.pop()
    return [kind] if span_count == 1 else [f"{kind}{ordinal}" for ordinal in range(1, span_count + 1)]


def _find_slots(
    encoded_pairs: Sequence[EncodedPair], rules: PositionRules
) -> tuple[list[list[int]], tuple[Layout, ...]]:
    """Return each pair's template-slot token indices, and `rules.layouts` plus new layouts for unmatched prompts."""
    slot_indices = [rules.find_slot_indices(pair.template, pair.clean) for pair in encoded_pairs]
    unmatched_groups = defaultdict[tuple[str | None, int], list[int]](list)
    for index, pair in enumerate(encoded_pairs):
        if slot_indices[index] is None:
            unmatched_groups[pair.template, len(pair.clean)].append(index)
    layouts = list(rules.layouts)
    for (template, _), pair_indices in unmatched_groups.items():
        columns = zip(*(encoded_pairs[index].clean for index in pair_indices), strict=True)
        token_ids = tuple(column[0] if len(set(column)) == 1 else VARYING for column in columns)
        layouts.append((template, token_ids))
        for index in pair_indices:
            slot_indices[index] = get_varying_indices(token_ids)
    return [indices or [] for indices in slot_indices], tuple(layouts)


def _find_changed_indices(pair: EncodedPair) -> set[int]:
    """Return the indices into `pair.clean` that are aligned with a different token of `pair.corrupt`."""
    forward = zip(pair.clean, pair.map_indices("clean", "corrupt"), strict=False)
    backward = zip(pair.corrupt, pair.map_indices("corrupt", "clean"), strict=False)
    replaced_indices = {
        index for index, (token_id, corrupt_index) in enumerate(forward) if token_id != pair.corrupt[corrupt_index]
    }
    insertion_indices = {clean_index for token_id, clean_index in backward if token_id != pair.clean[clean_index]}
    return replaced_indices | insertion_indices


def _find_answer_indices(prompt: tuple[int, ...], answers: Sequence[tuple[int, ...]]) -> list[int]:
    """Return the indices into `prompt` of all occurrences of `answers`."""
    return [
        index
        for answer in answers
        for start in range(len(prompt))
        if prompt[start : start + len(answer)] == answer
        for index in range(start, start + len(answer))
    ]


def _group_into_spans(sorted_indices: list[int]) -> list[range]:
    """Group `sorted_indices` into maximal ranges of consecutive integers."""
    groups = groupby(enumerate(sorted_indices), key=lambda item: item[1] - item[0])
    index_lists = ([index for _, index in group] for _, group in groups)
    return [range(indices[0], indices[-1] + 1) for indices in index_lists]
