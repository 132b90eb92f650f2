"""Samples text from a model, so that training requires no dataset, and augments text with repeated n-grams."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ..engine.backends.fast import FastBackend
from ..engine.sequence_runner import SequenceRunner
from ..models.introspection import FastPathUnavailableError
from ..prompts.tokenization import Tokenizer
from .adapters import convert_to_mixed_precision

RANDOM_BLOCK_SIZE = 128  # sequences per `torch.rand` call; changing it changes the sampled text
MAX_TOKENS = 10**12  # the upper limit of the `tokens` argument
MOTIF_CHUNK_WINDOWS = 2**14
MIN_MOTIF_CONTEXT = 16
MAX_MOTIF_LENGTH = 3
MAX_MOTIF_COPIES = 5
COMMON_TOKEN_COUNT = 1000  # BPE vocabularies are ordered by frequency, so lower ids are common tokens


def sample_text(
    model: Any, token_count: int, *, context: int = 64, repetition_bonus: float = 0.0, seed: int = 0
) -> Int[Tensor, "window pos"]:
    """Sample about `token_count` tokens from `model`, as windows of `context` tokens.

    Args:
        model: The model to sample from.
        token_count: The number of tokens, which is rounded up to complete sequences.
        context: The window length. Each sequence fills two consecutive windows if the model's context allows it.
        repetition_bonus: Added to the logits of uncommon tokens that have occurred once or twice. Names and terms
            then recur, so that predicting the text requires in-context copying.
        seed: The random seed.
    """
    tokenizer = Tokenizer(model)
    start_id = tokenizer.hf_tokenizer.eos_token_id if tokenizer.bos_id is None else tokenizer.bos_id
    runner = SequenceRunner.from_model(model, [[start_id] * min(8, model.cfg.n_ctx)])
    with suppress(FastPathUnavailableError):  # low precision is sufficient for sampling
        network = convert_to_mixed_precision(runner.runtime.backend.get_network(), upcast_attention=False)
        runner.runtime.backend = FastBackend(network)
    length = context * min(2, model.cfg.n_ctx // context)
    sequence_count = -(-token_count // length)
    # Random numbers are drawn in advance, so that a sequence does not depend on its batch.
    generator = torch.Generator().manual_seed(seed)
    blocks = [
        torch.rand(length - 1, min(RANDOM_BLOCK_SIZE, sequence_count - start), generator=generator)
        for start in range(0, sequence_count, RANDOM_BLOCK_SIZE)
    ]
    uniform = torch.cat(blocks, 1).T
    sampled_ids = runner.generate_tokens(
        [[start_id]] * sequence_count,
        length - 1,
        lambda indices: partial(_sample_next_tokens, uniform[indices].to(runner.device), repetition_bonus),
        (seed, repetition_bonus),
    )
    return torch.nn.functional.pad(sampled_ids, (1, 0), value=start_id).view(-1, context)


def insert_repeated_ngrams(windows: Int[Tensor, "window pos"], seed: int) -> None:
    """Insert one or two repeated n-grams (motifs) into each of `windows` in place: 1 to 3 tokens, 2 to 5 times.

    Natural text has markup and other patterns that a model learns in context. Sampled text has few of them, and
    in-context copying degrades first under sparsification.
    """
    length = windows.shape[1]
    if length < MIN_MOTIF_CONTEXT:
        return
    rng = np.random.default_rng(seed)
    for chunk in windows.split(MOTIF_CHUNK_WINDOWS):
        ids = chunk.numpy()
        window_count = len(ids)
        occurring_ids = np.flatnonzero(np.bincount(ids.flatten()))
        for has_motif in (np.ones(window_count, bool), rng.random(window_count) < 0.5):
            motifs = rng.choice(occurring_ids, (window_count, MAX_MOTIF_LENGTH))
            motif_lengths = rng.integers(1, MAX_MOTIF_LENGTH, window_count, endpoint=True)
            copy_counts = rng.integers(2, MAX_MOTIF_COPIES, window_count, endpoint=True) * has_motif
            for copy_index in range(MAX_MOTIF_COPIES):
                starts = rng.integers(1, length - motif_lengths)
                for offset in range(MAX_MOTIF_LENGTH):
                    rows = np.flatnonzero((copy_index < copy_counts) & (offset < motif_lengths))
                    ids[rows, starts[rows] + offset] = motifs[rows, offset]


def is_uncommon_token(ids: Int[Tensor, "*any"], vocabulary_size: int) -> Bool[Tensor, "*any"]:
    """Return a mask of the `ids` that are at least `min(COMMON_TOKEN_COUNT, vocabulary_size // 50)`."""
    return ids >= min(COMMON_TOKEN_COUNT, vocabulary_size // 50)


def _sample_next_tokens(
    uniform: Float[Tensor, "row step"],
    repetition_bonus: float,
    logits: Float[Tensor, "row vocab"],
    ids: Int[Tensor, "row pos"],
) -> Int[Tensor, " row"]:
    """Sample the token after `ids` from `logits` by inverse transform sampling, with this step's `uniform` column."""
    if repetition_bonus:
        occurrence_counts = (ids[:, :, None] == ids[:, None]).sum(2)
        has_bonus = (ids >= COMMON_TOKEN_COUNT) & (occurrence_counts <= 2) & (ids != ids[:, :1])
        logits = logits.scatter(1, ids, logits.gather(1, ids) + repetition_bonus * has_bonus)
    cumulative = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, uniform[:, ids.shape[1] - 1, None] * cumulative[:, -1:])[:, 0]
