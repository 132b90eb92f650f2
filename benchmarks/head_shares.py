"""Count the heads that carry 80% of an attribution graph in GPT-2 and its sparse versions, and verify each graph.

python benchmarks/head_shares.py RELATIONS_DIRECTORY [--max-nodes 512] [--models gpt2-sparse] [--output FILE]

The directory holds one JSON file per relation, with `prompt_templates` and `samples` of `subject` and `object`. Prompts
are drawn from the relations in turn, and a prompt is used if GPT-2 has the object's first token among its top five.
Each finished graph is appended to the output file, from which an interrupted run resumes. Records are keyed by the
model's weights, so a rerun after one model is replaced measures only that model.
"""

import argparse
import json
import random
import time
import warnings
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats
from timing import print_header, print_row

import circuits

MODELS = ("gpt2", "gpt2-sparse", "gpt2-sparse-tasks")
TOP_COUNT = 5


@torch.no_grad()
def select_prompts(directory, prompt_count):
    """Return `prompt_count` tuples of a relation, a prompt and a target id. A smaller count gives a prefix of them."""
    model = circuits.load_model("gpt2")
    candidates = []
    for path in sorted(directory.glob("*.json")):
        relation = json.loads(path.read_text())
        samples = random.Random(0).sample(relation["samples"], len(relation["samples"]))
        template = relation["prompt_templates"][0]
        candidates.append([(path.stem, template.format(item["subject"]), item["object"]) for item in samples])
    prompts = []
    for relation, prompt, answer in filter(None, chain.from_iterable(zip_longest(*candidates))):
        target_id = model.tokenizer.encode(f" {answer}", add_special_tokens=False)[0]
        if target_id in model(prompt)[0, -1].topk(TOP_COUNT).indices:
            prompts.append((relation, prompt, target_id))
        if len(prompts) == prompt_count:
            return prompts
    raise SystemExit(f"{directory} has {len(prompts)} prompts that GPT-2 answers, but --prompts is {prompt_count}.")


def count_heads_unsigned(graph):
    """Count the heads for 80% if absolute parts are summed, so that no contributions cancel."""
    adjacency = graph.adjacency
    is_cross = adjacency.crosses_tokens
    factors = adjacency.edge_influences[is_cross] / np.abs(adjacency.weights[is_cross])
    totals = np.sort(np.tensordot(factors, np.abs(adjacency.head_weights), 1), None)[::-1]
    return int((totals.cumsum() - totals < 0.8 * totals.sum()).sum())


def explain_prompt(model, prompt, target_id, max_nodes):
    with warnings.catch_warnings(action="ignore"), circuits.settings(progress=False):
        return circuits.explain_prediction(model, prompt, target_id, max_nodes=max_nodes)


def measure_graph(model, prompt, target_id, max_nodes):
    start = time.process_time()
    graph = explain_prompt(model, prompt, target_id, max_nodes).prune()
    with warnings.catch_warnings(action="ignore"), circuits.settings(progress=False):
        verification = graph.verify()
    return {
        "heads": graph.count_heads(0.8),
        "heads_unsigned": count_heads_unsigned(graph),
        "correlation": verification.correlation,
        "control_correlation": float(np.corrcoef(verification.predicted, verification.control_measured)[0, 1]),
        "scale": verification.scale,
        "control_ratio": verification.control_ratio,
        "passed": verification.passed,
        "correlation_all_units": verification.all_units.correlation,
        "scale_all_units": verification.all_units.scale,
        "passed_all_units": verification.all_units.passed,
        "probability": graph.probability,
        "cpu_seconds": time.process_time() - start,
    }


def read_records(path):
    """Return the records in `path`. A last line that an interruption left incomplete is removed from the file."""
    text = path.read_text() if path.exists() else ""
    if text and not text.endswith("\n"):
        path.write_text(text := text[: text.rfind("\n") + 1])
    return [json.loads(line) for line in text.splitlines()]


def format_mean(values, digits, transform=float):
    """Format `transform` of the mean of `values` and of its 95% t interval, with errors clustered by relation."""
    residual_sums = (values - values.mean()).groupby("relation").sum()
    standard_error = residual_sums.std() * len(residual_sums) ** 0.5 / len(values)
    half_width = stats.t.ppf(0.975, len(residual_sums) - 1) * standard_error
    mean, low, high = (transform(values.mean() + offset) for offset in (0, -half_width, half_width))
    return f"{mean:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def print_summary(frame):
    """Print one column per model. A ratio is the geometric mean over prompts of the first model's count to its own."""
    models = {name: rows.set_index(["relation", "prompt"]) for name, rows in frame.groupby("model", sort=False)}
    baseline = next(iter(models.values()))
    print(f"{len(baseline)} prompts from {frame['relation'].nunique()} relations, with 95% intervals.")
    print("Draye et al. report over 40 heads in GPT-2 and 5 in their sparse model, on one prompt.\n")
    print_header("Statistic", *models)
    for column in ("heads", "heads_unsigned"):
        print_row(column, *(format_mean(rows[column], 1) for rows in models.values()))
        log_ratios = (np.log(baseline[column] / rows[column]) for rows in models.values())
        print_row(f"{column}, ratio", *(format_mean(values, 2, np.exp) for values in log_ratios))
    for column in frame.columns.drop(
        ["model", "weights", "relation", "prompt", "max_nodes", "heads", "heads_unsigned"]
    ):
        if frame[column].dtype == bool:
            print_row(column, *(f"{rows[column].sum()} of {len(rows)}" for rows in models.values()))
        else:
            print_row(column, *(format_mean(rows[column], 2) for rows in models.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("relations", type=Path)
    parser.add_argument("--output", type=Path, default=Path("head_shares.jsonl"))
    parser.add_argument("--models", nargs="+", default=MODELS, help="names or directories, with the baseline first")
    parser.add_argument("--prompts", type=int, default=30)
    parser.add_argument("--max-nodes", type=int, default=2048)
    arguments = parser.parse_args()
    prompts = select_prompts(arguments.relations, arguments.prompts)
    records = {(row["weights"], row["prompt"], row["max_nodes"]): row for row in read_records(arguments.output)}
    rows = []
    for name in arguments.models:
        model = circuits.load_model(name)
        weights = explain_prompt(model, "a", None, 1).provenance.weights
        for relation, prompt, target_id in prompts:
            if (row := records.get((weights, prompt, arguments.max_nodes))) is None:
                row = {"weights": weights, "relation": relation, "prompt": prompt, "max_nodes": arguments.max_nodes}
                row |= measure_graph(model, prompt, target_id, arguments.max_nodes)
                with arguments.output.open("a") as file:
                    print(json.dumps(row), file=file)
            rows.append(row | {"model": name})
    print_summary(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
