"""Split IOI's head effects between the top heads and all others, in dense and sparse models.

python benchmarks/sparse_ioi.py [MODEL...] [--pairs 48]

Effects are exact, by noising each head. The last column repeats the tail's effect to first order, with gradients
through the gates and without, which shows how much of it the gates' slopes cause.
"""

import argparse
from unittest.mock import patch

import numpy as np
from timing import print_header, print_row

import circuits
from circuits.nn.attention_gate import AttentionGate

TOP_COUNT = 15


def sum_effects(per_prompt, indices):
    """Return the sum, over the heads at `indices`, of the mean absolute per-prompt effect."""
    return np.abs(per_prompt[indices]).mean(1).sum()


def estimate_tail(model, task, tail_indices):
    circuits.clear_cache()
    effects = circuits.attribute(model, task, "head", steps=1)
    return sum_effects(effects.per_prompt.reshape(-1, len(task)), tail_indices)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["gpt2", "gpt2-sparse"], metavar="MODEL")
    parser.add_argument("--pairs", type=int, default=48)
    arguments = parser.parse_args()
    compute_margin = AttentionGate.compute_margin
    columns = (
        f"Top {TOP_COUNT}: effect",
        "Negative",
        "Tail: effect",
        "Heads above 0.01",
        "Tail: gates differentiable, frozen",
    )
    print_header("Model", "Gap", *columns)
    for name in arguments.models:
        model = circuits.load_model(name)
        task = circuits.tasks.ioi(model, arguments.pairs, seed=100)
        per_prompt = circuits.patch(model, task, direction="noise").per_prompt.reshape(-1, len(task))
        magnitudes = np.abs(per_prompt).mean(1)
        top_indices, tail_indices = np.split(np.argsort(-magnitudes), [TOP_COUNT])
        differentiable = estimate_tail(model, task, tail_indices)
        with patch.object(AttentionGate, "compute_margin", lambda *inputs: compute_margin(*inputs).detach()):
            frozen = estimate_tail(model, task, tail_indices)
        print_row(
            name,
            f"{circuits.summarize(model, task).gap:.2f}",
            f"{sum_effects(per_prompt, top_indices):.2f}",
            f"{per_prompt[top_indices].mean(1).clip(max=0).sum():.2f}",
            f"{sum_effects(per_prompt, tail_indices):.2f}",
            (magnitudes > 0.01).sum(),
            f"{differentiable:.2f}, {frozen:.2f}",
        )


if __name__ == "__main__":
    with circuits.settings(progress=False):
        main()
