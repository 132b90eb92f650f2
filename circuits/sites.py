"""Tables of the properties of activation sites and circuit levels.

Sites and levels are strings in the public API and in saved files. Code that branches on what a site or level implies
reads a property from these tables. It compares the string itself only to dispatch on one particular site.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True, kw_only=True)
class SiteProperties:
    """The properties of one activation site.

    Attributes:
        noun: The term for one component at the site, in printouts and figures.
        name_format: The format string of a component's name, or None if the site has no such name.
        node_site: The site of the node that contains the component, or None if the component is that node.
        has_units: The activation has an axis of heads, neurons, experts or features, which `Component.index` selects.
            Otherwise the layer has one component, with one vector per token.
        is_per_head: That axis has one unit per query head, so layers of linear attention lack the site.
        has_key_axis: The activation's size grows with the number of key tokens.
        is_attention_input: The site is a head's query, key or value projection.
        is_shared_by_query_heads: Grouped-query attention shares the activation, so it is expanded before an edit.
        reads_across_tokens: The site's input at one token affects its node's output at later tokens.
        is_inside_mlp: The site is a neuron or an expert, so an edit changes its MLP's output.
        is_residual_stream: The site is a state of the residual stream, so it exists even if layers are opaque.
        has_direct_output: The component adds a separate term to the residual stream, which can be unembedded.
        is_edge_source: An edge can start at the site.
        is_edge_reader: An edge can end at the site.
        is_dictionary_host: A dictionary can decompose the activation into features and a reconstruction error.
        needs_dictionary: The site is a dictionary's features or its reconstruction error.
        is_feature: The site is a dictionary's features.
    """

    noun: str
    name_format: str | None = None
    node_site: str | None = None
    has_units: bool = False
    is_per_head: bool = False
    has_key_axis: bool = False
    is_attention_input: bool = False
    is_shared_by_query_heads: bool = False
    reads_across_tokens: bool = False
    is_inside_mlp: bool = False
    is_residual_stream: bool = False
    has_direct_output: bool = False
    is_edge_source: bool = False
    is_edge_reader: bool = False
    is_dictionary_host: bool = False
    needs_dictionary: bool = False
    is_feature: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class LevelProperties:
    """The properties of one circuit level.

    Attributes:
        noun: The term for one member, in printouts and figures.
        plural_noun: The term for several members.
        member_sites: The sites of the members. It is empty for edges, which connect two sites.
        has_node_members: Members are entire heads or MLPs. They are few enough to patch each one exactly, and to
            evaluate every circuit size.
        has_edge_members: Members are residual edges. Masks are `[reader, source]`, and passes use edge streams.
        has_key_positions: Each member has a query position and a key position, so masks have an axis of keys.
        needs_dictionaries: Members exist only with `dictionaries=`, and can lie at the final residual.
        supports_layers: `layers=` can restrict the members. An edge spans layers.
        ablates_only_attention: All members lie inside attention heads, so MLPs run intact.
        intact_modules: Phrases for the other modules that run intact, whichever members are ablated.
        is_implied_by_names: The members' names determine the level. A list of heads does not imply `"node"`.
        excludes_first_mlp: A search leaves the first MLP intact by default, since it extends the token embedding.
    """

    noun: str
    plural_noun: str
    member_sites: tuple[str, ...] = ()
    has_node_members: bool = False
    has_edge_members: bool = False
    has_key_positions: bool = False
    needs_dictionaries: bool = False
    supports_layers: bool = True
    ablates_only_attention: bool = False
    intact_modules: tuple[str, ...] = ()
    is_implied_by_names: bool = True
    excludes_first_mlp: bool = False


def _define_head_site(noun: str, name_format: str | None = None, **flags: bool) -> SiteProperties:
    """Return the properties of a site that has one unit per query head."""
    return SiteProperties(
        noun=noun, name_format=name_format, node_site="head", has_units=True, is_per_head=True, **flags
    )


def _define_attention_input(site: str, noun: str, *, is_key_or_value: bool) -> SiteProperties:
    """Return the properties of the query, key or value projection `site`."""
    return _define_head_site(
        noun,
        "a{layer}.h{index}<" + site + ">",
        is_attention_input=True,
        is_edge_reader=True,
        is_shared_by_query_heads=is_key_or_value,
        reads_across_tokens=is_key_or_value,
    )


def _define_mlp_unit(noun: str, name_format: str) -> SiteProperties:
    """Return the `SiteProperties` of a neuron or expert site, whose components sum to the MLP output."""
    return SiteProperties(
        noun=noun, name_format=name_format, node_site="mlp", has_units=True, is_inside_mlp=True, has_direct_output=True
    )


def _define_host_sites(site: str, noun: str, name_format: str, **flags: Any) -> Iterator[tuple[str, SiteProperties]]:
    """Yield the dictionary host `site`, its features and its reconstruction error, each with its properties."""
    yield site, SiteProperties(noun=noun, name_format=name_format, is_dictionary_host=True, **flags)
    shared: dict[str, Any] = {"node_site": site, "needs_dictionary": True, "has_direct_output": True}
    feature_format = name_format + ".f{index}"
    yield (
        f"{site}.feature",
        SiteProperties(noun="feature", name_format=feature_format, has_units=True, is_feature=True, **shared),
    )
    yield f"{site}.error", SiteProperties(noun="reconstruction error", name_format=name_format + ".error", **shared)


_SUBLAYER_FLAGS = {"has_direct_output": True, "is_edge_source": True, "is_edge_reader": True}

SITE_PROPERTIES: dict[str, SiteProperties] = {
    "input": SiteProperties(noun="embedding", name_format="input", is_residual_stream=True, is_edge_source=True),
    **dict(_define_host_sites("resid", "layer's residual", "r{layer}", is_residual_stream=True)),
    # The residual stream as each head's projection reads it. Only edge edits use these sites.
    "q_input": _define_head_site("head's query input"),
    "k_input": _define_head_site("head's key input", is_shared_by_query_heads=True),
    "v_input": _define_head_site("head's value input", is_shared_by_query_heads=True),
    "q": _define_attention_input("q", "head's query", is_key_or_value=False),
    "k": _define_attention_input("k", "head's key", is_key_or_value=True),
    "v": _define_attention_input("v", "head's value", is_key_or_value=True),
    "values": _define_head_site("head's final value"),
    "scores": _define_head_site("head's attention scores", has_key_axis=True),
    "pattern": _define_head_site("head's attention pattern", "a{layer}.h{index}<pattern>", has_key_axis=True),
    "head": _define_head_site("head", "a{layer}.h{index}", has_direct_output=True, is_edge_source=True),
    "link": _define_head_site("link", has_key_axis=True),
    # All heads' outputs before W_O, concatenated. Only dictionaries use this site and `mid`.
    **dict(_define_host_sites("z", "layer's head outputs", "z{layer}")),
    **dict(_define_host_sites("attn", "attention layer", "a{layer}", reads_across_tokens=True, **_SUBLAYER_FLAGS)),
    **dict(_define_host_sites("mid", "residual between attention and the MLP", "mid{layer}")),
    "neuron": _define_mlp_unit("neuron", "m{layer}.n{index}"),
    "expert": _define_mlp_unit("expert", "m{layer}.e{index}"),
    **dict(_define_host_sites("mlp", "MLP", "m{layer}", **_SUBLAYER_FLAGS)),
    "logits": SiteProperties(noun="logits", name_format="logits", is_residual_stream=True, is_edge_reader=True),
}
"""The properties of each site, in forward-pass order."""

HOST_SITES = tuple(site for site, properties in SITE_PROPERTIES.items() if properties.is_dictionary_host)
DICTIONARY_SITES = tuple(site for site, properties in SITE_PROPERTIES.items() if properties.needs_dictionary)
SOURCE_SITES = tuple(site for site, properties in SITE_PROPERTIES.items() if properties.is_edge_source)
READER_SITES = tuple(site for site, properties in SITE_PROPERTIES.items() if properties.is_edge_reader)
MLP_UNIT_SITES = tuple(site for site, properties in SITE_PROPERTIES.items() if properties.is_inside_mlp)
DIRECT_OUTPUT_SITES = tuple(site for site, properties in SITE_PROPERTIES.items() if properties.has_direct_output)

LEVEL_PROPERTIES: dict[str, LevelProperties] = {
    "head": LevelProperties(
        noun="head", plural_noun="heads", member_sites=("head",), has_node_members=True, ablates_only_attention=True
    ),
    "node": LevelProperties(
        noun="head and MLP",
        plural_noun="heads and MLPs",
        member_sites=("head", "attn", "mlp"),  # `attn` only in a layer of linear attention, which has no heads
        has_node_members=True,
        is_implied_by_names=False,
    ),
    "edge": LevelProperties(noun="edge", plural_noun="edges", has_edge_members=True, supports_layers=False),
    "link": LevelProperties(
        noun="link",
        plural_noun="attention links",
        member_sites=("link",),
        has_key_positions=True,
        ablates_only_attention=True,
    ),
    "neuron": LevelProperties(
        noun="neuron",
        plural_noun="neurons",
        member_sites=("neuron",),
        intact_modules=("all attention layers",),
        excludes_first_mlp=True,
    ),
    "expert": LevelProperties(
        noun="expert",
        plural_noun="experts",
        member_sites=("expert",),
        intact_modules=("all attention layers", "routers, shared experts, dense MLPs"),
    ),
    "feature": LevelProperties(
        noun="feature",
        plural_noun="features and error terms",
        member_sites=DICTIONARY_SITES,
        needs_dictionaries=True,
        intact_modules=("all attention and MLP computations",),
    ),
}
"""The properties of each level."""

_DEFAULT_SITE_PROPERTIES = SiteProperties(noun="component")


def get_site_properties(site: str) -> SiteProperties:
    """Return the properties of `site`.

    Every flag is False for a name outside the table, such as the engine's `"mlp_unnormed"`, or `"path"` in
    `Effects.site`.
    """
    return SITE_PROPERTIES.get(site, _DEFAULT_SITE_PROPERTIES)


def get_level_properties(level: Any) -> LevelProperties:
    """Return the properties of `level`, or raise ValueError if it is not a level."""
    if not isinstance(level, str) or level not in LEVEL_PROPERTIES:
        raise ValueError(
            f'level is {level!r}, but it must be "head", "node" (heads and MLPs), "edge", "link", "neuron", "expert" '
            'or "feature".'
        )
    return LEVEL_PROPERTIES[level]


def get_member_noun(site_or_level: str) -> str:
    """Return the term for one row of a sweep over `site_or_level`, or the name itself if no table has it."""
    properties = LEVEL_PROPERTIES.get(site_or_level) or SITE_PROPERTIES.get(site_or_level)
    return site_or_level if properties is None else properties.noun
