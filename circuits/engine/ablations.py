"""Resolves an `ablation` argument to an `ActivationSource` name, and stores precomputed corpus means."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..components import ABLATIONS, Ablation
from ..model_dimensions import ModelDimensions
from ..prompts.task import Task
from ..runtime.digests import compute_digest


@dataclass(frozen=True, repr=False, eq=False)
class CorpusMeans:
    """The mean activations over the tokens of a corpus, except the first token of each sequence.

    Attributes:
        values: For each site and layer, the mean with the shape of one token's activation.
        token_count: The number of averaged tokens.
        corpus: The name of the corpus.
        shape: The dimensions of the model.
    """

    values: dict[tuple[str, int], np.ndarray]
    token_count: int
    corpus: str
    shape: ModelDimensions

    def get_mean(self, site: str, layer: int) -> Tensor:
        """Return a CPU copy of the mean at `site` in `layer`. Raise ValueError if it was not computed."""
        if (site, layer) not in self.values:
            sites = ", ".join(dict.fromkeys(site_name for site_name, _ in self.values))
            raise ValueError(
                f"The means have no site {site!r} in layer {layer}, only {sites}. Call compute_means with sites= or "
                'dictionaries=, or use ablation="resample" for an attention pattern or a link.'
            )
        return torch.tensor(self.values[site, layer])

    def check_model(self, dimensions: ModelDimensions) -> None:
        """Raise ValueError if the stored means do not match the activation shapes of a model with `dimensions`."""
        sizes = [(shape.n_layers, shape.n_heads, shape.d_model, shape.d_mlp) for shape in (self.shape, dimensions)]
        feature_counts = self.shape.features
        if sizes[0] != sizes[1] or any(feature_counts.get(host, n) != n for host, n in dimensions.features.items()):
            raise ValueError(
                f"The means are of a model with {self.shape}, but model has {dimensions}. Call compute_means on this "
                "model, with the same dictionaries."
            )

    def compute_digest(self) -> str:
        """Return a digest of `values`."""
        return compute_digest(self.values)


AblationArgument = Ablation | CorpusMeans | None
"""The name of an ablation, precomputed means, or None for the task's default."""


def resolve_ablation(task: Task, ablation: Any) -> Ablation:
    """Return the name of the `ActivationSource` that the `AblationArgument` `ablation` selects on `task`.

    The default is `"corrupt"` for a paired task and `"corpus_mean"` for an unpaired one, where `"mean"` is a synonym.

    Raises:
        ValueError: `ablation` is invalid, or is `"corrupt"` for an unpaired task.
    """
    is_paired = getattr(task, "is_paired", True)  # `encode_task` raises the error for another type
    if isinstance(ablation, CorpusMeans):
        return "corpus_mean"
    if ablation is None:
        return "corrupt" if is_paired else "corpus_mean"
    if not isinstance(ablation, str) or ablation not in ABLATIONS:
        raise ValueError(
            f"There is no ablation {str(ablation)[:40]!r}. Use {', '.join(ABLATIONS)}, or the result of compute_means."
        )
    if ablation == "corrupt" and not is_paired:
        raise ValueError(
            f'The ablation is "corrupt", but the task {task.name!r} has no corrupt prompts. Use "mean", "resample", '
            '"zero" or the result of compute_means.'
        )
    return "corpus_mean" if ablation == "mean" and not is_paired else ablation  # type: ignore[return-value]
