"""Tests that a position name selects the same tokens across calls, tasks and saved files."""

import numpy as np
import planted
import pytest
import tiny
from circuit_tasks import build_max_gap_task, build_slot_task, replace_positions_by_indices, round_trip_result
from result_equality import assert_leaves_close, flatten_fields

import circuits
from circuits import PromptPair, Task

POSITION_CALLS = {
    "intervene": lambda model, task, name: circuits.intervene(model, task, {f"a0.h1@{name}": "zero"}).scores,
    "without": lambda model, task, name: circuits.patch(model, task, "mlp", without=f"a0.h1@{name}").per_prompt,
    "patch": lambda model, task, name: circuits.patch(model, task, "mlp", by_position=iter([name])).per_prompt,
    "attribute": lambda model, task, name: circuits.attribute(model, task, "head", by_position=[name]).per_prompt,
    "patch_paths": lambda model, task, name: circuits.patch_paths(model, task, "a1.h0<v>", by_position=name).per_prompt,
    "activations": lambda model, task, name: circuits.activations(model, task, positions=[name]).clean,
    "attention_between": lambda model, task, name: circuits.attention_between(model, task, "end", name).to_frame(),
    "top_tokens": lambda model, task, name: circuits.top_tokens(model, task, f"m0@{name}").to_frame(),
}


@pytest.fixture(scope="module")
def model(get_model_and_reference):
    return get_model_and_reference()[0]


@pytest.fixture(scope="module")
def slot_task(model):
    return build_slot_task(model)


@pytest.fixture(scope="module")
def positional_circuit(model, slot_task):
    return circuits.find_circuit(model, slot_task, by_position=True, method="gradient", held_out=False)


def replace_members(circuit, names):
    """Return a circuit of `names` with the scope and position rules of `circuit`."""
    return (circuit - circuit) | names


def declare_positions(task, positions):
    return task.replace(pairs=[pair.replace(positions=positions) for pair in task])


def assert_circuits_equivalent(model, task, actual, expected):
    """Assert that the circuits `actual` and `expected` give the same metric value on each pair of `task`."""
    actual_values = circuits.evaluate(model, task, actual).circuit
    np.testing.assert_allclose(actual_values, circuits.evaluate(model, task, expected).circuit, atol=1e-4)


def test_remainder_position_is_independent_of_circuit_members(model, slot_task, positional_circuit, tmp_path):
    names = [f"a{layer}.h{head}@other" for layer in (0, 1) for head in range(4)]
    names += [f"a2.h{head}@end" for head in range(4)]
    inactive_member = "a0.h0@slot1"  # it precedes the first token that differs
    reduced_circuit = replace_members(round_trip_result(positional_circuit, tmp_path), [*names, inactive_member])
    reduced_circuit -= [inactive_member]
    for circuit in ([*names, inactive_member], names, reduced_circuit):
        assert_circuits_equivalent(model, slot_task, circuit, replace_positions_by_indices(names))


@pytest.mark.parametrize("selection", [range(4), [5]])
def test_slot_indices_are_preserved_on_subtask_with_constant_slot(model, selection, tmp_path):
    """The prompts differ at the first token, so every later position has an effect."""
    prompts = [[3, 4, 10 + index // 4, 5, 20 + index, 6, 7] for index in range(12)]
    task = build_max_gap_task(model, [(ids, [40 + index, *ids[1:]], {}) for index, ids in enumerate(prompts)])
    circuit = circuits.find_circuit(model, task, by_position=True, method="gradient", held_out=False)
    heads = [f"a0.h{head}" for head in range(4)]
    circuit = replace_members(circuit, [f"{head}@slot1" for head in heads]) | ["a1.h0@other", "a2.h1"]
    expected = [*(f"{head}@2" for head in heads), "a1.h0@1", "a1.h0@3", "a1.h0@5", "a2.h1"]
    assert_circuits_equivalent(model, task.select(selection), round_trip_result(circuit, tmp_path), expected)


def test_slot_with_unseen_length_is_located_by_template(model, positional_circuit):
    circuit = replace_members(positional_circuit, ["a0.h1@changed", "a1.h1@other", "a2.h1@end"])
    prompts = [([3, 30, 31, 4, 32, 5, 6, 7, 8], [3, 30, 31, 4, 32, 5, 9, 7, 8], {"template": "t"})]
    task = build_max_gap_task(model, prompts)
    expected = ["a0.h1@6", *(f"a1.h1@{index}" for index in (0, 3, 5, 7)), "a2.h1@end"]
    assert_circuits_equivalent(model, task, circuit, expected)
    with pytest.raises(ValueError, match="no position 'slot1', which the circuit or ranking excludes from 'other'"):
        circuits.evaluate(model, task.replace(pairs=[task[0].replace(template="new")]), circuit)


def test_remainder_position_ignores_additional_named_positions(model, slot_task):
    task = declare_positions(slot_task, {"word": 3})
    extended_task = declare_positions(slot_task, {"word": 3, "extra": 5})
    effects = circuits.attribute(model, task, "head", by_position=True)
    names = [name for name in effects.names if not name.startswith("a1.h")]
    expected = circuits.evaluate(model, task, names)
    assert "The position other is every token except the last and those at word." in expected.headline()[0]
    np.testing.assert_allclose(circuits.evaluate(model, extended_task, names).circuit, expected.circuit, atol=1e-4)
    with pytest.raises(ValueError, match="no position 'word'"):
        circuits.evaluate(model, slot_task, names)


def test_completeness_derives_positions_before_splitting(model, slot_task):
    """Only pair 4 has a different token at `slot1`, so that slot is constant in one half of the split."""
    names = ["a0.h1@changed", "a1.h1@slot1", "a1.h2@other", "a2.h1@end"]
    constant_pairs = [
        pair.replace(clean=[3, 10, *pair.clean[2:]], corrupt=[3, 10, *pair.corrupt[2:]]) for pair in slot_task[5:]
    ]
    task = slot_task.replace(pairs=[*slot_task[:5], *constant_pairs])
    actual = circuits.completeness(model, task, names, subsets=0)
    expected = circuits.completeness(model, task, replace_positions_by_indices(names), subsets=0)
    np.testing.assert_allclose(actual.circuit[0], expected.circuit[0], atol=1e-4)


def test_positional_attributions_sum_to_total_attribution(model):
    task = tiny.build_task(4, lengths=(8, 8))
    pairs = [PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong, positions={"word": 2}) for pair in task]
    task = task.replace(pairs=pairs)
    positional_effects = circuits.attribute(model, task, "head", by_position=True)
    expected = circuits.attribute(model, task, "head", by_position=False).values
    assert list(positional_effects.positions) == ["word", "end", "other"]
    np.testing.assert_allclose(positional_effects.values.reshape(-1, 3).sum(1), expected, atol=1e-4)


def test_links_default_to_named_positions_for_unaligned_token_indices():
    model = planted.build_model()
    task = planted.build_task(12)
    top_links = circuits.attribute(model, task, "link", steps=2).top(2).index
    assert set(top_links) == {"a0.h1@changed<-changed", "a1.h2@end<-changed"}
    assert circuits.evaluate(model, task, top_links).explained == pytest.approx(1, abs=0.15)
    assert "a0.h1@0<-0" in circuits.attribute(model, task[:1], "link", steps=1).names
    assert "a0.h1@0<-0" in circuits.attribute(model, task, "link", steps=1, by_position="tokens").names


def test_links_use_named_positions_for_equal_length_prompts_with_different_layouts(model):
    task = tiny.build_task(4, lengths=(8, 8))
    assert "a0.h0@end<-word" in circuits.attribute(model, task, "link", steps=1, layers=0).names


def test_circuit_position_rules_apply_in_patching_calls(model, slot_task, positional_circuit):
    circuit = replace_members(positional_circuit, ["a0.h1@other", "a1.h2@other"])
    indexed_names = replace_positions_by_indices(circuit.names)
    task = slot_task[:4]
    for call in (
        lambda names: circuits.intervene(model, task, names).scores,
        lambda names: circuits.patch(model, task, "mlp", without=names).per_prompt,
        lambda names: circuits.patch_paths(model, task, "logits", senders={"senders": names}).per_prompt,
    ):
        np.testing.assert_allclose(call(circuit), call(indexed_names), atol=1e-4)


def test_token_inserted_in_corrupt_prompt_defines_changed_position(model):
    task = Task([PromptPair([5, 6, 7, 8, 9], [5, 6, 20, 7, 8, 9], 3, 4)], align_end=True)
    effects = circuits.patch(model, circuits.name_positions(model, task), "resid", layers=0, by_position=True)
    assert list(effects.positions) == ["changed", "end", "other"]


@pytest.mark.parametrize("call", POSITION_CALLS.values(), ids=POSITION_CALLS)
@pytest.mark.parametrize("name", ["other", "changed"])
def test_derived_position_matches_declared_position(model, slot_task, call, name):
    declared_task = declare_positions(slot_task, {"first": 1, "second": 3, "changed": 5})
    assert_leaves_close(flatten_fields(call(model, slot_task, name)), flatten_fields(call(model, declared_task, name)))


def test_intervention_headline_defines_remainder_position(model, slot_task):
    headline = " ".join(circuits.intervene(model, slot_task, ["a0.h1@other"]).headline())
    assert "other is every token except the last and those at changed, slot1, slot2." in headline


def test_select_restricts_provenance_examples_to_selected_pairs(model, slot_task):
    result = circuits.logit_lens(model, slot_task)
    for indices, example_count in (([0, 2, 1, 5], 3), ([2, 7, 0], 1), ([7, 8], 0)):
        actual = result.select(indices).provenance
        expected = circuits.logit_lens(model, slot_task.select(indices)).provenance
        assert actual.examples == expected.examples[:example_count]
        assert actual.example == (expected.example if indices[0] == 0 else "")


@pytest.mark.parametrize("suffix", ["json", "csv", "xlsx"])
def test_task_round_trip_preserves_derived_position_rules(model, suffix, tmp_path):
    """Declared spans of different lengths would form separate groups under mean ablation."""
    prompts = [
        ([3, 10 + index, 4, 5, 6, 7], [3, 10 + index, 4, 30 + index, 40 + index if index % 2 else 6, 7], {})
        for index in range(8)
    ]
    task = circuits.name_positions(model, build_max_gap_task(model, prompts))
    task.save(tmp_path / f"task.{suffix}")
    loaded_task = Task.from_file(tmp_path / f"task.{suffix}")
    actual = circuits.patch(model, loaded_task, "mlp", ablation="mean")
    expected = circuits.patch(model, task, "mlp", ablation="mean")
    np.testing.assert_allclose(actual.per_prompt, expected.per_prompt, atol=1e-4)
    assert task.position_rules.layouts
    assert loaded_task.position_rules == task.position_rules
    assert not loaded_task[0].labels
