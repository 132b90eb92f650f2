"""Test that calls restore the model's state and the global state, including after interrupts and across threads."""

import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import plotly.io
import pytest
import tiny
import torch

import circuits
from circuits.models.introspection import list_modules

pytestmark = pytest.mark.transformer_lens


def capture_state(model):
    """Return the modes, hooks, gradients and config of `model`, and the global random, autograd and plotly state."""
    return (
        [
            (module.training, list(module._forward_hooks), len(getattr(module, "fwd_hooks", ())))
            for module in list_modules(model)
        ],
        [(weight.requires_grad, weight.grad) for weight in model.parameters()],
        repr(vars(model.cfg)),
        torch.is_grad_enabled(),
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        plotly.io.templates.default,
    )


@pytest.mark.parametrize("interrupted_call", [None, 3, 12])
def test_model_and_global_state_are_restored(backend, interrupted_call):
    model = tiny.build_model().train()
    call_count = 0

    def compute_metric(logits, pairs):
        nonlocal call_count
        call_count += 1
        if call_count == interrupted_call:
            raise KeyboardInterrupt
        return logits[:, -1, 5]

    def run_analyses():
        task = tiny.build_task(metric=compute_metric)
        circuits.attribute(model, task).plot()
        return circuits.patch(model, task).values

    model(torch.tensor([[3, 4]]))  # transformers registers internal hooks on the first forward pass
    expected_state = capture_state(model)
    if interrupted_call:
        with pytest.raises(KeyboardInterrupt):
            for _ in range(10):
                run_analyses()
    actual = run_analyses()
    assert capture_state(model) == expected_state
    expected = circuits.patch(model.eval(), tiny.build_task(metric=compute_metric)).values
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_interrupt_during_edge_forward_pass_restores_state():
    model = tiny.build_model()
    edge_pass_count = 0

    def interrupt_second_edge_pass(value, hook):
        nonlocal edge_pass_count
        edge_pass_count += model.cfg.use_split_qkv_input
        if edge_pass_count == 2:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.attn.hook_z", interrupt_second_edge_pass)
    model(torch.tensor([[3, 4]]))
    expected_state = capture_state(model)
    with pytest.raises(KeyboardInterrupt):
        circuits.attribute(model, tiny.build_task())
    assert capture_state(model) == expected_state


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_attribution_is_independent_of_caller_grad_mode(backend, grad_mode):
    model = tiny.build_model()
    task = tiny.build_task()
    with grad_mode():
        circuits.patch(model, task)
        actual = circuits.attribute(model, task).values
        assert not torch.is_grad_enabled()
    np.testing.assert_allclose(actual, circuits.attribute(tiny.build_model(), task).values, atol=1e-5)


def test_concurrent_sweeps_on_one_model_match_sequential_sweeps(backend):
    model = tiny.build_model()
    tasks = [tiny.build_task(3, seed) for seed in (0, 0, 1, 2)]

    def run_sweep(task):
        with circuits.settings(hooks=backend == "hooks"):
            return circuits.patch(model, task).per_prompt

    with ThreadPoolExecutor(4) as executor:
        concurrent_results = list(executor.map(run_sweep, tasks * 2))
    sequential_results = list(map(run_sweep, tasks))
    for actual, expected in zip(concurrent_results, sequential_results * 2, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


def test_deleted_model_is_garbage_collected():
    model = tiny.build_model("llama")
    circuits.patch(model, tiny.build_task())
    embedding_reference = weakref.ref(model.embed.original_component)
    del model
    gc.collect()
    gc.collect()
    assert embedding_reference() is None
