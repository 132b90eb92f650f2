"""Partitions tokens into position groups, so that one mask can address named positions in prompts of any length."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ..prompts.encoding import EncodedPair
from ..prompts.task import Task

PositionGroupTable = Int[Tensor, "pair pos"] | None
"""Each clean token's index on the position-group axis of a mask. None assigns all tokens to group 0."""


@dataclass(frozen=True)
class PositionGroups:
    """A partition of a task's tokens. Named positions can overlap, so a group is one combination of positions.

    Attributes:
        table: Each token's group index.
        by_position: The indices of the groups that each position covers. The key None covers all groups.
    """

    table: PositionGroupTable
    by_position: Mapping[str | None, list[int]]

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.by_position[None])

    def build_membership_matrix(self) -> Bool[np.ndarray, "position position_group"]:
        """Build a matrix that is True where a position, in the order of `by_position`, covers a group."""
        membership = np.zeros((len(self.by_position), self.count), bool)
        for row, group_indices in zip(membership, self.by_position.values(), strict=True):
            row[group_indices] = True
        return membership


def build_position_groups(
    positions: Sequence[str], is_link_level: bool, task: Task, encoded_pairs: Sequence[EncodedPair]
) -> PositionGroups:
    """Group the tokens of `encoded_pairs` by which of `positions` contain them.

    If `is_link_level`, a position may be a token index that exists only in the longer prompts.
    """
    if not positions:
        return PositionGroups(None, {None: [0]})
    longest_pair = max(encoded_pairs, key=lambda pair: len(pair.clean))
    padded_length = max(pair.length for pair in encoded_pairs)
    is_at_position = np.zeros((len(encoded_pairs), padded_length, len(positions)), dtype=bool)
    for pair_index, pair in enumerate(encoded_pairs):
        for position_index, name in enumerate(positions):
            is_optional = is_link_level and name.isdecimal() and longest_pair.locate_position(name)
            if is_optional and not pair.locate_position(name):
                continue
            token_indices = list(locate_position(pair, name, task.describe_origin(pair_index)))
            is_at_position[pair_index, token_indices, position_index] = True
            # A position that contains the last prompt token also covers the teacher-forced answer tokens.
            if not pair.is_answer_position(name):
                is_at_position[pair_index, len(pair.clean) :, position_index] = len(pair.clean) - 1 in token_indices
    for name, is_used in zip(positions, is_at_position.any((0, 1)), strict=True):
        if not is_used and longest_pair.is_answer_position(name):
            raise ValueError(
                f"The position {name!r} covers no token, because no answer is that long. answer+0 is the token that "
                "predicts the first answer token."
            )
    combinations, table = np.unique(is_at_position.reshape(-1, len(positions)), axis=0, return_inverse=True)
    by_position: dict[str | None, list[int]] = {None: list(range(len(combinations)))}
    for position_index, name in enumerate(positions):
        by_position[name] = combinations[:, position_index].nonzero()[0].tolist()
    return PositionGroups(torch.from_numpy(table.reshape(len(encoded_pairs), padded_length)), by_position)


def locate_position(pair: EncodedPair, name: str, origin: str) -> Sequence[int]:
    """Return the token indices of position `name` in `pair`. `origin` identifies the pair in error messages."""
    try:
        token_indices = pair.locate_position(name)
    except ValueError as error:
        raise ValueError(f"In {origin}: {error}") from None
    if token_indices is None:
        valid_names = ", ".join(dict.fromkeys([*pair.positions, "end"]))
        raise ValueError(f"In {origin}: there is no position {name!r}. Use one of {valid_names}, or a token index.")
    return token_indices
