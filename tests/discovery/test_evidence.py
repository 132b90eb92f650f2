"""Tests the controls that a search reports."""

import numpy as np
import planted
import pytest
import tiny
from circuit_tasks import build_oriented_task
from hypothesis import given
from hypothesis import strategies as st

import circuits
from circuits.discovery.evidence import sample_connected_edges
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import Scope, TaskRunner


@pytest.fixture(scope="module")
def edge_scorer(tiny_model):
    return CircuitScorer(TaskRunner(tiny_model, tiny.build_task(2)), Scope("edge"))


@given(seed=st.integers(0, 999), size=st.integers(1, 262))
def test_sampled_edges_connect_input_to_logits(edge_scorer, seed, size):
    edge_indices = sample_connected_edges(edge_scorer.runner.dimensions, size, np.random.default_rng(seed))
    assert len(edge_scorer.drop_dangling_edges(edge_indices)) == size


def test_random_edge_circuits_have_nonzero_explained_effect(tiny_model):
    task = build_oriented_task(tiny_model, 12)
    circuit = circuits.find_circuit(tiny_model, task, "edge", held_out=False, method="gradient", target=0.3)
    assert len(circuit) < 30
    assert (np.abs(circuit.evidence.random) > 1e-5).all()


def test_published_circuit_is_omitted_for_other_models(gpt2, planted_model):
    task = circuits.tasks.ioi(gpt2, 4).replace(pairs=planted.build_task(24).pairs)
    circuit = circuits.find_circuit(planted_model, task, method="gradient")
    assert circuit.evidence.published is None
    assert "published" not in repr(circuit)


def test_published_circuit_with_unknown_head_is_rejected(planted_model):
    with pytest.raises(ValueError, match="published circuit is for another model"):
        circuits.find_circuit(planted_model, planted.build_task(24).replace(published={"mover": ["9.9"]}))


def test_head_type_column_is_not_labelled_as_task_role(planted_model):
    circuit = circuits.find_circuit(planted_model, planted.build_task(24), method="gradient")
    object.__setattr__(circuit.evidence, "behaviour", dict.fromkeys(circuit, "copying"))
    frame = circuit.to_frame()
    assert "role" not in frame
    assert set(frame["habit on random text"]) == {"copying"}
