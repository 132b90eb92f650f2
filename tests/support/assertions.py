"""A numerical comparison that cannot pass vacuously."""

import numpy as np


def assert_close(actual, expected, tolerance=1e-4):
    """Assert that `actual` has the shape of `expected`, and equals it within an absolute and relative `tolerance`.

    `np.testing.assert_allclose` alone also passes if both are NaN, empty or below `tolerance`, and broadcasts a scalar.
    """
    actual = np.asarray(actual, dtype=np.float64)
    expected = np.asarray(expected, dtype=np.float64)
    assert np.isfinite(expected).all(), "expected has non-finite values"
    assert np.abs(expected).max() > 10 * tolerance, "expected is too close to 0 for this tolerance"
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, strict=True)
