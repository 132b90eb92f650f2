"""Attention saliency, compared with finite differences on the reference implementation."""

from functools import cache

import numpy as np
import pytest
import tiny

from circuits import studies
from circuits.engine import SequenceRunner
from circuits.prompts.tokenization import Tokenizer
from circuits.studies import Question
from circuits.studies.question_saliency import (
    AnsweredQuestion,
    _balance_classes,
    _truncate_answer,
    compute_answer_saliency,
)
from circuits.studies.truth_probe import TruthProbe

pytestmark = pytest.mark.filterwarnings("ignore:.*AT CHANCE")
PROBE = TruthProbe(1, np.random.default_rng(0).normal(size=24) / 5, 0.3, (1, 1, 1))
ANSWERED_QUESTIONS = [
    AnsweredQuestion((1, 5, 9, 4, 7, 8), range(1, 3), range(4, 6), True),
    AnsweredQuestion((6, 3, 9), range(0, 1), range(2, 3), False),
]
UNANSWERABLE_QUESTIONS = [Question(f"w{index} w4", "never", f"w{index}") for index in range(3, 40)]


@pytest.fixture(scope="module")
def text_model():
    return tiny.attach_word_tokenizer(tiny.build_model())


def compute_reference_readouts(reference, question, hook=None):
    """Return the value of each saliency target for `question`, from one run of `reference` with `hook`."""
    logits, activations = reference.run_with_cache(question.token_ids, hook)
    logprobs = logits.log_softmax(-1)
    logit = float(activations["resid", 2][question.answer_span.start :].mean(0).numpy() @ PROBE.weight + PROBE.bias)
    return {
        "logit": logit,
        "loss": np.logaddexp(0, -logit if question.is_correct else logit),
        "logprob": sum(float(logprobs[index - 1, question.token_ids[index]]) for index in question.answer_span),
    }


@cache
def compute_scaled_readouts(reference, question, entry, factor):
    """Return the readouts with the attention weight at `entry`, (layer, query, head, key), multiplied by `factor`."""

    def scale_attention_weight(site, layer, value):
        if (site, layer) == ("pattern", entry[0]):
            value[entry[1:]] *= factor

    return compute_reference_readouts(reference, question, scale_attention_weight)


@pytest.mark.parametrize("target", ["loss", "logit", "logprob"])
def test_saliency_matches_finite_differences(get_model_and_reference, backend, target):
    model, reference = get_model_and_reference("llama")
    probe = None if target == "logprob" else PROBE
    layer_count = 3 if probe is None else 2
    readout_name = "logprob" if probe is None else "logit"
    runner = SequenceRunner.from_model(model, [ANSWERED_QUESTIONS[0].token_ids])
    actual = compute_answer_saliency(runner, ANSWERED_QUESTIONS, target, probe).numpy()
    for question, actual_row in zip(ANSWERED_QUESTIONS, actual, strict=True):
        query_saliency = np.zeros(len(question.token_ids))
        for entry in np.ndindex(layer_count, len(question.token_ids), 4, question.key_span.stop):
            _, query, _, key = entry
            if key in question.key_span and query >= question.key_span.stop:
                upper, lower = (compute_scaled_readouts(reference, question, entry, factor) for factor in (1.02, 0.98))
                query_saliency[query] += abs(upper[target] - lower[target]) / 0.04 / 4  # the mean over 4 heads
        knockout_hook = reference.build_attention_knockout_hook(question.key_span)
        expected_row = [
            query_saliency[[index - (probe is None) for index in question.answer_span]].sum(),
            query_saliency.sum(),
            compute_reference_readouts(reference, question)[readout_name],
            compute_reference_readouts(reference, question, knockout_hook)[readout_name],
        ]
        np.testing.assert_allclose(actual_row, expected_row, rtol=5e-3, atol=5e-4)


def test_probe_target_rejects_dataset_without_correct_answers(text_model):
    with pytest.raises(ValueError, match="0 correct and 37 incorrect.*no answer is correct"):
        studies.saliency(text_model, UNANSWERABLE_QUESTIONS, max_tokens=2)


def test_logprob_target_accepts_dataset_without_correct_answers(text_model):
    assert len(studies.saliency(text_model, UNANSWERABLE_QUESTIONS, target="logprob", max_tokens=2).to_frame()) == 37


def test_key_at_end_of_prompt_is_excluded_from_attention_knockout(text_model):
    assert "none can be blocked" in repr(studies.saliency(text_model, [("w3 w4", "w5", "w4")], target="logprob"))


def test_unusable_dataset_is_skipped_with_warning_for_each_model(text_model):
    datasets = {"balanced": tiny.build_questions(text_model), "unanswerable": UNANSWERABLE_QUESTIONS}
    with pytest.warns(UserWarning, match="no answer is correct"):
        result = studies.saliency({"a": text_model, "b": text_model}, datasets, max_tokens=2)
    assert (result.runs[0].right, result.runs[0].wrong) == (30, 30)
    assert (result.runs[0].to_answer <= result.runs[0].to_all).all()
    figure = result.plot()
    assert len(figure.data) == 4
    assert "No curve" in figure.layout.title.subtitle.text.replace("<br>", " ")
    densities = result.densities("a")
    assert np.trapezoid(densities, densities.index, axis=0) == pytest.approx(1, abs=0.1)


def test_dropped_rows_are_recorded_in_result_notes(text_model):
    rows = [{"prompt": "w3 w4", "answer": "w5", "improper": is_improper} for is_improper in (False, True)]
    with pytest.warns(UserWarning, match="marked improper"):
        result = studies.saliency(text_model, rows, target="logprob", max_tokens=2)
    assert "marked improper" in " ".join(result.provenance.notes)


def test_classes_are_balanced_within_each_relation():
    correct = np.array([1, 1, 1, 0, 1, 0, 0, 0, 1, 1]) > 0
    relations = list("aaaabbbbcc")
    indices = _balance_classes(correct, relations, np.random.default_rng(0))
    expected = [("a", False), ("a", True), ("b", False), ("b", True)]
    assert sorted((relations[index], correct[index]) for index in indices) == expected


@pytest.mark.parametrize(
    ("continuation", "expected"),
    [
        (" Paris. It is", " Paris"),
        ("\n\nJohn F. Kennedy\nQ:", "\n\nJohn F. Kennedy"),
        (" 3.5 m", " 3.5 m"),
        (" 1. Gen. Lee. He", " 1. Gen. Lee"),
        (" It is:\n\nParis\nQ", " It is:\n\nParis"),
    ],
)
def test_answer_is_truncated_to_first_sentence(gpt2, continuation, expected):
    tokenizer = Tokenizer(gpt2)
    answer_ids = _truncate_answer(tokenizer, list(tokenizer.encode_text(continuation)), chat=False)
    assert tokenizer.hf_tokenizer.decode(answer_ids) == expected
