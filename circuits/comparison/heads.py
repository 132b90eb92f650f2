"""Provides `compare_heads`, which compares two models head by head on one task.

1. Check that the models have the same dimensions, and tokenise the task identically.
2. Compare each head of the first model with each head of the second, by attention pattern and by output.
3. Match each head of the first model with the most similar head of the second.
4. Measure each head's effect in each model with `patch`.
"""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch

from ..components import Direction
from ..config import emit_warning
from ..engine import CorpusMeans, TaskRunner, compute_head_similarities, enforce_full_precision, get_task_runner
from ..loading import load_model
from ..patching.sweep import patch
from ..prompts.task import Task
from ..results.gap_validation import ZeroGapError, check_gap_on_first_batch
from ..results.provenance import get_labelled_models
from ..sparse.gated import get_sparse_metadata
from .head_result import RESERVED_COLUMNS, SIMILARITY_TOLERANCE, HeadComparison


@enforce_full_precision
def compare_heads(
    models: Mapping[str, Any], task: Task, *, direction: Direction | None = None, ablation: Any = None, seed: int = 0
) -> HeadComparison:
    """Compare each head's effect, attention and output in two models, and find the heads whose function has moved.

    Each effect is normalised by its own model's gap, or is in the metric's units if `task` has no corrupt prompts.
    Outputs are compared in the residual stream, which is meaningful
    only if one model was derived from the other, as by fine-tuning or `sparsify`.

    Args:
        models: A dict of two models by label, with the baseline first. A name or directory is loaded.
        task: The prompts and the metric. Attention and outputs are compared on the clean prompts.
        direction: The direction of patching, as for `patch`.
        ablation: The replacement value when noising, as for `patch`. Means belong to one model, so pass those from
            `compute_means` as a dict by label.
        seed: The seed for the bootstrap intervals.

    Returns:
        One row per head. `difference` is its effect in the second model minus that in the first.

    Raises:
        ValueError: If there are not two models, they differ in dimensions or tokenisation, a prompt has one token, or a
            model has no gap on `task`.

    Example:
        >>> models = {"dense": model, "gated": circuits.add_gates(model, gate="weight", bias=1.0)}
        >>> frame = circuits.compare_heads(models, task).to_frame()
        >>> frame.loc["a1.h2", ["dense", "gated"]].astype(float).round(1).tolist(), frame.loc["a1.h2", "match"]
        ([1.1, 1.1], 'a1.h2')
    """
    models = _load_models(models)
    ablations = _get_ablations(ablation, list(models))
    runners = {label: get_task_runner(model, task) for label, model in models.items()}
    _check_comparable(runners)
    for label, runner in runners.items():
        try:
            check_gap_on_first_batch(runner, ())
        except ZeroGapError as error:
            raise ZeroGapError(f"In {label}: {error}") from None
        if (metadata := get_sparse_metadata(models[label])) is not None and task.name in metadata.rehearsed:
            emit_warning(f"{label} rehearsed {task.name} in training, so these prompts may not be held out.")
    runtimes = [runner.runtime for runner in runners.values()]
    sequences = [pair.clean for pair in runner.encoded_pairs]
    del runner, runners  # frees their recorded activations

    effects = {
        label: patch(model, task, direction=direction, ablation=ablations[label], seed=seed)
        for label, model in models.items()
    }
    measured = compute_head_similarities(runtimes, sequences)
    similarities = (measured.output_cosines + 1 - measured.attention_distances) / 2
    mean_similarities = similarities.mean(0, dtype=torch.double).numpy()
    # Among heads that are equally similar up to rounding, a head's own index is preferred.
    head_indices = np.arange(len(mean_similarities))
    match_indices = (mean_similarities + SIMILARITY_TOLERANCE * np.eye(len(head_indices))).argmax(1)

    def gather_entries(values: torch.Tensor, column_indices: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values.numpy()[:, head_indices, column_indices].T)

    return HeadComparison(
        effects=effects,
        attention_distances=gather_entries(measured.attention_distances, head_indices),
        output_cosines=gather_entries(measured.output_cosines, head_indices),
        output_norms=measured.output_norms.permute(1, 2, 0).contiguous().numpy(),
        mean_similarities=mean_similarities,
        match_indices=match_indices,
        match_similarities=gather_entries(similarities, match_indices),
    )


def _load_models(models: Any) -> dict[str, Any]:
    """Validate the labels of `models`, and load those that are names or directories."""
    if not isinstance(models, Mapping) or len(set(map(str, models))) != 2 or len(models) != 2:
        raise ValueError('models must be a dict of exactly two models by label, as in {"base": base, "tuned": tuned}.')
    for label in map(str, models):
        if label in RESERVED_COLUMNS:
            raise ValueError(f"The model label {label!r} is the name of a column of the result. Use another label.")
    return get_labelled_models(
        {label: load_model(model) if isinstance(model, str | PathLike) else model for label, model in models.items()}
    )


def _get_ablations(ablation: Any, labels: list[str]) -> dict[str, Any]:
    """Return the ablation of each of `labels`. Raise ValueError if one model's means would be applied to both."""
    if not isinstance(ablation, Mapping | CorpusMeans):
        return dict.fromkeys(labels, ablation)
    means = {str(label): value for label, value in ablation.items()} if isinstance(ablation, Mapping) else {}
    if means.keys() != set(labels) or not all(isinstance(value, CorpusMeans) for value in means.values()):
        raise ValueError(
            f"Mean activations belong to one model, so ablation must be a dict with the keys {labels}. "
            "Pass {label: circuits.compute_means(model, text)}, with one entry per model."
        )
    return means


def _check_comparable(runners: Mapping[str, TaskRunner]) -> None:
    """Raise ValueError if the two `runners` differ in heads, `d_model` or token ids, or a prompt has one token."""
    (first_label, first), (second_label, second) = runners.items()
    first_layout, second_layout = (
        (runner.dimensions.list_components("head"), runner.dimensions.d_model) for runner in (first, second)
    )
    if first_layout != second_layout or not first_layout[0]:
        raise ValueError(
            f"{first_label} has {first.dimensions} and {second_label} has {second.dimensions}, but both must have the "
            "same heads and d_model. Use compare for models of different sizes."
        )
    for index, pairs in enumerate(zip(first.encoded_pairs, second.encoded_pairs, strict=True)):
        origin = first.task.describe_origin(index)
        if len({(pair.clean, pair.answers, pair.wrong) for pair in pairs}) > 1:
            raise ValueError(
                f"In {origin}: {first_label} and {second_label} tokenise the prompt or its answers differently, so "
                "their attention is not comparable. Use models with the same tokenizer."
            )
        if len(pairs[0].clean) < 2:
            raise ValueError(f"In {origin}: the prompt has 1 token, but comparing attention needs at least 2.")
