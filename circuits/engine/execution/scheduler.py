"""Packs the (variant, pair) cases of an intervention into forward passes.

1. From the masks, find the first layer that each variant changes, and the first position in each pair.
2. Drop the cases that change no token. Their output is the base run's.
3. Estimate each case's memory from its active tokens: those from the first changed position on.
4. Group the cases by start layer, sort them by active token count, and split them into microbatches within the budget.
   Edge operations on a CPU are grouped by pair instead, because their variants reuse node outputs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ...prompts.encoding import Side
from ..interventions import ActivationSource, EdgeGradientMask, EdgeOperation, GradientMask, Intervention, Replacement
from ..memory import EdgeKind, MemoryBudget, check_free_memory
from ..position_groups import PositionGroupTable
from .batch import Microbatch, PairBatch

CaseTable = Int[Tensor, "variant pair"]
CaseIndices = tuple[Int[Tensor, " case"], Int[Tensor, " case"]]
"""The variant index and the pair index of each case in one pass."""


@dataclass(frozen=True)
class ScheduledPass:
    """One forward pass, which resumes from the base run's residual stream at `start_layer`."""

    microbatch: Microbatch
    start_layer: int


def schedule_passes(
    batch: PairBatch,
    intervention: Intervention,
    budget: MemoryBudget,
    pair_mask: Bool[Tensor, " pair"] | None = None,
    stops_at_metric: bool = False,
) -> Iterator[ScheduledPass]:
    """Yield forward passes over each (variant, pair) that `intervention` can change, for the pairs in `pair_mask`.

    If `stops_at_metric` is True, cases that cannot change the batch's internal metric are omitted.
    """
    backend = batch.runtime.backend
    side = intervention.first_stage.base_run.side
    edges = intervention.first_stage.edges
    requires_grad = any(mask.requires_grad for mask in intervention.masks)
    start_layers, start_positions = _find_first_changes(batch, intervention, stops_at_metric)
    prompt_lengths = batch.prompt_lengths[side]
    lengths = prompt_lengths + torch.tensor([max(map(len, pair.continuations)) for pair in batch.encoded_pairs])
    output_counts = (lengths - prompt_lengths + 1) * batch.sequence_counts  # a text's logits are computed in chunks
    output_starts = batch.output_starts[side]
    output_ranges = None
    if stops_at_metric:
        output_starts = batch.metric_tokens[side].starts
        # Attention is causal, so later tokens are not needed, unless an edit reads them or RoPE depends on the length.
        is_causal = all(isinstance(patch, Replacement | GradientMask) for patch in intervention.first_stage_patches)
        if is_causal and backend.capabilities.supports_mixed_lengths:
            lengths = batch.metric_tokens[side].stops
        output_ranges = torch.stack([output_starts, lengths])
    elif batch.metric_tokens:
        output_starts = torch.minimum(output_starts, batch.metric_tokens[side].starts)
    case_mask = (start_positions < lengths) | requires_grad | (edges is not None)
    if pair_mask is not None:
        case_mask &= pair_mask
    if intervention.pair_indices is not None:
        case_mask &= intervention.pair_indices[:, None] == batch.task_indices

    active_start = backend.get_start_index(torch.minimum(start_positions, output_starts))
    token_counts = (lengths - active_start) * batch.sequence_counts
    case_bytes = budget.estimate_forward_bytes(
        token_counts,
        output_counts,
        batch.padded_length,
        requires_grad,
        intervention.required_sites,
        _get_edge_kind(edges),
    )
    check_free_memory(int(case_bytes.max()), "Running one pair", batch.runtime.device)

    start_layers = backend.get_start_index(start_layers)
    min_tokens = batch.runtime.min_pass_tokens  # 0 except under the GPU schedule
    if edges is None or intervention.pair_indices is not None or (min_tokens and _get_edge_kind(edges) != "gradient"):
        merged_layers = _merge_start_layers(start_layers, (token_counts * case_mask).sum(1), min_tokens)
        passes = _group_cases_by_layer(budget, case_bytes, token_counts, case_mask, merged_layers)
    else:
        shares_mask = len(edges.mask) == 1
        passes = _group_cases_by_pair(
            budget, case_bytes[0], token_counts[0], case_mask[0], len(start_layers), shares_mask
        )
    for variant_indices, pair_indices in passes:
        case_starts = start_positions[variant_indices, pair_indices]
        microbatch = batch.build_microbatch(side, variant_indices, pair_indices, case_starts, output_ranges)
        yield ScheduledPass(microbatch, int(start_layers[variant_indices].min()))


def get_token_groups(batch: PairBatch, side: Side, group_table: PositionGroupTable) -> Int[Tensor, "_ _"]:
    """Return the `[pair, pos]` position-group indices of the tokens on `side` of `batch`, from the task's table."""
    if group_table is None:
        return torch.zeros(len(batch), batch.padded_length, dtype=torch.long)
    clean_groups = group_table[batch.task_indices, : batch.padded_length]
    position_map = batch.get_position_map(side, "clean")
    if position_map is None:
        return clean_groups
    corrupt_groups = clean_groups.gather(1, position_map)
    for index, pair in enumerate(batch.encoded_pairs):
        clean_group_set = set(clean_groups[index, : len(pair.clean)].tolist())
        if not clean_group_set.issubset(corrupt_groups[index, : len(pair.corrupt)].tolist()):
            raise ValueError(
                f"In pair {int(batch.task_indices[index])}, a position covers only spare tokens of the longer clean "
                "prompt, to which no corrupt token is aligned. Name the entire span, specify its corrupt tokens in "
                'corrupt_positions=, or use direction="noise".'
            )
    return corrupt_groups


def _find_first_changes(
    batch: PairBatch, intervention: Intervention, stops_at_metric: bool = False
) -> tuple[Int[Tensor, " variant"], CaseTable]:
    """Return the first modified layer of each variant, and the first modified position of each (variant, pair).

    The position is `batch.padded_length` if `intervention` modifies no token.
    """
    first_stage, variant_count = intervention.first_stage, intervention.variant_count
    start_layers = torch.full((variant_count,), batch.runtime.dimensions.n_layers - 1)
    start_positions = torch.full((variant_count, len(batch)), batch.padded_length)
    if first_stage.edges is not None:
        start_layers[:] = 0
        start_positions[:] = _get_first_difference(batch, first_stage.edges.source_run)
    for patch in intervention.first_stage_patches:
        if not patch.is_replacement:
            first_difference = torch.zeros_like(batch.prefix_lengths)
        elif patch.source_run is first_stage.base_run:
            continue  # it only freezes activations, which has no effect upstream of another patch
        else:
            first_difference = _get_first_difference(batch, patch.source_run)
        if not patch.masks:
            continue
        is_patched: Bool[Tensor, "variant position_group"] = torch.zeros(variant_count, 1, dtype=torch.bool)
        for hook_site, mask in patch.masks.items():
            if stops_at_metric and batch.metric_reader is not None and not batch.metric_reader.depends_on(hook_site):
                continue
            is_nonzero = torch.ones(mask.shape[:2], dtype=torch.bool) if mask.requires_grad else mask.any(2)
            start_layers = torch.where(is_nonzero.any(1), start_layers.clamp_max(hook_site.layer), start_layers)
            is_patched = is_patched | is_nonzero
        token_groups = get_token_groups(batch, first_stage.base_run.side, patch.group_table)
        can_differ = torch.arange(batch.padded_length) >= first_difference[:, None]
        is_changed = is_patched[:, token_groups.clamp_max(is_patched.shape[1] - 1)] & can_differ
        patch_starts = torch.where(is_changed.any(2), is_changed.byte().argmax(2), batch.padded_length)
        start_positions = torch.minimum(start_positions, patch_starts)
    return start_layers, start_positions


def _get_first_difference(batch: PairBatch, source_run: ActivationSource) -> Int[Tensor, " pair"]:
    """Return the first position in each pair at which `source_run` can differ from the base run."""
    if source_run is ActivationSource.CORPUS_MEAN:  # the first token is not ablated
        return torch.ones_like(batch.prefix_lengths)
    is_base_run = source_run in (ActivationSource.CLEAN, ActivationSource.CORRUPT)
    return batch.prefix_lengths if is_base_run else torch.zeros_like(batch.prefix_lengths)


def _get_edge_kind(edges: EdgeOperation | None) -> EdgeKind:
    """Return the kind of `edges` for the memory estimate."""
    if edges is None:
        return None
    return "gradient" if isinstance(edges, EdgeGradientMask) else "replacement"


def _merge_start_layers(
    start_layers: Int[Tensor, " variant"], token_counts: Int[Tensor, " variant"], min_tokens: int
) -> Int[Tensor, " variant"]:
    """Return `start_layers` with consecutive layers merged into groups of at least `min_tokens` tokens.

    Each group starts at its minimum layer. The last group can have fewer tokens.
    """
    if not min_tokens:
        return start_layers
    merged_layers = start_layers.clone()
    group_layer = 0
    group_token_count = min_tokens
    for layer in start_layers.unique().tolist():
        if group_token_count >= min_tokens:
            group_layer = layer
            group_token_count = 0
        starts_at_layer = start_layers == layer
        merged_layers[starts_at_layer] = group_layer
        group_token_count += int(token_counts[starts_at_layer].sum())
    return merged_layers


def _group_cases_by_layer(
    budget: MemoryBudget,
    case_bytes: CaseTable,
    token_counts: CaseTable,
    case_mask: Bool[Tensor, "variant pair"],
    start_layers: Int[Tensor, " variant"],
) -> Iterator[CaseIndices]:
    """Yield passes over the cases in `case_mask`, each with one start layer and similar token counts."""
    for layer in start_layers.unique().tolist():
        variant_indices, pair_indices = (case_mask & (start_layers == layer)[:, None]).nonzero().T
        order = token_counts[variant_indices, pair_indices].argsort(stable=True)
        variant_indices, pair_indices = variant_indices[order], pair_indices[order]
        for chunk in _split_cases_by_budget(budget, case_bytes[variant_indices, pair_indices]):
            yield variant_indices[chunk], pair_indices[chunk]


def _group_cases_by_pair(
    budget: MemoryBudget,
    pair_bytes: Int[Tensor, " pair"],
    token_counts: Int[Tensor, " pair"],
    pair_mask: Bool[Tensor, " pair"],
    variant_count: int,
    shares_mask: bool,
) -> Iterator[CaseIndices]:
    """Yield passes that run all variants on one chunk of the pairs in `pair_mask` before the next chunk.

    If `shares_mask` is True, all variants have one edge mask and several run per pass. Otherwise each variant has a
    separate pass, because it computes different nodes.
    """
    sorted_pairs = pair_mask.nonzero()[:, 0]
    sorted_pairs = sorted_pairs[token_counts[sorted_pairs].argsort(stable=True)]
    variants_per_pass = 1
    if shares_mask:
        variants_per_pass = budget.clamp_batch_size(min(variant_count, budget.size // int(pair_bytes.max())))
    for chunk in _split_cases_by_budget(budget, pair_bytes[sorted_pairs] * variants_per_pass):
        pairs_per_pass = budget.clamp_batch_size(len(chunk) * variants_per_pass) // variants_per_pass
        for pair_indices in sorted_pairs[chunk].split(pairs_per_pass):
            for variant_indices in torch.arange(variant_count).split(variants_per_pass):
                yield variant_indices.repeat_interleave(len(pair_indices)), pair_indices.repeat(len(variant_indices))


def _split_cases_by_budget(budget: MemoryBudget, case_bytes: Int[Tensor, " case"]) -> list[Tensor]:
    """Split the indices of `case_bytes` into consecutive chunks of similar size that approximately fit `budget`."""
    case_count = len(case_bytes)
    if not case_count:
        return []
    total_bytes = int(case_bytes.sum())
    chunk_count = -(-total_bytes // budget.size)
    chunk_indices = (case_bytes.cumsum(0) - case_bytes) * chunk_count // total_bytes
    chunks = torch.arange(case_count).split(chunk_indices.unique_consecutive(return_counts=True)[1].tolist())
    return [subchunk for chunk in chunks for subchunk in chunk.split(budget.clamp_batch_size(case_count))]
