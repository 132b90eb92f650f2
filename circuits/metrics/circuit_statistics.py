"""Defines explained effect, per-prompt error and KL divergence for the whole package.

Every function accepts NumPy arrays or tensors, preserves gradients and never synchronises with the host. The last
axis indexes the pairs, or the vocabulary for the KL divergence. The gap is mean(full − empty). A zero gap gives inf or
NaN, so callers validate it first.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

Array = Any  # a NumPy array or a tensor; naming the tensor type would import torch to open a saved result
MIN_WEIGHTED_GAP = 1e-12


def compute_normalized_effect(changes: Float[Array, "*subset pair"], gaps: Float[Array, " pair"]) -> Array:
    """Return mean(`changes`) / mean(`gaps`): a ratio of means, not a mean of ratios."""
    return changes.mean(-1) / gaps.mean()


def compute_explained_effect(
    circuit: Float[Array, "*subset pair"], full: Float[Array, " pair"], empty: Float[Array, " pair"]
) -> Array:
    """Return mean(`circuit` − `empty`) / gap, unclipped: 0 for the empty circuit and 1 for the full model.

    Args:
        circuit: The metric value of each circuit on each pair.
        full: The metric values of the full model.
        empty: The metric values with every member ablated.
    """
    return compute_normalized_effect(circuit - empty, full - empty)


def compute_error_terms(
    circuit: Float[Array, "*subset pair"], full: Float[Array, " pair"], empty: Float[Array, " pair"]
) -> tuple[Float[Array, "*subset pair"], Float[Array, " pair"]]:
    """Return the per-pair numerators and denominators of the per-prompt error, for its interval or standard error.

    These are |`circuit` − `full`| and the per-pair gaps, signed so that their mean is positive.
    """
    gaps = full - empty
    mean_gap = gaps.mean()
    sign = np.sign(mean_gap) if isinstance(gaps, np.ndarray) else mean_gap.sign()
    return abs(circuit - full), gaps * sign


def compute_prompt_error(
    circuit: Float[Array, "*subset pair"], full: Float[Array, " pair"], empty: Float[Array, " pair"]
) -> Array:
    """Return mean |`circuit` − `full`| / |gap|. Unlike in the explained effect, errors cannot cancel."""
    return compute_normalized_effect(*compute_error_terms(circuit, full, empty))


def compute_pair_errors(
    circuit: Float[Array, "*subset pair"], full: Float[Array, " pair"], empty: Float[Array, " pair"]
) -> Float[Array, "*subset pair"]:
    """Return |`circuit` − `full`| / |gap| for each pair. The mean over pairs is the per-prompt error."""
    deviations, gaps = compute_error_terms(circuit, full, empty)
    return deviations / gaps.mean()


def compute_weighted_explained_effect(
    circuit: Float[Array, "subset pair"],
    full: Float[Array, " pair"],
    empty: Float[Array, " pair"],
    weights: Float[Array, "resample pair"],
) -> Float[Array, "resample subset"]:
    """Return the explained effect under each row of pair `weights`, such as a bootstrap resample."""
    return (((circuit - empty) @ weights.T) / ((full - empty) @ weights.T)).T


def compute_weighted_prompt_error(
    circuit: Float[Array, "subset pair"],
    full: Float[Array, " pair"],
    empty: Float[Array, " pair"],
    weights: Float[Array, "resample pair"],
) -> Float[Array, "resample subset"]:
    """Return the per-prompt error under each row of pair `weights`. The gap is clamped to `MIN_WEIGHTED_GAP`."""
    gaps = abs(weights @ (full - empty)).clip(min=MIN_WEIGHTED_GAP)
    return weights @ abs(circuit - full).T / gaps[:, None]


def compute_kl_divergence(reference_logprobs: Float[Array, "... vocab"], logprobs: Float[Array, "... vocab"]) -> Array:
    """Return KL(reference ‖ model) in nats over the last axis, from finite log-probabilities. Other axes broadcast."""
    is_numpy = isinstance(reference_logprobs, np.ndarray)
    probabilities = np.exp(reference_logprobs) if is_numpy else reference_logprobs.exp()
    return (probabilities * (reference_logprobs - logprobs)).sum(-1)
