"""Train sparse models on text alone at several densities, and measure size ratios on all built-in tasks.

python benchmarks/sparse_densities.py train DIRECTORY [--densities 0.04 0.02 0.01] [--control] [--recipe NAME]
python benchmarks/sparse_densities.py score TEXT_FILE MODEL... [--tasks ioi facts] [--pairs 128] [--figure FILE.html]

`train` saves one model for each density, each continued from the one before. `circuits compare gpt2 DIRECTORY/*` draws
the same series. In `score`, a cell is GPT-2's head count over the model's, its 95% interval, and the gap kept.
"""

import argparse
from pathlib import Path

from timing import print_header, print_row

import circuits
from circuits.prompts.corpus import tokenize_windows
from circuits.sparse.training_config import TrainingConfig
from circuits.sparse.training_data import sample_corpus

TASKS = ("greater_than", "facts", "agreement", "copy", "ioi", "ioi_long", "docstring")
SHARED_SETTINGS = {"penalty": "heads", "rank": 64, "ramp_width": 1.0}
RECIPES = {
    "text": {"batch_size": 128},
    "pairs": {"batch_size": 32, "mined_pairs": 48},
    "effects": {"batch_size": 32, "mined_pairs": 48, "effect_penalty": 0.15},
}
TASK_SEED, SCORED_WINDOW_COUNT = 7, 128


def train_series(dense, arguments):
    settings = SHARED_SETTINGS | RECIPES[arguments.recipe] | {"steps": arguments.steps}
    model = None
    text = sample_corpus(dense, arguments.tokens, TrainingConfig(**settings))
    for density in arguments.densities:
        gate = None if arguments.control else "ramp"
        model = circuits.sparsify(dense, text, target_density=density, gate=gate, start=model, **settings)
        circuits.save_model(model, arguments.directory / f"{arguments.recipe}-{gate}-{density}")


def format_cell(panel, label):
    kept_gap = f"{panel.kept_gap(label):.0%}"
    if panel.withheld(label):
        return f"none; {kept_gap}"
    return "{:.2f} ({:.2f} to {:.2f}); ".format(*panel.multiplier(label)) + kept_gap


def score_models(dense, arguments):
    """Print each model's density and KL on the last quarter of the text, and its size ratio on each task."""
    models = {Path(name).name: circuits.load_model(name, base=dense) for name in arguments.models}
    windows = tokenize_windows(dense, arguments.text, 64, 10**7).tensor_split(4)[-1]
    windows = windows[:: -(-len(windows) // SCORED_WINDOW_COUNT)]
    reports = [circuits.sparsity(model, windows, reference=dense) for model in models.values()]
    print_header("", "GPT-2", *models)
    print_row("Open edges", "100%", *(f"{report.density:.2%}" for report in reports))
    print_row(
        "Active heads at a token",
        dense.cfg.n_layers * dense.cfg.n_heads,
        *(f"{report.active_heads_by_token.mean():.0f}" for report in reports),
    )
    print_row("KL", 0, *(f"{report.divergence:.3f}" for report in reports))
    tasks = [getattr(circuits.tasks, name)(dense, arguments.pairs, seed=TASK_SEED) for name in arguments.tasks]
    comparison = circuits.compare({"GPT-2": dense, **models}, tasks)
    for panel in comparison.panels:
        print_row(panel.task, f"{panel.size('GPT-2'):.1f} heads", *(format_cell(panel, label) for label in models))
    if arguments.figure:
        comparison.plot_series().write_html(arguments.figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    train, score = commands.add_parser("train"), commands.add_parser("score")
    train.set_defaults(run=train_series)
    train.add_argument("directory", type=Path)
    train.add_argument("--densities", type=float, nargs="+", default=[0.04, 0.02, 0.01])
    train.add_argument("--recipe", choices=RECIPES, default="pairs")
    train.add_argument("--control", action="store_true", help="leave every gate open")
    train.add_argument("--steps", type=int, default=1000, help="for each density")
    train.add_argument("--tokens", type=int, default=4_000_000, help="to sample")
    score.set_defaults(run=score_models)
    score.add_argument("text", type=Path)
    score.add_argument("models", nargs="+")
    score.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    score.add_argument("--pairs", type=int, default=128)
    score.add_argument("--figure", type=Path)
    arguments = parser.parse_args()
    arguments.run(circuits.load_model("gpt2"), arguments)


if __name__ == "__main__":
    main()
