"""Partitions a task's prompt pairs into the groups over which mean ablation averages.

1. Group the pairs that have the same template, prompt lengths and named-span lengths. A group is averaged by index.
2. A group with one distinct pair has no usable mean, so it uses the mean of a `GroupPool`: its template's groups,
   or all groups of the task if its template has no other.
3. Align the prompts in a pool with its longest prompt before averaging.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ...prompts.alignment import Alignment, AnnotatedPrompt, align_tokens
from ...prompts.encoding import EncodedPair


@dataclass(frozen=True)
class GroupPool:
    """Groups that are averaged together, to provide a mean for the single-pair groups among them."""

    groups: list[int]  # the indices of the averaged groups
    singleton_groups: list[int]  # the indices of the groups that use the mean


@dataclass(frozen=True)
class MeanGroups:
    """The partition of a task's pairs for mean ablation."""

    group_indices: list[int]  # one per pair
    distinct_pairs: list[list[EncodedPair]]  # one list per group, sorted by token ids
    pools: list[GroupPool]

    @classmethod
    def from_pairs(cls, encoded_pairs: Sequence[EncodedPair]) -> MeanGroups:
        """Group `encoded_pairs` by template and length, and assign a `GroupPool` to each single-pair group."""
        indices_by_key: dict[Hashable, int] = {}
        group_indices = [indices_by_key.setdefault(_get_group_key(pair), len(indices_by_key)) for pair in encoded_pairs]
        pairs_by_ids: list[dict[tuple[tuple[int, ...], ...], EncodedPair]] = [{} for _ in indices_by_key]
        for group, pair in zip(group_indices, encoded_pairs, strict=True):
            pairs_by_ids[group][pair.corrupt, pair.clean] = pair
        distinct_pairs = [[pairs[ids] for ids in sorted(pairs)] for pairs in pairs_by_ids]

        groups_by_template = defaultdict(list)
        for group, pairs in enumerate(distinct_pairs):
            groups_by_template[pairs[0].template].append(group)
        task_pool = GroupPool(list(range(len(distinct_pairs))), [])
        pools = [task_pool]
        for groups in groups_by_template.values():
            singleton_groups = [group for group in groups if len(distinct_pairs[group]) == 1]
            if len(groups) == 1:
                task_pool.singleton_groups.extend(singleton_groups)
            else:
                pools.append(GroupPool(groups, singleton_groups))
        return cls(group_indices, distinct_pairs, [pool for pool in pools if pool.singleton_groups])

    def count_averaged_pairs(self) -> list[int]:
        """Return, for each pair, the number of distinct pairs over which its mean activation is computed."""
        counts = [len(pairs) for pairs in self.distinct_pairs]
        for pool in self.pools:
            pool_size = sum(len(self.distinct_pairs[group]) for group in pool.groups)
            for group in pool.singleton_groups:
                counts[group] = pool_size
        return [counts[group] for group in self.group_indices]

    def align_pooled_groups(self, pool: GroupPool) -> dict[int, Alignment]:
        """Align the first corrupt prompt of each group in `pool` with the longest such prompt, keyed by group index."""
        prompts = {group: _annotate_corrupt_prompt(self.distinct_pairs[group][0]) for group in pool.groups}
        reference = max(prompts.values(), key=lambda prompt: (len(prompt.ids), prompt.ids))
        return {group: align_tokens(prompt, reference) for group, prompt in prompts.items()}


def _get_group_key(pair: EncodedPair) -> Hashable:
    """Return the template, prompt lengths and multi-token span lengths of `pair`."""
    span_lengths = ((name, len(pair.get_corrupt_span(name))) for name in pair.declared_names)
    multi_token_spans = frozenset((name, length) for name, length in span_lengths if length > 1)
    return pair.template, len(pair.clean), len(pair.corrupt), multi_token_spans


def _annotate_corrupt_prompt(pair: EncodedPair) -> AnnotatedPrompt:
    """Return the corrupt prompt of `pair` with the named spans that constrain its alignment."""
    spans = {name: pair.get_corrupt_span(name) for name in pair.declared_names}
    # First tokens have outlier activations, so they are aligned with each other. "bos" is never a declared name.
    return AnnotatedPrompt(pair.corrupt, {"bos": range(1)} | {name: span for name, span in spans.items() if span.start})
