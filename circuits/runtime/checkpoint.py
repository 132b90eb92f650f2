"""Stores finished results on disk, so that an interrupted run can resume."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from torch import Tensor

from ..config import emit_warning
from ..io.storage import read_bundle, write_bundle

SAVE_INTERVAL_SECONDS = 2.0


class CheckpointStore:
    """Stores tensors by digest in `directory`. A restarted run repeats its calls, and reads `loaded_results`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.loaded_results: dict[str, np.ndarray] = {}
        self.namespace = ""  # included in each digest, for inputs that a job's own digest does not cover
        self.has_new_results = False
        self._pending_results: dict[str, np.ndarray] = {}
        self._last_flush_time = time.monotonic()
        for path in directory.glob("part-*.safetensors"):
            try:
                self.loaded_results |= read_bundle(path, "checkpoint")[1]
            except ValueError:
                emit_warning(f"The checkpoint file {path} is damaged, so its results are recomputed.")

    def add_result(self, digest: str, result: Tensor) -> None:
        """Buffer a copy of the CPU tensor `result`, and flush if `SAVE_INTERVAL_SECONDS` have elapsed."""
        self._pending_results[digest] = result.numpy().copy()
        self.has_new_results = True
        if time.monotonic() - self._last_flush_time > SAVE_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Write the buffered results to a new file."""
        if self._pending_results:
            path = self.directory / f"part-{uuid.uuid4().hex}.safetensors"
            write_bundle(path, "checkpoint", {}, self._pending_results)
        self._pending_results = {}
        self._last_flush_time = time.monotonic()


ACTIVE_STORE: ContextVar[CheckpointStore | None] = ContextVar("checkpoint store", default=None)


@contextmanager
def enable_checkpointing(directory: Path) -> Iterator[CheckpointStore]:
    """Checkpoint all jobs in `directory`, and flush the buffered results if the block raises.

    A digest covers only the name of a function, not its code, so the caller must make `directory` or the store's
    `namespace` specific to that code.
    """
    store = CheckpointStore(directory)
    token = ACTIVE_STORE.set(store)
    try:
        yield store
    except BaseException:
        with suppress(OSError):
            store.flush()
        raise
    finally:
        ACTIVE_STORE.reset(token)
