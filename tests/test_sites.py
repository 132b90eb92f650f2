"""Tests that the site and level tables agree with the public names and with the model's structure."""

import pytest
import tiny

from circuits.components import LEVELS, SITES, Component, parse_member
from circuits.model_dimensions import ModelDimensions
from circuits.sites import LEVEL_PROPERTIES, SITE_PROPERTIES, get_level_properties, get_member_noun, get_site_properties


def test_tables_cover_public_sites_and_levels():
    assert tuple(LEVEL_PROPERTIES) == LEVELS
    assert set(SITES) - SITE_PROPERTIES.keys() == {"feature"}  # it denotes all dictionary sites
    assert all(site in SITE_PROPERTIES for level in LEVEL_PROPERTIES.values() for site in level.member_sites)


@pytest.mark.parametrize("site", [site for site, properties in SITE_PROPERTIES.items() if properties.name_format])
def test_component_name_round_trips_through_parser(site):
    layer = 0 if site in ("input", "logits") else 8
    component = Component(site, layer, 6 if get_site_properties(site).has_units else 0, "end")
    assert parse_member(str(component)) == component


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a8.h6<v>@end", "a8.h6"),
        ("a8.h6@end<-IO", "a8.h6"),
        ("m3.n7", "m3"),
        ("m3.e2", "m3"),
        ("r8.f123", "r8"),
        ("a8.error", "a8"),
        ("input@end", "input"),
    ],
)
def test_node_is_enclosing_head_mlp_or_host(name, expected):
    assert parse_member(name).node == parse_member(expected)


def test_edge_flags_match_model_edges():
    edges = ModelDimensions.from_model(tiny.build_model()).edges
    linear_attention_sites = {"attn"}  # a node only in layers of linear attention, which this model lacks
    source_sites = {site for site, properties in SITE_PROPERTIES.items() if properties.is_edge_source}
    reader_sites = {site for site, properties in SITE_PROPERTIES.items() if properties.is_edge_reader}
    assert {edge.source.site for edge in edges} == source_sites - linear_attention_sites
    assert {edge.reader.site for edge in edges} == reader_sites - linear_attention_sites


@pytest.mark.parametrize("level", ["heads", "path", None, ["head"]])
def test_get_level_properties_rejects_unknown_level(level):
    with pytest.raises(ValueError, match='must be "head"'):
        get_level_properties(level)


def test_member_noun_resolves_sites_levels_and_unknown_names():
    assert [get_member_noun(name) for name in ("v", "node", "path")] == ["head's value", "head and MLP", "path"]
