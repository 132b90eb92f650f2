"""Parses and describes the `edits` argument, which `intervene`, `generate_text` and the read-outs share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from ..components import (
    ABLATIONS,
    SITES,
    Component,
    Edge,
    Member,
    convert_to_name_list,
    parse_components,
    parse_members,
)
from ..engine import CorpusMeans, resolve_ablation
from ..prompts.task import Task
from ..sites import DICTIONARY_SITES, get_site_properties

EDITABLE_SITES = ("input", *(site for site in SITES if site != "feature"), "link", *DICTIONARY_SITES)
MAX_LISTED_MEMBERS = 6  # per edit, in a variant's description
Variant = list[tuple[list[Member], Any]]
"""A list of (members, edit), in order of application. An edit is an ablation's name, a `CopyFrom` or a function."""


@dataclass(frozen=True)
class CopyFrom:
    """An edit that replaces a component's activation with its activation at another position of the same run.

    The value includes all edits that precede it: those of earlier sites, and earlier entries for the same site. A
    single token is copied to each edited token. A span is copied token by token, to a span of the same length.

    Args:
        position: A position name or token index in the prompt. It can be later than the edited position.

    Raises:
        ValueError: If `position` is not a string or an integer.

    Example:
        >>> round(circuits.intervene(model, task, {"a0.h1@end": circuits.CopyFrom("end")}).effect, 3) == 0
        True
    """

    position: str | int

    def __post_init__(self) -> None:
        if isinstance(self.position, bool) or not isinstance(self.position, str | Integral):
            raise ValueError(f'position is {self.position!r}, but it must be a name such as "end", or a token index.')
        object.__setattr__(self, "position", str(self.position).strip().removeprefix("@"))


@dataclass(frozen=True)
class ParsedEdits:
    """The variants of an `edits` argument.

    Attributes:
        labels: The label of each variant. It is empty for a single set of edits.
        variants: The edits of each variant.
        means: The `CorpusMeans` that the ablation `"corpus_mean"` reads, or None for the means of the task's texts.
    """

    labels: tuple[Any, ...] = ()
    variants: Sequence[Variant] = ()
    means: CorpusMeans | None = None

    @property
    def members(self) -> list[Member]:
        """The edited members of all variants."""
        return list_members(self.variants)

    @property
    def positioned_members(self) -> list[Member]:
        """`members`, and a component at each position that a `CopyFrom` reads."""
        copies = (edit for variant in self.variants for _, edit in variant if isinstance(edit, CopyFrom))
        return [*self.members, *(Component("input", position=str(edit.position)) for edit in copies)]

    @property
    def edit_kinds(self) -> set[str]:
        """The names of the ablations among the edits, and `"none"` if there is any other edit."""
        return {edit if isinstance(edit, str) else "none" for variant in self.variants for _, edit in variant}

    @property
    def descriptions(self) -> tuple[str, ...]:
        """Each variant as text, such as `a9.h9 a9.h6: corrupt; r8: edited`."""
        return tuple(map(_describe_variant, self.variants))


def parse_edits(edits: Any, task: Task, *, has_position_means: bool = True) -> ParsedEdits:
    """Parse `edits` for `task`. If `has_position_means` is False, `"mean"` resolves to `"corpus_mean"`."""
    labels, mappings = _split_variants(edits)
    corpus_means: dict[int, CorpusMeans | None] = {}
    variants = []
    for mapping in mappings:
        variant: Variant = []
        for names, argument in mapping.items():
            edit = _resolve_edit(names, argument, task)
            if isinstance(edit, str) and edit == "mean" and not has_position_means:
                edit = "corpus_mean"
            if isinstance(edit, str) and edit == "corpus_mean":
                means = argument if isinstance(argument, CorpusMeans) else None
                corpus_means[id(means)] = means
            for member in parse_members(names):
                _check_editable(member, edit)
                if isinstance(edit, str) and variant and variant[-1][1] == edit:
                    variant[-1][0].append(member)
                else:
                    variant.append(([member], edit))
        variants.append(variant)
    if len(corpus_means) > 1:
        raise ValueError("edits uses the means of several corpora, but a call reads one. Pass the same means in each.")
    return ParsedEdits(labels, variants, next(iter(corpus_means.values()), None))


def list_members(variants: Iterable[Variant]) -> list[Member]:
    """Return the edited members of `variants`, in order."""
    return [member for variant in variants for members, _ in variant for member in members]


class _DefaultAblation:
    """A sentinel for the task's default ablation, used when `edits` is a list of names."""


def _split_variants(edits: Any) -> tuple[tuple[Any, ...], list[Mapping[Any, Any]]]:
    """Return the labels of `edits` and one mapping per variant. The labels are empty for a single set of edits."""
    if isinstance(edits, Mapping) and edits and all(isinstance(value, Mapping) for value in edits.values()):
        return tuple(map(_normalize_label, edits)), list(edits.values())
    if not isinstance(edits, Mapping):
        edits = convert_to_name_list(edits)
        if edits and all(isinstance(item, Mapping) for item in edits):
            return tuple(range(len(edits))), edits
        edits = dict.fromkeys(parse_members(edits), _DefaultAblation)
    if not edits:
        raise ValueError('There are no edits. Pass at least one, such as {"a9.h9@end": "zero"}.')
    return (), [edits]


def _normalize_label(label: Any) -> int | float | str:
    """Convert a variant's `label` to a JSON-serialisable type. NumPy and torch scalars become floats."""
    if isinstance(label, int | str):
        return label
    return float(label) if hasattr(label, "__float__") else str(label)


def _resolve_edit(names: Any, edit: Any, task: Task) -> Any:
    """Return the ablation name, `CopyFrom` or function that `edit` denotes on `task`."""
    if edit is _DefaultAblation:
        return resolve_ablation(task, None)
    if isinstance(edit, CorpusMeans) or (isinstance(edit, str) and edit in ABLATIONS):
        return resolve_ablation(task, edit)
    if isinstance(edit, CopyFrom) or callable(edit):
        return edit
    raise ValueError(
        f'The edit of {names} is {str(edit)[:40]!r}, but it must be "corrupt", "mean", "zero", "corpus_mean", '
        '"resample", a result of compute_means, CopyFrom(position) or a function, such as '
        "lambda value, other: value + vector."
    )


def _check_editable(member: Member, edit: Any) -> None:
    """Raise ValueError unless `edit` is defined for `member`."""
    if isinstance(member, Edge):
        return
    parse_components(member, EDITABLE_SITES, "edited")
    is_undefined = isinstance(edit, CopyFrom) or (isinstance(edit, str) and edit == "corpus_mean")
    if is_undefined and get_site_properties(member.site).has_key_axis:
        raise ValueError(
            f"{member} cannot be copied from another position or set to a corpus mean, because each query has "
            f'different keys. Use "zero" or a function, or edit the head {member.node}.'
        )


def _describe_variant(variant: Variant) -> str:
    members_by_description = defaultdict[str, list[Member]](list)
    for members, edit in variant:
        description = f"copied from {edit.position}" if isinstance(edit, CopyFrom) else "edited"
        members_by_description[edit if isinstance(edit, str) else description] += members
    return "; ".join(f"{_format_members(members)}: {text}" for text, members in members_by_description.items())


def _format_members(members: Sequence[Member]) -> str:
    """Join the names of at most `MAX_LISTED_MEMBERS` of `members`, followed by the count of omitted names."""
    text = " ".join(map(str, members[:MAX_LISTED_MEMBERS]))
    omitted_count = len(members) - MAX_LISTED_MEMBERS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
