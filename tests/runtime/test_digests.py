"""Tests that content digests distinguish different jobs."""

import torch

from circuits.engine import ActivationSource, GradientMask, HookSite, Replacement
from circuits.runtime.digests import compute_digest


def test_digest_depends_on_operation_type_and_mask_values():
    def digest_patch(patch_type, weight):
        return compute_digest(patch_type({HookSite("mlp", 0): torch.full((1, 1, 1), weight)}, ActivationSource.CORRUPT))

    assert digest_patch(Replacement, 0.5) == digest_patch(Replacement, 0.5)
    assert digest_patch(Replacement, 0.5) != digest_patch(Replacement, 1.0)
    assert digest_patch(Replacement, 0.5) != digest_patch(GradientMask, 0.5)
