"""Aligns the tokens of two prompts that differ in length, or in the indices of their named spans.

1. Split both prompts into regions at the boundaries of the spans that both of them name.
2. In each region, match equal tokens by a longest common subsequence. The last tokens always match each other.
3. Split each unmatched span at word boundaries, and then at the boundaries of named spans.
4. In each resulting span, match tokens from the end, and map surplus tokens to the other span's first token.
5. Map each inserted token, which has no span in the other prompt, to an adjacent token there.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise

import numpy as np

from .sequences import count_common_prefix

MAX_TABLE_CELLS = 2**27  # the size limit of one region's dynamic programming table
_DIAGONAL, _UP, _LEFT = range(3)

SpanPair = tuple[range, range]
"""Token indices in the source prompt, and in the target prompt."""


@dataclass(frozen=True)
class AnnotatedPrompt:
    """The token ids of a prompt, with the named spans and word boundaries that constrain their alignment."""

    ids: Sequence[int]
    spans: Mapping[str, range] = field(default_factory=dict)
    word_starts: Collection[int] = ()  # indices of the tokens that begin with a space

    def get_names(self, index: int) -> frozenset[str]:
        """Return the names of the spans that contain the token at `index`."""
        return frozenset(name for name, span in self.spans.items() if index in span)


@dataclass(frozen=True)
class Alignment:
    """A non-decreasing map from each prompt's token indices to the other's."""

    forward: tuple[int, ...]  # for each source token, an index into the target
    backward: tuple[int, ...]  # for each target token, an index into the source
    differing_spans: tuple[SpanPair, ...]

    def reverse(self) -> Alignment:
        """Return the alignment with source and target swapped."""
        return Alignment(
            self.backward, self.forward, tuple((target, source) for source, target in self.differing_spans)
        )

    def map_indices(self, token_count: int) -> list[int]:
        """Map the first `token_count` source indices. Answer tokens keep their offset from the end of the prompt."""
        shift = len(self.backward) - len(self.forward)
        return [*self.forward[:token_count], *range(len(self.forward) + shift, token_count + shift)]

    def map_span(self, indices: Iterable[int]) -> list[int]:
        """Return the indices of all target tokens that are aligned with the source tokens at `indices`."""
        source_indices = set(indices)
        target_indices = [index for index, source_index in enumerate(self.backward) if source_index in source_indices]
        return target_indices or sorted({self.forward[index] for index in source_indices})

    def count_identity_prefix(self) -> int:
        """Count the leading indices `i` for which `forward[i] == backward[i] == i`."""
        matches = list(zip(self.forward, self.backward, strict=False))
        return next((index for index, match in enumerate(matches) if match != (index, index)), len(matches))


def align_tokens(source: AnnotatedPrompt, target: AnnotatedPrompt) -> Alignment:
    """Align `source` with `target`. A span that only `source` names is located by the equal tokens around it.

    Raises:
        ValueError: The table of a differing region would exceed `MAX_TABLE_CELLS`.
    """
    forward = [0] * len(source.ids)
    backward = [0] * len(target.ids)
    differing_spans: list[SpanPair] = []
    for region in _split_at_named_spans(source, target):
        source_region, target_region = region
        source_start, target_start = source_region.start, target_region.start
        sentinel = (source_region.stop, target_region.stop)
        for source_index, target_index in [*_match_equal_tokens(source, target, region), sentinel]:
            if (source_start, target_start) != (source_index, target_index):
                gap = range(source_start, source_index), range(target_start, target_index)
                differing_spans += _split_differing_span(source, target, gap)
            if source_index < source_region.stop:
                forward[source_index] = target_index
                backward[target_index] = source_index
            source_start, target_start = source_index + 1, target_index + 1
    for source_span, target_span in differing_spans:
        forward[source_span.start : source_span.stop] = _match_span(source, target, source_span, target_span)
        backward[target_span.start : target_span.stop] = _match_span(target, source, target_span, source_span)
    return Alignment(tuple(forward), tuple(backward), tuple(differing_spans))


def _split_at_named_spans(source: AnnotatedPrompt, target: AnnotatedPrompt) -> list[SpanPair]:
    """Split `source` and `target` at the boundaries of the named spans that both have, skipping crossing spans."""
    lengths = len(source.ids), len(target.ids)
    boundaries = [(0, 0), lengths]
    for name in sorted(source.spans.keys() & target.spans.keys(), key=lambda name: (source.spans[name].start, name)):
        source_span, target_span = source.spans[name], target.spans[name]
        new_boundaries = [(source_span.start, target_span.start), (source_span.stop, target_span.stop)]
        is_crossing = any(
            (new[0] - existing[0]) * (new[1] - existing[1]) < 0 for new in new_boundaries for existing in boundaries
        )
        separates_last_tokens = (source_span.stop == lengths[0]) != (target_span.stop == lengths[1])
        if not is_crossing and not separates_last_tokens:
            boundaries += new_boundaries
    return _build_span_pairs(sorted(set(boundaries)))


def _build_span_pairs(boundaries: Iterable[tuple[int, int]]) -> list[SpanPair]:
    """Return the source and target ranges between consecutive `(source, target)` index pairs in `boundaries`."""
    return [(range(start[0], stop[0]), range(start[1], stop[1])) for start, stop in pairwise(boundaries)]


def _match_equal_tokens(source: AnnotatedPrompt, target: AnnotatedPrompt, region: SpanPair) -> list[tuple[int, int]]:
    """Return the index pairs of the equal tokens that are matched in `region`, in ascending order."""
    source_span, target_span = region
    if source_span.stop == len(source.ids):  # a last token can match only the other last token
        source_span, target_span = source_span[:-1], target_span[:-1]
    prefix = _match_prefix(source, target, source_span, target_span)
    source_span, target_span = source_span[len(prefix) :], target_span[len(prefix) :]
    suffix = _match_prefix(source, target, source_span[::-1], target_span[::-1])
    source_span, target_span = (span[: len(span) - len(suffix)] for span in (source_span, target_span))
    matches = [*prefix, *_find_common_subsequence(source, target, source_span, target_span), *reversed(suffix)]
    if region[0].stop == len(source.ids) and source.ids[-1] == target.ids[-1]:
        matches.append((len(source.ids) - 1, len(target.ids) - 1))
    return matches


def _match_prefix(
    source: AnnotatedPrompt, target: AnnotatedPrompt, source_span: range, target_span: range
) -> list[tuple[int, int]]:
    """Return the index pairs of the longest common prefix of `source_span` and `target_span`."""
    source_ids = [source.ids[index] for index in source_span]
    target_ids = [target.ids[index] for index in target_span]
    prefix_length = count_common_prefix(source_ids, target_ids)
    return list(zip(source_span[:prefix_length], target_span[:prefix_length], strict=True))


def _find_common_subsequence(
    source: AnnotatedPrompt, target: AnnotatedPrompt, source_span: range, target_span: range
) -> list[tuple[int, int]]:
    """Match the equal tokens of `source_span` and `target_span` by Needleman-Wunsch with no gap penalty.

    The weights maximize, in this order: matches outside named spans, matches inside them, matches whose adjacent
    tokens are equal too, and substitutions. Swapped names therefore do not displace the template text between them.
    """
    if not source_span or not target_span:
        return []
    if len(source_span) * len(target_span) > MAX_TABLE_CELLS:
        raise ValueError(
            f"The prompts differ over {len(source_span):,} and {len(target_span):,} tokens, which is too long to "
            "align. Name the differing spans in both prompts, with positions= and corrupt_positions=."
        )
    context_weight = min(len(source_span), len(target_span)) + 1
    named_weight = 4 * context_weight**2
    unnamed_weight = 2 * context_weight * named_weight
    # Padding gives the first and last tokens a predecessor and a successor.
    source_ids, target_ids = (np.array([-1, *prompt.ids, -1]) for prompt in (source, target))
    columns = np.array(target_span) + 1
    moves = np.empty((len(source_span), len(target_span)), dtype=np.int8)
    alignment_scores = np.zeros(len(target_span) + 1, dtype=np.int64)
    for row, index in enumerate(source_span):
        is_previous_equal, is_equal, is_next_equal = (
            target_ids[columns + offset] == source_ids[index + 1 + offset] for offset in (-1, 0, 1)
        )
        match_weight = named_weight if source.get_names(index) else unnamed_weight
        equal_neighbor_counts = is_previous_equal.astype(np.int64) + is_next_equal
        weights = np.where(is_equal, match_weight + context_weight * equal_neighbor_counts, 1)
        diagonal = alignment_scores[:-1] + weights
        up = alignment_scores[1:].copy()
        row_scores = np.maximum(diagonal, up)
        row_scores = np.maximum.accumulate(row_scores)
        alignment_scores[1:] = row_scores
        moves[row] = _LEFT
        moves[row, row_scores == up] = _UP
        moves[row, row_scores == diagonal] = _DIAGONAL
    matches = []
    row = len(source_span) - 1
    column = len(target_span) - 1
    while row >= 0 and column >= 0:
        move = int(moves[row, column])
        if move == _DIAGONAL and source.ids[source_span[row]] == target.ids[target_span[column]]:
            matches.append((source_span[row], target_span[column]))
        row -= move != _LEFT
        column -= move != _UP
    return matches[::-1]


def _split_differing_span(source: AnnotatedPrompt, target: AnnotatedPrompt, gap: SpanPair) -> Iterator[SpanPair]:
    """Split the unmatched span pair `gap` into words if both prompts have equal word counts, then at named spans."""
    source_boundaries, target_boundaries = (
        [span.start, *(index for index in span[1:] if index in prompt.word_starts), span.stop]
        for prompt, span in zip((source, target), gap, strict=True)
    )
    has_equal_word_counts = len(source_boundaries) == len(target_boundaries)
    words = (
        _build_span_pairs(zip(source_boundaries, target_boundaries, strict=True)) if has_equal_word_counts else [gap]
    )
    for word in words:
        yield from _split_gap_by_span_name(source, word)


def _split_gap_by_span_name(source: AnnotatedPrompt, gap: SpanPair) -> list[SpanPair]:
    """Split the unmatched span pair `gap` at the named-span boundaries of `source`, if it has enough target tokens.

    Unnamed segments are template text, so their length is preserved if possible. Named segments are resized.
    """
    source_span, target_span = gap
    segments = [(bool(names), len(list(segment))) for names, segment in groupby(source_span, source.get_names)]
    if not 1 < len(segments) <= len(target_span):
        return [gap]
    target_lengths = [1] * len(segments)
    unassigned_count = len(target_span) - len(segments)
    priority = sorted(range(len(segments)), key=lambda index: (segments[index][0], -index))
    for index in priority:
        increment = min(segments[index][1] - 1, unassigned_count)
        target_lengths[index] += increment
        unassigned_count -= increment
    target_lengths[priority[-1]] += unassigned_count
    source_boundaries = accumulate((length for _, length in segments), initial=source_span.start)
    return _build_span_pairs(zip(source_boundaries, accumulate(target_lengths, initial=target_span.start), strict=True))


def _match_span(prompt: AnnotatedPrompt, other: AnnotatedPrompt, span: range, other_span: range) -> list[int]:
    """Return the aligned index into `other` for each token of `prompt` in `span`, matching from the end."""
    if other_span:
        return [max(index - span.stop + other_span.stop, other_span.start) for index in span]
    return [other_span.start - _maps_to_previous_token(prompt, other, span, other_span.start)] * len(span)


def _maps_to_previous_token(prompt: AnnotatedPrompt, other: AnnotatedPrompt, span: range, other_index: int) -> bool:
    """Return whether the inserted `span` of `prompt` maps to `other_index - 1` in `other`, not to `other_index`."""
    if other_index == 0:
        return False
    if prompt.spans:  # prefer the neighbor that has the same span names
        names = prompt.get_names(span.start)
        prefers_previous, prefers_next = (prompt.get_names(index) == names for index in (span.start - 1, span.stop))
    else:  # an insertion beside a named span extends it
        prefers_previous, prefers_next = (bool(other.get_names(index)) for index in (other_index - 1, other_index))
    if prefers_previous != prefers_next:
        return prefers_previous
    continues_word = bool(prompt.word_starts) and span.start not in prompt.word_starts
    # `end` must stay one token, and the first token's activations are outliers.
    return other_index > 1 and (continues_word or other_index == len(other.ids) - 1)
