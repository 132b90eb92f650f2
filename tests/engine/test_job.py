"""Tests that jobs retry with smaller chunks after an out-of-memory error."""

import gc
import traceback

import pytest
import tiny
import torch
import workloads

import circuits
from circuits.engine.backends.fast import FastBackend

pytestmark = pytest.mark.filterwarnings("ignore:.*AT CHANCE")


def is_validating_model():
    """Return whether the caller is the one-time validation of a backend, which no job can retry."""
    return any(frame.f_code.co_qualname == "ModelRuntime.__init__" for frame, _ in traceback.walk_stack(None))


@pytest.fixture
def limit_pass_tokens(monkeypatch):
    """A function that makes passes of more than `max_tokens` run out of memory, and returns their token counts."""
    run_forward = FastBackend.run

    def set_limit(max_tokens):
        failed_token_counts = []

        def run_with_limit(self, sequences, *args):
            if len(sequences.active_tokens) > max_tokens and not is_validating_model():
                failed_token_counts.append(len(sequences.active_tokens))
                raise torch.OutOfMemoryError
            return run_forward(self, sequences, *args)

        monkeypatch.setattr(FastBackend, "run", run_with_limit)
        circuits.clear_cache()
        return failed_token_counts

    gc.freeze()  # each retry runs a full collection, which would otherwise traverse all imported libraries
    yield set_limit
    gc.unfreeze()


@pytest.mark.slow
@pytest.mark.parametrize("run_workload", [workloads.run_sweeps, workloads.run_studies])
def test_out_of_memory_retries_preserve_results(workload_outputs, limit_pass_tokens, run_workload):
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    failed_token_counts = limit_pass_tokens(64)
    with circuits.settings(memory=4e6):
        workloads.assert_outputs_close(run_workload(model), workload_outputs)
    assert failed_token_counts


def test_out_of_memory_at_minimum_chunk_size_raises_value_error(limit_pass_tokens):
    model = tiny.build_model()
    limit_pass_tokens(0)
    with circuits.settings(memory=1e4), pytest.raises(ValueError, match="even with one prompt at a time"):
        circuits.patch(model, tiny.build_task())
