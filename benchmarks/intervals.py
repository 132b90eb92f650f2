"""Measure the coverage of the 95% interval of a test_indices-out score, on GPT-2.

python benchmarks/intervals.py [--pairs 1200] [--draws 1000]

1. Score one fixed circuit on a large pool of pairs.
2. Sample templates from the pool with replacement, and then pairs of those templates. A repeated template counts as a
   new one, since the pool stands for a population.
3. Split the sample as `find_circuit` does, and test whether the test set's interval contains the pool's score.
"""

import argparse

import numpy as np
from timing import print_header, print_row

import circuits
from circuits import PromptPair, tasks
from circuits.prompts.clusters import Clusters
from circuits.prompts.splits import split_indices
from circuits.results.statistics import compute_ratio_interval

IOI = "a9.h9 a9.h6 a10.h0 a8.h6 a8.h10 a7.h9 a7.h3 a5.h5 a5.h9 a6.h9 a3.h0"


def is_covered(changes, gaps, by_template, templates, n, rng):
    sampled_templates = rng.integers(len(by_template), size=templates)
    template_indices = np.arange(n) % templates
    pair_indices = np.array([rng.choice(by_template[sampled_templates[template]]) for template in template_indices])
    dummy_pairs = [PromptPair([i, 0], [i, 1], 0, 1, template=str(t)) for i, t in enumerate(template_indices)]
    split = split_indices(dummy_pairs, (0.4, 0.35, 0.25), int(rng.integers(2**31)))
    test_indices = split.partitions[-1]
    clusters = Clusters.from_prompts(
        [(i, -1 - i) for i in test_indices], [str(template_indices[i]) for i in test_indices]
    )
    bounds = compute_ratio_interval(
        changes[pair_indices[test_indices]][None],
        gaps[pair_indices[test_indices]],
        0,
        clusters.with_template_resampling(split.has_held_out_templates),
    )
    return bounds[0, 0] <= changes.mean() / gaps.mean() <= bounds[1, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1200)
    parser.add_argument("--draws", type=int, default=1000)
    arguments = parser.parse_args()
    model = circuits.load_model("gpt2")
    print_header("Task", "Templates", "Explained, by template", "Covered at 128 pairs", "At 400")
    for name, circuit, template_counts in (("ioi", IOI.split(), [5]), ("greater_than", tasks.GREATER_THAN_CIRCUIT, [])):
        pool = getattr(tasks, name)(model, arguments.pairs)
        if name == "greater_than":
            circuit = [member for role in circuit.values() for member in role if member.startswith("a")]
        faithfulness = circuits.evaluate(model, pool, circuit)
        masks = faithfulness.provenance.clusters.get_template_masks()
        explained = faithfulness.by_template()["explained"]
        scores = (
            faithfulness.circuit - faithfulness.empty,
            faithfulness.full - faithfulness.empty,
            [np.flatnonzero(m) for m in masks.values()],
        )
        for templates in (len(masks), *template_counts):
            rng = np.random.default_rng(0)
            coverages = [
                np.mean([is_covered(*scores, templates, n, rng) for _ in range(arguments.draws)]) for n in (128, 400)
            ]
            print_row(
                name, templates, f"{explained.min():.2f} to {explained.max():.2f}", *(f"{s:.1%}" for s in coverages)
            )


if __name__ == "__main__":
    main()
