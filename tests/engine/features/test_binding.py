"""Tests the validation and dtype conversion of the `dictionaries` argument."""

import copy

import numpy as np
import pytest
import tiny
import torch
from invariance_cases import Autoencoder
from sae_lens import StandardSAE, StandardSAEConfig
from saelens_coders import TASK, CoordinateCoder, build_sae, run_without_error

import circuits

HOOK_NAME = "blocks.1.hook_resid_pre"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")


class NonAffineCoder(CoordinateCoder):
    def decode(self, features):
        return features.relu()


class BatchCentringCoder:
    def encode(self, x):
        return x - x.mean(0)

    def decode(self, features):
        return features


class BatchTopKCoder(Autoencoder):
    """Retains the `2 * token_count` largest feature activations of the batch."""

    def encode(self, activations):
        features = super().encode(activations)
        return features * (features >= features.flatten().topk(2 * len(features)).values[-1])


@pytest.mark.parametrize(
    ("build_dictionaries", "message"),
    [
        (lambda: {"r2": build_sae(HOOK_NAME)}, "Use the key r1"),
        (lambda: {"r1": torch.nn.Linear(2, 2)}, "needs encode and decode"),
        (lambda: {"r1": StandardSAE(StandardSAEConfig(d_in=7, d_sae=9))}, "trained on this model"),
        (lambda: {"r1": build_sae(HOOK_NAME, normalize_activations="layer_norm")}, "rescales each token"),
        (lambda: {"r1": NonAffineCoder()}, "a bias plus one vector"),
        (lambda: {"a1.h0": build_sae(HOOK_NAME)}, "cannot be the site"),
        (lambda: build_sae(HOOK_NAME), "must be like"),
    ],
)
def test_invalid_dictionaries_are_rejected(get_model_and_reference, build_dictionaries, message):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match=message):
        circuits.attribute(model, TASK, "feature", dictionaries=build_dictionaries())


def test_batch_centring_dictionary_is_rejected(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match="must encode each token independently"):
        run_without_error(model, "r1", BatchCentringCoder())


def test_batch_top_k_dictionary_is_rejected(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match="r1 must encode each token"):
        circuits.patch(model, tiny.build_task(), "feature", dictionaries={"r1": BatchTopKCoder()})


def test_bfloat16_sae_is_decoded_in_float32(get_model_and_reference):
    model, _ = get_model_and_reference()
    coder = build_sae(HOOK_NAME)
    coder.cfg.apply_b_dec_to_input = False
    coder.b_dec.data += 300
    coder.to(torch.bfloat16)
    expected = circuits.patch(model, TASK, "feature", dictionaries={"r1": copy.deepcopy(coder).float()}).per_prompt
    actual = circuits.patch(model, TASK, "feature", dictionaries={"r1": coder}).per_prompt
    assert coder.W_dec.dtype == torch.bfloat16
    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)
