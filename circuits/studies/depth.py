"""Counts attention heads by category label, such as head type, in bins of layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pandas as pd
lazy from plotly.graph_objects import Figure

from ..components import parse_components, parse_member
from ..model_dimensions import ModelDimensions
from ..results.base import Result
from ..results.provenance import get_model_name, get_package_versions
lazy from ..plots.depth import plot_depth_chart

BIN_COUNT = 4


@dataclass(frozen=True, repr=False, eq=False)
class DepthChart(Result):
    """The number of heads with each category label in four layer bins. Layer l of n is in bin ⌊4·l / n⌋.

    Attributes:
        title: The figure's title.
        model: The model's name.
        n_layers: The model's layer count.
        categories: The category of each head, by head name.
        versions: The package versions that produced the chart.

    Example:
        >>> circuits.studies.by_depth(model, {"0.1": "mover"}).categories
        {'a0.h1': 'mover'}
    """

    title: str
    model: str
    n_layers: int
    categories: dict[str, str]
    versions: dict[str, str]
    TERMS = ("head",)

    def to_frame(self) -> pd.DataFrame:
        """Return the head counts, with one row per bin and one column per category, in descending frequency."""
        boundaries = sorted({-(-index * self.n_layers // BIN_COUNT) for index in range(BIN_COUNT + 1)})
        bin_labels = [f"[{start}, {stop})" for start, stop in pairwise(boundaries)]
        layers = [parse_member(head).layer for head in self.categories]  # type: ignore[union-attr]
        head_bins = pd.cut(layers, boundaries, right=False, labels=bin_labels)
        counts = pd.crosstab(head_bins, pd.Series(self.categories.values()), dropna=False)
        counts = counts.reindex(bin_labels, fill_value=0)
        sorted_categories = counts.sum().sort_values(ascending=False, kind="stable").index
        return counts[sorted_categories].rename_axis(index="layers", columns=None)

    def plot(self) -> Figure:
        """Plot the distribution of categories in each bin."""
        return plot_depth_chart(self)

    def findings(self) -> list[str]:
        """Return a sentence with the title, the head count and the model's name."""
        return [f"{self.title}: {len(self.categories)} heads of {self.model}, by layer."]


def by_depth(model: Any, categories: Mapping[Any, Any], *, rest: str | None = None, title: str = "Heads") -> DepthChart:
    """Count the heads with each label in `categories`, in four bins of layers. `model` is not run.

    Args:
        model: The model whose layer count defines the bins.
        categories: `{head: category}`, such as the output of `Roles.categories`, `Comparison.shared` or
            `VocabularyMaps.read_audit`.
        rest: The category of the heads that are not in `categories`. None excludes them from the counts.
        title: The figure's title.

    Returns:
        A `DepthChart`.

    Raises:
        ValueError: If `categories` is empty, has a duplicate head, or has a key that is not a head of `model`.

    Example:
        >>> chart = circuits.studies.by_depth(model, {"a0.h1": "circuit", "a1.h2": "circuit"}, rest="other")
        >>> chart.to_frame().to_dict("list")
        {'other': [3, 3], 'circuit': [1, 1]}
    """
    dimensions = ModelDimensions.from_model(model)
    if not isinstance(categories, Mapping) or not categories:
        raise ValueError('categories must map at least one head to its category, as in {"a9.h6": "name mover"}.')
    heads = [parse_components([name], ("head",), "charted by depth")[0].node for name in categories]
    dimensions.check_members(heads)
    head_names = list(map(str, heads))
    if duplicates := [name for name, count in pd.Series(head_names).value_counts().items() if count > 1]:
        raise ValueError(f"{duplicates[0]} occurs twice in categories. Assign each head one category.")
    head_categories = {} if rest is None else dict.fromkeys(map(str, dimensions.list_components("head")), rest)
    head_categories.update(zip(head_names, map(str, categories.values()), strict=True))
    return DepthChart(title, get_model_name(model), dimensions.n_layers, head_categories, dict(get_package_versions()))
