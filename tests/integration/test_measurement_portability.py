"""Tests unpaired tasks and internal metrics on a simulated GPU, in half precision, and on unusual architectures."""

import numpy as np
import pytest
import tiny
import torch
from assertions import assert_close
from heterogeneous_models import build_heterogeneous_model
from mask_learning_runs import build_scorer, learn_mask_logits
from reference_measurements import build_text_task

import circuits
from circuits import ActivationMetric, AttentionMetric
from circuits.engine import ActivationSource, Intervention, Replacement, build_bridge, build_node_masks, get_task_runner

pytest_plugins = ["fake_gpu"]
pytestmark = pytest.mark.filterwarnings("ignore:The means are over|The gap between|The clean prompts|The full model")

ATTENTION = AttentionMetric("a1.h2", "end", "span")
PROJECTION = ActivationMetric("a1.h1@span", torch.linspace(-1, 2, 24))


def run_measurements(model):
    task = build_text_task(3)
    means = circuits.compute_means(model, build_text_task(3, seed=1))
    return [
        circuits.patch(model, task, "mlp").per_prompt,
        circuits.patch(model, task.replace(metric=PROJECTION), "mlp", ablation="resample").per_prompt,
        circuits.attribute(model, task.replace(metric=ATTENTION), ablation=means).per_prompt,
        circuits.evaluate(model, task, ["a1.h2"], ablation="zero").divergences,
    ]


@pytest.mark.slow
def test_fake_gpu_matches_cpu(fake_gpu):
    actual = run_measurements(fake_gpu.move_model(tiny.build_model("llama")))
    for actual_values, expected_values in zip(actual, run_measurements(tiny.build_model("llama")), strict=True):
        assert_close(actual_values, expected_values)


@pytest.mark.slow
def test_learning_step_with_internal_metric_is_captured(fake_gpu):
    scorer = build_scorer(fake_gpu.move_model(tiny.build_model()), "head", 4, (), ATTENTION)
    assert np.isfinite(learn_mask_logits(scorer, (0, None))).all()
    assert [graph.replay_count for graph in fake_gpu.graphs] == [7]


def test_bfloat16_approximates_float32(get_model_and_reference):
    actual = run_measurements(tiny.build_model("llama").to(torch.bfloat16))
    for values, expected in zip(actual, run_measurements(get_model_and_reference("llama")[0]), strict=True):
        assert np.linalg.norm(values - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-shared"])
def test_stopped_pass_equals_complete_pass(family):
    """Linear attention and shared keys constrain which tokens and layers a stopped pass can skip."""
    is_tiny = family in tiny.CONFIGS
    model = tiny.build_model(family) if is_tiny else build_bridge(build_heterogeneous_model(family), family)
    dimensions = get_task_runner(model, tiny.build_task(3)).dimensions
    layer = dimensions.get_layers_with_site("head")[-1]
    metrics = [
        AttentionMetric((layer, 1), "span", 0),
        ActivationMetric(f"r{layer}@word", torch.ones(dimensions.d_model)),
        ActivationMetric(f"m{layer}.n1@span"),
    ]
    components = [*dimensions.list_components("mlp"), *dimensions.list_components("attn")]
    for metric in metrics:
        runner = get_task_runner(model, tiny.build_task(3, metric=metric))
        masks = build_node_masks(dimensions, [[component] for component in components], runner.get_position_groups([]))
        intervention = Intervention(ActivationSource.CLEAN, (Replacement(masks, ActivationSource.CORRUPT),))
        expected = runner.run_intervention(intervention, runner.compute_metric)
        assert np.ptp(expected, axis=0).max() > 1e-3
        assert_close(runner.run_intervention(intervention), expected)
