"""The width and coverage of the confidence interval of each circuit member's removal cost."""

import numpy as np
import pytest
import tiny
import torch

import circuits
from circuits import PromptPair, Task
from circuits.discovery.removal_effects import RemovalLosses, estimate_removal_effects
from circuits.prompts.clusters import Clusters


def test_removal_effect_interval_is_narrow_with_two_held_out_templates(get_model_and_reference):
    model, _ = get_model_and_reference()
    pairs = []
    for index, pair in enumerate(tiny.build_task(96)):
        clean_logits, corrupt_logits = model(torch.tensor([pair.clean, pair.corrupt]))[:, -1]
        change = clean_logits - corrupt_logits
        pairs.append(PromptPair(pair.clean, pair.corrupt, change.argmax(), change.argmin(), template=index % 8))
    task = Task(pairs)
    held_out_task = task.split()[-1]
    assert len({pair.template for pair in held_out_task}) == 2
    circuit = circuits.find_circuit(model, task, method="gradient", target=0.7)
    frame = circuit.to_frame()
    member = frame["cost"].idxmax()
    row = frame.loc[member]
    with_member = circuits.evaluate(model, held_out_task, circuit)
    without_member = circuits.evaluate(model, held_out_task, circuit - [member])
    assert row["cost"] == pytest.approx(with_member.explained - without_member.explained, abs=1e-4)

    gap = (with_member.full - with_member.empty).mean()
    standard_error = (with_member.circuit - without_member.circuit).std() / len(held_out_task) ** 0.5 / gap
    assert ((frame["high"] - frame["low"]) < 0.45).all()
    assert 3 < (row["high"] - row["low"]) / standard_error < 7
    template_costs = with_member.by_template()["explained"] - without_member.by_template()["explained"]
    expected_range = [template_costs.min(), template_costs.max()]
    assert [row["template min"], row["template max"]] == pytest.approx(expected_range, abs=1e-4)


@pytest.mark.parametrize(("template_count", "template_deviation"), [(8, 0.0), (8, 0.05), (5, 0.1), (20, 0.1)])
def test_removal_effect_interval_covers_population_mean_over_templates(template_count, template_deviation):
    rng = np.random.default_rng(0)
    trial_count = 400
    true_cost = 0.3
    template_costs = true_cost + template_deviation * rng.standard_normal((trial_count, template_count))

    def sample_losses(templates):
        gaps = rng.gamma(6, 0.5, len(templates))
        losses = gaps * (template_costs[:, templates] + 0.1 * rng.standard_normal((trial_count, len(templates))))
        prompts = [(index, -1 - index) for index in range(len(gaps))]
        return RemovalLosses(losses, gaps, Clusters.from_prompts(prompts, list(map(str, templates))))

    held_out_losses = sample_losses(np.arange(32) % 2)
    sizing_losses = sample_losses(2 + np.arange(45) % (template_count - 2))
    _, low, high = estimate_removal_effects(held_out_losses, sizing_losses, 0)
    assert np.mean((low <= true_cost) & (true_cost <= high)) >= 0.92
    assert np.median(high - low) < 0.12 + 3.5 * template_deviation
