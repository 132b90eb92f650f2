"""Tests the augmentation of windows with repeated motifs."""

import numpy as np
import torch

from circuits.sparse.sampling import insert_repeated_ngrams


def test_repeated_ngrams_are_inserted_in_place():
    windows = torch.arange(200 * 32).view(200, 32)
    original = windows.clone()
    insert_repeated_ngrams(windows[::2], seed=0)
    assert windows[1::2].equal(original[1::2])
    assert windows[:, 0].equal(original[:, 0])
    changed_counts = (windows != original)[::2].sum(1)
    assert changed_counts.min() >= 1
    assert changed_counts.max() <= 30
    assert np.mean([len(row.unique()) < 32 for row in windows[::2]]) > 0.95
