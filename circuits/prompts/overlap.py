"""Detects overlap between a task's pairs and the pairs that a ranking, circuit or model was fitted on."""

import hashlib
from collections.abc import Sequence

from .encoding import EncodedPair


def compute_pair_digest(pair: EncodedPair) -> str:
    """Return the digests of the clean and the corrupt token ids of `pair`, without BOS, separated by a space."""
    return " ".join(
        hashlib.sha256(repr(ids[pair.bos :]).encode()).hexdigest()[:12] for ids in (pair.clean, pair.corrupt)
    )


def find_unseen_indices(digests: Sequence[str], seen_digests: Sequence[str]) -> list[int]:
    """Return the indices of the pair `digests` that do not overlap `seen_digests`.

    Two pairs overlap if they have the same clean prompt, or the same two prompts with clean and corrupt swapped.
    """
    seen_clean_digests = {digest.split()[0] for digest in seen_digests}
    swapped_digests = {" ".join(reversed(digest.split())) for digest in seen_digests}
    return [
        index
        for index, digest in enumerate(digests)
        if digest.split()[0] not in seen_clean_digests and digest not in swapped_digests
    ]
