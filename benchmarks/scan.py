"""Time `scan_text` on a middle-layer head beside a plain hook loop, and measure its memory on ten times the text.

    python benchmarks/scan.py [--text FILE] [--tokens 12000] [--head 6.9] [--memory-tokens 10000]

The hook loop runs TransformerLens on the same windows in batches of 16. It then reruns the hits and as many random
tokens, intact and ablated, which `scan_text` also does. Both times include tokenisation, and exclude the one-off
validation of a newly loaded model. Memory is measured in new processes, for a head in layer 0 of the model.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import torch
from timing import print_hardware, print_header, print_row, synchronize

import circuits

CONTEXT = 64
HIT_COUNT = 20
PEER_BATCH_SIZE = 16
DEFAULT_TEXT = Path(__file__).parents[1] / "docs"


def read_text(path):
    return "\n".join(file.read_text() for file in (sorted(path.glob("*.md")) if path.is_dir() else [path]))


@torch.no_grad()
def scan_with_hooks(model, text, layer, head, token_count):
    """Return the hits' output norms and loss changes, and the seconds of the scanning loop alone."""
    start = time.perf_counter()
    ids = torch.tensor(model.tokenizer.encode(text[: 10 * token_count], add_special_tokens=False, verbose=False))
    rows = ids[: token_count + 1].unfold(0, CONTEXT, CONTEXT - 1)  # each row ends with the next row's first token
    rows = torch.cat([torch.full((len(rows), 1), model.tokenizer.bos_token_id), rows], 1).to(model.cfg.device)
    hook_name = f"blocks.{layer}.attn.hook_z"
    output_weight = model.blocks[layer].attn.W_O[head]
    z_batches = []
    for batch in rows[:, :-1].split(PEER_BATCH_SIZE):
        model.run_with_hooks(batch, fwd_hooks=[(hook_name, lambda z, hook: z_batches.append(z[:, 1:, head]))])
    z = torch.cat(z_batches)
    top = (z @ output_weight).norm(dim=-1).flatten().topk(HIT_COUNT)
    synchronize()
    scan_seconds = time.perf_counter() - start

    random_indices = torch.randperm(token_count, generator=torch.Generator().manual_seed(0))[:HIT_COUNT]
    loss_changes = []
    for indices in torch.cat([top.indices.cpu(), random_indices]).split(PEER_BATCH_SIZE):
        batch, positions = rows[indices // (CONTEXT - 1)], indices % (CONTEXT - 1) + 1
        batch_indices = torch.arange(len(batch))

        def ablate_head(value, hook, batch_indices=batch_indices, positions=positions):
            value[batch_indices, positions, head] = z.mean((0, 1))
            return value

        intact, ablated = (
            model.run_with_hooks(batch[:, :-1], fwd_hooks=hooks)[batch_indices, positions].log_softmax(-1)
            for hooks in ([], [(hook_name, ablate_head)])
        )
        loss_changes.append((intact - ablated)[batch_indices, batch[batch_indices, positions + 1]])
    return top.values.cpu(), torch.cat(loss_changes)[:HIT_COUNT].cpu(), scan_seconds


def benchmark_speed(model_name, text, head_name, token_count):
    model = circuits.load_model(model_name)
    print_hardware(model.cfg.device)
    token_count -= token_count % (CONTEXT - 1)
    circuits.scan_text(model, text, head_name, k=1, tokens=CONTEXT)  # validates the model
    start = time.perf_counter()
    scan = circuits.scan_text(model, text, head_name, k=HIT_COUNT, tokens=token_count)
    our_seconds = time.perf_counter() - start
    start = time.perf_counter()
    layer, head = scan.component.layer, scan.component.index
    norms, loss_changes, loop_seconds = scan_with_hooks(model, text, layer, head, token_count)
    peer_seconds = time.perf_counter() - start
    differences = scan.examples[["activation", "loss_change"]] - torch.stack([norms, loss_changes], 1).numpy()
    print_header("Head", "Tokens", "Ours (s)", "Hook loop (s)", "Ratio", "Ratio without its ablations", "Difference")
    print_row(
        *(scan.component, f"{scan.token_count:,}", f"{our_seconds:.1f}", f"{peer_seconds:.1f}"),
        *(f"{peer_seconds / our_seconds:.1f}x", f"{loop_seconds / our_seconds:.1f}x"),
        f"{differences.abs().max(axis=None):.0e}",
    )


def benchmark_memory(model_name, text, token_count):
    """Print the peak resident memory of new processes that scan a file of about `token_count` and 10 times as many."""
    print_header("File (kB)", "Tokens", "Peak memory (MB)")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "corpus.txt")
        for scale in (1, 10):
            path.write_text((text * (1 + 4 * token_count // len(text)))[: 4 * token_count] * scale)
            command = [sys.executable, __file__, "--model", model_name, "--measure-memory", "--text", path]
            subprocess.run(command, check=True)


def print_peak_memory(model_name, path):
    scan = circuits.scan_text(circuits.load_model(model_name, device="cpu"), path, "0.1")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_row(f"{path.stat().st_size / 1e3:,.0f}", f"{scan.token_count:,}", f"{peak_bytes / 1e6:,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--text", type=Path, default=DEFAULT_TEXT, help="a text file; the default is the documentation")
    parser.add_argument("--head", default="6.9")
    parser.add_argument("--tokens", type=int, default=12_000, help="0 skips the timing")
    parser.add_argument("--memory-tokens", type=int, default=10_000, help="0 skips the memory measurement")
    parser.add_argument("--measure-memory", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure_memory:
        print_peak_memory(arguments.model, arguments.text)
        return
    text = read_text(arguments.text)
    if arguments.tokens:
        benchmark_speed(arguments.model, text, arguments.head, arguments.tokens)
        print()
    if arguments.memory_tokens:
        benchmark_memory(arguments.model, text, arguments.memory_tokens)


if __name__ == "__main__":
    with circuits.settings(progress=False):
        main()
