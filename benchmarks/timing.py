"""Timing and Markdown output that the benchmarks share."""

import itertools
import platform
import statistics
import time
from importlib.metadata import version

import torch

IOI_TEMPLATE = "When {A} and {B} went to the {place}, {S} gave the {thing} to"  # 15 tokens, of which S is token 10
_task_counter = itertools.count()


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def time_call(call, max_repeats=3, timeout=2.0):
    """Return the median seconds of `call()` and its last result. No repeat starts after `timeout` seconds."""
    durations = []
    while len(durations) < max_repeats and sum(durations) < timeout:
        start = time.perf_counter()
        result = call()
        synchronize()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations), result


def rename_task(task):
    """Return `task` under a unique name, so that a call cannot reuse cached activations."""
    return task.replace(name=f"{task.name} {next(_task_counter)}")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def measure_matmul_gflops(device="cpu"):
    """Return the GFLOP/s of one large float32 matrix multiplication by torch's default kernel."""
    inputs = torch.randn(1024, 768, device=device)
    weight = torch.randn(3072, 768, device=device)
    duration, _ = time_call(lambda: torch.nn.functional.linear(inputs, weight), max_repeats=30)
    return 2 * inputs.numel() * len(weight) / duration / 1e9


def print_hardware(device="cpu"):
    """Print the device, the library versions and the current matmul rate, which varies on a shared machine."""
    if str(device).startswith("cuda"):
        name = torch.cuda.get_device_name()
    else:
        name = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    print(f"{name}, torch {version('torch')}, TransformerLens {version('transformer-lens')}")
    print(f"A large matrix multiplication runs at {measure_matmul_gflops(device):.0f} GFLOP/s.\n")
