"""Records the attention patterns of selected heads on one prompt pair, in one or several models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
lazy from plotly.graph_objects import Figure

from ..components import Component, parse_components
from ..engine import HookSite, SequenceRunner, enforce_full_precision
from ..model_dimensions import ModelDimensions
from ..prompts.encoding import Side
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from ..results.base import Result
from ..results.provenance import Provenance
from .edited_task import EditedTask
lazy from ..plots.attention import plot_attention_patterns


@dataclass(frozen=True, repr=False, eq=False)
class AttentionPatterns(Result):
    """The attention patterns of selected heads in each run. A run is a model label, `"clean"` or `"corrupt"`.

    Attributes:
        heads: The head names.
        tokens: The text of each token, by run.
        patterns: The attention weights, `[head, query, key]`, by run.
        provenance: The model, task and settings of the call.

    Example:
        >>> circuits.attention_patterns(model, task, "a0.h1").to_frame()["position"].tolist()
        [0, 0]
    """

    heads: tuple[str, ...]
    tokens: dict[str, tuple[str, ...]]
    patterns: dict[str, Float[np.ndarray, "head _ _"]]
    provenance: Provenance
    TERMS = ("head",)

    def to_frame(self) -> pd.DataFrame:
        """Return the key position with the largest attention weight from the last token, for each head and run."""
        rows = []
        for run, pattern in self.patterns.items():
            for head, weights in zip(self.heads, pattern[:, -1], strict=True):
                key_index = int(weights.argmax())
                token = self.tokens[run][key_index] if weights.any() else ""
                rows.append((head, run, key_index, token, float(weights.max())))
        return pd.DataFrame(rows, columns=["component", "run", "position", "token", "weight"]).set_index("component")

    def plot(self) -> Figure:
        """Plot one heat map of attention weights for each head and run."""
        return plot_attention_patterns(self)

    def findings(self) -> list[str]:
        return [f"Attention of {', '.join(self.heads)} on one {self.provenance.task} prompt, from its last token."]


@enforce_full_precision
def attention_patterns(
    models: Any, task: Task, heads: Any, *, pair: int = 0, edits: Any = None, dictionaries: Any = None
) -> AttentionPatterns:
    """Record the attention patterns of `heads` on one pair of `task`.

    A pattern shows which tokens a head reads, and not whether its output affects the metric.

    Args:
        models: One model, which runs the clean and the corrupt prompt, or a dict of models by label, each of which
            runs the clean prompt.
        task: The prompt pairs.
        heads: One or more head names.
        pair: The index of the pair in `task`.
        edits: One dict of edits, as for `intervene`, under which the prompts run.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. Edits of features require it.

    Returns:
        The tokens and attention weights of each run.

    Raises:
        ValueError: If `heads` is empty or names a head that a model lacks, or `pair` is out of range.

    Example:
        >>> list(circuits.attention_patterns(model, task, ["a0.h1", "a1.h2"]).patterns)
        ['clean', 'corrupt']
    """
    components = parse_components(heads, ("head",), "shown")
    if not components:
        raise ValueError("heads is empty. Name at least one head, such as a9.h6.")
    if not -len(task) <= pair < len(task):
        raise ValueError(f"pair is {pair}, but it must be the index of a pair from 0 to {len(task) - 1}.")
    labelled_models = models.items() if isinstance(models, Mapping) else [(None, models)]
    tokens = {}
    patterns = {}
    for label, model in labelled_models:
        ModelDimensions.from_model(model).check_members(components)
        # An edit can depend on the pair's index or on the other pairs, so it runs on the complete task.
        pair_index = 0 if edits is None else pair % len(task)
        edited_task = EditedTask.for_readout(model, task.select([pair]) if edits is None else task, edits, dictionaries)
        runner = edited_task.runner
        sides = runner.sides[:1] if isinstance(models, Mapping) else runner.sides
        prompts = [runner.encoded_pairs[pair_index].get_prompt(side) for side in sides]
        if edits is None:
            recorded_patterns = SequenceRunner(runner.runtime).record_attention_patterns(prompts, components)
        else:
            recorded_patterns = _record_edited_patterns(edited_task, pair_index, sides, components)
        for side, token_ids, pattern in zip(sides, prompts, recorded_patterns, strict=True):
            tokens[label or side] = tuple(Tokenizer(model).decode_incrementally(token_ids))
            patterns[label or side] = pattern.float().numpy()
    return AttentionPatterns(tuple(map(str, components)), tokens, patterns, edited_task.build_provenance(0))


def _record_edited_patterns(
    edited_task: EditedTask, pair_index: int, sides: Sequence[Side], heads: Sequence[Component]
) -> list[Tensor]:
    """Return the `[head, query, key]` patterns of `heads` on each of `sides` of the pair at `pair_index`."""
    pair = edited_task.runner.encoded_pairs[pair_index]
    hook_sites = {HookSite("pattern", head.layer) for head in heads}
    patterns = {}
    items = edited_task.iterate_activations(hook_sites, clean_only=len(sides) == 1)
    for pair_indices, side, hook_site, values in items:
        if pair_index in pair_indices:
            length = len(pair.get_prompt(side))
            patterns[side, hook_site.layer] = values[pair_indices.index(pair_index), :length, :, :length].cpu()
    return [torch.stack([patterns[side, head.layer][:, head.index] for head in heads]) for side in sides]
