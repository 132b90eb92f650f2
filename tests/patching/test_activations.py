"""Tests of `activations` against the reference implementation."""

import pytest
import tiny
import torch
from patching_checks import SWEEP_SITES, TOLERANCE, assert_nonzero_and_close

import circuits


@pytest.mark.parametrize("site", SWEEP_SITES)
def test_activations_match_reference_per_token_and_per_span(get_model_and_reference, backend, site):
    model, reference = get_model_and_reference("gpt2")
    task = tiny.build_task(answer_lengths=(1, 2))
    by_token = circuits.activations(model, task, site, layers=[2, 0])
    by_span = circuits.activations(model, task, site, layers=2, positions=["span", "end"])
    assert by_token.lengths.tolist() == [len(pair.clean) for pair in task]
    for index, pair in enumerate(task):
        for side in ("clean", "corrupt"):
            expected = reference.run_with_cache(getattr(pair, side))[1][site, 2]
            actual = getattr(by_token, side)[index, 0]
            length = len(expected)
            assert_nonzero_and_close(actual[:length, ..., : expected.shape[-1]].numpy(), expected.numpy())
            assert not actual[length:].any()
            expected_spans = torch.stack([actual[1:3].mean(0), actual[length - 1]])
            assert_nonzero_and_close(getattr(by_span, side)[index, 0].numpy(), expected_spans.numpy())


@pytest.mark.parametrize("family", ["llama", "pythia", "qwen3"])
@pytest.mark.parametrize("site", ["q", "k"])
def test_queries_and_keys_are_recorded_per_query_head_before_rotation(get_model_and_reference, backend, family, site):
    model, reference = get_model_and_reference(family)
    task = tiny.UNEQUAL_LENGTH_TASK
    rotated_values = reference.run_with_cache(task[0].clean)[1][site, 1]
    expected = reference.shift_rotary_positions(rotated_values, [-position for position in range(6)])
    actual = circuits.activations(model, task, site, layers=1).clean[0, 0]
    assert_nonzero_and_close(actual.numpy(), expected.numpy())


def test_final_residual_and_logits_match_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("gemma2")
    task = tiny.build_task(2)
    logits, cache = reference.run_with_cache(task[1].corrupt)
    for site, expected in (("final", cache["logits", 0]), ("logits", logits)):
        actual = circuits.activations(model, task, site).corrupt[1, 0, : len(expected)]
        torch.testing.assert_close(actual, expected, **TOLERANCE)
