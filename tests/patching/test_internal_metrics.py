"""Tests `AttentionMetric` and `ActivationMetric` in each call against the reference model."""

import random

import numpy as np
import planted
import pytest
import tiny
import torch
from assertions import assert_close
from invariance_cases import Autoencoder
from reference_measurements import build_ablation_hook, build_text_task, list_targets, measure_metric, read_metric
from reference_model import build_patch_hook

import circuits
from circuits import ActivationMetric, AttentionMetric, Circuit, PromptPair, Task
from circuits.engine.backends.fast import _ForwardPass

DIRECTION = torch.randn(24, generator=torch.Generator().manual_seed(0))
ATTENTION = AttentionMetric("a1.h2", "end", "span")
NEURON = ActivationMetric("m1.n5@span")
METRICS = [
    ("llama", ATTENTION),
    ("gemma2", AttentionMetric("a2.h1", "word", "word")),
    ("pythia", NEURON),
    ("gpt2", ActivationMetric("r2@word", DIRECTION)),
    ("gpt2", ActivationMetric("r3", DIRECTION)),
    ("llama", ActivationMetric("a1.h3<v>@word", DIRECTION[:6])),
    ("olmo2", ActivationMetric("a1.h1", DIRECTION)),
    ("gpt2", ActivationMetric("a1.h1@span", DIRECTION[:6])),
]
pytestmark = pytest.mark.filterwarnings("ignore:The gap between|The clean prompts score|The means are over")


def build_task(metric, **settings):
    return tiny.build_task(3, metric=metric, **settings)


def compute_raw_changes(effects):
    return effects.per_prompt * (effects.clean - effects.corrupt).mean()


def measure_patched(reference, task, base_side, targets):
    source_side = "corrupt" if base_side == "clean" else "clean"
    return measure_metric(
        reference,
        task,
        base_side,
        lambda pair: build_ablation_hook(reference.run_with_cache(getattr(pair, source_side))[1], targets),
    )


@pytest.mark.parametrize(("family", "metric"), METRICS, ids=lambda value: getattr(value, "name", value))
def test_sweep_matches_reference_on_both_backends(get_model_and_reference, family, metric):
    model, reference = get_model_and_reference(family)
    task = build_task(metric, answer_lengths=(1, 2))
    site, direction = random.Random(metric.name).choice([("mlp", "noise"), ("head", "denoise"), ("v", "noise")])
    base_side = "clean" if direction == "noise" else "corrupt"
    baseline = measure_metric(reference, task, base_side)
    patched = np.array([measure_patched(reference, task, base_side, [target]) for target in list_targets(site)])
    expected = baseline - patched if direction == "noise" else patched - baseline
    assert np.abs(expected).max() > 1e-3
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            effects = circuits.patch(model, task, site, direction=direction)
        assert_close(getattr(effects, base_side), baseline)
        assert_close(compute_raw_changes(effects), expected)
        assert_close(effects.to_frame()["change"].to_numpy(), expected.mean(1))


def test_unpaired_sweep_is_in_the_metric_units(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = build_text_task(3, metric=ATTENTION)
    ablated = [
        measure_metric(reference, task, "clean", lambda _, target=target: build_ablation_hook(None, [target]))
        for target in list_targets("mlp")
    ]
    assert_close(
        circuits.patch(model, task, "mlp", ablation="zero").per_prompt, measure_metric(reference, task) - ablated
    )


def test_patched_passes_stop_at_the_metric(tiny_model, monkeypatch):
    task = build_task(ATTENTION)
    circuits.patch(tiny_model, task)  # records the base runs
    layers = []
    run_mlp = _ForwardPass._run_mlp
    monkeypatch.setattr(_ForwardPass, "_run_mlp", lambda *args: layers.append(args[2]) or run_mlp(*args))
    effects = circuits.patch(tiny_model, task)
    assert set(layers) == {0}
    assert not effects.per_prompt[4:].any()


@pytest.mark.parametrize(("metric", "receiver"), [(ATTENTION, "a1.h2<k>"), (NEURON, "m1")], ids=["attention", "neuron"])
def test_paths_and_edges_match_reference(get_model_and_reference, backend, metric, receiver):
    model, reference = get_model_and_reference("llama")
    task = build_task(metric)
    target = ("k", 1, 2, None) if metric is ATTENTION else ("mlp_in", 1, None, None)
    patched = []
    for pair in task:
        reference.run_path_patched(pair.clean, pair.corrupt, [("mlp", 0, None, None)], [target], through_mlps=False)
        patched.append(float(read_metric(reference, metric, pair, reference.activations)))
    expected = measure_metric(reference, task) - patched
    paths = circuits.patch_paths(model, task, receiver, senders="m0", through_mlps=False)
    assert_close(compute_raw_changes(paths)[0], expected)
    other_edges = [edge for edge in paths.shape.edges if str(edge) != f"m0->{receiver}"]
    faithfulness = circuits.evaluate(model, task, Circuit(other_edges, "edge"))
    assert_close(faithfulness.full - faithfulness.circuit, expected)


@pytest.mark.parametrize("metric", [ATTENTION, NEURON], ids=["attention", "neuron"])
def test_attribution_matches_autograd(get_model_and_reference, backend, metric):
    model, reference = get_model_and_reference("llama")
    task = build_task(metric)
    expected = []
    for pair in task:
        corrupt = reference.run_with_cache(pair.corrupt)[1]["head", 0]
        weights = torch.zeros(4, 1, requires_grad=True)

        def interpolate(site, layer, z, corrupt=corrupt, weights=weights):
            return z + weights * (corrupt - z) if (site, layer) == ("head", 0) else None

        value = read_metric(reference, metric, pair, reference.run_with_cache(pair.clean, interpolate)[1])
        expected.append(-torch.autograd.grad(value, weights)[0][:, 0].numpy())
    assert_close(compute_raw_changes(circuits.attribute(model, task, "head", steps=1))[:4], np.array(expected).T)
    edges = circuits.attribute(model, task, steps=1)
    is_from_head = [name.startswith("a0.h1->") for name in edges.names]
    assert_close(compute_raw_changes(edges)[is_from_head].sum(0), np.array(expected)[:, 1])


def test_circuit_matches_reference_if_the_metric_head_is_ablated(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = build_task(ATTENTION)
    ablated_heads = [target for target in list_targets("head") if target[1:] != (0, 1)]
    faithfulness = circuits.evaluate(model, task, ["a0.h1"])
    assert_close(faithfulness.circuit, measure_patched(reference, task, "clean", ablated_heads))
    assert np.isnan(faithfulness.kl)
    assert "KL" not in faithfulness.sentence()


def test_feature_metric_matches_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    dictionary = Autoencoder(threshold=-5.0)
    task = build_task(ActivationMetric("r2.f3"))

    def read_feature(pair, targets):
        hook = build_patch_hook(reference.run_with_cache(pair.corrupt)[1], targets)
        return float(dictionary.encode(reference.run_with_cache(pair.clean, hook)[1]["resid", 2])[-1, 3])

    expected = [
        [read_feature(pair, []) - read_feature(pair, [("mlp", layer, None, None)]) for pair in task]
        for layer in range(3)
    ]
    effects = circuits.patch(model, task, "mlp", direction="noise", dictionaries={"r2": dictionary})
    assert_close(compute_raw_changes(effects), np.array(expected))
    with pytest.raises(ValueError, match="Features need dictionaries"):
        circuits.patch(model, task)


def test_metric_reads_aligned_positions_in_unequal_length_prompts(get_model_and_reference):
    model, reference = get_model_and_reference()
    pair = PromptPair([5, 6, 7, 8, 9, 10], [5, 6, 20, 9, 10], positions={"key": 4})
    summary = circuits.summarize(model, Task([pair], metric=AttentionMetric("1.0", "end", "key"), align_end=True))
    assert_close(summary.corrupt[0], float(reference.run_with_cache(pair.corrupt)[1]["pattern", 1][-1, 0, 3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, task: circuits.patch(model, task, layers=[1, 2]), "upstream of or parallel to every"),
        (lambda model, task: circuits.patch(model, task, "v", layers=1), "upstream of or parallel to every"),
        (lambda model, task: circuits.attribute(model, task, "neuron", layers=1), "upstream of or parallel to every"),
        (lambda model, task: circuits.evaluate(model, task, ["a2.h0"], layers=2), "upstream of or parallel to every"),
        (lambda model, task: circuits.find_circuit(model, task, layers=2, held_out=False), "upstream of or parallel"),
        (lambda model, task: circuits.patch_paths(model, task, "a2.h0<q>"), "upstream of or parallel to every"),
        (lambda model, task: circuits.patch_paths(model, task, "logits"), "upstream of the receiver logits"),
        (lambda model, task: circuits.patch(model, task.replace(metric=AttentionMetric("1.2", 0, 2))), "Swap query"),
        (lambda model, task: circuits.patch(model, task.replace(metric=AttentionMetric("1.2", "S2", 0))), "'S2'"),
        (lambda model, task: circuits.patch(model, task.replace(metric=AttentionMetric("1.9", 1, 0))), "no a1.h9"),
    ],
)
def test_invalid_use_is_rejected_before_the_prompts_run(tiny_model, monkeypatch, call, message):
    monkeypatch.delattr("circuits.engine.execution.batch.PairBatch.record_activations")
    with pytest.raises(ValueError, match=message):
        call(tiny_model, build_task(ATTENTION))


def test_direction_width_and_edge_support_are_checked(tiny_model):
    with pytest.raises(ValueError, match="direction has 5 values, but it must have 24"):
        circuits.patch(tiny_model, build_task(ActivationMetric("r2", DIRECTION[:5])))
    with pytest.raises(ValueError, match="No edge ends at r2"):
        circuits.attribute(tiny_model, build_task(ActivationMetric("r2", DIRECTION)))


def test_saved_result_restores_its_metric(tiny_model, tmp_path):
    metric = ActivationMetric("r2", DIRECTION)
    circuits.patch(tiny_model, build_task(metric)).save(tmp_path / "effects.json")
    loaded = circuits.load(tmp_path / "effects.json")
    assert loaded.provenance.get_metric() == metric
    assert "projection of r2@end" in repr(loaded)


@pytest.mark.parametrize(
    ("level", "method", "expected"),
    [("head", "mask", {"a0.h1"}), ("edge", "gradient", {"input->a0.h1<v>", "a0.h1->a1.h2<v>"})],
)
def test_search_finds_the_planted_input_of_a_head(level, method, expected):
    model = planted.build_model()
    pairs = [pair for pair in planted.build_task(200) if pair.answer == 1][:16]
    direction = torch.eye(planted.D_MODEL)[planted.ANSWER_SUBSPACE][1]
    task = Task(pairs, metric=ActivationMetric("a1.h2", direction))
    circuit = circuits.find_circuit(model, task, level, method=method, held_out=False)
    assert set(circuit.names) - {"a1.h2"} == expected


def test_previous_token_head_has_largest_effect_on_induction_attention(gpt2):
    task = circuits.tasks.ioi(gpt2, 4, corruption="abc", metric=AttentionMetric("a5.h5", "S2", "S1+1"))
    assert circuits.patch(gpt2, task, direction="noise", layers=4).top(1).index[0] == "a4.h11"
