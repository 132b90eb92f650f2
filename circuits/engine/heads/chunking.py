"""Runs a computation on chunks of equal-length sequences, whose packed activations reshape to `[row, pos, ...]`."""

from collections.abc import Callable, Sequence
from itertools import batched, groupby
from typing import Any

import torch
from torch import Tensor

from ..job import Chunk, ChunkFn, Job
from ..memory import MemoryBudget, check_free_memory
from ..model_runtime import ModelRuntime


@torch.inference_mode(False)
@torch.no_grad()
def map_equal_length_chunks(
    runtimes: Sequence[ModelRuntime],
    sequences: Sequence[Sequence[int]],
    estimate_stored_bytes: Callable[[int], int],
    compute: ChunkFn,
    label: str,
    cache_key: Any,
    is_sum: bool = False,
) -> Tensor:
    """Call `compute` on chunks of indices into `sequences` that fit the memory budget, and return its rows in order.

    Args:
        runtimes: The models that `compute` runs.
        sequences: The token ids. All sequences of one chunk have the same length.
        estimate_stored_bytes: Maps a length to the bytes that `compute` needs per sequence, beyond a forward pass.
        compute: Returns one row per index of a chunk.
        label: The progress bar's label.
        cache_key: All other inputs that determine the result.
        is_sum: Whether `compute` returns one tensor per chunk instead. The result is then their sum.
    """
    budgets = [MemoryBudget(runtime) for runtime in runtimes]
    lengths = list(map(len, sequences))

    def estimate_bytes(length: int) -> int:
        forward_bytes = max(budget.estimate_forward_bytes(length, 1, length) for budget in budgets)
        return forward_bytes + estimate_stored_bytes(length)

    def split_indices(indices: Chunk) -> list[Chunk]:
        chunks: list[Chunk] = []
        for length, bucket in groupby(sorted(indices, key=lengths.__getitem__, reverse=True), lengths.__getitem__):
            chunk_size = min(budget.clamp_batch_size(budgets[0].size // estimate_bytes(length)) for budget in budgets)
            chunks += map(list, batched(bucket, chunk_size, strict=False))
        return chunks

    check_free_memory(estimate_bytes(max(lengths)), "Running one prompt", runtimes[0].device)
    job = Job(budgets[0], runtimes, lambda: (label, sequences, cache_key), label)
    if is_sum:
        return job.sum_chunks(range(len(sequences)), split_indices, compute)
    return job.map_rows(len(sequences), split_indices, compute)
