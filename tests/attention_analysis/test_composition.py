"""`compute_composition` against full `[d_model, d_model]` circuits from the Hugging Face weights."""

import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

from circuits import compute_composition


def build_circuits(reference, family, layer, head):
    """Return the head's QK and OV circuits for row vectors, with the input norm folded in."""
    block = reference.blocks[layer]
    columns = slice(6 * head, 6 * head + 6)
    if family == "gpt2":
        centring = torch.eye(24) - 1 / 24
        q, k, v = (centring * block.ln_1.weight @ weight[:, columns] for weight in block.attn.c_attn.weight.chunk(3, 1))
        return q @ k.T, v @ block.attn.c_proj.weight[columns] @ centring
    attention, gain = block.self_attn, block.input_layernorm.weight
    k, v = (
        (projection.weight.view(2, 6, 24)[head // 2] * gain).T for projection in (attention.k_proj, attention.v_proj)
    )
    return (attention.q_proj.weight[columns] * gain).T @ k.T, v @ attention.o_proj.weight[:, columns].T


def compute_score(writer, reader):
    return float((writer @ reader).norm() / (writer.norm() * reader.norm()))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_scores_equal_frobenius_ratio_of_full_circuits(get_model_and_reference, family):
    model, reference = get_model_and_reference(family)
    qk, ov = build_circuits(reference, family, 2, 3)
    writers = [build_circuits(reference, family, layer, head)[1] for layer in (0, 1) for head in range(4)]
    expected = [[compute_score(writer, reader) for reader in (qk, qk.T, ov)] for writer in writers]
    composition = compute_composition(model, "a2.h3")
    np.testing.assert_allclose(composition.scores, expected, atol=1e-5)
    assert composition.to_frame().loc[("k", "a1.h2"), "score"] == pytest.approx(expected[6][1], abs=1e-5)


def test_baseline_equals_scores_under_full_random_rotations(get_model_and_reference):
    model, reference = get_model_and_reference("llama")
    reader, writer = build_circuits(reference, "llama", 2, 3)[0].T, build_circuits(reference, "llama", 1, 2)[1]
    rotations = torch.tensor(ortho_group.rvs(24, 1000, random_state=0)).float()
    scores = [compute_score(writer @ rotation, reader) for rotation in rotations]
    row = compute_composition(model, "a2.h3").to_frame().loc[("k", "a1.h2")]
    assert row["baseline"] == pytest.approx(np.mean(scores), abs=0.005)
    np.testing.assert_allclose(row[["baseline_low", "baseline_high"]], np.quantile(scores, [0.025, 0.975]), atol=0.015)


def test_first_layer_is_rejected(tiny_model):
    with pytest.raises(ValueError, match="No head precedes a0.h1"):
        compute_composition(tiny_model, "a0.h1")


def test_invalid_seed_is_rejected(tiny_model):
    with pytest.raises(ValueError, match="seed is 'x'"):
        compute_composition(tiny_model, "a1.h1", seed="x")


def test_induction_head_has_key_composition_with_previous_token_head(gpt2):
    composition = compute_composition(gpt2, "5.5")
    row = composition.to_frame().loc[("k", "a4.h11")]
    assert composition.scores["k"].idxmax() == "a4.h11" and row["score"] > 2 * row["baseline_high"]
