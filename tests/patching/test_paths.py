"""Tests of `patch_paths` against the reference implementation."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from patching_checks import TOLERANCE
from reference_model import build_patch_hook, to_patch_target

import circuits
from circuits import PromptPair, Task
from circuits.components import parse_members

# Each case has receivers, senders and keyword arguments.
CASES = {
    "logits_receiver": (["logits"], ["a0.h1", "a2.h0", "m0", "m2", "input"], {}),
    "frozen_mlps": (["logits"], ["a0.h1", "m1"], {"through_mlps": False}),
    "multiple_layers": (["a1.h0<q>", "a2.h1<k>", "a2.h2<v>"], ["a0.h3", "a1.h1", "m0", "m1", "input"], {}),
    "mlp_receivers": (["m1", "m2"], ["a0.h0", "a1.h2", "m0"], {"through_mlps": False}),
    "denoised_sender_set": (["a2.h3<v>", "m2"], [["a0.h0", "a1.h1", "m0"], "a0.h2"], {"direction": "denoise"}),
    "positions": (["a2.h1<v>@word", "a2.h0<q>@end", "a1.h2<k>@span"], ["a0.h1@word", ["a0.h0@end", "m0@span"]], {}),
    "logits_and_head_receivers": (["logits", "a2.h0<v>"], ["a0.h1"], {}),
}


def parse_targets(names, pair=None):
    """Convert component `names` to patch targets of the reference implementation."""
    return [to_patch_target(component, pair) for component in parse_members(names)]


def build_multi_token_task():
    return tiny.build_task(3, answer_lengths=(1, 2))


@cache
def get_reference_effects(reference, case):
    """Return the per-pair effect of each sender of `case`, cached so that both backends share the result."""
    receivers, senders, arguments = CASES[case]

    def compute_sender_effects(sender):
        def run_patched(pair, base_ids, source_ids):
            targets = parse_targets(sender, pair), parse_targets(receivers, pair)
            return reference.run_path_patched(base_ids, source_ids, *targets, arguments.get("through_mlps", True))

        return reference.compute_effects(build_multi_token_task(), arguments.get("direction", "noise"), run_patched)

    return np.array([compute_sender_effects(sender) for sender in senders])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "pythia", "qwen3", "olmo2", "gemma2"])
@pytest.mark.parametrize("case", CASES)
def test_path_effects_match_reference(get_model_and_reference, backend, family, case):
    model, reference = get_model_and_reference(family)
    receivers, senders, arguments = CASES[case]
    effects = circuits.patch_paths(model, build_multi_token_task(), receivers, senders=senders, **arguments)
    expected = get_reference_effects(reference, case)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(effects.per_prompt, expected, **TOLERANCE)


def test_default_senders_are_heads_upstream_of_last_receiver(get_model_and_reference):
    model, _ = get_model_and_reference()
    parallel_model, _ = get_model_and_reference("pythia")
    task = tiny.build_task()
    assert circuits.patch_paths(model, task, ["a1.h0<q>", "a2.h0<v>"]).names[-1] == "a1.h3"
    assert circuits.patch_paths(model, task, "m1").names[-1] == "a1.h3"
    assert circuits.patch_paths(parallel_model, task, "m1").names[-1] == "a0.h3"


def test_labelled_sender_set_by_position_matches_explicit_positions(get_model_and_reference):
    model, _ = get_model_and_reference()
    task = tiny.build_task()
    actual = circuits.patch_paths(model, task, "logits", senders={"early": ["0.0", (0, 1)]}, by_position=["word"])
    expected = circuits.patch_paths(model, task, "logits", senders=[{"a0.h1@word", "a0.h0@word"}])
    assert actual["early@word"] == pytest.approx(expected["a0.h0@word+a0.h1@word"])


@pytest.mark.parametrize(
    ("receivers", "senders", "message"),
    [
        (["a1.h0"], None, "cannot be a receiver"),
        ([], None, "no receivers"),
        (["a1.h9<v>"], None, "has no a1.h9<v>"),
        (["a1.h0<v>"], ["a1.h1"], "does not run before"),
        (["a1.h0<v>@S2"], None, "no position 'S2'"),
        (["logits"], ["a0.h0<q>"], "cannot be a sender"),
    ],
)
def test_patch_paths_rejects_invalid_senders_and_receivers(get_model_and_reference, receivers, senders, message):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match=message):
        circuits.patch_paths(model, tiny.build_task(), receivers, senders=senders)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("ablation", ["corrupt", "mean", "zero"])
@pytest.mark.parametrize("without", [[], ["a1.h2", "m0"]])
def test_path_effects_match_reference_with_ablations_and_knockouts(
    get_model_and_reference, backend, family, ablation, without
):
    model, reference = get_model_and_reference(family)
    pairs = tiny.build_task(3, lengths=(6, 6))
    task = Task([PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong) for pair in pairs])
    corrupt_caches = {pair.corrupt: reference.run_with_cache(pair.corrupt)[1] for pair in task}
    means = {
        key: torch.stack([activations[key] for activations in corrupt_caches.values()]).mean(0)
        for key in corrupt_caches[task[0].corrupt]
    }
    sender = "a0.h1"
    receivers = ["a2.h1<k>", "a2.h2<v>"]

    def build_knockout_hook(pair):
        values = {"corrupt": corrupt_caches[pair.corrupt], "mean": means, "zero": 0.0}[ablation]
        return build_patch_hook(values, parse_targets(without))

    def run_with_knockout(pair, token_ids):
        return reference.run_with_cache(token_ids, build_knockout_hook(pair))

    def run_patched(pair, clean_ids, corrupt_ids):
        source_values = {"corrupt": run_with_knockout(pair, corrupt_ids)[1], "mean": means, "zero": 0.0}[ablation]
        targets = parse_targets(sender), parse_targets(receivers)
        return reference.run_path_patched(clean_ids, source_values, *targets, final_hook=build_knockout_hook(pair))

    clean = reference.compute_metric_values(task, lambda pair, clean_ids, _: run_with_knockout(pair, clean_ids)[0])
    corrupt = reference.compute_metric_values(
        task, lambda pair, _, corrupt_ids: run_with_knockout(pair, corrupt_ids)[0]
    )
    expected = (clean - reference.compute_metric_values(task, run_patched)) / (clean - corrupt).mean()
    effects = circuits.patch_paths(model, task, receivers, senders=[sender], ablation=ablation, without=without)
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(effects.per_prompt[0], expected, **TOLERANCE)


@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_path_effects_match_reference_for_end_aligned_prompts(get_model_and_reference, backend, direction):
    model, reference = get_model_and_reference("llama")
    task = tiny.UNEQUAL_LENGTH_TASK
    senders = parse_members("a0.h1")
    receivers = parse_members(["a2.h1<q>", "a1.h2<v>"])

    def run_patched(_, base_ids, source_ids):
        aligned_values = reference.run_with_cache(source_ids)[1]["head", 0][tiny.ALIGNED_POSITIONS[direction]]
        source_values = {("head", 0): aligned_values}
        return reference.run_path_patched(base_ids, source_values, parse_targets(senders), parse_targets(receivers))

    effects = circuits.patch_paths(model, task, receivers, senders=senders, direction=direction)
    expected = reference.compute_effects(task, direction, run_patched)
    np.testing.assert_allclose(effects.per_prompt[0], expected, **TOLERANCE)


@pytest.mark.parametrize("through_mlps", [True, False])
def test_neuron_senders_and_receivers_match_reference(get_model_and_reference, backend, through_mlps):
    model, reference = get_model_and_reference()
    task = tiny.build_task(3)
    frozen_sites = ["head"] if through_mlps else ["head", "neuron"]
    frozen_targets = [(site, layer, None, None) for site in frozen_sites for layer in range(3)]

    def compute_sender_effects(sender):
        def run_patched(_, base_ids, source_ids):
            freeze_hook = build_patch_hook(reference.run_with_cache(base_ids)[1], frozen_targets)
            sender_hook = build_patch_hook(reference.run_with_cache(source_ids)[1], [sender])
            unfrozen_values = {}

            def record_and_patch(site, layer, value):
                value = unfrozen_values.setdefault((site, layer), value)
                return sender_hook(site, layer, freeze_hook(site, layer, value))

            reference.run_with_cache(base_ids, record_and_patch)
            return reference.run_with_cache(base_ids, build_patch_hook(unfrozen_values, [("neuron", 2, 7, None)]))[0]

        return reference.compute_effects(task, "noise", run_patched)

    effects = circuits.patch_paths(model, task, "m2.n7", senders=["m0.n3", "a1.h1"], through_mlps=through_mlps)
    expected = [compute_sender_effects(("neuron", 0, 3, None)), compute_sender_effects(("head", 1, 1, None))]
    np.testing.assert_allclose(effects.per_prompt, expected, **TOLERANCE)
    assert np.abs(effects.per_prompt).max(1).min() > 1e-4
