"""Tests patching between prompts whose tokens do not correspond by index, against the reference implementation."""

import numpy as np
import pytest
import tiny
import torch
from reference_model import build_patch_hook
from text_models import decode_positions
from unaligned_pairs import INDEX_MAPS, LONG_PROMPT, UNALIGNED_TASK, get_index_map, remap_attention_terms

import circuits
from circuits import tasks
from circuits.prompts.encoding import encode_task

TOLERANCE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_equal_tokens_between_spans_are_aligned(get_model_and_reference, backend, direction):
    model, _ = get_model_and_reference("llama")
    effects = circuits.patch(model, UNALIGNED_TASK, "resid", by_position=True, layers=0, direction=direction)
    assert effects["r0@other"] == pytest.approx(0, abs=1e-5)
    assert abs(effects["r0@first"]) > 1e-3


@pytest.mark.parametrize("direction", ["noise", "denoise"])
@pytest.mark.parametrize("site", ["head", "v", "pattern"])
def test_aligned_site_patch_matches_reference(get_model_and_reference, backend, site, direction):
    model, reference = get_model_and_reference("llama")

    def run_patched(_, base_ids, source_ids):
        activation = reference.run_with_cache(source_ids)[1][site, 1]
        index_map = get_index_map(base_ids, source_ids)
        if site == "pattern":
            aligned = remap_attention_terms(activation, index_map, get_index_map(source_ids, base_ids))
        else:
            aligned = activation[index_map]
        return reference.run_with_cache(base_ids, build_patch_hook({(site, 1): aligned}, [(site, 1, 2, None)]))[0]

    actual = circuits.patch(model, UNALIGNED_TASK, site, layers=1, direction=direction).per_prompt[2]
    np.testing.assert_allclose(actual, reference.compute_effects(UNALIGNED_TASK, direction, run_patched), **TOLERANCE)


def test_aligned_link_circuit_matches_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")

    def run_circuit(pair, clean_ids, corrupt_ids):
        corrupt_cache = reference.run_with_cache(corrupt_ids)[1]
        end = slice(len(pair.clean) - 1, None)
        second = slice(6, 9) if pair.clean == LONG_PROMPT else slice(4, 5)

        def replace_links(site, layer, _):
            if site != "head":
                return None
            current_terms, corrupt_terms = (
                torch.einsum("ihj,jhd->ihjd", cache["pattern", layer], cache["v", layer])
                for cache in (reference.activations, corrupt_cache)
            )
            query_map, key_map = get_index_map(clean_ids, corrupt_ids), get_index_map(corrupt_ids, clean_ids)
            terms = remap_attention_terms(corrupt_terms, query_map, key_map)
            if layer == 1:
                terms[end, 2, second] = current_terms[end, 2, second]
                terms[second, 0, second] = current_terms[second, 0, second]
            return terms.sum(2)

        return reference.run_with_cache(clean_ids, replace_links)[0]

    actual = circuits.evaluate(model, UNALIGNED_TASK, ["a1.h2@end<-second", "a1.h0@second<-second"])
    expected = reference.compute_metric_values(UNALIGNED_TASK, run_circuit)
    np.testing.assert_allclose(actual.circuit, expected, **TOLERANCE)
    np.testing.assert_allclose(actual.empty, circuits.evaluate(model, UNALIGNED_TASK, ["a0.h0"]).empty, **TOLERANCE)


def test_template_slots_of_different_lengths_are_aligned():
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    words = {"A B C D": ["w20", "w21 w22", "w23 w24 w25", "w26", "w27 w28"]}
    templates = "w3 {A} {B} w4 w5 {A} w6", "w3 {C} {D} w4 w5 {C} w6"
    task = tasks.from_template(model, *templates, "w7", "w8", words=words, n=24, align_end=True)
    encoded_pairs = encode_task(model, task)
    assert len({len(pair.clean) - len(pair.corrupt) for pair in encoded_pairs}) > 2
    for encoded_pair, pair in zip(encoded_pairs, task, strict=True):
        expected = {"A1": pair.labels["C"], "B": pair.labels["D"], "A2": pair.labels["C"], "end": "w6"}
        assert decode_positions(model, encoded_pair, "corrupt") == expected
    for settings in ({"direction": "denoise"}, {"ablation": "mean"}):
        effects = circuits.patch(model, task, "resid", by_position=True, layers=0, **settings)
        assert effects["r0@other"] == pytest.approx(0, abs=1e-4)


def test_shifted_slots_are_aligned_in_equal_length_prompts():
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    words = {"A B": ["w20", "w21 w22 w23"]}
    task = tasks.from_template(model, "{A} w4 w5 {B} w6", "{B} w4 w5 {A} w6", "w7", "w8", words=words, n=1)
    effects = circuits.patch(model, task, "resid", by_position=True, layers=0)
    assert effects["r0@other"] == pytest.approx(0, abs=1e-5)


def test_attention_between_sums_over_entire_corrupt_span(get_model_and_reference):
    model, reference = get_model_and_reference("llama")
    readings = circuits.attention_between(model, UNALIGNED_TASK[1:], "end", "second")
    expected = reference.run_with_cache(LONG_PROMPT)[1]["pattern", 1][-1, :, 6:9].sum(-1)
    np.testing.assert_allclose(readings.others["corrupt"][4:8, 0], expected, **TOLERANCE)


@pytest.mark.parametrize("pair_index", [0, 1])
def test_activation_difference_uses_aligned_tokens(get_model_and_reference, tmp_path, pair_index):
    model, reference = get_model_and_reference("llama")
    pair = UNALIGNED_TASK[pair_index]
    clean, corrupt = (reference.run_with_cache(ids)[1]["mlp", 1] for ids in (pair.clean, pair.corrupt))
    expected = (clean - corrupt[INDEX_MAPS[pair.clean, pair.corrupt]]).square().sum(1).mean().sqrt()
    path = tmp_path / "activations.safetensors"
    circuits.activations(model, UNALIGNED_TASK, "mlp").save(path)
    frame = circuits.load(path).select([pair_index]).to_frame()
    assert frame["difference"]["m1"] == pytest.approx(float(expected), rel=1e-3)


def test_summary_reports_differing_spans(get_model_and_reference):
    model, _ = get_model_and_reference("llama")
    summary = circuits.summarize(model, UNALIGNED_TASK)
    assert summary.to_frame()["alignment"][0] == "'30|31|32' ↔ '40'; '30|31|32' ↔ '40'"
    assert "2 of 2 pairs are aligned" in repr(summary)
