"""Tests that layers and the ablation propagate from sweeps and rankings to circuits, and appear in their text."""

import copy
import html

import numpy as np
import pytest
from circuit_tasks import SLOT_INDICES, build_slot_task, replace_positions_by_indices, round_trip_result

import circuits
from circuits import Circuit
from circuits.discovery import ranking_methods


@pytest.fixture
def task(tiny_model):
    return build_slot_task(tiny_model)


@pytest.mark.parametrize(("sweep", "level"), [("patch", "head"), ("attribute", "head"), ("attribute", "node")])
def test_curve_inherits_layers_from_sweep(tiny_model, task, sweep, level, tmp_path):
    effects = round_trip_result(getattr(circuits, sweep)(tiny_model, task, level, layers=[1, 2]), tmp_path)
    curve = circuits.explained_effect(tiny_model, task, effects, held_out=False)
    assert curve.explained[-1] == pytest.approx(1, abs=1e-4)
    assert "in layer 0 run intact" in curve.headline()[0]
    unscoped_circuit = Circuit(list(map(str, curve.order[:3])), level)
    expected = circuits.evaluate(tiny_model, task, unscoped_circuit, layers=[1, 2]).explained
    assert curve.explained[3] == pytest.approx(expected, abs=1e-4)
    for names in (effects.top(3).index, curve.order[:3]):
        assert circuits.evaluate(tiny_model, task, names).explained == pytest.approx(expected, abs=1e-4)


def test_curve_inherits_ablation_from_sweep_unless_overridden(tiny_model, task):
    effects = circuits.patch(tiny_model, task, ablation="zero")
    for ablation, expected_ablation in ((None, "zero"), ("corrupt", "corrupt")):
        curve = circuits.explained_effect(tiny_model, task, effects, ablation=ablation, held_out=False, sizes=[0])
        expected = circuits.evaluate(tiny_model, task, [], ablation=expected_ablation).empty
        np.testing.assert_allclose(curve.empty, expected, atol=1e-4)


def test_circuit_inherits_scope_from_ranking_names(tiny_model, task, tmp_path, monkeypatch):
    monkeypatch.setattr(ranking_methods, "HEAD_STEPS", 4)
    ranking = round_trip_result(circuits.learn_ranking(tiny_model, task, layers=[1, 2], by_position=True), tmp_path)
    names = ranking.names
    assert {name.split("@")[1] for name in names} == set(SLOT_INDICES)
    subtask = task[:4]
    curve = circuits.explained_effect(tiny_model, subtask, ranking, sizes=[5, len(ranking)])
    expected = circuits.evaluate(tiny_model, subtask, replace_positions_by_indices(names[:5]), layers=[1, 2]).explained
    assert curve.explained.tolist() == pytest.approx([expected, 1], abs=1e-4)
    equivalent_inputs = [
        names[:5],
        list(names)[:5],
        names[:2] + names[2:5],
        ranking.top(5).index,
        ranking.members[:5],
        copy.deepcopy(names[:5]),
        list(Circuit(names[:5])),
    ]
    for members in equivalent_inputs:
        actual = circuits.evaluate(tiny_model, subtask, Circuit(members, ranking.level)).explained
        assert actual == pytest.approx(expected, abs=1e-4)
    assert Circuit(names[:0]).layers == (1, 2)
    assert Circuit(names[:5], layers=[0, 1, 2]).layers == (0, 1, 2)


def test_headlines_captions_and_report_include_scope_description(tiny_model, task, tmp_path):
    circuit = circuits.find_circuit(tiny_model, task, layers=[2], method="gradient", held_out=False)
    circuit = round_trip_result(circuit, tmp_path)
    expected = (
        "Outside the circuit, the heads in layer 2 take their values from the corrupt prompt. "
        "The embeddings, all MLPs and the heads in layers 0 and 1 run intact."
    )
    completeness = circuits.completeness(tiny_model, task, circuit, subsets=0)
    for result in (circuit, circuit.faithfulness, circuit.evidence.curve, completeness):
        assert expected in result.headline()[0]
        for figure in result.figures():
            assert expected in html.unescape(figure.layout.title.subtitle.text.replace("<br>", " "))
    circuits.write_report(tmp_path / "report.html", "Title", {"Circuit": circuit})
    body = (tmp_path / "report.html").read_text().partition("<body>")[2]
    assert expected in body
    assert "locally minimal" in body
    assert "by itself" not in body
    assert "all else" not in body


@pytest.mark.parametrize(
    ("circuit", "ablation", "expected"),
    [
        (Circuit(["m0"], "node"), "zero", "all heads and MLPs are set to zero. The embeddings run intact."),
        (Circuit(["input->logits"]), "corrupt", "so no other path runs intact."),
        (
            Circuit(["m1.n3"], layers=1),
            "mean",
            "The embeddings, all attention layers and the neurons in layers 0 and 2",
        ),
        (Circuit(["a1.h1@end"]), "corrupt", "kept only there, and is ablated at every other token."),
    ],
)
def test_scope_description_matches_level_and_ablation(tiny_model, task, circuit, ablation, expected):
    assert expected in circuits.evaluate(tiny_model, task, circuit, ablation=ablation).headline()[0]


def test_neuron_search_excludes_first_layer_by_default(tiny_model, task):
    settings = {"method": "gradient", "held_out": False, "target": 0.3, "max_size": 8}
    circuit = circuits.find_circuit(tiny_model, task, "neuron", **settings)
    assert circuit.layers == (1, 2)
    assert "the neurons in layer 0 run intact" in circuit.headline()[0]
    actual = circuits.evaluate(tiny_model, task, circuit).explained
    assert actual == pytest.approx(circuit.faithfulness.explained, abs=1e-4)
    assert "m0.n0" in circuits.attribute(tiny_model, task, "neuron", steps=1).names
