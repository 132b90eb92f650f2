"""Disables autocast and TF32 during public calls, so that a user's global PyTorch settings change no result."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch

from ..config.notes import store_warnings

_lock = threading.Lock()
_restore_stack = ExitStack()
_active_call_count = 0


def enforce_full_precision[**Arguments, Returned](
    function: Callable[Arguments, Returned],
) -> Callable[Arguments, Returned]:
    """Decorate the public `function` to run without autocast or TF32, and to restore those settings afterwards.

    The decorator also stores the call's warnings in its result.
    """
    function = store_warnings(function)

    @wraps(function)
    def call_in_full_precision(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            stack.enter_context(_override_global_flags())
            return function(*args, **kwargs)

    vars(call_in_full_precision)["enforces_full_precision"] = True
    return call_in_full_precision


@contextmanager
def _override_global_flags() -> Iterator[None]:
    """Set the process-wide kernel flags on the first concurrent entry, and restore them on the last exit."""
    global _active_call_count
    with _lock:
        if not _active_call_count:
            _set_kernel_flags(_restore_stack)
        _active_call_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_call_count -= 1
            if not _active_call_count:
                _restore_stack.close()


def _set_kernel_flags(restore_stack: ExitStack) -> None:
    """Disable TF32 and cuDNN attention, and push callbacks that restore both onto `restore_stack`."""
    backends: Any = torch.backends
    # cuDNN attention builds an execution plan for each new shape, and shapes vary between forward passes.
    restore_stack.callback(backends.cuda.enable_cudnn_sdp, backends.cuda.cudnn_sdp_enabled())
    backends.cuda.enable_cudnn_sdp(False)
    # PyTorch has two TF32 interfaces. The older getter raises RuntimeError once `fp32_precision` has been set.
    matmul_backends = [backends.cuda.matmul, backends.mkldnn.matmul]
    for backend in matmul_backends:
        restore_stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
    try:
        restore_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    except RuntimeError:
        for backend in matmul_backends:
            backend.fp32_precision = "ieee"
