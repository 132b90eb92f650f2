"""Tests the validation of the clean-corrupt gap, and the confidence interval of a normalized effect."""

import numpy as np
import pytest
import tiny

import circuits
from circuits import PromptPair, Task


@pytest.mark.parametrize("metric", ["logit_diff", "prob_diff", "kl"])
def test_zero_gap_raises_value_error(tiny_model, backend, metric):
    pairs = [PromptPair(pair.clean, pair.clean, pair.answer, pair.wrong) for pair in tiny.build_task()]
    task = Task(pairs, metric=metric)
    for function in (circuits.patch, circuits.attribute, lambda *args: circuits.evaluate(*args, ["a0.h0"])):
        with pytest.raises(ValueError, match="have the same mean metric"):
            function(tiny_model, task)


def test_swapped_clean_and_corrupt_prompts_emit_warning(tiny_model):
    task = tiny.orient_pairs(tiny_model, tiny.build_task(24))
    assert not circuits.patch(tiny_model, task).provenance.notes
    swapped_task = Task([PromptPair(pair.corrupt, pair.clean, pair.answer, pair.wrong) for pair in task])
    with pytest.warns(UserWarning, match="may be swapped"):
        effects = circuits.patch(tiny_model, swapped_task)
    assert "may be swapped" in repr(effects)


def test_interval_matches_paired_bootstrap_of_ratio_of_means(tiny_model):
    task = tiny.orient_pairs(tiny_model, tiny.build_task(40))
    effects = circuits.patch(tiny_model, task)
    gaps = effects.clean - effects.corrupt
    metric_changes = effects.per_prompt[0] * gaps.mean()
    resample_indices = np.random.default_rng(5).integers(40, size=(20_000, 40))
    resampled_effects = metric_changes[resample_indices].mean(1) / gaps[resample_indices].mean(1)
    low, high = np.quantile(resampled_effects, [0.025, 0.975])
    assert effects.to_frame().iloc[0][["low", "high"]].tolist() == pytest.approx([low, high], abs=0.08 * (high - low))
    assert circuits.patch(tiny_model, task[:3]).to_frame()[["low", "high"]].isna().all(axis=None)


def test_warning_is_attributed_to_caller_file(tiny_model):
    with pytest.warns(UserWarning, match="is not significantly different from 0") as recorded_warnings:
        circuits.patch(tiny_model, tiny.build_task(8))
    assert recorded_warnings[0].filename == __file__
