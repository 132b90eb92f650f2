"""The base class of all results: tables, figures, selection of pairs, display and saving."""

from collections.abc import Sized
from dataclasses import replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
lazy from plotly.graph_objects import Figure

from ..io.spreadsheet_export import encode_csv
from ..io.storage import write_file_atomically
from ..prompts.selection import Selection, resolve_selection
from .columns import drop_name_columns
from .display import MAX_DISPLAY_ROWS, collect_nested_notes, render_html, render_text
from .figure_text import FigureText
from .serialization import save_result
from .terminology import GLOSSARY, list_setup_terms
lazy from ..plots.export.files import save_result_figure, show_result_figure


class Result:
    """The base class of results. A subclass is a dataclass that implements `to_frame`, `plot` and `findings`.

    Attributes:
        PER_PAIR: The fields that `select` indexes: arrays whose last axis is the pair, and nested results.
        TERMS: The terms that a report defines for this type of result: names in `terminology.GLOSSARY`, or
            `(name, definition)` pairs. `get_terms` adds those that follow from the level and the provenance.
        leading_finding_count: The number of findings that a report puts before the first figure. -1 means all but
            the last.
    """

    PER_PAIR: ClassVar[tuple[str, ...]] = ()
    TERMS: ClassVar[tuple[str | tuple[str, str], ...]] = ()
    leading_finding_count: ClassVar[int] = 1

    def to_frame(self) -> pd.DataFrame:
        """Return the complete result as a data frame."""
        raise NotImplementedError

    def plot(self) -> Figure:
        """Return the main plotly figure."""
        raise NotImplementedError

    def findings(self) -> list[str]:
        """Return sentences that summarize the values and the method."""
        raise NotImplementedError

    def figures(self) -> list[Figure]:
        """Return all plotly figures that a report includes, the main figure first.

        Example:
            >>> len(circuits.patch(model, task).figures())
            1
        """
        return [self.plot()]

    def save_figure(
        self, path: str | PathLike[str], *, width: float | None = None, figure: int | str = 0
    ) -> FigureText:
        """Write a figure to `path`, laid out for `width` with text of at least 7 points. No browser is needed.

        The height follows from the content. The file has no title or caption: they are returned as text.

        Args:
            path: The output file, which is replaced atomically. Its suffix is .pdf, .svg or .png (300 dpi).
            width: The printed width in inches, from 2.5 to 20. The default is 6.75, and one column is about 3.3.
            figure: An index into `figures()`, or the suffix of a `plot_*` method, such as `"wiring"`.

        Returns:
            The `title` and the `caption`. The caption explains each mark, and states what was cropped to fit.

        Raises:
            ValueError: If the suffix, `width` or `figure` is invalid. The message lists the result's figures.
            OSError: If the file cannot be written.

        Example:
            >>> circuits.patch(model, task).save_figure("heads.pdf", width=3.3).title
            'Denoising effect of each head, as a fraction of the gap'
        """
        return save_result_figure(self, path, width, figure)

    def show_figure(self, figure: int | str = 0, *, width: float | None = None) -> None:
        """Display the figure of `save_figure` in a notebook, as a PNG image with its caption. GitHub renders it.

        Args:
            figure: An index into `figures()`, or the suffix of a `plot_*` method.
            width: The width in inches, by default 6.75.

        Raises:
            ValueError: If `width` or `figure` is invalid.

        Example:
            >>> circuits.patch(model, task).show_figure(width=3.3)
            <IPython.core.display.Image object>
            <IPython.core.display.HTML object>
        """
        show_result_figure(self, width, figure)

    def get_terms(self) -> dict[str, str]:
        """Return the definition of each term that the findings, the table and the figures use."""
        kinds = [getattr(self, name, None) for name in ("level", "site", "sample")]
        terms = [*list_setup_terms(kinds, self.get_provenances()), *self.TERMS]
        if getattr(self, "positions", None):
            terms.append("position")
        return dict((term, GLOSSARY[term]) if isinstance(term, str) else term for term in terms)

    def headline(self) -> list[str]:
        """Return the lines that precede the table in printed output and reports: the findings, then all notes.

        The notes include each warning of the call that produced the result, even if it was filtered.

        Example:
            >>> any("24 pairs" in line for line in circuits.patch(model, task).headline())
            True
        """
        return [*self.findings(), *self.collect_notes()]

    def collect_notes(self) -> list[str]:
        """Return the notes of this result and of its nested results, without duplicates."""
        return collect_nested_notes(self)

    def get_provenances(self) -> list[Any]:
        """Return one `Provenance` for each task that the result was measured on."""
        provenance = getattr(self, "provenance", None)
        return [] if provenance is None else [provenance]

    def select(self, pairs: Selection) -> Self:
        """Restrict the result to `pairs`, without running the model. Effects are normalized by the subset's gap.

        Args:
            pairs: Indices, a boolean mask over the pairs, or a slice, as for `Task.select`.

        Returns:
            A result of the same type. A circuit or ranking that was evaluated is not searched for again.

        Raises:
            ValueError: If the result has no per-pair values, if `pairs` is empty or out of range, or if the subset
                would change the means of a mean ablation.

        Example:
            >>> circuits.patch(model, task).select(slice(8)).provenance.n_pairs
            8
        """
        provenance = self._get_pair_provenance()
        indices = resolve_selection(pairs, provenance.n_pairs)
        if self._uses_mean_ablation():
            _check_means_unchanged(provenance, indices)
        return self._select_indices(indices)

    def by(self, label: str = "template") -> pd.DataFrame:
        """Group the pairs by `label`, and return the concatenated tables of the groups.

        Each group's effects are normalized by that group's gap, as in `select`.

        Args:
            label: `"template"`, or a key of the pairs' `labels`.

        Returns:
            A data frame whose outer index level is the label's value. The column `pairs` is the group's size.

        Raises:
            ValueError: If no pair has `label`, or if `select` rejects a group.

        Example:
            >>> list(circuits.patch(model, task).by("template").index.names)
            ['template', 'component']
        """
        groups = self._get_pair_provenance().clusters.group_by_label(label)
        frames = [self.select(indices).to_group_frame().assign(pairs=len(indices)) for indices in groups.values()]
        return pd.concat(frames, keys=list(groups), names=[label])

    def to_group_frame(self) -> pd.DataFrame:
        """Return the table that the method `by` concatenates for each group of pairs."""
        return self.to_frame()

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the table for displays and reports, before their row limits apply."""
        return self.to_frame()

    def describe_omitted_rows(self, displayed_count: int) -> str:
        """Return a truncation notice if the table has more than `displayed_count` rows, and otherwise `""`."""
        row_count = len(self) if isinstance(self, Sized) else len(self.to_frame())
        if displayed_count >= row_count:
            return ""
        return f"{displayed_count} of {row_count:,} rows are shown. The full table is in to_frame(), or the CSV."

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result to `path` atomically, for `circuits.load`. An existing file is replaced.

        Args:
            path: The output file. The format is JSON if its suffix is .json, and otherwise safetensors.

        Raises:
            ValueError: If `path` is a directory, or has the suffix of a table or figure format.
            OSError: If the file cannot be written.

        Example:
            >>> circuits.patch(model, task).save("effects.safetensors")
            >>> circuits.load("effects.safetensors").provenance.n_pairs
            24
        """
        save_result(self, path)

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write `to_frame()` to `path` as CSV. The file has no provenance or notes, and `load` cannot read it.

        Args:
            path: The output file. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.

        Raises:
            ValueError: If `path` is a directory.
            OSError: If the file cannot be written.

        Example:
            >>> import pandas as pd
            >>> circuits.patch(model, task).to_csv("effects.csv")
            >>> len(pd.read_csv("effects.csv"))
            8
        """
        write_file_atomically(path, encode_csv(self.to_frame().reset_index()))

    def __repr__(self) -> str:
        return render_text(*self._get_display_content())

    def _repr_html_(self) -> str:
        return render_html(*self._get_display_content())

    def _get_display_content(self) -> tuple[list[str], pd.DataFrame, str]:
        """Return the headline, the truncated table and its truncation notice."""
        frame = drop_name_columns(self.to_preview_frame()).head(MAX_DISPLAY_ROWS)
        return self.headline(), frame, self.describe_omitted_rows(len(frame))

    def _select_indices(self, indices: list[int]) -> Self:
        """Implement `select` for validated, non-negative `indices`. Subclasses may override this."""
        changes = {name: _select_pairs(getattr(self, name), indices) for name in self.PER_PAIR}
        if "provenance" in vars(self):
            changes["provenance"] = self._get_pair_provenance().select(indices)
        return replace(self, **changes)  # type: ignore[type-var]

    def _uses_mean_ablation(self) -> bool:
        return self._get_pair_provenance().depends_on_other_pairs

    def _get_pair_provenance(self) -> Any:
        """Return the provenance. Raise ValueError if the result has no per-pair values or no clusters."""
        provenance = getattr(self, "provenance", None)
        if not self.PER_PAIR or provenance is None or provenance.clusters is None:
            raise ValueError(
                f"This {type(self).__name__} stores no labelled per-pair values, so it cannot be split. "
                "Repeat the call on each subset of the task, from task.select."
            )
        return provenance


def _check_means_unchanged(provenance: Any, indices: list[int]) -> None:
    """Raise ValueError unless `indices` selects all pairs of each mean-ablation group equally often."""
    selection_counts = np.bincount(indices, minlength=provenance.n_pairs)
    # A result without `mean_groups` is from a release that averaged within templates.
    groups = np.array(provenance.mean_groups or provenance.clusters.templates)
    if any(np.ptp(selection_counts[groups == group]) for group in np.unique(groups[indices])):
        raise ValueError(
            f"This result used an ablation that depends on all {provenance.n_pairs} pairs (resample or mean ablation), "
            f"and the {len(indices)} selected pairs have other means. Run the call again on task.select(pairs)."
        )


def _select_pairs(value: Any, indices: list[int]) -> Any:
    """Index the pair axis of the field `value` with `indices`, recursing into results, dicts and nested tuples."""
    if isinstance(value, Result):
        return value.select(indices)
    if isinstance(value, dict):
        return {key: _select_pairs(item, indices) for key, item in value.items()}
    if not isinstance(value, tuple):
        return value[..., indices]
    if all(isinstance(row, tuple) for row in value):  # a table of strings, or the empty default of an absent field
        return tuple(_select_pairs(row, indices) for row in value)
    return tuple(value[index] for index in indices)
