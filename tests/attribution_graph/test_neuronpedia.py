"""The export to Neuronpedia's format."""

import json

import jsonschema
import pytest
from attribution_graphs import TARGET_ID, TOKEN_IDS, build_cross_layer_transcoder

import circuits


@pytest.fixture(params=["neurons", "features"])
def graph_and_document(request, graph, tiny_model, tmp_path):
    if request.param == "features":
        transcoder = build_cross_layer_transcoder()
        graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, dictionaries=transcoder)
    else:
        graph = graph.prune(0.5)
    graph.write_neuronpedia(tmp_path / "example.json", source_set="random")
    return graph, json.loads((tmp_path / "example.json").read_text())


def test_export_validates_against_schema(graph_and_document, public_data):
    schema = json.loads((public_data / "neuronpedia_graph_schema.json").read_text())
    jsonschema.validate(graph_and_document[1], schema)


def test_export_has_unique_ids_and_every_edge(graph_and_document):
    graph, document = graph_and_document
    names = {node["node_id"]: name for node, name in zip(document["nodes"], graph.nodes.index, strict=True)}
    assert len(names) == len(graph.nodes)
    links = [(names[link["source"]], names[link["target"]], link["weight"]) for link in document["links"]]
    assert links == list(graph.edges[["source", "target", "weight"]].itertuples(index=False, name=None))
    assert (names["E_21_1"], names[f"4_{TARGET_ID}_6"]) == ("input@1", "logit")
    unit = graph.nodes.dropna(subset="unit").iloc[-1]
    assert names[f"{unit.layer}_{unit.unit}_{unit.token_index}"] == unit.name
    assert document["metadata"]["slug"] == "example"
    assert max(node["influence"] or 0 for node in document["nodes"]) == pytest.approx(1)
