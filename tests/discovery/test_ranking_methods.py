"""Tests mask learning independently of its initial ranking."""

import numpy as np
import planted
import pytest

from circuits.discovery.ranking_methods import build_training_set, learn_member_rankings
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import Scope, TaskRunner


@pytest.mark.parametrize(("level", "minimizes_error"), [("edge", False), ("edge", True), ("head", True)])
def test_mask_learning_recovers_from_incorrect_initial_ranking(planted_model, planted_task, level, minimizes_error):
    """True attributions already rank the planted circuit first, so these rank six other members above it."""
    runner = TaskRunner(planted_model, planted_task)
    names = np.array(Scope(level).list_member_names(runner.dimensions))
    expected = planted.EDGES if level == "edge" else planted.HEADS
    is_planted = np.isin(names, list(expected))
    attributions = np.zeros((len(names), len(runner)))
    attributions[is_planted] = 1
    attributions[np.flatnonzero(~is_planted)[-6:]] = 2
    search = (build_training_set(runner, 0), minimizes_error)
    (order,) = learn_member_rankings(CircuitScorer(runner, Scope(level)), attributions, [search])
    assert set(names[order[: len(expected)]]) == expected
