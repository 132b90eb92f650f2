"""Test rotary embeddings whose tables depend on the sequence length."""

import numpy as np
import tiny
import transformers
from model_fixtures import MULTI_HEAD_SIZES

import circuits
from circuits import PromptPair, Task
from circuits.models.bridges import build_bridge


def test_longrope_effects_are_independent_of_batch_size():
    rope_parameters = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "factor": 4.0,
        "short_factor": [1.0] * 4,
        "long_factor": [9.0] * 4,
        "original_max_position_embeddings": 6,
    }
    config = transformers.LlamaConfig(**MULTI_HEAD_SIZES, rope_parameters=rope_parameters)
    model = build_bridge(tiny.randomise_weights(transformers.LlamaForCausalLM(config), 0), "longrope")
    clean = [5, 6, 7, 8, 9, 10, 11, 12]
    task = Task([PromptPair(clean, [5, *range(20, 20 + length), 12], 3, 4) for length in (3, 6)], align_end=True)
    expected = circuits.patch(model, task).per_prompt
    with circuits.settings(batch_size=1):
        np.testing.assert_allclose(circuits.patch(model, task).per_prompt, expected, atol=1e-4)
