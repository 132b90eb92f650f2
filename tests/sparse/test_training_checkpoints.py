"""Tests resuming training from checkpoints, including those from released versions."""

import json
import shutil

import numpy as np
import planted
import pytest
import tiny
import torch
from repository_paths import SAVED_DIRECTORY
from sparse_training import MINED_PAIR_SETTINGS, MINIMAL_RUN_SETTINGS, SHORT_RUN_SETTINGS, TOKEN_IDS

import circuits
from circuits.io.storage import lock_directory, read_bundle
from circuits.sparse import mining
from circuits.sparse.training import Trainer

RELEASED_RUN_SETTINGS = {"steps": 30, "rank": 2, "max_loss_increase": 9}


def test_format_version_1_checkpoint_resumes(tmp_path):
    shutil.copytree(SAVED_DIRECTORY / "1-training" / "killed", tmp_path, dirs_exist_ok=True)
    model = circuits.sparsify(
        tiny.build_model(), TOKEN_IDS, gate="weight", checkpoint=tmp_path, **RELEASED_RUN_SETTINGS
    )
    history = model.sparse_card.history
    assert ["divergence" in evaluation for evaluation in history if evaluation["step"] <= 15] == [False] * 5 + [True]
    assert history[-1]["step"] == 30


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("ids", {"text": TOKEN_IDS}),
        ("rehearsal", {"text": TOKEN_IDS, "rehearse": tiny.build_task(8)}),
        ("sampled", {"context": 16}),
    ],
)
def test_format_version_2_checkpoint_resumes_to_reference_result(name, inputs, tmp_path):
    directory = SAVED_DIRECTORY / "2-training"
    shutil.copytree(directory / name, tmp_path, dirs_exist_ok=True)
    expected = json.loads((directory / "expected.json").read_text())[name]
    dense_model = tiny.attach_word_tokenizer(tiny.build_model())
    model = circuits.sparsify(dense_model, checkpoint=tmp_path, **RELEASED_RUN_SETTINGS, **inputs)
    history = model.sparse_card.history
    assert history[:5] == expected["history"][:5]
    assert len(history) == len(expected["history"])
    assert history[-1] == pytest.approx(expected["history"][-1], abs=1e-3)
    np.testing.assert_allclose(model(TOKEN_IDS[:1])[0, -1].detach(), expected["logits"], atol=2e-3)


def test_checkpoint_state_contains_all_format_version_2_keys(dense_model, tmp_path):
    circuits.sparsify(dense_model, TOKEN_IDS, checkpoint=tmp_path, **MINIMAL_RUN_SETTINGS)
    expected, _ = read_bundle(SAVED_DIRECTORY / "2-training" / "ids" / "checkpoint.safetensors", "checkpoint")
    actual, _ = read_bundle(tmp_path / "checkpoint.safetensors", "checkpoint")
    assert actual["state"].keys() >= expected["state"].keys()


def test_locked_checkpoint_directory_is_rejected(dense_model, tmp_path):
    with lock_directory(tmp_path), pytest.raises(ValueError, match="Another run is using"):
        circuits.sparsify(dense_model, TOKEN_IDS, checkpoint=tmp_path, **SHORT_RUN_SETTINGS)


@pytest.mark.slow
def test_interrupted_run_resumes_to_identical_model(dense_model, sparse_model, tmp_path, monkeypatch):
    settings = SHORT_RUN_SETTINGS | {"checkpoint": tmp_path}
    run_step = Trainer.run_step
    started_steps = []

    def run_step_with_interrupt(trainer):
        started_steps.append(trainer.state.step)
        if len(started_steps) == 17:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", run_step_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    resumed_model = circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    assert started_steps[17] == 15
    torch.testing.assert_close(resumed_model(TOKEN_IDS), sparse_model(TOKEN_IDS), atol=1e-5, rtol=0)

    with pytest.raises(ValueError, match="another model, text or settings"):
        circuits.sparsify(dense_model, TOKEN_IDS, seed=1, **settings)

    path = tmp_path / "checkpoint.safetensors"
    truncated_bytes = path.read_bytes()[:-100]
    path.write_bytes(truncated_bytes)
    with pytest.raises(ValueError, match="is damaged"):
        circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    assert path.read_bytes() == truncated_bytes


def test_run_with_unmet_bound_resumes_under_relaxed_bound(tmp_path):
    dense_model = planted.build_model()
    ids = torch.arange(8).repeat(4)[:, None].expand(-1, 6)
    settings = {"steps": 2, "learning_rate": 1e-9, "checkpoint": tmp_path}
    with pytest.raises(circuits.BoundNotMet, match="No model met the bound"):
        circuits.sparsify(dense_model, ids, max_loss_increase=0.01, **settings)
    history = circuits.sparsify(dense_model, ids, max_loss_increase=9, **settings).sparse_card.history
    assert [(evaluation["step"], evaluation["bound"]) for evaluation in history] == [(1, 0.01), (2, 0.01), (2, 9)]


def test_mined_pairs_are_cached_in_checkpoint_directory(dense_model, tmp_path, monkeypatch):
    settings = MINED_PAIR_SETTINGS | {"checkpoint": tmp_path}
    expected = circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    (tmp_path / "checkpoint.safetensors").unlink()
    monkeypatch.setattr(mining, "_score_candidates", None)
    actual = circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    assert actual(TOKEN_IDS).equal(expected(TOKEN_IDS))
    with pytest.raises(ValueError, match="another model or settings"):
        circuits.sparsify(dense_model, TOKEN_IDS, **settings | {"effect_penalty": 1.0})
