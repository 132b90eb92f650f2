"""Tests of `completeness` and `shuffled_search` on the planted model."""

import planted
import pytest

import circuits
from circuits import PromptPair, Task


def test_completeness_detects_missing_member():
    model = planted.build_model(doubled=True)
    task = planted.build_task(32)
    complete = circuits.completeness(model, task, ["0.1", "0.3", "1.1", "1.2"], subsets=4)
    incomplete = circuits.completeness(model, task, {"first": ["0.1"], "second": ["1.1", "1.2"]}, subsets=4)
    assert complete.worst < 0.06
    assert incomplete.worst == pytest.approx(0.5, abs=0.06)
    row = incomplete.to_frame().set_index("kind").loc["first"]
    assert row["circuit"] == pytest.approx(0, abs=0.03)
    assert row["model"] == pytest.approx(0.5, abs=0.03)


def test_shuffled_search_fails_unless_labels_leak():
    model = planted.build_model()
    task = planted.build_task(64)
    assert circuits.shuffled_search(model, task, method="gradient").failed
    suffixes = [pair.clean[1:] for pair in task]
    constant_answer_task = Task(
        [PromptPair([0, *suffix], [1, *suffix], 0, 2 + index % 6) for index, suffix in enumerate(suffixes)]
    )
    assert "STILL SUCCEEDS" in repr(circuits.shuffled_search(model, constant_answer_task, method="gradient"))
