"""Tests of `intervene` against the reference implementation."""

import numpy as np
import planted
import pytest
import tiny
import torch
from patching_checks import TOLERANCE
from reference_model import to_patch_target

import circuits
from circuits.components import parse_member

VECTOR = torch.randn(24, generator=torch.Generator().manual_seed(0))
PROJECTION = torch.outer(VECTOR, VECTOR) / VECTOR.square().sum()
EDITS = {
    "joint_patch": {"a0.h1": "corrupt", "a2.h3@end": "corrupt", "m1@span": "corrupt"},
    "zero_ablation": {"m1.n5": "zero", "a1.h0@word": "zero"},
    "scaling": {"a1.h2": lambda x, _: 2 * x, "m0.n3@span": lambda x, _: -3 * x},
    "steering": {"r1@word": lambda x, _: x + VECTOR, "r3": lambda x, _: x - VECTOR},
    "subspace_patch": {"r2": lambda x, other: x + (other - x) @ PROJECTION},
    "attention_sites": {"a1.h1<v>": lambda x, other: 3 * other - x, "a0": lambda x, _: x.relu()},
    "ordered_edits": {"r1@span": lambda x, _: 2 * x, "r1": "corrupt", "r1@end": lambda x, _: x + VECTOR},
}


def compute_reference_metrics(reference, task, edits, direction="noise"):
    """Compute the metric on each pair of `task`, with `edits` applied to `reference` in order."""

    def run_edited(pair, clean_ids, corrupt_ids):
        base_ids, source_ids = (clean_ids, corrupt_ids) if direction == "noise" else (corrupt_ids, clean_ids)
        _, source_cache = reference.run_with_cache(source_ids)

        def apply_edits(site, layer, activation):
            activation = activation.clone()
            for name, edit in edits.items():
                target_site, target_layer, unit, tokens = to_patch_target(parse_member(name), pair)
                is_final_residual = (site, target_site, target_layer) == ("logits", "resid", reference.n_layers)
                if (target_site, target_layer) == (site, layer) or is_final_residual:
                    index = slice(None) if tokens is None else tokens, slice(None) if unit is None else unit
                    other = source_cache[site, layer][index]
                    if isinstance(edit, str):
                        activation[index] = {"corrupt": other, "zero": 0}[edit]
                    else:
                        activation[index] = edit(activation[index], other)
            return activation

        return reference.run_with_cache(base_ids, apply_edits)[0]

    return reference.compute_metric_values(task, run_edited)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("case", EDITS)
def test_edits_match_reference(get_model_and_reference, backend, family, case):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(4, answer_lengths=(1, 2))
    result = circuits.intervene(model, task, EDITS[case])
    clean, corrupt = reference.compute_baselines(task)
    expected = compute_reference_metrics(reference, task, EDITS[case])
    np.testing.assert_allclose(result.scores, expected, **TOLERANCE)
    assert result.effect == pytest.approx((clean - expected).mean() / (clean - corrupt).mean(), abs=1e-3)
    assert np.abs(expected - clean).max() > 0.01


@pytest.mark.parametrize("case", ["joint_patch", "subspace_patch"])
def test_denoising_edits_corrupt_run(get_model_and_reference, case):
    model, reference = get_model_and_reference()
    task = tiny.build_task()
    result = circuits.intervene(model, task, EDITS[case], direction="denoise")
    expected = compute_reference_metrics(reference, task, EDITS[case], "denoise")
    np.testing.assert_allclose(result.scores, expected, **TOLERANCE)


@pytest.mark.parametrize("name", ["a1.h2", "m0", "r2", "a2", "m1.n4"])
@pytest.mark.parametrize(
    ("direction", "ablation"), [("noise", "corrupt"), ("denoise", "corrupt"), ("noise", "mean"), ("noise", "zero")]
)
def test_single_ablation_matches_patch(get_model_and_reference, name, direction, ablation):
    model, _ = get_model_and_reference()
    task = tiny.build_task(6, lengths=(6, 6))
    component = parse_member(name)
    effects = circuits.patch(
        model, task, component.site, direction=direction, ablation=ablation, layers=component.layer
    )
    result = circuits.intervene(model, task, {name: ablation}, direction=direction)
    expected = effects.to_frame().loc[name, ["effect", "low", "high"]].astype(float)
    np.testing.assert_allclose([result.effect, result.low, result.high], expected, atol=1e-3, rtol=1e-3)


def test_batched_variants_match_separate_calls(get_model_and_reference, backend):
    model, _ = get_model_and_reference()
    task = tiny.build_task()
    labelled_variants = {
        scale: {"r1": lambda x, _, scale=scale: x + scale * VECTOR, "a2.h0": "zero"} for scale in np.linspace(-1, 1, 3)
    }
    unlabelled_variants = list(EDITS.values())
    labelled_result = circuits.intervene(model, task, labelled_variants)
    unlabelled_result = circuits.intervene(model, task, unlabelled_variants)
    for actual, variants in ((labelled_result, labelled_variants.values()), (unlabelled_result, unlabelled_variants)):
        expected = [circuits.intervene(model, task, edits) for edits in variants]
        np.testing.assert_allclose(actual.scores, [result.scores for result in expected], **TOLERANCE)
        assert [predictions[0][0] for predictions in actual.top[1:]] == [result.top[1][0][0] for result in expected]
    assert list(labelled_result.plot().data[1].x) == [-1, 0, 1]


def test_edit_function_receives_task_level_pair_indices(get_model_and_reference, backend):
    model, _ = get_model_and_reference()
    edits = {"r1": lambda x, _, pair: x + (pair[:, None] == 4) * VECTOR}
    with circuits.settings(batch_size=4):
        result = circuits.intervene(model, tiny.build_task(6), edits)
    assert np.flatnonzero(np.abs(result.per_prompt) > 1e-4).tolist() == [4]


def test_result_stores_top_predictions_before_and_after_edit():
    task = planted.build_task(8)
    before, after = circuits.intervene(planted.build_model(), task, ["a0.h1"], shown=3).top
    token, probability = before[0]
    assert token == str(task[3].answer)
    assert probability > 0.9
    assert after[0][0] == str(task[3].wrong)


def test_gradients_propagate_to_edit_tensors_and_not_to_model_weights(backend):
    model = tiny.build_model()
    task = tiny.build_task(5)
    vector = VECTOR.clone().requires_grad_()

    def compute_total_metric(steering_vector):
        return circuits.intervene(model, task, {"r1@word": lambda x, _: x + steering_vector}).scores.sum()

    with circuits.settings(batch_size=2):
        compute_total_metric(vector).backward()
    step = 0.01 * VECTOR.roll(1)
    finite_difference = float(compute_total_metric(VECTOR + step) - compute_total_metric(VECTOR - step)) / 2
    assert float(vector.grad @ step) == pytest.approx(finite_difference, rel=0.02)
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())


def test_gradient_ascent_on_effect_learns_causal_subspace():
    model = planted.build_model()
    task = planted.build_task(32)
    parameters = torch.randn(40, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    optimizer = torch.optim.Adam([parameters], 0.2)
    effects = []
    for _ in range(25):
        basis = torch.linalg.qr(parameters).Q
        result = circuits.intervene(model, task, {"r1": lambda x, other, q=basis: x + (other - x) @ q @ q.T})
        optimizer.zero_grad()
        (-result.effect).backward()
        optimizer.step()
        effects.append(result.effect.item())
    assert effects[0] < 0.4
    assert effects[-1] > 0.9
    assert "Effect" in repr(result)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({}, "no edits"),
        ({"r1": "steer"}, "must be .corrupt"),
        ({"r1": VECTOR}, "or a function"),
        ({"r1": lambda x: x}, "two tensors"),
        ({"r1": lambda x, _: None}, "returned None"),
        ({"r1": lambda x, _: x[:, :3]}, "returned shape"),
        ({"r1": lambda x, _: x / 0}, "NaN"),
        ({"r9": "zero"}, "has no r9"),
        ({"r1@nowhere": "zero"}, "no position"),
        ({"r1.f3": "zero"}, "need dictionaries"),
    ],
)
def test_intervene_rejects_invalid_edits(get_model_and_reference, edits, message):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match=message):
        circuits.intervene(model, tiny.build_task(), edits)
