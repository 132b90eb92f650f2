"""Print the model cards' tables: density, loss and KL on up to 255 windows of each text, and each task's gap.

python benchmarks/sparse_card.py FILE... [--models gpt2-sparse gpt2-sparse-tasks]
"""

import argparse
from pathlib import Path

from sparse_ratios import TASKS, build_held_out_task
from timing import print_header, print_row

import circuits
from circuits.prompts.corpus import tokenize_windows


def format_with_standard_error(values):
    return f"{values.mean():.3f} ({values.std() / len(values) ** 0.5:.3f})"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="+", type=Path)
parser.add_argument("--models", nargs="+", default=["gpt2-sparse", "gpt2-sparse-tasks"])
arguments = parser.parse_args()
dense = circuits.load_model("gpt2")
models = {name: circuits.load_model(name) for name in arguments.models}
print_header("Model", "Text", "Open edges", "Loss increase (standard error)", "KL (standard error)")
for path in arguments.files:
    windows = tokenize_windows(dense, path, 64, 10**7)
    for name, model in models.items():
        sparsity = circuits.sparsity(model, windows[:: -(-len(windows) // 255)], reference=dense)
        print_row(
            name,
            path.name,
            f"{sparsity.density:.2%}",
            format_with_standard_error(sparsity.loss_increases),
            format_with_standard_error(sparsity.divergences),
        )
print()
print_header("Gap kept on unrehearsed templates", *models)
for name in TASKS:
    task = build_held_out_task(dense, name, 96, seed=1)
    gap = circuits.summarize(dense, task).gap
    print_row(name, *(f"{circuits.summarize(model, task).gap / gap:.0%}" for model in models.values()))
