"""Splits prompt pairs into seeded partitions, with related pairs in the same partition.

1. Sort the pairs by content, so that the split is independent of their order.
2. Cluster the pairs that have the same clean prompt, or the same two prompts swapped.
3. With at least `MIN_TEMPLATES` unlinked templates, assign entire templates to the last partition, and distribute the
   remaining clusters over the other partitions.
4. Otherwise, or if a partition has fewer than `MIN_PARTITION_SIZE` clusters, distribute all clusters.
5. If a partition is still too small, partition the prompts, and drop the pairs that span two partitions.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ..config import emit_warning
from .pairs import PromptPair
from .selection import argsort_pairs

MIN_PARTITION_SIZE = 4  # the minimum number of independent pairs for a confidence interval
MIN_TEMPLATES = 4  # the minimum number of templates for holding out entire templates
MIN_HELD_OUT_TEMPLATES = 2  # the minimum for estimating the variance between templates

Cluster = list[int]
"""The indices of items that must be in the same partition."""


@dataclass(frozen=True)
class Split:
    """Disjoint sets of pair indices.

    Attributes:
        partitions: The sorted pair indices of each partition.
        has_held_out_templates: Whether the last partition's templates were excluded from all other partitions.
    """

    partitions: list[list[int]]
    has_held_out_templates: bool


def split_indices(
    pairs: Sequence[PromptPair], fractions: Sequence[float], seed: int, by_template: bool = True
) -> Split:
    """Split `pairs` into partitions whose sizes are approximately proportional to `fractions`.

    Args:
        pairs: The pairs to split. The result depends on their content, and not on their order.
        fractions: The relative size of each partition.
        seed: The seed of the shuffle.
        by_template: Whether to assign entire templates to the last partition when there are enough.

    Raises:
        ValueError: `fractions` is invalid, or `pairs` has too few independent pairs.
    """
    # The messages name the public parameter, `Task.split(shares)`.
    if len(fractions) > max(len(pairs), 3):
        raise ValueError(
            f"shares has {len(fractions):,} values, but there are only {len(pairs):,} pairs. Pass fewer values."
        )
    if len(fractions) < 2 or not all(0 < fraction < np.inf for fraction in fractions):
        raise ValueError(f"shares is {fractions!r}, but it must be two or more positive numbers.")
    order = argsort_pairs(pairs)
    split = split_sorted_pairs([pairs[index] for index in order], fractions, seed, by_template)
    partitions = [sorted(order[index] for index in partition) for partition in split.partitions]
    return Split(partitions, split.has_held_out_templates)


def split_sorted_pairs(pairs: Sequence[PromptPair], fractions: Sequence[float], seed: int, by_template: bool) -> Split:
    """Split `pairs` into partitions proportional to `fractions`, with a result that depends on the order of `pairs`.

    Any order is valid. `split_indices` sorts by content first, to make the split independent of the input order.
    """
    rng = np.random.default_rng(seed)
    prompts = [(_normalize_prompt(pair.clean), _normalize_prompt(pair.corrupt)) for pair in pairs]
    link_keys = [get_link_keys(clean, corrupt) for clean, corrupt in prompts]
    pair_clusters = find_linked_clusters(link_keys)
    cluster_ids = {index: cluster_id for cluster_id, cluster in enumerate(pair_clusters) for index in cluster}

    def has_enough_clusters(partition: list[int]) -> bool:
        return len({cluster_ids[index] for index in partition}) >= MIN_PARTITION_SIZE

    template_clusters = find_linked_clusters(
        [[*keys, ("template", pair.template)] for keys, pair in zip(link_keys, pairs, strict=True)]
    )
    if by_template and len(template_clusters) >= MIN_TEMPLATES:
        remaining, held_out = _partition_clusters(
            template_clusters, [sum(fractions[:-1]), fractions[-1]], rng, MIN_HELD_OUT_TEMPLATES
        )
        remaining_indices = set(remaining)
        remaining_clusters = [cluster for cluster in pair_clusters if cluster[0] in remaining_indices]
        partitions = [*_partition_clusters(remaining_clusters, fractions[:-1], rng, MIN_PARTITION_SIZE), held_out]
        if all(map(has_enough_clusters, partitions)):
            return Split(partitions, has_held_out_templates=True)
    partitions = _partition_clusters(pair_clusters, fractions, rng, MIN_PARTITION_SIZE)
    if not all(map(has_enough_clusters, partitions)):
        partitions = _partition_pairs_by_prompt(prompts, fractions, rng)
        _check_prompt_partitions(prompts, partitions)
    return Split(partitions, has_held_out_templates=False)


def _normalize_prompt(prompt: Hashable) -> Hashable:
    """Remove the trailing spaces of a text `prompt`, which tokenization moves to the answer."""
    return prompt.rstrip(" ") if isinstance(prompt, str) else prompt


def get_link_keys(clean: Hashable, corrupt: Hashable) -> list[Hashable]:
    """Return two hashable keys: `clean`, and the unordered set of `clean` and `corrupt`.

    Pairs that have a key in common are dependent, and must be in the same partition.
    """
    return [clean, frozenset((clean, corrupt))]


def find_linked_clusters(item_keys: Sequence[Iterable[Hashable]]) -> list[Cluster]:
    """Return the connected components of the graph that links two indices if their `item_keys` intersect."""
    first_indices: dict[Hashable, int] = {}
    links = np.array(
        [(index, first_indices.setdefault(key, index)) for index, keys in enumerate(item_keys) for key in keys]
    )
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(len(item_keys), len(item_keys)))
    cluster_count, cluster_ids = connected_components(graph, directed=False)
    clusters: list[Cluster] = [[] for _ in range(cluster_count)]
    for index, cluster_id in enumerate(cluster_ids):
        clusters[cluster_id].append(index)
    return clusters


def _partition_clusters(
    clusters: list[Cluster], fractions: Sequence[float], rng: np.random.Generator, min_cluster_count: int
) -> list[list[int]]:
    """Shuffle and partition `clusters`, with at least `min_cluster_count` per partition if there are enough."""
    shuffled_clusters = [clusters[index] for index in rng.permutation(len(clusters))]
    partitions = _assign_clusters(shuffled_clusters, fractions, 1)
    if min(map(len, partitions)) < min_cluster_count:
        partitions = _assign_clusters(shuffled_clusters, fractions, min_cluster_count)
    return [sorted(index for cluster in partition for index in cluster) for partition in partitions]


def _assign_clusters(
    clusters: list[Cluster], fractions: Sequence[float], min_cluster_count: int
) -> list[list[Cluster]]:
    """Assign each of `clusters` greedily to the partition that is smallest relative to its entry in `fractions`.

    Partitions with fewer than `min_cluster_count` clusters or `MIN_PARTITION_SIZE` items have priority.
    """
    partitions: list[list[Cluster]] = [[] for _ in fractions]
    sizes = [0] * len(fractions)

    def compute_sort_key(index: int) -> tuple[bool, float]:
        has_minimum_size = len(partitions[index]) >= min_cluster_count and sizes[index] >= MIN_PARTITION_SIZE
        return has_minimum_size, sizes[index] / fractions[index]

    for cluster in clusters:
        partition_index = min(range(len(partitions)), key=compute_sort_key)
        partitions[partition_index].append(cluster)
        sizes[partition_index] += len(cluster)
    return partitions


def _partition_pairs_by_prompt(
    prompts: Sequence[tuple[Hashable, Hashable]], fractions: Sequence[float], rng: np.random.Generator
) -> list[list[int]]:
    """Partition the individual `prompts`, and return the indices of the pairs with both prompts in each partition.

    Each connected component of prompts is partitioned separately, so that each partition receives prompts that form
    pairs. The number of pairs is quadratic in the number of prompts, so the square roots of `fractions` are used.
    """
    partition_by_prompt: dict[Hashable, int] = {}
    for cluster in find_linked_clusters(prompts):
        cluster_prompts = list(dict.fromkeys(prompt for index in cluster for prompt in prompts[index]))
        singletons = [[index] for index in range(len(cluster_prompts))]
        partitions = _partition_clusters(singletons, np.sqrt(fractions).tolist(), rng, MIN_PARTITION_SIZE)
        for partition_index, prompt_indices in enumerate(partitions):
            partition_by_prompt |= {cluster_prompts[index]: partition_index for index in prompt_indices}
    pair_partitions: list[list[int]] = [[] for _ in fractions]
    for index, (clean, corrupt) in enumerate(prompts):
        if partition_by_prompt[clean] == partition_by_prompt[corrupt]:
            pair_partitions[partition_by_prompt[clean]].append(index)
    return pair_partitions


def _check_prompt_partitions(prompts: Sequence[tuple[Hashable, Hashable]], partitions: list[list[int]]) -> None:
    """Raise `ValueError` if a partition has fewer than `MIN_PARTITION_SIZE` distinct pairs. Warn of dropped pairs."""
    unordered_pairs = list(map(frozenset, prompts))
    if any(len({unordered_pairs[index] for index in partition}) < MIN_PARTITION_SIZE for partition in partitions):
        raise ValueError(
            f"{len(prompts)} pairs ({len(set(unordered_pairs))} distinct) are too few to split into {len(partitions)} "
            f"partitions of at least {MIN_PARTITION_SIZE} pairs with no prompt in common. Add pairs, or pass "
            "held_out=False for an in-sample estimate."
        )
    if dropped_count := len(prompts) - sum(map(len, partitions)):
        emit_warning(
            f"The {len(prompts)} pairs combine the same prompts in many ways, so the prompts were split. This drops "
            f"{dropped_count} pairs whose two prompts are in different partitions."
        )
