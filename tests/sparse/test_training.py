"""Tests that training is invariant to microbatching, vocabulary padding and precision."""

from unittest.mock import Mock

import pytest
import tiny
import torch
from sparse_training import MINED_PAIR_SETTINGS, MINIMAL_RUN_SETTINGS, TOKEN_IDS

import circuits
from circuits.sparse import adapters, distillation, student, training


@pytest.mark.parametrize("gate", ["ramp", "weight"])
def test_result_with_mined_pairs_is_independent_of_microbatch_size(dense_model, gate):
    expected = circuits.sparsify(dense_model, TOKEN_IDS, gate=gate, **MINED_PAIR_SETTINGS)
    with circuits.settings(batch_size=3):
        actual = circuits.sparsify(dense_model, TOKEN_IDS, gate=gate, **MINED_PAIR_SETTINGS)
    torch.testing.assert_close(actual(TOKEN_IDS), expected(TOKEN_IDS), atol=1e-4, rtol=0)


def test_out_of_memory_error_halves_microbatch_size(dense_model, monkeypatch):
    settings = MINIMAL_RUN_SETTINGS | {"penalty": "heads"}
    expected = circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    forward = student.Decoder.forward
    failed_row_counts = []
    max_rows = 2

    def run_forward_with_row_limit(decoder, ids, *args):
        if decoder.adapter and len(ids) > max_rows:
            failed_row_counts.append(len(ids))
            raise torch.OutOfMemoryError
        return forward(decoder, ids, *args)

    monkeypatch.setattr(student.Decoder, "forward", run_forward_with_row_limit)
    monkeypatch.setattr(training, "gc", Mock())  # a full collection takes seconds late in a test session
    actual = circuits.sparsify(dense_model, TOKEN_IDS, **settings)
    assert failed_row_counts == [8, 4]
    assert training.gc.collect.call_count == 2
    torch.testing.assert_close(actual(TOKEN_IDS), expected(TOKEN_IDS), atol=1e-4, rtol=0)
    max_rows = 0
    with pytest.raises(ValueError, match="out of memory even with one window"):
        circuits.sparsify(dense_model, TOKEN_IDS, steps=3, rank=2)


def test_vocabulary_padding_for_compilation_preserves_result(dense_model, mined_pair_model, monkeypatch):
    """`torch.compile` is stubbed, since it cannot trace the runtime shape checks of this test suite."""
    monkeypatch.setattr(student, "_compile_block", lambda: student._run_block)
    monkeypatch.setattr(distillation, "_compile_function", lambda function: function)
    actual = circuits.sparsify(dense_model, TOKEN_IDS, compile=True, **MINED_PAIR_SETTINGS)
    torch.testing.assert_close(actual(TOKEN_IDS), mined_pair_model(TOKEN_IDS), atol=1e-4, rtol=0)


def test_bfloat16_sampling_and_training_approximate_float32(monkeypatch):
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    expected = circuits.sparsify(model, context=16, **MINIMAL_RUN_SETTINGS).sparse_card.held_out
    monkeypatch.setattr(adapters, "should_use_bfloat16", lambda network: True)
    actual = circuits.sparsify(model, context=16, **MINIMAL_RUN_SETTINGS).sparse_card.held_out
    assert actual != expected
    assert actual["density"] == pytest.approx(expected["density"], abs=0.02)
    assert actual["divergence"] == pytest.approx(expected["divergence"], rel=0.2)
