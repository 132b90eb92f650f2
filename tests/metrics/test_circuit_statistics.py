"""Tests explained effect, per-prompt error and KL divergence against known values, on arrays and tensors."""

import numpy as np
import pytest
import torch

from circuits.metrics import circuit_statistics as statistics

FULL = [4.0, 2.0]
EMPTY = [1.0, 1.0]
CIRCUITS = [[5.0, 1.0], [2.0, 1.0]]  # the errors of the first circuit cancel in the mean


@pytest.fixture(params=[np.array, torch.tensor], ids=["numpy", "torch"])
def to_array(request):
    return request.param


@pytest.mark.parametrize("sign", [1, -1])
def test_statistics_match_known_values_for_either_gap_sign(to_array, sign):
    values = [sign * to_array(value) for value in (CIRCUITS, FULL, EMPTY)]
    assert statistics.compute_explained_effect(*values).tolist() == [1, 0.25]
    assert statistics.compute_prompt_error(*values).tolist() == [0.5, 0.75]
    assert statistics.compute_pair_errors(*values).tolist() == [[0.5, 0.5], [1, 0.5]]


def test_weighted_statistics_match_known_values(to_array):
    weights = [[0.5, 0.5], [0.0, 1.0], [1.0, 0.0]]
    values = [to_array(value) for value in (CIRCUITS, FULL, EMPTY, weights)]
    explained = statistics.compute_weighted_explained_effect(*values)
    errors = statistics.compute_weighted_prompt_error(*values)
    np.testing.assert_allclose(explained.tolist(), [[1, 0.25], [0, 0], [4 / 3, 1 / 3]], rtol=1e-6)
    np.testing.assert_allclose(errors.tolist(), [[0.5, 0.75], [1, 1], [1 / 3, 2 / 3]], rtol=1e-6)


def test_kl_divergence_is_weighted_by_reference_distribution(to_array):
    reference = to_array(np.log([0.5, 0.5]))
    logprobs = to_array(np.log([[0.5, 0.5], [0.9, 0.1]]))
    assert statistics.compute_kl_divergence(reference, logprobs).tolist() == pytest.approx([0, np.log(5 / 3)])


def test_statistics_propagate_gradients():
    circuit = torch.tensor(CIRCUITS[0], requires_grad=True)
    values = circuit, torch.tensor(FULL), torch.tensor(EMPTY)
    assert torch.autograd.grad(statistics.compute_explained_effect(*values), circuit)[0].tolist() == [0.25, 0.25]
    assert torch.autograd.grad(statistics.compute_prompt_error(*values), circuit)[0].tolist() == [0.25, -0.25]


def test_statistics_do_not_read_tensor_values_on_host():
    """Tensors on the meta device have no data, so any host read raises."""
    circuit = torch.empty(3, 2, device="meta")
    full = torch.empty(2, device="meta")
    assert statistics.compute_explained_effect(circuit, full, full).shape == (3,)
    assert statistics.compute_prompt_error(circuit, full, full).shape == (3,)
    assert statistics.compute_kl_divergence(full, circuit).shape == (3,)
