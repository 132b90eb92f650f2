"""Assert that each feature agrees with `ReferenceModel`. The assertions take a bridge, its reference and a task."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from reference_model import build_patch_hook, to_patch_target

import circuits
from circuits import Circuit, Component
from circuits.components import parse_member
from circuits.engine import ActivationSource, Complement, EdgeReplacement, Intervention, TaskRunner
from circuits.model_dimensions import ModelDimensions

TOLERANCES = {"atol": 2e-4, "rtol": 2e-4}


def compute_reference_effects(reference, task, component, site):
    """Return the per-pair denoising effects of `component` at `site`, according to `reference`."""
    targets = [to_patch_target(component, site=site)]
    return reference.compute_effects(
        task, "denoise", lambda _, base, source: reference.run_patched(base, source, targets)
    )


def assert_sweep_matches(model, reference, task, site, **settings):
    """Compare the first, middle, last and largest effects of a sweep over `site` with `reference`."""
    effects = circuits.patch(model, task, site, **settings)
    for row in {0, len(effects) // 2, len(effects) - 1, int(np.abs(effects.values).argmax())}:
        expected = compute_reference_effects(reference, task, effects.members[row], site)
        np.testing.assert_allclose(effects.per_prompt[row], expected, **TOLERANCES)
    assert np.abs(effects.values).max() > 1e-3


def assert_uses_fast_path(model, reference, task):
    assert circuits.summarize(model, task).provenance.engine == "fast"


def assert_sweeps_match(model, reference, task):
    for site in ("head", "q", "k", "v", "pattern", "attn", "mlp", "resid"):
        assert_sweep_matches(model, reference, task, site)


def assert_hook_sweeps_match(model, reference, task):
    with circuits.settings(hooks=True):
        for site in ("head", "q", "k", "v", "pattern", "attn", "mlp"):
            assert_sweep_matches(model, reference, task[:2], site, layers=1)
        if ModelDimensions.from_model(model).n_experts:
            assert_sweep_matches(model, reference, task[:2], "expert", layers=2)


def assert_neuron_effects_match(model, reference, task):
    assert_sweep_matches(model, reference, task, "neuron", layers=1)


def assert_expert_effects_match(model, reference, task):
    assert_sweep_matches(model, reference, task, "expert")
    top_expert = circuits.patch(model, task, "expert", ablation="zero").top(1).index[0]
    actual = circuits.patch(model, task, "mlp", without=top_expert, ablation="zero")
    expected = reference.compute_baselines(task, build_patch_hook(0.0, [to_patch_target(parse_member(top_expert))]))
    np.testing.assert_allclose([actual.clean, actual.corrupt], expected, **TOLERANCES)


def assert_path_effects_match(model, reference, task):
    senders = [list(ModelDimensions.from_model(model).source_indices)[1], Component("mlp", 0)]

    def run_path(sender, receiver, pair, base, source):
        return reference.run_path_patched(base, source, [to_patch_target(sender)], [to_patch_target(receiver)])

    for receiver in (Component("v", 1, 2), Component("mlp", 2), Component("logits")):
        effects = circuits.patch_paths(model, task, receiver, senders=senders)
        for row, sender in enumerate(senders):
            expected = reference.compute_effects(task, "noise", partial(run_path, sender, receiver))
            np.testing.assert_allclose(effects.per_prompt[row], expected, **TOLERANCES)


def assert_edge_circuits_match(model, reference, task):
    """Compare full, empty and random edge circuits with `reference`, and edge attributions with finite differences."""
    dimensions = ModelDimensions.from_model(model)
    rng = random.Random(0)
    task = task[:1]
    full_graph = circuits.evaluate(model, task, dimensions.edges)
    np.testing.assert_allclose([full_graph.circuit, full_graph.empty], reference.compute_baselines(task), **TOLERANCES)

    def run_circuit(edge_names, pair, clean_ids, corrupt_ids):
        corrupt_outputs = reference.compute_source_outputs(reference.run_with_cache(corrupt_ids)[1])

        def compute_offset(reader, outputs):
            sources = list(outputs)[: dimensions.count_upstream_sources(parse_member(reader))]
            ablated_sources = [source for source in sources if f"{source}->{reader}" not in edge_names]
            return sum(corrupt_outputs[source] - outputs[source] for source in ablated_sources)

        return reference.run_with_reader_offsets(clean_ids, compute_offset)

    for edge_fraction in (0.7, 0.25):
        edge_names = {str(edge) for edge in dimensions.edges if rng.random() < edge_fraction}
        expected = reference.compute_metric_values(task, partial(run_circuit, edge_names))
        np.testing.assert_allclose(circuits.evaluate(model, task, edge_names).circuit, expected, **TOLERANCES)
    _assert_attributions_match_finite_differences(model, task, full_graph.full[0])


def _assert_attributions_match_finite_differences(model, task, clean_metric, step_size=5e-4):
    dimensions = ModelDimensions.from_model(model)
    estimates = circuits.attribute(model, task, steps=1)
    runner = TaskRunner(model, task)
    for name in estimates.top(3).index:
        reader_index, source_index = dimensions.get_edge_index(parse_member(name))
        keep_masks = torch.from_numpy(dimensions.valid_edge_mask).float().repeat(2, 1, 1, 1)
        keep_masks[:, 0, reader_index, source_index] += torch.tensor([step_size, -step_size])
        edges = EdgeReplacement(Complement(keep_masks), ActivationSource.CORRUPT)
        forward_metric, backward_metric = runner.run_intervention(Intervention(ActivationSource.CLEAN, edges=edges))[
            :, 0
        ]
        differences = [(forward_metric - backward_metric) / 2]
        if dimensions.n_experts:  # if the routing changes within one step, only the opposite difference is valid
            differences += [forward_metric - clean_metric, clean_metric - backward_metric]
        gradients = [difference / step_size / runner.gap for difference in differences]
        assert any(estimates[name] == pytest.approx(gradient, rel=0.02) for gradient in gradients)


def assert_link_circuit_matches(model, reference, task):
    task = task[:1]
    rng = random.Random(0)
    all_links = circuits.attribute(model, task, "link", steps=1, by_position="tokens").members
    link_weights = {link: 1 for link in all_links if rng.random() < 0.6}
    actual = circuits.evaluate(model, task, Circuit(list(link_weights))).circuit
    expected = reference.compute_metric_values(
        task, lambda _, clean_ids, corrupt_ids: reference.run_with_link_weights(clean_ids, corrupt_ids, link_weights)
    )
    np.testing.assert_allclose(actual, expected, **TOLERANCES)


def assert_gated_model_matches(model, reference, task):
    gated_model = circuits.add_gates(model, gate="score")

    def apply_score_gate(site, layer, value):
        return value * (reference.activations["scores", layer] > 0) if site == "pattern" else None

    summary = circuits.summarize(gated_model, task)
    expected = reference.compute_baselines(task, apply_score_gate)
    np.testing.assert_allclose([summary.clean, summary.corrupt], expected, **TOLERANCES)
    assert summary.provenance.engine.split()[0] == circuits.summarize(model, task).provenance.engine.split()[0]
    assert 0.1 < circuits.sparsity(gated_model, torch.tensor([task[0].clean])).density < 0.9


def assert_readouts_match(model, reference, task):
    """Compare logit attribution, head outputs and the logit lens with `reference`."""
    attributions = circuits.logit_attribution(model, task)
    np.testing.assert_allclose(attributions.per_prompt.sum(0), reference.compute_baselines(task)[0], **TOLERANCES)

    head_outputs = circuits.activations(model, task, "head_out", layers=1).clean
    expected_outputs = reference.compute_source_outputs(reference.run_with_cache(task[0].clean)[1])
    torch.testing.assert_close(head_outputs[0, 0, : len(task[0].clean), 2], expected_outputs["a1.h2"], **TOLERANCES)

    def unembed_layer_1_residual(pair, clean_ids, corrupt_ids):
        residual = reference.run_with_cache(clean_ids)[1]["resid", 1]
        hook = build_patch_hook({("logits", 0): residual}, [("logits", 0, None, None)])
        return reference.run_with_cache(clean_ids, hook)[0]

    expected = reference.compute_metric_values(task, unembed_layer_1_residual)
    np.testing.assert_allclose(circuits.logit_lens(model, task).per_prompt[1], expected, **TOLERANCES)
