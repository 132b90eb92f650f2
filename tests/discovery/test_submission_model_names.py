"""Test that a MIB submission accepts only the task and model combinations that MIB scores."""

import pytest
import tiny

import circuits


def test_submission_rejects_unscored_task_model_combination(tmp_path):
    effects = circuits.attribute(tiny.build_model(), tiny.build_task(2, lengths=(7, 9)))
    with pytest.raises(ValueError, match="does not score mcqa on gpt2.*mcqa_qwen2.5"):
        circuits.write_submission(tmp_path, {"mcqa_gpt2": effects})
    assert not list(tmp_path.iterdir())
