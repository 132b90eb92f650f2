"""Count the torch operator calls and host synchronisations of three searches, on a tiny GPT-2 on a simulated GPU.

python benchmarks/operator_counts.py

The counts measure the launch overhead that leaves a GPU idle, and need no GPU. They cover host and device operators,
and the replay of a CUDA graph counts as one call. The searches use only public calls, so an earlier release can be
measured by putting it on PYTHONPATH. Requires pytest, which tests/support/fake_gpu.py imports.
"""

import argparse
import sys
import tempfile
import warnings
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from unittest import mock

import torch
import transformers
from timing import print_header, print_row
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

import circuits

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from fake_gpu import CPU, FakeGPU, FakeGraph, get_fake_device, group_by_fake_device

VOCAB_SIZE = 40
PAIR_COUNT = 32
SEARCHES = {
    "heads": lambda model, task: circuits.find_circuit(model, task),
    "edges": lambda model, task: circuits.find_circuit(model, task, "edge"),
    "compare": lambda model, task: circuits.compare({"a": model, "b": model}, task),
}


class OperatorCounter(TorchDispatchMode):
    """Counts operator calls, including views and those of backward passes."""

    call_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call_count += 1
        return func(*args, **(kwargs or {}))


class BackwardAwareGPU(FakeGPU):
    """Also counts each gradient that autograd copies to the host, which bypasses `__torch_function__`."""

    def _transfer_tensor(self, name, tensor, args, kwargs):
        result = super()._transfer_tensor(name, tensor, args, kwargs)
        if result.requires_grad and get_fake_device(tensor) == CPU and get_fake_device(result) != CPU:
            result.register_hook(self._count_gradient_copy)
        return result

    def _count_gradient_copy(self, gradient):
        self.sync_count += 1


def save_model(directory):
    """Save a random GPT-2 with 2 layers of 4 heads in `directory`."""
    torch.manual_seed(0)
    dimensions = {"vocab_size": VOCAB_SIZE, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(**dimensions, initializer_range=0.3, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)


@torch.no_grad()
def build_task(model):
    """Return pairs that differ in one token, whose answers have the largest logit changes in each direction."""
    clean = torch.randint(1, VOCAB_SIZE, (PAIR_COUNT, 8), generator=torch.Generator().manual_seed(0))
    corrupt = clean.clone()
    corrupt[:, 3] = clean[:, 3] % (VOCAB_SIZE - 1) + 1
    changes = model(clean)[:, -1] - model(corrupt)[:, -1]
    columns = (clean, corrupt, changes.argmax(1), changes.argmin(1))
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return circuits.Task([circuits.PromptPair(*row) for row in rows])


def count_operators(search, model_directory, uses_gpu_schedule):
    """Return the operator calls and the host synchronisations of `search` on a newly loaded model."""
    model = circuits.load_model(model_directory, device="cpu")
    task = build_task(model)
    gpu = BackwardAwareGPU()
    counter = OperatorCounter()
    replay = FakeGraph.replay

    def replay_as_one_call(graph):
        initial_count = counter.call_count
        replay(graph)
        counter.call_count = initial_count + 1

    with ExitStack() as stack:
        cuda_values = {"mem_get_info": (2**31, 2**31), "memory_reserved": 0, "memory_allocated": 0}
        for name, value in (cuda_values | {"is_bf16_supported": True}).items():
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=value))
        group_tensors = staticmethod(group_by_fake_device)
        stack.enter_context(mock.patch.object(Optimizer, "_group_tensors_by_device_and_dtype", group_tensors))
        if uses_gpu_schedule:
            stack.enter_context(circuits.settings(gpu_schedule=True))
            stack.enter_context(mock.patch("circuits.runtime.cuda_graphs.capture_graph", gpu.capture_graph))
            stack.enter_context(mock.patch.object(FakeGraph, "replay", replay_as_one_call))
        with circuits.settings(progress=False), gpu, counter:
            search(gpu.move_model(model), task)
    return counter.call_count, gpu.sync_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    schedules = (False, True) if "gpu_schedule" in signature(circuits.settings).parameters else (False,)
    with tempfile.TemporaryDirectory() as model_directory:
        save_model(model_directory)
        print_header("Search", "Schedule", "Operator calls", "Host synchronisations")
        for name in arguments.searches:
            for uses_gpu_schedule in schedules:
                counts = count_operators(SEARCHES[name], model_directory, uses_gpu_schedule)
                print_row(name, "GPU" if uses_gpu_schedule else "default", *(f"{count:,}" for count in counts))


if __name__ == "__main__":
    main()
