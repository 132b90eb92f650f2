"""Components and edges of a model, and the parser for their names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any, Literal, get_args

from .sites import SITE_PROPERTIES, get_level_properties, get_site_properties

Site = Literal["resid", "q", "k", "v", "pattern", "head", "attn", "neuron", "expert", "mlp", "feature"]
"""An activation that `patch` can sweep."""
Level = Literal["head", "node", "edge", "link", "neuron", "expert", "feature"]
"""The type of a circuit's members."""
Direction = Literal["denoise", "noise"]
Ablation = Literal["corrupt", "mean", "zero", "corpus_mean", "resample"]
SITES = get_args(Site)
LEVELS = get_args(Level)
DIRECTIONS = get_args(Direction)
ABLATIONS = get_args(Ablation)

_NAME_FORMATS = {site: properties.name_format for site, properties in SITE_PROPERTIES.items() if properties.name_format}
_SITE_ORDER = {site: index for index, site in enumerate(_NAME_FORMATS)}
_ALTERNATIVE_HEAD_FORMATS = ("{layer}.{index}", "L{layer}H{index}")


def _compile_name_pattern(name_format: str) -> re.Pattern[str]:
    """Compile a regular expression that matches `name_format`, with an integer in each of its fields."""
    escaped_format = name_format.replace(".", r"\.")
    return re.compile(re.sub(r"\{(\w+)\}", r"(?P<\1>[0-9]+)", escaped_format), re.IGNORECASE)


_NAME_PATTERNS = [(site, _compile_name_pattern(name_format)) for site, name_format in _NAME_FORMATS.items()] + [
    (site, _compile_name_pattern(name_format.replace(_NAME_FORMATS["head"], head_format)))
    for head_format in _ALTERNATIVE_HEAD_FORMATS
    for site, name_format in _NAME_FORMATS.items()
    if get_site_properties(site).is_per_head
]


@dataclass(frozen=True, slots=True)
class Component:
    """A head, MLP, neuron or other activation of one layer, at all tokens or at one named position.

    Calls also accept a component's name, which `str` returns. The constructor does not check it against a model.

    Args:
        site: The activation site, such as `"head"`, `"mlp"`, `"neuron"` or `"link"`.
        layer: The layer index, from 0.
        index: The index of the head, neuron, expert or feature within the layer.
        position: The position name, or None for all tokens. For a link, it is the query position.
        key: For a link, the key position. A link is one head's attention from `position` to `key`.
        scope: The scope of the circuit or ranking that contains the component. Equality and hashing ignore it.

    Example:
        >>> circuits.Component("head", layer=9, index=6, position="end")
        a9.h6@end
    """

    site: str
    layer: int = 0
    index: int = 0
    position: str | None = None
    key: str | None = None
    scope: Any = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.site == "link":
            return f"{self.node}@{self.position}<-{self.key}"
        name = _NAME_FORMATS[self.site].format(layer=self.layer, index=self.index)
        return name + _format_position_suffix(self.position)

    __repr__ = __str__

    def at(self, position: str | None) -> Component:
        """Return a copy that is restricted to `position`, or that covers all tokens if `position` is None."""
        return replace(self, position=position)

    @property
    def source_component(self) -> Component:
        """`self`, for the same interface as `Edge.source_component`."""
        return self

    @property
    def node(self) -> Component:
        """The head, MLP or dictionary host that contains this component, with no position."""
        properties = get_site_properties(self.site)
        return Component(properties.node_site or self.site, self.layer, self.index if properties.is_per_head else 0)

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """A key that sorts components in forward-pass order."""
        layer = {"input": -1, "logits": float("inf")}.get(self.site, self.layer)
        site_index = _SITE_ORDER["head" if self.site == "link" else self.site]
        return layer, site_index, self.index, self.position or "", self.key or ""


@dataclass(frozen=True, slots=True)
class Edge:
    """The direct contribution of one node's output to a later node's input, through the residual stream.

    Args:
        source: The node that writes to the residual stream: `input`, a head or an MLP.
        reader: The input that reads it: a head's `q`, `k` or `v`, an MLP, or `logits`.
        position: The position name, or None for all tokens.
        scope: The scope of the circuit or ranking that contains the edge. Equality and hashing ignore it.

    Example:
        >>> circuits.Edge(circuits.Component("head", 5, 5), circuits.Component("v", 8, 6))
        a5.h5->a8.h6<v>
    """

    source: Component
    reader: Component
    position: str | None = None
    scope: Any = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.source}->{self.reader}{_format_position_suffix(self.position)}"

    __repr__ = __str__

    def at(self, position: str | None) -> Edge:
        """Return a copy that is restricted to `position`, or that covers all tokens if `position` is None."""
        return replace(self, position=position)

    @property
    def source_component(self) -> Component:
        """The source node, at the edge's position."""
        return self.source.at(self.position)

    @property
    def sort_key(self) -> tuple[Any, ...]:
        """A key that sorts edges by reader and then by source, in forward-pass order."""
        return (*self.reader.sort_key, *self.source.sort_key, self.position or "")


Member = Component | Edge
Name = str | tuple[int, int] | Component | Edge


def check_level(level: Any) -> None:
    """Raise ValueError unless `level` is in `LEVELS`."""
    get_level_properties(level)


def get_host_site(site: str) -> str:
    """Return the site that a dictionary decomposes, such as `"mlp"` for `"mlp.feature"`, or else `site` itself."""
    return site.partition(".")[0]


def get_position_names(members: Iterable[Member]) -> tuple[str, ...]:
    """Return the distinct query and key position names of `members`, in order of first occurrence."""
    names = (name for member in members for name in (member.position, getattr(member, "key", None)))
    return tuple(name for name in dict.fromkeys(names) if name is not None)


def _format_position_suffix(position: str | None) -> str:
    return "" if position is None else f"@{position}"


def parse_member(name: Any) -> Member:
    """Parse `name` as a component or an edge.

    Valid forms include `a9.h6`, `"9.6"`, `L9H6`, `(9, 6)`, `m0`, `a8.h6<v>@S2`, `a5.h5->a8.h6<v>` and `a9.h9@end<-IO`.
    A string with a `scope` attribute passes it to the member.
    """
    if isinstance(name, Component | Edge):
        return name
    if isinstance(name, str) and hasattr(name, "scope"):
        return replace(parse_member(str(name)), scope=name.scope)
    if _is_layer_head_pair(name) and min(name) >= 0:
        return Component("head", int(name[0]), int(name[1]))
    if isinstance(name, float):
        raise ValueError(
            f"The head {name!r} is a float, and a float cannot distinguish 8.1 from 8.10. "
            f'Pass a string, "{name}", or a (layer, head) tuple.'
        )
    if isinstance(name, str) and (member := _parse_member_string(name)) is not None:
        return member
    raise ValueError(
        f"{name!r} names no component. Write a head as a9.h6, '9.6', L9H6 or (9, 6), an MLP as m0, "
        "a neuron as m0.n12, a head's input as a8.h6<v>, an edge as a5.h5->a8.h6<v>, "
        "and a position as a suffix: a8.h6@S2."
    )


def _parse_member_string(name: str) -> Member | None:
    """Parse a component, link or edge with an optional position suffix. Return None if `name` is invalid."""
    base_name, separator, position = (text.strip() for text in name.partition("@"))
    if separator and not position:
        return None
    match [_parse_component(endpoint.strip()) for endpoint in base_name.split("->")]:
        case [Component(site="head") as head] if "<-" in position:
            query, _, key = (text.strip() for text in position.partition("<-"))
            return Component("link", head.layer, head.index, query, key)
        case [Component() as component]:
            return component.at(position or None)
        case [Component() as source, Component() as reader]:
            if get_site_properties(source.site).is_edge_source and get_site_properties(reader.site).is_edge_reader:
                return Edge(source, reader, position or None)
    return None


def _parse_component(text: str) -> Component | None:
    """Parse a component name that has no position suffix. Return None if `text` matches no format."""
    for site, pattern in _NAME_PATTERNS:
        if match := pattern.fullmatch(text):
            groups = match.groupdict()
            return Component(site, int(groups.get("layer", 0)), int(groups.get("index", 0)))
    return None


def _is_layer_head_pair(name: Any) -> bool:
    return isinstance(name, tuple | list) and len(name) == 2 and all(isinstance(item, Integral) for item in name)


def convert_to_name_list(names: Any) -> list[Any]:
    """Convert one name, an iterable of names, or a mapping from labels to names, to a flat list."""
    if isinstance(names, Mapping):
        return [name for group in names.values() for name in convert_to_name_list(group)]
    is_single_name = isinstance(names, str) or _is_layer_head_pair(names) or not isinstance(names, Iterable)
    return [names] if is_single_name else [*names]


def parse_members(names: Any) -> list[Member]:
    """Parse one or more `names`, preserving their order and removing duplicates."""
    return list(dict.fromkeys(parse_member(name) for name in convert_to_name_list(names)))


def parse_components(names: Any, sites: Iterable[str], role: str) -> list[Component]:
    """Parse one or more `names`, and raise ValueError unless each is a component at one of `sites`.

    `role` completes the error message "m0 cannot be ...", as in `"a receiver"`.
    """
    components = []
    for member in parse_members(names):
        if not isinstance(member, Component) or member.site not in sites:
            examples = ", ".join(str(Component(site, 8, 6)) for site in sites if site in _NAME_FORMATS)
            raise ValueError(f"{member} cannot be {role}. Use one of these forms: {examples}.")
        components.append(member)
    return components
