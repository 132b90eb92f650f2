"""Tests `find_circuit` and `learn_ranking`."""

import random

import numpy as np
import planted
import pytest
from circuit_tasks import build_oriented_task

import circuits
from circuits import PromptPair, Task
from circuits.engine import Scope
from circuits.model_dimensions import ModelDimensions

PLANTED_EFFECT = 1 / 0.95  # the explained effect of the planted circuit, which omits the negative head


@pytest.mark.parametrize("method", ["mask", "gradient", "acdc"])
@pytest.mark.parametrize("level", ["head", "node", "edge"])
def test_find_circuit_recovers_planted_circuit(planted_model, planted_task, level, method):
    circuit = circuits.find_circuit(planted_model, planted_task, level, method=method, target=0.85)
    assert set(map(str, circuit)) == (planted.EDGES if level == "edge" else planted.HEADS)
    assert circuit.faithfulness.sample == "held-out"
    assert circuit.faithfulness.explained == pytest.approx(PLANTED_EFFECT, abs=0.02)
    assert circuit.evidence.removal == pytest.approx(1, abs=0.02)  # the negative head loses its input too
    assert circuit.to_frame()["cost"].tolist() == pytest.approx([PLANTED_EFFECT] * len(circuit), abs=0.03)
    assert any(planted.NEGATIVE_HEAD in str(member) for member in circuit.evidence.opposing)
    assert np.median(circuit.evidence.random) < 0.1


def test_patching_attribution_and_tracing_recover_planted_circuit(planted_model, planted_task):
    assert set(circuits.patch(planted_model, planted_task).top(2).index) == planted.HEADS
    assert set(circuits.attribute(planted_model, planted_task).top(3).index) == planted.EDGES
    assert set(map(str, circuits.trace_paths(planted_model, planted_task, threshold=0.1).edges)) == planted.EDGES


def test_find_circuit_includes_negative_head_to_avoid_overshoot(planted_task):
    circuit = circuits.find_circuit(planted.build_model(opposition=0.4), planted_task)
    assert set(map(str, circuit)) == {*planted.HEADS, planted.NEGATIVE_HEAD}


@pytest.mark.parametrize("level", ["head", "node", "edge"])
def test_max_error_circuit_is_locally_minimal_and_includes_negative_head(level):
    """The negative head is weak enough that a circuit without it would meet the default target."""
    model = planted.build_model(opposition=0.08)
    task = planted.build_task(24)
    circuit = circuits.find_circuit(model, task, level, max_error=0.05, held_out=False)
    assert any(planted.NEGATIVE_HEAD in name for name in circuit.names)
    assert circuit.evidence.reached
    assert circuit.faithfulness.error <= 0.05
    assert "within max_error=0.05" in repr(circuit)
    assert all(circuits.evaluate(model, task, circuit - [member]).error > 0.05 for member in circuit)


def test_unreachable_max_error_warns_and_is_reported(planted_model, planted_task):
    with pytest.warns(UserWarning, match="No circuit of at most 2 heads reached an error of 0.01"):
        circuit = circuits.find_circuit(planted_model, planted_task, max_error=0.01, max_size=2, method="gradient")
    assert not circuit.evidence.reached
    assert "THE ERROR WAS NOT REACHED" in repr(circuit)


def test_unreachable_target_warns_and_is_reported(planted_model, planted_task):
    with pytest.warns(UserWarning, match="No circuit of at most 1 heads"):
        circuit = circuits.find_circuit(planted_model, planted_task, max_size=1)
    assert not circuit.evidence.reached
    assert "NOT REACHED" in repr(circuit)


def test_target_and_max_error_are_mutually_exclusive(planted_model, planted_task):
    with pytest.raises(ValueError, match="mutually exclusive"):
        circuits.find_circuit(planted_model, planted_task, max_error=0.1, target=0.8)


def test_max_error_margin_applies_only_to_held_out_search(tiny_model):
    task = build_oriented_task(tiny_model, 40)
    in_sample = circuits.find_circuit(tiny_model, task, max_error=0.6, held_out=False).evidence
    held_out = circuits.find_circuit(tiny_model, task, max_error=0.6).evidence
    assert in_sample.band == (0, 0.6)
    assert 0.39 < held_out.band[1] < 0.6
    assert held_out.sizing <= held_out.band[1]


def test_stability_reports_selection_frequency_across_seeds(planted_model, planted_task):
    circuit = circuits.find_circuit(planted_model, planted_task, method="gradient", target=0.85, stability=3)
    assert circuit.to_frame()["chosen"].tolist() == [1, 1]


def test_find_circuit_rejects_overlapping_held_out_task(planted_model, planted_task):
    with pytest.raises(ValueError, match="held_out shares"):
        circuits.find_circuit(planted_model, planted_task, held_out=planted_task[:8])


def test_find_circuit_rejects_task_too_small_to_split(planted_model, planted_task):
    with pytest.raises(ValueError, match="too few.*held_out=False"):
        circuits.find_circuit(planted_model, planted_task[:8])


@pytest.mark.parametrize("search", ["find_circuit", "trace_paths"])
def test_search_rejects_insignificant_gap(planted_model, planted_task, search):
    rng = random.Random(0)
    task = Task([PromptPair(pair.clean, pair.corrupt, *rng.sample(range(8), 2)) for pair in planted_task])
    with pytest.raises(ValueError, match="is not significantly different from 0"):
        getattr(circuits, search)(planted_model, task)
    with pytest.warns(UserWarning, match="is not significantly different from 0"):
        assert "swapped" not in repr(circuits.patch(planted_model, task))


@pytest.mark.slow
def test_find_circuit_rejects_insignificant_ioi_gap_of_pythia_70m(pretrained):
    model = pretrained("EleutherAI/pythia-70m")
    with pytest.raises(ValueError, match="is not significantly different from 0"):
        circuits.find_circuit(model, circuits.tasks.ioi(model))


def test_learned_ranking_is_accepted_by_curve_and_mib_functions(planted_model, planted_task, tmp_path):
    training_task, evaluation_task = planted_task.split((1, 1))
    ranking = circuits.learn_ranking(planted_model, training_task, "edge")
    assert sorted(ranking.names) == sorted(Scope("edge").list_member_names(ModelDimensions.from_model(planted_model)))
    assert set(ranking.names[:3]) == planted.EDGES

    curve = circuits.explained_effect(planted_model, planted_task, ranking, sizes=[0, 3])
    assert curve.sample == "held-out"
    assert len(curve.full) == len(evaluation_task)
    assert curve.size_at_error(0.1) == 3
    assert circuits.explained_effect(planted_model, training_task, ranking, sizes=[3]).sample == "in-sample"

    circuits.write_graph(tmp_path / "graph.json", planted_model, ranking)
    graph = circuits.read_graph(tmp_path / "graph.json")
    expected = circuits.mib_scores(planted_model, evaluation_task, ranking).cmd
    assert circuits.mib_scores(planted_model, evaluation_task, graph).cmd == expected < 0.1
