"""Tests circuit evaluation at the edge, node and head levels against the reference implementation."""

import random
from functools import cache

import numpy as np
import pytest
import tiny
import torch
from assertions import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_model import build_patch_hook, get_token_indices, to_patch_target

import circuits
from circuits import Circuit, PromptPair, Task
from circuits.discovery.evidence import sample_connected_edges
from circuits.discovery.scoring import CircuitScorer
from circuits.engine import ActivationSource, Scope, TaskRunner
from circuits.model_dimensions import ModelDimensions

EDGE_FAMILIES = ["gpt2", "pythia", "llama", "qwen3"]


def list_edges(model):
    return ModelDimensions.from_model(model).edges


def compute_outputs(reference, ids):
    """Return each source's output on the sequence `ids`."""
    return reference.compute_source_outputs(reference.run_with_cache(ids)[1])


def evaluate_reference_circuit(reference, task, all_edges, circuit_edges, get_ablated_outputs):
    """Return the metric values with each edge outside `circuit_edges` carrying `get_ablated_outputs(corrupt_ids)`."""

    @cache
    def list_incoming_edges(reader_name):
        """Return each edge into `reader_name`, with the positions at which the circuit contains it."""
        return [
            (edge, [member.position for member in circuit_edges if member.at(None) == edge])
            for edge in all_edges
            if str(edge.reader) == reader_name
        ]

    def run_circuit(pair, clean_ids, corrupt_ids):
        ablated_outputs = get_ablated_outputs(corrupt_ids)

        def compute_offset(reader_name, outputs):
            offset = 0
            for edge, positions in list_incoming_edges(reader_name):
                ablation_mask = torch.ones(len(clean_ids), 1)
                for position in positions:
                    ablation_mask[slice(None) if position is None else get_token_indices(pair, position)] = 0
                offset = offset + ablation_mask * (ablated_outputs[str(edge.source)] - outputs[str(edge.source)])
            return offset

        return reference.run_with_reader_offsets(clean_ids, compute_offset)

    return reference.compute_metric_values(task, run_circuit)


def assert_both_backends_match(model, task, circuit_edges, expected, **options):
    for use_hooks in (False, True):
        with circuits.settings(hooks=use_hooks):
            assert_close(circuits.evaluate(model, task, circuit_edges, **options).circuit, expected)


def test_gpt2_small_has_32491_edges():
    dimensions = ModelDimensions(12, 12, 768, 64, 3072, False)
    names = Scope("edge").list_member_names(dimensions)
    assert len(dimensions.edges) == len(set(names)) == 32_491
    assert names == list(map(str, dimensions.edges))


@pytest.mark.parametrize("family", EDGE_FAMILIES)
@pytest.mark.parametrize("density", [0.15, pytest.param(0.7, marks=pytest.mark.transformer_lens)])
def test_random_edge_circuit_matches_reference(get_model_and_reference, family, density):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(3)
    rng = random.Random(1)
    all_edges = list_edges(model)
    edges = [edge.at(rng.choice([None, None, "span", "end"])) for edge in all_edges if rng.random() < density]
    expected = evaluate_reference_circuit(
        reference, task, all_edges, edges, lambda ids: compute_outputs(reference, ids)
    )
    assert_both_backends_match(model, task, edges, expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "pythia", "gemma2"])
@settings(max_examples=3)
@given(seed=st.integers(0, 999), ablation=st.sampled_from(["corrupt", "zero"]), batch_size=st.sampled_from([None, 2]))
def test_node_reuse_across_circuits_matches_separate_evaluation(
    get_model_and_reference, family, seed, ablation, batch_size
):
    """The fast backend reuses nodes across these circuits, and computes some MLPs at the output tokens only."""
    model, _ = get_model_and_reference(family)
    task = tiny.build_task(3, answer_lengths=(1, 2))
    rng = np.random.default_rng(seed)
    edge_indices = sample_connected_edges(ModelDimensions.from_model(model), rng.integers(12, 40), rng)
    subsets = [np.delete(edge_indices, index) for index in range(len(edge_indices))]
    with circuits.settings(batch_size=batch_size):
        actual = CircuitScorer(TaskRunner(model, task), Scope("edge"), ablation=ablation).evaluate_subsets(subsets)
    with circuits.settings(hooks=family != "gemma2"):  # the hook backend has no edges for Gemma 2
        scorer = CircuitScorer(TaskRunner(model, task), Scope("edge"), ablation=ablation)
        expected = [scorer.evaluate_subsets([subset])[0] for subset in subsets]
    assert_close(actual, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_edge_circuit_on_end_aligned_prompts_matches_reference(get_model_and_reference, family):
    model, reference = get_model_and_reference(family)
    task = tiny.UNEQUAL_LENGTH_TASK
    corrupt_outputs = compute_outputs(reference, task[0].corrupt)
    ablated_outputs = {name: output[tiny.ALIGNED_POSITIONS["noise"]] for name, output in corrupt_outputs.items()}
    edges = random.Random(0).sample(list_edges(model), 90)
    expected = evaluate_reference_circuit(reference, task, list_edges(model), edges, lambda _: ablated_outputs)
    assert_both_backends_match(model, task, edges, expected)


@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_edge_circuit_under_zero_and_mean_ablation_matches_reference(get_model_and_reference, ablation):
    model, reference = get_model_and_reference()
    pairs = tiny.build_task(2, lengths=(5, 5))
    task = Task([PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong) for pair in pairs])
    first, second = (compute_outputs(reference, pair.corrupt) for pair in task)
    ablated_outputs = {name: (first[name] + second[name]) / 2 * (ablation == "mean") for name in first}
    edges = random.Random(0).sample(list_edges(model), 40)
    expected = evaluate_reference_circuit(reference, task, list_edges(model), edges, lambda _: ablated_outputs)
    assert_both_backends_match(model, task, edges, expected, ablation=ablation)


@pytest.mark.parametrize("family", [*EDGE_FAMILIES, "olmo", "mistral", "qwen2"])
def test_full_graph_equals_clean_run_and_empty_graph_equals_corrupt_run(get_model_and_reference, backend, family):
    model, reference = get_model_and_reference(family)
    task = tiny.orient_pairs(model, tiny.build_task(answer_lengths=(1, 2)))
    faithfulness = circuits.evaluate(model, task, list_edges(model))
    assert_close([faithfulness.circuit, faithfulness.empty], reference.compute_baselines(task))
    assert (faithfulness.explained, faithfulness.error, faithfulness.kl) == pytest.approx((1, 0, 0), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "olmo2"])
@pytest.mark.parametrize("level", ["head", "node"])
def test_head_and_node_circuit_statistics_match_reference(get_model_and_reference, backend, family, level):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task()
    mlps = ["m0", "m2@end"] if level == "node" else []
    circuit = Circuit(["a0.h1", "a1.h0@word", "a1.h0@span", "a2.h3", *mlps], level=level)
    all_targets = [to_patch_target(member) for member in Scope(level).list_members(ModelDimensions.from_model(model))]

    def evaluate_members(members):
        def run_circuit(pair, clean_ids, corrupt_ids):
            ablate_all = build_patch_hook(reference.run_with_cache(corrupt_ids)[1], all_targets)
            member_targets = [to_patch_target(member, pair) for member in members]

            def ablate_non_members(site, layer, value):
                restore_members = build_patch_hook({(site, layer): value}, member_targets)
                return restore_members(site, layer, ablate_all(site, layer, value))

            return reference.run_with_cache(clean_ids, ablate_non_members)[0]

        return reference.compute_metric_values(task, run_circuit)

    full_values, _ = reference.compute_baselines(task)
    circuit_values = evaluate_members(circuit)
    empty_values = evaluate_members([])
    gap = (full_values - empty_values).mean()
    faithfulness = circuits.evaluate(model, task, circuit)
    assert_close(faithfulness.explained, (circuit_values - empty_values).mean() / gap)
    assert_close(faithfulness.error, np.abs(circuit_values - full_values).mean() / abs(gap))
    assert faithfulness.low < faithfulness.explained < faithfulness.high


@pytest.mark.parametrize("level", ["node", "edge"])
def test_soft_mask_gradient_matches_finite_differences(get_model_and_reference, backend, level):
    """At the edge level, this checks the custom backward pass of the delta buffer."""
    model, _ = get_model_and_reference("llama")
    runner = TaskRunner(model, tiny.build_task(3))
    masks = CircuitScorer(runner, Scope(level)).masks
    generator = torch.Generator().manual_seed(0)
    weights = (0.2 + 0.6 * torch.rand(1, len(masks), generator=generator)).requires_grad_()
    step = 3e-3 * torch.randn(weights.shape, generator=generator)

    def build_intervention(keep_weights):
        return masks.build_intervention(masks.scatter_weights(keep_weights), ActivationSource.CORRUPT, None)

    pair_indices = [0, 1, 2]
    gradient = runner.compute_gradient(
        build_intervention(weights),
        weights,
        pair_indices,
        pair_indices,
        lambda output, _: runner.compute_metric(output),
    )
    upper, lower = (runner.run_intervention(build_intervention(weights + sign * step)).sum() for sign in (1, -1))
    assert float((gradient * step).sum()) == pytest.approx((upper - lower) / 2, rel=0.01)


@pytest.mark.parametrize(
    ("family", "edge", "message"),
    [("pythia", "a1.h0->m1", "a1.h0->m1.*(beside|parallel)"), ("gpt2", "a1.h0->a1.h1<q>", "no edge a1.h0->a1.h1<q>")],
)
def test_nonexistent_edge_is_rejected(get_model_and_reference, family, edge, message):
    model, _ = get_model_and_reference(family)
    with pytest.raises(ValueError, match=message):
        circuits.evaluate(model, tiny.build_task(), [edge])
