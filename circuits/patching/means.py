"""Computes mean activations over a corpus, for use as the `ablation` argument."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from plotly.graph_objects import Figure

from ..components import convert_to_name_list
from ..config import emit_warning
from ..config.validation import check_choice, check_count
from ..engine import (
    CorpusMeans,
    HookSite,
    ModelRuntime,
    SequenceRunner,
    UnsupportedOperationError,
    enforce_full_precision,
    list_hook_sites,
    sum_activations,
)
from ..model_dimensions import ModelDimensions
from ..prompts.encoding import encode_task
from ..prompts.task import Task
from ..prompts.text_windows import iterate_window_blocks
from ..results.base import Result
from ..results.provenance import Provenance
from ..sites import DICTIONARY_SITES
lazy from ..plots.means import plot_means

DEFAULT_SITES = ("resid", "q", "k", "v", "head", "attn", "neuron", "mlp")
MEAN_SITES = (*DEFAULT_SITES, "expert")  # the `expert` site runs all experts on each token
DEFAULT_TOKEN_COUNT = 2**15
MAX_TOKEN_COUNT = 2**24


@dataclass(frozen=True, repr=False, eq=False)
class Means(Result, CorpusMeans):
    """The mean activations over a corpus, without first tokens. Pass it as `ablation=`, or save it with `save`.

    Attributes:
        values: For each `(site, layer)`, the mean with the shape of one token's activation.
        token_count: The number of averaged tokens.
        corpus: The name of the corpus.
        shape: The model's dimensions.
        provenance: The model and settings of the call.

    Example:
        >>> means = circuits.compute_means(model, task)
        >>> means.get_mean("head", 0).shape[0] == model.cfg.n_heads
        True
    """

    provenance: Provenance
    TERMS = ("head", "MLP")

    def to_frame(self) -> pd.DataFrame:
        """Return one row per site and layer, with the number of values in its mean and their Euclidean norm."""
        index = pd.MultiIndex.from_tuples(list(self.values), names=["site", "layer"])
        rows = [(mean.size, float(np.linalg.norm(mean))) for mean in self.values.values()]
        return pd.DataFrame(rows, index, ["size", "norm"])

    def plot(self) -> Figure:
        """Plot the norm of each site's mean by layer."""
        return plot_means(self)

    def findings(self) -> list[str]:
        summary = f"Mean activations over {self.token_count:,} tokens of {self.corpus}, without first tokens."
        return [summary, f"{self.provenance}."]


@enforce_full_precision
def compute_means(
    model: Any,
    text: Any,
    *,
    tokens: int | None = None,
    context: int | None = None,
    sites: str | Iterable[str] | None = None,
    dictionaries: Any = None,
) -> Means:
    """Average the activations of `model` over the tokens of `text`, for mean ablation on any task.

    The first token of each sequence is excluded, because its activations are outliers, and it is not ablated.
    The mean does not depend on the position, so it also removes positional information.

    Args:
        model: A TransformerLens model.
        text: A string, a file, a directory, a table or dataset with a `text` column, sequences of token ids, or a list
            of these. A `Task` supplies its clean prompts, unsplit.
        tokens: The maximum number of tokens to read from the start of `text`. By default it is 32,768, with a warning
            if `text` is longer.
        context: The length of the windows into which each document is split: by default 64 tokens for text, and the
            model's context for token ids.
        sites: The sites to average. The default is all that the model has, except `"expert"`.
        dictionaries: A mapping from host site to dictionary, whose features and errors are averaged too.

    Returns:
        The means, for the `ablation` of `patch`, `patch_paths`, `attribute`, `evaluate` or `find_circuit`.

    Raises:
        ValueError: `text` is empty or invalid, or an argument is invalid for the model.

    Example:
        >>> means = circuits.compute_means(model, [[1, 5, 6, 7], [2, 6, 5]])
        >>> means.token_count, circuits.patch(model, task, ablation=means).provenance.ablation
        (5, 'corpus_mean')
    """
    ModelDimensions.from_model(model)  # rejects an unsupported model type
    site_names = None if sites is None else convert_to_name_list(sites)
    for site in site_names or ():
        check_choice("sites", site, MEAN_SITES)
    if tokens is not None:
        check_count("tokens", tokens, 2, maximum=MAX_TOKEN_COUNT)
    sequences = _read_sequences(model, text, context, tokens)
    runtime = ModelRuntime(model, sequences, dictionaries=dictionaries)
    hook_sites = _resolve_hook_sites(runtime, site_names)
    token_count = sum(len(ids) - 1 for ids in sequences)
    dtype = np.float64 if runtime.dtype.itemsize > 4 else np.float32
    sums = sum_activations(runtime, sequences, hook_sites)
    values: dict[tuple[str, int], np.ndarray] = {
        (site, layer): (sums[HookSite(site, layer)] / token_count).numpy().astype(dtype) for site, layer in hook_sites
    }
    if not all(np.isfinite(mean).all() for mean in values.values()):
        raise ValueError("An activation is NaN or infinite on this text. Load the model in float32 or bfloat16.")
    corpus = _get_corpus_name(text)
    provenance = Provenance.from_sequences(SequenceRunner(runtime), corpus, sequences, "mean", "activations", 0)
    return Means(values, token_count, corpus, runtime.dimensions, replace(provenance, unit="sequences", notes=()))


def _read_sequences(model: Any, text: Any, context: int | None, tokens: int | None) -> list[tuple[int, ...]]:
    """Return the token sequences to average over, each of at least two tokens."""
    if isinstance(text, Task):
        text = [list(pair.clean) for pair in encode_task(model, text)]
        tokens = tokens or MAX_TOKEN_COUNT
    blocks = iterate_window_blocks(model, text, context, tokens or DEFAULT_TOKEN_COUNT + 1)
    sequences = [window.ids for block in blocks for window in block]
    bos_id = getattr(getattr(model, "tokenizer", None), "bos_token_id", None)
    if tokens is None and sum(len(ids) - (ids[0] == bos_id) for ids in sequences) >= DEFAULT_TOKEN_COUNT:
        emit_warning(f"Only about the first {DEFAULT_TOKEN_COUNT:,} tokens of text are averaged. Set tokens= for more.")
    return sequences


def _resolve_hook_sites(runtime: ModelRuntime, site_names: list[str] | None) -> list[HookSite]:
    """Return the hook sites of `site_names` and of the dictionaries. None selects the defaults that the backend has."""
    dimensions = runtime.dimensions
    hook_sites = []
    for site in (*(DEFAULT_SITES if site_names is None else site_names), *DICTIONARY_SITES):
        site_hooks = list_hook_sites(dimensions, [site])
        if site_names is not None and site in site_names and not site_hooks:
            raise ValueError(f"The model has no site {site!r}: {dimensions.explain_missing_site(site, 0)}")
        try:
            runtime.check_sites([site] if site_hooks else [])
        except UnsupportedOperationError:
            if site_names is not None or site in DICTIONARY_SITES:
                raise
            continue
        hook_sites += [*site_hooks, HookSite(site, dimensions.n_layers)] if site == "resid" else site_hooks
    if not hook_sites:
        raise ValueError("sites is empty. Name at least one site, or omit it.")
    return list(dict.fromkeys(hook_sites))


def _get_corpus_name(text: Any) -> str:
    if isinstance(text, Task):
        return text.name
    is_short_name = isinstance(text, str) and len(text) < 250 and text.isprintable()
    if isinstance(text, PathLike) or (is_short_name and (text.startswith("hf:") or Path(text).expanduser().exists())):
        return Path(text).name
    return "the given text"
