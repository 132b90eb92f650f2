"""Tests the operations that the hook backend rejects."""

import pytest
import tiny

import circuits


@pytest.mark.transformer_lens
def test_hook_backend_rejects_edges_under_cross_head_norm(get_model_and_reference):
    model, _ = get_model_and_reference("olmo2")
    with circuits.settings(hooks=True), pytest.raises(ValueError, match="need the fast path"):
        circuits.attribute(model, tiny.build_task(2))
