"""Token-to-token mappings of attention heads, computed in chunks so that no vocabulary × vocabulary matrix is stored.

1. Find each head's salient tokens: those whose norm its OV circuit amplifies most.
2. Project the head's output for those tokens onto the vocabulary, and take the top logits.
3. For each relation pair, test whether the target is among the top or the bottom logits for the source.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Component
from ..engine import SequenceRunner, ValueMaps
from .relations import TokenRelations

SALIENT_TOKEN_COUNT = 30
OUTPUT_TOKEN_COUNT = 5
RELATION_TOP_K = 10
TOKEN_CHUNK_SIZE = 1024  # the number of tokens whose gains are in memory at once
LOGIT_CHUNK_SIZE = 256  # the number of tokens whose logits are in memory at once


def find_salient_tokens(
    runner: SequenceRunner, value_maps: ValueMaps, vocabulary: list[int]
) -> Int[Tensor, "head salient"]:
    """Return, for each head, the token ids in `vocabulary` with the largest gain ‖e·W_V·W_O‖ / ‖e‖."""
    top_k = min(SALIENT_TOKEN_COUNT, len(vocabulary))
    layers = runner.dimensions.get_layers_with_site("head")

    def find_chunk_top_k(start: int) -> Tensor:
        """Return the top gains and their vocabulary indices in the chunk at `start`, as `[2, head, top_k]`."""
        inputs = value_maps.compute_token_inputs(vocabulary[start : start + TOKEN_CHUNK_SIZE])
        gains = torch.cat([value_maps.compute_gains(layer, inputs.get_layer_input(layer)) for layer in layers], 1)
        top = torch.nn.functional.pad(gains.T, (0, top_k), value=-1.0).topk(top_k)  # a chunk may be under `top_k`
        return torch.stack([top.values.double(), top.indices.double() + start])

    chunk_starts = range(0, len(vocabulary), TOKEN_CHUNK_SIZE)
    candidates = runner.map_items(chunk_starts, find_chunk_top_k, "Finding salient tokens", vocabulary)
    gains, indices = candidates.permute(1, 2, 0, 3).flatten(2)
    return torch.tensor(vocabulary)[indices.gather(1, gains.topk(top_k).indices).long()]


def compute_head_mappings(
    runner: SequenceRunner,
    value_maps: ValueMaps,
    heads: list[Component],
    salient_ids: Int[Tensor, "head salient"],
    relations: TokenRelations,
) -> tuple[Int[Tensor, "head salient output"], Float[np.ndarray, "sign head relation"]]:
    """Project the outputs of `heads` onto the vocabulary, for `salient_ids` and for the sources of `relations`.

    Returns:
        The top output token ids for each salient token, and the fractions of each relation's pairs that a head
        promotes (index 0) and suppresses (index 1).
    """
    device = value_maps.device
    d_vocab = runner.model.cfg.d_vocab
    output_count = min(OUTPUT_TOKEN_COUNT, d_vocab)
    all_pairs = torch.tensor([pair for pairs in relations.values() for pair in pairs], dtype=torch.long).view(-1, 2)
    source_ids, source_indices = all_pairs[:, 0].unique(return_inverse=True)
    source_indices = source_indices.to(device)
    target_ids = all_pairs[:, 1].to(device)
    source_inputs = [value_maps.compute_token_inputs(chunk.tolist()) for chunk in source_ids.split(TOKEN_CHUNK_SIZE)]
    # A target must exceed the logit at this 0-based rank, so a copying relation requires the top logit.
    cutoff_ranks = []
    for pairs in relations.values():
        is_copying = all(source == target for source, target in pairs)
        cutoff_ranks += [1 if is_copying else min(RELATION_TOP_K, d_vocab - 1)] * len(pairs)
    cutoff_indices = torch.tensor(cutoff_ranks, dtype=torch.long, device=device)

    def project_head(head: Component) -> Tensor:
        """Return the top output token ids of `head`, concatenated with top-k indicators for the relation pairs."""
        token_ids = salient_ids[heads.index(head)].tolist()
        input_chunks = (value_maps.compute_token_inputs(token_ids), *source_inputs)
        values = value_maps.compute_values(
            head, torch.cat([chunk.get_layer_input(head.layer) for chunk in input_chunks])
        )
        salient_values, source_values = values[: len(token_ids)], values[len(token_ids) :]
        logit_map = value_maps.build_logit_map(head)
        hits = torch.zeros(2, len(all_pairs), device=device)
        for start in range(0, len(source_ids), LOGIT_CHUNK_SIZE):
            logits = logit_map(source_values[start : start + LOGIT_CHUNK_SIZE])
            is_in_chunk = (source_indices >= start) & (source_indices < start + LOGIT_CHUNK_SIZE)
            rows = (source_indices - start).clamp(0, len(logits) - 1)
            for sign_index, sign in enumerate((1, -1)):
                top_logits = sign * logits.topk(min(RELATION_TOP_K + 1, logits.shape[1]), largest=sign > 0).values
                hits[sign_index] += is_in_chunk & (sign * logits[rows, target_ids] > top_logits[rows, cutoff_indices])
        output_ids = logit_map(salient_values).topk(output_count).indices
        return torch.cat([output_ids.flatten().double(), hits.flatten().double()])

    projections = runner.map_items(heads, project_head, "Reading weights", (salient_ids, all_pairs))
    output_ids, hits = projections.split([salient_ids.shape[1] * output_count, 2 * len(all_pairs)], 1)
    relation_hits = hits.view(len(heads), 2, len(all_pairs)).split([len(pairs) for pairs in relations.values()], 2)
    scores = np.array([chunk.mean(2).numpy() for chunk in relation_hits]).reshape(len(relations), len(heads), 2)
    return output_ids.long().view(len(heads), -1, output_count), scores.transpose(2, 1, 0)
