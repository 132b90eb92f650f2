"""Tests the detection of pairs that were used to compute a ranking."""

import circuits
from circuits import tasks


def test_overlap_detection_ignores_bos(gpt2):
    task = tasks.ioi(gpt2, 8)
    effects = circuits.attribute(gpt2, task, "head", steps=1)
    assert len(circuits.explained_effect(gpt2, task.replace(bos=False), effects, sizes=[1]).full) == 4
