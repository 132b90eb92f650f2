"""Measure size ratios between dense and sparse circuits, on templates that `gpt2-sparse-tasks` did not rehearse.

python benchmarks/sparse_ratios.py samples [--models NAME...]   # five disjoint samples of IOI
python benchmarks/sparse_ratios.py paper [--models NAME...]     # the paper's four rows
python benchmarks/sparse_ratios.py permuted                     # GPT-2 against itself, with its heads permuted
python benchmarks/sparse_ratios.py rehearse ioi copy facts      # `sparsify(rehearse=)` at its defaults
"""

import argparse
import time
from importlib.resources import files

import torch
import transformers
from timing import print_header, print_row

import circuits
from circuits import tasks
from circuits.io.storage import read_bundle
from circuits.models.bridges import build_bridge

TASKS = ("greater_than", "ioi", "docstring", "ioi_long")


def build_held_out_task(dense, name, n, seed):
    """Return `n` pairs of the built-in task `name`, from templates that were not rehearsed."""
    card, _ = read_bundle(str(files("circuits.sparse") / "gpt2-sparse-tasks.safetensors"), "sparse model")
    rehearsed_templates = card["rehearsed"].get(name, ())
    candidates = getattr(tasks, name)(dense, 4 * n, seed=seed)
    return candidates.select([pair.template not in rehearsed_templates for pair in candidates])[:n]


def format_size_ratio(panel, model):
    return panel.withheld(model) or "{:.2f} ({:.2f} to {:.2f})".format(*panel.multiplier(model))


def compare_samples(dense, models, arguments):
    pool = build_held_out_task(dense, "ioi", 5 * arguments.pairs, seed=1)
    print_header("Sample", "GPT-2's size, and at an error of 0.1", *(f"{name}: sizes and ratio" for name in models))
    for index in range(arguments.samples):
        sample = pool[index * arguments.pairs : (index + 1) * arguments.pairs]
        (panel,) = circuits.compare({"gpt2": dense, **models}, sample, seed=index).panels
        sizes = {
            name: f"{splits.compute_mean_size():.1f}, {splits.compute_mean_size([0.1]):.1f}"
            for name, splits in panel.splits.items()
        }
        print_row(index, sizes["gpt2"], *(f"{sizes[name]}; {format_size_ratio(panel, name)}" for name in models))


def compare_by_paper_protocol(dense, models, arguments):
    print_header("Level", "Ranking", "Task", "GPT-2's size", *models)
    for level in ("head", "edge"):
        for ranking, n in (("task", arguments.pairs // 2), ("prompt", arguments.pairs // 8)):
            for name in arguments.names or TASKS:
                settings = {"level": level, "ranking": ranking, "method": "patching"}
                (panel,) = circuits.compare(
                    {"gpt2": dense, **models}, build_held_out_task(dense, name, n, 2), **settings
                ).panels
                cells = (f"{panel.size(model)}: {format_size_ratio(panel, model)}" for model in models)
                print_row(level, ranking, name, panel.size("gpt2"), *cells)


def compare_permuted_heads(dense, models, arguments):
    copy = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    generator = torch.Generator().manual_seed(0)
    for attention in (block.attn for block in copy.transformer.h):
        order = torch.randperm(12, generator=generator)
        for weight in (attention.c_attn.weight, attention.c_attn.bias):
            weight.data = weight.data.unflatten(-1, (3, 12, 64))[..., order, :].flatten(-3)
        attention.c_proj.weight.data = attention.c_proj.weight.data.view(12, 64, -1)[order].flatten(0, 1)
    model_pair = {"gpt2": dense, "permuted": build_bridge(copy, "permuted", dense.tokenizer)}
    print(circuits.compare(model_pair, build_held_out_task(dense, "ioi", arguments.pairs, seed=1)))


def compare_after_rehearsal(dense, models, arguments):
    print_header("Task", "Minutes", "KL", "Retained gap", "Sizes", "Size ratio")
    for name in arguments.names:
        start = time.perf_counter()
        task = getattr(tasks, name)(dense, 256)
        sparse = circuits.sparsify(dense, rehearse=task)
        minutes = (time.perf_counter() - start) / 60
        (panel,) = circuits.compare({"gpt2": dense, "sparse": sparse}, task[: 2 * arguments.pairs]).panels
        divergence = sparse.sparse_card.held_out["divergence"]
        gap_ratio = panel.kept_gap("sparse")
        sizes = f"{panel.size('gpt2'):.1f} and {panel.size('sparse'):.1f}"
        print_row(
            name, f"{minutes:.1f}", f"{divergence:.3f}", f"{gap_ratio:.0%}", sizes, format_size_ratio(panel, "sparse")
        )


def main():
    tables = {
        "samples": compare_samples,
        "paper": compare_by_paper_protocol,
        "permuted": compare_permuted_heads,
        "rehearse": compare_after_rehearsal,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("names", nargs="*", metavar="TASK")
    parser.add_argument("--models", nargs="*", default=["gpt2-sparse", "gpt2-sparse-tasks"])
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--samples", type=int, default=5)
    arguments = parser.parse_args()
    with circuits.settings(progress=False):
        models = {name: circuits.load_model(name) for name in arguments.models}
        tables[arguments.table](circuits.load_model("gpt2"), models, arguments)


if __name__ == "__main__":
    main()
