"""Test the attribution graph explorer from Python, without a browser."""

import numpy as np
import planted
import pytest
import tiny
from attribution_graphs import TARGET_ID, TOKEN_IDS, build_cross_layer_transcoder

import circuits
from circuits.attribution_graph.queries import QuerySplitter


@pytest.fixture(scope="module")
def model():
    """The tiny GPT-2 model with a tokenizer that has BOS. Tests must not modify it."""
    return tiny.attach_word_tokenizer(tiny.build_model())


@pytest.fixture(scope="module")
def graph(model):
    return circuits.explain_prediction(model, "w3 w4 w5 w6 w7", max_nodes=128)


def test_drawing_has_the_figure_coordinates_and_adds_the_selected_node(model, graph):
    explorer = circuits.explore(model, graph)
    figure_points = {
        point for trace in graph.plot().data if trace.mode == "markers" for point in zip(trace.x, trace.y, strict=True)
    }
    assert {(node["x"], node["y"]) for node in explorer.view["drawing"]["nodes"]} == figure_points

    explorer.node = graph.nodes.query("kind == 'neuron'")["influence"].idxmin()
    assert explorer.node in [node["node"] for node in explorer.view["drawing"]["nodes"]]
    incoming = graph.edges[graph.edges["target"] == explorer.node].set_index("source")["weight"]
    assert [edge["source"] for edge in explorer.view["inputs"]] == incoming.abs().nlargest(6).index.tolist()
    for name in ("bias", "remainder", "input@bos"):
        explorer.node = name
        assert explorer.view["outputs"] and not explorer.view["inputs"]


def test_edge_opens_explanation_at_the_query_that_carries_it(model, graph, get_model_and_reference):
    _, activations = get_model_and_reference()[1].run_with_cache(list(graph.token_ids))
    explorer = circuits.explore(model, graph)
    splitter = QuerySplitter(graph, model, None)
    queries = set()
    for source, key in [("input@bos", 0), ("input@1", 2)]:
        explorer.edge = (source, "logit")
        parts = splitter.split_edge(source, "logit")
        assert explorer.explanation.head == graph.split_edge(source, "logit").index[0]
        relayed_head = parts.iloc[:, :-1].abs().max(axis=1).sub(parts.iloc[:, -1].abs()).idxmax()
        for head in (None, relayed_head):
            explorer.head = head
            explanation = explorer.explanation
            query = parts.loc[explanation.head].abs().idxmax()
            queries.add(query)
            assert (explanation.query, explanation.key) == (str(query - 1), source.removeprefix("input@"))
            (component,) = circuits.Circuit([explanation.head])
            expected = np.asarray(activations["pattern", component.layer][query, component.index])
            np.testing.assert_allclose(explorer.view["edge"]["attention"], expected, atol=1e-5)
            assert explanation.attention_weights[0] == pytest.approx(expected[key], abs=1e-5)
    assert len(queries) > 1  # some paths reach the last token through a later head


def test_loaded_graph_requires_its_transcoders(tiny_model, tmp_path):
    transcoder = build_cross_layer_transcoder()
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, dictionaries=transcoder)
    graph.save(tmp_path / "graph.json")
    loaded_graph = circuits.load(tmp_path / "graph.json")
    with pytest.raises(ValueError, match="Pass the dictionaries"):
        circuits.explore(tiny_model, loaded_graph)
    explorers = [
        circuits.explore(tiny_model, graph),
        circuits.explore(tiny_model, loaded_graph, dictionaries=transcoder),
    ]
    for explorer in explorers:
        explorer.edge = ("m0.error@2", "logit")
    assert explorers[0].view["edge"] == explorers[1].view["edge"]


def test_invalid_inputs_are_rejected(model, graph):
    explorer = circuits.explore(model, graph)
    invalid_inputs = [
        ("node", "m9.n0@0", "not in the graph"),
        ("edge", "logit", "two node names"),
        ("edge", ("input@4", "logit"), "crosses tokens"),
        ("node_count", 0, "at least 1"),
    ]
    for name, value, message in invalid_inputs:
        with pytest.raises(ValueError, match=message):
            setattr(explorer, name, value)
    explorer.edge = ("input@2", "logit")
    with pytest.raises(ValueError, match="query tokens are 4 to 5"):
        explorer.query = 3
    with pytest.raises(ValueError, match="one model"):
        circuits.explore({"a": model, "b": model}, graph)
    with pytest.raises(ValueError, match="weights of model differ"):
        circuits.explore(tiny.build_model(seed=1), graph)


def test_modified_model_is_reported():
    model = planted.build_model()
    explorer = circuits.explore(model, circuits.explain_prediction(model, [3, 1, 2]))
    model.blocks[1].attn.o.original_component.weight.data /= 2
    with pytest.raises(ValueError, match="model has changed"):
        explorer.edge = ("input@0", "logit")
    assert "model has changed" in explorer.view["error"]
