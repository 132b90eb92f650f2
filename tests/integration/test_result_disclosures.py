"""Tests that results across packages report their numerical limits, predictions and default methods."""

import planted
import tiny
import torch

import circuits
from circuits import PromptPair, Task, studies
from circuits.loading import build_bridge


def test_bfloat16_results_display_rounding_note_once():
    model = build_bridge(planted.build_huggingface_model().bfloat16(), "half")
    task = planted.build_task(16)
    text_model = tiny.attach_word_tokenizer(build_bridge(tiny.build_hugging_face_model("llama").bfloat16(), "half"))
    results = [
        circuits.explained_effect(model, task, circuits.patch(model, task)),
        circuits.trace_paths(model, task),
        circuits.mib_scores(model, task, circuits.attribute(model, task)),
        circuits.compare({"a": model, "b": model}, task, direction="denoise"),
        circuits.head_roles(model),
        circuits.activations(model, task),
        circuits.attention_patterns(model, task, ["0.1"]),
        circuits.sparsity(model, torch.tensor([[1, 2, 3]])),
        studies.attention_profile(text_model, ("w3", "w4 w5"), filler="w9", count=2),
    ]
    for result in results:
        assert repr(result).count("Rounding here") == result._repr_html_().count("Rounding here") == 1, type(result)


def test_summary_reports_incorrect_greedy_prediction():
    task = Task([PromptPair([3, token_id, 5], [6, token_id, 5], 4, 6) for token_id in range(8)])
    text = repr(circuits.summarize(planted.build_model(), task))
    assert "greedy 0%" in text
    assert "'3' (100%)" in text


def test_studies_default_to_ablation_method_and_logit_target():
    text_model = tiny.attach_word_tokenizer(tiny.build_model())
    assert studies.importance(planted.build_model(), planted.build_examples(32, 2)).method == "ablation"
    assert studies.saliency(text_model, tiny.build_questions(text_model), max_tokens=2).target == "logit"
