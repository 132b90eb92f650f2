"""Defines position names in a form that a circuit, ranking or result stores, and that later calls reapply."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

VARYING = -1  # the placeholder token id at an index where the prompts of one template differ

Layout = tuple[str | None, tuple[int, ...]]
"""A template, and the token ids of its clean prompts of one length, with `VARYING` where they differ."""


@dataclass(frozen=True)
class PositionRules:
    """The stored definitions of named token positions, which allow them to be resolved on another task.

    Attributes:
        names: The named positions. The position `other` covers all tokens outside them, except the last token.
        is_derived: Whether `names` are computed from the tokens. Otherwise each pair declares their indices. A derived
            name is a kind with an optional ordinal, such as `changed2`.
        layouts: The token indices of the slots in each template, which cannot be computed from a single pair.
    """

    names: tuple[str, ...] = ()
    is_derived: bool = False
    layouts: tuple[Layout, ...] = ()

    @property
    def remainder_name(self) -> str:
        """The name of the position that covers the tokens outside `names`."""
        return get_remainder_name(self.names)

    def applies_to(self, position_names: Collection[str]) -> bool:
        """Return whether `position_names` contains `remainder_name` or, if `is_derived` is True, one of `names`."""
        uses_derived_name = self.is_derived and not set(self.names).isdisjoint(position_names)
        return uses_derived_name or self.remainder_name in position_names

    def describe_remainder(self) -> str:
        """Return a sentence that defines the position `remainder_name`."""
        excluded_names = ", ".join(name for name in self.names if name != "end")
        exceptions = f"the last and those at {excluded_names}" if excluded_names else "the last"
        return f"The position {self.remainder_name} is every token except {exceptions}."

    def merge(self, other: PositionRules) -> PositionRules | None:
        """Return these rules extended by the layouts of `other`, or None if the two define a name differently."""
        if (set(self.names), self.is_derived) != (set(other.names), other.is_derived):
            return None
        new_layouts = [layout for layout in other.layouts if layout not in self.layouts]
        for template, token_ids in new_layouts:
            equal_length_layouts = tuple(layout for layout in self.layouts if len(layout[1]) == len(token_ids))
            slot_indices = PositionRules(layouts=equal_length_layouts).find_slot_indices(template, token_ids)
            if slot_indices not in (None, get_varying_indices(token_ids)):
                return None
        return PositionRules(self.names, self.is_derived, (*self.layouts, *new_layouts))

    def find_slot_indices(self, template: str | None, token_ids: Sequence[int]) -> list[int] | None:
        """Return the indices of the variable tokens (template slots) in `token_ids`, or None if no layout matches.

        The first matching entry of `layouts` for `template` is used. A layout of equal length matches if at least half
        of its constant tokens agree, which excludes prompts from another tokenizer. If `template` is not None, a layout
        of any length matches if all of its constant tokens occur in `token_ids` in order.
        """
        layouts = [layout_ids for layout_template, layout_ids in self.layouts if layout_template == template]
        for layout_ids in layouts:
            if len(layout_ids) != len(token_ids):
                continue
            id_pairs = zip(layout_ids, token_ids, strict=True)
            matches = [expected == actual for expected, actual in id_pairs if VARYING not in (expected, actual)]
            if 2 * sum(matches) >= len(matches):
                return get_varying_indices(layout_ids)
        if template is None:
            return None
        for layout_ids in layouts:
            blocks = SequenceMatcher(None, layout_ids, tuple(token_ids), autojunk=False).get_matching_blocks()
            matched_indices = {start + offset for _, start, size in blocks for offset in range(size)}
            constant_count = len(layout_ids) - layout_ids.count(VARYING)
            if constant_count and len(matched_indices) == constant_count:
                return [index for index in range(len(token_ids)) if index not in matched_indices]
        return None


def get_remainder_name(position_names: Collection[str]) -> str:
    """Return the name of the tokens outside `position_names`: `other`, or `unnamed` if `other` is one of them."""
    return "unnamed" if "other" in position_names else "other"


def get_varying_indices(token_ids: Sequence[int]) -> list[int]:
    """Return the indices at which `token_ids` equals `VARYING`."""
    return [index for index, token_id in enumerate(token_ids) if token_id == VARYING]
