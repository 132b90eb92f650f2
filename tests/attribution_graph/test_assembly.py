"""Edges and their head parts equal finite differences of an independent frozen model."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
import transformers
from attribution_graphs import TARGET_ID, TOKEN_IDS, assert_sums_hold, build_cross_layer_transcoder
from frozen_reference import FrozenReference
from heterogeneous_models import build_heterogeneous_model
from saelens_coders import build_transcoder

import circuits
from circuits.models.bridges import build_bridge

FAMILIES = ("gpt2", "pythia", "qwen3", "olmo", "olmo2", "gemma2", "granite", "gemma4-shared", "output-gate", "sparse")
GATE_BIAS = 1.5


def build_hugging_face_model(family):
    if family == "gemma4-shared":
        return build_heterogeneous_model(family)
    if family == "output-gate":
        config = tiny.CONFIGS["qwen3.5"]()
        config.layer_types = ["full_attention"] * 3
        return tiny.randomise_weights(
            transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), 0
        )
    return tiny.build_hugging_face_model("qwen2" if family == "sparse" else family)


@cache
def get_graph_and_reference(family):
    model = build_bridge(build_hugging_face_model(family), family)
    gate_bias = GATE_BIAS if family == "sparse" else None
    if gate_bias is not None:
        model = circuits.add_gates(model, gate="weight", bias=gate_bias)
    graph = circuits.explain_prediction(model, TOKEN_IDS, TARGET_ID, max_nodes=4096, max_edges=10**7)
    return graph, FrozenReference(build_hugging_face_model(family), TOKEN_IDS, gate_bias)


def build_removal(reference, node):
    if node.kind == "input":
        return {(-1, node.token_index): None}
    return {(node.layer, node.token_index): reference.get_neuron_output(node.layer, node.token_index, node.unit)}


def compute_input_changes(graph, reference, activations, compute_layer_changes):
    """Return the decrease in the input of each node of `graph`, as `[node, row]`."""
    logit_changes = reference.compute_logit_changes(activations, TARGET_ID)
    changes = torch.zeros(len(graph.nodes), len(logit_changes))
    changes[-1] = logit_changes
    for layer, units in graph.nodes.reset_index().dropna(subset="unit").groupby("layer"):
        layer_changes = compute_layer_changes(activations, layer)
        changes[units.index.tolist()] = layer_changes[:, units["token_index"].tolist(), units["unit"].tolist()].T
    return changes.numpy()


def assert_edges_equal(graph, sources, expected):
    assert (abs(expected) > 1e-3).sum() > 100
    actual = graph.to_matrix().toarray()[:, graph.nodes.index.get_indexer(sources.index)]
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_neuron_edges_sum_to_inputs_and_equal_finite_differences(family):
    graph, reference = get_graph_and_reference(family)
    assert_sums_hold(graph)
    assert "remainder" not in set(graph.edges["source"])
    logits = reference.base["logits", None][0, -1] / getattr(reference.model.config, "logits_scaling", 1)
    assert graph.logit == pytest.approx(float(logits[TARGET_ID] - logits.mean()), abs=1e-4)
    sources = graph.nodes.query("kind == 'neuron'").sample(60, random_state=0)
    if family != "gemma4-shared":  # its embedding nodes also include the per-layer embeddings
        sources = graph.nodes.loc[[*sources.index, *graph.nodes.query("kind == 'input'").index]]
    activations = reference.run([build_removal(reference, node) for node in sources.itertuples()])
    assert_edges_equal(
        graph, sources, compute_input_changes(graph, reference, activations, reference.compute_neuron_changes)
    )


def assert_effects_equal_path_sums(graph):
    """In a graph that omits no unit, one backward pass and the sum over its edges' paths give the same effects."""
    nodes = graph.nodes.drop(["bias", "remainder", "logit"])
    assert nodes["effect"].abs().max() > 0.01
    np.testing.assert_allclose(nodes["effect"], nodes["path_effect"], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_effects_equal_path_sums_of_complete_graph(family):
    assert_effects_equal_path_sums(get_graph_and_reference(family)[0])


def test_effects_do_not_depend_on_omitted_units(tiny_model):
    complete, _ = get_graph_and_reference("gpt2")
    nodes = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, max_nodes=40).prune().nodes
    np.testing.assert_allclose(nodes["effect"], complete.nodes.loc[nodes.index, "effect"], atol=1e-5)
    assert (nodes["effect"] - nodes["path_effect"]).abs().max() > 0.01


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "olmo2", "gemma4-shared", "sparse"])
def test_head_parts_equal_finite_differences_with_one_head_unfrozen(family):
    graph, reference = get_graph_and_reference(family)
    cross_sources = graph.nodes.loc[graph.edges.dropna(subset="head")["source"].unique()]
    source = next(cross_sources.query("layer == 0 and token_index < 5").nlargest(1, "influence").itertuples())
    head_count = len(graph.head_shares)
    is_open = torch.eye(head_count, dtype=torch.bool).unflatten(1, (-1, 4))
    activations = reference.run([build_removal(reference, source)] * head_count, (source.token_index, is_open))
    expected = compute_input_changes(graph, reference, activations, reference.compute_neuron_changes)
    heads = [f"a{index // 4}.h{index % 4}" for index in range(head_count)]
    edges = graph.edges[graph.edges["source"] == source.Index].dropna(subset="head").nlargest(3, "influence")
    assert len(edges) == 3
    for edge in edges.itertuples():
        parts = graph.split_edge(edge.source, edge.target)
        np.testing.assert_allclose(parts[heads], expected[graph.nodes.index.get_loc(edge.target)], atol=1e-5)
        assert (edge.head, edge.head_weight) == (parts.index[0], parts.iloc[0])


@pytest.mark.parametrize(("family", "has_skip"), [("gpt2", False), ("qwen3", True), ("pythia", True)])
def test_cross_layer_edges_equal_finite_differences(get_model_and_reference, family, has_skip):
    transcoder = build_cross_layer_transcoder(has_skip)
    graph = circuits.explain_prediction(
        get_model_and_reference(family)[0], TOKEN_IDS, TARGET_ID, dictionaries=transcoder
    )
    assert_sums_hold(graph)
    assert_effects_equal_path_sums(graph)
    skip_weights = dict(enumerate(transcoder.skip_weights)) if has_skip else {}
    reference = FrozenReference(build_hugging_face_model(family), TOKEN_IDS, skip_weights=skip_weights)
    inputs = torch.cat([reference.base["mlp_input", layer] for layer in range(3)])
    features = inputs @ transcoder.encoder_weights.mT + transcoder.encoder_biases[:, None]
    features *= features > transcoder.thresholds[:, None]
    assert graph.active_unit_count == features.count_nonzero()

    def build_feature_removal(node):
        if node.kind == "input":
            return build_removal(reference, node)
        layer, position = node.layer, node.token_index
        if node.kind == "feature":
            vectors = features[layer, position, node.unit] * transcoder.decoder_weights[layer][node.unit]
            return {(layer + offset, position): vector for offset, vector in enumerate(vectors)}
        error = reference.base["mlp", layer][0, position] - transcoder.decoder_biases[layer]
        for earlier in range(layer + 1):
            error = error - features[earlier, position] @ transcoder.decoder_weights[earlier][:, layer - earlier]
        return {(layer, position): error - inputs[layer, position] @ skip_weights[layer] if has_skip else error}

    def compute_feature_changes(activations, layer):
        return (inputs[layer] - activations["mlp_input", layer]) @ transcoder.encoder_weights[layer].T

    sources = graph.nodes.query("kind in ('input', 'feature', 'error')")
    activations = reference.run([build_feature_removal(node) for node in sources.itertuples()])
    assert_edges_equal(graph, sources, compute_input_changes(graph, reference, activations, compute_feature_changes))


class OpaqueCoder:
    """Exposes only the methods of `coder`, and a `W_dec` that is not its decoder."""

    def __init__(self, coder):
        self.encode, self.decode, self.W_dec, self.W_skip = coder.encode, coder.decode, 2 * coder.W_dec, coder.W_skip


@pytest.mark.parametrize("is_opaque", [False, True])
def test_per_layer_transcoder_beside_neurons_equals_finite_differences(get_model_and_reference, is_opaque):
    """The SAELens transcoder reconstructs the MLP's output before Gemma 2's norm. The opaque one runs on Llama."""
    family = "llama" if is_opaque else "gemma2"
    coder = build_transcoder(output_hook="blocks.1.mlp.hook_out", has_skip=True)
    dictionaries = {"m1": circuits.Dictionary(OpaqueCoder(coder), "mlp_in") if is_opaque else coder}
    graph = circuits.explain_prediction(
        get_model_and_reference(family)[0], TOKEN_IDS, TARGET_ID, dictionaries=dictionaries
    )
    assert_sums_hold(graph)
    assert_effects_equal_path_sums(graph)
    assert graph.nodes.dropna(subset="unit").groupby("layer")["kind"].first().tolist() == [
        "neuron",
        "feature",
        "neuron",
    ]
    coder.requires_grad_(False)
    reference = FrozenReference(build_hugging_face_model(family), TOKEN_IDS, skip_weights={1: coder.W_skip.T})
    features = coder.encode(reference.base["mlp_input", 1][0])

    def compute_changes(activations, layer):
        if layer != 1:
            return reference.compute_neuron_changes(activations, layer)
        return (reference.base["mlp_input", 1] - activations["mlp_input", 1]) @ coder.W_enc

    sources = graph.nodes.query("kind in ('input', 'feature')")
    removals = [
        build_removal(reference, node)
        if node.kind == "input"
        else {(1, node.token_index): features[node.token_index, node.unit] * coder.W_dec[node.unit]}
        for node in sources.itertuples()
    ]
    assert_edges_equal(
        graph, sources, compute_input_changes(graph, reference, reference.run(removals), compute_changes)
    )


@pytest.mark.parametrize("limits", [{"max_nodes": 40}, {"max_edges": 500}, {"max_nodes": 1, "max_edges": 1}], ids=str)
def test_limits_move_weight_to_remainder_and_change_no_other_edge(tiny_model, limits):
    complete, _ = get_graph_and_reference("gpt2")
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, **limits)
    assert_sums_hold(graph)
    edges = graph.edges.query("source != 'remainder'").set_index(["source", "target"])
    expected = complete.edges.set_index(["source", "target"]).loc[edges.index]
    np.testing.assert_allclose(edges[["weight", "head_weight"]], expected[["weight", "head_weight"]], atol=1e-5)
    if "max_nodes" in limits:
        assert (graph.nodes["kind"] == "neuron").sum() <= limits["max_nodes"]
    else:
        top_edges = complete.edges.query("source != 'bias'").nlargest(500, "influence")
        top_edges = top_edges[top_edges["target"].isin(graph.nodes.index)]  # the others have no path to the logit
        assert len(top_edges) > 400
        assert set(edges.drop("bias").index) == set(zip(top_edges["source"], top_edges["target"], strict=True))


def test_expansion_selects_nodes_with_near_optimal_total_influence(tiny_model):
    complete, _ = get_graph_and_reference("gpt2")
    influences = complete.nodes.query("kind == 'neuron'")["influence"]
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, max_nodes=128)
    selected = graph.nodes.query("kind == 'neuron'").index
    assert len(selected) == 128
    assert influences[selected].sum() > 0.99 * influences.nlargest(128).sum()
