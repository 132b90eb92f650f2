"""Runs long computations in chunks, with sharding, out-of-memory retries, checkpoints and a progress bar.

1. Each process takes its shard of the item indices.
2. A `Splitter` divides the shard into chunks that fit the current size limit.
3. Each chunk is loaded from the checkpoint store if an interrupted run finished it, and is computed otherwise.
4. After an out-of-memory error, the limit is halved and the remaining items are split again.
5. Between chunks, a search's timeout or an interrupt can stop the job (`runtime.stopping`).
6. An all-reduce combines the results of all processes.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from .. import config
from ..runtime import checkpoint, distributed, stopping
from ..runtime.digests import compute_digest
from .forward_plan import ForwardPlan
from .memory import SizeLimit
from .model_runtime import ModelRuntime

Chunk = list[int]
"""The indices of items that are computed together."""
Splitter = Callable[[Chunk], list[Chunk]]
"""Splits item indices into chunks that fit the current size limit."""
ChunkFn = Callable[[Chunk], Tensor]


class Job:
    """A computation over indexed items, such as the pairs of a task.

    A digest of the inputs identifies the job. Processes compare digests before an all-reduce, and a resumed run looks
    up its finished chunks by digest.

    Args:
        limit: The size limit that the splitter reads, and that is halved after an out-of-memory error.
        runtimes: The models that the job runs. Their fingerprints enter the digest.
        get_cache_key: Returns all other inputs that determine the result. It is called only if a digest is needed.
        label: The progress bar's label, or None for no bar.
    """

    def __init__(
        self,
        limit: SizeLimit,
        runtimes: Sequence[ModelRuntime],
        get_cache_key: Callable[[], Any],
        label: str | None = None,
    ) -> None:
        self._limit = limit
        self._runtimes = runtimes
        self._get_cache_key = get_cache_key
        self._label = label
        can_checkpoint = all(runtime.fingerprint.is_complete for runtime in runtimes)
        self._store = checkpoint.ACTIVE_STORE.get() if can_checkpoint else None
        self._progress_bar: Any = None

    def map_rows(self, item_count: int, split: Splitter, compute: ChunkFn) -> Shaped[Tensor, "item ..."]:
        """Return one row per item, on the CPU. `compute(chunk)` must return one row per index in `chunk`."""
        rows = None
        with stopping.synchronize_stop():
            for chunk, chunk_rows in self._iterate_local_chunks(range(item_count), split, compute):
                if rows is None:
                    rows = torch.zeros(item_count, *chunk_rows.shape[1:], dtype=chunk_rows.dtype)
                rows[chunk] = chunk_rows.cpu()
        return distributed.all_reduce_sum(rows, self._digest)

    def sum_chunks(self, indices: Iterable[int], split: Splitter, compute: ChunkFn) -> Tensor:
        """Return the sum of `compute(chunk)` over all chunks of `indices`, in all processes."""
        total = None
        with stopping.synchronize_stop():
            # `split` orders chunks by the cache state, which differs in a resumed run and would change the rounding.
            for _, value in self._iterate_local_chunks(indices, lambda items: sorted(split(items)), compute):
                total = value if total is None else total + value.to(total.device)
        return distributed.all_reduce_sum(total, self._digest)

    def iterate_chunks[Result](
        self, indices: Iterable[int], split: Splitter, compute: Callable[[Chunk], Result]
    ) -> Iterator[tuple[Chunk, Result]]:
        """Yield each chunk of `indices` with `compute(chunk)`, without sharding or checkpoints.

        After an out-of-memory error, the size limit is halved and the remaining indices are split again.
        """
        all_indices = list(indices)
        initial_size = self._limit.size
        finished_count = 0
        pending_chunks = split(all_indices) if all_indices else []
        with config.create_progress_bar(self._label, len(all_indices)) as self._progress_bar:
            while pending_chunks:
                try:
                    results = [compute(pending_chunks[0])]
                except torch.OutOfMemoryError as error:
                    self._limit.halve_size(initial_size, error)
                else:
                    finished_count += len(pending_chunks[0])
                    # `advance_progress` may already have counted a fraction of this chunk.
                    self._progress_bar.update(finished_count - self._progress_bar.n)
                    # The result is popped, so that this generator holds no reference to it while suspended.
                    yield pending_chunks.pop(0), results.pop()
                    continue
                # The traceback references the failed pass's tensors until the `except` block has exited.
                gc.collect()
                torch.cuda.empty_cache()
                pending_chunks = split([index for chunk in pending_chunks for index in chunk])

    def load_or_compute_result(self, key: Any, compute: Callable[[], Tensor]) -> Tensor:
        """Return the result that is checkpointed under `key`, or else call `compute` and checkpoint its result.

        Each chunk is stored this way. A long chunk can also call it to store intermediate results.
        """
        if self._store is None:
            stopping.check_stop()
            return compute()
        result_digest = compute_digest([self._store.namespace, self._digest, key])
        if result_digest in self._store.loaded_results:
            return torch.tensor(self._store.loaded_results[result_digest])
        if self._store.has_new_results:  # guarantees progress per call for any timeout
            stopping.check_stop()
        result = compute().cpu()
        self._store.add_result(result_digest, result)
        return result

    def advance_progress(self, item_count: float) -> None:
        """Advance the progress bar by `item_count` items from within a long chunk."""
        remaining_count = self._progress_bar.total - self._progress_bar.n
        self._progress_bar.update(min(item_count, remaining_count))  # rounded fractions can sum to more than the total

    def _iterate_local_chunks(
        self, indices: Iterable[int], split: Splitter, compute: ChunkFn
    ) -> Iterator[tuple[Chunk, Tensor]]:
        """Yield the chunks of this process's shard of `indices`, each with its checkpointed result."""
        if distributed.get_world_size() > 1:
            _check_logits_match_across_ranks(self._runtimes)
        shard = distributed.get_local_shard(indices)
        return self.iterate_chunks(
            shard, split, lambda chunk: self.load_or_compute_result(chunk, partial(compute, chunk))
        )

    @cached_property
    def _digest(self) -> str:
        """The digest of the job's inputs. It is empty in a single process without checkpoints, which never reads it."""
        if self._store is None and distributed.get_world_size() == 1:
            return ""
        return compute_digest([[runtime.fingerprint for runtime in self._runtimes], self._get_cache_key()])


@torch.no_grad()
def _check_logits_match_across_ranks(runtimes: Sequence[ModelRuntime]) -> None:
    """Check that the logits match across processes, for each of `runtimes` with an incomplete fingerprint."""
    is_incomplete = torch.tensor([not runtime.fingerprint.is_complete for runtime in runtimes])
    # The comparison is a collective operation, so all processes must first agree on whether to run it.
    incomplete_counts = distributed.all_reduce_sum(is_incomplete).tolist()
    for runtime, incomplete_count in zip(runtimes, incomplete_counts, strict=True):
        if incomplete_count:
            logits = runtime.backend.run(runtime.examples, ForwardPlan()).logits
            distributed.check_tensor_matches_across_ranks(logits, runtime.tolerance)


def split_indices_evenly(max_size: int, indices: Chunk) -> list[Chunk]:
    """Split `indices` into the fewest chunks of at most `max_size` items. Chunk sizes differ by at most 1."""
    chunk_count = -(-len(indices) // max_size)
    return [chunk.tolist() for chunk in torch.tensor(indices).tensor_split(chunk_count)]
