"""Provides `explain_attention`, which decomposes a head's score over the writers of its query and of its key.

1. Resolve the positions to token weights, and check that each query token can attend to each key token.
2. Compute each writer's term on both sides (`engine/heads/score_terms.py`).
3. Ablate the writers with the largest absolute terms, and equally many random controls, in the unfrozen model.
"""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component
from ..config.validation import check_choice, check_count
from ..engine import ScoreDecomposer, ScoreProbe, TaskRunner, enforce_full_precision, get_task_runner
from ..patching.positions import compute_position_weights
from ..prompts.position_inference import resolve_circuit_positions
from ..prompts.task import Task
from ..results.provenance import Provenance
from .arguments import parse_head
from .explanation import BIAS, REMAINDER, AttentionExplanation, SideTerms, rank_writers

MAX_TABLE_WRITERS = 256  # per side of `pair_terms`, if the writers include neurons or features
MAX_CHECKS = 100


@enforce_full_precision
def explain_attention(
    model: Any,
    task: Task,
    head: Any,
    query: str | int,
    key: str | int,
    *,
    versus: str | int | None = None,
    level: str = "node",
    check: int = 3,
    dictionaries: Any = None,
    seed: int = 0,
) -> AttentionExplanation:
    """Decompose the mean pre-softmax score of `head` from `query` to `key` over the writers of the residual stream.

    Each norm's scale is frozen at its value on the prompt, and rotary positions are applied to each term, so the terms
    sum to the score. A term is a direct contribution: a writer that acts through a later MLP or head is not credited.
    A soft cap scales each term by the same factor as its score. Only the clean prompts are used.

    Args:
        model: A TransformerLens model.
        task: The prompts. They need no corrupt prompts and no answers.
        head: One head name.
        query: A position name, or a token index that excludes BOS. The score is averaged over a span.
        key: The position that `query` attends to.
        versus: A position whose score is subtracted. The softmax is invariant to a constant shift, so without
            `versus` a large term need not affect the attention.
        level: `"node"` for heads and MLPs, or `"neuron"` to replace each MLP with its neurons. `"feature"` is
            `"node"` with `dictionaries`.
        check: The number of top-ranked writers per side to zero-ablate. Equally many random writers are
            ablated as a control. 0 skips the ablations.
        dictionaries: A mapping from host site to dictionary, as in `{"m3": transcoder}`. Its features and error
            replace the host. A dictionary on the residual stream replaces all earlier writers.
        seed: The seed of the control writers and the bootstrap intervals.

    Returns:
        The score, its terms by query writer, by key writer and by pair, and the measured ablations.

    Raises:
        ValueError: If an argument is invalid, `query` cannot attend to a key token in some prompt, or the score has no
            exact decomposition in this model. The message states the cause.

    Example:
        >>> explanation = circuits.explain_attention(model, task, "a1.h2", "end", 0, versus=1)
        >>> explanation.query_terms.idxmax(), explanation.key_terms.idxmax()
        ('bias', 'input')
        >>> bool(np.isclose(explanation.key_terms.sum(), explanation.score))
        True
    """
    component = parse_head(model, head)
    check_choice("level", level, ("node", "neuron", "feature"))
    check_count("check", check, 0, maximum=MAX_CHECKS)
    check_count("seed", seed, 0)
    positions = [str(position) for position in (query, key, *([] if versus is None else [versus]))]
    runner = get_task_runner(model, resolve_circuit_positions(model, task, None, positions), dictionaries=dictionaries)
    probe = _build_probe(runner, component, positions)
    decomposer = ScoreDecomposer(probe, splits_neurons=level == "neuron")
    writers = decomposer.writers
    has_units = _check_level(runner, level, component, writers["q"])
    _check_visibility(runner, probe, positions, decomposer.attention)

    # The table of all pairs of neurons or features would be too large, so a first pass selects the largest terms.
    table_indices = {site: list(range(len(site_writers))) for site, site_writers in writers.items()}
    if has_units and len(writers["q"]) > MAX_TABLE_WRITERS:
        for site, site_terms in decomposer.decompose_scores({site: [] for site in writers}).terms.items():
            table_indices[site] = sorted(rank_writers(_move_pair_axis(site_terms)[:-1])[:MAX_TABLE_WRITERS].tolist())
    decomposition = decomposer.decompose_scores(table_indices)

    sides = {}
    for site, site_writers in writers.items():
        names = (*map(str, site_writers), BIAS)
        terms = _move_pair_axis(decomposition.terms[site])
        table_names = (*(names[index] for index in table_indices[site]), BIAS)
        table_names += (REMAINDER,) if len(table_names) < len(names) else ()
        leading_indices, control_indices = _select_ablated_writers(terms[:-1], check, seed)
        ablated_indices = [*leading_indices, *control_indices]
        changes = np.zeros((0, 2, len(runner)))
        if ablated_indices:
            changes = _move_pair_axis(probe.measure_ablations(site, [site_writers[index] for index in ablated_indices]))
        sides[site] = SideTerms(
            names=names,
            terms=terms,
            table_names=table_names,
            vectors=_move_pair_axis(decomposition.vectors[site][:, : len(table_names)]),
            ablated_names=tuple(names[index] for index in ablated_indices),
            leading_count=len(leading_indices),
            score_changes=changes[:, 0].copy(),
            attention_changes=changes[:, 1].copy(),
        )
    notes: tuple[str, ...] = ()
    if (soft_cap := decomposer.attention.soft_cap) is not None:
        notes = (f"The model soft-caps scores at {soft_cap:g}. Each term is scaled by the same factor as its score.",)
    return AttentionExplanation(
        head=str(component),
        query=positions[0],
        key=positions[1],
        versus=None if versus is None else positions[2],
        query_side=sides["q"],
        key_side=sides["k"],
        attention_weights=_move_pair_axis(decomposition.attention),
        provenance=Provenance.from_runner(runner, "none", "none", seed),
        notes=notes,
    )


def _build_probe(runner: TaskRunner, head: Component, positions: list[str]) -> ScoreProbe:
    """Convert `positions`, which are the query, the key and optionally `versus`, to token weights."""
    weights = compute_position_weights(runner, "clean", positions)
    for pair_index, position_index in (weights.sum(2) == 0).nonzero()[:1].tolist():
        raise ValueError(
            f"In {runner.task.describe_origin(pair_index)}: the position {positions[position_index]!r} has no token in "
            "the prompt. Select the pairs that have it, with task.select."
        )
    key_weights = weights[:, 1] - weights[:, 2:].sum(1)
    for pair_index in (~key_weights.any(1)).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"In {runner.task.describe_origin(pair_index)}: key={positions[1]!r} and versus={positions[2]!r} are the "
            "same tokens, so the score difference is 0. Use another position for versus."
        )
    sequences = [pair.clean for pair in runner.encoded_pairs]
    return ScoreProbe(runner.runtime, head, sequences, weights[:, 0], key_weights, weights[:, 1] > 0)


def _check_visibility(runner: TaskRunner, probe: ScoreProbe, positions: list[str], attention: Any) -> None:
    """Raise ValueError if the score at `positions` cannot be decomposed on some prompt.

    That is the case if a key token follows a query token or is outside `attention.sliding_window`, or if
    `attention.soft_cap` is set and the query has several tokens.
    """
    key_names = " or ".join(map(repr, positions[1:]))
    for pair_index, query_weights in enumerate(probe.query_weights):
        queries = query_weights.nonzero()[:, 0]
        keys = ((probe.key_weights[pair_index] != 0) | probe.key_mask[pair_index]).nonzero()[:, 0]
        if keys.max() > queries.min():
            problem = f"a token of {key_names} comes after the query {positions[0]!r}. Use keys that precede the query"
        elif attention.sliding_window is not None and queries.max() - keys.min() >= attention.sliding_window:
            problem = (
                f"a token of {key_names} is outside the sliding window of {probe.head}, which has "
                f"{attention.sliding_window} tokens. Use a key that is closer to the query"
            )
        elif attention.soft_cap is not None and len(queries) > 1:
            problem = (
                f"the query {positions[0]!r} has {len(queries)} tokens, and the model's soft cap scales the scores of "
                "each by other factors. Explain one query token at a time"
            )
        else:
            continue
        raise ValueError(f"In {runner.task.describe_origin(pair_index)}: {problem}.")


def _check_level(runner: TaskRunner, level: str, head: Component, writers: list[Component]) -> bool:
    """Return whether the writers include neurons or features.

    Raise ValueError if `level` is `"neuron"` and the model has no neurons, or if features are requested and `writers`
    contains none.
    """
    dimensions = runner.dimensions
    if level == "neuron" and not dimensions.get_layers_with_site("neuron"):
        raise ValueError(f'level is "neuron", but the model has none: {dimensions.explain_missing_site("neuron", 0)}')
    has_features = any(writer.site.endswith(".feature") for writer in writers)
    if (level == "feature" or dimensions.features) and not has_features:
        raise ValueError(
            f"No dictionary is upstream of {head}, so no feature writes its query or key. Pass one for an earlier "
            f'site, as in dictionaries={{"r{head.layer}": sae}}.'
        )
    return has_features or level == "neuron"


def _select_ablated_writers(
    terms: Float[np.ndarray, "name pair"], count: int, seed: int
) -> tuple[list[int], list[int]]:
    """Return the row indices of the `count` largest absolute mean `terms`, and of `count` random other rows.

    Rows that are entirely zero are excluded, so either list can be shorter than `count`.
    """
    is_active = terms.any(1)
    leading_indices = [index for index in rank_writers(terms)[:count].tolist() if is_active[index]]
    is_active[leading_indices] = False
    permutation = np.random.default_rng(seed).permutation(len(terms))
    return leading_indices, permutation[is_active[permutation]][:count].tolist()


def _move_pair_axis(values: Float[Tensor, "pair ..."]) -> Float[np.ndarray, "... pair"]:
    """Return `values` as a NumPy array, with the prompt-pair axis moved from first to last."""
    return torch.movedim(values, 0, -1).contiguous().numpy()
