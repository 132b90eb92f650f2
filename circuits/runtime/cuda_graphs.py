"""Replays a repeated step as a CUDA graph, which removes the overhead of launching each kernel from Python.

1. The first call with a key runs eagerly. It fills all lazy caches, and caches each host-to-device copy by content.
2. The second call is captured. The host-side scheduling runs again, and its copies hit that cache.
3. That call and all later calls replay the graph, with no host synchronisation and no host-to-device copy.
"""

from collections.abc import Callable, Hashable
from contextvars import copy_context
from typing import Any

import torch
from torch import Tensor

from . import checkpoint, stopping
from .devices import TRANSFER_CACHE

StepFn = Callable[[], None]


class GraphCache:
    """Caches one CUDA graph per key on `device`. The graphs run sequentially, so they use one memory pool.

    A step must hold its state in device tensors that it updates in place, and must not synchronise with the host.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._transfer_caches: dict[Hashable, dict[Hashable, Tensor]] = {}
        self._graphs: dict[Hashable, Any] = {}

    def run_step(self, key: Hashable, step: StepFn) -> None:
        """Run `step` once. Steps with an equal `key` must launch the same kernels on the same tensors."""
        if checkpoint.ACTIVE_STORE.get() is None:  # a resumed call repeats these steps, so it could stop here forever
            stopping.check_stop()
        if key not in self._transfer_caches:
            self._transfer_caches[key] = {}
            self._trace_step(key, step)
            return
        if key not in self._graphs:
            pool = next((graph.pool() for graph in self._graphs.values()), None)
            self._graphs[key] = capture_graph(lambda: self._trace_step(key, step), self._device, pool)
        self._graphs[key].replay()

    def _trace_step(self, key: Hashable, step: StepFn) -> None:
        """Call `step` with the transfer cache of `key`, and without stopping or checkpointing."""
        context = copy_context()
        context.run(TRANSFER_CACHE.set, self._transfer_caches[key])
        context.run(checkpoint.ACTIVE_STORE.set, None)
        context.run(stopping.STAGE_STATE.set, None)
        context.run(step)


def capture_graph(step: StepFn, device: torch.device, pool: Any) -> Any:
    """Record the kernels of `step` without running them. Other threads may use `device` during the capture."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, pool, torch.cuda.Stream(device), capture_error_mode="thread_local"),
    ):
        step()
    return graph
