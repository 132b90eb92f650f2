"""Tests the circuit error of mined pairs."""

import pytest
import torch

from circuits.sparse import counterfactuals


def test_circuit_error_equals_summed_effect_of_excluded_heads(monkeypatch):
    """The stub metric is additive in the heads, so the top-ranked heads are those with the largest `effects`."""
    effects = torch.tensor([[0.1, 0.6, 0.05, 0.25], [0.5, 0.1, 0.4, 0.0]])
    teacher_logprobs = torch.tensor([[[3.0, 0.0]] * 2, [[0.0, 3.0]] * 2]).log_softmax(-1)
    clean_logprobs, corrupt_logprobs = teacher_logprobs

    def run_patched(patch):
        retained_effect = (torch.cat(patch.keep_masks, 1) * effects).sum(1, keepdim=True)
        return corrupt_logprobs + retained_effect * (clean_logprobs - corrupt_logprobs)

    monkeypatch.setattr(counterfactuals, "CIRCUIT_FRACTIONS", (0.25, 0.5))
    metric = counterfactuals.PairMetric(teacher_logprobs)
    head_outputs = [torch.zeros(2, 1, 2, 1)] * 2
    uniform = torch.tensor([[0.5, 0.0], [0.5, 1.0]])  # selects circuit sizes 1 and 2
    errors = counterfactuals.compute_circuit_errors(metric, run_patched, corrupt_logprobs, head_outputs, uniform)
    assert errors.tolist() == pytest.approx([0.4, 0.1], abs=1e-6)
