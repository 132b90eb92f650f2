"""Tests the token alignment of clean and corrupt prompts, and the corrupt spans that it infers."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_models import create_text_model, decode_positions

from circuits import PromptPair, Task
from circuits.prompts.encoding import encode_task

PROMPTS = st.lists(st.integers(3, 6), min_size=1, max_size=9)


@pytest.mark.parametrize(
    ("clean", "corrupt", "positions", "expected"),
    [
        ("saw Tom Lee and", "saw Xyz Qvw and", {"first": 1, "last": 2}, {"first": " Xyz", "last": " Qvw"}),
        ("saw a Xyz Qvw and", "saw an cow and", {"noun": (2, 10)}, {"noun": " cow"}),
        ("saw Mary and it", "saw Mary Lee and it", {"name": 1}, {"name": " Mary Lee"}),
        ("saw Mary Lee and it", "saw Mary and it", {"name": (1, 3), "next": 3}, {"name": " Mary", "next": " and"}),
        ("saw Xyz and Tom met a", "saw Tom and Xyz met it a", {"A": (1, 5), "B": 6}, {"A": " Tom", "B": " Xyz"}),
    ],
)
def test_corrupt_spans_are_inferred_from_clean_spans(clean, corrupt, positions, expected):
    model = create_text_model()
    (pair,) = encode_task(model, Task([PromptPair(clean, corrupt, "cat", positions=positions)], align_end=True))
    assert decode_positions(model, pair, "corrupt") == expected


def test_character_spans_define_positions_in_both_prompts():
    model = create_text_model()
    spans = {"A": ((4, 7), (4, 11)), "B": ((8, 15), (12, 15))}
    task = Task([PromptPair("saw Tom Ann Lee and", "saw cat dog cow and", "cat", character_spans=spans)])
    (pair,) = encode_task(model, task)
    assert decode_positions(model, pair) == {"A": " Tom", "B": " Ann Lee"}
    assert decode_positions(model, pair, "corrupt") == {"A": " cat dog", "B": " cow"}


def compute_lcs_length(first, second):
    """Return the length of the longest common subsequence of `first` and `second`."""
    table = np.zeros((len(first) + 1, len(second) + 1), dtype=int)
    for i, j in product(range(len(first)), range(len(second))):
        table[i + 1, j + 1] = table[i, j] + 1 if first[i] == second[j] else max(table[i, j + 1], table[i + 1, j])
    return table[-1, -1]


@given(prompts=st.lists(st.tuples(PROMPTS, PROMPTS), min_size=20, max_size=20))
def test_alignment_is_monotonic_and_maximizes_equal_token_matches(get_model_and_reference, prompts):
    model, _ = get_model_and_reference()
    task = Task([PromptPair(clean, corrupt, 7, 8) for clean, corrupt in prompts], align_end=True)
    for pair in encode_task(model, task):
        forward = pair.map_indices("clean", "corrupt")[: len(pair.clean)]
        backward = pair.map_indices("corrupt", "clean")[: len(pair.corrupt)]
        assert forward == sorted(forward)
        assert backward == sorted(backward)
        assert (forward[-1], backward[-1]) == (len(pair.corrupt) - 1, len(pair.clean) - 1)
        prefix_length = pair.common_prefix_length
        assert forward[:prefix_length] == backward[:prefix_length] == list(range(prefix_length))
        if len(pair.clean) != len(pair.corrupt):
            match_count = sum(pair.clean[i] == pair.corrupt[j] and backward[j] == i for i, j in enumerate(forward[:-1]))
            assert match_count == compute_lcs_length(pair.clean[:-1], pair.corrupt[:-1])
