"""Tests the inputs that a custom metric function receives, and the validation of its return value."""

import numpy as np
import pytest
import tiny
import torch

import circuits


def test_custom_metric_receives_unpadded_answer_logits(tiny_model, backend):
    def sum_logprobs(logits, pairs):
        assert all(logits.shape[1:] == (len(pair.answers[0]), tiny.VOCAB_SIZE) for pair in pairs)
        ids = torch.tensor([pair.answers[0] for pair in pairs])
        return logits.log_softmax(-1).gather(2, ids[..., None]).sum((1, 2))

    task = tiny.build_task(answer_lengths=(1, 3))
    actual = circuits.patch(tiny_model, task.replace(metric=sum_logprobs))
    expected = circuits.patch(tiny_model, task.replace(metric="logprob"))
    np.testing.assert_allclose(actual.per_prompt, expected.per_prompt, atol=1e-4)
    assert actual.provenance.metric == "sum_logprobs"


@pytest.mark.parametrize(
    ("metric", "message"),
    [(lambda logits, _: logits.mean(), "one number per prompt"), (lambda logits, _: logits[:, 0, 0] / 0 * 0, "NaN")],
)
def test_custom_metric_with_scalar_or_nan_result_is_rejected(tiny_model, metric, message):
    with pytest.raises(ValueError, match=message):
        circuits.patch(tiny_model, tiny.build_task(metric=metric))
