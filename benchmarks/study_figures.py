"""Measure the table and render the figures of docs/studies.md, on GPT-2.

python benchmarks/study_figures.py OUT
"""

import argparse
from pathlib import Path

import circuits
from circuits import studies


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    model = circuits.load_model("gpt2")
    results = {method: studies.importance(model, method=method) for method in ("probe", "ablation")}
    for method, result in results.items():
        print(f"\n{method}\n{result!r}")
        result.save(output_directory / f"importance-{method}.safetensors")
    results["probe"].save_figure(output_directory / "importance-gpt2.png", width=6.75)
    studies.attention_profile(model).save_figure(output_directory / "profile-gpt2.png", width=6.75)


if __name__ == "__main__":
    main()
