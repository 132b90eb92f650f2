"""Implements the `timeout` and `checkpoint` arguments of `find_circuit`, `learn_ranking` and `compare`.

A checkpoint stores the result of each chunk of work under a digest of its inputs. A resumed call repeats the search
from its start and loads those results, so it makes the same decisions as an uninterrupted call.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from ..components import Ablation
from ..config import emit_warning
from ..engine import Scope, clear_cache, get_task_runner
from ..models.fingerprint import compute_fingerprint
from ..prompts.task import Task
from ..results.provenance import get_package_versions
from ..runtime.checkpoint import ACTIVE_STORE, enable_checkpointing
from ..runtime.digests import compute_digest
from ..runtime.stopping import enable_stopping
from .scoring import CircuitScorer

CheckpointPath = str | PathLike[str] | None
SAMPLE_PAIR_COUNT = 4  # the pairs whose metric values identify a metric function or a dictionary


@contextmanager
def control_search(timeout: float | None, checkpoint: CheckpointPath) -> Iterator[None]:
    """Validate `timeout` and `checkpoint`, and enable early termination and checkpointing in the `with` block."""
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout > 0):
        raise ValueError(f"timeout is {timeout!r}, but it must be a number of seconds above 0, or None for no limit.")
    with ExitStack() as stack:
        stack.enter_context(enable_stopping(timeout))
        if checkpoint is None:
            yield
            return
        store = stack.enter_context(enable_checkpointing(_create_progress_directory(checkpoint)))
        clear_cache()  # cached base runs change the division into chunks, and therefore the digests
        yield
        store.flush()


def check_checkpoint_support(model: Any, checkpoint: CheckpointPath) -> None:
    """Raise `ValueError` if `checkpoint` is set and changes to `model` cannot be detected from its fingerprint."""
    if checkpoint is not None and not (fingerprint := compute_fingerprint(model)).is_complete:
        reason = fingerprint.user_code_reason or "some weights cannot be read"
        raise ValueError(
            f"checkpoint is {str(checkpoint)!r}, but a checkpoint cannot identify this model ({reason}). "
            "Use an unmodified model with all weights in memory, or omit checkpoint."
        )


def bind_checkpoint(model: Any, task: Task, scope: Scope, dictionaries: Any = None) -> None:
    """Add a sample of metric values to the checkpoint's digests, if `task.metric` or `dictionaries` is user code.

    A digest covers only a function's name, so a modified function would otherwise load stale results.
    """
    if (store := ACTIVE_STORE.get()) is None:
        return
    store.namespace = ""
    if task.resolved_metric.is_function or dictionaries is not None:
        with ACTIVE_STORE.set(None):
            # The default of an unpaired task would average over the sample, and warn about its token count.
            ablation: Ablation = "corrupt" if task.is_paired else "zero"
            runner = get_task_runner(model, task[:SAMPLE_PAIR_COUNT], ablation=ablation, dictionaries=dictionaries)
            scorer = CircuitScorer(
                runner, Scope("feature", scope.layers) if scope.level == "feature" else Scope("head")
            )
            metric_values = scorer.evaluate_subsets([range(0, len(scorer.masks), 2), []])
            store.namespace = compute_digest([metric_values, scorer.full_metric])


def warn_unfinished(description: str, checkpoint: CheckpointPath) -> None:
    """Warn that the result named by `description` is incomplete, and explain how to resume with `checkpoint`."""
    advice = "Pass checkpoint= to make a call resumable."
    if checkpoint is not None:
        advice = "Repeat the call with the same checkpoint to resume it."
    emit_warning(f"{description} {advice}")


def _create_progress_directory(checkpoint: str | PathLike[str]) -> Path:
    """Create the subdirectory of `checkpoint` for the installed package versions, and check that it is writable."""
    if not isinstance(checkpoint, str | PathLike) or not str(checkpoint):
        raise ValueError(f"checkpoint is {checkpoint!r}, but it must be the path of a directory, or None.")
    directory = Path(checkpoint).expanduser() / f"progress-{compute_digest(get_package_versions())[:12]}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ValueError(
            f"checkpoint is {str(checkpoint)!r}, but it must be a writable directory ({error.strerror}). "
            "Pass another path."
        ) from None
    return directory
