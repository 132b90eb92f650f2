"""Execution settings, warnings and progress bars. No setting changes a metric value beyond rounding error."""

import inspect
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from tqdm.auto import tqdm

from .notes import record_notes
from .validation import check_count, check_flag


@dataclass(frozen=True)
class Settings:
    """The execution settings of a context. `settings` documents the fields."""

    memory: int | None = None
    batch_size: int | None = None
    hooks: bool = False
    progress: bool = True
    distributed: bool = True
    gpu_schedule: bool = False


# Packages whose stack frames can lie between the caller's code and a warning.
_INTERNAL_PACKAGES = ("circuits", "torch", "contextlib", "functools")
_ACTIVE_SETTINGS: ContextVar[Settings] = ContextVar("settings")


def get_settings() -> Settings:
    """Return the settings of the innermost `settings` block, or the defaults outside any block."""
    return _ACTIVE_SETTINGS.get(Settings())


@contextmanager
def settings(
    *,
    memory: float | None = None,
    batch_size: int | None = None,
    hooks: bool | None = None,
    progress: bool | None = None,
    distributed: bool | None = None,
    gpu_schedule: bool | None = None,
) -> Iterator[None]:
    """Override execution settings within a `with` block. An argument of None inherits the enclosing value.

    Args:
        memory: The memory budget for activations, in bytes.
        batch_size: The maximum number of pairs in a batch.
        hooks: Whether to run through TransformerLens hooks even where the fast path is available.
        progress: Whether to show progress bars.
        distributed: Whether the processes of a launcher divide each call among them.
        gpu_schedule: Whether a GPU runs fewer and larger passes than a CPU, and learns masks in bfloat16 with CUDA
            graphs. The same seed can then yield a different circuit. It has no effect on a CPU.

    Returns:
        A context manager, which restores the previous settings on exit.

    Raises:
        ValueError: If a value has the wrong type or is out of range.

    Example:
        >>> with circuits.settings(batch_size=8, progress=False):
        ...     effects = circuits.patch(model, task)
        >>> len(effects)
        8
    """
    if memory is not None and not (isinstance(memory, Real) and memory >= 1):
        raise ValueError(f"memory is {memory!r}, but it must be a number of bytes, and at least 1.")
    if batch_size is not None:
        check_count("batch_size", batch_size)
    flags = {"hooks": hooks, "progress": progress, "distributed": distributed, "gpu_schedule": gpu_schedule}
    for name, flag in flags.items():
        if flag is not None:
            check_flag(name, flag)
    arguments: dict[str, Any] = {"memory": memory and int(memory), "batch_size": batch_size, **flags}
    overrides = {name: value for name, value in arguments.items() if value is not None}
    token = _ACTIVE_SETTINGS.set(replace(get_settings(), **overrides))
    try:
        yield
    finally:
        _ACTIVE_SETTINGS.reset(token)


def emit_warning(message: str) -> None:
    """Emit `message` as a warning at the caller's source line, and record it in the `notes` of the call's result."""
    record_notes([message])
    stack = traceback.walk_stack(inspect.currentframe())
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in stack)
    caller_depth = next((depth for depth, package in enumerate(packages) if package not in _INTERNAL_PACKAGES), 0)
    warnings.warn(message, stacklevel=caller_depth + 1)


def create_progress_bar(label: str | None, total: float | None, items: Iterable[Any] | None = None) -> tqdm:
    """Create a progress bar that is displayed after a delay of two seconds, on rank 0 only.

    Args:
        label: The description. None disables the bar.
        total: The number of steps. With None, the bar shows a counter.
        items: An iterable for the bar to wrap.
    """
    if total is None:
        bar_format = "{desc}: {n} tried in {elapsed}"
    else:
        bar_format = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    is_enabled = label is not None and get_settings().progress and os.environ.get("RANK", "0") == "0"
    return tqdm(items, label, total, delay=2, leave=False, disable=not is_enabled, bar_format=bar_format)
