"""Test that a copied bridge is equivalent to the original."""

import numpy as np
import pytest
import tiny
import torch
from model_fixtures import build_two_layer_model

import circuits
from circuits.models.bridges import build_bridge

pytestmark = pytest.mark.transformer_lens


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek"])
def test_model_copy_preserves_router_bias_buffer(family):
    module = build_two_layer_model(family)
    for name, buffer in module.named_buffers():
        if "correction_bias" in name:
            buffer.copy_(torch.tensor([3.0, -3.0, 2.0, -2.0]))
    model = build_bridge(module, family)
    ids = torch.arange(3, 11)[None]
    torch.testing.assert_close(circuits.add_gates(model, gate="weight", bias=np.inf)(ids), model(ids))


def test_model_copy_with_different_logits_is_rejected():
    model = tiny.build_model()
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z / 2)
    with pytest.raises(ValueError, match="copy of this model is not equivalent"):
        circuits.add_gates(model)
