"""Tests the density, loss and task performance of the shipped GPT-2 adapters."""

import pytest
import torch

import circuits
from circuits.prompts.corpus import tokenize_windows
from circuits.prompts.tokenization import Tokenizer

pytestmark = pytest.mark.slow


def test_gpt2_sparse_matches_recorded_density_and_loss(gpt2, pretrained, public_data):
    lines = (public_data / "wikitext2_valid.txt").read_text().splitlines()
    paragraphs = [ids for ids in map(Tokenizer(gpt2).encode_text, lines) if len(ids) >= 64]
    windows = torch.tensor([[50256, *ids[:63]] for ids in paragraphs[::24]])
    result = circuits.sparsity(pretrained("gpt2-sparse"), windows, reference=gpt2)
    assert result.density == pytest.approx(0.0262, abs=2e-4)
    assert result.loss_increase == pytest.approx(0.054, abs=2e-3)


@pytest.mark.parametrize(("task_name", "pair_count"), [("ioi", 48), ("greater_than", 12)])
def test_gpt2_sparse_retains_task_gap(gpt2, pretrained, task_name, pair_count):
    """The retained gap is close to the threshold on IOI, which therefore needs more pairs."""
    task = getattr(circuits.tasks, task_name)(gpt2, pair_count)
    assert circuits.summarize(pretrained("gpt2-sparse"), task).gap >= 0.8 * circuits.summarize(gpt2, task).gap


def test_gpt2_sparse_tasks_generalizes_to_unseen_text_and_templates(gpt2, pretrained, public_data):
    model = pretrained("gpt2-sparse-tasks")
    windows = tokenize_windows(gpt2, public_data / "wikitext2_valid.txt", 64, 10**5)[::128]
    result = circuits.sparsity(model, windows, reference=gpt2)
    assert result.density < 0.08
    assert result.divergence < 0.25
    task = circuits.tasks.ioi(gpt2, 24, seed=1)
    unseen_task = task.select([pair.template not in model.sparse_card.rehearsed["ioi"] for pair in task])
    assert 0 < len(unseen_task) < len(task)
    assert circuits.summarize(model, unseen_task).gap >= 0.8 * circuits.summarize(gpt2, unseen_task).gap
