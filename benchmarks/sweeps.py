"""Time patching sweeps on 16 IOI pairs, beside TransformerLens in the same run.

    python benchmarks/sweeps.py [--peer-timeout 5] [--only PATTERN]

Our times include tokenisation and both base runs. They exclude the one-off validation of a newly loaded model.
"""

import argparse
import os
import re
from dataclasses import dataclass, field
from functools import cache

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
from timing import IOI_TEMPLATE, print_hardware, print_header, print_row, rename_task, time_call
from transformer_lens_peer import TransformerLensPeer

import circuits
from circuits import tasks

NAME_MOVERS = [(9, 9), (9, 6), (10, 0)]


@dataclass(frozen=True)
class Sweep:
    """Arguments of `patch`, or of `patch_paths` into the queries of `receivers` (the logits if it is empty)."""

    arguments: dict = field(default_factory=dict)
    receivers: list | None = None
    model_name: str = "gpt2"
    corruption: str = "third"


SWEEPS = {
    "Heads": Sweep(),
    "Heads, prompts differing from the first name": Sweep(corruption="abc"),
    "Values": Sweep({"site": "v"}),
    "MLPs": Sweep({"site": "mlp"}),
    "Residual stream by position": Sweep({"site": "resid", "by_position": "tokens"}),
    "Paths to the logits": Sweep(receivers=[]),
    "Paths to the name movers' queries": Sweep(receivers=NAME_MOVERS),
    "Heads, Pythia-70m": Sweep(model_name="EleutherAI/pythia-70m"),
    "Heads, SmolLM2-135M": Sweep(model_name="HuggingFaceTB/SmolLM2-135M-Instruct"),
}


def benchmark_sweep(model, sweep, peer_timeout):
    """Return one table row: the component count, both times, their ratio and the largest difference in effects."""
    task = tasks.ioi(model, 16, templates=IOI_TEMPLATE, corruption=sweep.corruption)
    circuits.summarize(model, task)  # validates the model
    peer = TransformerLensPeer(model, task)
    if sweep.receivers is None:
        our_seconds, effects = time_call(lambda: circuits.patch(model, rename_task(task), **sweep.arguments))
        peer_sweep = peer.build_sweep(sweep.arguments.get("site", "head"))
    else:
        receivers = [f"a{layer}.h{head}<q>" for layer, head in sweep.receivers] or "logits"
        our_seconds, effects = time_call(
            lambda: circuits.patch_paths(model, rename_task(task), receivers, direction="denoise")
        )
        peer_sweep = peer.build_path_sweep(sweep.receivers)
    peer_seconds, peer_effects = peer.time_sweep(peer_sweep, len(effects), peer_timeout)
    difference = np.abs(peer_effects - effects.values[: len(peer_effects)]).max()
    extrapolation_mark = "*" if len(peer_effects) < len(effects) else ""
    return (
        len(effects),
        f"{our_seconds:.2f}",
        f"{peer_seconds:,.1f}{extrapolation_mark}",
        f"{peer_seconds / our_seconds:.1f}",
        f"{difference:.0e}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-timeout", type=float, default=5, help="seconds after which the peer is extrapolated")
    parser.add_argument("--only", default="", help="run the rows whose label matches this pattern")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    load_model = cache(lambda name: circuits.load_model(name, device=arguments.device))
    print_hardware(arguments.device)
    print_header("Sweep", "Components", "Ours (s)", "TransformerLens (s)", "Ratio", "Largest difference")
    for label, sweep in SWEEPS.items():
        if re.search(arguments.only, label):
            print_row(label, *benchmark_sweep(load_model(sweep.model_name), sweep, arguments.peer_timeout))
    print("\n* Extrapolated from the components that ran before the timeout.")


if __name__ == "__main__":
    with circuits.settings(progress=False):
        main()
