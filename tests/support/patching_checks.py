"""Constants and assertions that the patching tests share."""

import numpy as np

SWEEP_SITES = ("head", "q", "k", "v", "pattern", "attn", "mlp", "resid", "neuron")
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def assert_nonzero_and_close(actual, expected):
    """Assert that `actual` is within `TOLERANCE` of `expected`, and that an array of zeros would not be."""
    assert np.abs(expected).max() > TOLERANCE["atol"]
    np.testing.assert_allclose(actual, expected, **TOLERANCE)
