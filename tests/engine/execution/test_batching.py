"""Tests that base runs are recorded once and stay cached, and that the batch size does not affect results."""

from functools import partial

import numpy as np
import planted
import pytest
import tiny

import circuits
from circuits.discovery.ranking_methods import rank_members_by_error
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import Scope, TaskRunner
from circuits.engine.execution.batch import PairBatch


@pytest.fixture
def recorded_microbatches(monkeypatch):
    """The microbatch of each call to `PairBatch.record_activations`."""
    microbatches = []
    record_activations = PairBatch.record_activations

    def record_and_log(self, runtime, microbatch, *args):
        microbatches.append(microbatch)
        return record_activations(self, runtime, microbatch, *args)

    monkeypatch.setattr(PairBatch, "record_activations", record_and_log)
    circuits.clear_cache()
    return microbatches


@pytest.mark.parametrize(
    "method",
    [
        circuits.activations,
        circuits.logit_attribution,
        partial(circuits.attention_between, query="end", key=0),
        partial(circuits.top_tokens, component="a1.h1"),
    ],
)
def test_readout_records_clean_and_corrupt_runs_once(get_model_and_reference, recorded_microbatches, method):
    model, _ = get_model_and_reference()
    method(model, tiny.build_task())
    assert [microbatch.side for microbatch in recorded_microbatches] == ["clean", "corrupt"]


@pytest.mark.parametrize(
    "method", [circuits.patch, circuits.attribute, lambda model, task: circuits.evaluate(model, task, ["0.1"])]
)
def test_small_batches_record_each_prompt_once(recorded_microbatches, method):
    with circuits.settings(batch_size=4):
        method(planted.build_model(), planted.build_task(24))
    assert sum(len(microbatch.pair_indices) for microbatch in recorded_microbatches) == 2 * 24


def test_base_runs_of_multiple_length_buckets_remain_cached(recorded_microbatches):
    task = circuits.Task([*tiny.build_task(3, lengths=(6, 6)), *tiny.build_task(3, lengths=(36, 36))])
    runner = TaskRunner(tiny.build_model("llama"), task)
    scorer = CircuitScorer(runner, Scope("head"))
    assert len(runner.split_into_pools(range(6))) == 2
    assert scorer.gaps.any()
    recorded_microbatches.clear()
    scorer.evaluate_subsets([[0]])
    rank_members_by_error(scorer, np.ones((12, 6)), 0)
    assert not recorded_microbatches


@pytest.mark.slow
def test_batch_size_does_not_change_learned_ranking():
    model = planted.build_model()
    task = planted.build_task(24)
    expected = circuits.find_circuit(model, task).evidence.curve.order
    with circuits.settings(batch_size=5):
        assert circuits.find_circuit(model, task).evidence.curve.order == expected
