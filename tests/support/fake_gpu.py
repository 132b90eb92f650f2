"""Simulates CUDA's device rules on a CPU: tensors carry a fake device, and mixing devices raises an error.

The simulation counts synchronisations: reads of device values, blocking host-to-device copies, and indexing a device
tensor with a CPU tensor. It does not model CUDA's kernels, speed or memory.
"""

import pytest
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import circuits
lazy from circuits.models import fingerprint
lazy from circuits.runtime import cuda_graphs, devices

CPU = torch.device("cpu")
SYNCHRONISING_FUNCTIONS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__"),
    *("nonzero", "unique", "equal", "bincount"),
}


def get_fake_device(tensor):
    return getattr(tensor, "fake_device", CPU)


def _collect_tensors(value):
    """Return the tensors in `value`, which may nest tuples, lists and dicts. PyTorch's pytree is much slower."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in _collect_tensors(item)] if isinstance(value, (tuple, list)) else []


def _set_fake_device(value, device):
    for tensor in _collect_tensors(value):
        tensor.fake_device = device
    return value


def _resolve_device(value):
    """Return the fake device of a tensor, or the device that `value` names, with an explicit CUDA index."""
    if isinstance(value, Tensor):
        return get_fake_device(value)
    device = torch.device(value)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device


class FakeGraph(TorchDispatchMode):
    """Simulates a CUDA graph: records operators, and replays them on the same tensors without the Python code."""

    def __init__(self):
        super().__init__()
        self.operators = []
        self.replay_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace == "aten":
            self.operators.append((func, args, kwargs or {}, _collect_tensors(result)))
        return result

    def pool(self):
        return None

    def replay(self):
        self.replay_count += 1
        if self.replay_count == 1:  # unlike a CUDA capture, this capture already executed the operators
            return
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, buffers in self.operators:
                for buffer, output in zip(buffers, _collect_tensors(func(*args, **kwargs)), strict=True):
                    if buffer.data_ptr() != output.data_ptr():
                        buffer.copy_(output)


class FakeGPU(TorchFunctionMode):
    """Propagates fake devices through PyTorch calls, and counts synchronisations and transferred bytes."""

    def __init__(self):
        super().__init__()
        self.graphs = []
        self.sync_count = 0
        self.transferred_bytes = 0
        self._rejects_mixed_devices = True

    def capture_graph(self, step, device, pool):
        """Record `step` as a `FakeGraph`. As in CUDA, it may neither synchronise nor copy between devices."""
        counts_before = self.sync_count, self.transferred_bytes
        with FakeGraph() as graph:
            step()
        assert (self.sync_count, self.transferred_bytes) == counts_before, "a captured step synchronised or copied"
        self.graphs.append(graph)
        return graph

    def move_model(self, model, is_sharded=False):
        """Move `model` to the fake `cuda:0`, or, if `is_sharded`, everything after its first block to `cuda:1`.

        A sharded model's `forward` may mix devices, as it does under Accelerate's hooks.
        """
        for module in (model, model.original_model):
            _set_fake_device([*module.parameters(), *module.buffers()], _resolve_device("cuda:0"))
        if is_sharded:
            for module in (*model.blocks[1:], model.ln_final, model.unembed):
                _set_fake_device(list(module.parameters()), _resolve_device("cuda:1"))
            forward = model.forward

            def run_across_devices(*args, **kwargs):
                self._rejects_mixed_devices = False
                try:
                    return forward(*args, **kwargs)
                finally:
                    self._rejects_mixed_devices = True

            vars(model)["forward"] = run_across_devices
        return model

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.device:
            return get_fake_device(args[0])
        if name == "__get__" and func.__self__ in (Tensor.shape, Tensor.dtype, Tensor.ndim):  # the most frequent calls
            return func(*args)
        if name in ("to", "cpu"):
            return self._transfer_tensor(name, args[0], args[1:], kwargs)
        if name == "grad":
            gradients = zip(func(*args, **kwargs), args[1], strict=True)
            return tuple(_set_fake_device(gradient, get_fake_device(leaf)) for gradient, leaf in gradients)
        tensors = _collect_tensors((args, kwargs))
        devices = {get_fake_device(tensor) for tensor in tensors if tensor.ndim or get_fake_device(tensor) != CPU}
        if name in ("__getitem__", "__setitem__"):  # CUDA accepts CPU index tensors
            indexed_device = get_fake_device(args[0])
            indices = _collect_tensors(args[1])
            index_devices = {get_fake_device(index) for index in indices}
            devices = {indexed_device, *(index_devices - {CPU})}
            self.sync_count += any(index.dtype == torch.bool and get_fake_device(index) != CPU for index in indices)
            self.sync_count += indexed_device != CPU and CPU in index_devices
        elif name in ("copy_", "view_as", "expand_as"):
            devices = {get_fake_device(args[0])}
        if kwargs.get("device") is not None:
            devices = {_resolve_device(kwargs["device"])}
            kwargs["device"] = CPU
        if len(devices) > 1 and self._rejects_mixed_devices:
            raise RuntimeError(f"{name} got tensors on {sorted(map(str, devices))}")
        device = next(iter(devices)) if len(devices) == 1 else max(devices, key=str, default=CPU)
        if device == CPU:
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"A tensor on {device} cannot be converted to a NumPy array.")
        self.sync_count += name in SYNCHRONISING_FUNCTIONS
        return _set_fake_device(func(*args, **kwargs), device)

    def _transfer_tensor(self, name, tensor, args, kwargs):
        """Simulate `tensor.to` or `tensor.cpu`, as `name` selects, with `args` and `kwargs`."""
        source_device = get_fake_device(tensor)
        device_arguments = [
            item for item in (*args, kwargs.pop("device", None)) if isinstance(item, Tensor | str | torch.device)
        ]
        target_device = CPU if name == "cpu" else _resolve_device(next(iter(device_arguments), tensor))
        dtypes = [getattr(item, "dtype", item) for item in args if isinstance(item, Tensor | torch.dtype)]
        is_transfer = target_device != source_device
        is_blocking = target_device == CPU or (source_device == CPU and not kwargs.get("non_blocking"))
        self.sync_count += is_transfer and is_blocking
        self.transferred_bytes += tensor.nbytes * is_transfer
        kwargs["copy"] = kwargs.get("copy", False) or is_transfer
        return _set_fake_device(tensor.to(**{"dtype": next(iter(dtypes), tensor.dtype), **kwargs}), target_device)


def group_by_fake_device(tensor_lists, with_indices=False):
    """Group an optimiser's `tensor_lists` by fake device. PyTorch's C++ implementation sees only the real device."""
    first_tensor = tensor_lists[0][0]
    return {(get_fake_device(first_tensor), first_tensor.dtype): (tensor_lists, [])}


@pytest.fixture
def fake_gpu(monkeypatch):
    """An active `FakeGPU`, with the GPU schedule enabled."""
    monkeypatch.setattr(devices, "get_free_bytes", lambda device: 2**31)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
    # Otherwise the fingerprint would classify the sharded model's `forward` wrapper as user code.
    monkeypatch.setattr(fingerprint, "_is_installed", lambda package: True)
    monkeypatch.setattr(Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(group_by_fake_device))
    with FakeGPU() as mode, circuits.settings(gpu_schedule=True):
        monkeypatch.setattr(cuda_graphs, "capture_graph", mode.capture_graph)
        yield mode
    circuits.clear_cache()
