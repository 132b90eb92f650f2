"""Converts a circuit, given as a member subset or as per-member weights, to an intervention that ablates the rest."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from ..components import Edge, Member
from ..model_dimensions import ModelDimensions
from ..runtime.devices import copy_to_device
from .forward_plan import HookSite
from .interventions import ActivationSource, Complement, EdgeReplacement, Intervention, Replacement
from .position_groups import PositionGroups, PositionGroupTable
from .scope import Scope

# Masks are built for one block of variants at a time. These constants bound the size of a block.
MAX_BLOCK_ELEMENTS = 2**23
MAX_BLOCK_SIZE = 240
MAX_EDGE_BLOCK_SIZE = 64


class MemberMasks:
    """Maps an ordered list of members to the entries of a `[variant, position_group, column]` keep mask.

    A keep mask describes a circuit: 1 keeps a member, and 0 ablates it. `build_intervention` converts it to a patch.
    There is one column per component at the scope's hook sites, or per (reader, source) at the edge level. At the link
    level, a head has one column per key position group.

    Args:
        dimensions: The model's dimensions.
        scope: The scope. Its members that are not in `members` are always ablated.
        members: The members to index, or None for all members of `scope`.
        position_groups: The position groups of the members' positions.
    """

    def __init__(
        self,
        dimensions: ModelDimensions,
        scope: Scope,
        members: Sequence[Member] | None,
        position_groups: PositionGroups,
    ) -> None:
        self.dimensions = dimensions
        self.scope = scope
        self.position_groups = position_groups
        self._has_edges = scope.level_properties.has_edge_members
        columns_per_component = position_groups.count if scope.level_properties.has_key_positions else 1
        self._site_widths = {
            hook_site: dimensions.count_components(*hook_site) * columns_per_component
            for hook_site in scope.list_hook_sites(dimensions)
        }
        offsets = np.cumsum([0, *self._site_widths.values()]).tolist()
        self._site_offsets = dict(zip(self._site_widths, offsets, strict=False))
        self.column_count = dimensions.valid_edge_mask.size if self._has_edges else offsets[-1]
        self._member_count = scope.count_members(dimensions) if members is None else len(members)
        self._column_table = self._build_column_table(members)

        # Expand each row of the table to one mask entry per position group of its position.
        membership = position_groups.build_membership_matrix()
        position_indices = self._column_table[:, 1]
        table_rows, group_indices = membership[position_indices].nonzero()
        self._entry_members = torch.from_numpy(self._column_table[table_rows, 0])
        self._entry_offsets = torch.from_numpy(group_indices * self.column_count + self._column_table[table_rows, 2])

    def __len__(self) -> int:
        return self._member_count

    @property
    def block_size(self) -> int:
        """The maximum number of variants whose masks should be in memory at once."""
        max_size = MAX_EDGE_BLOCK_SIZE if self._has_edges else MAX_BLOCK_SIZE
        return min(max(MAX_BLOCK_ELEMENTS // self._entries_per_variant, 1), max_size)

    @property
    def edge_columns(self) -> Int[np.ndarray, " member"]:
        """Each member's column index in the keep mask. It is defined only at the edge level."""
        return self._column_table[:, 2]

    def get_member_columns(
        self, subset: Int[np.ndarray, " selected"]
    ) -> tuple[Int[np.ndarray, " column"], Int[Tensor, "2 column"]]:
        """Return the mask columns of the members whose indices are in `subset`.

        Returns:
            For each column, its member's index in `subset`; and a tensor with two rows, which hold the index of the
            member's position in `position_groups.by_position`, and the column index.
        """
        member_indices = self._column_table[:, 0]
        subset_indices = self._invert_subset(subset)[member_indices]
        is_selected = subset_indices >= 0
        return subset_indices[is_selected], torch.from_numpy(self._column_table[is_selected, 1:].T.copy())

    def select_members(self, subset: Int[np.ndarray, " selected"], device: torch.device) -> MemberMasks:
        """Return a copy whose `scatter_weights` takes weights on `device` for the members in `subset`, in order."""
        subset_indices = torch.from_numpy(self._invert_subset(subset))[self._entry_members]
        is_selected = subset_indices >= 0
        selection = copy.copy(self)
        selection._member_count = len(subset)
        selection._entry_members = copy_to_device(subset_indices[is_selected], device)
        selection._entry_offsets = copy_to_device(self._entry_offsets[is_selected], device)
        return selection

    def build_keep_mask(self, subsets: Sequence[Any]) -> Bool[Tensor, "variant position_group column"]:
        """Build a boolean keep mask in which variant `i` keeps the members whose indices are in `subsets[i]`."""
        entry_members = self._entry_members.numpy()
        entry_offsets = self._entry_offsets.numpy()
        keep_mask = np.zeros((len(subsets), self._entries_per_variant), bool)
        for variant_mask, subset in zip(keep_mask, subsets, strict=True):
            is_in_subset = np.zeros(len(self), bool)
            is_in_subset[np.asarray(subset, dtype=np.int64)] = True
            is_entry_kept = is_in_subset[entry_members]
            kept_offsets = entry_offsets[is_entry_kept]
            variant_mask[kept_offsets] = True
        return torch.from_numpy(keep_mask).unflatten(1, (self.position_groups.count, -1))

    def scatter_weights(
        self, weights: Float[Tensor, "variant member"]
    ) -> Float[Tensor, "variant position_group column"]:
        """Scatter the per-member `weights` into a keep mask. The result is differentiable."""
        keep_mask = weights.new_zeros(len(weights), self._entries_per_variant)
        keep_mask = keep_mask.index_add_(1, self._entry_offsets, weights.index_select(1, self._entry_members))
        if self.position_groups.count > 1:  # one head can be a member at two overlapping positions
            keep_mask = keep_mask.clamp_max(1)
        return keep_mask.unflatten(1, (self.position_groups.count, -1))

    def build_intervention(
        self,
        keep_mask: Shaped[Tensor, "variant position_group column"],
        ablation: ActivationSource,
        group_table: PositionGroupTable,
        support: Bool[Tensor, "_ _ column"] | None = None,
    ) -> Intervention:
        """Build the intervention that repeats the clean run and replaces `1 - keep_mask` from `ablation`.

        Args:
            keep_mask: The weight with which each entry is kept.
            ablation: The source of the replaced activations.
            group_table: Each token's index on the position-group axis of `keep_mask`.
            support: A CPU mask that is True wherever `keep_mask` can be nonzero. Without it, an edge mask on another
                device makes the pass compute all nodes.
        """
        if self._has_edges:
            edge_shape = self.dimensions.valid_edge_mask.shape
            edge_support = None if support is None else support.flatten(0, 1).any(0).view(edge_shape)
            mask = Complement(keep_mask.unflatten(2, edge_shape), edge_support)
            return Intervention(ActivationSource.CLEAN, edges=EdgeReplacement(mask, ablation, group_table))
        # A boolean mask stays boolean, so that a pass can skip the heads or MLP of a layer that is fully replaced.
        ablation_mask = ~keep_mask if keep_mask.dtype == torch.bool else 1 - keep_mask
        site_masks = ablation_mask.split(list(self._site_widths.values()), 2)
        masks = dict(zip(self._site_widths, site_masks, strict=True))
        return Intervention(ActivationSource.CLEAN, (Replacement(masks, ablation, group_table),))

    @property
    def _entries_per_variant(self) -> int:
        return self.position_groups.count * self.column_count

    def _invert_subset(self, subset: Int[np.ndarray, " selected"]) -> Int[np.ndarray, " member"]:
        """Return each member's index in `subset`, or -1 if it is absent."""
        subset_indices = np.full(len(self), -1)
        subset_indices[subset] = np.arange(len(subset))
        return subset_indices

    def _build_column_table(self, members: Sequence[Member] | None) -> Int[np.ndarray, "column 3"]:
        """Build a table with a row (member index, position index, column index) for each column of each member."""
        position_indices = {position: index for index, position in enumerate(self.position_groups.by_position)}
        if members is None and self._has_edges:  # constructing an `Edge` for each would be slow
            positions = [position_indices[position] for position in self.scope.positions or [None]]
            columns = np.flatnonzero(self.dimensions.valid_edge_mask)
            return np.stack([np.arange(len(self)), np.tile(positions, len(columns)), columns.repeat(len(positions))], 1)
        members = self.scope.list_members(self.dimensions) if members is None else members
        rows = [
            (member_index, position_indices[member.position], column)
            for member_index, member in enumerate(members)
            for column in self._list_columns(member)
        ]
        return np.array(rows, dtype=np.int64).reshape(-1, 3)

    def _list_columns(self, member: Member) -> list[int]:
        """Return the column indices of `member`."""
        if isinstance(member, Edge):
            reader_index, source_index = self.dimensions.get_edge_index(member)
            return [reader_index * len(self.dimensions.source_indices) + source_index]
        site_offset = self._site_offsets.get(HookSite(member.site, member.layer))
        if site_offset is None:
            raise ValueError(f"{member} is outside the circuit's layers. Add layer {member.layer}, or remove {member}.")
        if member.site == "link":
            head_offset = site_offset + member.index * self.position_groups.count
            return [head_offset + group_index for group_index in self.position_groups.by_position[member.key]]
        return [site_offset + member.index]
