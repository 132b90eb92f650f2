"""Indexes the tokens that a forward pass computes.

Activations are packed as `[token, ...]`, with the rows concatenated, so matmuls spend no work on padding. Only
attention uses the padded layout `[row, query, ...]`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..runtime.devices import copy_to_device


@dataclass(frozen=True)
class PackedIndex:
    """The row and position of each token in a packed `[token, ...]` tensor."""

    row: Int[Tensor, " token"]
    pos: Int[Tensor, " token"]
    padded_pos: Int[Tensor, "row query"]  # `pos` in the padded layout, where padding repeats a row's last position
    padded_index: Int[Tensor, " token"]  # each token's index in the flattened padded layout
    # Index and mask tensors that depend only on these tokens, so that all layers of a forward pass reuse them.
    tensor_cache: dict[Hashable, Tensor] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def from_ranges(cls, start: Int[Tensor, " row"], stop: Int[Tensor, " row"], device: torch.device) -> PackedIndex:
        """Index the positions `start[i] <= pos < stop[i]` of each row i, on `device`."""
        positions = start[:, None] + torch.arange(int((stop - start).max()))
        padded_index = (positions < stop[:, None]).flatten().nonzero()[:, 0]
        row = padded_index // positions.shape[1]
        pos = positions.flatten()[padded_index]
        padded_pos = torch.minimum(positions, stop[:, None] - 1)
        return cls(*(copy_to_device(tensor, device) for tensor in (row, pos, padded_pos, padded_index)))

    def __len__(self) -> int:
        return len(self.row)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert `packed` from `[token, ...]` to `[row, query, ...]`, padding with zeros."""
        padded_count = self.padded_pos.numel()
        if len(self) < padded_count:
            packed = packed.new_zeros(padded_count, *packed.shape[1:]).index_copy_(0, self.padded_index, packed)
        return packed.unflatten(0, self.padded_pos.shape)

    def pack(self, padded: Tensor) -> Tensor:
        """Convert `padded` from `[row, query, ...]` to `[token, ...]`, dropping the padding."""
        flattened = padded.flatten(0, 1)
        return flattened if len(self) == len(flattened) else flattened.index_select(0, self.padded_index)


@dataclass(frozen=True)
class SequenceBatch:
    """The right-padded input sequences of one forward pass. The fields are CPU tensors.

    Attributes:
        ids: The token ids, with one sequence per row.
        active_start: Each row's first active position. Active tokens are computed, and earlier ones are cached.
        output_start: Each row's first output position. The forward pass returns logits for output tokens only.
        lengths: Each row's length without padding.
        device: The device of the forward pass, on which the properties return their tensors.
    """

    ids: Int[Tensor, "row pos"]
    active_start: Int[Tensor, " row"]
    output_start: Int[Tensor, " row"]
    lengths: Int[Tensor, " row"]
    device: torch.device

    @classmethod
    def from_token_ids(cls, ids: Int[Tensor, "row pos"], device: torch.device) -> SequenceBatch:
        """Build a batch from the unpadded `ids`, in which all tokens are active and are outputs."""
        zeros = torch.zeros(len(ids), dtype=torch.long)
        return cls(ids, zeros, zeros, zeros + ids.shape[1], device)

    @classmethod
    def from_sequences(
        cls, sequences: Sequence[Any], device: torch.device, output_start: Sequence[int] | None = None
    ) -> SequenceBatch:
        """Pad `sequences` into a batch with all tokens active. `output_start` defaults to each last position."""
        ids = pad_sequence([torch.as_tensor(sequence) for sequence in sequences], batch_first=True)
        lengths = torch.tensor([len(sequence) for sequence in sequences])
        output_starts = lengths - 1 if output_start is None else torch.tensor(output_start)
        return cls(ids, torch.zeros_like(lengths), output_starts, lengths, device)

    @cached_property
    def active_tokens(self) -> PackedIndex:
        return PackedIndex.from_ranges(self.active_start, self.lengths, self.device)

    @cached_property
    def output_tokens(self) -> PackedIndex:
        return PackedIndex.from_ranges(self.output_start, self.lengths, self.device)

    @cached_property
    def active_ids(self) -> Int[Tensor, " token"]:
        """The token id of each active token."""
        return copy_to_device(self.ids, self.device)[self.active_tokens.row, self.active_tokens.pos]

    @cached_property
    def output_indices(self) -> Int[Tensor, " output"]:
        """The index of each output token among the packed active tokens."""
        row_offsets = (self.lengths - self.active_start).cumsum(0) - self.lengths
        return copy_to_device(row_offsets, self.device)[self.output_tokens.row] + self.output_tokens.pos

    def get_attention_mask(self, queries: PackedIndex, window: int | None) -> Bool[Tensor, "row 1 query key"]:
        """Return the cached causal mask for `queries`, limited to a sliding `window` if that is not None.

        Padding follows a row's last query, so the causal mask also excludes it.
        """
        cache_key = "attention_mask", self.ids.shape[1], window
        if cache_key not in queries.tensor_cache:
            distance = queries.padded_pos[:, None, :, None] - torch.arange(self.ids.shape[1], device=self.device)
            queries.tensor_cache[cache_key] = distance >= 0 if window is None else (distance >= 0) & (distance < window)
        return queries.tensor_cache[cache_key]
