"""Defines the subcommands and options of the command line."""

import argparse
from collections.abc import Callable
from importlib.metadata import entry_points, version
from pathlib import Path
from typing import Any

from ..components import ABLATIONS, DIRECTIONS, LEVELS, SITES
from ..prompts.metric_types import METRIC_NAMES
from ..sites import get_level_properties

DEFAULT_COMPARED_MODELS = ("gpt2", "gpt2-sparse", "gpt2-sparse-tasks")
DEFAULT_COMPARED_TASKS = ("greater_than", "ioi", "docstring", "ioi_long")
_MODEL_HELP = "a Hugging Face Hub name, gpt2-sparse, gpt2-sparse-tasks, or a model or adapter directory"
# Features need dictionaries, which are Python objects and cannot be passed on the command line.
_LEVELS = [level for level in LEVELS if not get_level_properties(level).needs_dictionaries]
_SITES = [site for site in SITES if site != "feature"]

AddArgument = Callable[..., Any]


def list_task_names() -> list[str]:
    """Return the names in the entry point group `circuits.tasks`, through which any package can register tasks."""
    return sorted(entry_points(group="circuits.tasks").names)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for all subcommands."""
    description = "Find the attention heads and circuits that perform a task."
    parser = argparse.ArgumentParser(prog="circuits", description=description)
    parser.add_argument("--version", action="version", version=f"lens-circuits {version('lens-circuits')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    task_help = f"{', '.join(list_task_names())}, or a file: CSV, TSV, JSON, JSON Lines, Parquet, Excel or .txt"

    def add_command(name: str, summary: str, *, pair_count: int | None = None, has_task: bool = False) -> AddArgument:
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if has_task:
            subparser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
            subparser.add_argument("task", metavar="TASK", help=task_help)
        _add_common_options(subparser, requires_output=name == "sparsify")
        if pair_count:
            _add_task_options(subparser, pair_count)
        return subparser.add_argument

    _add_discover_options(
        add_command("discover", "rank the heads, and find two minimal circuits", pair_count=128, has_task=True)
    )
    _add_patch_options(
        add_command("patch", "patch each component at a site, or each path to receivers", pair_count=64, has_task=True)
    )
    add_command("summarize", "show a task's tokens and the model's performance on it", pair_count=64, has_task=True)
    add = add_command("trace", "trace the strongest paths backwards from the logits", pair_count=32, has_task=True)
    add("--threshold", type=float, default=0.04, help="the minimum effect of a retained path (0.04)")
    _add_compare_options(
        add_command("compare", "compare circuit sizes across models, or across tasks for one model", pair_count=128)
    )
    _add_sparsify_options(add_command("sparsify", "post-train a model for sparse attention; rerun to resume"))
    summary = "run one of the four head studies"
    _add_study_commands(subparsers.add_parser("study", help=summary, description=summary))
    return parser


def _add_discover_options(add: AddArgument) -> None:
    add("--level", choices=_LEVELS, default="head", help="the type of the circuit's members (head)")
    add("--by-position", action="store_true", help="restrict each member to one named position")
    add("--layers", type=int, nargs="+", metavar="LAYER", help="the layers to search; all others run intact")
    add("--target", type=float, default=0.9, help="the explained effect to reach (0.9)")
    add("--max-error", type=float, default=0.15, help="the maximum per-prompt error of the second circuit (0.15)")
    add("--mean-only", action="store_true", help="find only the circuit that matches the mean")
    add("--method", choices=("mask", "gradient", "acdc"), default="mask", help="the ranking method (mask)")
    add("--in-sample", action="store_true", help="use no held-out pairs, for a very small task")
    add("--stability", type=int, default=0, metavar="SEEDS", help="count how often each member is selected")
    _add_ablation_options(add)


def _add_patch_options(add: AddArgument) -> None:
    add("--site", choices=_SITES, help="the activation to patch (head)")
    add("--direction", choices=DIRECTIONS, help="by default denoise for sites, and noise for paths")
    _add_ablation_options(add)
    add("--by-position", nargs="*", metavar="POSITION", help="patch each position, or the listed ones, separately")
    add("--layers", type=int, nargs="+", metavar="LAYER")
    add("--without", nargs="+", default=(), metavar="HEAD", help="ablate these heads in all runs")
    add("--top", type=int, metavar="K", help="estimate effects by gradients, and patch only the top K exactly")
    add("--source", metavar="MODEL", help="patch from this model's run on the clean prompts")
    add("--receivers", nargs="+", metavar="NAME", help="path-patch into these, such as logits or 'a8.h6<v>'")
    add("--senders", nargs="+", metavar="NAME", help="with --receivers; by default each earlier head")
    add("--freeze-mlps", action="store_true", help="with --receivers: freeze the MLP outputs")


def _add_ablation_options(add: AddArgument) -> None:
    add("--ablation", choices=ABLATIONS, help="by default corrupt, or corpus_mean for a task with no corrupt prompts")
    means_help = "ablate to the means over these text files or hf:NAME, or to saved means (.safetensors)"
    add("--means", nargs="+", metavar="FILE", help=means_help)


def _add_compare_options(add: AddArgument) -> None:
    models_help = f"the baseline first ({' '.join(DEFAULT_COMPARED_MODELS)})"
    tasks_help = f"by default {' '.join(DEFAULT_COMPARED_TASKS)}"
    add("models", nargs="*", default=DEFAULT_COMPARED_MODELS, metavar="MODEL", help=models_help)
    add("--tasks", nargs="+", default=DEFAULT_COMPARED_TASKS, metavar="TASK", help=tasks_help)
    add("--level", choices=_LEVELS, default="head")
    add("--method", choices=("mask", "patching"), help="patching is the paper's protocol (mask)")
    add("--splits", type=int, default=4, metavar="N", help="the number of half splits of the pairs (4)")
    add("--ranking", choices=("task", "prompt"), help="with patching: one ranking per task or per prompt")
    add("--direction", choices=DIRECTIONS, help="the patching direction that ranks heads (denoise)")


def _add_sparsify_options(add: AddArgument) -> None:
    add("model", metavar="MODEL", help=_MODEL_HELP)
    add("--text", nargs="+", metavar="FILE", help="files, directories or hf:NAME[:CONFIG]; by default model samples")
    _add_columns_option(add)
    add("--max-loss-increase", type=float, metavar="NATS", help="on held-out text (0.1 without --target-density)")
    add("--max-divergence", type=float, metavar="NATS", help="the held-out KL from the dense model (the loss bound)")
    add("--target-density", type=float, metavar="FRACTION", help="train to this fraction of open edges, such as 0.02")
    add("--objective", choices=("distillation", "cross_entropy"), help="cross_entropy is the paper's (distillation)")
    add("--compile", action="store_true", help="use torch.compile, for long runs on a GPU")
    gate_kinds = ("ramp", "weight", "score", "none")
    add("--gate", choices=gate_kinds, default="ramp", help="score is the paper's; none is a control (ramp)")
    add("--penalty", choices=("edges", "heads"), help="heads deactivates entire heads (edges)")
    add("--start", metavar="DIR", help="a sparse version of the model, from which to continue training")
    add("--rank", type=int, help="the rank of the adapters (24)")
    add("--all-weights", action="store_true", help="train all weights instead of adapters")
    rehearse_help = "also train and sparsify on half of these tasks' templates"
    add("--rehearse", nargs="+", default=(), metavar="TASK", help=rehearse_help)
    add("--steps", type=int, help="(1000, or 600 with --rehearse)")
    add("--batch-size", type=int, help="windows per step (8, or 4 with --rehearse)")
    add("--context", type=int, help="tokens per window (64)")
    add("--tokens", type=int, help="the number of corpus tokens to use")
    add("--learning-rate", type=float, help="(0.001)")
    add("--ramp-width", type=float, help="the margin over which the ramp gate opens (0.5)")
    add("--mined-pairs", type=int, help="counterfactual pairs from the text in each step (0)")
    add("--effect-penalty", type=float, help="with --mined-pairs: the loss weight of the top heads' error (0)")


def _add_study_commands(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="study", required=True, metavar="NAME")

    def add_study(
        name: str, summary: str, data_help: str, *, multiple_files: bool = False, supports_chat: bool = True
    ) -> AddArgument:
        aliases = [name.replace("_", "-")] if "_" in name else []
        subparser = subparsers.add_parser(name, aliases=aliases, help=summary, description=summary)
        subparser.set_defaults(study=name)
        add = subparser.add_argument
        add("model", nargs="+" if name == "saliency" else None, metavar="MODEL", help=_MODEL_HELP)
        add("--data", nargs="+" if multiple_files else None, metavar="FILE", help=f"{data_help}; by default built in")
        if supports_chat:
            add("--chat", action="store_true", help="send each prompt as a user turn")
        _add_common_options(subparser, requires_output=False)
        return add

    add = add_study(
        "importance", "rank the heads for each function", "CogQA, or a table of prompt, answer and function"
    )
    add("--method", choices=("ablation", "probe"), default="ablation", help="probe is the paper's (ablation)")
    add("--functions", nargs="+", metavar="NAME", help="use only these labels")

    add = add_study(
        "vocabulary_maps",
        "compute each head's token mapping from its weights",
        "relation files or directories",
        multiple_files=True,
        supports_chat=False,
    )
    add("--audit", metavar="FILE", help="write an audit file, or read and plot it if it exists")

    add = add_study(
        "attention_profile", "compare attention with and without filler tokens", "a table of instruction and question"
    )
    add("--heads", nargs="+", metavar="HEAD", help="by default the first four")
    add("--filler", default="/", metavar="TOKEN", help="the filler token (/)")
    add("--count", type=int, default=55, help="the number of filler tokens (55)")
    add("--shown", type=int, default=0, metavar="INDEX", help="the prompt to plot (0)")

    add = add_study(
        "saliency",
        "compute the saliency from a question's keywords to the answer",
        "a file or directory for each data set",
        multiple_files=True,
    )
    add("--target", choices=("logit", "loss", "logprob"), default="logit", help="the differentiated value (logit)")
    add("-n", "--questions", dest="n", type=int, default=1000, metavar="N", help="the maximum per data set (1000)")
    add("--max-tokens", type=int, metavar="N", help="the maximum answer length (8, or 24 in a chat)")


def _add_common_options(parser: argparse.ArgumentParser, requires_output: bool) -> None:
    add = parser.add_argument_group("execution and output").add_argument
    add("--out", type=Path, metavar="DIR", required=requires_output, help="a directory for results and report.html")
    add("--overwrite", action="store_true", help="replace a run with different settings in that directory")
    add("--device", help="cpu, cuda, or auto to shard over GPUs (cuda if available)")
    add("--dtype", choices=("float32", "bfloat16", "float16", "float64"))
    add("--seed", type=int, default=0)


def _add_task_options(parser: argparse.ArgumentParser, pair_count: int) -> None:
    parser.set_defaults(default_pairs=pair_count)
    add = parser.add_argument_group("task").add_argument
    add("-n", "--pairs", type=int, metavar="N", help=f"pairs of a built-in task ({pair_count}), or a file's first N")
    _add_columns_option(add)
    add("--metric", choices=METRIC_NAMES)
    add("--attention", nargs=3, metavar=("HEAD", "QUERY", "KEY"), help="use this attention weight as the metric")
    add("--neuron", metavar="NAME", help="use this neuron's activation as the metric, such as m5.n12@end")
    add("--bos", action=argparse.BooleanOptionalAction, help="by default, BOS is added to plain text only")
    add("--chat", action="store_true", default=None, help="send each prompt as a user turn")
    add("--align", choices=("drop", "end"), help="how to handle pairs whose prompts differ in token length")


def _add_columns_option(add: AddArgument) -> None:
    columns_help = "a task file's column names, such as clean=prefix answer_ids=idx"
    add("--columns", nargs="+", action="extend", type=_parse_column_mapping, metavar="KEY=NAME", help=columns_help)


def _parse_column_mapping(text: str) -> tuple[str, str]:
    """Split `text`, of the form KEY=NAME, into the key and the column name."""
    key, separator, column = text.partition("=")
    if not (key and separator and column):
        raise argparse.ArgumentTypeError(f"{text!r} must be like clean=prefix. Put --columns after MODEL and TASK")
    return key, column
