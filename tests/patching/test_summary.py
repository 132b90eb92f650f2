"""Tests of the chance accuracy and the `can_do` criterion of `Summary`."""

from dataclasses import replace

import numpy as np
import pytest
import tiny

import circuits
from circuits import PromptPair, Task


def test_select_recomputes_chance_accuracy(get_model_and_reference):
    model, _ = get_model_and_reference()
    wrong_answers = [4], [4, 5], [4, 5, 6, 7, 8]
    task = Task([PromptPair([9, 10 + index], [9, 20 + index], 3, wrong) for index, wrong in enumerate(wrong_answers)])
    summary = circuits.summarize(model, task)
    assert [summary.select([index]).chance for index in range(3)] == pytest.approx([1 / 2, 1 / 3, 1 / 6])
    summary_without_chances = replace(summary, pair_chances=())
    assert summary_without_chances.select([1, 2]).chance == pytest.approx(1 / 4)


def test_can_do_property_requires_significant_gap_in_t_test(get_model_and_reference):
    model, _ = get_model_and_reference()
    summary = replace(circuits.summarize(model, tiny.build_task(4)), correct=np.ones(4), corrupt=np.zeros(4))
    assert not replace(summary, clean=np.array([0.2, 0.4, 1.4, 2.0])).can_do  # t = 2.4, and the critical value is 3.2
    assert replace(summary, clean=np.array([0.8, 0.9, 1.1, 1.2])).can_do
