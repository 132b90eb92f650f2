"""Copies tensors to a device, and reports the device properties that determine scheduling."""

from collections.abc import Hashable
from contextvars import ContextVar

import psutil
import torch
from torch import Tensor

from .. import config

# Launching one layer's kernels takes about 0.6 ms. In that time an H100 computes a half-precision layer for which
# token_count * d_model**2 equals LAUNCH_COST. Without tensor cores it is FLOAT32_SLOWDOWN times slower.
LAUNCH_COST = 8 * 10**9
FLOAT32_SLOWDOWN = 6
MAX_MIN_PASS_TOKENS = 2**14

TRANSFER_CACHE: ContextVar[dict[Hashable, Tensor] | None] = ContextVar("transfer cache", default=None)
"""Device tensors keyed by content. While it is set, equal tensors are copied once, as CUDA graph capture requires."""


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` from the CPU to `device` without synchronising. A tensor on `device` is returned unchanged."""
    cache = TRANSFER_CACHE.get()
    if cache is None or tensor.device == device:
        return tensor.to(device, non_blocking=True)
    key = tensor.dtype, tensor.shape, tensor.numpy().tobytes()
    if key not in cache:
        cache[key] = tensor.to(device, non_blocking=True)
    return cache[key]


def uses_gpu_schedule(device: torch.device) -> bool:
    """Return whether `device` is a CUDA device and the `gpu_schedule` setting (fewer, larger passes) is enabled."""
    return device.type == "cuda" and config.get_settings().gpu_schedule


def get_free_bytes(device: torch.device) -> int:
    """Return the free memory on `device`, including what torch's allocator has reserved but not allocated."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def get_min_pass_tokens(device: torch.device, d_model: int, dtype: torch.dtype) -> int:
    """Estimate the token count at which a forward pass's compute time equals its kernel launch time.

    The result is 0 if `uses_gpu_schedule(device)` is False.
    """
    if not uses_gpu_schedule(device):
        return 0
    slowdown = 1 if dtype.itemsize < 4 else FLOAT32_SLOWDOWN
    return min(LAUNCH_COST // (slowdown * d_model**2), MAX_MIN_PASS_TOKENS)
