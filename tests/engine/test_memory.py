"""Tests that allocations stay within the memory budget, and that oversized requests are rejected early."""

from functools import partial

import numpy as np
import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

import circuits
from circuits import PromptPair, Task
from circuits.engine import memory
from circuits.runtime import devices


class AllocationTracker(TorchFunctionMode):
    """Tracks the largest storage that a torch function returns, in float32 elements."""

    max_element_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.max_element_count = max(self.max_element_count, result.untyped_storage().nbytes() // 4)
        return result


@pytest.mark.slow
@pytest.mark.parametrize(
    "method", [circuits.summarize, partial(circuits.attribute, level="head", steps=1)], ids=["summarize", "attribute"]
)
def test_logits_for_many_answers_do_not_exceed_memory_budget(backend, method):
    model = tiny.build_toy_model(d_vocab=50_000, n_layers=1)
    answers = [[token_id, 7] for token_id in range(1000)]
    wrong_answers = [[token_id, 8] for token_id in range(1000, 2000)]
    with AllocationTracker() as tracker:
        method(model, Task([PromptPair([3, 4], [3, 5], answers, wrong_answers)]))
    assert tracker.max_element_count < 2**25  # unchunked logits would have 2**27.6 elements


def test_chunked_logits_equal_unchunked_logits(get_model_and_reference, backend, monkeypatch):
    model, _ = get_model_and_reference()
    task = tiny.build_task(4, answer_lengths=(1, 3))

    def compute_effects():
        return [circuits.patch(model, task).per_prompt, circuits.attribute(model, task, "head").per_prompt]

    expected = compute_effects()
    monkeypatch.setattr("circuits.metrics.model_output.MAX_LOGITS_PER_CHUNK", 3 * tiny.VOCAB_SIZE)
    monkeypatch.setattr("circuits.engine.backends.hooks.MAX_EAGER_LOGITS", 0)
    circuits.clear_cache()
    np.testing.assert_allclose(compute_effects(), expected, atol=1e-4, rtol=1e-4)


def test_allocation_exceeding_free_memory_is_rejected_with_size_estimate(monkeypatch):
    model = tiny.build_model()
    monkeypatch.setattr(memory, "DEFAULT_CPU_BUDGET", 0)
    monkeypatch.setattr(devices, "get_free_bytes", lambda device: 10)
    with pytest.raises(ValueError, match="needs about .* GB, and .* GB are free"):
        circuits.patch(model, tiny.build_task())


def test_sweep_above_effect_count_limit_is_rejected():
    model = tiny.build_toy_model(d_mlp=3072, n_layers=4, n_ctx=300)
    task = Task([PromptPair([3] * 300, [4] * 300, 5, 6)])
    with pytest.raises(ValueError, match="3,686,400 effects, and the limit is"):
        circuits.patch(model, task, "neuron", by_position=True)
