"""Time the main calls on a CUDA GPU, with the fraction of the time that it is busy. The 8B shape needs 60 GB.

python benchmarks/gpu_check.py [calls] [sweeps] [8b] [--model gpt2] [--edge-peer PYTHON]

It uses public calls alone, so with an older checkout on PYTHONPATH it times that release. Each call gets a renamed
task, so that no base run is reused, and runs with `gpu_schedule=True`.
`--edge-peer` is the interpreter of an environment with auto-circuit, as edges.py describes.
Reading the busy fraction needs the package nvidia-ml-py.
"""

import argparse
import inspect
import os
import statistics
import threading
import time
import warnings

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import torch
import transformers
from batched_peer import BatchedSweep
from edges import benchmark_edges
from timing import print_hardware, print_header, print_row, rename_task, synchronize, time_call

import circuits
from circuits import tasks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LLAMA_8B = transformers.LlamaConfig(
    hidden_size=4096, intermediate_size=14_336, num_attention_heads=32, num_key_value_heads=8, vocab_size=128_256
)
SAMPLE_INTERVAL = 0.05  # seconds between readings of the driver's utilisation
MIN_DURATION = 1.5  # seconds for which a call is repeated, since the driver averages over a part of a second


def profile_call(call, max_repeats=3):
    """Return the seconds of the first call, and the median seconds and mean GPU utilisation of later calls."""
    first, _ = time_call(call, max_repeats=1)
    readings = []
    stopped = threading.Event()

    def read_utilisation():
        while DEVICE == "cuda" and not stopped.wait(SAMPLE_INTERVAL):
            readings.append(torch.cuda.utilization())

    reader = threading.Thread(target=read_utilisation, daemon=True)
    reader.start()
    times = []
    while sum(times) < MIN_DURATION or (len(times) < max_repeats and sum(times) < 3 * MIN_DURATION):
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
    stopped.set()
    return first, statistics.median(times), statistics.mean(readings or [0])


def print_calls(calls):
    print_header("Call", "First call (s)", "Later calls (s)", "Busy")
    for name, call in calls.items():
        first, later, busy = profile_call(call)
        print_row(name, f"{first:.3f}", f"{later:.3f}", f"{busy:.0f}%")


def benchmark_calls(name):
    model, model_copy = (circuits.load_model(name, device=DEVICE) for _ in range(2))
    small, large = tasks.ioi(model, 16), tasks.ioi(model, 128)
    ids = torch.zeros(16, 15, dtype=torch.long, device=DEVICE)
    print_calls(
        {
            "One TransformerLens pass, 16 prompts": torch.no_grad()(lambda: model(ids)),
            "`summarize`, 16 pairs": lambda: circuits.summarize(model, rename_task(small)),
            "`patch_paths`, 16 pairs": lambda: circuits.patch_paths(model, rename_task(small), "logits"),
            "`attribute`, edges, 16 pairs": lambda: circuits.attribute(model, rename_task(small)),
            "`find_circuit`, heads, 128 pairs": lambda: circuits.find_circuit(model, rename_task(large)),
            "`find_circuit`, edges, 128 pairs": lambda: circuits.find_circuit(model, rename_task(large), "edge"),
            "`compare`, two models, 128 pairs": lambda: circuits.compare(
                {"a": model, "b": model_copy}, rename_task(large)
            ),
        }
    )


@torch.no_grad()
def build_random_prompts(module, pair_count):
    """Return pairs of 15 tokens that differ at token 10, as in IOI, and the answers with the largest logit gap."""
    clean = torch.randint(1000, 20_000, (pair_count, 15), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    corrupt = clean + (torch.arange(15, device=DEVICE) == 10)
    clean_logits, corrupt_logits = (module(ids, logits_to_keep=1).logits[:, 0].float() for ids in (clean, corrupt))
    differences = clean_logits - corrupt_logits
    return clean, corrupt, torch.stack([differences.argmax(1), differences.argmin(1)], 1)


def build_task(clean, corrupt, answers):
    rows = zip(clean.tolist(), corrupt.tolist(), *answers.T.tolist(), strict=True)
    return circuits.Task([circuits.PromptPair(*values) for values in rows])


def benchmark_sweeps(label, module, pair_counts):
    """Print a row for each of `pair_counts`, and return the bridged model with a task of 32 pairs."""
    prompts = {count: build_random_prompts(module, count) for count in (*pair_counts, 32)}
    peer_runs = {count: BatchedSweep(module, *prompts[count]).time_fastest() for count in pair_counts}
    model = circuits.load_model(module, device=DEVICE)  # the bridge modifies `module`, so the peer runs first
    for count, (peer_seconds, peer_effects) in peer_runs.items():
        task = build_task(*prompts[count])
        circuits.patch(model, task[:4], layers=-1)  # validates the model
        our_seconds, effects = time_call(
            lambda task=task: circuits.patch(model, rename_task(task)), max_repeats=9, timeout=3
        )
        difference = np.abs(effects.values[: len(peer_effects)] - peer_effects).max()
        figures = f"{our_seconds:.3f}", f"{peer_seconds:.3f}", f"{peer_seconds / our_seconds:.1f}", f"{difference:.0e}"
        print_row(label, count, *figures, effects.provenance.engine)
    return model, build_task(*prompts[32])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["calls", "sweeps", "8b"])
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--pairs", type=int, nargs="*", default=[16, 256], help="for the sweeps")
    parser.add_argument("--edge-peer", metavar="PYTHON")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print_hardware(DEVICE)
    if "calls" in arguments.parts:
        benchmark_calls(arguments.model)
    if arguments.edge_peer:
        benchmark_edges(circuits.load_model(arguments.model, device=DEVICE), arguments.edge_peer)
    print_header("Head sweep", "Pairs", "Ours (s)", "Batched hooks (s)", "Ratio", "Largest difference", "Engine")
    for dtype in ("float32", "bfloat16") if "sweeps" in arguments.parts else ():
        module = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(DEVICE)
        benchmark_sweeps(f"GPT-2, {dtype}", module, arguments.pairs)
    if "8b" in arguments.parts:
        circuits.clear_cache()
        torch.manual_seed(0)
        with torch.device(DEVICE):
            module = transformers.AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16).eval()
        model, task = benchmark_sweeps("8B shape, bfloat16", module, arguments.pairs)
        print_calls(
            {
                "8B shape, `attribute`, edges, 16 pairs": lambda: circuits.attribute(model, rename_task(task[:16])),
                "8B shape, `learn_ranking`, 32 pairs": lambda: circuits.learn_ranking(model, rename_task(task)),
            }
        )


if __name__ == "__main__":
    has_schedule = "gpu_schedule" in inspect.signature(circuits.settings).parameters
    with circuits.settings(**{"gpu_schedule": True} if has_schedule else {}):
        main()
