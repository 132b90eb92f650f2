"""`compute_head_tables` against the Hugging Face model on single tokens."""

import numpy as np
import pytest
import tiny
import torch

from circuits import compute_composition, compute_head_tables

pytest_plugins = ["fake_gpu"]

WORDS = [5, 9, 30, 41, 12]
TARGETS = [9, 17, 8]


def record_layer(reference, layer, resid):
    """Return the activations of a one-token run whose input to `layer` is `resid`. Position 0 has no rotation."""
    return reference.run_with_cache([3], lambda *args: resid[None] if args[:2] == ("resid", layer) else None)[1]


def compute_extended_embedding(reference, token_id):
    return reference.run_with_cache([token_id], lambda site, _, x: 0 * x if site == "attn" else None)[1]["resid", 1][0]


@pytest.mark.parametrize(
    ("family", "key_through", "backend"),
    [("llama", None, "fast"), ("qwen3", "a1.h1", "hooks"), ("olmo2", "a1.h1", "fast")],
    indirect=["backend"],
)
def test_tables_equal_reference_scores_and_logits(get_model_and_reference, backend, family, key_through):
    model, reference = get_model_and_reference(family)
    tables = compute_head_tables(model, "a2.h3", WORDS, targets=TARGETS, key_through=key_through)
    words, targets = (torch.stack([compute_extended_embedding(reference, i) for i in ids]) for ids in (WORDS, TARGETS))
    normalised = words if family == "olmo2" else words / words.square().mean(1, keepdim=True).sqrt()
    key_inputs = words if key_through is None else reference.compute_value_map(1, 1, normalised)[0]
    queries, keys = (
        torch.stack([record_layer(reference, 2, resid)[site, 2][0, 3] for resid in inputs])
        for site, inputs in (("q", targets), ("k", key_inputs))
    )
    np.testing.assert_allclose(tables.qk, queries @ keys.T / keys.shape[1] ** 0.5, atol=1e-4)
    logits = reference.compute_value_map(2, 3, normalised)[1]
    np.testing.assert_allclose(tables.ov, (logits - logits.mean(1, keepdim=True))[:, TARGETS], atol=1e-4)
    assert tables.to_frame().loc[("30", "17")].tolist() == [tables.qk.loc["17", "30"], tables.ov.loc["30", "17"]]


def test_qk_table_of_embeddings_excludes_biases(get_model_and_reference):
    model, reference = get_model_and_reference("gpt2")
    embeddings = reference.hf_model.get_input_embeddings().weight[WORDS]
    zero_run = record_layer(reference, 1, torch.zeros(24))
    queries, keys = (
        torch.stack([(record_layer(reference, 1, resid)[site, 1] - zero_run[site, 1])[0, 2] for resid in embeddings])
        for site in "qk"
    )
    actual = compute_head_tables(model, "a1.h2", np.array(WORDS), first_mlp=False).qk
    np.testing.assert_allclose(actual, queries @ keys.T / 6**0.5, atol=1e-4)


def test_weight_analyses_support_half_precision_and_devices(fake_gpu):
    def compute_values(model):
        tables = compute_head_tables(model, "a2.h3", WORDS, key_through="a0.h0")
        return np.concatenate([tables.scores, tables.logits, compute_composition(model, "a2.h3").values], axis=None)

    expected = compute_values(tiny.build_model())
    np.testing.assert_allclose(
        compute_values(fake_gpu.move_model(tiny.build_model(), is_sharded=True)), expected, atol=1e-4
    )
    np.testing.assert_allclose(compute_values(tiny.build_model().to(torch.bfloat16)), expected, atol=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"words": "w3"}, "must be a list"),
        ({"words": []}, "words is empty"),
        ({"words": range(10**9)}, "words is too long"),
        ({"words": ["w3 w4"]}, "which has 2 tokens"),
        ({"targets": [53]}, "targets contains 53"),
        ({"key_through": "a1.h0"}, "must be in an earlier layer"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        compute_head_tables(tiny.attach_word_tokenizer(tiny.build_model()), "a1.h2", **{"words": ["w3"]} | arguments)


def test_induction_head_matches_and_copies_words_through_previous_token_head(gpt2):
    words = ["Paris", "apple", "river", "seven", "Mary", "blue", "doctor", "window"]
    tables = compute_head_tables(gpt2, "5.5", words, key_through="4.11")
    assert tables.qk.idxmax(axis=1).tolist() == [f" {word}" for word in words]
