"""Tests the resolution of declared positions to token indices."""

import pytest
from text_models import decode_positions, encode_pair

import circuits
from circuits import PromptPair, Task


def test_position_indices_exclude_bos(gpt2):
    for bos in (True, False):
        positions = {"a": 1, "b": (0, 2), "c": -1}
        pair = encode_pair(gpt2, "one two three", "one two four", "x", positions=positions, bos=bos)
        assert decode_positions(gpt2, pair) == {"a": " two", "b": "one two", "c": " three"}
    with pytest.raises(ValueError, match="outside the prompt's 3 tokens"):
        encode_pair(gpt2, "one two three", "one two four", "x", positions={"a": 3})


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        ({"end": 2}, "'end' is 2"),
        ({"end": (2, 5)}, r"'end' is \(2, 5\)"),
        ({"bos": 1}, "named 'bos'"),
        ({"0": 3}, "named '0'"),
    ],
)
def test_redefinition_of_builtin_position_is_rejected(tiny_model, positions, message):
    task = Task([PromptPair([5, 6, 7, 8, 9], [5, 6, 20, 8, 9], 3, 4, positions=positions)])
    with pytest.raises(ValueError, match=message):
        circuits.logit_lens(tiny_model, task)
