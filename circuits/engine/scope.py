"""Defines the set of components or edges from which a circuit is selected."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..components import Component, Level, Member
from ..model_dimensions import ModelDimensions
from ..sites import LevelProperties, get_level_properties
from .forward_plan import HookSite


@dataclass(frozen=True)
class Scope:
    """The candidate members of a circuit. Candidates outside the circuit are ablated, and other components are not.

    Attributes:
        level: The kind of member.
        layers: The layers that contain the members, or None for all layers.
        positions: If not empty, a member is one component or edge at one of these positions.
    """

    level: Level
    layers: tuple[int, ...] | None = None
    positions: tuple[str, ...] = ()

    @property
    def level_properties(self) -> LevelProperties:
        """The properties of `level`."""
        return get_level_properties(self.level)

    def list_hook_sites(self, dimensions: ModelDimensions) -> list[HookSite]:
        """Return the members' hook sites in execution order. The list is empty at the edge level."""
        layers = range(dimensions.n_layers + 1) if self.layers is None else sorted(self.layers)
        hook_sites = [
            HookSite(site, layer)
            for layer in layers
            for site in self.level_properties.member_sites
            if dimensions.count_components(site, layer) and (site != "attn" or layer in dimensions.linear_layers)
        ]
        if not hook_sites and not self.level_properties.has_edge_members:
            reason = dimensions.explain_missing_site(self.level_properties.member_sites[0], 0)
            raise ValueError(f"The model has no {self.level}s to choose from: {reason}")
        return hook_sites

    def list_members(self, dimensions: ModelDimensions) -> list[Member]:
        """Return all members, ordered by component or edge, and then by position."""
        if self.level_properties.has_key_positions:
            heads = self._list_components(dimensions)
            endpoints = self._list_link_endpoints()
            return [Component("link", head.layer, head.index, query, key) for head in heads for query, key in endpoints]
        has_edges = self.level_properties.has_edge_members
        members: Sequence[Member] = dimensions.edges if has_edges else self._list_components(dimensions)
        return [member.at(position) for member in members for position in self.positions] or list(members)

    def count_members(self, dimensions: ModelDimensions) -> int:
        """Return the length of `list_members` without constructing the members."""
        if self.level_properties.has_edge_members:
            count = int(dimensions.valid_edge_mask.sum())
        else:
            count = sum(dimensions.count_components(*hook_site) for hook_site in self.list_hook_sites(dimensions))
        if self.level_properties.has_key_positions:
            return count * len(self._list_link_endpoints())
        return count * (len(self.positions) or 1)

    def list_member_names(self, dimensions: ModelDimensions) -> list[str]:
        """Return the names of `list_members`. Edge names are formatted without constructing the edges, for speed."""
        if not self.level_properties.has_edge_members:
            return list(map(str, self.list_members(dimensions)))
        source_names = list(map(str, dimensions.source_indices))
        position_suffixes = [f"@{position}" for position in self.positions] or [""]
        readers = [(f"->{reader}", dimensions.count_upstream_sources(reader)) for reader in dimensions.reader_indices]
        return [
            source_name + reader_suffix + position_suffix
            for reader_suffix, source_count in readers
            for source_name in source_names[:source_count]
            for position_suffix in position_suffixes
        ]

    def _list_components(self, dimensions: ModelDimensions) -> list[Component]:
        """Return the components at the scope's hook sites, without positions."""
        hook_sites = self.list_hook_sites(dimensions)
        return [component for site, layer in hook_sites for component in dimensions.list_components(site, [layer])]

    def _list_link_endpoints(self) -> list[tuple[str, str]]:
        """Return all (query, key) position pairs, without the non-causal ones if the positions are token indices."""
        endpoints = [(query, key) for query in self.positions for key in self.positions]
        if not all(name == "bos" or name.isdecimal() for name in self.positions):
            return endpoints  # the order of named positions can differ between prompts
        token_indices = {name: -1 if name == "bos" else int(name) for name in self.positions}
        return [(query, key) for query, key in endpoints if token_indices[key] <= token_indices[query]]
