"""Tests edge attribution against finite differences of the reference implementation, and against exact patching."""

import gc
from functools import cache

import numpy as np
import pytest
import tiny
from assertions import assert_close
from reference_model import ReferenceModel

import circuits
from circuits import PromptPair, Task
from circuits.engine.edges.gradients import GradientEdgeStream

TASK = tiny.build_task(1, seed=3)
EDGE_NAMES = ["input->a0.h1<q>", "a0.h2->a1.h3<k>", "m0->a2.h0<v>", "a1.h1->m2", "a0.h0->logits"]


@cache
def build_float64_reference(family):
    return ReferenceModel(tiny.build_hugging_face_model(family).double())


@cache
def compute_finite_differences(family, clean_fraction, epsilon=0.01):
    """Return the derivative for each of `EDGE_NAMES`, with the embeddings `clean_fraction` of the way to clean."""
    reference = build_float64_reference(family)
    clean_outputs, corrupt_outputs = (
        reference.compute_source_outputs(reference.run_with_cache(ids)[1]) for ids in (TASK[0].clean, TASK[0].corrupt)
    )
    embedding_offset = (1 - clean_fraction) * (corrupt_outputs["input"] - clean_outputs["input"])

    def compute_perturbed_metric(edge_name, scale):
        source_name, target_name = edge_name.split("->")
        perturbation = scale * (clean_outputs[source_name] - corrupt_outputs[source_name])

        def compute_offset(reader_name, _):
            return embedding_offset + perturbation * (reader_name == target_name)

        (metric_value,) = reference.compute_metric_values(
            TASK, lambda _, ids, __: reference.run_with_reader_offsets(ids, compute_offset)
        )
        return metric_value

    return [
        (compute_perturbed_metric(name, epsilon) - compute_perturbed_metric(name, -epsilon)) / (2 * epsilon)
        for name in EDGE_NAMES
    ]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama", "qwen3"])
@pytest.mark.parametrize("steps", [1, 3])
def test_edge_attribution_matches_finite_differences(get_model_and_reference, family, steps):
    model, _ = get_model_and_reference(family)
    (gap,) = np.subtract(*build_float64_reference(family).compute_baselines(TASK))
    expected = np.mean([compute_finite_differences(family, step / steps) for step in range(1, steps + 1)], 0) / gap
    for use_hooks in (False, True):
        with circuits.settings(hooks=use_hooks):
            attributions = circuits.attribute(model, TASK, steps=steps)
        assert_close([attributions[name] for name in EDGE_NAMES], expected, 5e-4)


def test_attribution_frees_edge_streams(get_model_and_reference):
    def count_streams():
        gc.collect()
        return sum(type(instance) is GradientEdgeStream for instance in gc.get_objects())

    model, _ = get_model_and_reference()
    initial_count = count_streams()
    circuits.attribute(model, tiny.build_task(3))
    assert count_streams() == initial_count


@pytest.mark.parametrize("level", ["edge", "head"])
def test_mib_integration_starts_at_corrupt_prompt(get_model_and_reference, level):
    """MIB's two steps are the corrupt endpoint and the midpoint, as are the default steps on swapped prompts."""
    model, _ = get_model_and_reference()
    task = tiny.build_task(3)
    swapped_task = Task([PromptPair(pair.corrupt, pair.clean, pair.answer, pair.wrong) for pair in task])

    def compute_metric_changes(task, **options):
        attributions = circuits.attribute(model, task, level, steps=2, **options)
        return attributions.values * (attributions.clean - attributions.corrupt).mean()

    assert_close(compute_metric_changes(task, mib=True), -compute_metric_changes(swapped_task))


def test_attributions_sum_over_outgoing_edges_and_positions(get_model_and_reference, backend):
    model, _ = get_model_and_reference("llama")
    pairs = tiny.build_task(lengths=(5, 5))
    task = Task([PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong) for pair in pairs])
    edges, nodes = (circuits.attribute(model, task, level, steps=2) for level in ("edge", "node"))
    for name in ("a0.h1", "m1"):
        is_outgoing = [edge.startswith(f"{name}->") for edge in edges.names]
        assert_close(edges.per_prompt[is_outgoing].sum(0), nodes.per_prompt[nodes.index(name)])
    for totals in (edges, nodes):
        with circuits.settings(batch_size=2):
            by_position = circuits.attribute(model, task, totals.site, steps=2, by_position=True)
        assert_close(by_position.per_prompt.reshape(len(totals), 5, -1).sum(1), totals.per_prompt)


def test_exact_edge_effects_equal_direct_path_effects(get_model_and_reference):
    model, _ = get_model_and_reference()
    task = tiny.build_task()
    effects = circuits.attribute(model, task, check=4)
    assert effects.exact.sum() == 4
    for index in np.flatnonzero(effects.exact):
        edge = effects.members[index]
        path_effects = circuits.patch_paths(model, task, edge.reader, senders=edge.source, through_mlps=False)
        assert_close(effects.per_prompt[index], path_effects.per_prompt[0])


def test_single_step_attribution_with_kl_metric_is_rejected(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match="no gradient at the clean run"):
        circuits.attribute(model, tiny.build_task(metric="kl"), steps=1)
