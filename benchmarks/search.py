"""Report the size and the held-out scores of the circuits that `find_circuit` finds on 128 pairs.

python benchmarks/search.py gpt2 ioi --level edge --seeds 10 11 12 --baseline
"""

import argparse

from timing import print_header, print_row

import circuits


def score_baseline(model, task, level, size, seed):
    """Return the explained effect of EAP-IG's top `size` members, on the same training and test pairs."""
    training_task, _, test_task = task.split(seed=seed)
    effects = circuits.attribute(model, training_task, level, mib=True)
    return circuits.explained_effect(model, test_task, effects, sizes=[size]).to_frame()["explained"][size]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("task")
    parser.add_argument("--level", default="head")
    parser.add_argument("--by-position", action="store_true")
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--baseline", action="store_true", help="also score the EAP-IG ranking at each circuit's size")
    arguments = parser.parse_args()
    model = circuits.load_model(arguments.model)
    settings = {"by_position": arguments.by_position, "max_error": arguments.max_error}
    print_header("Seed", "Size", "Explained (95%)", "Error", "EAP-IG at that size")
    for seed in arguments.seeds:
        task = getattr(circuits.tasks, arguments.task)(model, 128, seed=seed)
        circuit = circuits.find_circuit(model, task, arguments.level, seed=seed, **settings)
        score = circuit.faithfulness
        baseline = (
            f"{score_baseline(model, task, arguments.level, len(circuit), seed):.2f}" if arguments.baseline else ""
        )
        explained = f"{score.explained:.2f} ({score.low:.2f} to {score.high:.2f})"
        print_row(seed, len(circuit), explained, f"{score.error:.2f}", baseline)


if __name__ == "__main__":
    main()
