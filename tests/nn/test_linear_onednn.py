"""Tests the oneDNN matmul against torch's default implementation."""

import pytest
import torch

from circuits.nn import linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "slice"])
def test_onednn_linear_matches_torch_linear(monkeypatch, layout):
    monkeypatch.setattr(linear, "USE_ONEDNN", True)  # also on CPUs that would not select it
    generator = torch.Generator().manual_seed(0)
    storage, inputs, bias = (torch.randn(shape, generator=generator) for shape in ((300, 600), (7, 300), (300,)))
    contiguous = storage[:, :300].contiguous()
    weight = {"contiguous": contiguous, "transposed": contiguous.T, "slice": storage.T[:300]}[layout]
    inputs.requires_grad_()
    actual = linear.apply_linear(inputs, weight, bias)
    expected = torch.nn.functional.linear(inputs, weight, bias)
    assert "OneDNN" in type(actual.grad_fn).__name__
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    (actual_gradient,) = torch.autograd.grad(actual.sin().sum(), inputs)
    (expected_gradient,) = torch.autograd.grad(expected.sin().sum(), inputs)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-2, rtol=1e-4)
