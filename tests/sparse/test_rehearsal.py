"""Tests training on the prompts of a task."""

import planted
import pytest
import tiny
import torch
from sparse_training import TOKEN_IDS

import circuits
from circuits.sparse import objective, rehearsal, training

pytestmark = pytest.mark.slow


def test_rehearsal_retains_task_gap_or_warns():
    dense_model = planted.build_model(doubled=True)
    task = planted.build_task(64)
    held_out_task = task.split((1, 1))[1]
    ids = TOKEN_IDS[:, :6] % 8
    settings = {"rehearse": task, "rank": 2, "max_loss_increase": 3}
    model = circuits.sparsify(dense_model, ids, steps=60, learning_rate=3e-3, **settings)
    assert circuits.summarize(model, held_out_task).gap > 0.8 * circuits.summarize(dense_model, held_out_task).gap
    with pytest.warns(UserWarning, match="retains only -?0% of the gap on repeat"):
        circuits.sparsify(dense_model, ids, steps=5, **settings)


def test_head_penalty_closes_gates_and_decreases_with_gap_deficit(dense_model, monkeypatch):
    task = tiny.build_task(32)
    # Without the density penalty on text, only the rehearsal loss can close a gate.
    monkeypatch.setattr(objective, "sum_densities", lambda densities, exponent: torch.ones(len(densities)))

    def count_open_edges():
        settings = {"steps": 20, "rank": 2, "max_loss_increase": 9, "learning_rate": 1e-2}
        model = circuits.sparsify(dense_model, TOKEN_IDS, rehearse=task, **settings)
        return (circuits.activations(model, task, "pattern").clean > 0).sum().item()

    monkeypatch.setattr(training, "INITIAL_TASK_LOSS_WEIGHT", 0.0)
    adaptive_penalty_count = count_open_edges()  # this task has an immediate gap deficit, so its loss weight increases
    monkeypatch.setattr(rehearsal, "TASK_LOSS_WEIGHT_RATE", 0.0)
    constant_penalty_count = count_open_edges()
    monkeypatch.setattr(rehearsal, "HEAD_PENALTY_WEIGHT", 0.0)
    zero_penalty_count = count_open_edges()
    assert constant_penalty_count < 0.9 * zero_penalty_count
    assert constant_penalty_count < adaptive_penalty_count
