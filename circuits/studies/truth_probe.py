"""A linear probe on the residual stream that predicts whether the model's answer is correct."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.metrics import roc_auc_score
lazy from sklearn.preprocessing import StandardScaler

from ..results.statistics import sample_bootstrap_weights

L2_PENALTY = 100.0  # large, since there are far more features than examples


@dataclass(frozen=True)
class TruthProbe:
    """A logistic regression on the output of `layer`. `auc` is the test AUC and the bounds of its 95% interval."""

    layer: int
    weight: Float[np.ndarray, " d_model"]
    bias: float
    auc: tuple[float, float, float]


def fit_truth_probe(
    hidden_states: Float[np.ndarray, "example layer d_model"],
    correct: Bool[np.ndarray, " example"],
    splits: Sequence[np.ndarray],
    seed: int,
) -> TruthProbe:
    """Fit a probe for `correct` on each layer of `hidden_states`, and return the one with the best validation AUC.

    `splits` contains the training, validation and test indices. `seed` seeds the bootstrap of the test AUC.
    """
    train_indices, validation_indices, test_indices = splits

    def fit_layer(layer: int) -> tuple[np.ndarray, float]:
        """Return the weight and bias for `layer`, with the feature standardization folded in."""
        features = hidden_states[train_indices, layer].astype(float)
        scaler = StandardScaler().fit(features)
        classifier = LogisticRegression(alpha=L2_PENALTY, class_weight="balanced", max_iter=1000)
        classifier.fit(scaler.transform(features), correct[train_indices])
        weight = classifier.coef_[0] / scaler.scale_
        return weight, float(classifier.intercept_[0] - weight @ scaler.mean_)

    parameters = [fit_layer(layer) for layer in range(hidden_states.shape[1])]
    validation_aucs = [
        roc_auc_score(correct[validation_indices], hidden_states[validation_indices, layer] @ weight)
        for layer, (weight, _) in enumerate(parameters)
    ]
    best_layer = int(np.argmax(validation_aucs))
    weight, bias = parameters[best_layer]
    auc = _compute_auc_interval(hidden_states[test_indices, best_layer] @ weight, correct[test_indices], seed)
    return TruthProbe(best_layer, weight, bias, auc)


def _compute_auc_interval(
    logits: Float[np.ndarray, " example"], correct: Bool[np.ndarray, " example"], seed: int
) -> tuple[float, float, float]:
    """Compute the AUC of `logits` for the labels `correct`, and the bounds of its 95% bootstrap interval."""
    # The AUC is the fraction of concordant (correct, incorrect) pairs, so each class is resampled independently.
    concordance = (np.sign(logits[correct, None] - logits[~correct]) + 1) / 2
    correct_weights = sample_bootstrap_weights(concordance.shape[0], seed)
    incorrect_weights = sample_bootstrap_weights(concordance.shape[1], seed + 1)
    low, high = np.quantile((correct_weights @ concordance * incorrect_weights).sum(1), [0.025, 0.975])
    return float(concordance.mean()), float(low), float(high)
