"""Reads cached activations of a pair's other prompt, for pairs whose tokens do not correspond by index."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...nn.sequence_batch import PackedIndex
from ..forward_plan import CacheView, HookSite


@dataclass(frozen=True, kw_only=True)
class AlignedCacheView(CacheView):
    """A `CacheView` that also remaps the key axis of attention patterns.

    `aligned_positions` maps each row's queries to the cached prompt. `inverse_positions` maps the cached prompt's keys
    to the row.
    """

    inverse_positions: Int[Tensor, "row key"]

    def gather_tokens(self, hook_site: HookSite, tokens: PackedIndex) -> Float[Tensor, "token ..."]:
        """Gather the cached activations that are aligned with `tokens`, and remap a pattern's key axis to match."""
        activation = self.gather_without_key_remapping(hook_site, tokens)
        return remap_attention_keys(activation, self.map_keys(tokens)) if hook_site.site == "pattern" else activation

    def gather_without_key_remapping(self, hook_site: HookSite, tokens: PackedIndex) -> Float[Tensor, "token ..."]:
        """Gather the cached activations that are aligned with `tokens`, leaving a pattern's key axis unchanged."""
        return CacheView.gather_tokens(self, hook_site, tokens)

    def map_keys(self, tokens: PackedIndex) -> Int[Tensor, "token key"]:
        """Return, for each query in `tokens`, the aligned position of each key position of the cached prompt."""
        return clamp_keys(self.inverse_positions[tokens.row], tokens.pos)


def clamp_keys(key_indices: Int[Tensor, "_ key"], query_indices: Int[Tensor, " token"]) -> Int[Tensor, "token key"]:
    """Clamp `key_indices` to at most `query_indices`, so that remapped attention stays causal."""
    return torch.minimum(key_indices, query_indices[:, None])


def remap_attention_keys(
    pattern: Float[Tensor, "token head key"], key_indices: Int[Tensor, "token key"]
) -> Float[Tensor, "token head key"]:
    """Scatter-add each weight of `pattern` to its index in `key_indices`, which preserves each query's sum."""
    indices = key_indices.to(pattern.device)[:, None].expand_as(pattern)
    return torch.zeros_like(pattern).scatter_add(2, indices, pattern)
