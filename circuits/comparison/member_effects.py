"""Measures the exact effects of the members that are not in all circuits of a panel, for `Comparison.shared`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..components import parse_member
from ..discovery.search_control import bind_checkpoint
from ..engine import Scope, get_task_runner
from ..patching.attribution import measure_noising_effects
from ..patching.effects import Effects
from ..prompts.task import Task
from ..results.gap_validation import has_significant_gap
from ..results.provenance import Provenance
from .model_sources import resolve_model
from .protocols import ComparisonProtocol
from .result import Panel
from .size_ratios import Splits

MAX_TESTED_MEMBERS = 128  # per panel


def add_member_effects(
    panels: Sequence[Panel], models: Mapping[str, Any], tasks: Sequence[Task], protocol: ComparisonProtocol
) -> list[Panel]:
    """Return `panels` with the exact effects of the members that are not in all circuits, loading each model once."""
    tasks_by_name = {task.name: task for task in tasks}
    tested_names = list(map(_list_unshared_members, panels))
    if not any(tested_names):
        return list(panels)
    effects_by_panel: list[dict[str, Effects]] = [{} for _ in panels]
    for model_label, model_source in models.items():
        model = resolve_model(model_source)
        for panel, names, panel_effects in zip(panels, tested_names, effects_by_panel, strict=True):
            for label, splits in panel.splits.items():
                if names and (panel.of_tasks or label == model_label):
                    task = tasks_by_name[label if panel.of_tasks else panel.task]
                    task = protocol.derive_task_positions(model, task)
                    bind_checkpoint(model, task, Scope(protocol.level))
                    if (effects := _measure_members(model, task, splits, names, protocol)) is not None:
                        panel_effects[label] = effects
    return [replace(panel, effects=effects) for panel, effects in zip(panels, effects_by_panel, strict=True)]


def _list_unshared_members(panel: Panel) -> list[str]:
    """Return up to `MAX_TESTED_MEMBERS` members that are in some but not all circuits of `panel`, by best rank."""
    labels_by_member = panel.get_labels_by_member()
    ranked_names = sorted((rank, name) for label in panel.summaries for rank, name in enumerate(panel.circuit(label)))
    names = dict.fromkeys(name for _, name in ranked_names if len(labels_by_member[name]) < len(panel.summaries))
    return list(names)[:MAX_TESTED_MEMBERS]


def _measure_members(
    model: Any, task: Task, splits: Splits, names: Sequence[str], protocol: ComparisonProtocol
) -> Effects | None:
    """Return the exact noising effects of the members `names` on the held-out pairs of the first of `splits`.

    Return None if `splits` ranks none of `names`, or if the clean and corrupt metrics do not differ significantly.
    """
    available_names = set(splits.curves[0].order)
    members = [parse_member(name) for name in names if name in available_names]
    runner = get_task_runner(model, task.select(splits.scored[0]))
    if not members or not has_significant_gap(runner):
        return None
    changes = measure_noising_effects(runner, Scope(protocol.level), members)
    provenance = Provenance.from_runner(runner, "noise", "corrupt", protocol.seed)
    return Effects.from_metric_changes(runner, protocol.level, members, changes, provenance)
