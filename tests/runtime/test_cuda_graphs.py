"""Tests which mask-learning steps are captured as CUDA graphs, and that replay matches eager execution."""

import numpy as np
import pytest
import tiny
from heterogeneous_models import build_heterogeneous_model
from mask_learning_runs import build_scorer, learn_mask_logits

import circuits
from circuits.engine import build_bridge

pytest_plugins = ["fake_gpu"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "level", "positions", "metric"),
    [
        ("gpt2", "head", (), "logit_diff"),
        ("gpt2", "edge", ("end", "other"), "prob_diff"),
        ("llama", "edge", (), "logit_margin"),
        ("gemma2", "node", ("end", "other"), "kl"),
        ("pythia", "neuron", (), "logprob"),
        ("gemma4-shared", "head", (), "logit_diff"),
        ("olmo2", "link", ("end", "other"), "logit_diff"),
    ],
)
def test_replayed_steps_match_eager_steps(fake_gpu, family, level, positions, metric):
    """The simulated capture also asserts that a step has no synchronisation and no host-to-device copy."""
    is_tiny = family in tiny.CONFIGS
    model = tiny.build_model(family) if is_tiny else build_bridge(build_heterogeneous_model(family), family)
    scorer = build_scorer(fake_gpu.move_model(model), level, 4, positions, metric)
    actual = learn_mask_logits(scorer, (0, None))
    assert [graph.replay_count for graph in fake_gpu.graphs] == [7]  # the first of 8 steps is eager

    scorer.runner.runtime.is_capturable = False
    expected = learn_mask_logits(scorer, (0, None))
    assert len(fake_gpu.graphs) == 1
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    initial_logits = -np.log(np.arange(1, actual.size + 1))
    assert np.abs(actual - initial_logits).max() > 0.1


@pytest.mark.parametrize("cause", ["experts", "metric function", "hooks", "batch_size"])
def test_steps_that_may_synchronize_or_record_are_not_captured(fake_gpu, cause):
    model = fake_gpu.move_model(tiny.build_model("mixtral" if cause == "experts" else "gpt2"))
    model.original_model.config._experts_implementation = "eager"
    metric = (lambda logits, _: logits[:, 0, 5]) if cause == "metric function" else "logit_diff"
    with circuits.settings(hooks=cause == "hooks", batch_size=9 if cause == "batch_size" else None):
        logits = learn_mask_logits(build_scorer(model, "head", 4, metric=metric), (0, None))
    assert np.isfinite(logits).all()
    assert not fake_gpu.graphs
