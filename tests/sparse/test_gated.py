"""Tests the forward pass and the gradients of models with attention gates."""

import numpy as np
import planted
import pytest
import tiny
import torch
from sparse_training import TOKEN_IDS

import circuits
from circuits.engine import ActivationSource, get_task_runner
from circuits.model_dimensions import ModelDimensions
from circuits.models.bridges import build_bridge
from circuits.nn import attention_gate
from circuits.patching.gradients import compute_node_gradients

FAMILIES = [
    pytest.param(family, marks=pytest.mark.transformer_lens if family == "gpt2" else pytest.mark.slow)
    for family in tiny.CORE_FAMILIES
]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("gate", ["score", "weight", "ramp"])
def test_gated_model_is_consistent_across_forward_cache_and_backends(get_model_and_reference, family, gate):
    dense_model = get_model_and_reference(family)[0]
    ids = TOKEN_IDS[:2]
    dense_logits = dense_model(ids)
    open_model = circuits.add_gates(dense_model, gate=gate, bias=np.inf)
    torch.testing.assert_close(open_model(ids), dense_logits, atol=1e-5, rtol=0)

    gated_model = circuits.add_gates(dense_model, gate=gate, bias=0.0 if gate == "score" else 1.5)
    gated_model.reset_hooks()
    logits, cache = gated_model.run_with_cache(ids)
    scores = cache["blocks.1.attn.hook_attn_scores"]
    pattern = cache["blocks.1.attn.hook_pattern"]
    margin = scores.log_softmax(-1) + 1.5
    expected_gate = {"score": scores > 0, "weight": margin > 0, "ramp": (2 * margin).clamp(0, 1)}[gate]
    torch.testing.assert_close(pattern, scores.softmax(-1) * expected_gate)
    assert pattern.sum(-1).min() < 0.5
    assert logits.equal(gated_model(ids))
    assert dense_model(ids).equal(dense_logits)

    task = tiny.orient_pairs(gated_model, tiny.build_task(3))
    fast_effects = circuits.patch(gated_model, task, "k")
    with circuits.settings(hooks=True):
        hook_effects = circuits.patch(gated_model, task, "k")
    np.testing.assert_allclose(hook_effects.per_prompt, fast_effects.per_prompt, atol=1e-4, rtol=1e-4)
    assert fast_effects.provenance.engine == "fast"


def build_gate_flip_model_and_task():
    """Return a planted model in which head 1.2 affects the answer only while one edge is open, and its task.

    Head 0.1 raises that edge's score just above the gate threshold. The attention weight barely changes, so the entire
    effect is due to the gate opening.
    """
    hf_model = planted.build_huggingface_model(opposition=0)
    weight = hf_model.transformer.h[1].attn.c_attn.weight
    weight[8:16, 100:110] = 0
    weight[24, 100] = 1  # the value reads the first position's embedding, which is constant across prompts
    weight[8, 20] = 0.1  # the query increases when head 0.1 copies token 0
    model = circuits.add_gates(build_bridge(hf_model, "gate-flip"), gate="score", bias=np.inf)
    task = circuits.Task([circuits.PromptPair([0, *suffix], [1, *suffix], 0, 1) for suffix in ([2, 3], [4, 5], [6, 7])])
    caches = [model.run_with_cache(torch.tensor([[token, 2, 3]]))[1] for token in (0, 1)]
    edge_scores = [cache["blocks.1.attn.hook_attn_scores"][0, 2, -1, 0].item() for cache in caches]
    model.blocks[1].attn.hook_pattern.gate.bias[2] = -sum(edge_scores) / 2
    return model, task


def test_attribution_detects_effect_of_gate_state_change(backend):
    model, task = build_gate_flip_model_and_task()
    assert circuits.patch(model, task, direction="noise")["a0.h1"] == pytest.approx(1, abs=0.05)
    attributions = circuits.attribute(model, task, "head")
    assert set(attributions.top(2).index) == planted.HEADS
    assert attributions["a0.h1"] > 0.05
    assert "a0.h1->a1.h2<q>" in circuits.attribute(model, task).top(3).index
    assert set(circuits.learn_ranking(model, task).names[:2]) == planted.HEADS


@pytest.mark.parametrize(("gate", "bias"), [("score", 0.0), ("weight", 1.5)])
def test_straight_through_estimator_improves_correlation_with_exact_patching(dense_model, gate, bias, monkeypatch):
    model = circuits.add_gates(dense_model, gate=gate, bias=bias)
    task = tiny.orient_pairs(model, tiny.build_task(48))
    exact_effects = circuits.patch(model, task, "q", direction="noise").per_prompt
    components = ModelDimensions.from_model(model).list_components("q")

    def compute_correlation():
        circuits.clear_cache()
        runner = get_task_runner(model, task)
        gradients = compute_node_gradients(runner, components, ActivationSource.CLEAN, ActivationSource.CORRUPT, [0])
        return np.corrcoef(-gradients.flatten(), exact_effects.flatten())[0, 1]

    straight_through_correlation = compute_correlation()
    monkeypatch.setattr(attention_gate, "STRAIGHT_THROUGH_TEMPERATURE", 1e-9)
    assert straight_through_correlation > compute_correlation() + 0.03


@pytest.mark.transformer_lens
def test_gated_model_with_processed_weights_is_rejected(dense_model):
    model = circuits.add_gates(dense_model)
    model.enable_compatibility_mode()
    with pytest.raises(ValueError, match="weights were processed"):
        circuits.patch(model, tiny.build_task())


@pytest.mark.transformer_lens
def test_gate_reads_scores_after_user_hooks(dense_model):
    model = circuits.add_gates(dense_model)
    with model.hooks([("blocks.0.attn.hook_attn_scores", lambda scores, hook: scores - 1000)]):
        assert not model.run_with_cache(TOKEN_IDS[:1])[1]["blocks.0.attn.hook_pattern"].any()
