"""Tests that faithfulness intervals account for duplicate pairs and for templates."""

import numpy as np
import planted
import pytest
from circuit_tasks import build_oriented_task

import circuits
from circuits import PromptPair, Task
from circuits.prompts.clusters import Clusters
from circuits.results.statistics import compute_ratio_interval


def test_duplicate_pairs_count_as_one_sampling_unit():
    model = planted.build_model(opposition=0.3)
    task = planted.build_task(3)
    task = task.replace(pairs=list(task) * 8)
    with pytest.raises(ValueError, match=r"24 pairs \(3 distinct\) are too few"):
        circuits.find_circuit(model, task)
    faithfulness = circuits.evaluate(model, task, planted.HEADS)
    assert np.isnan(faithfulness.low)
    assert "3 independent" in repr(faithfulness)
    assert "too few distinct pairs" in repr(faithfulness)


def test_duplicate_and_swapped_pairs_do_not_reduce_interval_width(tiny_model):
    task = build_oriented_task(tiny_model, 10)
    columns = ["effect", "low", "high"]
    expected = circuits.patch(tiny_model, task).to_frame()[columns]
    actual = circuits.patch(tiny_model, task.replace(pairs=list(task) * 5)).to_frame()[columns]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    mirrored_pairs = [PromptPair(pair.corrupt, pair.clean, pair.wrong, pair.answer) for pair in task]
    faithfulness = circuits.evaluate(tiny_model, task.replace(pairs=[*task, *mirrored_pairs]), ["0.1"])
    assert "20 given pairs (10 independent)" in repr(faithfulness)


@pytest.mark.slow
@pytest.mark.parametrize(("template_count", "pair_count"), [(20, 128), (20, 400), (5, 128), (5, 400), (2, 128)])
def test_held_out_interval_has_nominal_coverage(template_count, pair_count):
    """The synthetic metric values vary by template, like those of IOI. benchmarks/intervals.py uses real values."""
    rng = np.random.default_rng(0)
    template_means = np.linspace(0.2, 1.2, template_count) ** 2
    task = Task(
        [PromptPair([index, 1], [index, 2], 3, 4, template=index % template_count) for index in range(pair_count)]
    )
    is_covered = []
    for seed in range(800 if pair_count < 200 else 200):
        held_out = task.split(seed=seed)[-1]
        templates = [pair.template for pair in held_out]
        gaps = rng.gamma(6, 0.5, len(held_out))
        changes = gaps * (template_means[list(map(int, templates))] + 0.3 * rng.standard_normal(len(held_out)))
        clusters = Clusters.from_prompts([(pair.clean, pair.corrupt) for pair in held_out], templates)
        clusters = clusters.with_template_resampling(held_out.held_out_templates)
        low, high = compute_ratio_interval(changes[None], gaps, seed, clusters)
        is_covered.append(low[0] <= template_means.mean() <= high[0])
    assert np.mean(is_covered) >= 0.93


def test_per_template_range_is_reported_and_within_interval(tiny_model):
    task = build_oriented_task(tiny_model, 48)
    pairs = [
        PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong, template=index % 4)
        for index, pair in enumerate(task)
    ]
    held_out = task.replace(pairs=pairs).split()[-1]
    heads = ["0.1", "1.2", "2.0"]
    faithfulness = circuits.evaluate(tiny_model, held_out, heads)
    explained = faithfulness.by_template()["explained"]
    assert len(explained) == 2
    assert f"ranges from {explained.min():.2f} to {explained.max():.2f}" in repr(faithfulness)
    template_task = held_out.select([pair.template == explained.index[0] for pair in held_out])
    assert explained.iloc[0] == pytest.approx(circuits.evaluate(tiny_model, template_task, heads).explained, abs=1e-4)
    assert faithfulness.low < explained.min()
    assert explained.max() < faithfulness.high
