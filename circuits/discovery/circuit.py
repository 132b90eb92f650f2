"""Defines `Circuit`, a set of members with a scope."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from operator import and_, or_, xor
from typing import Any, ClassVar

import numpy as np
import pandas as pd
lazy from plotly.graph_objects import Figure

from ..components import (
    ABLATIONS,
    Edge,
    Member,
    check_level,
    convert_to_name_list,
    get_position_names,
    parse_member,
    parse_members,
)
from ..config.validation import check_choice
from ..engine import CorpusMeans
from ..patching.component_selection import read_layers
from ..prompts.position_rules import PositionRules
from ..results.base import Result
from ..results.circuit_scope import CircuitScope
from ..results.columns import add_name_columns
from ..results.completion import Stoppable
from ..results.provenance import Provenance
from ..results.scoped_names import attach_scope, collect_scopes, merge_scopes
from ..sites import LEVEL_PROPERTIES, get_level_properties
from .evidence import Evidence
from .faithfulness import Faithfulness, count_distinct_members, format_member_count
lazy from ..plots.circuit import plot_circuit, plot_circuit_graph
lazy from ..plots.curves import plot_search

SCOPE_FIELDS = ("layers", "hosts", "ablation", "position_rules", "means_digest")
MEMBER_KINDS = {"edge": ("edge",)} | {
    level: properties.member_sites for level, properties in LEVEL_PROPERTIES.items() if properties.member_sites
}
"""The member kinds that each level accepts. A component's kind is its site."""


@dataclass(frozen=True, repr=False, eq=False)
class Circuit(Result, Stoppable, Set[Member]):
    """An immutable set of members of one level. All other members of its scope are ablated.

    If `names` comes from a ranking, a sweep or another circuit, the circuit inherits that result's `layers`, `hosts`,
    `ablation` and `position_rules`, unless they are passed explicitly. `|`, `&` and `^` require equal scopes.

    Args:
        names: The members, as names, `Component` or `Edge` values.
        level: The level. By default it is inferred from `names`; a circuit with MLPs requires `"node"`.
        faithfulness: The evaluation from the search that found the circuit.
        evidence: The control experiments of the search that found the circuit.
        layers: The layers in which other members are ablated, by default all. Other layers are not ablated.
        hosts: For a feature circuit, the activation sites that sparse dictionaries decompose into features.
        labels: User-defined labels by node name.
        ablation: The default ablation of `evaluate`: `"corrupt"` (default), or another value that `patch` accepts.
        position_rules: The definitions of the members' positions.
        paths: Estimated edge effects to draw if there is no `evidence`.
        stop_reason: `"timeout"` or `"interrupt"` if the search terminated early. In that case `is_finished` is False,
            `evidence` is None, and pruning may be incomplete.
        means: The `compute_means` result passed as `ablation`, if any. The `ablation` field is then `"corpus_mean"`.
        means_digest: The content hash of `means`. A circuit built from another result's names inherits this hash but
            not `means`, so `evaluate` requires an explicit `ablation`.

    Raises:
        ValueError: A name is invalid or does not belong to `level`, or `names` mixes different scopes.

    Example:
        >>> circuit = circuits.Circuit(["9.9", "L9H6"]) | ["a10.h0"]
        >>> circuit.level, circuit.names
        ('head', ('a9.h6', 'a9.h9', 'a10.h0'))
    """

    names: Any = ()
    level: Any = None
    faithfulness: Faithfulness | None = None
    evidence: Evidence | None = None
    layers: Any = None
    hosts: tuple[str, ...] = ()
    labels: Any = None
    ablation: Any = None
    position_rules: PositionRules | None = None
    paths: dict[Edge, float] = field(default_factory=dict)
    stop_reason: str | None = None
    means: CorpusMeans | None = None
    means_digest: str = ""
    PER_PAIR: ClassVar = ("faithfulness",)
    TERMS = ("circuit", "explained effect", "error", "KL", "cost", "interval")

    def __post_init__(self) -> None:
        names = convert_to_name_list(self.names)
        source_scopes = collect_scopes([self.names, *names])
        members = sorted(parse_members(names), key=lambda member: (isinstance(member, Edge), member.sort_key))
        level = _resolve_level(self.level or getattr(self.names, "level", None), members, source_scopes)
        if isinstance(self.names, Circuit) and self.ablation is None:
            vars(self)["means"] = self.means or self.names.means
        if isinstance(self.ablation, CorpusMeans):
            vars(self).update(means=self.ablation, ablation="corpus_mean")
        if self.ablation is not None:
            check_choice("ablation", self.ablation, ABLATIONS)
        scope = merge_scopes(
            level,
            source_scopes,
            layers=None if self.layers is None else tuple(np.unique(read_layers(self.layers)).tolist()),
            hosts=tuple(self.hosts) or None,
            ablation=self.ablation,
            position_rules=self.position_rules,
        )
        means_digest = self.means.compute_digest() if self.means else self.means_digest
        if self.ablation is None and not means_digest:
            means_digest = _merge_means_digests(source_scopes)
        means_digest = means_digest if scope.ablation == "corpus_mean" else ""
        scope = replace(scope, positions=get_position_names(members), means_digest=means_digest)
        member_scope = None if scope.is_implied_by_names else scope
        vars(self).update(
            {name: getattr(scope, name) for name in ("level", *SCOPE_FIELDS)},
            names=attach_scope(map(str, members), scope),
            labels={str(parse_member(name)): str(label) for name, label in (self.labels or {}).items()},
            means=self.means if scope.ablation == "corpus_mean" else None,
            _scope=scope,
            _members=dict.fromkeys(replace(member, scope=member_scope) for member in members),
        )
        if self.faithfulness is not None and self.faithfulness.provenance.scope is None:  # older files omit the scope
            provenance = self.faithfulness.provenance
            provenance = replace(provenance, scope=replace(scope, ablation=provenance.ablation))
            vars(self)["faithfulness"] = replace(self.faithfulness, provenance=provenance)

    def __iter__(self) -> Iterator[Member]:
        return iter(vars(self)["_members"])

    def __len__(self) -> int:
        return len(self.names)

    def __contains__(self, name: object) -> bool:
        return parse_member(name) in vars(self)["_members"]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Circuit):
            field_names = ("level", "names", "layers", "ablation", "means_digest")
            return all(getattr(self, name) == getattr(other, name) for name in field_names)
        return isinstance(other, Set) and set(self) == set(parse_members(other))

    def __hash__(self) -> int:
        return hash((self.level, self.names))

    def __or__(self, other: Any) -> Circuit:
        return self._apply_set_operation(other, or_)

    def __and__(self, other: Any) -> Circuit:
        return self._apply_set_operation(other, and_)

    def __sub__(self, other: Any) -> Circuit:
        return self._replace_members(set(self) - self._parse_operand(other), self.scope, self.means)

    def __rsub__(self, other: Any) -> Circuit:
        return self._apply_set_operation(other, lambda members, other_members: other_members - members)

    def __xor__(self, other: Any) -> Circuit:
        return self._apply_set_operation(other, xor)

    __ror__, __rand__, __rxor__ = __or__, __and__, __xor__

    def __le__(self, other: Any) -> bool:
        return set(self) <= self._parse_operand(other)

    def __ge__(self, other: Any) -> bool:
        return set(self) >= self._parse_operand(other)

    def __lt__(self, other: Any) -> bool:
        return set(self) < self._parse_operand(other)

    def __gt__(self, other: Any) -> bool:
        return set(self) > self._parse_operand(other)

    @property
    def scope(self) -> CircuitScope:
        """The level, layers and positions in which non-members are ablated, and the ablation type."""
        return vars(self)["_scope"]

    @property
    def nodes(self) -> Circuit:
        """The circuit of heads and MLPs that contain the members. Head, node and link circuits retain `layers`."""
        properties = get_level_properties(self.level)
        node_sites = get_level_properties("node").member_sites
        endpoints = ((member.source, member.reader) if isinstance(member, Edge) else (member,) for member in self)
        return Circuit(
            [
                component.node
                for components in endpoints
                for component in components
                if component.node.site in node_sites
            ],
            "head" if properties.ablates_only_attention else "node",
            layers=self.layers if properties.has_node_members or properties.ablates_only_attention else None,
            ablation=self.means or self.ablation,
            means_digest=self.means_digest,
            paths=self.get_paths(),
        )

    @property
    def size_description(self) -> str:
        """The member count as text. A head at several positions counts once."""
        size = count_distinct_members(self)
        return format_member_count(size, self.level, len(self) if len(self) > size else None)

    @property
    def provenance(self) -> Provenance | None:
        """The provenance of `faithfulness`, or None if the circuit has not been evaluated."""
        return None if self.faithfulness is None else self.faithfulness.provenance

    def labelled(self, labels: Mapping[Any, str]) -> Circuit:
        """Return a copy with `labels` added, which its figures and its table display.

        Args:
            labels: A label for each head or MLP, by name.

        Returns:
            A circuit with the same members, scope and evidence.

        Example:
            >>> circuits.Circuit(["9.9"]).labelled({"9.9": "name mover"}).labels
            {'a9.h9': 'name mover'}
        """
        return replace(self, labels=self.labels | dict(labels))

    def get_label(self, member: Member) -> str:
        """Return the label of `member`, else that of its node (for an edge, its source node), else `""`."""
        return self.labels.get(str(member)) or self.labels.get(str(member.source_component.node), "")

    def get_paths(self) -> dict[Edge, float]:
        """Return the estimated effects of the edges that the figures draw between heads and MLPs."""
        return self.paths if self.evidence is None else self.evidence.paths

    def to_frame(self) -> pd.DataFrame:
        """Return one row per member. After a search, `cost` holds its removal effect, with a 95% interval."""
        index = pd.Index(self.names, dtype="str", name="component")
        labels = {"label": list(map(self.get_label, self))} if self.labels else {}
        if (evidence := self.evidence) is None:
            return add_name_columns(pd.DataFrame({"level": self.level}, index=index).assign(**labels))
        frame = pd.DataFrame([evidence.costs[member] for member in self], index=index, columns=["cost", "low", "high"])
        if evidence.cost_ranges:
            frame[["template min", "template max"]] = [evidence.cost_ranges[member] for member in self]
        for column, roles in (("habit on random text", evidence.behaviour), ("published", evidence.roles)):
            if roles:
                frame[column] = [roles.get(member.source_component.node, "") for member in self]
        if evidence.stability:
            frame["chosen"] = [evidence.stability[member] for member in self]
        if evidence.reads:
            frame["attends to"] = [evidence.reads.get(member.source_component, "") for member in self]
        return add_name_columns(frame.assign(**labels)).rename_axis(columns=evidence.curve.provenance.method)

    def to_group_frame(self) -> pd.DataFrame:
        assert self.faithfulness is not None
        return self.faithfulness.to_frame()

    def plot(self) -> Figure:
        """Plot the circuit: as a flow between tokens if it has positions, and otherwise as a graph."""
        return plot_circuit(self)

    def plot_wiring(self) -> Figure:
        """Plot the circuit as a graph of nodes and edges, even if it has positions.

        Returns:
            A plotly figure. The edges of a head or node circuit are EAP-IG estimates, summed over positions.

        Example:
            >>> type(circuits.Circuit(["input->a0.h1<v>", "a0.h1->logits"]).plot_wiring()).__name__
            'Figure'
        """
        return plot_circuit_graph(self)

    def figures(self) -> list[Figure]:
        """Return the circuit diagram and, if `evidence` is set, the faithfulness curve of the search's ranking."""
        return [self.plot()] if self.evidence is None else [self.plot(), plot_search(self)]

    def findings(self) -> list[str]:
        """Return sentences that state the size, the scope and any faithfulness and evidence."""
        if self.faithfulness is None:
            return [f"A circuit of {self.size_description}. {self.scope.describe()}"]
        *statistics, setup = self.faithfulness.findings()
        return self._mark_findings([*statistics, *self._describe_evidence(), setup])

    def _describe_evidence(self) -> list[str]:
        if (evidence := self.evidence) is None:
            return []
        sentences = [evidence.describe_selection(), evidence.describe_controls(self.level)]
        if (published := evidence.published) is not None:
            nodes = self.nodes
            overlap_count = len(set(nodes) & evidence.roles.keys())
            sentence = (
                f"{overlap_count} of its {len(nodes)} {nodes.level}s are in the published circuit, whose "
                f"{published.size} {published.level}s explain {published.explained:.3f}."
            )
            if self.level != "head" or self.layers is not None:
                published_scope = published.provenance.scope or CircuitScope("head")
                sentence += f" That score has another scope. {published_scope.describe()}"
            sentences.append(sentence)
        return [*sentences, evidence.describe_opposing_members()]

    def _select_indices(self, indices: list[int]) -> Circuit:
        """Restrict `faithfulness` to the pairs at `indices`, and drop `evidence`, which aggregates all pairs."""
        return replace(super()._select_indices(indices), evidence=None, paths=self.get_paths())

    def _apply_set_operation(self, other: Any, operation: Callable[[set[Member], set[Member]], set[Member]]) -> Circuit:
        """Apply `operation` to the member sets of `self` and `other`, and return a circuit with the merged scope."""
        names = other if isinstance(other, Circuit) else convert_to_name_list(other)
        scopes = collect_scopes([self, other, *names])
        scope = replace(merge_scopes(self.level, scopes), means_digest=_merge_means_digests(scopes))
        means = self.means or (other.means if isinstance(other, Circuit) else None)
        return self._replace_members(operation(set(self), self._parse_operand(names)), scope, means)

    def _replace_members(self, members: set[Member], scope: CircuitScope, means: CorpusMeans | None) -> Circuit:
        """Return a circuit of `members` in `scope`, with this circuit's level, labels and applicable `paths`."""
        settings = {name: getattr(scope, name) for name in SCOPE_FIELDS}
        removed_nodes = {member.at(None) for member in self} - {member.at(None) for member in members}
        paths = {
            edge: effect
            for edge, effect in self.get_paths().items()
            if removed_nodes.isdisjoint((edge.source, edge.reader.node))
        }
        return Circuit(list(map(str, members)), self.level, labels=self.labels, paths=paths, means=means, **settings)

    def _parse_operand(self, other: Any) -> set[Member]:
        """Return the members of `other`, which must belong to this circuit's level."""
        if isinstance(other, Circuit) and other.level != self.level:
            raise ValueError(
                f'Circuits at level="{self.level}" and level="{other.level}" do not combine. '
                "Construct both at the same level."
            )
        return set(Circuit(list(map(str, parse_members(other))), self.level))


def _merge_means_digests(scopes: Sequence[CircuitScope]) -> str:
    """Return the `means_digest` that `scopes` share. Raise ValueError if they differ."""
    digests = {scope.means_digest for scope in scopes}
    if len(digests) > 1:
        raise ValueError(
            "The members come from circuits or rankings with different corpus means, but a circuit has one ablation. "
            "Choose it with Circuit([*a, *b], ablation=means)."
        )
    return digests.pop() if digests else ""


def _resolve_level(level: Any, members: Sequence[Member], source_scopes: Any) -> Any:
    """Return `level`, or infer it from `source_scopes` and then `members`. Reject members of another level."""
    members_by_kind = {"edge" if isinstance(member, Edge) else member.site: member for member in members}
    if level is None and len(source_levels := {scope.level for scope in source_scopes}) == 1:
        level = source_levels.pop()
    if level is None and (sublayer := members_by_kind.get("mlp") or members_by_kind.get("attn")):
        raise ValueError(
            f"The circuit contains {sublayer}, so its level must be given: "
            'Circuit(names, level="node") ablates every MLP that is not in names.'
        )
    level = level or next((name for name, kinds in MEMBER_KINDS.items() if members_by_kind.keys() & kinds), "head")
    check_level(level)
    if invalid_kinds := members_by_kind.keys() - MEMBER_KINDS[level]:
        raise ValueError(
            f'{members_by_kind[min(invalid_kinds)]} cannot be in a circuit at level="{level}". A circuit holds one '
            "kind of member: heads, nodes (heads and MLPs), edges such as a5.h5->a8.h6<v>, "
            "links, neurons, experts or features."
        )
    return level
