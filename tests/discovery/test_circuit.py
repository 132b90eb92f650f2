"""Tests the member names, set operations and scope of `Circuit`."""

import planted
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from repository_paths import SAVED_DIRECTORY

import circuits
from circuits import Circuit
from circuits.components import parse_member
from circuits.loading import build_bridge


@given(layer=st.integers(0, 99), head=st.integers(0, 99), position=st.sampled_from(["", "@S2", "@S1+1", "@-1"]))
def test_member_names_parse_to_canonical_form(layer, head, position):
    name = f"a{layer}.h{head}"
    aliases = (name, f"{layer}.{head}", f"L{layer}H{head}", (layer, head), name.upper())
    assert {str(parse_member(alias)) for alias in aliases} == {name}
    for text in (f"{name}<v>", f"m{layer}", f"m{layer}.n{head}", "input", f"m{layer}->{name}<q>", f"{name}->logits"):
        assert str(parse_member(text + position)) == text + position


@pytest.mark.parametrize("name", [8.1, "a9h6", "a9.h6<z>", "9.6@", "logits->m0", "m0->a1.h1", (1, -1), None, ""])
def test_circuit_rejects_invalid_member_name(name):
    with pytest.raises(ValueError, match="float|names no component"):
        Circuit([name])


def test_circuit_supports_set_operations():
    left = Circuit(["9.9", (9, 6), "L9H9"])
    right = Circuit(["a9.h6", "a10.h0"])
    assert (left.names, left.level, len(left)) == (("a9.h6", "a9.h9"), "head", 2)
    results = (left | right, left & right, left - right, left ^ right, left - ["9.9"], {"9.9"} | right)
    assert list(map(len, results)) == [3, 1, 1, 2, 1, 3]
    assert "9.6" in left
    assert left & right <= left
    assert left & right < left
    assert left != right
    assert left == Circuit(left)


def test_circuit_rejects_ambiguous_or_mixed_levels():
    with pytest.raises(ValueError, match="level must be given"):
        Circuit(["m0", "9.9"])
    with pytest.raises(ValueError, match="do not combine"):
        Circuit(["9.9"]) | Circuit(["m0"], level="node")
    with pytest.raises(ValueError, match="cannot be in a circuit"):
        Circuit(["9.9", "input->m0"])


@pytest.mark.parametrize("settings", [{"layers": [1, 2]}, {}, {"layers": [2], "ablation": "zero"}])
def test_set_operations_reject_different_scopes(settings):
    first = Circuit(["a2.h0"], layers=[2])
    second = Circuit(["a2.h0"], **settings)
    assert first != second
    for operator in ("__or__", "__and__", "__xor__"):
        for left, right in ((first, second), (second, first)):
            with pytest.raises(ValueError, match="different (layers|ablation)"):
                getattr(left, operator)(right)
    assert Circuit([*first, *second], layers=[2], ablation="corrupt") == first
    assert (first | ["a2.h1"]).layers == (["a2.h1"] | first).layers == (first - second).layers == (2,)


def test_circuit_size_counts_head_at_multiple_positions_once(tiny_model):
    circuit = Circuit(["a2.h3@word", "a2.h3@end"])
    faithfulness = circuits.evaluate(tiny_model, tiny.build_task(), circuit)
    assert "1 head at 2 positions" in repr(circuit)
    assert "1 head at 2 positions" in repr(faithfulness)
    assert faithfulness.size == 1


def test_circuit_loaded_from_file_without_scope_describes_default_scope():
    circuit = circuits.load(SAVED_DIRECTORY / "2-head_circuit.json")
    assert "all MLPs run intact" in circuit.headline()[0]


def test_evaluation_on_different_model_adds_model_mismatch_note(planted_model):
    task = planted.build_task(24)
    circuit = circuits.find_circuit(planted_model, task, method="gradient")
    assert "another model" not in repr(circuits.evaluate(planted.build_model(), task, circuit))
    faithfulness = circuits.evaluate(planted.build_model(0.2), task, circuit)
    assert "another model (planted, with other weights)" in repr(faithfulness)
    other_model = build_bridge(planted.build_huggingface_model(0.2), "other")
    curve = circuits.explained_effect(other_model, task, circuits.patch(planted_model, task))
    assert "ranking was found on another model (planted)" in repr(curve)
