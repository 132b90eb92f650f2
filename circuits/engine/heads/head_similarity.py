"""Compares each head of one model with each head of another, by attention pattern and by output, on the same tokens.

1. Compute each head's mean output over all tokens, in each model.
2. On each sequence, compute the distance between all pairs of patterns, and the cosine between all centred outputs.

The first token is excluded as a query. It can attend only to itself, and its activations are outliers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce

import torch
from jaxtyping import Float
from torch import Tensor

from ...nn.functional import upcast
from ...nn.sequence_batch import SequenceBatch
from ..execution.batch import record_activation
from ..forward_plan import ForwardPlan, HookSite
from ..interventions import list_hook_sites
from ..job import Chunk
from ..memory import check_free_memory
from ..model_runtime import ModelRuntime
from .chunking import map_equal_length_chunks

TOKEN_BLOCK_SIZE = 16  # the tokens per sequence whose `[head, d_model]` outputs exist simultaneously
Sequences = Sequence[Sequence[int]]


@dataclass(frozen=True)
class HeadSimilarities:
    """Pairwise head similarity measures per sequence. Axes 1 and 2 index the first and the second model's heads.

    Attributes:
        attention_distances: The total variation distance between the patterns, averaged over query tokens.
        output_cosines: The cosine between the centred outputs, with all tokens concatenated. It is 1 if both are zero.
        output_norms: The root mean square norm of each centred output, in each of the two models.
    """

    attention_distances: Float[Tensor, "sequence head head"]
    output_cosines: Float[Tensor, "sequence head head"]
    output_norms: Float[Tensor, "sequence 2 head"]


def compute_head_similarities(runtimes: Sequence[ModelRuntime], sequences: Sequences) -> HeadSimilarities:
    """Compare the heads of two `runtimes` with equal dimensions on `sequences`, each of at least two tokens."""
    dimensions = runtimes[0].dimensions
    head_count = len(dimensions.list_components("head"))
    check_free_memory(16 * head_count**2 * len(sequences), "Comparing all pairs of heads on each prompt")

    def estimate_bytes(length: int) -> int:
        block_width = min(length, TOKEN_BLOCK_SIZE) * (dimensions.d_model + length)
        return 4 * head_count * (2 * length * (length + dimensions.d_head) + 5 * block_width + 4 * head_count)

    mean_outputs = [_compute_mean_outputs(runtime, sequences) for runtime in runtimes]
    compare_chunk = partial(_compare_chunk, runtimes, sequences, mean_outputs)
    rows = map_equal_length_chunks(runtimes, sequences, estimate_bytes, compare_chunk, "Comparing heads", ())
    return HeadSimilarities(*rows.split([head_count, head_count, 2], 1))


def _record_sites(
    runtime: ModelRuntime, sequences: Sequences, chunk: Chunk, sites: Sequence[str]
) -> dict[HookSite, Tensor]:
    """Record `sites` in all layers as `[row, pos, ...]` without position 0."""
    batch = SequenceBatch.from_sequences([sequences[index] for index in chunk], runtime.device)
    cache: dict[HookSite, Tensor] = {}
    hook_sites = list_hook_sites(runtime.dimensions, sites)
    plan = ForwardPlan({site: [partial(record_activation, cache, site, batch, None)] for site in hook_sites})
    runtime.backend.run(batch, plan)
    return {hook_site: cache[hook_site][:, 1:] for hook_site in hook_sites}


def _project_outputs(
    runtime: ModelRuntime, cache: dict[HookSite, Tensor], positions: slice
) -> Float[Tensor, "row pos head d_model"]:
    """Return each head's contribution to the residual stream at `positions`."""
    outputs = []
    for layer, projection in runtime.output_projections.items():
        z = cache[HookSite("head", layer)][:, positions]
        outputs.append(upcast(projection.project_per_head(z.flatten(0, 1))).unflatten(0, z.shape[:2]))
    return torch.cat(outputs, 2)


def _list_position_blocks(sequence: Sequence[int]) -> list[slice]:
    return [slice(start, start + TOKEN_BLOCK_SIZE) for start in range(0, len(sequence) - 1, TOKEN_BLOCK_SIZE)]


def _compute_mean_outputs(runtime: ModelRuntime, sequences: Sequences) -> Float[Tensor, "head d_model"]:
    """Average each head's output over all tokens of `sequences` except the first."""
    dimensions = runtime.dimensions
    head_count = len(dimensions.list_components("head"))

    def sum_outputs(chunk: Chunk) -> Tensor:
        cache = _record_sites(runtime, sequences, chunk, ["head"])
        blocks = _list_position_blocks(sequences[chunk[0]])
        return reduce(torch.add, (_project_outputs(runtime, cache, block).sum((0, 1)) for block in blocks))

    def estimate_bytes(length: int) -> int:
        return 4 * head_count * (length * dimensions.d_head + 2 * min(length, TOKEN_BLOCK_SIZE) * dimensions.d_model)

    total = map_equal_length_chunks([runtime], sequences, estimate_bytes, sum_outputs, "Averaging", (), is_sum=True)
    return total / sum(len(sequence) - 1 for sequence in sequences)


def _compare_chunk(
    runtimes: Sequence[ModelRuntime], sequences: Sequences, mean_outputs: Sequence[Tensor], chunk: Chunk
) -> Float[Tensor, "row _ head"]:
    """Return the fields of `HeadSimilarities` for `chunk`, concatenated along axis 1."""
    caches = [_record_sites(runtime, sequences, chunk, ["pattern", "head"]) for runtime in runtimes]

    def flatten_block(model_index: int, block: slice) -> list[Tensor]:
        """Return one model's patterns and centred outputs at the positions `block`, each as `[row, head, ...]`."""
        cache = caches[model_index]
        pattern = upcast(torch.cat([value[:, block] for site, value in cache.items() if site.site == "pattern"], 2))
        # A dense head is inactive when it attends to the first token (an attention sink), and a sparse head when its
        # gate is zero. Both cases map to one key, which also normalises each row to sum to 1.
        pattern = torch.cat([1 - pattern[..., 1:].sum(3, keepdim=True), pattern[..., 1:]], 3)
        output = _project_outputs(runtimes[model_index], cache, block) - mean_outputs[model_index].to(pattern)
        return [values.transpose(1, 2).flatten(2) for values in (pattern, output)]

    def compare_block(block: slice) -> Tensor:
        first_pattern, first_output = flatten_block(0, block)
        second_pattern, second_output = (values.to(first_output) for values in flatten_block(1, block))
        squared_norms = torch.stack([first_output.square().sum(2), second_output.square().sum(2)], 1)
        distances = torch.cdist(first_pattern, second_pattern, p=1)
        return torch.cat([distances, first_output @ second_output.mT, squared_norms], 1)

    sequence = sequences[chunk[0]]
    token_count = len(sequence) - 1
    sums = reduce(torch.add, map(compare_block, _list_position_blocks(sequence)))
    distances, products, squared_norms = sums.split([sums.shape[2], sums.shape[2], 2], 1)
    norms = squared_norms.sqrt()
    first_norms, second_norms = norms[:, 0, :, None], norms[:, 1, None]
    cosines = (products / (first_norms * second_norms)).clamp(-1, 1)
    cosines = cosines.masked_fill((first_norms == 0) | (second_norms == 0), 0)
    cosines = cosines.masked_fill((first_norms == 0) & (second_norms == 0), 1)
    return torch.cat([distances / (2 * token_count), cosines, norms / token_count**0.5], 1)
