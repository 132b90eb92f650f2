"""Tests of `patch` against the reference implementation and TransformerLens hooks."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from patching_checks import SWEEP_SITES, assert_nonzero_and_close
from reference_model import ReferenceModel, build_patch_hook, to_patch_target

import circuits
from circuits import PromptPair, Task

TOY_CONFIGS = [
    {"attn_only": True},
    {"attn_only": True, "normalization_type": None},
    {"normalization_type": "LNPre", "act_fn": "relu"},
    {
        "positional_embedding_type": "rotary",
        "rotary_dim": 4,
        "normalization_type": "RMS",
        "gated_mlp": True,
        "act_fn": "silu",
    },
    {"n_key_value_heads": 2},
]


def select_evenly_spaced_rows(effects, row_count=4):
    return np.unique(np.linspace(0, len(effects) - 1, row_count).astype(int))


def compute_reference_effects(reference, task, member, site, direction):
    """Compute the per-pair effect of patching `member` at `site` in `reference`."""

    def run_patched(pair, base_ids, source_ids):
        return reference.run_patched(base_ids, source_ids, [to_patch_target(member, pair, site)])

    return reference.compute_effects(task, direction, run_patched)


@cache
def get_reference_effects(reference, answer_lengths, member, site, direction):
    """Return `compute_reference_effects` on a three-pair task, cached so that both backends share the result."""
    task = tiny.build_task(3, answer_lengths=answer_lengths)
    return compute_reference_effects(reference, task, member, site, direction)


def compute_effect_with_hooks(model, task, hook_name, head_index):
    """Compute the denoising effect at `hook_name` with TransformerLens's `run_with_hooks`."""
    totals = np.zeros(3)
    index = (..., slice(None)) if head_index is None else (slice(None), slice(None), head_index)
    for pair in task:
        corrupt_ids = torch.tensor([pair.corrupt])
        clean_logits, clean_cache = model.run_with_cache(torch.tensor([pair.clean]))

        def patch_activation(value, hook, clean_cache=clean_cache):
            value = value.clone()
            value[index] = clean_cache[hook_name].reshape(value.shape)[index]
            return value

        patched_logits = model.run_with_hooks(corrupt_ids, fwd_hooks=[(hook_name, patch_activation)])
        totals += [
            (logits[0, -1, pair.answers[0][0]] - logits[0, -1, pair.wrong_answers[0][0]]).item()
            for logits in (clean_logits, model(corrupt_ids), patched_logits)
        ]
    clean, corrupt, patched = totals
    return (patched - corrupt) / (clean - corrupt)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.CORE_FAMILIES)
def test_effects_match_reference_at_every_site(get_model_and_reference, backend, family):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(3)
    for site, direction in zip(SWEEP_SITES, ("noise", "denoise") * 5, strict=False):
        effects = circuits.patch(model, task, site, direction=direction, layers=1 if site == "neuron" else None)
        assert effects.provenance.engine.startswith(backend), effects.provenance.engine
        rows = select_evenly_spaced_rows(effects)
        expected = [get_reference_effects(reference, (1, 1), effects.members[row], site, direction) for row in rows]
        assert_nonzero_and_close(effects.per_prompt[rows], expected)


@pytest.mark.slow
@given(seed=st.integers(0, 999), batch_size=st.integers(1, 7), direction=st.sampled_from(["noise", "denoise"]))
def test_effects_match_reference_for_random_tasks_and_batch_sizes(get_model_and_reference, seed, batch_size, direction):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(4, seed, lengths=(4, 36), answer_lengths=(1, 1 + seed % 3))
    with circuits.settings(batch_size=batch_size):
        effects = circuits.patch(model, task, direction=direction)
    row = seed % 12
    expected = compute_reference_effects(reference, task, effects.members[row], "head", direction)
    assert_nonzero_and_close(effects.per_prompt[row], expected)


@pytest.mark.parametrize("site", SWEEP_SITES)
def test_named_position_effects_match_reference_with_multi_token_answers(get_model_and_reference, backend, site):
    model, reference = get_model_and_reference("qwen3")
    task = tiny.build_task(3, answer_lengths=(1, 3))
    effects = circuits.patch(model, task, site, by_position=True, layers=2 if site == "neuron" else [0, 2])
    assert set(effects.positions) == {"span", "word", "end", "other"}
    rows = select_evenly_spaced_rows(effects, 6)
    expected = [get_reference_effects(reference, (1, 3), effects.members[row], site, "denoise") for row in rows]
    assert_nonzero_and_close(effects.per_prompt[rows], expected)


def test_token_position_effects_match_reference(get_model_and_reference):
    model, reference = get_model_and_reference()
    task = Task(
        [PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong) for pair in tiny.build_task(lengths=(6, 6))]
    )
    effects = circuits.patch(model, task, "resid", by_position=True)
    assert len(effects) == 3 * 6

    def run_patched(_, base_ids, source_ids):
        return reference.run_patched(base_ids, source_ids, [("resid", 1, None, 4)])

    assert_nonzero_and_close(effects["r1@4"], reference.compute_effects(task, "denoise", run_patched).mean())
    negative_index_effects = circuits.patch(model, task, "resid", by_position=[-2])
    assert negative_index_effects["r1@-2"] == pytest.approx(effects["r1@4"], abs=1e-5)


def test_token_positions_reject_unequal_prompt_lengths(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match="token indices do not align"):
        circuits.patch(model, tiny.build_task(), by_position="tokens")


def test_end_position_includes_answer_positions(get_model_and_reference):
    model, _ = get_model_and_reference()
    task = tiny.build_task(answer_lengths=(2, 3))
    expected = circuits.patch(model, task, layers=2)
    actual = circuits.patch(model, task, layers=2, by_position="end")
    assert_nonzero_and_close(actual.per_prompt, expected.per_prompt)


def test_without_argument_ablates_components_in_source_model(get_model_and_reference):
    model, _ = get_model_and_reference()
    effects = circuits.patch(model, tiny.build_task(), source=model, without=["0.1", "0.2"])
    assert np.abs(effects.values).max() < 1e-4


def test_position_missing_from_corrupt_prompt_is_rejected(get_model_and_reference):
    model, _ = get_model_and_reference()
    task = Task([PromptPair([5, 6, 7, 8, 9, 10], [5, 20, 9, 10], 11, 12, positions={"first": 1})], align_end=True)
    with pytest.raises(ValueError, match="spare tokens"):
        circuits.patch(model, task, "resid", by_position=True)


def test_zero_ablation_applies_to_common_prefix(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = tiny.build_task()
    effects = circuits.patch(model, task, ablation="zero")
    assert effects.provenance.direction == "noise"

    def run_ablated(_, base_ids, __):
        return reference.run_with_cache(base_ids, build_patch_hook(0.0, [("head", 0, 1, None)]))[0]

    assert_nonzero_and_close(effects.per_prompt[1], reference.compute_effects(task, "noise", run_ablated))


@pytest.mark.parametrize("site", ["head", "k", "pattern"])
@pytest.mark.parametrize("batch_size", [1, 100])
def test_mean_ablation_averages_per_template_and_position(get_model_and_reference, backend, site, batch_size):
    model, reference = get_model_and_reference("llama")
    pairs = [*tiny.build_task(4, lengths=(6, 6)), *tiny.build_task(2, seed=1, lengths=(9, 9))]
    task = Task(
        [
            PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong, template=index // 2)
            for index, pair in enumerate(pairs)
        ]
    )

    @cache
    def compute_template_mean(template):
        caches = [reference.run_with_cache(pair.corrupt)[1] for pair in task if pair.template == template]
        return torch.stack([activations[site, 1] for activations in caches]).mean(0)

    def run_ablated(pair, base_ids, _):
        hook = build_patch_hook({(site, 1): compute_template_mean(pair.template)}, [(site, 1, 2, None)])
        return reference.run_with_cache(base_ids, hook)[0]

    with circuits.settings(batch_size=batch_size):
        effects = circuits.patch(model, task, site, ablation="mean")
    assert_nonzero_and_close(effects.per_prompt[6], reference.compute_effects(task, "noise", run_ablated))


def test_mean_ablation_over_two_pairs_emits_warning(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.warns(UserWarning, match="close to corrupt ablation"):
        circuits.patch(model, tiny.build_task(2), ablation="mean")


@pytest.mark.parametrize(("ablation", "direction"), [("corrupt", "noise"), ("corrupt", "denoise"), ("zero", "noise")])
def test_without_argument_ablates_heads_in_every_run(get_model_and_reference, backend, ablation, direction):
    model, reference = get_model_and_reference()
    task = tiny.build_task()
    knockout_targets = [("head", 0, 1, None), ("head", 2, 3, None)]

    def run_with_knockout(token_ids, corrupt_ids, patch_hook=lambda site, layer, value: value):
        knockout_values = reference.run_with_cache(corrupt_ids)[1] if ablation == "corrupt" else 0.0
        knockout_hook = build_patch_hook(knockout_values, knockout_targets)
        return reference.run_with_cache(
            token_ids, lambda site, layer, value: knockout_hook(site, layer, patch_hook(site, layer, value))
        )

    def run_patched(_, clean_ids, corrupt_ids):
        base_ids, source_ids = (clean_ids, corrupt_ids) if direction == "noise" else (corrupt_ids, clean_ids)
        source_values = run_with_knockout(source_ids, corrupt_ids)[1] if ablation == "corrupt" else 0.0
        return run_with_knockout(base_ids, corrupt_ids, build_patch_hook(source_values, [("head", 1, 2, None)]))[0]

    clean = reference.compute_metric_values(task, lambda _, ids, corrupt_ids: run_with_knockout(ids, corrupt_ids)[0])
    corrupt = reference.compute_metric_values(task, lambda _, __, ids: run_with_knockout(ids, ids)[0])
    patched = reference.compute_metric_values(task, run_patched)
    changes = clean - patched if direction == "noise" else patched - corrupt
    effects = circuits.patch(model, task, direction=direction, ablation=ablation, without=["0.1", "L2H3"])
    assert_nonzero_and_close(effects["a1.h2"], changes.mean() / (clean - corrupt).mean())
    assert effects["a0.h1"] == pytest.approx(0, abs=1e-5)


def test_without_argument_ablates_neurons(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = tiny.build_task(3)
    effects = circuits.patch(model, task, without=["m1.n5", "m0.n2"], ablation="zero", layers=2)
    knockout_hook = build_patch_hook(0.0, [("neuron", 1, 5, None), ("neuron", 0, 2, None)])
    assert_nonzero_and_close(effects.clean, reference.compute_baselines(task, knockout_hook)[0])


def test_source_model_supplies_patched_activations(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    source_reference = ReferenceModel(tiny.build_hugging_face_model("llama", seed=1))
    task = tiny.build_task()
    effects = circuits.patch(model, task, "v", source=tiny.build_model("llama", seed=1))

    def run_patched(_, base_ids, __):
        hook = build_patch_hook(source_reference.run_with_cache(base_ids)[1], [("v", 1, 1, None)])
        return reference.run_with_cache(base_ids, hook)[0]

    assert_nonzero_and_close(effects.per_prompt[5], reference.compute_effects(task, "noise", run_patched))
    with pytest.raises(ValueError, match="must match"):
        circuits.patch(model, task, source=get_model_and_reference("qwen3")[0])


@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_effects_match_reference_for_end_aligned_prompts(get_model_and_reference, backend, direction):
    model, reference = get_model_and_reference("llama")
    task = Task([PromptPair([5, 6, 7, 8, 9, 10], [5, 6, 20, 9, 10], 3, 4)])
    source_positions = {"noise": [0, 1, 2, 2, 3, 4], "denoise": [0, 1, 3, 4, 5]}[direction]

    def run_patched(_, base_ids, source_ids):
        source_values = {("head", 1): reference.run_with_cache(source_ids)[1]["head", 1][source_positions]}
        return reference.run_with_cache(base_ids, build_patch_hook(source_values, [("head", 1, 0, None)]))[0]

    effects = circuits.patch(model, task.aligned(model, "end"), direction=direction)
    assert_nonzero_and_close(effects["a1.h0"], reference.compute_effects(task, direction, run_patched))


@pytest.mark.parametrize("family", ["llama", "pythia", "qwen3"])
@pytest.mark.parametrize("site", ["q", "k"])
def test_queries_and_keys_are_patched_per_query_head_before_rotation(get_model_and_reference, backend, family, site):
    model, reference = get_model_and_reference(family)
    task = tiny.UNEQUAL_LENGTH_TASK
    source_positions = tiny.ALIGNED_POSITIONS["noise"]

    def run_patched(_, base_ids, source_ids):
        source_values = reference.run_with_cache(source_ids)[1][site, 1][source_positions]
        offsets = [position - source_position for position, source_position in enumerate(source_positions)]
        rotated_values = reference.shift_rotary_positions(source_values, offsets)
        hook = build_patch_hook({(site, 1): rotated_values}, [(site, 1, 1, None)])
        return reference.run_with_cache(base_ids, hook)[0]

    effects = circuits.patch(model, task, site, direction="noise")
    assert_nonzero_and_close(effects["a1.h1"], reference.compute_effects(task, "noise", run_patched))


@pytest.mark.slow
@pytest.mark.transformer_lens
@pytest.mark.parametrize("family", tiny.HOOKS_ONLY_FAMILIES)
def test_families_without_fast_path_match_run_with_hooks(family):
    model = tiny.build_model(family)
    task = tiny.build_task(3)
    for site, hook_name, head_index in (
        ("head", "attn.hook_z", 2),
        ("v", "attn.hook_v", 2),
        ("mlp", "hook_mlp_out", None),
    ):
        effects = circuits.patch(model, task, site)
        assert effects.provenance.engine.startswith("hooks (the fast path does not support")
        expected = compute_effect_with_hooks(model, task, f"blocks.1.{hook_name}", head_index)
        assert_nonzero_and_close(effects["m1" if head_index is None else "a1.h2"], expected)


@pytest.mark.transformer_lens
@pytest.mark.parametrize("model_type", ["bridge", pytest.param("hooked", marks=tiny.requires_hooked_transformer)])
@pytest.mark.parametrize("config", TOY_CONFIGS, ids=str)
def test_toy_models_match_run_with_hooks(model_type, config, backend):
    model = tiny.build_toy_model(model_type, **config)
    task = tiny.build_task(3)
    for site, hook_name in (("head", "hook_z"), ("q", "hook_q")):
        effects = circuits.patch(model, task, site)
        assert effects.provenance.engine.startswith(backend), effects.provenance.engine
        expected = compute_effect_with_hooks(model, task, f"blocks.1.attn.{hook_name}", 2)
        assert_nonzero_and_close(effects["a1.h2"], expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": "heads"}, "no site 'heads'"),
        ({"direction": "clean"}, "direction is 'clean'"),
        ({"direction": "denoise", "ablation": "zero"}, 'Use direction="noise"'),
        ({"ablation": "median"}, "no ablation 'median'"),
        ({"layers": [3]}, "from 0 to 2"),
        ({"without": ["a0.h4"]}, "has no a0.h4"),
        ({"without": [1.1]}, "is a float"),
        ({"by_position": ["S2"]}, "no position 'S2'"),
        ({"top": 0}, "top is 0"),
    ],
)
def test_patch_rejects_invalid_arguments(get_model_and_reference, arguments, message):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match=message):
        circuits.patch(model, tiny.build_task(), **arguments)
