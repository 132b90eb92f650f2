"""Group integrity of stratified splits."""

import numpy as np
import pytest

from circuits.studies.stratified_splits import create_stratified_splits


def test_single_group_class_is_split_with_leakage_warning():
    labels = np.arange(96) % 2
    groups = [(label, index // 2 % (1, 8)[label]) for index, label in enumerate(labels)]
    with pytest.warns(UserWarning, match="could not be held out for few, so"):
        splits, notes = create_stratified_splits(labels, list(enumerate(groups)), (3, 1), 0, ("few", "many"))
    assert notes
    train_groups, held_out_groups = ({groups[index] for index in split} for split in splits)
    assert {label for label, _ in train_groups & held_out_groups} == {0}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("group_count", "fold_counts"), [(2, (3, 1)), (3, (3, 1)), (3, (3, 1, 2)), (5, (3, 1, 2))])
def test_groups_remain_disjoint_with_fewer_groups_than_folds(group_count, fold_counts):
    labels = np.arange(120) % 2
    groups = [(label, index // 2 % (group_count, 10)[label]) for index, label in enumerate(labels)]
    splits, notes = create_stratified_splits(labels, list(enumerate(groups)), fold_counts, 0, ("few", "many"))
    assert not notes
    assert sum(len({groups[index] for index in split}) for split in splits) == len(set(groups))
    assert all(set(labels[split]) == {0, 1} for split in splits)
