"""Tests that related pairs are assigned to the same partition of a split."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from circuits import PromptPair, Task


@given(seed=st.integers(0, 999), pair_count=st.integers(20, 60), template_count=st.integers(1, 9))
def test_split_assigns_duplicate_and_swapped_pairs_to_one_partition(seed, pair_count, template_count):
    pairs = [PromptPair([index, 1], [index, 2], 3, 4, template=index % template_count) for index in range(pair_count)]
    pairs += [PromptPair(pair.corrupt, pair.clean, 4, 3, template=pair.template) for pair in pairs[::3]] + pairs[::5]
    partitions = Task(pairs).split(seed=seed)
    assert sorted(pair.clean for partition in partitions for pair in partition) == sorted(pair.clean for pair in pairs)
    assert sum(len({pair.clean[0] for pair in partition}) for partition in partitions) == pair_count
    assert partitions == Task(pairs).split(seed=seed)
    assert min(map(len, partitions)) >= 4
    if template_count >= 4:
        held_out_templates = {pair.template for pair in partitions[2]}
        assert held_out_templates.isdisjoint(pair.template for partition in partitions[:2] for pair in partition)


def test_split_of_all_prompt_permutations_has_disjoint_prompts():
    permutations = itertools.permutations(range(12), 2)
    task = Task(
        [PromptPair([clean_id, 1], [corrupt_id, 1], clean_id, corrupt_id) for clean_id, corrupt_id in permutations]
    )
    with pytest.warns(UserWarning, match="96 pairs whose two prompts"):
        partitions = task.split()
    prompt_sets = [{prompt for pair in partition for prompt in (pair.clean, pair.corrupt)} for partition in partitions]
    assert list(map(len, prompt_sets)) == [4, 4, 4]
    assert len(set.union(*prompt_sets)) == 12
