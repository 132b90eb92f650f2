"""Selects the units of an attribution graph, by expanding the most influential ones in rounds.

1. A backward pass from the logit gives each unit's direct influence.
2. Each round selects the unexpanded units with the most influence so far. It visits their layers from the last, and a
   backward pass from each unit propagates its influence to all earlier units, in proportion to absolute edge weights.
3. The rounds double in size. The last round, which selects half of the units, needs no backward pass.
"""

import torch
from jaxtyping import Float
from torch import Tensor

from ..config import create_progress_bar
from ..engine import FrozenModel, Targets

ROUND_COUNT = 4


def select_units(frozen: FrozenModel, logit: Targets, max_nodes: int) -> tuple[dict[int, Tensor], bool]:
    """Return the indices by layer of at most `max_nodes` units, and a completeness flag.

    The flag is True if the selection includes every unit that has a path to `logit`.
    """
    unit_layers = frozen.unit_layers
    # In the last layer, only the last token precedes the logit.
    candidates = {
        layer: (units.positions >= (logit.positions if layer == logit.layer - 1 else 0)).nonzero()[:, 0]
        for layer, units in unit_layers.items()
    }
    if sum(map(len, candidates.values())) <= max_nodes:
        return candidates, True

    unit_counts = [len(units) for units in unit_layers.values()]
    all_influences = logit.inputs.new_zeros(sum(unit_counts))
    is_selected = torch.zeros(len(all_influences), dtype=torch.bool)
    influences = dict(zip(unit_layers, all_influences.split(unit_counts), strict=True))

    def propagate_influence(targets: Targets, target_influences: Float[Tensor, " target"]) -> None:
        gradients = frozen.backpropagate(targets)
        layers = [layer for layer in unit_layers if layer < targets.layer]
        weights = {layer: unit_layers[layer].compute_edges(gradients).abs_() for layer in layers}
        leaves = [frozen.embeddings, *(frozen.errors[layer] for layer in layers if layer in frozen.errors)]
        totals = frozen.compute_bias_edges(targets).abs()
        for matrix in (*weights.values(), *(leaf.compute_edges(gradients).abs_() for leaf in leaves)):
            totals += matrix.sum(1)
        for layer, matrix in weights.items():
            influences[layer] += (target_influences / totals.clamp_min(1e-30)) @ matrix

    def list_units(mask: Tensor) -> dict[int, Tensor]:
        return {layer: part.nonzero()[:, 0] for layer, part in zip(unit_layers, mask.split(unit_counts), strict=True)}

    propagate_influence(logit, torch.ones_like(logit.inputs))
    with create_progress_bar("Selecting nodes", max_nodes // 2) as progress_bar:
        for remaining_rounds in reversed(range(ROUND_COUNT)):
            round_size = (max_nodes >> remaining_rounds) - int(is_selected.sum())
            top = all_influences.cpu().masked_fill(is_selected, 0).topk(round_size)
            is_new = torch.zeros_like(is_selected).index_fill_(0, top.indices[top.values > 0], True)
            is_selected |= is_new
            for layer, units in reversed(list_units(is_new).items()) if remaining_rounds else ():
                source_count = sum(len(unit_layers[earlier]) for earlier in unit_layers if earlier < layer)
                for chunk in frozen.split_units(layer, units, source_count) if source_count else ():
                    propagate_influence(unit_layers[layer].build_targets(chunk), influences[layer][chunk])
                progress_bar.update(len(units))
    return list_units(is_selected), False
