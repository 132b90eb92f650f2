"""Converts one patch into the hook functions of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from ...nn.sequence_batch import PackedIndex
from ...runtime.devices import copy_to_device
from ...sites import get_site_properties
from ..features.hooks import AdditiveHook
from ..forward_plan import CacheView, HookFn, HookSite
from ..interventions import (
    ActivationSource,
    EdgeEdit,
    FunctionEdit,
    GradientMask,
    NodePatch,
    PathReplacement,
    PositionCopy,
    Replacement,
)
from .aligned_view import AlignedCacheView

Mask = Shaped[Tensor, "_ _ _"]
Activation = Float[Tensor, "token ..."]


@dataclass(frozen=True)
class PatchHookBuilder:
    """Builds the hooks that apply a patch to the rows of one microbatch. All tensors are on the model's device.

    Attributes:
        variant_indices: Each row's index on the variant axis of the masks.
        task_indices: Each row's pair index in the task.
        token_groups: Each token's index on the position-group axis of the masks.
        source_cache: The activations to patch in, or None for zeros.
        base_cache: The base run's activations. It may be None unless the patch's `reads_base_run` is True.
        head_count: The number of attention heads per layer.
    """

    variant_indices: Int[Tensor, " row"]
    task_indices: Int[Tensor, " row"]
    token_groups: Int[Tensor, "row pos"]
    source_cache: CacheView | None
    base_cache: CacheView | None
    head_count: int

    def build_hooks(self, patch: NodePatch) -> dict[HookSite, HookFn]:
        """Build a hook for each mask of `patch`, according to its type."""
        hooks: dict[HookSite, HookFn] = {}
        for hook_site, host_mask in patch.masks.items():
            mask = copy_to_device(host_mask, self.token_groups.device)
            match patch:
                case Replacement() if hook_site.site == "link":
                    layer = hook_site.layer
                    hooks[HookSite("pattern", layer)] = partial(self._remove_links, mask)
                    if self.source_cache is not None:
                        hooks[HookSite("head", layer)] = partial(self._add_source_links, layer, mask)
                case Replacement() | PathReplacement():
                    skips_first = isinstance(patch, Replacement) and patch.source_run is ActivationSource.CORPUS_MEAN
                    hooks[hook_site] = partial(self._replace_activation, hook_site, mask, skips_first)
                case GradientMask():
                    hooks[hook_site] = AdditiveHook(partial(self._compute_masked_difference, hook_site, mask))
                case FunctionEdit():
                    column = int(host_mask.any((0, 1)).byte().argmax())
                    hooks |= self._build_function_hooks(patch, hook_site, mask, column)
                case PositionCopy():
                    source_positions = copy_to_device(patch.source_positions, mask.device)
                    hooks[hook_site] = partial(self._copy_positions, hook_site, mask, source_positions)
                case EdgeEdit():
                    hooks |= self._build_edge_hooks(patch, hook_site, mask)
                case _:
                    assert_never(patch)
        return hooks

    def _build_function_hooks(
        self, patch: FunctionEdit, hook_site: HookSite, mask: Mask, column: int
    ) -> dict[HookSite, HookFn]:
        """Build the hooks that apply `patch.function` to the component that has `column` in `mask`."""
        if hook_site.site == "link":
            return self._build_link_function_hooks(patch, hook_site.layer, mask, column // mask.shape[1])
        unit_index = column if get_site_properties(hook_site.site).has_units else None
        gather_source = partial(self._gather_source, patch.source_site or hook_site)
        unit_mask = mask[..., column, None]
        return {hook_site: partial(self._apply_function, patch.function, unit_mask, unit_index, gather_source)}

    def _build_link_function_hooks(
        self, patch: FunctionEdit, layer: int, mask: Mask, head: int
    ) -> dict[HookSite, HookFn]:
        """Build hooks that apply `patch.function` to the sum of the masked links' terms in the z of `head`."""
        recorded: dict[str, Tensor] = {}
        query_mask = mask.unflatten(2, (self.head_count, -1))[:, :, head].any(2, keepdim=True)

        def record_values(v: Activation, tokens: PackedIndex) -> Activation:
            recorded["v"] = self._merge_with_base_run(HookSite("v", layer), v, tokens)
            return v

        def record_pattern(pattern: Activation, tokens: PackedIndex) -> Activation:
            recorded["pattern"] = pattern * self._gather_link_mask(mask, tokens)
            return pattern

        def compute_source_terms(terms: Activation, tokens: PackedIndex) -> Activation:
            if self.source_cache is None:
                return terms
            return self._add_source_links(layer, mask, torch.zeros_like(terms), tokens)

        def edit_terms(z: Activation, tokens: PackedIndex) -> Activation:
            if "pattern" not in recorded:  # the backend skipped the layer, because a later hook overwrites all of z
                return z
            terms = _sum_links(recorded["pattern"].to(z.dtype), recorded["v"], tokens)
            edited_terms = self._apply_function(patch.function, query_mask, head, compute_source_terms, terms, tokens)
            return z + (edited_terms - terms)

        hooks = {"v": record_values, "pattern": record_pattern, "head": edit_terms}
        return {HookSite(site, layer): hook for site, hook in hooks.items()}

    def _build_edge_hooks(self, patch: EdgeEdit, source_site: HookSite, mask: Mask) -> dict[HookSite, HookFn]:
        """Build a hook that computes the change in the source's output, and one per reader site that adds it."""
        operation, compute_output = patch.operation, patch.compute_output
        edit_activation = self.build_hooks(operation)[source_site]
        deltas: dict[HookSite, Tensor] = {}

        def record_delta(activation: Activation, tokens: PackedIndex) -> Activation:
            output = compute_output(activation)
            if isinstance(operation, FunctionEdit):
                source = compute_output(self._gather_source(source_site, activation, tokens))
                edited = self._apply_function(operation.function, mask, None, lambda *_: source, output, tokens)
            else:
                edited = compute_output(edit_activation(activation, tokens))
            deltas[source_site] = edited - output
            return activation

        def add_delta(reader_mask: Mask, inputs: Activation, tokens: PackedIndex) -> Activation:
            delta = deltas[source_site].to(inputs)
            weights = unsqueeze_like(self._gather_mask(reader_mask, tokens), inputs)
            return torch.addcmul(inputs, weights.to(inputs.dtype), delta[:, None] if inputs.ndim == 3 else delta)

        hooks: dict[HookSite, HookFn] = {source_site: record_delta}
        for reader_site, reader_mask in patch.reader_masks.items():
            hooks[reader_site] = partial(add_delta, copy_to_device(reader_mask, mask.device))
        return hooks

    def _gather_mask(self, mask: Mask, tokens: PackedIndex) -> Shaped[Tensor, "token _"]:
        """Gather the row of `mask` for each token's variant and position group."""
        key = "mask", self.variant_indices, self.token_groups, mask.shape[:2]
        if key not in tokens.tensor_cache:
            # The modulo broadcasts an axis of size 1.
            variant_indices = self.variant_indices[tokens.row] % len(mask)
            group_indices = self.token_groups[tokens.row, tokens.pos] % mask.shape[1]
            tokens.tensor_cache[key] = variant_indices * mask.shape[1] + group_indices
        return mask.flatten(0, 1).index_select(0, tokens.tensor_cache[key])

    def _replace_activation(
        self, hook_site: HookSite, mask: Mask, skips_first: bool, activation: Activation, tokens: PackedIndex
    ) -> Activation:
        """Return `(1 - mask) * activation + mask * source`. If `skips_first`, position 0 is unchanged."""
        weights = self._gather_mask(mask, tokens)
        if skips_first:
            weights = weights * (tokens.pos > 0)[:, None]
        weights = unsqueeze_like(weights, activation)
        if self.source_cache is None:
            source = activation.new_zeros(())
        else:
            source = self.source_cache.gather_tokens(hook_site, tokens).to(activation)
        if weights.dtype == torch.bool:
            return torch.where(weights, source, activation)
        return torch.lerp(activation, source, weights.to(activation.dtype))

    def _compute_masked_difference(self, hook_site: HookSite, mask: Mask, tokens: PackedIndex) -> Activation:
        """Return `mask * (source - base)`, from the recorded activations."""
        assert self.base_cache is not None
        base = self.base_cache.gather_tokens(hook_site, tokens)
        difference = -base if self.source_cache is None else self.source_cache.gather_tokens(hook_site, tokens) - base
        return unsqueeze_like(self._gather_mask(mask, tokens), difference) * difference

    def _gather_source(self, hook_site: HookSite, activation: Activation, tokens: PackedIndex) -> Activation:
        """Return the source run's activation at `hook_site`, or `activation` as a placeholder if there is none."""
        if self.source_cache is None:
            return activation
        return self.source_cache.gather_tokens(hook_site, tokens).to(activation)

    def _apply_function(
        self,
        function: Callable[..., Tensor],
        mask: Mask,
        unit_index: int | None,
        gather_source: HookFn,
        activation: Activation,
        tokens: PackedIndex,
    ) -> Activation:
        """Return `activation` with `function` applied at the masked tokens, to the unit `unit_index` if it is set."""
        token_indices = self._gather_mask(mask, tokens)[:, 0].nonzero()[:, 0]
        if not len(token_indices):
            return activation
        index: tuple[Tensor, ...] = (token_indices,)
        if unit_index is not None:
            index += (torch.full_like(token_indices, unit_index),)
        current = activation[index]
        source = gather_source(activation, tokens)[index]
        task_indices = self.task_indices[tokens.row[token_indices]]
        positions = tokens.pos[token_indices]
        edited = function(current.view(len(current), -1), source.view(len(current), -1), task_indices, positions)
        return activation.index_put(index, edited.reshape(current.shape).to(activation))

    def _merge_with_base_run(self, hook_site: HookSite, activation: Activation, tokens: PackedIndex) -> Tensor:
        """Return `[row, pos, ...]` activations: `activation` at `tokens`, and the base run's at earlier positions."""
        assert self.base_cache is not None
        return self.base_cache.gather_rows(hook_site).to(activation).index_put_((tokens.row, tokens.pos), activation)

    def _copy_positions(
        self,
        hook_site: HookSite,
        mask: Mask,
        source_positions: Int[Tensor, "pair pos"],
        activation: Activation,
        tokens: PackedIndex,
    ) -> Activation:
        """Replace the masked entries of `activation` with those at `source_positions` of the same row."""
        rows = self._merge_with_base_run(hook_site, activation, tokens)
        source = rows[tokens.row, source_positions[self.task_indices[tokens.row], tokens.pos]]
        return torch.where(unsqueeze_like(self._gather_mask(mask, tokens), activation), source, activation)

    def _gather_link_mask(self, mask: Mask, tokens: PackedIndex) -> Shaped[Tensor, "token head key"]:
        """Gather the entry of `mask` for each query in `tokens`, head and key position."""
        weights_by_key_group = self._gather_mask(mask, tokens).unflatten(1, (self.head_count, -1))
        key_groups = self.token_groups[tokens.row] % weights_by_key_group.shape[2]
        return weights_by_key_group.gather(2, key_groups[:, None].expand(-1, self.head_count, -1))

    def _remove_links(self, mask: Mask, pattern: Float[Tensor, "token head key"], tokens: PackedIndex) -> Activation:
        """Zero the masked attention weights of `pattern`, without renormalising."""
        return pattern * (1 - self._gather_link_mask(mask, tokens).to(pattern.dtype))

    def _add_source_links(
        self, layer: int, mask: Mask, z: Float[Tensor, "token head d_head"], tokens: PackedIndex
    ) -> Activation:
        """Add to `z` the source run's attention weight times value vector, for each masked link."""
        assert self.source_cache is not None
        pattern_site = HookSite("pattern", layer)
        weights = self._gather_link_mask(mask, tokens).to(z.dtype)
        if isinstance(self.source_cache, AlignedCacheView):
            # Each source link takes the mask entry of its aligned key, so that all links sum to the source's output.
            weights = weights.gather(2, self.source_cache.map_keys(tokens)[:, None].expand_as(weights))
            pattern = self.source_cache.gather_without_key_remapping(pattern_site, tokens)
        else:
            pattern = self.source_cache.gather_tokens(pattern_site, tokens)
        values = self.source_cache.gather_rows(HookSite("v", layer))
        return z + _sum_links(pattern * weights, values, tokens)


def _sum_links(
    pattern: Float[Tensor, "token head key"], values: Float[Tensor, "row key head d_head"], tokens: PackedIndex
) -> Float[Tensor, "token head d_head"]:
    """Return the sum of `values` over keys, weighted by the `pattern` of each query in `tokens`."""
    return tokens.pack(torch.einsum("rqhk,rkhd->rqhd", tokens.pad(pattern), values))


def unsqueeze_like(weights: Tensor, target: Tensor) -> Tensor:
    """Append axes of size 1 to `weights`, so that it broadcasts against `target`."""
    return weights.view(*weights.shape, *[1] * (target.ndim - weights.ndim))
