"""Converts variants of edits to an engine `Intervention`.

1. Validate the members and their positions against the model and the prompts.
2. Wrap each edit function in an `EditFunction`, which validates it.
3. Give each edit of a member a sort key that preserves the order of the edits at each site.
4. Merge the edits with equal keys into one patch, with a mask row for each variant.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from ..components import Component, Edge, Member, get_host_site, get_position_names
from ..engine import (
    ActivationSource,
    FunctionEdit,
    HookSite,
    Intervention,
    ModelRuntime,
    PositionCopy,
    PositionGroups,
    Replacement,
    SingleStagePatch,
    build_edge_edit,
    build_node_masks,
    build_position_groups,
    check_edge_edits,
    get_hook_site,
    get_reader_input,
    locate_position,
)
from ..prompts.encoding import EncodedPair, Side
from ..prompts.task import Task
from ..sites import get_site_properties
from .edit_functions import EditFunction
from .edits import CopyFrom, Variant, list_members

VARIANT_BLOCK_SIZE = 64  # the maximum number of variants whose masks are in memory simultaneously
# Patches apply in this order. Links read the edited values and pattern, and edges the edited output of their source.
_ATTENTION_PHASE, _LINK_PHASE, _NODE_PHASE, _EDGE_PHASE = range(4)
SortKey = tuple[int, int, int]
"""The phase, the dictionary stage and the index of an edit in its variant."""


@dataclass(frozen=True)
class InterventionBuilder:
    """Builds interventions on the `encoded_pairs` of `task`, for the model of `runtime`."""

    runtime: ModelRuntime
    task: Task
    encoded_pairs: Sequence[EncodedPair]

    def check_members(self, members: Sequence[Member]) -> None:
        """Raise ValueError if the model or the prompts lack one of `members`, or the model cannot edit its edges."""
        self.runtime.dimensions.check_members(members)
        position_groups = self._build_position_groups(members)
        for member in members:
            # A circuit can contain links between any two of its positions.
            if isinstance(member, Component) and member.site == "link" and member.scope is None:
                _check_link_order(member, position_groups)
        if any(isinstance(member, Edge) for member in members):
            check_edge_edits(self.runtime)

    def get_changed_site(self, member: Member) -> HookSite:
        """Return the first hook site whose activation an edit of `member` changes."""
        if isinstance(member, Edge):
            return get_hook_site(get_reader_input(self.runtime.dimensions, member.reader))
        return HookSite("pattern", member.layer) if member.site == "link" else get_hook_site(member)

    def wrap_functions(
        self,
        variants: Sequence[Variant],
        record_samples: Callable[[Collection[HookSite]], Mapping[HookSite, Tensor]],
        key_counts: Sequence[int],
    ) -> list[Variant]:
        """Replace each edit function in `variants` with an `EditFunction`, which is shared unless the edit is random.

        Args:
            variants: The parsed edits.
            record_samples: Returns one token's activation at each of the given hook sites.
            key_counts: For each pair, the number of keys that a function of an attention pattern receives.
        """
        function_members = (members[0] for variant in variants for members, edit in variant if callable(edit))
        sample_sites = {_get_sample_site(member) for member in function_members}
        samples = record_samples(sample_sites) if sample_sites else {}
        wrappers: dict[tuple[int, Member], EditFunction] = {}

        def wrap_function(edit: Any, member: Member) -> EditFunction:
            key = id(edit), member
            if key not in wrappers or wrappers[key].is_random:
                hook_site = _get_sample_site(member)
                properties = get_site_properties(hook_site.site)
                sample = samples[hook_site]
                if isinstance(member, Component) and properties.has_units:
                    sample = sample[member.index]
                counts = key_counts if properties.has_key_axis else None
                wrappers[key] = EditFunction(edit, member, self.encoded_pairs, sample, counts)
            return wrappers[key]

        return [
            [(members, wrap_function(edit, members[0]) if callable(edit) else edit) for members, edit in variant]
            for variant in variants
        ]

    def build_intervention(self, base_run: ActivationSource, variants: Sequence[Variant]) -> Intervention:
        """Merge `variants`, whose functions must be wrapped, into one intervention on `base_run`."""
        position_groups = self._build_position_groups(list_members(variants))
        edit_groups: dict[tuple[SortKey, Hashable], tuple[Any, list[list[Any]]]] = {}
        for variant_index, variant in enumerate(variants):
            _check_disjoint_connections(variant, position_groups)
            for sort_key, member, edit in _assign_sort_keys(variant):
                key = sort_key, _get_patch_key(member, edit)
                if key not in edit_groups:
                    edit_groups[key] = edit, [[] for _ in variants]
                edit_groups[key][1][variant_index].append(member)

        patches: list[SingleStagePatch] = []
        for _, (edit, members_by_variant) in sorted(edit_groups.items(), key=lambda item: item[0][0]):
            member = next(members[0] for members in members_by_variant if members)
            build_patch = partial(self._build_patch, base_run, edit, member, position_groups)
            if isinstance(member, Edge):
                patches.append(build_edge_edit(self.runtime, members_by_variant, position_groups, build_patch))
            else:
                masks = build_node_masks(self.runtime.dimensions, members_by_variant, position_groups)
                patches.append(build_patch(masks))
        return Intervention(base_run, tuple(patches))

    def _build_position_groups(self, members: Sequence[Member]) -> PositionGroups:
        return build_position_groups(get_position_names(members), False, self.task, self.encoded_pairs)

    def _build_patch(
        self,
        base_run: ActivationSource,
        edit: Any,
        member: Member,
        position_groups: PositionGroups,
        masks: Mapping[HookSite, Tensor],
    ) -> Replacement | FunctionEdit | PositionCopy:
        """Build the patch that applies `edit` at `masks`. `member` is one of the edited members."""
        other_run = ActivationSource.CLEAN
        if base_run is ActivationSource.CLEAN and self.task.is_paired:
            other_run = ActivationSource.CORRUPT
        if isinstance(edit, CopyFrom):
            source_positions = self._build_source_positions(base_run.side, str(edit.position), member)
            return PositionCopy(masks, base_run, position_groups.table, source_positions)
        if isinstance(edit, str):
            return Replacement(masks, other_run if edit == "corrupt" else ActivationSource(edit), position_groups.table)
        return FunctionEdit(masks, other_run, position_groups.table, function=edit)

    def _build_source_positions(self, side: Side, position: str, member: Member) -> Int[Tensor, "pair pos"]:
        """Return the index of the token at `position` that each token of `member` copies, in the prompts on `side`."""
        table = torch.zeros(len(self.encoded_pairs), max(pair.length for pair in self.encoded_pairs), dtype=torch.long)
        for index, pair in enumerate(self.encoded_pairs):
            origin = self.task.describe_origin(index)
            locate_position(pair, position, origin)  # raises if the pair has no such position
            prompt_indices = range(len(pair.get_prompt(side)))
            sources = list(pair.locate_position_in_prompt(side, position) or ())
            targets = pair.locate_position_in_prompt(side, member.position) if member.position else prompt_indices
            if not sources or sources[-1] not in prompt_indices:
                raise ValueError(f"In {origin}: CopyFrom reads {position!r}, but it must read tokens of the prompt.")
            table[index] = sources[-1]
            if len(sources) == 1:
                continue
            if len(sources) != len(targets or ()):
                raise ValueError(
                    f"In {origin}: CopyFrom reads the {len(sources)} tokens of {position!r}, but {member} has "
                    f"{len(targets or ())}. Copy from a single token, or from a span of the same length."
                )
            table[index, list(targets or ())] = torch.tensor(sources)
        return table


def _check_link_order(link: Component, position_groups: PositionGroups) -> None:
    """Raise ValueError if the query of `link` precedes its key in every prompt."""
    assert position_groups.table is not None
    is_query, is_key = (
        torch.isin(position_groups.table, torch.tensor(position_groups.by_position[position], dtype=torch.long))
        for position in (link.position, link.key)
    )
    if not (is_query & (is_key.cumsum(1) > 0)).any():
        raise ValueError(
            f"In {link}, the query comes before the key in every prompt, so it cannot attend to it. Write a link as "
            "head@query<-key."
        )


def _get_sample_site(member: Member) -> HookSite:
    """Return a hook site whose activation has the width and dtype of the values that a function of `member` edits."""
    if isinstance(member, Edge):
        return HookSite("resid", 0)
    return HookSite("head", member.layer) if member.site == "link" else get_hook_site(member)


def _get_patch_key(member: Member, edit: Any) -> Hashable:
    """Return a key that is equal for the edits that one patch can apply."""
    source = member.source if isinstance(member, Edge) else None
    if isinstance(edit, CopyFrom):
        return source, edit, member.position
    return source, edit if isinstance(edit, str) else id(edit)


def _assign_sort_keys(variant: Variant) -> Iterator[tuple[SortKey, Member, Any]]:
    """Yield (sort key, member, edit) for each member in `variant`.

    At one host site, edits of the site have even stages, and edits of its dictionary's features have odd stages.
    Consecutive feature edits share one encoding. Sorting by stage prevents another variant's edit of the host site from
    being inserted between them. Edits of links and of edges are disjoint, so their order has no effect.
    """
    stages = defaultdict[HookSite, int](int)
    for edit_index, (members, edit) in enumerate(variant):
        for member in members:
            if isinstance(member, Edge) or member.site == "link":
                yield (_EDGE_PHASE if isinstance(member, Edge) else _LINK_PHASE, 0, 0), member, edit
                continue
            site, layer = get_hook_site(member)
            properties = get_site_properties(site)
            host = HookSite("z" if site == "head" else get_host_site(site), layer)
            is_feature_stage = stages[host] % 2 == 1
            if is_feature_stage != properties.needs_dictionary:
                stages[host] += 1
            phase = _ATTENTION_PHASE if properties.is_attention_input or properties.has_key_axis else _NODE_PHASE
            yield (phase, stages[host], edit_index), member, edit


def _check_disjoint_connections(variant: Variant, position_groups: PositionGroups) -> None:
    """Raise ValueError if two patches of `variant` would edit one link or edge at the same token."""
    groups = position_groups.by_position
    first_edits: dict[Hashable, tuple[Member, Hashable]] = {}
    for members, edit in variant:
        for member in members:
            if isinstance(member, Edge):
                entries: Iterator[Any] = product([member.at(None)], groups[member.position])
            elif member.site == "link":
                entries = product([member.node], groups[member.position], groups[member.key])
            else:
                continue
            patch_key = _get_patch_key(member, edit)
            for entry in entries:
                first_member, first_key = first_edits.setdefault(entry, (member, patch_key))
                if first_key != patch_key:
                    raise ValueError(
                        f"{first_member} and {member} overlap and have different edits, but a link or edge takes one "
                        "edit per token. Use disjoint positions, or combine the edits in one function."
                    )
