"""Tests MIB graph files and the CPR and CMD scores."""

import json

import numpy as np
import planted
import pytest
from circuit_tasks import build_oriented_task

import circuits
from circuits import Circuit
from circuits.engine import Scope
from circuits.model_dimensions import ModelDimensions

EDGE_FRACTIONS = np.array([0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1])


@pytest.fixture(scope="module")
def edge_effects(planted_model, planted_task):
    return circuits.attribute(planted_model, planted_task)


@pytest.fixture
def graph_path(planted_model, edge_effects, tmp_path):
    path = tmp_path / "graph.json"
    circuits.write_graph(path, planted_model, Circuit(planted.EDGES), edge_effects)
    return path


def test_graph_round_trip_preserves_circuit_and_scores(planted_model, edge_effects, graph_path):
    graph = circuits.read_graph(graph_path, planted_model)
    assert graph.circuit == Circuit(planted.EDGES)
    assert graph.scores.tolist() == edge_effects.values.tolist()
    assert json.loads(graph_path.read_text())["nodes"]["a0.h1"] == {"in_graph": True}


def test_read_graph_rejects_model_with_different_dimensions(tiny_model, graph_path):
    with pytest.raises(ValueError, match="is for a model with .*'n_layers': 2"):
        circuits.read_graph(graph_path, tiny_model)


@pytest.mark.parametrize("name", ["a0.h7->logits", "a1.h0->a0.h0<q>", "nonsense", "a0.h1"])
def test_read_graph_rejects_unknown_edge(graph_path, name):
    graph_path.write_text(graph_path.read_text().replace("a0.h1->logits", name))
    with pytest.raises(ValueError, match="unknown edge"):
        circuits.read_graph(graph_path)


def test_cpr_and_cmd_match_trapezoid_rule_on_separate_evaluations(tiny_model):
    task = build_oriented_task(tiny_model, 6)
    effects = circuits.attribute(tiny_model, task)

    def evaluate_prefixes(scores):
        names = np.array(effects.names)[np.argsort(-scores, kind="stable")].tolist()
        prefixes = (Circuit(names[: int(fraction * len(names))], "edge") for fraction in EDGE_FRACTIONS)
        return np.array([circuits.evaluate(tiny_model, task, prefix).explained for prefix in prefixes])

    def compute_area(values):
        return ((values[1:] + values[:-1]) / 2 * np.diff(EDGE_FRACTIONS)).sum()

    actual = circuits.mib_scores(tiny_model, task, effects)
    assert actual.cpr == pytest.approx(compute_area(evaluate_prefixes(effects.values)), abs=1e-4)
    assert actual.cmd == pytest.approx(compute_area(np.abs(1 - evaluate_prefixes(np.abs(effects.values)))), abs=1e-4)
    with pytest.raises(ValueError, match="flip_sign=False"):
        circuits.mib_scores(tiny_model, task, effects, flip_sign=True)


def test_published_mib_graph_matches_gpt2_edges_and_requires_sign_flip(public_data, gpt2):
    graph = circuits.read_graph(public_data / "mib_ioi_graph.json", gpt2)
    assert set(graph.names) == set(Scope("edge").list_member_names(ModelDimensions.from_model(gpt2)))
    with pytest.raises(ValueError, match="flip_sign=True"):
        circuits.mib_scores(gpt2, circuits.tasks.ioi(gpt2, 4), graph)
