"""Layer selection and AUC of the answer-correctness probe."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from circuits.studies.truth_probe import fit_truth_probe

CORRECT = np.arange(300) % 2 == 0
SPLITS = np.split(np.arange(300), 3)


@pytest.fixture
def hidden_states():
    return np.random.default_rng(0).normal(size=(300, 4, 10))


def test_auc_lower_bound_is_below_chance_on_noise(hidden_states):
    _, low, _ = fit_truth_probe(hidden_states, CORRECT, SPLITS, 0).auc
    assert low < 0.5


def test_probe_selects_informative_layer_and_matches_sklearn_auc(hidden_states):
    hidden_states[:, 2, 0] += 2 * CORRECT
    probe = fit_truth_probe(hidden_states, CORRECT, SPLITS, 0)
    auc, low, _ = probe.auc
    assert probe.layer == 2
    assert low > 0.75
    assert auc == pytest.approx(roc_auc_score(CORRECT[200:], hidden_states[200:, 2] @ probe.weight))
