"""The command line on tasks without corrupt prompts, and its options for means and internal metrics."""

import pytest
import tiny
from assertions import assert_close

import circuits
from circuits.cli import main

TEXTS = ["w3 w4 w5 w6", "w7 w8 w9", "w4 w4 w8 w3 w5"]


@pytest.fixture
def model(tmp_path, monkeypatch):
    word_model = tiny.attach_word_tokenizer(tiny.build_model())
    monkeypatch.setattr(circuits, "load_model", lambda *_, **__: word_model)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    (tmp_path / "corpus.txt").write_text("w10 w11 w12 w13 w14 w15")
    return word_model


@pytest.mark.parametrize("means_path", ["corpus.txt", "means.safetensors"])
def test_patch_command_matches_python_api(model, means_path):
    means = circuits.compute_means(model, "corpus.txt")
    means.save("means.safetensors")
    options = ["--means", means_path, "--attention", "a1.h2", "end", "0", "--out", "out"]
    assert main(["patch", "model", "texts.txt", *options]) == 0
    task = circuits.Task.from_texts(TEXTS, metric=circuits.AttentionMetric("a1.h2", "end", 0))
    effects = circuits.load("out/effects.safetensors")
    assert_close(effects.per_prompt, circuits.patch(model, task, ablation=means).per_prompt)
    assert effects.provenance.corpus == "6 tokens of corpus.txt"


def test_summarize_command_writes_a_report_without_corrupt_prompts(model, tmp_path):
    assert main(["summarize", "model", "texts.txt", "--out", "out"]) == 0
    assert "next-token log-probability" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--direction", "denoise"], "has no corrupt prompts"),
        (["--means", "corpus.txt", "--ablation", "zero"], "Pass only one"),
        (["--means", "missing.txt"], "There is no file missing.txt"),
        (["--metric", "kl", "--neuron", "m1.n2"], "both set the metric"),
    ],
)
def test_invalid_options_are_rejected(model, capsys, options, message):
    assert main(["patch", "model", "texts.txt", *options]) == 2
    assert message in capsys.readouterr().err
