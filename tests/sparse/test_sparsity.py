"""Tests the active head counts of `sparsity`."""

import numpy as np
import torch
from sparse_training import TOKEN_IDS

import circuits


def test_active_head_counts_match_cached_attention_patterns(dense_model, backend):
    model = circuits.add_gates(dense_model, gate="weight", bias=0.3)
    model.blocks[1].attn.hook_pattern.gate.bias[2] = 1e-6  # opens only the first token's edge to itself
    result = circuits.sparsity(model, TOKEN_IDS[:5])
    _, cache = model.run_with_cache(TOKEN_IDS[:5])
    patterns = torch.cat([cache[f"blocks.{layer}.attn.hook_pattern"] for layer in range(3)], 1)
    is_active = (patterns[:, :, 1:] > 0).any(3)
    np.testing.assert_array_equal(result.active_heads_by_token, is_active.sum(1))
    np.testing.assert_array_equal(result.active_heads_by_window, is_active.any(2).sum(1))
    expected = tuple(f"a{index // 4}.h{index % 4}" for index in range(12) if not is_active[:, index].any())
    assert result.inactive_heads == expected
    assert "a1.h2" in expected
    assert "never active" in repr(result)
