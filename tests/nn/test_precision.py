"""Tests that public calls disable autocast and TF32, and restore both afterwards."""

import inspect

import pytest
import tiny
import torch
from workloads import assert_outputs_close, run_sweeps

import circuits

pytestmark = pytest.mark.filterwarnings("ignore:.*AT CHANCE")


def test_autocast_and_tf32_do_not_change_results():
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    expected = run_sweeps(model)
    circuits.clear_cache()
    recorded_precisions = set()

    def record_precision(logits, _):
        recorded_precisions.add(torch.get_float32_matmul_precision())
        return logits[:, 0, 0]

    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert_outputs_close(run_sweeps(model), expected)
            assert circuits.summarize(model, tiny.build_task(2, metric=record_precision)).provenance.engine == "fast"
            assert torch.is_autocast_enabled("cpu")
        assert recorded_precisions == {"highest"}
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_public_functions_that_run_models_enforce_full_precision():
    names_without_forward_pass = {"save_model", "name_positions", "by_depth"}
    for package in (circuits, circuits.studies):
        for name in set(package.__all__) - names_without_forward_pass:
            function = getattr(package, name)
            if inspect.isfunction(function) and next(iter(inspect.signature(function).parameters), "").startswith(
                "model"
            ):
                assert vars(function).get("enforces_full_precision"), name
