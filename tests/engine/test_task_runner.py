"""Tests `TaskRunner` in reduced precision."""

import numpy as np
import pytest
import tiny
import torch
import transformers

import circuits
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import ActivationSource, Scope, TaskRunner, allow_low_precision, build_bridge
from circuits.nn.low_precision import has_fast_bfloat16


@pytest.mark.filterwarnings("ignore:.*AT CHANCE")
def test_bfloat16_error_is_within_reported_noise_floor(backend):
    model = tiny.build_model()
    task = tiny.orient_pairs(model, tiny.build_task(12))
    expected = circuits.patch(model, task)
    actual = circuits.patch(tiny.build_model().to(torch.bfloat16), task)
    assert 0 < np.abs(actual.values - expected.values).max() < 3 * actual.provenance.noise_floor < 1
    assert "Rounding" in repr(actual)


@pytest.mark.skipif(not has_fast_bfloat16(torch.device("cpu")), reason="requires a CPU with bfloat16 matmul")
@pytest.mark.parametrize("level", ["head", "edge"])
def test_low_precision_approximates_gradients_and_preserves_exact_metric_values(level):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=tiny.VOCAB_SIZE, n_embd=256, n_layer=2, n_head=4, n_positions=tiny.CONTEXT_LENGTH
    )
    model = transformers.GPT2LMHeadModel(config)
    model.lm_head.weight.data += model.transformer.ln_f.bias.data.fill_(0.5)  # shifts all logits to about 64
    runner = TaskRunner(build_bridge(model, "wide"), tiny.build_task(4).replace(metric="logprob"))
    scorer = CircuitScorer(runner, Scope(level))
    pair_indices = [0, 1, 2, 3]
    subset = np.arange(len(scorer.members))[1::2]

    def compute_gradient():
        weights = torch.full((1, len(scorer.members)), 0.5, requires_grad=True)
        keep_mask = scorer.masks.scatter_weights(weights)
        intervention = scorer.masks.build_intervention(keep_mask, ActivationSource.CORRUPT, None)
        return runner.compute_gradient(
            intervention, weights, pair_indices, pair_indices, lambda output, _: runner.compute_metric(output)
        )

    expected_gradient = compute_gradient()
    expected_values = scorer.evaluate_subsets([subset])
    with allow_low_precision():
        assert 0 < (compute_gradient() - expected_gradient).norm() < 0.03 * expected_gradient.norm()
        assert (scorer.evaluate_subsets([subset]) == expected_values).all()
        assert 0 < np.abs(scorer.evaluate_subsets([subset], low_precision=True) - expected_values).max() < 0.02
