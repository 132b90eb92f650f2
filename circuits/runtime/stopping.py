"""Terminates a search on timeout or interrupt, at a chunk boundary and synchronously across processes.

1. `enable_stopping` sets the deadline, and installs a SIGINT handler that records the first interrupt.
2. The search passes each optional stage to `run_until_stopped`. All other stages always run to completion.
3. Before each chunk of an optional stage, `check_stop` raises `SearchStopped` on timeout or interrupt.
4. Each process exits the job through `synchronize_stop`, which propagates `SearchStopped` to all processes.
"""

import math
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic
from types import FrameType

import torch

from . import distributed

STOP_REASONS = ("interrupt", "timeout")  # by descending precedence
INTERRUPT_NOTICE = b"\nInterrupted: returning the best result so far. Interrupt again to abort.\n"


class SearchStopped(BaseException):
    """Raised on timeout or interrupt to abort an optional stage. As a `BaseException`, it bypasses error handlers."""


@dataclass
class StopState:
    """The deadline, interrupt flag and termination reason of one search call."""

    deadline: float  # in seconds of `monotonic`
    handles_interrupts: bool
    is_interrupted: bool = False  # in this process
    reason: str | None = None  # one of `STOP_REASONS`, set once a stage is aborted


_CALL_STATE: ContextVar[StopState | None] = ContextVar("stop state of the call", default=None)
STAGE_STATE: ContextVar[StopState | None] = ContextVar("stop state of the stage", default=None)
"""The call's state during an optional stage, and otherwise None."""
_HANDLES_INTERRUPTS = ContextVar("handles interrupts", default=True)


@contextmanager
def enable_stopping(timeout: float | None) -> Iterator[None]:
    """Abort optional search stages in the `with` block after `timeout` seconds, or on the first SIGINT."""
    state = StopState(monotonic() + (math.inf if timeout is None else timeout), _HANDLES_INTERRUPTS.get())

    def record_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if state.is_interrupted:
            raise KeyboardInterrupt
        state.is_interrupted = True
        with suppress(OSError):
            os.write(2, INTERRUPT_NOTICE)  # `sys.stderr` is not reentrant

    installs_handler = (
        state.handles_interrupts
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler  # an application's handler has precedence
    )
    with _CALL_STATE.set(state), STAGE_STATE.set(None):
        try:
            if installs_handler:
                signal.signal(signal.SIGINT, record_interrupt)
            yield
        finally:
            if installs_handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def propagate_interrupts() -> Iterator[None]:
    """Make searches raise `KeyboardInterrupt` on the first SIGINT instead of returning partial results."""
    with _HANDLES_INTERRUPTS.set(False):
        yield


def get_stop_reason() -> str | None:
    """Return `"timeout"` or `"interrupt"` if a stage of the current call was aborted, otherwise None."""
    state = _CALL_STATE.get()
    return None if state is None else state.reason


def run_until_stopped[Value](run_stage: Callable[[], Value]) -> Value | None:
    """Return `run_stage()`, or None if a timeout or interrupt occurs before or during the call.

    If calls are nested, the outermost stage is aborted, so that it never uses an inner stage's partial result.
    """
    state = _CALL_STATE.get()
    if state is None or STAGE_STATE.get() is not None:
        return run_stage()
    if state.reason is not None:
        return None
    try:
        with STAGE_STATE.set(state), suppress(SearchStopped):
            return run_stage()
    except KeyboardInterrupt:
        # A second interrupt, or one that bypassed `record_interrupt`, cannot be synchronised across processes.
        if state.is_interrupted or not state.handles_interrupts or distributed.get_world_size() > 1:
            raise
        state.is_interrupted = True
        state.reason = "interrupt"
    return None


def check_stop() -> None:
    """In an optional stage, raise `SearchStopped` on timeout or interrupt. Call only inside `synchronize_stop`."""
    state = STAGE_STATE.get()
    if state is not None and (state.is_interrupted or monotonic() >= state.deadline):
        state.reason = "interrupt" if state.is_interrupted else "timeout"
        raise SearchStopped


@contextmanager
def synchronize_stop() -> Iterator[None]:
    """Raise `SearchStopped` with the same reason in all processes, if the `with` block raised it in any."""
    state = STAGE_STATE.get()
    if state is None or distributed.get_world_size() == 1:
        yield
        return
    with suppress(SearchStopped):
        yield
    counts = distributed.all_reduce_sum(torch.tensor([state.reason == reason for reason in STOP_REASONS]))
    if counts.any():
        state.reason = STOP_REASONS[int(counts.nonzero()[0])]
        raise SearchStopped
