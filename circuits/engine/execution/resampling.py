"""Selects the token sequences from which resample ablation reads.

1. Order the task's distinct clean prompts by a digest of their tokens and the seed, as a cycle.
2. A prompt's source is the next prompt in the cycle, so each prompt is a source once, and never its own.
3. Truncate the source to the required length. If it is too short, append the following prompts without BOS.

Tokens correspond by index, so a source activation has the same position embedding as the one that it replaces.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import count

from ...prompts.encoding import EncodedPair
from ...prompts.tokenization import Ids
from ...runtime.digests import compute_digest


class SourceSampler:
    """Assigns a source sequence to each of `encoded_pairs`, independently of their order."""

    def __init__(self, encoded_pairs: Sequence[EncodedPair], seed: int) -> None:
        self._encoded_pairs = encoded_pairs
        self._seed = seed

    @cached_property
    def _cycle(self) -> list[EncodedPair]:
        pairs_by_prompt = {pair.clean: pair for pair in self._encoded_pairs}
        return sorted(pairs_by_prompt.values(), key=lambda pair: compute_digest(repr((self._seed, pair.clean))))

    @cached_property
    def _cycle_indices(self) -> dict[Ids, int]:
        return {pair.clean: index for index, pair in enumerate(self._cycle)}

    def sample_source(self, pair: EncodedPair, length: int) -> Ids:
        """Return the `length` source tokens for `pair`. The task must have at least two distinct prompts."""
        start = self._cycle_indices[pair.clean] + 1
        ids: Ids = ()
        for step in count():
            source = self._cycle[(start + step % (len(self._cycle) - 1)) % len(self._cycle)]
            ids += source.clean[source.bos :] or source.clean if ids else source.clean
            if len(ids) >= length:
                break
        return ids[:length]
