"""Tests the validation of token lengths, token ids and answers when a task is encoded."""

import pytest
import tiny

import circuits
from circuits import PromptPair, Task


def test_unequal_length_pairs_are_reported_by_index_and_dropped_by_task_aligned(gpt2):
    equal_pair, unequal_pair = (
        PromptPair("At the store, John gave", f"At the store, {name} gave", "it", "up") for name in ("Tom", "Siobhan")
    )
    task = Task([equal_pair, unequal_pair, equal_pair, unequal_pair])
    with pytest.raises(ValueError, match=r"(?s)pair 1.*\| John\|.*\| Si\|ob\|han\|.*pair 3.*task.aligned"):
        circuits.patch(gpt2, task)
    assert task.aligned(gpt2).pairs == (equal_pair, equal_pair)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3, 53], [3, 4], 5, 6), "Token id 53 is outside"),
        (([3, 5], [3, 4], -1, 6), "Token id -1 is outside"),
        (([3] * 41, [4] * 41, 5, 6), "context is 40"),
        (([3] * 40, [4] * 40, [[5, 6]], 7), "context is 40"),
        (("text", "more", 5, 6), "no tokenizer"),
        (([3], [4], 5, [5, 6]), "both a correct and a wrong"),
        (([3], [4], 5), "needs one"),
    ],
)
def test_invalid_pair_error_includes_pair_index(tiny_model, arguments, message):
    with pytest.raises(ValueError, match=f"pair 1: .*{message}"):
        circuits.patch(tiny_model, Task([tiny.build_task()[0], PromptPair(*arguments)]))
