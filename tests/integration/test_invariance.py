"""A result depends on the model and the pairs, and not on how the work is batched, ordered, stored or selected."""

import inspect
import json
import random
import subprocess
from dataclasses import replace
from functools import cache, partial

import invariance_cases
import numpy as np
import pytest
import tiny
import torch
from invariance_cases import CASES, EDGES, HEADS, NOT_BATCHED, RARE_TOKEN, VECTOR, Autoencoder, get_model, get_task
from result_equality import assert_leaves_close, flatten_display, flatten_result
from workloads import TORCHRUN

import circuits
from circuits import PromptPair, Task
from circuits.models.bridges import build_bridge

CASE_BY_NAME = {str(case): case for case in CASES}
# These describe the call itself: its first pairs, and checks on its shortest and longest prompts.
CALL_FIELDS = (r"provenance\.(examples?\b|noise_floor)",)
TASK_SUFFIXES = (".json", ".jsonl", ".csv", ".parquet")
SMALL_MEMORY = 1_000_000  # bytes: a few pairs of the tiny models
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.slow]


def parametrize_cases(invariance, backend_count=2, needs_task=True):
    parameters = [
        pytest.param(case, backend, id=f"{case}-{backend}")
        for case in CASES
        if invariance not in case.exempt and (case.task or not needs_task)
        for backend in case.backends[:backend_count]
    ]
    return pytest.mark.parametrize(("case", "backend"), parameters)


@cache
def _compute_baseline(name, backend):
    return CASE_BY_NAME[name].compute(backend)


def get_baseline(case, backend):
    return _compute_baseline(str(case), backend)


def assert_results_equal(case, actual, expected, ignored=()):
    assert_leaves_close(flatten_result(actual), flatten_result(expected), (*case.ignored, *ignored))


def assert_selection_equals_call(case, result, selection, compute_expected):
    try:
        selected = result.select(selection)
    except ValueError as error:
        assert case.may_reject_selection and "task.select" in str(error)
    else:
        assert_results_equal(case, selected, compute_expected(), CALL_FIELDS)


def test_every_public_function_has_invariance_case():
    modules = {"": circuits, "studies.": circuits.studies}
    public_calls = {
        prefix + name
        for prefix, module in modules.items()
        for name in module.__all__
        if callable(value := getattr(module, name)) and not inspect.isclass(value)
    }
    covered_calls = {case.call for case in CASES}
    assert public_calls == covered_calls | NOT_BATCHED.keys(), "Update CASES or NOT_BATCHED in invariance_cases.py."
    assert covered_calls.isdisjoint(NOT_BATCHED) and len(CASE_BY_NAME) == len(CASES)


# Each of the next two tests varies two things in one run, which halves the time of this file.


@parametrize_cases("batch_size", needs_task=False)
def test_batch_size_and_task_file_do_not_change_result(case, backend, tmp_path):
    if (task := case.get_task()) is not None:
        path = tmp_path / f"task{TASK_SUFFIXES[CASES.index(case) % len(TASK_SUFFIXES)]}"
        task.save(path)
        task = Task.from_file(path)
    batch_size = 11 if case.task == "planted" else 1 if backend == "fast" else 3
    assert_results_equal(case, case.compute(backend, task, batch_size=batch_size), get_baseline(case, backend))


@parametrize_cases("memory", needs_task=False)
def test_memory_and_pair_order_do_not_change_result(case, backend):
    task, expected = case.get_task(), get_baseline(case, backend)
    if task is None or "order" in case.exempt:
        assert_results_equal(case, case.compute(backend, memory=SMALL_MEMORY), expected)
        return
    permutation = random.Random(0).sample(range(len(task)), len(task))
    actual = case.compute(backend, task.select(permutation), memory=SMALL_MEMORY)
    per_pair_table = ["^frame"] if case.call == "summarize" else []
    assert_leaves_close(flatten_display(actual), flatten_display(expected), (*case.ignored, *per_pair_table))
    if "select" not in case.exempt:
        assert_results_equal(case, actual.select(np.argsort(permutation)), expected, CALL_FIELDS)


@pytest.mark.parametrize("case", [case for case in CASES if len(case.backends) == 2], ids=str)
def test_backend_does_not_change_result(case):
    actual, expected = (flatten_result(get_baseline(case, backend)) for backend in case.backends)
    assert_leaves_close(actual, expected, (*case.ignored, r"provenance\.(engine|noise_floor)", "^headline"))


@parametrize_cases("select")
def test_select_equals_recomputation_on_selected_pairs(case, backend):
    task = case.get_task()
    mask = [index % 4 != 0 for index in range(len(task))]
    assert_selection_equals_call(
        case, get_baseline(case, backend), mask, lambda: case.compute(backend, task.select(mask))
    )


@parametrize_cases("select", backend_count=1)
def test_additional_pair_does_not_change_scores_of_other_pairs(case, backend):
    """The added pairs have a distinct length and template, and are the only prompts that contain RARE_TOKEN."""
    task = case.get_task()
    if case.task == "planted":
        extra_pairs = [
            task[0].replace(clean=[1, last], corrupt=[2, last], answer=1, wrong=2, template="new") for last in (3, 4, 5)
        ]
    else:
        extra_pairs = [
            PromptPair(
                [RARE_TOKEN, *range(first, first + 11)],
                [RARE_TOKEN, 40 + first, *range(first + 1, first + 11)],
                [4, 5],
                [6, 7, 8],
                positions=task[0].positions,
                template="new",
                labels={"number": 20 + first},
            )
            for first in (3, 4, 5)
        ]
    result = case.compute(backend, task.replace(pairs=[*extra_pairs, *task]))
    selection = range(len(extra_pairs), len(extra_pairs) + len(task))
    if case.call == "top_tokens":
        assert_selection_equals_call(case, result, selection, lambda: get_baseline(case, backend))
    else:  # whole templates keep their means, so mean ablation must not reject this selection
        assert_results_equal(case, result.select(selection), get_baseline(case, backend), CALL_FIELDS)


@pytest.mark.parametrize("case", [case for case in CASES if case.returns_result], ids=str)
def test_result_is_unchanged_by_save_and_load(case, tmp_path):
    expected = get_baseline(case, case.backends[0])
    expected.save(tmp_path / "result.safetensors")
    assert_results_equal(case, circuits.load(tmp_path / "result.safetensors"), expected)


@pytest.mark.parametrize("case", [case for case in CASES if case.call in ("find_circuit", "learn_ranking")], ids=str)
def test_reloaded_circuit_or_ranking_reproduces_scores(case, backend, tmp_path):
    original, model, task = get_baseline(case, "fast"), get_model(case.model), case.get_task()[:6]
    original.save(tmp_path / "saved.json")
    score = circuits.evaluate if case.call == "find_circuit" else partial(circuits.explained_effect, sizes=[1, 3])
    assert_results_equal(case, score(model, task, circuits.load(tmp_path / "saved.json")), score(model, task, original))


@pytest.mark.parametrize(
    "selection",
    [
        np.arange(11) % 2 == 1,
        torch.arange(11) % 2 == 1,
        torch.arange(1, 11, 2),
        iter([1, 3, 5, -4, -2]),
        slice(1, 11, 2),
    ],
    ids=["array mask", "tensor mask", "tensor indices", "iterator", "slice"],
)
def test_selection_types_select_identical_pairs(selection):
    case = CASE_BY_NAME["patch-default"]
    effects = get_baseline(case, "fast")
    assert_results_equal(case, effects.select(selection), effects.select([1, 3, 5, 7, 9]))


@pytest.mark.parametrize("selection", [[], [11], [True, False], [0.5], 3, [False] * 11], ids=str)
def test_invalid_selection_is_rejected(selection):
    with pytest.raises(ValueError, match="empty|selects no pair|mask has|must be a list"):
        get_baseline(CASE_BY_NAME["patch-default"], "fast").select(selection)


def test_select_under_mean_ablation_equals_recomputation_or_is_rejected():
    case = replace(CASE_BY_NAME["patch-mean"], model="gpt2")
    task, result = case.get_task(), case.compute("fast")
    for indices in ([0, 1, 2, 3, 4, 5], [1, 1, 3, 5, 7, 9]):
        assert_selection_equals_call(case, result, indices, partial(case.compute, "fast", task.select(indices)))
    assert result.by("template")["pairs"].unique().tolist() == [6, 5]


@pytest.fixture(scope="module")
def zeroed_model():
    """A model in which head a1.h3 and neuron m1.n0 have zero output weights."""
    source = tiny.build_hugging_face_model("gpt2")
    with torch.no_grad():
        source.transformer.h[1].attn.c_proj.weight[18:] = 0
        source.transformer.h[1].mlp.c_proj.weight[0] = 0
    return build_bridge(source.double(), "idle")


@pytest.mark.parametrize(
    ("members", "zero_weight_member"),
    [
        (HEADS, "a1.h3"),
        (["a0.h1@span", "a1.h2@end", "a2.h0@other"], "a1.h3@word"),
        (EDGES, "a1.h3->logits"),
        (["m1.n1", "m2.n3"], "m1.n0"),
        (["a1.h2@end<-word"], "a1.h3@end<-span"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_zero_weight_member_does_not_change_circuit_score(zeroed_model, backend, members, zero_weight_member):
    task = get_task("mixed", "llama")
    actual, expected = (
        circuits.evaluate(zeroed_model, task, names) for names in ([*members, zero_weight_member], members)
    )
    np.testing.assert_allclose([actual.circuit, actual.empty], [expected.circuit, expected.empty], atol=1e-5)


def test_zero_weight_member_at_derived_position_does_not_change_circuit_score(zeroed_model):
    task = get_task("mixed", "llama")
    task, members = task.replace(pairs=[pair.replace(positions={}) for pair in task]), ["a0.h1@other", "a2.h0@other"]
    actual, expected = (
        circuits.evaluate(zeroed_model, task, names) for names in ([*members, "a1.h3@changed"], members)
    )
    np.testing.assert_allclose(actual.circuit, expected.circuit, atol=1e-5)


def test_zero_weight_or_additional_components_do_not_change_other_effects(zeroed_model, backend):
    task = get_task("mixed", "llama")[:4]
    expected = circuits.patch(zeroed_model, task, "mlp")
    np.testing.assert_allclose(circuits.patch(zeroed_model, task, "mlp", without="a1.h3").values, expected.values)
    np.testing.assert_allclose(circuits.patch(zeroed_model, task, "mlp", layers=1).values, expected["m1"], atol=1e-6)
    paths = circuits.patch_paths(zeroed_model, task, "m2", senders=[["a0.h1", "a1.h3"], "a0.h1", "m0"])
    single_path = circuits.patch_paths(zeroed_model, task, "m2", senders=["a0.h1"])
    np.testing.assert_allclose(paths.per_prompt[:2], single_path.per_prompt[[0, 0]], atol=1e-6)


def clamp_feature(values, _):
    return values * 0 + 3


def halve_values(values, _):
    return values / 2


@pytest.mark.parametrize("host", ["r1", "a1", "m1"])
def test_site_and_feature_edits_apply_in_order_independently_of_other_variants(backend, host):
    """The reference composes the same operations in a single edit of `host`."""
    dictionary, model, task = Autoencoder(), get_model("llama"), get_task("mixed", "llama")[:4]

    def set_features(values, changes):
        features = dictionary.encode(values)
        changed = features.clone()
        changed[:, list(changes)] = torch.tensor(list(changes.values())).to(changed)
        return values + dictionary.decode(changed - features)

    variants_and_references = [
        ({f"{host}.f3": clamp_feature, host: halve_values}, lambda x, _: set_features(x, {3: 3}) / 2),
        ({host: halve_values, f"{host}.f3": clamp_feature}, lambda x, _: set_features(x / 2, {3: 3})),
        ({f"{host}.f3": clamp_feature, f"{host}.f1": "zero"}, lambda x, _: set_features(x, {3: 3, 1: 0})),
        (
            {f"{host}.f3": clamp_feature, host: halve_values, f"{host}.f1": "zero"},
            lambda x, _: set_features(set_features(x, {3: 3}) / 2, {1: 0}),
        ),
        ({f"{host}.error": "zero", host: halve_values}, lambda x, _: dictionary.decode(dictionary.encode(x)) / 2),
        ({f"{host}.f3": clamp_feature, host: "zero"}, lambda x, _: 0),
    ]
    variants, references = zip(*variants_and_references, strict=True)
    actual = circuits.intervene(model, task, list(variants), dictionaries={host: dictionary})
    expected = circuits.intervene(model, task, [{host: reference} for reference in references])
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)


def test_batch_dependent_edit_is_batch_size_invariant_or_rejected(backend):
    outcomes = []
    for batch_size in (1, 64):
        edits = {"r1": lambda x, _: x + 0.5 * x.norm() * VECTOR}
        try:
            with circuits.settings(batch_size=batch_size):
                outcomes.append(circuits.intervene(get_model("llama"), get_task("mixed", "llama"), edits).effect)
        except ValueError as error:
            outcomes.append(str(error))
    assert outcomes[0] == pytest.approx(outcomes[1])


def test_process_count_does_not_change_result(tmp_path, subtests):
    subprocess.run([*TORCHRUN, invariance_cases.__file__, tmp_path], check=True, timeout=1200)
    by_rank = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for case, backend in invariance_cases.list_distributed_runs():
        with subtests.test(name := f"{case}-{backend}"):
            for leaves in (results[name] for results in by_rank):
                assert "error" not in leaves, leaves["error"]
                actual = {path: invariance_cases.decode_array(leaf) for path, leaf in leaves.items()}
                assert_leaves_close(actual, flatten_result(get_baseline(case, backend)), case.ignored)
