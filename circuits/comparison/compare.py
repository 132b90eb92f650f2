"""Provides `compare`, which measures circuit sizes across models or tasks.

1. Remove the pairs that any sparse model was trained on.
2. Split each task identically for all models.
3. Load each model in turn, rank its members and compute their curves (`protocols`).
4. Measure exact effects of the members that are not in all circuits, for `Comparison.shared`.

A timeout or an interrupt discards the current measurement, since a partly learned ranking would bias the size ratio.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from .. import config
from ..components import DIRECTIONS, Direction, Level, check_level, parse_member
from ..config.validation import check_choice, check_count
from ..discovery.search_control import (
    CheckpointPath,
    bind_checkpoint,
    check_checkpoint_support,
    control_search,
    warn_unfinished,
)
from ..engine import Scope, enable_search_caching, enforce_full_precision
from ..metrics.validation import check_metric
from ..model_dimensions import ModelDimensions
from ..patching.attention import AttentionPatterns, attention_patterns
from ..patching.summary import Summary, summarize
from ..prompts.encoding import encode_task
from ..prompts.overlap import compute_pair_digest
from ..prompts.task import Task
from ..results.gap_validation import ZeroGapError
from ..runtime.stopping import get_stop_reason, run_until_stopped
from ..sites import get_level_properties
from ..sparse.gated import get_sparse_metadata
from .member_effects import add_member_effects
from .model_sources import resolve_model, to_labelled_models
from .protocols import ComparisonProtocol
from .result import Comparison, Panel
from .size_ratios import Splits
from .split_curves import Bipartition

MAX_SPLITS = 100


class Measurement(NamedTuple):
    """The results of one model on one task."""

    summary: Summary
    splits: Splits | None  # None if the gap is zero, or if `is_stopped`
    is_stopped: bool


@enforce_full_precision
def compare(
    models: Any,
    tasks: Task | Iterable[Task],
    *,
    level: Level = "head",
    method: str | None = None,
    ranking: str | None = None,
    direction: Direction | None = None,
    splits: int = 4,
    seed: int = 0,
    timeout: float | None = None,
    checkpoint: CheckpointPath = None,
) -> Comparison:
    """Compare the circuit sizes that `models` require on each of `tasks`.

    Circuit sizes come from member rankings without pruning, and a smaller circuit implies no saving in compute.
    Templates that a sparse model was trained on are excluded for all models.

    Args:
        models: A dict of models by label, with the baseline first. Names or directories, such as a series of
            checkpoints, are loaded one at a time. With a single model, its tasks are compared against the first.
        tasks: One or more tasks with distinct names.
        level: The level of the members. `"feature"` is not supported.
        method: `"mask"` learns a ranking on half of the pairs, and averages the held-out sizes at per-prompt errors
            of 0.1 to 0.3. `"patching"` is the protocol of Draye et al.: the size at which the explained effect first
            reaches 0.9, with heads and nodes ranked by exact patching, and edges by EAP-IG. The default is `"mask"`,
            unless `level="link"`, `ranking="prompt"` or `direction` is set.
        ranking: `"task"` for one ranking per split, or `"prompt"` to rank and evaluate each pair separately,
            in-sample. Links default to `"prompt"`, which also reports their cumulative fraction of attribution.
        direction: The direction of exact patching: `"denoise"` (default) or `"noise"`.
        splits: The number of splits. It must be even, since each half is used once for ranking.
        seed: The seed of the splits, mask learning and the bootstrap.
        timeout: The time limit in seconds. A timeout or the first interrupt returns a partial result.
        checkpoint: A directory for progress. Repeating the call resumes from it, and gives the uninterrupted result.

    Returns:
        One panel per task. Its `multiplier` is the baseline's size divided by the other model's, with a 95% interval.
        After a timeout or an interrupt, `is_finished` is False, and only completed measurements have sizes.

    Raises:
        ValueError: There is nothing to compare, the settings conflict, or a model rehearsed all templates of a task.

    Example:
        >>> models = {"dense": model, "gated": circuits.add_gates(model, gate="weight", bias=1.0)}
        >>> circuits.compare(models, task, method="patching", splits=2).to_frame()["size"].tolist()
        [2, 2]
    """
    models = to_labelled_models(models)
    tasks = [tasks] if isinstance(tasks, Task) else list(tasks)
    protocol = _build_protocol(level, method, ranking, direction, splits, seed)
    _check_tasks(tasks, len(models))

    with control_search(timeout, checkpoint):
        notes: dict[str, list[str]] = {task.name: [] for task in tasks}
        rehearsed_labels = []
        for label, model_source in models.items():
            model = resolve_model(model_source)
            tasks = [_drop_rehearsed_pairs(label, model, task, notes[task.name]) for task in tasks]
            check_checkpoint_support(model, checkpoint)
            if (metadata := get_sparse_metadata(model)) is not None and metadata.rehearsed:
                rehearsed_labels.append(label)
        del model  # frees a model that was loaded on demand

        measurements = _measure_models(models, tasks, protocol)
        panels = _build_panels(models, tasks, measurements, protocol, notes)
        if protocol.ranking == "task":
            panels = run_until_stopped(partial(add_member_effects, panels, models, tasks, protocol)) or panels
        stop_reason = get_stop_reason()
    if stop_reason is not None:
        finished_count = sum(not item.is_stopped for by_model in measurements.values() for item in by_model.values())
        warn_unfinished(
            f"The comparison is unfinished: {finished_count} of {len(models) * len(tasks)} measurements (one per model "
            "and task) are complete, and the members that differ between circuits are not tested.",
            checkpoint,
        )
    return Comparison(
        level, protocol.ranking, protocol.description, tuple(panels), tuple(rehearsed_labels), stop_reason
    )


def _measure_models(
    models: Mapping[str, Any], tasks: Sequence[Task], protocol: ComparisonProtocol
) -> dict[str, dict[str, Measurement]]:
    """Return the `Measurement` of each of `models` on each of `tasks`, keyed by task name and model label.

    After a timeout or an interrupt, return early. The last measurement then has `is_stopped=True`.
    """
    bipartitions = {task.name: protocol.split_task(task) for task in tasks}
    measurements: dict[str, dict[str, Measurement]] = {}
    with config.create_progress_bar("Comparing", len(tasks) * len(models)) as progress_bar:
        for label, model_source in models.items():
            model = resolve_model(model_source)
            for task in tasks:
                measurement = _measure_circuit_sizes(model, task, bipartitions[task.name], protocol)
                measurements.setdefault(task.name, {})[label] = measurement
                if measurement.is_stopped:
                    return measurements
                progress_bar.update()
    return measurements


def _measure_circuit_sizes(
    model: Any, task: Task, bipartitions: list[Bipartition], protocol: ComparisonProtocol
) -> Measurement:
    """Return the task summary and the faithfulness curves of `model` on `task`, under `protocol`.

    The summary is computed in the same caching context as the curves, to reuse the clean and corrupt runs.
    """
    with enable_search_caching(model) if protocol.method == "mask" else nullcontext():
        bind_checkpoint(model, task, Scope(protocol.level))
        try:
            positioned_task = protocol.derive_task_positions(model, task)
            splits = run_until_stopped(partial(protocol.measure_splits, model, positioned_task, bipartitions))
        except ZeroGapError:
            splits = None
        return Measurement(summarize(model, task), splits, get_stop_reason() is not None)


def _build_panels(
    models: Mapping[str, Any],
    tasks: Sequence[Task],
    measurements: Mapping[str, Mapping[str, Measurement]],
    protocol: ComparisonProtocol,
    notes: Mapping[str, list[str]],
) -> list[Panel]:
    """Return one panel per task in `measurements`, or a single one that compares the tasks of the only model."""
    if len(models) == 1:
        (label,) = models
        by_task = {task_name: by_model[label] for task_name, by_model in measurements.items()}
        all_notes = [note for task_notes in notes.values() for note in task_notes]
        return [_build_panel(label, by_task, protocol, None, all_notes, compares_tasks=True)]
    panels = []
    for task in tasks:
        if by_model := measurements.get(task.name):
            patterns = run_until_stopped(partial(_record_top_head_patterns, models, task, by_model))
            panels.append(_build_panel(task.name, by_model, protocol, patterns, notes[task.name]))
    return panels


def _build_panel(
    title: str,
    measurements: Mapping[str, Measurement],
    protocol: ComparisonProtocol,
    patterns: AttentionPatterns | None,
    notes: list[str],
    compares_tasks: bool = False,
) -> Panel:
    """Return the `Panel` for `measurements`. `title` is the model label if `compares_tasks`, else the task name."""
    summaries = {label: measurement.summary for label, measurement in measurements.items()}
    splits_by_label = {label: item.splits for label, item in measurements.items() if item.splits is not None}
    curves = {label: splits.curves[0] for label, splits in splits_by_label.items()}
    notes = list(notes)
    for label, measurement in measurements.items():
        if label not in curves:
            model_label, task_name = (title, label) if compares_tasks else (label, title)
            cause = "was not measured completely" if measurement.is_stopped else "has no clean-to-corrupt gap"
            notes.append(f"{model_label} {cause} on {task_name}, so it has no curve.")
    by_error = protocol.method == "mask"
    return Panel(title, summaries, curves, patterns, tuple(notes), splits_by_label, by_error, compares_tasks)


def _record_top_head_patterns(
    models: Mapping[str, Any], task: Task, measurements: Mapping[str, Measurement]
) -> AttentionPatterns | None:
    """Return the attention patterns of up to three top-ranked heads, if all `models` are loaded and equal in shape."""
    if not all(hasattr(model, "cfg") for model in models.values()):
        return None
    first_dimensions, *other_dimensions = map(ModelDimensions.from_model, models.values())
    if not all(map(first_dimensions.is_compatible_with, other_dimensions)):
        return None
    heads = []
    pair_index = 0
    for _, splits, _ in measurements.values():
        if splits is not None:
            top_members = (parse_member(name) for name in splits.curves[0].order[:50] if name.startswith("a"))
            heads += [getattr(member, "source", member) for member in top_members][:2]
            pair_index = int(splits.scored[0][0])
    return attention_patterns(models, task, heads[:3], pair=pair_index) if heads else None


def _drop_rehearsed_pairs(label: str, model: Any, task: Task, notes: list[str]) -> Task:
    """Return `task` without the templates and pairs that `model` was trained on, and append a note to `notes`."""
    ModelDimensions.from_model(model)  # validates `model`
    metadata = get_sparse_metadata(model)
    rehearsed = metadata.rehearsed if metadata else {}
    rehearsed_keys = {key for keys in rehearsed.values() for key in keys}
    unseen_indices = [
        index
        for index, pair in enumerate(encode_task(model, task))
        if rehearsed_keys.isdisjoint((pair.template, compute_pair_digest(pair)))
    ]
    if not unseen_indices:
        raise ValueError(f"{label} rehearsed every template of {task.name} in training. Compare on other templates.")
    if len(unseen_indices) < len(task) or task.name in rehearsed:
        notes.append(
            f"{label} rehearsed {task.name} in training, so only the {len(unseen_indices)} unseen pairs are used."
        )
    return task.select(unseen_indices)


def _build_protocol(
    level: Level, method: str | None, ranking: str | None, direction: Direction | None, splits: int, seed: int
) -> ComparisonProtocol:
    """Validate the settings of `compare` and resolve their defaults."""
    check_level(level)
    properties = get_level_properties(level)
    if properties.needs_dictionaries:
        raise ValueError(
            f'level is "{level}", but features are specific to one model, so compare takes no dictionaries. '
            "Use another level."
        )
    ranking = ranking or ("prompt" if properties.has_key_positions and method != "mask" else "task")
    check_choice("ranking", ranking, ("task", "prompt"))
    check_choice("direction", direction or "denoise", DIRECTIONS)
    needs_patching = ranking == "prompt" or direction is not None
    method = method or ("patching" if needs_patching else "mask")
    check_choice("method", method, ("mask", "patching"))
    if method == "mask" and needs_patching:
        raise ValueError('direction and ranking="prompt" require method="patching". Use that method, or omit them.')
    check_count("splits", splits, 2, maximum=MAX_SPLITS)
    if splits % 2:
        raise ValueError(f"splits is {splits}, but it must be even, since each half of the pairs is used for ranking.")
    return ComparisonProtocol(level, method, ranking, direction or "denoise", splits, seed)


def _check_tasks(tasks: Sequence[Task], model_count: int) -> None:
    """Raise `ValueError` unless `tasks` are valid, have distinct names and allow at least one comparison."""
    if not tasks:
        raise ValueError("There are no tasks to compare on. Pass at least one.")
    if model_count == 1 and len(tasks) == 1:
        raise ValueError("compare needs two or more models, or one model and two or more tasks.")
    for task in tasks:
        if not isinstance(task, Task):
            raise ValueError(f"tasks holds {task!r}, but each element must be a Task, such as tasks.ioi(model).")
        check_metric(task)
        task.require_pairs("compare")
        task.require_answers("compare")
        task.require_logit_metric("compare")
    names = [task.name for task in tasks]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise ValueError(
            f'Two tasks have the name {duplicates[0]!r}, but names must be unique. Use task.replace(name="...").'
        )
