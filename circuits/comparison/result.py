"""Defines `Comparison`, the result of `compare`, and its per-task `Panel`."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
lazy from plotly.graph_objects import Figure

from ..discovery.curves import Curve
from ..patching.attention import AttentionPatterns
from ..patching.effects import Effects
from ..patching.summary import Summary
from ..results.base import Result
from ..results.circuit_scope import CircuitScope
from ..results.completion import Stoppable
from ..sparse.rehearsal import MIN_RETAINED_GAP_FRACTION
from .differences import classify_member
from .size_ratios import (
    EFFECT_THRESHOLD,
    ERROR_LEVELS,
    IntervalEstimate,
    Splits,
    estimate_ratio_by_error,
    estimate_ratio_by_threshold,
)
lazy from ..plots.comparison import plot_comparison, plot_link_comparison, plot_shared_heads, plot_size_ratio_series

CIRCUIT_ERROR = 0.2  # the per-prompt error at which a learned ranking's prefix is reported as the circuit


@dataclass(frozen=True, eq=False)
class Panel:
    """The results of all models on one task. Each dict is keyed by model label, with the baseline first.

    Attributes:
        task: The task's name.
        summaries: The clean and corrupt metric values.
        curves: The curve of the first split. A model with a zero gap has none.
        patterns: The attention patterns of the top-ranked heads, if recorded.
        notes: Messages about excluded pairs and missing curves.
        splits: The curves of all splits.
        by_error: Whether sizes are measured at `ERROR_LEVELS`, rather than at `EFFECT_THRESHOLD`.
        of_tasks: Whether the panel compares tasks. Then `task` is the model's label, and dicts are keyed by task name.
        effects: The exact noising effects of the members that are not in all circuits.
    """

    task: str
    summaries: dict[str, Summary]
    curves: dict[str, Curve]
    patterns: AttentionPatterns | None
    notes: tuple[str, ...]
    splits: dict[str, Splits] = field(default_factory=dict)
    by_error: bool = False
    of_tasks: bool = False
    effects: dict[str, Effects] = field(default_factory=dict)

    @property
    def baseline(self) -> str:
        """The label of the baseline."""
        return next(iter(self.summaries))

    def size(self, model: str) -> float | None:
        """Return the circuit size of `model`, or None if it has no curve or does not reach the threshold."""
        if model not in self.curves:
            return None
        if self.by_error:
            return self.splits[model].compute_mean_size()
        return self.curves[model].find_first_size(EFFECT_THRESHOLD)

    def curve(self, model: str) -> Curve:
        """Return the faithfulness curve of `model` for all splits if `by_error` is True, else for the first split."""
        return self.splits[model].pool_curves() if self.by_error else self.curves[model]

    def circuit(self, model: str) -> tuple[str, ...]:
        """Return the top-ranked member names of `model` in the first split that form its circuit.

        The circuit must reach `CIRCUIT_ERROR` if `by_error` is True, and otherwise `EFFECT_THRESHOLD`.
        """
        if model not in self.curves:
            return ()
        curve = self.curves[model]
        size = curve.size_at_error(CIRCUIT_ERROR) if self.by_error else curve.find_first_size(EFFECT_THRESHOLD)
        return curve.order[: size or 0]

    def get_labels_by_member(self) -> dict[str, list[str]]:
        """Return the labels of the models whose circuits contain each member."""
        labels_by_member: dict[str, list[str]] = {}
        for label in self.summaries:
            for name in self.circuit(label):
                labels_by_member.setdefault(name, []).append(label)
        return labels_by_member

    def kept_gap(self, model: str) -> float:
        """Return the clean-to-corrupt gap of `model` divided by the baseline's gap, or NaN if `of_tasks` is True."""
        return np.nan if self.of_tasks else self.summaries[model].gap / (self.summaries[self.baseline].gap or np.nan)

    def withheld(self, model: str) -> str:
        """Return the reason why no circuit-size ratio is reported for `model`, or `""` if one is reported.

        A model that fails the task can have a small circuit, so its size ratio would be misleading.
        """
        for label in (self.baseline, model):
            if not self.summaries[label].can_do:
                return f"{self.task} cannot do {label}" if self.of_tasks else f"{label} cannot do the task"
        if self.kept_gap(model) < MIN_RETAINED_GAP_FRACTION:
            return f"{model} keeps only {self.kept_gap(model):.0%} of the gap"
        for label in (self.baseline, model):
            if not self.size(label):
                return f"{label} never reaches {EFFECT_THRESHOLD}" if label in self.curves else f"{label} has no curve"
        return ""

    def multiplier(self, model: str) -> IntervalEstimate:
        """Return the baseline's circuit size divided by that of `model`, and the bounds of its 95% interval.

        All three values are NaN if `withheld(model)` returns a reason.
        """
        if model not in self._size_ratio_cache:
            self._size_ratio_cache[model] = self._estimate_size_ratio(model)
        return self._size_ratio_cache[model]

    def verdict(self, model: str, level: str) -> str:
        """Return a clause that states whether `model` requires fewer or more members of `level` than the baseline."""
        if reason := self.withheld(model):
            return f"no size ratio, since {reason}"
        ratio, low, high = self.multiplier(model)
        if np.isnan(low):
            return f"the size ratio is {ratio:.2f}, on too few pairs for an interval"
        estimate = f"size ratio {ratio:.2f}, 95%: {low:.2f} to {high:.2f}"
        if low <= 1 <= high:
            return f"no difference was found ({estimate})"
        return f"{'fewer' if ratio > 1 else 'more'} {level}s are needed ({estimate})"

    @cached_property
    def _size_ratio_cache(self) -> dict[str, IntervalEstimate]:
        return {}

    def _estimate_size_ratio(self, model: str) -> IntervalEstimate:
        if self.withheld(model):
            return np.nan, np.nan, np.nan
        is_paired = not self.of_tasks
        if self.by_error:
            return estimate_ratio_by_error(self.splits[self.baseline], self.splits[model], is_paired)
        if not self.splits:  # a file of format version 1 stores only the first split
            return estimate_ratio_by_threshold([self.curves[self.baseline]], [self.curves[model]], is_paired)
        return estimate_ratio_by_threshold(self.splits[self.baseline].curves, self.splits[model].curves, is_paired)


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result, Stoppable):
    """The circuit sizes of several models or tasks, and their ratios to a baseline.

    A `multiplier` above 1 means that a model requires fewer members than the baseline. It implies no saving in compute.

    Attributes:
        level: The level of the members.
        ranking: `"task"` or `"prompt"`.
        method: A description of the ranking method.
        panels: One `Panel` per task, or a single one if tasks are compared on one model.
        rehearsed: The labels of the models that were trained on task prompts.
        stop_reason: `"timeout"`, `"interrupt"` or None. If it is not None, `is_finished` is False, and only the
            models and tasks that were measured completely have curves.

    Example:
        >>> comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
        >>> comparison.panels[0].multiplier("b")
        (1.0, 1.0, 1.0)
    """

    level: str
    ranking: str
    method: str
    panels: tuple[Panel, ...]
    rehearsed: tuple[str, ...] = ()
    stop_reason: str | None = None
    TERMS = ("circuit", "effect", "explained effect", "error", "multiplier", "interval", "held-out")
    leading_finding_count: ClassVar = -1

    def to_frame(self) -> pd.DataFrame:
        """Return one row per task and model, with its metric values, its circuit size and its size ratio."""
        frame = pd.DataFrame([_build_row(panel, label) for panel in self.panels for label in panel.summaries])
        integer_columns = ("shared",) if self.panels[0].by_error else ("size", "stable_size", "shared")
        frame = frame.astype(dict.fromkeys(integer_columns, "Int64"))
        return frame.set_index(["task", "model"]).rename_axis(columns="noise")

    def to_preview_frame(self) -> pd.DataFrame:
        frame = self.to_frame()
        frame.insert(2, "gap", frame["clean"] - frame["corrupt"])
        return frame

    def format_label(self, model: str) -> str:
        """Return the label `model`, with a suffix if it is in `rehearsed`."""
        return f"{model} (rehearsed)" if model in self.rehearsed else model

    def shared(self, task: str | None = None) -> dict[str, str]:
        """Classify each member of any model's circuit on `task` by the models that use it.

        A member that is not in all circuits is tested by its exact noising effect on held-out pairs, with a paired
        95% interval of the difference between models. The interval is not corrected for multiple comparisons.

        Args:
            task: The task's name. The default is the first task.

        Returns:
            For each member: `"all"` if it is in every circuit; `"only A"` if its effect in the other models is below
            half of that in A; `"stronger in A"` if it is only smaller; `"no difference found"`; or `"not tested"`, if
            a model has no such member or no gap, or the result holds no effect for it.

        Raises:
            ValueError: No panel has the name `task`.

        Example:
            >>> comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
            >>> comparison.shared()["a0.h1"]
            'all'
        """
        panel = self._get_panel(task)
        classes = {}
        for name, present_in in panel.get_labels_by_member().items():
            absent_from = [label for label in panel.summaries if label not in present_in]
            classes[name] = classify_member(name, present_in, absent_from, panel.effects, not panel.of_tasks)
        return classes

    def plot(self) -> Figure:
        """Plot the curves that determine the circuit sizes, with a marker for each size and size ratio.

        The y-axis is the per-prompt error for `method="mask"`, and otherwise the explained effect. For links ranked by
        prompt, a second column shows the cumulative attribution.
        """
        all_splits = (splits for panel in self.panels for splits in panel.splits.values())
        has_attribution = any(splits.attribution is not None for splits in all_splits)
        if has_attribution:
            return plot_link_comparison(self)
        return self.plot_errors() if self.panels[0].by_error else self.plot_explained()

    def plot_explained(self) -> Figure:
        """Plot the explained effect against the circuit size, as in Draye et al., and mark where it reaches 0.9.

        Returns:
            A plotly figure with one subplot per panel. For `method="mask"` its ratios differ from those of the table,
            which are read from the per-prompt error.

        Example:
            >>> comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
            >>> comparison.plot_explained().layout.title.text
            'Explained effect against heads kept'
        """
        return plot_comparison(self, "explained")

    def plot_errors(self) -> Figure:
        """Plot the per-prompt error against the circuit size. `method="mask"` derives circuit sizes from these curves.

        Returns:
            A plotly figure with one subplot per panel.

        Example:
            >>> comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
            >>> type(comparison.plot_errors()).__name__
            'Figure'
        """
        return plot_comparison(self, "error")

    def plot_series(self) -> Figure:
        """Plot each task's size ratio against the models in their input order, such as a series of checkpoints.

        Returns:
            A plotly figure with one line per task.

        Example:
            >>> comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
            >>> list(map(float, comparison.plot_series().data[0].y))
            [1.0, 1.0]
        """
        return plot_size_ratio_series(self)

    def plot_patterns(self, task: str | None = None) -> Figure:
        """Plot the attention patterns of the top-ranked heads in each model, on one prompt of `task`.

        Args:
            task: The task's name. The default is the first task.

        Returns:
            A plotly figure with one heatmap per model and head.

        Raises:
            ValueError: No panel has the name `task`, or its patterns were not recorded.

        Example:
            >>> comparison = circuits.compare({"a": model, "b": model}, task, method="patching", splits=2)
            >>> comparison.plot_patterns().data[0].type
            'heatmap'
        """
        if (patterns := self._get_panel(task).patterns) is None:
            raise ValueError(
                'Patterns are recorded only for loaded models of equal dimensions, with ranking="task". '
                "Use attention_patterns."
            )
        return patterns.plot()

    def figures(self) -> list[Figure]:
        """Return all figures that apply to this protocol, level and model count."""
        first_panel = self.panels[0]
        model_count = len(first_panel.summaries)
        figures = [self.plot()]
        if first_panel.by_error:
            figures.append(self.plot_explained())
        if model_count > 3 and not first_panel.of_tasks:
            figures.append(self.plot_series())
        if self.level == "head" and model_count <= 3 and any(self.shared(panel.task) for panel in self.panels):
            figures.append(plot_shared_heads(self))
        return figures + [panel.patterns.plot() for panel in self.panels if panel.patterns]

    def get_provenances(self) -> list[Any]:
        return [summary.provenance for panel in self.panels for summary in panel.summaries.values()]

    def findings(self) -> list[str]:
        """Return sentences that state each circuit-size ratio, any sizes that are upper bounds, and the protocol."""
        conclusions = [
            f"{panel.task}, {self.format_label(label)} against {panel.baseline}: {panel.verdict(label, self.level)}."
            for panel in self.panels
            for label in list(panel.summaries)[1:]
        ]
        upper_bounds = [
            f"{panel.task}, {label}: {sentence}"
            for panel in self.panels
            if not panel.by_error
            for label, curve in panel.curves.items()
            for sentence in curve.describe_upper_bound(EFFECT_THRESHOLD)
        ]
        return self._mark_findings([*conclusions, *upper_bounds, self.describe_protocol()])

    def describe_protocol(self) -> str:
        """Return sentences that state how the circuit sizes were measured, and which components were ablated."""
        members = f"{self.level.capitalize()}s"
        if self.panels[0].by_error:
            all_splits = (splits for panel in self.panels for splits in panel.splits.values())
            split_count = max((len(splits.curves) for splits in all_splits), default=0)
            return (
                f"{members} needed for a per-prompt error of {ERROR_LEVELS[0]} to {ERROR_LEVELS[-1]}: the geometric "
                f"mean over {split_count} splits, ranked by {self.method} on half of the pairs and scored on the "
                f"other half. {self._describe_scopes()}"
            )
        sample = "held-out pairs" if self.ranking == "task" else "each pair itself (in-sample)"
        return (
            f"{members} needed to explain {EFFECT_THRESHOLD} of the effect: one ranking per {self.ranking} by "
            f"{self.method}, scored on {sample}. {self._describe_scopes()}"
        )

    def _describe_scopes(self) -> str:
        """Return the description of the circuits' scope, per model and task if the scopes differ."""
        labels_by_description: dict[str, dict[str, None]] = {}
        for panel in self.panels:
            for label, curve in panel.curves.items():
                description = (curve.provenance.scope or CircuitScope(self.level)).describe()
                labels_by_description.setdefault(description, {})[f"{label} ({panel.task})"] = None
        if len(labels_by_description) == 1:
            return next(iter(labels_by_description))
        return " ".join(f"For {', '.join(labels)}: {text}" for text, labels in labels_by_description.items())

    def _get_panel(self, task: str | None) -> Panel:
        for panel in self.panels:
            if task in (None, panel.task):
                return panel
        task_names = ", ".join(panel.task for panel in self.panels)
        raise ValueError(f"There is no task {task!r} in this comparison. Use {task_names}.")


def _build_row(panel: Panel, label: str) -> dict[str, Any]:
    """Return the row of `Comparison.to_frame` for the entry `label` of `panel`."""
    summary = panel.summaries[label]
    splits = panel.splits.get(label)
    task_name, model_label = (label, panel.task) if panel.of_tasks else (panel.task, label)
    row: dict[str, Any] = {
        "task": task_name,
        "model": model_label,
        "clean": summary.clean.mean(),
        "corrupt": summary.corrupt.mean(),
        "accuracy": summary.accuracy,
        "kept_gap": panel.kept_gap(label),
        "size": panel.size(label),
    }
    if panel.by_error:
        for error_level in (ERROR_LEVELS[0], ERROR_LEVELS[-1]):
            row[f"size_at_{error_level}"] = None if splits is None else splits.compute_mean_size([error_level])
    else:
        row["stable_size"] = panel.curves[label].stable_size_at(EFFECT_THRESHOLD) if label in panel.curves else None
    if splits is not None and splits.attribution is not None:
        row["holding_90%"] = splits.count_links_for_fraction(EFFECT_THRESHOLD)
    if label == panel.baseline:
        return row | {"multiplier": np.nan, "low": np.nan, "high": np.nan, "shared": None, "note": ""}
    row["multiplier"], row["low"], row["high"] = panel.multiplier(label)
    members = set(panel.circuit(label))
    row["shared"] = len(members & set(panel.circuit(panel.baseline))) if members else None
    return row | {"note": panel.withheld(label)}
