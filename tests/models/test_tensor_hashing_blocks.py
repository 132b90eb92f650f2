"""Tests the block hashes that reduce a tensor on its device before it is fingerprinted."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from circuits.models import tensor_hashing

ELEMENT_COUNT = 2**15 + 5
INDICES = st.integers(0, ELEMENT_COUNT - 1)


@given(first_index=INDICES, second_index=INDICES, operation=st.sampled_from(["negate", "halve", "swap"]))
def test_block_hashes_detect_element_changes(first_index, second_index, operation):
    weight = torch.arange(1.0, ELEMENT_COUNT + 1)
    original_hashes = tensor_hashing._compute_block_hashes(weight).clone()
    indices = list({first_index, second_index})
    new_values = {"negate": -weight[indices], "halve": weight[indices] / 2, "swap": weight[indices[::-1]]}
    weight[indices] = new_values[operation]
    is_unchanged = operation == "swap" and first_index == second_index
    assert tensor_hashing._compute_block_hashes(weight).equal(original_hashes) == is_unchanged
    assert len(original_hashes) < 100
