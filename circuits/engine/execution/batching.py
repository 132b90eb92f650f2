"""Splits a task's pairs into batches whose recorded activations fit the memory budget, and caches the batches.

1. Bucket the pairs by length, to limit padding.
2. Estimate each bucket's bytes per pair, from the hook sites to record.
3. Split each bucket evenly into batches of at most half the budget, or the full budget once the task is reused.
4. Cache all batches if the task is reused and they fit the budget together. Otherwise cache only the latest, so that
   memory does not grow with the task.
"""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from ... import config
from ...prompts.encoding import EncodedPair
from ...prompts.overlap import compute_pair_digest
from ...prompts.pairs import PromptPair
from ..forward_plan import HookSite
from ..job import Chunk, split_indices_evenly
from ..memory import MemoryBudget, check_free_memory
from ..model_runtime import ModelRuntime
from .batch import PairBatch
from .metric_reader import MetricReader

POOL_SIZE = 64  # pairs


class BatchCache:
    """Creates the `PairBatch`es of one task, and caches their recorded activations within the memory budget."""

    def __init__(
        self,
        runtime: ModelRuntime,
        encoded_pairs: Sequence[EncodedPair],
        pairs: Sequence[PromptPair],
        metric_reader: MetricReader | None = None,
    ) -> None:
        self.metric_reader = metric_reader
        self.runtime = runtime
        self.encoded_pairs = encoded_pairs
        self.pairs = pairs
        self.budget = MemoryBudget(runtime)
        self.is_reused = False  # set after the first iteration over all pairs
        self._cached_batches: list[PairBatch] = []
        self._caches_all = False

    def get_batch(self, chunk: Chunk) -> PairBatch:
        """Return the `PairBatch` for the pair indices `chunk`, creating it on a cache miss.

        All other batches are evicted, unless the whole task is cached and they are disjoint from `chunk`.
        """
        requested_batch = None
        retained_batches = []
        for batch in self._cached_batches:
            task_indices = batch.task_indices.tolist()
            if task_indices == chunk:
                requested_batch = batch
            elif self._caches_all and set(chunk).isdisjoint(task_indices):
                retained_batches.append(batch)
            else:
                batch.recordings.clear()
        if requested_batch is None:
            requested_batch = PairBatch(self.runtime, chunk, self.encoded_pairs, self.pairs, self.metric_reader)
        self._cached_batches = [*retained_batches, requested_batch]
        return requested_batch

    def split_pairs(self, hook_sites: Collection[HookSite], pair_indices: Chunk) -> list[Chunk]:
        """Split `pair_indices` into chunks whose activations at `hook_sites` fit the budget, cached chunks first."""
        self._caches_all = self.can_cache_all_batches(hook_sites)
        chunks = [
            chunk
            for bucket in self._bucket_pairs_by_length(pair_indices)
            for chunk in split_indices_evenly(self._compute_batch_size(bucket, hook_sites), bucket)
        ]
        cached_chunks = [batch.task_indices.tolist() for batch in self._cached_batches]
        return sorted(chunks, key=lambda chunk: chunk not in cached_chunks)

    def can_cache_all_batches(self, hook_sites: Collection[HookSite]) -> bool:
        """Return whether all pairs' activations at `hook_sites` may stay cached at once."""
        # A `batch_size` setting indicates that memory is scarce, so only one batch is cached.
        if not self.is_reused or config.get_settings().batch_size:
            return False
        total_bytes = sum(len(bucket) * self._estimate_pair_bytes(bucket, hook_sites) for bucket in self._all_buckets)
        return total_bytes <= self.budget.size

    def split_into_pools(self, pair_indices: Iterable[int]) -> list[Chunk]:
        """Partition `pair_indices` into groups (pools) of similar length with at most `POOL_SIZE` pairs.

        The partition depends on the pairs' tokens, not on their order in the task.
        """
        shuffled_indices = sorted(pair_indices, key=lambda index: compute_pair_digest(self.encoded_pairs[index]))
        buckets = _group_indices(shuffled_indices, self._get_length_class)
        return [pool for bucket in buckets for pool in split_indices_evenly(POOL_SIZE, bucket)]

    def _bucket_pairs_by_length(self, pair_indices: Iterable[int]) -> list[Chunk]:
        """Group `pair_indices` into power-of-two length buckets, or by exact length if the backend cannot pad."""
        supports_mixed_lengths = self.runtime.backend.capabilities.supports_mixed_lengths
        return _group_indices(pair_indices, self._get_length_class if supports_mixed_lengths else self._get_lengths)

    @cached_property
    def _all_buckets(self) -> list[Chunk]:
        return self._bucket_pairs_by_length(range(len(self.encoded_pairs)))

    def _get_length_class(self, pair_index: int) -> int:
        """Return the power-of-two length bucket of the pair at `pair_index`: up to 32 tokens, up to 64, and so on."""
        return int(math.log2(max(self.encoded_pairs[pair_index].length, 32) - 1))

    def _get_lengths(self, pair_index: int) -> tuple[int, int, int]:
        pair = self.encoded_pairs[pair_index]
        return pair.length, len(pair.clean), len(pair.corrupt)

    def _compute_batch_size(self, bucket: Chunk, hook_sites: Collection[HookSite]) -> int:
        """Return the number of pairs per batch for `bucket`, when recording `hook_sites`.

        A batch uses at most half the memory budget, or the full budget if the task is reused and all of `bucket` fits.
        """
        budget = self.budget
        pair_bytes = self._estimate_pair_bytes(bucket, hook_sites)
        check_free_memory(pair_bytes, "Recording one pair", self.runtime.device)
        if self.is_reused and pair_bytes * len(bucket) <= budget.size:
            return budget.clamp_batch_size(len(bucket))
        return budget.clamp_batch_size(budget.size // 2 // pair_bytes)

    def _estimate_pair_bytes(self, bucket: Chunk, hook_sites: Collection[HookSite]) -> int:
        """Estimate the bytes to record `hook_sites` for one pair, padded to the longest in `bucket`."""
        length = max(self.encoded_pairs[index].length for index in bucket)
        row_bytes = self.budget.estimate_recording_bytes(hook_sites, length)
        if self.runtime.backend.capabilities.unembeds_all_tokens:
            row_bytes = max(row_bytes, self.budget.estimate_forward_bytes(length, 1, length, edited_sites=hook_sites))
        return row_bytes * max(len(self.encoded_pairs[index].continuations) for index in bucket)


def _group_indices(indices: Iterable[int], key: Callable[[int], Any]) -> list[Chunk]:
    """Group `indices` by ascending `key`, preserving their order within each group."""
    return [list(group) for _, group in groupby(sorted(indices, key=key), key)]
