"""Tests the constraints, settings and initialization of `sparsify`."""

import pytest
import tiny
import torch
from sparse_training import HELD_OUT_IDS, SHORT_RUN_SETTINGS, TOKEN_IDS

import circuits


def test_default_gate_is_continuous_ramp(sparse_model):
    gate = sparse_model.blocks[0].attn.hook_pattern.gate
    weights = torch.linspace(1e-4, 1, 20_000).expand(1, 4, 1, -1)
    gated_weights = gate(weights.log(), weights)
    assert gate.kind == "ramp"
    assert gated_weights.diff()[..., 1:].abs().max() < 1e-3
    assert (gated_weights == 0).any()


def test_kl_bound_rejects_model_that_meets_loss_bound(dense_model):
    """On random tokens, a higher output entropy lowers the loss, so only the KL detects that the model changed."""
    with pytest.raises(circuits.BoundNotMet, match=r"loss [-+]0\.0\d\d, KL 0\.[1-9]"):
        circuits.sparsify(dense_model, TOKEN_IDS, steps=4, rank=2, max_loss_increase=0.08)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("gpt2", {}), ("llama", {"penalty": "heads", "max_divergence": 0.5}), ("pythia", {"gate": "score", "rank": None})],
)
def test_sparsified_model_meets_bounds_and_round_trips(tmp_path, family, settings):
    tiny.build_hugging_face_model(family).save_pretrained(tmp_path / "dense")
    dense_model = circuits.load_model(tmp_path / "dense", device="cpu")
    dense_logits = dense_model(TOKEN_IDS)
    model = circuits.sparsify(dense_model, TOKEN_IDS, **SHORT_RUN_SETTINGS | settings)
    assert dense_model(TOKEN_IDS).equal(dense_logits)

    baseline = circuits.sparsity(dense_model, HELD_OUT_IDS, reference=dense_model)
    result = circuits.sparsity(model, HELD_OUT_IDS, reference=dense_model)
    recorded = model.sparse_card.held_out
    logits, cache = model.run_with_cache(HELD_OUT_IDS)
    dense_logprobs = dense_logits[36:, :-1].log_softmax(-1)
    expected_kl = (dense_logprobs.exp() * (dense_logprobs - logits[:, :-1].log_softmax(-1))).sum(-1).mean().item()
    assert result.divergence == pytest.approx(expected_kl, abs=1e-4)
    assert "the KL is" in repr(result)
    assert recorded["divergence"] == pytest.approx(expected_kl, abs=5e-3)
    assert recorded["divergence"] <= settings.get("max_divergence", 0.3)

    expected_loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, HELD_OUT_IDS[:, 1:]).item()
    assert result.loss == pytest.approx(expected_loss, abs=1e-4)
    assert result.loss_increase == pytest.approx(result.loss - baseline.loss, abs=1e-5)
    assert result.loss - baseline.loss == pytest.approx(recorded["loss_increase"], abs=5e-3)
    assert recorded["loss_increase"] <= 0.3

    assert baseline.density == 1
    assert result.density == pytest.approx(recorded["density"], abs=2e-3)
    assert result.density < model.sparse_card.history[0]["density"]
    assert result.densities[2].mean() == pytest.approx((cache["blocks.2.attn.hook_pattern"] > 0).sum() / (12 * 4 * 78))

    loaded_model = circuits.load_model(circuits.save_model(model, tmp_path / "sparse"), device="cpu")
    assert loaded_model(TOKEN_IDS).equal(model(TOKEN_IDS))


@pytest.mark.transformer_lens
@pytest.mark.parametrize("kind", ["bridge", pytest.param("hooked", marks=tiny.requires_hooked_transformer)])
def test_sparsify_supports_models_built_from_config(kind, tmp_path):
    dense_model = tiny.build_toy_model(kind, attn_only=True)
    if kind == "bridge" and tiny.HAS_HOOKED_TRANSFORMER:
        with pytest.raises(ValueError, match="ignores edits at its pattern hook"):
            circuits.sparsify(dense_model, TOKEN_IDS, **SHORT_RUN_SETTINGS)
        return
    model = circuits.sparsify(dense_model, TOKEN_IDS, **SHORT_RUN_SETTINGS)
    expected_density = model.sparse_card.held_out["density"]
    assert circuits.sparsity(model, HELD_OUT_IDS).density == pytest.approx(expected_density, abs=2e-3)
    loaded_model = circuits.load_model(circuits.save_model(model, tmp_path), base=dense_model)
    assert loaded_model(TOKEN_IDS).equal(model(TOKEN_IDS))


@pytest.mark.slow
def test_initial_model_initializes_training_and_must_match_settings(dense_model):
    task = tiny.build_task(8, name="rehearsed")
    start = circuits.sparsify(dense_model, TOKEN_IDS, rehearse=task, **SHORT_RUN_SETTINGS)
    settings = SHORT_RUN_SETTINGS | {"start": start}
    model = circuits.sparsify(dense_model, TOKEN_IDS, **settings | {"steps": 1, "learning_rate": 1e-12})
    torch.testing.assert_close(model(TOKEN_IDS), start(TOKEN_IDS), atol=1e-4, rtol=0)
    assert model.sparse_card.rehearsed == start.sparse_card.rehearsed != {}
    with pytest.raises(ValueError, match="from these weights"):
        circuits.sparsify(tiny.build_model(seed=1), TOKEN_IDS, **settings)
    with pytest.raises(ValueError, match="this rank"):
        circuits.sparsify(dense_model, TOKEN_IDS, **settings | {"rank": 2})


def test_training_text_of_initial_model_is_rejected_as_held_out_text(dense_model, sparse_model):
    with pytest.raises(ValueError, match="trained on the end of this text"):
        circuits.sparsify(dense_model, TOKEN_IDS[:24], start=sparse_model, **SHORT_RUN_SETTINGS)


def test_ungated_control_has_density_one(dense_model):
    model = circuits.sparsify(dense_model, TOKEN_IDS, gate=None, **SHORT_RUN_SETTINGS | {"steps": 3})
    assert circuits.sparsity(model, TOKEN_IDS).density == 1


@pytest.mark.slow
def test_target_density_is_reached_and_ramp_width_is_saved(dense_model, tmp_path):
    settings = {"steps": 80, "rank": 2, "learning_rate": 5e-3, "target_density": 0.3, "ramp_width": 2.0}
    model = circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    assert model.sparse_card.history[0]["density"] > 0.5
    assert circuits.sparsity(model, HELD_OUT_IDS).density == pytest.approx(0.3, rel=0.15)
    loaded_model = circuits.load_model(circuits.save_model(model, tmp_path), base=dense_model)
    assert loaded_model(TOKEN_IDS).equal(model(TOKEN_IDS))
    _, cache = loaded_model.run_with_cache(TOKEN_IDS[:1])
    gate = loaded_model.blocks[0].attn.hook_pattern.gate
    weights = cache["blocks.0.attn.hook_attn_scores"].softmax(-1)[..., 1:]
    expected = weights * ((weights.log() + gate.bias[:, None, None]) / 2.0).clamp(0, 1)
    torch.testing.assert_close(cache["blocks.0.attn.hook_pattern"][..., 1:], expected)
    with pytest.raises(ValueError, match="ramp_width is 0.5, but start has 2.0"):
        circuits.sparsify(dense_model, TOKEN_IDS, rank=2, start=model)


def test_unreached_target_density_raises_bound_not_met(dense_model):
    with pytest.raises(circuits.BoundNotMet, match="text: target_density is 0.01, and the last"):
        circuits.sparsify(dense_model, TOKEN_IDS, steps=2, rank=2, target_density=0.01)


def test_cross_entropy_objective_fits_text_without_kl_bound(dense_model):
    ids = torch.arange(3, 15).repeat(48, 1)
    settings = {"steps": 20, "rank": None, "gate": "score", "learning_rate": 1e-2}
    evaluation = circuits.sparsify(dense_model, ids, objective="cross_entropy", **settings).sparse_card.held_out
    assert evaluation["loss_increase"] < -1
    assert evaluation["divergence"] > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 10**12}, "steps is 1,000,000,000,000, but it must be at most"),
        ({"tokens": 10**15}, "tokens is 1,000,000,000,000,000, but it must be at most"),
        ({"tokens": 10**12}, "Sampling 1,000,000,000,000 tokens needs"),
        ({"target_density": 2}, "target_density is 2"),
        ({"ramp_width": float("nan")}, "ramp_width is nan"),
        ({"ramp_width": 2, "gate": "score"}, "has no ramp"),
        ({"effect_penalty": 0.1}, "mined_pairs is 0"),
        ({"mined_pairs": 2, "context": 4}, "needs at least 8 tokens"),
        ({"objective": "kl"}, "objective is 'kl'"),
        ({"max_loss_increase": float("inf")}, "both inf"),
        ({"compile": "yes"}, "compile is 'yes'"),
    ],
)
def test_invalid_settings_are_rejected_before_training(dense_model, settings, message):
    with pytest.raises(ValueError, match=message):
        circuits.sparsify(dense_model, **settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "is empty"), ([" ", "\n"], "is empty"), ("a few words", "only 4 tokens"), ("no_such.txt", "no file")],
)
def test_empty_short_or_missing_text_is_rejected(gpt2, text, message):
    with pytest.raises(ValueError, match=message):
        circuits.sparsify(gpt2, text)


@pytest.mark.slow
def test_sparsify_trains_pretrained_model_on_sampled_text(pretrained):
    settings = {"steps": 2, "batch_size": 2, "context": 16, "tokens": 128, "max_loss_increase": 2}
    model = circuits.sparsify(pretrained("distilbert/distilgpt2"), **settings)
    assert circuits.sparsity(model, tokens=32, context=16).density < 0.5
