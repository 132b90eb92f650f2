"""Tests of `activations` and the read-outs under edits, at answer positions, and without corrupt prompts."""

import numpy as np
import pytest
import tiny
import torch
from patching_checks import TOLERANCE, assert_nonzero_and_close
from reference_edits import VECTOR, run_with_edits

import circuits
from circuits import CopyFrom, PromptPair, Task

EDITS = {"a0.h1": "corrupt", "r1@span": lambda x, _: x + VECTOR, "m1@end": CopyFrom(0), "a1.h0@end<-0": "zero"}
# The first continuation of the first pair belongs to a wrong answer.
MULTI_TOKEN_TASK = Task(
    [
        PromptPair([4, 5, 6], [4, 7, 6], [[8, 9]], [[10, 11], [8, 12, 13]]),
        PromptPair([14, 15, 16, 17, 18], [19, 15, 16, 17, 18], [[20, 21, 22]], 23),
    ]
)
TEXTS = Task.from_texts([[4, 5, 6, 7], [8, 9, 10, 11, 12, 13]])


def run_edited(reference, pair, side="clean"):
    ids = (pair.clean, pair.corrupt) if side == "clean" else (pair.corrupt, pair.clean)
    return run_with_edits(reference, pair, *ids, EDITS)


def test_edited_activations_and_patterns_match_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(3)
    residuals = circuits.activations(model, task, "resid", layers=2, edits=EDITS)
    patterns = circuits.attention_patterns(model, task, "a2.h1", pair=-1, edits=EDITS)
    weights = circuits.attention_between(model, task, "end", 1, edits=EDITS)
    for side in ("clean", "corrupt"):
        caches = [run_edited(reference, pair, side)[1] for pair in task]
        for actual, cache in zip(getattr(residuals, side)[:, 0], caches, strict=True):
            torch.testing.assert_close(actual[: len(cache["resid", 2])], cache["resid", 2], **TOLERANCE)
        assert_nonzero_and_close(patterns.patterns[side][0], caches[-1]["pattern", 2][:, 1].numpy())
        actual = (weights.per_prompt if side == "clean" else weights.others[side])[weights.names.index("a2.h1")]
        assert_nonzero_and_close(actual, [cache["pattern", 2][-1, 1, 1] for cache in caches])
    assert "a0.h1: corrupt" in repr(residuals)


def test_edited_logit_lens_and_direct_effects_match_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(3)
    lens = circuits.logit_lens(model, task, edits=EDITS)
    attribution = circuits.logit_attribution(model, task, edits=EDITS)
    tokens = circuits.top_tokens(model, task, "m2", k=2, edits=EDITS)
    norm, unembedding = reference.decoder.norm, reference.hf_model.lm_head.weight
    for index, pair in enumerate(task):
        cache = run_edited(reference, pair)[1]
        direction = unembedding[pair.answers[0][0]] - unembedding[pair.wrong_answers[0][0]]
        residuals = [cache[key][-1] for key in (("resid", 0), ("resid", 1), ("resid", 2), ("logits", 0))]
        normed = [norm.weight * x * (x.square().mean() + norm.variance_epsilon).rsqrt() for x in residuals]
        assert_nonzero_and_close(lens.per_prompt[:, index], [x @ direction for x in normed])
        mlp_output = cache["mlp", 2][-1] * normed[-1] / residuals[-1]
        assert attribution.per_prompt[-2, index] == pytest.approx(float(mlp_output @ direction), abs=1e-4)
        logits = unembedding @ mlp_output
        assert_nonzero_and_close(
            tokens.per_prompt[:, index], (logits - logits.mean())[list(map(int, tokens.names))].numpy()
        )
    np.testing.assert_allclose(attribution.per_prompt.sum(0), lens.per_prompt[-1], **TOLERANCE)
    assert "direct effect of edits" in repr(attribution)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_attention_scores_match_reference(get_model_and_reference, backend, family, tmp_path):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(3, lengths=(5, 8))
    by_token = circuits.activations(model, task, "scores", layers=0)
    by_span = circuits.activations(model, task, "scores", layers=0, positions=["span"])
    readings = circuits.attention_between(model, task, "span", "span", scores=True)
    for index, pair in enumerate(task):
        expected = reference.run_with_cache(pair.clean)[1]["scores", 0]
        expected = expected.masked_fill(expected < -1e30, -torch.inf)
        length = len(pair.clean)
        torch.testing.assert_close(by_token.clean[index, 0, :length, :, :length], expected, **TOLERANCE)
        assert by_token.clean[index, 0, :length, :, length:].isneginf().all()
        torch.testing.assert_close(by_span.clean[index, 0, 0, :, :length], expected[1:3].mean(0), **TOLERANCE)
        assert_nonzero_and_close(readings.per_prompt[:4, index], expected[[1, 2, 2], :, [1, 1, 2]].mean(0).numpy())
    by_token.save(tmp_path / "scores.json")
    assert circuits.load(tmp_path / "scores.json").clean.equal(by_token.clean)
    assert np.isfinite(by_token.to_frame()["difference"]).all()


def test_logit_attribution_of_multi_token_answers_matches_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    readings = circuits.logit_attribution(model, MULTI_TOKEN_TASK)
    norm, unembedding = reference.decoder.norm, reference.hf_model.lm_head.weight

    def compute_centred_logit_sums(pair, answer):
        cache = reference.run_with_cache(pair.clean + answer[:-1])[1]
        scale = norm.weight * (cache["logits", 0].square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
        outputs = torch.stack(list(reference.compute_source_outputs(cache).values())) * scale
        return (outputs[:, -len(answer) :] * (unembedding[list(answer)] - unembedding.mean(0))).sum((1, 2))

    for index, pair in enumerate(MULTI_TOKEN_TASK):
        correct, wrong = (
            torch.stack([compute_centred_logit_sums(pair, answer) for answer in answers]).mean(0)
            for answers in (pair.answers, pair.wrong_answers)
        )
        assert_nonzero_and_close(readings.per_prompt[:-1, index], [*(correct - wrong), 0])  # Llama has no biases
    assert readings.names[-2:] == ("bias", "softmax")
    assert_nonzero_and_close(readings.per_prompt.sum(0), reference.compute_baselines(MULTI_TOKEN_TASK)[0])


def test_answer_positions_follow_first_answer(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    patterns = circuits.activations(model, MULTI_TOKEN_TASK, "pattern", layers=1, positions=["answer+1", "answer"])
    weights = circuits.attention_between(model, MULTI_TOKEN_TASK, "answer+1", "answer+0")
    for index, pair in enumerate(MULTI_TOKEN_TASK):
        pattern = reference.run_with_cache(pair.clean + pair.answers[0][:-1])[1]["pattern", 1][len(pair.clean) - 1 :]
        expected = torch.stack([pattern[1], pattern.mean(0)])
        torch.testing.assert_close(patterns.clean[index, 0, ..., : expected.shape[-1]], expected, **TOLERANCE)
        assert_nonzero_and_close(weights.per_prompt[4:8, index], pattern[1, :, len(pair.clean) - 1].numpy())
    pair = MULTI_TOKEN_TASK[0]
    actual = circuits.top_tokens(model, MULTI_TOKEN_TASK[:1], "m1@answer+1")
    expected = circuits.top_tokens(model, Task.from_texts([pair.clean + pair.answers[0][:1]]), "m1")
    assert actual.names == expected.names
    assert_nonzero_and_close(actual.values, expected.values)


def test_readouts_on_unpaired_task_match_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    edits = {"a0.h1": "zero"}
    lens, attribution = circuits.logit_lens(model, TEXTS, edits=edits), circuits.logit_attribution(model, TEXTS)
    intact_lens = circuits.logit_lens(model, TEXTS)
    for index, pair in enumerate(TEXTS):
        targets = range(len(pair.clean) - 1), pair.clean[1:]
        logits, cache = run_with_edits(reference, pair, pair.clean, None, edits)
        early_logits = reference.hf_model.lm_head(reference.decoder.ln_f.forward(cache["resid", 1]))
        expected = [values.log_softmax(-1)[targets].mean() for values in (early_logits, logits)]
        assert_nonzero_and_close(lens.per_prompt[[1, 3], index], expected)
        assert lens.others["top token"][3][index] == str(int(logits[-1].argmax()))
        logits = reference.run_with_cache(pair.clean)[0]
        centred_logit = (logits - logits.mean(1, keepdim=True))[targets].mean()
        assert attribution.per_prompt[:, index].sum() == pytest.approx(float(centred_logit), abs=1e-4)
    assert_nonzero_and_close(intact_lens.per_prompt[0], lens.per_prompt[0])
    assert "corrupt" not in lens.to_frame()


def test_unpaired_task_results_support_display_selection_and_plotting(tiny_model):
    activations = circuits.activations(tiny_model, TEXTS, "pattern", edits=["m0"])
    assert activations.corrupt is None
    with pytest.raises(ValueError, match="task.select"):
        activations.select([0])
    assert circuits.activations(tiny_model, TEXTS, "scores").select([0]).clean.shape == (1, 3, 4, 4, 4)
    assert list(circuits.attention_patterns(tiny_model, TEXTS, "a0.h1").patterns) == ["clean"]
    results = [
        activations,
        circuits.logit_lens(tiny_model, TEXTS),
        circuits.attention_between(tiny_model, TEXTS, "end", 0, scores=True),
        circuits.intervene(tiny_model, TEXTS, {scale: {"m0": lambda x, _, s=scale: s * x} for scale in (0, 2)}),
    ]
    for result in results:
        assert "corrupt" not in result.to_frame() and "gap" not in result.plot().layout.title.text


def test_readout_rejects_variants(tiny_model):
    with pytest.raises(ValueError, match="one dict of edits"):
        circuits.logit_lens(tiny_model, TEXTS, edits=[{"m0": "zero"}, {"m1": "zero"}])
