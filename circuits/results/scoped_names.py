"""Member names that store the scope of their ranking or circuit, so that `Circuit(ranking.names[:5])` inherits it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from ..prompts.position_rules import PositionRules
from .circuit_scope import CircuitScope, describe_layers


class ScopedName(str):
    """A member name with a `scope` attribute, which `parse_member` copies to the member."""

    __slots__ = ("scope",)
    scope: CircuitScope


class ScopedNames(tuple[str, ...]):
    """A tuple whose slices and items inherit its `scope`. Items are wrapped lazily, as there can be millions."""

    scope: CircuitScope

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return attach_scope(item, self.scope) if isinstance(index, slice) else self._wrap_name(item)

    def __iter__(self) -> Iterator[str]:
        return map(self._wrap_name, super().__iter__())

    def __add__(self, other: Any) -> Any:
        return (*self, *other) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return (*other, *self) if isinstance(other, tuple) else NotImplemented

    def _wrap_name(self, name: Any) -> ScopedName:
        scoped_name = ScopedName(name)
        scoped_name.scope = self.scope
        return scoped_name


def attach_scope(names: Iterable[str], scope: CircuitScope | None) -> tuple[str, ...]:
    """Return `names` as a tuple, which stores `scope` unless the names alone imply it."""
    plain_names = map(str, names)
    if scope is None or scope.is_implied_by_names:
        return tuple(plain_names)
    scoped_names = ScopedNames(plain_names)
    scoped_names.scope = scope
    return scoped_names


def build_scoped_index(names: Sequence[str], rows: Iterable[int]) -> pd.Index:
    """Build a pandas index from `names` at the indices `rows`. The object dtype preserves each name's scope."""
    dtype = object if isinstance(names, ScopedNames) else "str"
    return pd.Index([names[row] for row in rows], dtype=dtype, name="component")


def collect_scopes(values: Iterable[Any]) -> list[CircuitScope]:
    """Return the distinct scopes of `values`, which are names, members, name tuples or circuits."""
    scopes = {id(scope): scope for value in values if isinstance(scope := getattr(value, "scope", None), CircuitScope)}
    return list(dict.fromkeys(scopes.values()))


def merge_scopes(level: str, scopes: Sequence[CircuitScope], **overrides: Any) -> CircuitScope:
    """Return the scope of a circuit whose members come from `scopes`. Overrides that are not None take precedence.

    Raises:
        ValueError: If two scopes differ in a setting that is not overridden, which makes the evaluation ambiguous.
    """
    merged = CircuitScope(level, **{name: value for name, value in overrides.items() if value is not None})
    for name in ("layers", "hosts", "ablation"):
        values = list(dict.fromkeys(getattr(scope, name) for scope in scopes if name != "hosts" or scope.hosts))
        if overrides.get(name) is not None or not values:
            continue
        if len(values) > 1:
            first, second = (describe_layers(value) if name == "layers" else repr(value) for value in values[:2])
            raise ValueError(
                f"The members come from circuits or rankings with different {name} ({first}; {second}), but a circuit "
                f"has one scope. Choose it with Circuit([*a, *b], {name}=...)."
            )
        merged = replace(merged, **{name: values[0]})
    return replace(merged, position_rules=merged.position_rules or merge_position_rules(scopes))


def merge_position_rules(scopes: Iterable[CircuitScope]) -> PositionRules | None:
    """Merge the position rules of `scopes`, or return None if there are none. Raise ValueError on a conflict."""
    merged_rules = None
    for rules in (scope.position_rules for scope in scopes if scope.position_rules is not None):
        if (extended_rules := (merged_rules or rules).merge(rules)) is None:
            raise ValueError(
                "The members come from circuits or rankings that define their positions differently, one of them by "
                f"{list(rules.names)}, but a call has one definition. To resolve the positions on the task that "
                "scores them, pass plain names: [str(member) for member in [*a, *b]]."
            )
        merged_rules = extended_rules
    return merged_rules
