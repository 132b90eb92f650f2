"""Tests whether a member that is absent from a model's circuit also has a smaller effect in that model.

Circuit membership depends on a threshold, so a member with equal effects in two models can be in only one circuit. A
difference is reported only if the 95% interval of the difference in exact effects excludes 0.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

from ..patching.effects import Effects
from ..prompts.clusters import Clusters
from ..results.statistics import MIN_PAIRS, compute_ratio_standard_error

NOT_TESTED = "not tested"
NO_DIFFERENCE = "no difference found"
ABSENT_FRACTION = 0.5  # a model whose effect is below this fraction of another's counts as not using the member
MIN_DIFFERENCE = 1e-3  # as a fraction of the gap; smaller differences can be rounding error


def classify_member(
    name: str, present_in: Sequence[str], absent_from: Sequence[str], effects: Mapping[str, Effects], is_paired: bool
) -> str:
    """Return a label, such as `"all"` or `"only A"`, that states which models use the member `name`.

    Args:
        name: The member's name.
        present_in: The labels of the models whose circuits contain it.
        absent_from: The labels of the other models.
        effects: The exact noising effects by model label.
        is_paired: Whether all `effects` were measured on the same pairs.
    """
    if not absent_from:
        return "all"
    if not all(label in effects and name in effects[label].names for label in (*present_in, *absent_from)):
        return NOT_TESTED
    comparisons = [(effects[absent], effects[present]) for present in present_in for absent in absent_from]
    for prefix, fraction in (("only", ABSENT_FRACTION), ("stronger in", 1.0)):
        if all(
            _is_effect_smaller(name, candidate, reference, fraction, is_paired) for candidate, reference in comparisons
        ):
            return f"{prefix} {' and '.join(present_in)}"
    return NO_DIFFERENCE


def _is_effect_smaller(name: str, candidate: Effects, reference: Effects, fraction: float, is_paired: bool) -> bool:
    """Return whether the effect of `name` in `candidate` is below `fraction` times that in `reference`, at 95%.

    Both effects are multiplied by the sign of the reference effect.
    """
    samples = [fraction * _linearize_effect(reference, name), -_linearize_effect(candidate, name)]
    clusters = [
        effects.provenance.clusters or Clusters.from_pair_count(len(effects.clean))
        for effects in (reference, candidate)
    ]
    unit_count = min(cluster.unit_count for cluster in clusters)
    if unit_count < MIN_PAIRS:
        return False
    difference = np.sign(reference[name]) * sum(sample.mean() for sample in samples)
    terms = [(samples[0] + samples[1], clusters[0])] if is_paired else zip(samples, clusters, strict=True)
    variance = sum(
        compute_ratio_standard_error(values, np.ones(len(values)), cluster) ** 2 for values, cluster in terms
    )
    return bool(difference - stdtrit(unit_count - 1, 0.975) * variance**0.5 > MIN_DIFFERENCE)


def _linearize_effect(effects: Effects, name: str) -> Float[np.ndarray, " pair"]:
    """Return per-pair values whose mean is the effect of `name`, and whose variance follows the delta method."""
    gaps = effects.clean - effects.corrupt
    return effects.per_prompt[effects.index(name)] + effects[name] * (1 - gaps / gaps.mean())
