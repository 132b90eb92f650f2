"""Computes the activations for mean ablation, from the unablated model's runs on the corrupt prompts.

1. Run the corrupt prompts in batches, and accumulate sums and counts per group of `MeanGroups` and position.
2. Replace the sums and counts of each single-pair group with the totals over all groups in its `GroupPool`.
3. Divide the sums by the counts.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...prompts.alignment import Alignment
from ...prompts.encoding import EncodedPair
from ..forward_plan import ActivationCache, CacheView, HookSite
from ..job import Chunk, Job
from .aligned_view import clamp_keys, remap_attention_keys
from .batch import Microbatch, PairBatch
from .batching import BatchCache
from .blending import unsqueeze_like
from .mean_groups import MeanGroups

IndexMaps = Mapping[int, Int[Tensor, "2 pos"]]
"""For each group in a `GroupPool`, the token index map to the pool's longest prompt, and the inverse map."""


def assign_mean_cohorts(encoded_pairs: Sequence[EncodedPair]) -> list[int]:
    """Return a partition index for each of `encoded_pairs`, such that no mean activation spans two partitions."""
    groups = MeanGroups.from_pairs(encoded_pairs)
    cohort_indices = list(range(len(groups.distinct_pairs)))
    for pool in reversed(groups.pools):  # the first pool can contain all groups, so it is assigned last
        for group in pool.groups:
            cohort_indices[group] = pool.groups[0]
    return [cohort_indices[group] for group in groups.group_indices]


class MeanActivations:
    """Computes and caches a task's mean activations."""

    def __init__(self, batches: BatchCache) -> None:
        self._batches = batches
        self._means: dict[HookSite, Tensor] = {}  # each is [group, pos, ...]

    @cached_property
    def _groups(self) -> MeanGroups:
        return MeanGroups.from_pairs(self._batches.encoded_pairs)

    @cached_property
    def _group_indices(self) -> Int[Tensor, " pair"]:
        return torch.tensor(self._groups.group_indices)

    def build_view(self, batch: PairBatch, microbatch: Microbatch, hook_sites: Collection[HookSite]) -> CacheView:
        """Build a view of the means at `hook_sites` for `microbatch`. Call `compute_means` on those sites first."""
        means = {}
        for hook_site in hook_sites:
            mean = self._means[hook_site]
            means[hook_site] = mean[..., : batch.padded_length] if hook_site.site == "pattern" else mean
        group_indices = self._group_indices[batch.task_indices].repeat_interleave(batch.sequence_counts)
        return batch.build_view(means, "corrupt", microbatch, group_indices)

    def compute_means(self, hook_sites: Collection[HookSite]) -> None:
        """Compute and cache the means at `hook_sites`. Each process runs all pairs."""
        missing_sites = [hook_site for hook_site in hook_sites if hook_site not in self._means]
        if not missing_sites:
            return
        sums, counts = self._accumulate_activations(missing_sites)
        index_maps = [_create_index_maps(self._groups.align_pooled_groups(pool), counts) for pool in self._groups.pools]
        self._pool_singleton_groups(counts, index_maps, is_pattern=False)
        for hook_site, site_sums in sums.items():
            self._pool_singleton_groups(site_sums, index_maps, is_pattern=hook_site.site == "pattern")
            means = site_sums.div_(unsqueeze_like(counts, site_sums).clamp_min(1e-9))
            self._means[hook_site] = means.to(self._batches.runtime.dtype)

    def _accumulate_activations(
        self, hook_sites: Sequence[HookSite]
    ) -> tuple[dict[HookSite, Tensor], Float[Tensor, "group pos"]]:
        """Return the activation sums at `hook_sites` and the pair counts, per group and position."""
        batches, runtime = self._batches, self._batches.runtime
        pairs = batches.encoded_pairs
        # A pool's longest prompt can be followed by any pair's continuation.
        max_length = max(max(len(pair.clean), len(pair.corrupt)) for pair in pairs)
        max_length += max(len(continuation) for pair in pairs for continuation in pair.continuations)
        dtype = torch.promote_types(runtime.dtype, torch.float32)
        counts = torch.zeros(len(self._groups.distinct_pairs), max_length, dtype=dtype, device=runtime.device)
        sums: dict[HookSite, Tensor] = {}

        def record_chunk(chunk: Chunk) -> tuple[PairBatch, Microbatch, ActivationCache]:
            batch = batches.get_batch(chunk)
            microbatch = batch.build_full_microbatch("corrupt")
            return batch, microbatch, batch.record_activations(runtime, microbatch, hook_sites, {}).activations

        job = Job(batches.budget, [runtime], tuple, "Averaging")
        split_pairs = partial(batches.split_pairs, hook_sites)
        for _, (batch, microbatch, cache) in job.iterate_chunks(range(len(pairs)), split_pairs, record_chunk):
            group_indices = self._group_indices[batch.task_indices][microbatch.case_indices].to(runtime.device)
            is_token = torch.arange(batch.padded_length) < microbatch.sequences.lengths[:, None]
            # Each pair has a total weight of 1, divided among its continuations.
            weights = (is_token.to(dtype) / batch.sequence_counts[microbatch.case_indices, None]).to(runtime.device)
            counts[:, : batch.padded_length].index_add_(0, group_indices, weights)
            for hook_site, activation in cache.items():
                if hook_site not in sums:
                    last_axis_size = max_length if hook_site.site == "pattern" else activation.shape[-1]
                    sums[hook_site] = counts.new_zeros(*counts.shape, *activation.shape[2:-1], last_axis_size)
                batch_sums = sums[hook_site][:, : batch.padded_length, ..., : activation.shape[-1]]
                batch_sums.index_add_(0, group_indices, activation * unsqueeze_like(weights, activation))
        return sums, counts

    def _pool_singleton_groups(
        self, sums: Float[Tensor, "group pos ..."], index_maps: Sequence[IndexMaps], *, is_pattern: bool
    ) -> None:
        """Replace each single-pair group's row of `sums` in place with the sum of the rows in its `GroupPool`.

        `index_maps` aligns token positions between the groups. If `is_pattern` is True, the key axis is aligned too.
        """
        pool_sums = [
            sum(
                _realign_positions(sums[group], from_pool, to_pool, is_pattern)
                for group, (to_pool, from_pool) in pool_maps.items()
            )
            for pool_maps in index_maps
        ]
        for pool, pool_maps, pool_sum in zip(self._groups.pools, index_maps, pool_sums, strict=True):
            assert isinstance(pool_sum, Tensor)
            for group in pool.singleton_groups:
                to_pool, from_pool = pool_maps[group]
                sums[group] = _realign_positions(pool_sum, to_pool, from_pool, is_pattern)


def _create_index_maps(alignments: Mapping[int, Alignment], counts: Float[Tensor, "group pos"]) -> IndexMaps:
    """Convert `alignments` to index tensors with the length and device of `counts`."""
    length = counts.shape[1]
    return {
        group: torch.tensor([alignment.map_indices(length), alignment.reverse().map_indices(length)])
        .clamp_max(length - 1)
        .to(counts.device)
        for group, alignment in alignments.items()
    }


def _realign_positions(
    values: Float[Tensor, "pos ..."],
    indices: Int[Tensor, " pos"],
    inverse_indices: Int[Tensor, " pos"],
    is_pattern: bool,
) -> Float[Tensor, "pos ..."]:
    """Gather `values` at `indices`. If `is_pattern`, also scatter the key axis to `inverse_indices`."""
    if not is_pattern:
        return values[indices]
    query_indices = torch.arange(len(indices), device=indices.device)
    return remap_attention_keys(values[indices], clamp_keys(inverse_indices[None], query_indices))
