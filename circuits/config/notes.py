"""Stores the warnings of a call in its return value, so that they are saved and reported with it.

1. `config.emit_warning` passes each message to `record_notes`, which appends it to every active collector.
2. `store_warnings` runs a call under a collector.
3. `attach_notes` writes the messages to the return value's `notes` field, which a task or a provenance has.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass, replace
from functools import wraps
from typing import Any

_COLLECTORS: ContextVar[tuple[list[str], ...]] = ContextVar("note_collectors", default=())


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Yield a list that receives each distinct message recorded in the `with` block. Collectors can be nested."""
    messages: list[str] = []
    token = _COLLECTORS.set((*_COLLECTORS.get(), messages))
    try:
        yield messages
    finally:
        _COLLECTORS.reset(token)


def record_notes(messages: Iterable[str]) -> None:
    """Append `messages` to each active `collect_notes` list, without emitting a Python warning."""
    for message in messages:
        for collector in _COLLECTORS.get():
            if message not in collector:
                collector.append(message)


def store_warnings[**Arguments, ReturnType](
    function: Callable[Arguments, ReturnType],
) -> Callable[Arguments, ReturnType]:
    """Decorate `function` to store its warnings in its return value: a task, a result, or a sequence of them."""

    @wraps(function)
    def call_with_notes(*args: Arguments.args, **kwargs: Arguments.kwargs) -> ReturnType:
        with collect_notes() as messages:
            return_value = function(*args, **kwargs)
        return attach_notes(return_value, messages)

    return call_with_notes


def attach_notes(value: Any, messages: Iterable[str]) -> Any:
    """Return a copy of `value` with `messages` appended to its notes, omitting substrings of existing notes.

    Each item of a list or tuple receives them. A value with no `notes` field at any depth is returned unchanged.
    """
    new_notes = tuple(message for message in messages if not any(message in note for note in _iterate_notes(value)))
    if not new_notes:
        return value
    if type(value) in (list, tuple):
        return type(value)(_append_notes(item, new_notes) for item in value)
    return _append_notes(value, new_notes)


def _get_children(value: Any) -> dict[Any, Any]:
    """Return the fields of the dataclass `value`, or the items of a container, by name, key or index."""
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple) and value and is_dataclass(value[0]):
        return dict(enumerate(value))
    return {}


def _iterate_notes(value: Any) -> Iterator[str]:
    """Yield the notes of `value` and of its descendants, in depth-first order."""
    if is_dataclass(value):
        yield from getattr(value, "notes", ())
    for child in _get_children(value).values():
        yield from _iterate_notes(child)


def _append_notes(value: Any, notes: tuple[str, ...]) -> Any:
    """Return `value` with `notes` appended to its first `notes` field in depth-first order, if it has such a field."""
    children = _get_children(value)
    if is_dataclass(value) and "notes" in children:
        return replace(value, notes=(*children["notes"], *notes))  # type: ignore[type-var]
    for key, child in children.items():
        if (updated_child := _append_notes(child, notes)) is child:
            continue
        if is_dataclass(value):
            return replace(value, **{key: updated_child})  # type: ignore[type-var]
        updated_children = children | {key: updated_child}
        return updated_children if isinstance(value, dict) else type(value)(updated_children.values())
    return value
