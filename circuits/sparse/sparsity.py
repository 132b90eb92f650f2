"""Measures a model's attention density, active heads and loss on text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor
lazy from plotly.graph_objects import Figure

from ..config.validation import check_count
from ..engine import ModelRuntime, enforce_full_precision
from ..model_dimensions import ModelDimensions
from ..prompts.corpus import check_context_length, resolve_context_length, tokenize_windows
from ..prompts.tokenization import check_model_compatibility
from ..results.base import Result
from ..results.provenance import get_model_name, get_package_versions, list_logit_rounding_notes
from .evaluation import evaluate_windows
from .sampling import MAX_TOKENS, sample_text
lazy from ..plots.sparse import plot_sparsity

DEFAULT_TOKEN_COUNT = 32_768
MAX_SAMPLED_TOKENS = 2048


@dataclass(frozen=True, repr=False, eq=False)
class Sparsity(Result):
    """The attention density and the loss of a model on windows of text, as returned by `sparsity`.

    A head is active at a token if it has an open edge from that token. The first token of a window is excluded, since
    it attends only to itself. The three activity fields are None in results saved before version 0.3.

    Attributes:
        model: The name of the model.
        text: The origin of the text: user-supplied, or sampled from a model.
        context: The window length, in tokens.
        losses: The mean next-token loss of each window, in nats.
        densities: The fraction of each head's causal edges that are open. It is NaN in a layer without heads.
        seed: The seed of the sampled text.
        versions: The package versions that computed the result.
        reference: The name of the reference model, if one was passed.
        loss_increases: Each window's loss minus the reference model's loss.
        divergences: Each window's mean KL(reference || model), in nats per token.
        notes: The warnings about the result.
        active_heads_by_token: The number of active heads at each token.
        active_heads_by_window: The number of heads that are active at any token of each window.
        inactive_heads: The names of the heads that are active at no token of the text.

    Example:
        >>> result = circuits.sparsity(text_model, torch.tensor([[1, 2, 3, 4]]))
        >>> result.density, result.inactive_heads
        (1.0, ())
    """

    model: str
    text: str
    context: int
    losses: Float[np.ndarray, " window"]
    densities: Float[np.ndarray, "layer head"]
    seed: int
    versions: dict[str, str]
    reference: str | None = None
    loss_increases: Float[np.ndarray, " window"] | None = None
    divergences: Float[np.ndarray, " window"] | None = None
    notes: tuple[str, ...] = ()
    active_heads_by_token: Int[np.ndarray, "window query"] | None = None
    active_heads_by_window: Int[np.ndarray, " window"] | None = None
    inactive_heads: tuple[str, ...] | None = None
    TERMS = ("head", "density")

    @property
    def density(self) -> float:
        """The fraction of causal edges that are open, over all heads and windows. It decreases as `context` grows."""
        return float(np.nanmean(self.densities))

    @property
    def loss(self) -> float:
        """The mean next-token loss, in nats."""
        return float(self.losses.mean())

    @property
    def loss_increase(self) -> float:
        """The mean loss minus the reference model's mean loss, in nats. It raises ValueError without a reference."""
        return _average_reference_metric("loss_increase", self.loss_increases)

    @property
    def divergence(self) -> float:
        """The mean KL(reference || model), in nats per token. It raises ValueError without a reference."""
        return _average_reference_metric("divergence", self.divergences)

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row per head and a `density` column."""
        names = [f"a{layer}.h{head}" for layer, head in np.ndindex(self.densities.shape)]
        return pd.DataFrame({"density": self.densities.flatten()}, index=pd.Index(names, name="component")).dropna()

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the rows of the ten heads with the highest density."""
        return self.to_frame().nlargest(10, "density")

    def plot(self) -> Figure:
        """Return a heatmap of the density by layer and head."""
        return plot_sparsity(self)

    def findings(self) -> list[str]:
        """Return summary sentences on the density, the loss, the active heads and the reference model."""
        lines = [
            f"{self.model}: {self.density:.2%} of attention edges are open, and the loss is {self.loss:.4f} nats, "
            f"on {len(self.losses)} windows of {self.context} tokens of {self.text} text."
        ]
        by_token = self.active_heads_by_token
        by_window = self.active_heads_by_window
        if by_token is not None and by_window is not None and self.inactive_heads is not None:
            lines.append(
                f"Of {np.isfinite(self.densities).sum()} heads, {by_token.mean():.1f} are active per token and "
                f"{by_window.mean():.1f} per window, on average. {len(self.inactive_heads)} are never active."
            )
        if self.reference is not None:
            lines.append(
                f"Relative to {self.reference}, the loss changes by {self.loss_increase:+.4f} and the KL is "
                f"{self.divergence:.4f} nats per token."
            )
        return lines


def _average_reference_metric(name: str, values: Float[np.ndarray, " window"] | None) -> float:
    if values is None:
        raise ValueError(f"{name} requires a reference model. Call sparsity(model, text, reference=dense).")
    return float(values.mean())


@enforce_full_precision
def sparsity(
    model: Any,
    text: Any = None,
    *,
    reference: Any = None,
    context: int | None = None,
    tokens: int | None = None,
    seed: int = 0,
) -> Sparsity:
    """Measure the attention density, the active heads and the loss of `model` on `text`.

    An edge is open if its attention weight is nonzero, so a dense model has a density of almost 1. The density depends
    on `context` and on the text, so compare densities only if both are equal.

    Args:
        model: A sparse or dense model.
        text: Text in any form that `sparsify` accepts. By default, up to 2,048 tokens are sampled from `reference`,
            or from `model` if there is no reference.
        reference: A model with the same tokenizer, usually the dense one, for `loss_increase` and `divergence`.
        context: The window length. The default is 64, or the width of a tensor of token ids.
        tokens: The maximum number of tokens, from the start of `text`. The default is 32,768, or all of a tensor.
        seed: The seed of the sampled text.

    Returns:
        The density of each head and the loss of each window.

    Raises:
        ValueError: `text` is shorter than one window, `context` or `tokens` is out of range, or `reference` has
            another vocabulary.

    Example:
        >>> gated = circuits.add_gates(model, gate="weight", bias=1.0)
        >>> result = circuits.sparsity(gated, torch.tensor([[1, 2, 3, 4]]), reference=model)
        >>> round(result.density, 2), result.context
        (0.34, 4)
    """
    ModelDimensions.from_model(model)  # raises for an object that is not a model
    context = resolve_context_length(model, text, context)
    if tokens is None:
        tokens = text.numel() if isinstance(text, Tensor) else DEFAULT_TOKEN_COUNT
    check_count("tokens", tokens, maximum=MAX_TOKENS)
    if reference is not None:
        check_context_length(reference, context)
        check_model_compatibility(model, reference, "reference")
    if text is None:
        sampling_model = model if reference is None else reference
        windows = sample_text(sampling_model, min(tokens, MAX_SAMPLED_TOKENS), context=context, seed=seed)
        text_origin = f"{get_model_name(sampling_model)}-sampled"
    else:
        windows = tokenize_windows(model, text, context, tokens)
        text_origin = "user-supplied"
    test_ids = windows[:1].tolist()
    runtime = ModelRuntime(model, test_ids)
    reference_runtime = None if reference is None else ModelRuntime(reference, test_ids)
    runtime.check_sites(["pattern"])
    metrics = evaluate_windows(
        runtime,
        runtime.backend,
        None if reference_runtime is None else reference_runtime.backend,
        windows,
        lambda: [] if reference_runtime is None else [reference_runtime.fingerprint],
    )
    return Sparsity(
        model=get_model_name(model),
        text=text_origin,
        context=windows.shape[1],
        losses=metrics.losses,
        densities=metrics.densities,
        seed=seed,
        versions=dict(get_package_versions()),
        reference=None if reference is None else get_model_name(reference),
        loss_increases=None if reference is None else metrics.losses - metrics.reference_losses,
        divergences=None if reference is None else metrics.divergences,
        notes=list_logit_rounding_notes(runtime),
        active_heads_by_token=metrics.active_heads_by_token,
        active_heads_by_window=metrics.active_heads_by_window,
        inactive_heads=tuple(f"a{layer}.h{head}" for layer, head in np.argwhere(metrics.active_window_counts == 0)),
    )
