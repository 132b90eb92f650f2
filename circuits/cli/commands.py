"""Implements each subcommand as a function of the parsed arguments and the output directory."""

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from importlib.metadata import entry_points
from inspect import signature
from pathlib import Path
from typing import Any

lazy from transformers.utils import logging

import circuits

from ..components import convert_to_name_list
from ..discovery.criteria import DEFAULT_TARGET, Criterion, check_criterion
from ..discovery.search import find_circuits
from ..prompts.task import Task
from ..results.base import Result
from ..runtime import distributed
from ..sparse.training import format_evaluation
from ..sparse.training_config import TrainingConfig
from ..studies.audit import check_audit_path, read_annotations
from .arguments import list_task_names
from .output import OutputDirectory, Section

SWEEP_PAIR_COUNT = 64  # the maximum number of pairs in the head sweep of `discover`
REHEARSAL_PAIR_COUNT = 2048  # per built-in task in `sparsify --rehearse`
MAX_LOADED_MODELS = 3  # with more models, `compare` loads each on demand
CIRCUIT_HEADINGS = {
    "circuit": "A locally minimal circuit that matches the mean",
    "circuit_per_prompt": "A locally minimal circuit that holds on single prompts",
}
TRAINING_SETTINGS = (*(field.name for field in fields(TrainingConfig)), "tokens", "compile")

TaskFactory = Callable[[Any], Task]
"""Builds a task for a model."""


def run_discover(arguments: Namespace, output: OutputDirectory) -> None:
    """Find one circuit for the mean explained effect and one for the per-prompt error, and patch each head."""
    model, task = _load_model_and_task(arguments)
    if not arguments.in_sample:
        try:
            task.split(seed=arguments.seed)
        except ValueError as error:
            raise ValueError(str(error).replace("held_out=False", "--in-sample")) from None
    criteria = [Criterion(arguments.target, None), Criterion(DEFAULT_TARGET, arguments.max_error)]
    for criterion in criteria:
        check_criterion(criterion)
    summary = circuits.summarize(model, task)
    print(summary.sentence())
    ablation = _load_ablation(model, arguments)
    minimal_circuits = find_circuits(
        model,
        task,
        criteria=criteria[:1] if arguments.mean_only else criteria,
        held_out=False if arguments.in_sample else None,
        ablation=ablation,
        **_select_arguments(arguments, "level", "method", "stability", "seed", "by_position", "layers"),
    )
    sections: dict[str, Section] = {
        stem: (heading, circuit)
        for (stem, heading), circuit in zip(CIRCUIT_HEADINGS.items(), minimal_circuits, strict=False)
    }
    sweep_indices = {round(index * len(task) / SWEEP_PAIR_COUNT) % len(task) for index in range(SWEEP_PAIR_COUNT)}
    head_effects = circuits.patch(model, task.select(sorted(sweep_indices)), ablation=ablation, seed=arguments.seed)
    sections["heads"] = ("The effect of each head", head_effects)
    _print_sections(sections)
    sections["summary"] = ("Task performance", summary)
    output.save_results(f"{arguments.model} on {task.name}", sections)


def run_patch(arguments: Namespace, output: OutputDirectory) -> None:
    """Run activation patching, or path patching if `arguments.receivers` is set."""
    is_path = arguments.receivers is not None
    invalid_options = ("site", "layers", "top", "source") if is_path else ("senders", "freeze_mlps")
    for name in invalid_options:
        if getattr(arguments, name) not in (None, False):
            rule = "cannot be combined with" if is_path else "needs"
            raise ValueError(f"--{name.replace('_', '-')} {rule} --receivers.")
    model, task = _load_model_and_task(arguments)
    settings = _select_arguments(arguments, "without", "seed", "direction")
    settings["ablation"] = _load_ablation(model, arguments)
    if (positions := arguments.by_position) is not None:
        settings["by_position"] = "tokens" if positions == ["tokens"] else positions or True
    if is_path:
        settings |= {"senders": arguments.senders, "through_mlps": not arguments.freeze_mlps}
        settings["direction"] = arguments.direction or "noise"
        effects = circuits.patch_paths(model, task, arguments.receivers, **settings)
    else:
        settings |= _select_arguments(arguments, "layers", "top")
        source_model = arguments.source and _load_model(arguments.source, arguments)
        effects = circuits.patch(model, task, arguments.site or "head", source=source_model, **settings)
    _report_result(output, f"{arguments.model} on {task.name}", "effects", effects)


def run_summarize(arguments: Namespace, output: OutputDirectory) -> None:
    """Report the task's tokens and the model's baseline performance."""
    model, task = _load_model_and_task(arguments)
    _report_result(output, f"{arguments.model} on {task.name}", "summary", circuits.summarize(model, task))


def run_trace(arguments: Namespace, output: OutputDirectory) -> None:
    """Trace the paths whose effect exceeds `arguments.threshold` backwards from the logits."""
    model, task = _load_model_and_task(arguments)
    trace = circuits.trace_paths(model, task, threshold=arguments.threshold, seed=arguments.seed)
    _report_result(output, f"{arguments.model} on {task.name}", "trace", trace)


def run_compare(arguments: Namespace, output: OutputDirectory) -> None:
    """Compare the circuit sizes of `arguments.models`, of which the first is the baseline."""
    names = list(arguments.models)
    if len(set(names)) < len(names):
        raise ValueError("compare needs two or more different models, the baseline first, or one for several tasks.")
    task_factories = _build_task_factories(arguments.tasks, arguments)
    baseline = _load_model(names[0], arguments)
    tasks = [build_task(baseline) for build_task in task_factories]
    models = {names[0]: baseline}
    for name in names[1:]:
        # A long series of checkpoints would not fit in memory simultaneously.
        load_model = partial(_load_model, name, arguments)
        models[name] = load_model() if len(names) <= MAX_LOADED_MODELS else load_model
    settings = _select_arguments(arguments, "level", "method", "ranking", "direction", "splits", "seed")
    _report_result(output, " against ".join(names), "comparison", circuits.compare(models, tasks, **settings))


def run_sparsify(arguments: Namespace, output: OutputDirectory) -> None:
    """Train a sparse model, and save it with a report of its attention density."""
    _check_text_paths("--text", arguments.text or ())
    task_arguments = Namespace(seed=arguments.seed, default_pairs=REHEARSAL_PAIR_COUNT, columns=arguments.columns)
    task_factories = _build_task_factories(arguments.rehearse, task_arguments)
    settings = {name: value for name in TRAINING_SETTINGS if (value := getattr(arguments, name)) is not None}
    settings["gate"] = None if arguments.gate == "none" else arguments.gate
    if arguments.all_weights:
        if arguments.rank is not None:
            raise ValueError("--rank sets the rank of the adapters, but --all-weights trains none. Pass only one.")
        settings["rank"] = None
    model = _load_model(arguments.model, arguments)
    if arguments.start is not None:
        settings["start"] = _load_model(arguments.start, arguments)
    tasks = [build_task(model) for build_task in task_factories]
    sparse_model = circuits.sparsify(
        model, arguments.text, rehearse=tasks, checkpoint=output.checkpoint_directory, **settings
    )
    context_length = sparse_model.sparse_card.recipe["context"]
    sparsity = circuits.sparsity(sparse_model, arguments.text, reference=model, context=context_length, tokens=4096)
    output.save_results(f"{arguments.model}, sparsified", {"sparsity": ("Open edges", sparsity)}, sparse_model)
    print(f"On held-out text: {format_evaluation(sparse_model.sparse_card.held_out)}.")


def run_study(arguments: Namespace, output: OutputDirectory) -> None:
    """Run the function `arguments.study` of `circuits.studies`, and write or read its audit file."""
    options = vars(arguments)
    study_name = arguments.study
    model_names = convert_to_name_list(arguments.model)
    data_paths = convert_to_name_list(arguments.data or ())
    if missing_paths := [path for path in data_paths if not Path(path).expanduser().exists()]:
        raise ValueError(f"There is no file {missing_paths[0]}.")
    audit_path: Any = options.get("audit")
    has_audit_file = audit_path is not None and Path(audit_path).expanduser().exists()
    if has_audit_file:
        read_annotations(audit_path)  # raises for an incomplete file before any model is loaded
    elif audit_path is not None:
        check_audit_path(audit_path)
    study_fn = getattr(circuits.studies, study_name)
    parameter_names = signature(study_fn).parameters.keys() - {"model", "data"}
    settings = {name: value for name, value in options.items() if name in parameter_names}
    models = {name: _load_model(name, arguments) for name in model_names}
    first_model = models[model_names[0]]
    if study_name == "saliency":
        stems = [Path(path).stem for path in data_paths]
        labels = stems if len(set(stems)) == len(stems) else data_paths
        result = study_fn(models, dict(zip(labels, data_paths, strict=True)) or None, **settings)
    else:
        result = study_fn(first_model, arguments.data, **settings)
    study_title = study_name.replace("_", " ")
    sections = {study_name: (study_title.capitalize(), result)}
    if has_audit_file:
        chart = circuits.studies.by_depth(first_model, result.read_audit(audit_path), title="Classifier against audit")
        sections["audit_by_depth"] = ("The audit", chart)
    elif audit_path and distributed.get_rank() == 0:
        result.write_audit(audit_path)
        print(f"Fill in the column pattern of {audit_path} with yes or no, and run this command again.")
    _print_sections(sections)
    output.save_results(f"{' and '.join(model_names)}: {study_title}", sections)


COMMANDS = {
    "discover": run_discover,
    "patch": run_patch,
    "summarize": run_summarize,
    "trace": run_trace,
    "compare": run_compare,
    "sparsify": run_sparsify,
    "study": run_study,
}


def _select_arguments(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _report_result(output: OutputDirectory, title: str, stem: str, result: Result) -> None:
    """Print `result`, and save it under the file name `stem` with a report named `title`."""
    sections = {stem: (stem.capitalize(), result)}
    _print_sections(sections)
    output.save_results(title, sections)


def _print_sections(sections: Mapping[str, Section]) -> None:
    for heading, result in sections.values():
        print(f"\n== {heading}\n{result!r}")


def _load_model_and_task(arguments: Namespace) -> tuple[Any, Task]:
    """Return the model and task that `arguments` name. The task is validated first, since the model loads slowly."""
    if means_paths := vars(arguments).get("means"):
        if arguments.ablation not in (None, "mean", "corpus_mean"):
            raise ValueError(f"--means selects mean ablation, but --ablation is {arguments.ablation}. Pass only one.")
        _check_text_paths("--means", means_paths)
    (build_task,) = _build_task_factories([arguments.task], arguments)
    model = _load_model(arguments.model, arguments)
    return model, build_task(model)


def _check_text_paths(option: str, names: Sequence[str]) -> None:
    for name in names:
        if not name.startswith("hf:") and not Path(name).expanduser().exists():
            raise ValueError(f"There is no file {name}. {option} takes files, or hf:NAME for a Hugging Face data set.")


def _load_ablation(model: Any, arguments: Namespace) -> Any:
    """Return the `ablation` argument that `--ablation` and `--means` select."""
    match arguments.means:
        case None:
            return arguments.ablation
        case [path] if path.endswith(".safetensors"):
            if not isinstance(means := circuits.load(path), circuits.Means):
                raise ValueError(f"--means is {path}, which holds {type(means).__name__} and not saved means.")
            return means
        case [path]:
            return circuits.compute_means(model, path)
    return circuits.compute_means(model, arguments.means)


def _parse_metric(options: Mapping[str, Any]) -> Any:
    """Return the metric that `--metric`, `--attention` or `--neuron` selects, or None."""
    match [name for name in ("metric", "attention", "neuron") if options.get(name) is not None]:
        case ["attention"]:
            return circuits.AttentionMetric(*options["attention"])
        case ["neuron"]:
            return circuits.ActivationMetric(options["neuron"])
        case [first, second, *_]:
            raise ValueError(f"--{first} and --{second} both set the metric. Pass only one.")
    return options.get("metric")


def _load_model(name: str, arguments: Namespace) -> Any:
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    return circuits.load_model(name, device=arguments.device, dtype=arguments.dtype)


def _build_task_factories(names: Sequence[str], arguments: Namespace) -> list[TaskFactory]:
    if arguments.columns and all(name in list_task_names() for name in names):
        raise ValueError("--columns names the columns of a task file, but no task is a file. Remove the option.")
    return [_build_task_factory(name, arguments) for name in names]


def _build_task_factory(name: str, arguments: Namespace) -> TaskFactory:
    """Return a factory for the built-in task or task file `name`. A file is read immediately."""
    options = vars(arguments) | {"metric": _parse_metric(vars(arguments))}
    settings = {key: options[key] for key in ("metric", "bos", "chat") if options.get(key) is not None}
    pair_count = options.get("pairs")
    alignment = options.get("align")
    if pair_count is not None and pair_count < 1:
        raise ValueError(f"--pairs is {pair_count}, which would give an empty task. It must be at least 1.")
    if name in list_task_names():
        build_task = entry_points(group="circuits.tasks")[name].load()
        return lambda model: build_task(model, pair_count or arguments.default_pairs, seed=arguments.seed, **settings)
    if not Path(name).expanduser().is_file():
        raise ValueError(f"There is no task or file {name!r}. The built-in tasks are {', '.join(list_task_names())}.")
    task = Task.from_file(name, columns=dict(arguments.columns or ()), **settings)[:pair_count]
    return lambda model: task if alignment is None else task.aligned(model, alignment)
