"""Tests that a neuron circuit's scope persists through search, serialisation and evaluation."""

import numpy as np
import pytest
import tiny
from patching_checks import TOLERANCE
from reference_model import to_patch_target

import circuits
from circuits import Circuit
from circuits.model_dimensions import ModelDimensions


def test_neuron_circuit_retains_layers_after_save_and_load(get_model_and_reference, tmp_path):
    model, reference = get_model_and_reference()
    task = tiny.orient_pairs(model, tiny.build_task(24))
    circuit = circuits.find_circuit(
        model, task, "neuron", layers=[1, 2], held_out=False, max_error=0.5, method="gradient"
    )
    circuit.save(tmp_path / "circuit.json")
    faithfulness = circuits.evaluate(model, task[:3], circuits.load(tmp_path / "circuit.json") | [])
    neurons = ModelDimensions.from_model(model).list_components("neuron", [1, 2])
    ablated_targets = [to_patch_target(neuron) for neuron in neurons if neuron not in circuit]
    expected = reference.compute_metric_values(
        task[:3], lambda _, clean_ids, corrupt_ids: reference.run_patched(clean_ids, corrupt_ids, ablated_targets)
    )
    np.testing.assert_allclose(faithfulness.circuit, expected, **TOLERANCE)
    assert 0 < len(circuit) < 50
    assert circuit.faithfulness.error <= 0.5
    with pytest.raises(ValueError, match="outside the circuit's layers"):
        circuits.evaluate(model, task, Circuit(["m0.n1"], layers=[1]))
