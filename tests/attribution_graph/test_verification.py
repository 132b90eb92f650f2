"""`verify` measures real ablations, and reports a graph that fails."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from attribution_graphs import TARGET_ID, TOKEN_IDS, build_cross_layer_transcoder
from heterogeneous_models import build_heterogeneous_model

import circuits
from circuits.models.bridges import build_bridge

pytestmark = pytest.mark.filterwarnings("ignore:The graph fails")


@torch.no_grad()
def compute_centred_logit(model, hook_handles=()):
    logits = model(torch.tensor([TOKEN_IDS])).logits[0, -1]
    for handle in hook_handles:
        handle.remove()
    return float(logits[TARGET_ID] - logits.mean())


@pytest.mark.parametrize("family", ["olmo2", "gemma4-shared"])
def test_neuron_effects_equal_intervene_with_the_same_names(family):
    hf_model = build_heterogeneous_model(family) if family == "gemma4-shared" else tiny.build_hugging_face_model(family)
    hf_model.config.final_logit_softcapping = None  # `intervene` applies the cap, and a graph does not
    model = tiny.attach_word_tokenizer(build_bridge(hf_model, family))
    graph = circuits.explain_prediction(model, "w7 w8 w9", "w4", versus="w5")
    verification = graph.verify(k=6)
    assert verification.names == tuple(graph.to_frame().query("kind == 'neuron'").index[:6])
    names = verification.names + verification.control_names
    assert len(set(names)) == 12
    for name, control in zip(verification.names, verification.control_names, strict=True):
        assert (name[:3], name[-2:]) == (control[:3], control[-2:])
    task = circuits.Task([circuits.PromptPair("w7 w8 w9", "w7 w10 w9", "w4", "w5")])
    scores = circuits.intervene(model, task, [{name: "zero"} for name in names]).scores
    measured = [*verification.measured, *verification.control_measured]
    np.testing.assert_allclose(measured, graph.logit - np.ravel(scores), atol=1e-5)


def test_cross_layer_effects_equal_hugging_face_ablations(tiny_model):
    transcoder, reference = build_cross_layer_transcoder(), tiny.build_hugging_face_model("gpt2")
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, dictionaries=transcoder)
    verification = graph.verify(k=16)
    assert graph.nodes.loc[list(verification.names), "layer"].min() == 0
    for name, measured in zip(verification.names, verification.measured, strict=True):
        node = graph.nodes.loc[name]
        mask = torch.arange(len(TOKEN_IDS))[:, None] == node.token_index
        vectors = node.activation * transcoder.decoder_weights[node.layer][node.unit]
        handles = [
            block.mlp.register_forward_hook(lambda _, inputs, output, change=mask * vector: output - change)
            for block, vector in zip(reference.transformer.h[node.layer :], vectors, strict=True)
        ]
        assert measured == pytest.approx(graph.logit - compute_centred_logit(reference, handles), abs=1e-5)
    with pytest.raises(ValueError, match="Pass the dictionaries"):
        graph.verify(dictionaries=replace(transcoder, encoder_weights=2 * transcoder.encoder_weights))


@pytest.mark.parametrize("settings", [{"act_fn": "gelu"}, {"act_fn": "relu", "gated_mlp": True}], ids=str)
def test_predictions_equal_gradient_times_activation_for_one_token_without_norms(settings):
    """With one token and no norms, an ablation cannot change an attention pattern or a norm scale."""
    model = tiny.build_toy_model(normalization_type=None, **settings)
    masks = torch.ones(3, 37, requires_grad=True)
    hooks = [(f"blocks.{layer}.mlp.hook_post", lambda x, hook, mask=mask: x * mask) for layer, mask in enumerate(masks)]
    logits = model.run_with_hooks(torch.tensor([[9]]), fwd_hooks=hooks)[0, -1]
    (expected,) = torch.autograd.grad(logits[TARGET_ID] - logits.mean(), masks)
    graph = circuits.explain_prediction(model, [9], TARGET_ID)
    verification = graph.verify(k=20)
    nodes = graph.nodes.loc[list(verification.names)]
    assert nodes["layer"].min() == 0
    np.testing.assert_allclose(verification.predicted, expected[list(nodes["layer"]), list(nodes["unit"])], rtol=1e-3)
    assert verification.correlation == pytest.approx(np.corrcoef(verification.predicted, verification.measured)[0, 1])


def test_graph_with_wrong_edges_fails_with_a_warning(graph):
    assert graph.verify().passed
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), len(graph.edges))
    corrupted = replace(graph, adjacency=replace(graph.adjacency, weights=signs * graph.adjacency.weights))
    with pytest.warns(UserWarning, match="fails verification: the correlation"):
        verification = corrupted.verify()
    assert not verification.passed and repr(verification).count("fails verification") == 1
    assert "fails" in verification.plot().layout.title.text


def test_failure_is_attributed_to_omitted_units_only_if_all_units_pass(graph):
    verification = graph.verify()
    nodes = graph.nodes.loc[list(verification.names)]
    np.testing.assert_array_equal(verification.predicted, nodes["path_effect"])
    np.testing.assert_array_equal(verification.all_units.predicted, nodes["effect"])
    truncated = replace(verification, predicted=10 * verification.predicted)
    assert not truncated.passed and "omits cause the failure" in truncated.describe_verdict()
    nonlinear = replace(truncated, predicted_all_units=truncated.predicted)
    assert "Do not rely on it" in nonlinear.describe_verdict()


def test_each_criterion_fails_independently(graph):
    verification = graph.verify()
    changes = {
        "correlation": {"predicted": -verification.predicted},
        "factor": {"predicted": 10 * verification.predicted},
        "random": {"control_measured": verification.measured[::-1]},
    }
    for word, fields in changes.items():
        (failure,) = replace(verification, **fields).failures
        assert word in failure
    assert len(replace(verification, measured=0 * verification.measured).failures) == 3


def test_verifying_loaded_graph_requires_original_model(graph, tiny_model, tmp_path):
    graph.prune().save(tmp_path / "graph.safetensors")
    loaded = circuits.load(tmp_path / "graph.safetensors")
    assert loaded.edges.equals(graph.prune().edges) and repr(loaded) == repr(graph.prune())
    with pytest.raises(ValueError, match=r"Call verify\(model\)"):
        loaded.verify()
    with pytest.raises(ValueError, match="weights of model differ"):
        loaded.verify(tiny.build_model(seed=1))
    assert repr(loaded.verify(tiny_model)) == repr(graph.prune().verify())
