"""Read-outs of unedited or edited runs: the logit lens, direct logit attribution, attention weights and top tokens."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component, Edge, Member, get_host_site, parse_components
from ..config import emit_warning
from ..config.validation import check_count, check_flag
from ..engine import (
    ActivationSource,
    DirectPath,
    FunctionEdit,
    HookSite,
    Intervention,
    build_node_masks,
    enforce_full_precision,
    list_hook_sites,
)
from ..metrics.model_output import ModelOutput
from ..prompts.encoding import Side
from ..prompts.position_inference import resolve_circuit_positions
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from ..sites import DIRECT_OUTPUT_SITES
from .activations import mask_hidden_scores
from .component_selection import apply_member_positions
from .direct_effects import attribute_logits, record_direct_outputs
from .edited_task import EditedTask, get_next_token_indices
from .positions import compute_position_weights
from .readings import SOFTMAX_ROW, Readings


@enforce_full_precision
def logit_lens(model: Any, task: Task, *, edits: Any = None, dictionaries: Any = None, seed: int = 0) -> Readings:
    """Compute the task's metric with each layer's residual passed directly to the final norm and the unembedding.

    Information that is not aligned with the unembedding is not detected, which is common in early layers.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs and the metric, which must read the logits.
        edits: One dict of edits, as for `intervene`, under which the prompts run.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. Edits of features require it.
        seed: The seed for the bootstrap intervals.

    Returns:
        One row per residual, from `r0` to the final one, in the metric's units. `score` is the metric on the clean
        prompts, `corrupt` the metric on the corrupt prompts, and `top token` the most frequent top prediction.

    Raises:
        ValueError: If `model` is not a TransformerLens model, or `task` cannot be encoded for it.

    Example:
        >>> lens = circuits.logit_lens(model, task)
        >>> lens.names, lens["r2"] > lens["r1"]
        (('r0', 'r1', 'r2'), True)
    """
    edited_task = EditedTask.for_readout(model, task, edits, dictionaries, seed)
    task.require_logit_metric("logit_lens")
    runner = edited_task.runner
    layer_count = runner.dimensions.n_layers

    def compute_metric_and_top_token(output: ModelOutput) -> Float[Tensor, "case 2"]:
        top_ids = output.readout.select(get_next_token_indices(runner, output)).logits.argmax(-1)
        return torch.stack([runner.compute_metric(output), top_ids.float()], 1)

    clean = runner.run_intervention(_build_early_exits(edited_task, "clean"), compute_metric_and_top_token)
    others = {"corrupt": runner.run_intervention(_build_early_exits(edited_task, "corrupt"))} if task.is_paired else {}
    tokenizer = Tokenizer(model)
    predictions = tuple(tuple(tokenizer.decode_tokens(token_ids.astype(int).tolist())) for token_ids in clean[..., 1])
    return Readings(
        kind="logit_lens",
        title=f"The {task.metric_name} when each layer's residual is unembedded directly",
        column="score",
        names=tuple(f"r{layer}" for layer in range(layer_count + 1)),
        per_prompt=clean[..., 0].copy(),
        provenance=edited_task.build_provenance(seed),
        others={**others, "top token": predictions},
    )


def _build_early_exits(edited_task: EditedTask, side: Side) -> Intervention:
    """Build the intervention on `side` whose variant `i` replaces the final residual with that of layer `i`."""
    runner, run = edited_task.runner, ActivationSource(side)
    layer_count = runner.dimensions.n_layers
    position = None if runner.encoded_pairs[0].scores_text else "end"  # the tokens at which logits are read
    position_groups = runner.get_position_groups([Component("resid", position=position)])
    edited_residuals: dict[int, Tensor] = {}

    def build_patch(variant: int, layer: int, function: Any, source_site: HookSite | None = None) -> FunctionEdit:
        residual = Component("resid", layer, position=position)
        variants = [[residual] if index == variant else [] for index in range(layer_count + 1)]
        masks = build_node_masks(runner.dimensions, variants, position_groups)
        return FunctionEdit(masks, run, position_groups.table, function, source_site)

    def build_early_exit(layer: int) -> list[FunctionEdit]:
        if not edited_task.edits.variants:  # the recorded run has the residual, so no layer needs to run again
            return [build_patch(layer, layer_count, lambda _, recorded, *__: recorded, HookSite("resid", layer))]

        def store_residual(residual: Tensor, *_: Tensor) -> Tensor:
            edited_residuals[layer] = residual
            return residual

        load_residual = build_patch(layer, layer_count, lambda *_: edited_residuals.pop(layer))
        return [build_patch(layer, layer, store_residual), load_residual]

    early_exits = (patch for layer in range(layer_count) for patch in build_early_exit(layer))
    return Intervention(run, (*edited_task.patches[side], *early_exits))


@enforce_full_precision
@torch.no_grad()
def logit_attribution(
    model: Any, task: Task, *, edits: Any = None, dictionaries: Any = None, seed: int = 0
) -> Readings:
    """Decompose the logit difference into the direct contributions of each head, each MLP, `input` and `bias`.

    Paths through later layers are excluded, whereas `patch` includes them. If a pair has no wrong answer, the mean
    logit over the vocabulary replaces it, since a shift of all logits changes no probability. A head's value bias is
    attributed to the head, unless weight processing has folded it into the output bias.

    For an answer of several tokens, the contributions to each token's logit minus the mean logit are summed. The row
    `softmax` then holds the rest of the log-probability difference, which is not linear in the components. With no
    answers, the target is the mean over a text of each next token's logit, minus the mean logit.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs.
        edits: One dict of edits, as for `intervene`, under which the prompts run.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. Edits of features require it.
        seed: The seed for the bootstrap intervals.

    Returns:
        Each component's contribution on the clean prompts, in logits. They sum to the mean logit difference.

    Raises:
        ValueError: If the residual stream is not a sum of component outputs, or `task` has no tokens to predict.

    Example:
        >>> readings = circuits.logit_attribution(model, task)
        >>> bool(np.isclose(readings.values.sum(), circuits.summarize(model, task).clean.mean(), atol=1e-4))
        True
    """
    edited_task = EditedTask.for_readout(model, task, edits, dictionaries, seed)
    runner = edited_task.runner
    if not runner.encoded_pairs[0].scores_text:
        task.require_answers("logit_attribution")
    runner.require_additive()
    direct_path = DirectPath(runner.runtime)
    effects = attribute_logits(edited_task, direct_path).numpy()
    names = (*map(str, runner.dimensions.source_indices), "bias", SOFTMAX_ROW)
    row_count = len(names) - (not effects[-1].any())
    notes = _describe_logit_cap(direct_path)
    if any(map(_bypasses_nodes, edited_task.edits.members)):
        notes += ("The row bias also holds the direct effect of edits to the residual stream or an attention layer.",)

    title = "Each component's direct contribution to the logit difference"
    if not all(pair.wrong for pair in runner.encoded_pairs):
        title += " (against the mean logit, where a pair has no wrong answer)"
    return Readings(
        kind="logit_attribution",
        title=title,
        column="effect",
        names=names[:row_count],
        per_prompt=effects[:row_count],
        provenance=edited_task.build_provenance(seed),
        notes=notes,
    )


def _bypasses_nodes(member: Member) -> bool:
    """Return whether an edit of `member` changes the final residual other than through a node's output."""
    if isinstance(member, Edge):
        return member.reader.site == "logits"
    return get_host_site(member.site) in ("resid", "attn", "mid")


@enforce_full_precision
def attention_between(
    model: Any,
    task: Task,
    query: str | int,
    key: str | int,
    *,
    scores: bool = False,
    edits: Any = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Readings:
    """Measure each head's attention weight from the position `query` to the position `key`.

    Weights are summed over a span of keys, and averaged over a span of queries. A large weight does not imply that the
    head affects the metric.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs.
        query: A position name or token index, as for `by_position` in `patch`.
        key: A position name or token index.
        scores: Whether to measure the scores before the softmax, averaged over the keys that each query can attend to.
            Only differences between the scores of one query affect its weights.
        edits: One dict of edits, as for `intervene`, under which the prompts run.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. Edits of features require it.
        seed: The seed for the bootstrap intervals.

    Returns:
        One row per head. `attention` is the weight on the clean prompts, and `corrupt` on the corrupt prompts. With
        `scores`, the first column is `score`.

    Raises:
        ValueError: If a position is unknown, or `query` precedes `key` in every prompt.

    Example:
        >>> round(circuits.attention_between(model, task, "end", 0)["a0.h1"], 1)
        1.0
    """
    position_names = str(query), str(key)
    check_flag("scores", scores)
    task = resolve_circuit_positions(model, task, None, position_names)
    edited_task = EditedTask.for_readout(model, task, edits, dictionaries, seed)
    runner = edited_task.runner
    weights = {side: compute_position_weights(runner, side, position_names) for side in runner.sides}
    # The reversed cumulative sum is nonzero at each token that is at or before a query token.
    if not any((queries.flip(0).cumsum(0).flip(0) * keys).any() for queries, keys in weights["clean"]):
        raise ValueError(
            f"The query {query} comes before the key {key} in every prompt, so it cannot attend to it. Swap them."
        )
    dimensions = runner.dimensions
    hook_sites = list_hook_sites(dimensions, ["scores" if scores else "pattern"])
    attention = {side: torch.zeros(len(hook_sites), dimensions.n_heads, len(runner)) for side in runner.sides}
    for pair_indices, side, hook_site, values in edited_task.iterate_activations(hook_sites):
        query_weights, key_weights = weights[side][pair_indices, :, : values.shape[1]].unbind(1)
        values = values[:, : query_weights.shape[1], :, : key_weights.shape[1]]
        values = (mask_hidden_scores(values) if scores else values).float().cpu()
        entry_weights = query_weights[:, :, None] * (key_weights > 0)[:, None]
        batch_attention = torch.einsum("pqk,pqhk->hp", entry_weights, values.masked_fill(values.isneginf(), 0))
        if scores:
            batch_attention /= torch.einsum("pqk,pqhk->hp", entry_weights, values.isfinite().float())
        attention[side][hook_sites.index(hook_site)][:, pair_indices] = batch_attention
    if scores and attention["clean"].isnan().any():
        emit_warning(f"On some prompts, a head cannot attend from {query} to {key}, so its mean score is NaN.")
    return Readings(
        kind="attention_scores" if scores else "attention_between",
        title=f"Each head's attention{' score' * scores} from {query} to {key}",
        column="score" if scores else "attention",
        names=tuple(map(str, dimensions.list_components("head"))),
        per_prompt=attention["clean"].flatten(0, 1).numpy(),
        provenance=edited_task.build_provenance(seed),
        others={side: attention[side].flatten(0, 1).numpy() for side in runner.sides[1:]},
    )


@enforce_full_precision
@torch.no_grad()
def top_tokens(
    model: Any, task: Task, component: Any, *, k: int = 10, edits: Any = None, dictionaries: Any = None, seed: int = 0
) -> Readings:
    """Return the `k` tokens whose logits `component` increases most, and the `k` whose logits it decreases most.

    Only the direct path to the logits counts. A logit soft cap scales each contribution by the same factor as its
    logit. A copying head promotes different tokens on each prompt, so pass it a single pair, as in `task[:1]`.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs. Only the clean prompts are used.
        component: A head, MLP, neuron, expert or feature. Its position defaults to the last token. `@answer` averages
            over the tokens that predict the first answer.
        k: The number of tokens of each sign.
        edits: One dict of edits, as for `intervene`, under which the prompts run.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. A feature requires it.
        seed: The seed for the bootstrap intervals.

    Returns:
        One row per token, in descending order of its logit contribution minus the mean over the vocabulary.

    Raises:
        ValueError: If `component` is not exactly one valid name, or its output is zero on every prompt.

    Example:
        >>> circuits.top_tokens(model, task[:1], "a1.h2", k=1).names[0] == str(task[0].answer)
        True
    """
    component, *extra_components = parse_components(component, DIRECT_OUTPUT_SITES, "read out")
    if extra_components:
        raise ValueError("top_tokens reads one component at a time. Call it once for each component.")
    check_count("k", k)
    task = apply_member_positions(model, task, [component])
    edited_task = EditedTask.for_readout(model, task, edits, dictionaries, seed)
    runner = edited_task.runner
    tokenizer = Tokenizer(model)
    runner.dimensions.check_members([component])
    direct_path = DirectPath(runner.runtime)
    position = component.position or "end"
    outputs = record_direct_outputs(runner, direct_path, component, position, edited_task)
    if not outputs.normed.any():
        raise ValueError(
            f"{component.at(None)} writes nothing at {position} on these prompts. Name a position where it is active."
        )

    vocabulary_ids = torch.tensor(tokenizer.get_non_special_ids(model.cfg.d_vocab))
    sorted_ids = vocabulary_ids[outputs.compute_mean_logits()[vocabulary_ids].argsort(descending=True, stable=True)]
    token_ids = sorted_ids if len(sorted_ids) <= 2 * k else torch.cat([sorted_ids[:k], sorted_ids[-k:]])
    per_prompt = torch.zeros(len(runner), len(token_ids))
    for pair_indices, logits in outputs.iterate_logits():
        centred_logits = logits[:, token_ids] - logits[:, vocabulary_ids].mean(1, keepdim=True)
        per_prompt.index_add_(0, pair_indices, centred_logits.float())
    return Readings(
        kind="top_tokens",
        title=f"The tokens that {component.at(None)} promotes and suppresses at {position}, in logits",
        column="logit",
        names=tuple(tokenizer.decode_tokens(token_ids.tolist())),
        per_prompt=per_prompt.T.contiguous().numpy(),
        provenance=edited_task.build_provenance(seed),
        notes=_describe_logit_cap(direct_path),
    )


def _describe_logit_cap(direct_path: DirectPath) -> tuple[str, ...]:
    """Return a note about the logit soft cap of `direct_path`, if the model applies one."""
    if direct_path.logit_cap is None:
        return ()
    return ("The model caps its logits. Each effect is scaled by the same factor as its logit.",)
