"""The arguments, limits, devices and precisions of `explain_prediction`."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from attribution_graphs import TARGET_ID, TOKEN_IDS, assert_sums_hold, build_cross_layer_transcoder
from result_equality import assert_leaves_close, flatten_result
from saelens_coders import build_sae
from text_models import create_text_model

import circuits
from circuits.engine.frozen.maps import FrozenNorm
from circuits.engine.frozen.model import FrozenModel
from circuits.models.bridges import build_bridge
from circuits.runtime import devices

pytest_plugins = ["fake_gpu"]


@pytest.fixture(scope="module")
def text_model():
    return tiny.attach_word_tokenizer(tiny.build_model())


def test_text_prompt_defaults_to_top_prediction_and_folds_bos_into_bias(text_model):
    graph = circuits.explain_prediction(text_model, "w7 w8 w9")
    logits = text_model(torch.tensor([[1, 7, 8, 9]]))[0, -1].detach()
    assert (graph.target, graph.tokens) == (f"w{logits.argmax()}", ("<s>", "w7", "w8", "w9"))
    assert graph.probability == pytest.approx(float(logits.softmax(0).max()), abs=1e-5)
    assert graph.logit == pytest.approx(float(logits.max() - logits.mean()), abs=1e-4)
    assert graph.nodes.query("token_index == 0").index.tolist() == ["input@bos"]
    assert_sums_hold(graph)
    difference = circuits.explain_prediction(text_model, torch.tensor([[1, 7, 8, 9]]), "w4", versus=5)
    assert difference.logit == pytest.approx(float(logits[4] - logits[5]), abs=1e-4)
    assert_sums_hold(difference)


def test_default_target_is_predicted_from_prompt_with_its_trailing_space():
    tokenizer = create_text_model().tokenizer
    model = tiny.build_toy_model(d_vocab=len(tokenizer))
    model.tokenizer = tokenizer
    graph = circuits.explain_prediction(model, "3 + 4 = ", max_nodes=1)
    assert graph.token_ids == tuple(tokenizer.encode("3 + 4 = ")) and graph.tokens[-1] == " "
    assert graph.token_ids == circuits.explain_prediction(model, "3 + 4 = ", "7", max_nodes=1).token_ids


def test_one_token_prompt_has_no_head_shares(tiny_model):
    graph = circuits.explain_prediction(tiny_model, [5])
    assert_sums_hold(graph)
    assert graph.count_heads() == 0 and not graph.head_shares.any()
    assert "heads carry" not in repr(graph) and len(graph.figures()) == 2


def test_attention_only_model_has_only_embedding_edges():
    graph = circuits.explain_prediction(tiny.build_toy_model(attn_only=True), TOKEN_IDS)
    assert_sums_hold(graph)
    assert len(graph.edges) == len(TOKEN_IDS) + 1
    with pytest.raises(ValueError, match="0 of 0 active"):
        graph.verify()


def test_mixture_of_experts_needs_transcoders():
    model = tiny.build_model("gpt-oss")
    with pytest.raises(ValueError, match="m0 has none"):
        circuits.explain_prediction(model, TOKEN_IDS)
    assert_sums_hold(circuits.explain_prediction(model, TOKEN_IDS, dictionaries=build_cross_layer_transcoder()))


def test_transcoder_without_active_features_yields_error_nodes_and_a_note(tiny_model):
    transcoder = replace(build_cross_layer_transcoder(), encoder_biases=torch.full((3, 11), -1e3))
    graph = circuits.explain_prediction(tiny_model, TOKEN_IDS, dictionaries=transcoder)
    assert_sums_hold(graph)
    assert "feature" not in set(graph.nodes["kind"]) and "transcoders for m0, m1, m2 leave" in repr(graph)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": " "}, "blank"),
        ({"prompt": []}, "one text"),
        ({"prompt": ["w3", "w4"]}, "one text"),
        ({"prompt": [1]}, "only the BOS"),
        ({"prompt": [3, 53]}, "prompt has the token id 53"),
        ({"prompt": [3] * 41}, "context is 40"),
        ({"target": "w4 w5"}, "has the 2 tokens"),
        ({"target": -1}, "target has the token id -1"),
        ({"target": True}, "one token"),
        ({"target": 4, "versus": "w4"}, "also the target"),
        ({"max_nodes": 0}, "max_nodes is 0"),
        ({"bos": "yes"}, "bos is 'yes'"),
        ({"dictionaries": {"r1": build_sae("blocks.1.hook_resid_pre")}}, "needs transcoders"),
        ({"dictionaries": replace(build_cross_layer_transcoder(), decoder_biases=torch.zeros(2, 24))}, "has 2 tensors"),
        ({"dictionaries": replace(build_cross_layer_transcoder(), thresholds=torch.zeros(3, 5))}, r"thresholds\[0\]"),
    ],
)
def test_invalid_argument_is_rejected(text_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        circuits.explain_prediction(text_model, **{"prompt": "w3 w4"} | arguments)


def test_unsupported_models_are_rejected():
    with pytest.raises(ValueError, match="Layer 0 has linear attention"):
        circuits.explain_prediction(tiny.build_model("qwen3.5"), TOKEN_IDS)
    model = tiny.build_model()
    model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: 2 * x)
    with pytest.raises(ValueError, match="needs the fast path"):
        circuits.explain_prediction(model, TOKEN_IDS)


@pytest.mark.parametrize("arguments", [{"prompt": [3] * 10**5}, {"max_nodes": 10**6, "max_edges": 10**10}], ids=len)
def test_prompt_or_graph_that_exceeds_memory_is_rejected_before_any_pass(monkeypatch, tiny_model, arguments):
    monkeypatch.setattr(tiny_model.cfg, "n_ctx", 10**5)
    monkeypatch.setattr(devices, "get_free_bytes", lambda device: 2**30)
    monkeypatch.setattr(FrozenModel, "__init__", lambda *_, **__: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=r"tokens, with max_nodes=.* needs about [\d.]+ GB, and 1.0 GB are free"):
        circuits.explain_prediction(tiny_model, **{"prompt": [3] * 100} | arguments)


def test_inexact_edges_give_a_warning_and_a_note(monkeypatch, tiny_model):
    monkeypatch.setattr(FrozenNorm, "apply_transposed", lambda self, gradient, positions: gradient)
    with pytest.warns(UserWarning, match="not exact"):
        assert "not exact" in repr(circuits.explain_prediction(tiny_model, TOKEN_IDS))


def test_settings_and_inference_mode_change_neither_graph_nor_model(tiny_model, graph):
    with circuits.settings(hooks=True, memory=50_000), torch.inference_mode():
        actual = circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, max_nodes=200)
    order_dependent_fields = [r"adjacency\.(sources|targets|weights|head_weights)"]
    assert_leaves_close(flatten_result(actual), flatten_result(graph), order_dependent_fields)
    np.testing.assert_allclose(actual.to_matrix().toarray(), graph.to_matrix().toarray(), atol=1e-5)
    assert all(weight.grad is None for weight in tiny_model.parameters())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float64, 1e-5)], ids=str)
def test_other_precisions_agree_with_float32(graph, dtype, tolerance):
    model = build_bridge(tiny.build_hugging_face_model("gpt2").to(dtype), "tiny")
    actual = circuits.explain_prediction(model, TOKEN_IDS, TARGET_ID, max_nodes=200)
    assert_sums_hold(actual, tolerance)
    assert actual.logit == pytest.approx(graph.logit, abs=tolerance)
    assert (actual.head_shares - graph.head_shares).abs().max() < tolerance
    assert actual.verify().correlation == pytest.approx(graph.verify().correlation, abs=2 * tolerance)


@pytest.mark.filterwarnings("ignore:The graph fails")
@pytest.mark.parametrize("has_transcoder", [False, True])
def test_sharded_fake_gpu_matches_cpu(fake_gpu, has_transcoder):
    def explain_and_verify(model):
        dictionaries = build_cross_layer_transcoder(has_skip=True) if has_transcoder else None
        graph = circuits.explain_prediction(model, TOKEN_IDS, dictionaries=dictionaries, max_nodes=24)
        return flatten_result(graph) | flatten_result(graph.verify(k=4).to_frame())

    actual = explain_and_verify(fake_gpu.move_model(tiny.build_model(), is_sharded=True))
    assert_leaves_close(actual, explain_and_verify(tiny.build_model()), ["weights$"])


def test_name_movers_have_large_head_shares_on_ioi(gpt2):
    """Wang et al. (2022) identify 9.6, 9.9 and 10.0 as name movers, and 10.7 and 11.10 as negative ones."""
    graph = circuits.explain_prediction(gpt2, "When Tom and Amy got home, Tom gave it to", "Amy", max_nodes=256)
    assert_sums_hold(graph)
    assert {"a9.h6", "a9.h9", "a10.h0", "a10.h7"} <= set(graph.head_shares.index[:8])
