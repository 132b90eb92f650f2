"""Test the check that component outputs sum to the residual stream, in half precision."""

import numpy as np
import pytest
import tiny
from model_fixtures import build_two_layer_model

import circuits
from circuits.model_dimensions import ModelDimensions
from circuits.models.bridges import build_bridge

pytestmark = pytest.mark.transformer_lens


@pytest.fixture
def bfloat16_llama():
    return build_bridge(tiny.build_hugging_face_model("llama").bfloat16(), "half")


@pytest.mark.parametrize("family", ["gemma3", "olmo3", "granite"])
def test_full_edge_circuit_is_faithful_in_bfloat16_with_post_norm_or_residual_scale(family):
    model = build_bridge(build_two_layer_model(family).bfloat16(), family)
    task = tiny.orient_pairs(model, tiny.build_task(6))
    result = circuits.evaluate(model, task, ModelDimensions.from_model(model).edges)
    assert result.explained == pytest.approx(1, abs=0.1)


def test_non_additive_residual_is_rejected_in_bfloat16(bfloat16_llama):
    bfloat16_llama.add_hook("blocks.1.hook_resid_post", lambda resid, hook: resid * 1.05)
    with pytest.raises(ValueError, match="do not add up"):
        circuits.attribute(bfloat16_llama, tiny.build_task(3))


def test_additive_residual_is_accepted_in_bfloat16(bfloat16_llama):
    with circuits.settings(hooks=True):
        assert np.isfinite(circuits.attribute(bfloat16_llama, tiny.build_task(3)).values).all()
