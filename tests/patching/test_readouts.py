"""Tests of the logit lens, direct logit attribution, attention weights and top tokens."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from patching_checks import TOLERANCE
from reference_model import build_patch_hook, get_token_indices

import circuits
from circuits import Task
from circuits.components import parse_member
from circuits.model_dimensions import ModelDimensions

CENTRED_LOGIT_TOLERANCE = {"atol": 2e-4, "rtol": 1e-3}


def test_logit_lens_matches_reference_early_exit(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = tiny.build_task(4, answer_lengths=(1, 2))
    lens = circuits.logit_lens(model, task)

    def compute_early_exit_metrics(layer):
        def run_early_exit(_, token_ids, __):
            residual = reference.run_with_cache(token_ids)[1]["resid", layer]
            hook = build_patch_hook({("logits", 0): residual}, [("logits", 0, None, None)])
            return reference.run_with_cache(token_ids, hook)[0]

        return reference.compute_metric_values(task, run_early_exit)

    clean, corrupt = reference.compute_baselines(task)
    np.testing.assert_allclose(lens.per_prompt, [*map(compute_early_exit_metrics, range(3)), clean], **TOLERANCE)
    assert lens.to_frame().loc["r3", "corrupt"] == pytest.approx(corrupt.mean(), abs=1e-4)


def test_top_token_mode_uses_linear_number_of_comparisons(get_model_and_reference):
    class CountingToken(str):
        comparison_count = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            CountingToken.comparison_count += 1
            return str.__eq__(self, other)

    model, _ = get_model_and_reference()
    lens = circuits.logit_lens(model, tiny.build_task(2)).select([0, 1] * 250)
    tokens = tuple(CountingToken("a" if index % 3 else "b") for index in range(500))
    frame = replace(lens, others={"top token": (tokens,) * len(lens)}).to_frame()
    assert CountingToken.comparison_count < 10 * 500 * len(lens)
    assert set(map(str, frame["top token"])) == {"a"}


def test_logit_attribution_matches_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = tiny.build_task(3)
    readings = circuits.logit_attribution(model, task)
    norm = reference.hf_model.transformer.ln_f
    unembedding = reference.hf_model.lm_head.weight
    for index, pair in enumerate(task):
        _, cache = reference.run_with_cache(pair.clean)
        norm_scale = (cache["logits", 0][-1].var(correction=0) + norm.eps).sqrt()
        logit_direction = norm.weight * (unembedding[pair.answer[0][0]] - unembedding[pair.wrong[0][0]])
        outputs = [output[-1] for output in reference.compute_source_outputs(cache).values()]
        expected = [(output - output.mean()) / norm_scale @ logit_direction for output in outputs]
        np.testing.assert_allclose(readings.per_prompt[:-1, index], expected, **TOLERANCE)
    assert readings.names[-1] == "bias"
    assert readings.values.sum() == pytest.approx(reference.compute_baselines(task)[0].mean(), abs=1e-4)


@pytest.mark.transformer_lens
@tiny.requires_hooked_transformer
def test_logit_attribution_matches_transformer_lens(gpt2):
    from transformer_lens import HookedTransformer

    # Folding the value biases would move them from the heads to the output bias.
    hooked_model = HookedTransformer.from_pretrained("gpt2", device="cpu", fold_value_biases=False)
    task = circuits.tasks.ioi(gpt2, 1)
    _, cache = hooked_model.run_with_cache(task[0].clean)
    outputs = torch.cat([cache.stack_head_results(pos_slice=-1), cache.decompose_resid(mode="mlp", pos_slice=-1)[2:]])
    answer, wrong = (" " + text.strip() for text in (task[0].answer, task[0].wrong))
    expected = cache.logit_attrs(outputs, answer, wrong, pos_slice=-1)[:, 0]
    readings = circuits.logit_attribution(gpt2, task)
    heads = ModelDimensions.from_model(gpt2).list_components("head")
    names = [*map(str, heads), *(f"m{layer}" for layer in range(12))]
    np.testing.assert_allclose([readings[name] for name in names], expected.detach(), atol=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_logit_attribution_subtracts_mean_logit_without_wrong_answer(get_model_and_reference, family):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(3)
    task = task.replace(pairs=[task[0], *(pair.replace(wrong=None) for pair in task[1:])], metric="logprob")
    effects = circuits.logit_attribution(model, task).per_prompt
    logits = reference.run_with_cache(task[1].clean)[0][-1]
    assert effects[:, 1].sum() == pytest.approx(float(logits[task[1].answers[0][0]] - logits.mean()), abs=1e-4)

    # Subtracting the mean over all other tokens, and not over the vocabulary, changes the result by a constant factor.
    other_tokens = [token for token in range(tiny.VOCAB_SIZE) if (token,) != task[1].answers[0]]
    expected = circuits.logit_attribution(model, Task([task[1].replace(wrong=other_tokens)])).per_prompt[:, 0]
    expected = expected * (tiny.VOCAB_SIZE - 1) / tiny.VOCAB_SIZE
    np.testing.assert_allclose(effects[:, 1], expected, **CENTRED_LOGIT_TOLERANCE)
    first_pair_effects = circuits.logit_attribution(model, task[:1]).per_prompt[:, 0]
    np.testing.assert_allclose(effects[:, 0], first_pair_effects, **CENTRED_LOGIT_TOLERANCE)


def test_attention_between_sums_over_keys_and_averages_over_queries(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(4)
    key_span_readings = circuits.attention_between(model, task, "end", "span")
    expected = [reference.run_with_cache(pair.clean)[1]["pattern", 1][-1, 2, 1:3].sum() for pair in task]
    actual = key_span_readings.per_prompt[key_span_readings.names.index("a1.h2")]
    np.testing.assert_allclose(actual, expected, **TOLERANCE)

    query_span_readings = circuits.attention_between(model, task, "span", 0)
    expected = np.mean([reference.run_with_cache(pair.corrupt)[1]["pattern", 0][1:3, 1, 0].mean() for pair in task])
    assert query_span_readings.to_frame().loc["a0.h1", "corrupt"] == pytest.approx(expected, abs=1e-4)


def test_attention_between_rejects_query_before_key(get_model_and_reference):
    model, _ = get_model_and_reference("llama")
    with pytest.raises(ValueError, match="comes before"):
        circuits.attention_between(model, tiny.build_task(4), 0, "end")


@pytest.mark.parametrize("name", ["a1.h2", "m2", "m1.n5@span"])
def test_top_tokens_match_reference(get_model_and_reference, name):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(3)
    component = parse_member(name)
    norm = reference.hf_model.model.norm
    centred_logits = []
    for pair in task:
        _, cache = reference.run_with_cache(pair.clean)
        if component.site == "neuron":
            output = torch.outer(cache["neuron", 1][:, 5], reference.blocks[1].mlp.down_proj.weight[:, 5])
        else:
            output = reference.compute_source_outputs(cache)[name]
        norm_scale = (cache["logits", 0].square().mean(-1, keepdim=True) + norm.variance_epsilon).sqrt()
        token_indices = get_token_indices(pair, component.position or "end")
        logits = (norm.weight * output / norm_scale)[token_indices] @ reference.hf_model.lm_head.weight.T
        centred_logits.append(logits.mean(0) - logits.mean())
    expected = torch.stack(centred_logits).mean(0).sort(descending=True)
    readings = circuits.top_tokens(model, task, name, k=4)
    assert readings.names[:4] == tuple(map(str, expected.indices[:4].tolist()))
    np.testing.assert_allclose(readings.values, [*expected.values[:4], *expected.values[-4:]], **TOLERANCE)


def test_top_tokens_applies_logit_soft_cap(get_model_and_reference):
    model, reference = get_model_and_reference("gemma2")
    task = tiny.build_task(2)
    readings = circuits.top_tokens(model, task, "m1@span", k=3)
    norm = reference.decoder.norm
    unembedding = reference.hf_model.lm_head.weight
    for index, pair in enumerate(task):
        logits, cache = reference.run_with_cache(pair.clean)
        final_residual = cache["logits", 0]
        scale = (1 + norm.weight) * torch.rsqrt(final_residual.square().mean(-1, keepdim=True) + norm.eps)
        effects = (cache["mlp", 1] * scale) @ unembedding.T * logits / ((final_residual * scale) @ unembedding.T)
        expected = (effects - effects.mean(1, keepdim=True))[1:3].mean(0)[list(map(int, readings.names))]
        np.testing.assert_allclose(readings.per_prompt[:, index], expected, **CENTRED_LOGIT_TOLERANCE)
