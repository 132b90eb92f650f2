"""Reads or samples the token windows of a training run, and splits them into training and held-out sets."""

import base64
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from ..engine import check_free_memory, distributed
from ..io.storage import read_bundle, write_bundle
from ..prompts.corpus import iterate_windows, tokenize_windows
from .gated import SparseModelMetadata
from .sampling import insert_repeated_ngrams, sample_text
from .training_config import TrainingConfig

REPETITION_BONUS = 2.0  # the logit bonus of recurring tokens in half of the sampled text
HELD_OUT_WINDOW_COUNT = 96
MIN_WINDOW_COUNT = 8
MAX_CHECKSUM_COUNT = 2**20
MOTIF_STRIDE = 4  # the stride of the windows with motifs; pairs are mined from the other windows
SAMPLING_BYTES_PER_TOKEN = 32  # the peak memory for random numbers, token ids and their copies


def count_required_tokens(config: TrainingConfig, is_sampled: bool) -> int:
    """Return the token count for the held-out set plus one epoch of `config`, or two epochs if `is_sampled`."""
    window_count = config.steps * config.batch_size
    if is_sampled:
        window_count //= 2
    return (window_count + HELD_OUT_WINDOW_COUNT) * config.context


def read_corpus(model: Any, text: Any, context: int, max_tokens: int) -> Int[Tensor, "window pos"]:
    """Return the result of `tokenize_windows`, memory-mapped from a temporary file so that it can exceed RAM."""
    if isinstance(text, Tensor):
        return tokenize_windows(model, text, context, max_tokens)
    with tempfile.TemporaryFile() as file:  # the mapping outlives the file object
        for chunk in iterate_windows(model, text, context, max_tokens):
            file.write(chunk.numpy().tobytes())
        file.flush()
        return torch.from_numpy(np.memmap(file, np.int64, "r+")).view(-1, context)


def sample_corpus(model: Any, token_count: int, config: TrainingConfig) -> Int[Tensor, "window pos"]:
    """Sample `token_count` tokens from `model`. The first half has a repetition bonus and inserted repeated n-grams.

    The second half is not augmented, so that the held-out end follows the model's distribution.
    """
    remedy = "Lower tokens or steps, or pass text, which is streamed to disk."
    check_free_memory(token_count * SAMPLING_BYTES_PER_TOKEN, f"Sampling {token_count:,} tokens", remedy=remedy)
    augmented, unaugmented = (
        sample_text(model, token_count // 2, context=config.context, repetition_bonus=bonus, seed=seed)
        for bonus, seed in ((REPETITION_BONUS, 2 * config.seed + 1), (0.0, 2 * config.seed))
    )
    # Half of the continuation windows also start with BOS, as the windows of `tokenize_windows` do.
    augmented[1::4, 0] = unaugmented[1::4, 0] = int(unaugmented[0, 0])
    insert_repeated_ngrams(augmented[::MOTIF_STRIDE] if config.mined_pairs else augmented, config.seed)
    return torch.cat([augmented, unaugmented])


def read_run_digest(directory: Path | None) -> str | None:
    """Return the run digest stored in the checkpoint `directory`, or None if it has no checkpoint files."""
    paths = [] if directory is None else [directory / f"{name}.safetensors" for name in ("checkpoint", "text")]
    return next((read_bundle(path, "checkpoint")[0]["identity"] for path in paths if path.exists()), None)


def load_or_create_tensor(
    directory: Path | None, name: str, run_digest: str, create_tensor: Callable[[], Tensor]
) -> Tensor:
    """Return `create_tensor()`, cached under `name` and `run_digest` in the checkpoint `directory` if there is one."""
    if directory is None:
        return create_tensor()
    path = directory / f"{name}.safetensors"
    if path.exists():
        header, arrays = read_bundle(path, "checkpoint")
        if header["identity"] != run_digest:
            raise ValueError(f"{directory} is from a run with another model or settings. Use another directory.")
        (array,) = arrays.values()
        return torch.from_numpy(array)
    tensor = create_tensor()
    if distributed.get_rank() == 0:
        write_bundle(path, "checkpoint", {"identity": run_digest}, {name: tensor.numpy()})
    return tensor


def split_held_out_windows(
    windows: Int[Tensor, "window pos"], metadata: SparseModelMetadata, config: TrainingConfig
) -> tuple[Tensor, Tensor, SparseModelMetadata]:
    """Split `windows` into a training set and a trailing held-out set, which excludes previously trained windows.

    Returns:
        The training windows, the held-out windows, and `metadata` with the training windows' checksums appended.
    """
    window_count, length = windows.shape
    if window_count < MIN_WINDOW_COUNT:
        raise ValueError(
            f"text has {window_count} windows of {config.context} tokens, but training requires {MIN_WINDOW_COUNT}. "
            "Pass more text, or lower context."
        )
    held_out_count = min(max(HELD_OUT_WINDOW_COUNT, HELD_OUT_WINDOW_COUNT * 64 // length), window_count // 4)
    training_count = window_count - held_out_count
    previous_checksums = np.frombuffer(base64.b64decode(metadata.training_window_checksums), "<u4")
    checksums = np.array([zlib.crc32(window.tobytes()) for window in windows.numpy()], "<u4")
    is_unseen = ~np.isin(checksums[training_count:], previous_checksums)
    held_out_windows = windows[training_count:][torch.from_numpy(is_unseen)]
    if 2 * len(held_out_windows) < held_out_count:
        raise ValueError(
            "start was trained on the end of this text, which must be held out. Pass other text, the same tokens as "
            "in that run, or another seed if the text is sampled."
        )
    process_count = distributed.get_world_size()
    if min(config.batch_size, training_count) < process_count:
        raise ValueError(f"{process_count} processes require at least as many windows per step. Increase batch_size.")
    recorded_checksums = np.concatenate([previous_checksums, checksums[:training_count]])[-MAX_CHECKSUM_COUNT:]
    metadata = replace(metadata, training_window_checksums=base64.b64encode(recorded_checksums.tobytes()).decode())
    return windows[:training_count], held_out_windows, metadata
