"""Time edge attribution and circuit scoring on 16 IOI pairs, beside auto-circuit with its prefix cache enabled.

python -m venv .venv-peer
.venv-peer/bin/pip install auto-circuit "transformer-lens==2.18.*" "pyarrow<20" "datasets<4"
python benchmarks/edges.py .venv-peer/bin/python
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import IOI_TEMPLATE, print_hardware, print_header, print_row, rename_task, time_call

import circuits
from circuits import tasks

LABELS = ("Attribution, 1 step", "Attribution, 5 steps", "Scoring 100 edges, base runs cached")


def time_peer(peer_python, task):
    """Return auto-circuit's seconds for each of `LABELS`, measured in the interpreter `peer_python`."""
    prompts = [
        {"clean": pair.clean, "corrupt": pair.corrupt, "answers": [pair.answer], "wrong_answers": [pair.wrong]}
        for pair in task
    ]
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "ioi.json"
        path.write_text(json.dumps({"prompts": prompts}))
        command = [peer_python, Path(__file__).with_name("auto_circuit_peer.py"), path]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def benchmark_edges(model, peer_python):
    """Print a table of our times on the GPT-2 `model`, and of auto-circuit's in the interpreter `peer_python`."""
    task = tasks.ioi(model, 16, templates=IOI_TEMPLATE)
    peer_seconds = time_peer(peer_python, task)
    circuit = circuits.Circuit(circuits.attribute(model, task).top(100).index)
    our_seconds = [
        time_call(lambda steps=steps: circuits.attribute(model, rename_task(task), steps=steps))[0] for steps in (1, 5)
    ]
    circuits.evaluate(model, task, circuit)
    our_seconds.append(time_call(lambda: circuits.evaluate(model, task, circuit), max_repeats=9)[0])
    print_header("Work", "Ours (s)", "auto-circuit (s)", "Ratio")
    for label, ours, peer in zip(LABELS, our_seconds, peer_seconds, strict=True):
        print_row(label, f"{ours:.3f}", f"{peer:.2f}", f"{peer / ours:.1f}")


def main():
    model = circuits.load_model("gpt2")
    print_hardware(next(model.parameters()).device)
    benchmark_edges(model, sys.argv[1])


if __name__ == "__main__":
    main()
