"""Tests that edit functions, metrics and hooks are rejected if their output for one row depends on the batch."""

import numpy as np
import pytest
import tiny
import torch
from invariance_cases import VECTOR, Autoencoder

import circuits
from circuits.engine.execution.executor import BatchExecutor

NUMPY_GENERATOR = np.random.default_rng(0)
ORTHOGONAL_MATRIX = torch.linalg.qr(torch.randn(24, 24, generator=torch.Generator().manual_seed(0))).Q
DEPENDENT_EDITS = {
    "norm": lambda x, _: x + 0.5 * x.norm() * VECTOR,
    "small norm": lambda x, _: 2 * x + 1e-4 * x.norm() * VECTOR,
    "mean": lambda x, _: x.mean(0),
    "source mean": lambda x, source: x + source.mean(0),
    "quantile": lambda x, _: x.clamp(max=x.quantile(0.99)),
    "threshold": lambda x, _: torch.where(x > 20, x.mean(), x),
    "logarithm": lambda x, _: x + x.log().mean(),
    "last row": lambda x, _: torch.cat([x[:-1], x[-1:] + VECTOR]),
    "row count": lambda x, _: x + VECTOR / len(x),
    "first pair": lambda x, _, pair: x + pair[0] * VECTOR,
    "numpy noise": lambda x, _: x + torch.from_numpy(NUMPY_GENERATOR.normal(size=x.shape)),
}
INDEPENDENT_EDITS = {
    "norm": lambda x, _: x + 0.5 * x.norm(dim=-1, keepdim=True) * VECTOR.to(x),
    "in place": lambda x, source: x.add_(source.mul_(2)),
    "cancellation": lambda x, _: x - x @ ORTHOGONAL_MATRIX.to(x) @ ORTHOGONAL_MATRIX.T.to(x),
    "round trip": lambda x, _: x @ ORTHOGONAL_MATRIX.to(x) @ ORTHOGONAL_MATRIX.T.to(x),
    "top k": lambda x, _: x * (x >= x.topk(3).values[:, -1:]),
    "integer": lambda x, _: 3,
    "constant": lambda x, _: VECTOR,
    "dropout": lambda x, _: torch.nn.functional.dropout(x, 0.01),
}
DEPENDENT_METRICS = {
    "centred": lambda logits, _: logits[:, 0, 5] - logits.mean(),
    "softmax axis": lambda logits, _: logits.log_softmax(0)[:, 0, 5],
    "first pair": lambda logits, pairs: logits[:, 0, pairs[0].answers[0][0]],
    "row count": lambda logits, _: logits[:, 0, 5] / len(logits),
    "noise": lambda logits, _: logits[:, 0, 5] + torch.rand(len(logits)),
}
DEPENDENT_HOOKS = {
    "norm": lambda x, hook: x + 0.01 * x.norm() * VECTOR,
    "mean": lambda x, hook: x.mean(0).expand_as(x),
    "first row": lambda x, hook: torch.cat([x[:1] + VECTOR, x[1:]]),
    "noise": lambda x, hook: x + torch.randn_like(x),
}


@pytest.fixture
def model(get_model_and_reference):
    return get_model_and_reference()[0]


@pytest.fixture
def intervention_guard(monkeypatch):
    """Fail the test if any intervention runs."""
    monkeypatch.setattr(
        BatchExecutor, "evaluate_intervention", lambda *_: pytest.fail("An intervention ran before the rejection.")
    )


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("name", DEPENDENT_EDITS)
def test_batch_dependent_edit_is_rejected_before_execution(model, intervention_guard, name, batch_size):
    with circuits.settings(batch_size=batch_size), pytest.raises(ValueError, match="r1@end must treat each token"):
        circuits.intervene(model, tiny.build_task(), {"r1@end": DEPENDENT_EDITS[name]})


@pytest.mark.parametrize("component", ["a1.h2", "a1.h2<k>", "a1.h2<pattern>", "m1.n3", "input", "r1.f0", "r1.error"])
def test_batch_dependent_edit_is_rejected_at_each_site_type(model, component):
    edits = {component: lambda x, _: x / x.abs().max()}
    with pytest.raises(ValueError, match="must treat each token"):
        circuits.intervene(model, tiny.build_task(1), edits, dictionaries={"r1": Autoencoder()})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_batch_independent_edits_are_accepted(dtype):
    model = tiny.build_model().to(dtype)
    task = tiny.orient_pairs(model, tiny.build_task(6))
    variants = {name: {"r1": edit} for name, edit in INDEPENDENT_EDITS.items()}
    assert circuits.intervene(model, task, variants).scores.isfinite().all()


def test_random_edit_uses_torch_seed_and_differs_across_calls_variants_and_pairs(model):
    task = tiny.build_task(1).select([0, 0])
    variants = [{"r1": lambda x, _: x + torch.randn_like(x)}] * 2
    with torch.random.fork_rng():
        torch.manual_seed(0)
        first, second = (circuits.intervene(model, task, variants).scores for _ in range(2))
        torch.manual_seed(0)
        assert circuits.intervene(model, task, variants).scores.equal(first)
    assert len(torch.cat([first, second]).unique()) == 8


def test_gradient_through_edit_of_single_pair_is_preserved(model):
    task = tiny.build_task(12)
    vector = VECTOR.clone().requires_grad_()

    def steer_one_pair(x, _, pair):
        return x + (pair[:, None] == 2) * vector if (pair == 2).any() else x

    def compute_gradient(task, edit):
        return torch.autograd.grad(circuits.intervene(model, task, {"r1": edit}).scores.sum(), vector)

    actual = compute_gradient(task, steer_one_pair)
    expected = compute_gradient(task[2:3], lambda x, _: x + vector)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("name", DEPENDENT_METRICS)
def test_batch_dependent_metric_is_rejected_before_execution(model, intervention_guard, name, batch_size):
    with circuits.settings(batch_size=batch_size), pytest.raises(ValueError, match="must score each prompt"):
        circuits.patch(model, tiny.build_task(metric=DEPENDENT_METRICS[name]))


def test_metric_may_squeeze_single_prompt_batch(model):
    task = tiny.build_task(metric=lambda logits, _: logits[..., 5].squeeze())
    with circuits.settings(batch_size=1):
        actual = circuits.summarize(model, task).clean
    np.testing.assert_allclose(actual, circuits.summarize(model, task).clean, atol=1e-5, equal_nan=False)


@pytest.mark.transformer_lens
@pytest.mark.parametrize("name", DEPENDENT_HOOKS)
@pytest.mark.parametrize("run_method", [lambda model: circuits.patch(model, tiny.build_task()), circuits.head_roles])
def test_batch_dependent_hook_is_rejected(name, run_method):
    model = tiny.build_model()
    model.add_hook("blocks.1.hook_resid_pre", DEPENDENT_HOOKS[name])
    with circuits.settings(batch_size=1), pytest.raises(ValueError, match="must treat each prompt"):
        run_method(model)
