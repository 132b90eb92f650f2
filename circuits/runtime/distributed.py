"""Shards items and reduces results across the processes of `accelerate launch` or `torchrun`.

In a single process, no function here communicates.
"""

import os
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
lazy from accelerate import PartialState

from .. import config

_MISMATCH_MESSAGE = (
    "The processes received different models, prompts or settings, but each call shards its prompts across them. "
    "Make the same calls in all processes, or disable sharding with circuits.settings(distributed=False)."
)


def is_distributed_launch() -> bool:
    """Return whether this process is one of several that `torchrun` or `accelerate launch` started."""
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@cache
def _get_process_state() -> Any:
    """Return Accelerate's state. The first call initialises the process group."""
    return PartialState(cpu=not torch.cuda.is_available())


def get_world_size() -> int:
    """Return the number of processes, or 1 under `settings(distributed=False)`."""
    return _get_process_state().num_processes if is_distributed_launch() and config.get_settings().distributed else 1


def get_rank() -> int:
    """Return this process's index, or 0 if the world size is 1."""
    return _get_process_state().process_index if get_world_size() > 1 else 0


def get_default_device() -> torch.device:
    """Return the device that the launcher assigned to this process, or else CUDA if it is available, or the CPU."""
    if is_distributed_launch():
        return _get_process_state().device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_local_shard(indices: Iterable[int]) -> list[int]:
    """Return this process's shard of `indices`. It depends only on the rank, never on a machine's free memory."""
    world_size = get_world_size()
    rank = get_rank()
    return [index for index in indices if index % world_size == rank]


def all_reduce_sum(value: Tensor | None, job_digest: str = "") -> Tensor:
    """Return the sum of `value` over all processes. A process with an empty shard passes None.

    Raises:
        ValueError: If the processes disagree on `job_digest`, or on the shape or dtype of `value`.
    """
    if get_world_size() == 1:
        assert value is not None
        return value
    # Without this comparison, the results of different jobs would be summed without an error.
    local_layout = None if value is None else (value.shape, value.dtype)
    headers: list[Any] = [None] * get_world_size()
    torch.distributed.all_gather_object(headers, (job_digest, local_layout))
    layouts = {layout for _, layout in headers if layout is not None}
    if len(layouts) != 1 or any(digest != job_digest for digest, _ in headers):
        raise ValueError(_MISMATCH_MESSAGE)
    ((shape, dtype),) = layouts
    value = torch.zeros(shape, dtype=dtype) if value is None else value
    total = value.to(_get_process_state().device, torch.promote_types(dtype, torch.int32), copy=True).contiguous()
    torch.distributed.all_reduce(total)
    return total.to(value.device)


def check_tensor_matches_across_ranks(sample: Tensor, tolerance: float) -> None:
    """Raise `ValueError` on all ranks if `sample` on any rank differs from the mean over ranks.

    `tolerance` is the maximum relative L2 error. Hooks and custom functions have no content digest, so their outputs
    are compared instead.
    """
    sample = sample.double().cpu()
    mean = all_reduce_sum(sample) / get_world_size()
    is_mismatch = (sample - mean).norm() > tolerance * mean.norm()
    if all_reduce_sum(is_mismatch.float()):
        raise ValueError(_MISMATCH_MESSAGE)
