"""Groups the pairs of a sample into the independent units and templates that a cluster bootstrap resamples."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from ..io.rows import normalize_column_name
from .splits import MIN_HELD_OUT_TEMPLATES, MIN_TEMPLATES, find_linked_clusters, get_link_keys


@dataclass(frozen=True, eq=False)
class Clusters:
    """The independent resampling units of a cluster bootstrap, and the template and labels, for each prompt pair.

    Pairs with the same clean prompt, or with the same two prompts swapped, form one unit. If a connected component has
    more than two clean prompts, each of its prompts is a unit instead, and each of its pairs has two units.

    Attributes:
        units: The two unit indices of each pair, which are equal if the pair has one unit.
        templates: The index of each pair's template in `template_names`.
        template_names: The distinct templates. None represents pairs without a template.
        by_template: Whether the templates are treated as a sample, so that intervals also resample them.
        labels: For each label name, its value on each pair.
        prompt_ranks: The ranks of each pair's clean and corrupt prompt among the sorted distinct prompts.
        min_templates: The minimum number of templates for `by_template`.
    """

    units: Int[np.ndarray, "pair 2"]
    templates: Int[np.ndarray, " pair"]
    template_names: tuple[str | None, ...]
    by_template: bool = False
    labels: dict[str, tuple[str | None, ...]] = field(default_factory=dict)
    prompt_ranks: Int[np.ndarray, "pair 2"] | None = None
    min_templates: int = MIN_HELD_OUT_TEMPLATES

    @classmethod
    def from_prompts(cls, prompts: Sequence[tuple[Any, Any]], templates: Sequence[str | None]) -> Clusters:
        """Build the clusters from each pair's `(clean, corrupt)` entry in `prompts` and its entry in `templates`.

        Units and templates are numbered by content, so that seeded resampling is independent of pair order.
        """
        sorted_prompts = sorted({prompt for pair in prompts for prompt in pair})
        rank_by_prompt = {prompt: rank for rank, prompt in enumerate(sorted_prompts)}
        prompt_ranks = np.array([[rank_by_prompt[clean], rank_by_prompt[corrupt]] for clean, corrupt in prompts])
        index_by_template = {name: index for index, name in enumerate(sorted(set(templates), key=repr))}
        template_indices = np.array([index_by_template[name] for name in templates])
        return cls(_assign_units(prompt_ranks), template_indices, tuple(index_by_template), prompt_ranks=prompt_ranks)

    @classmethod
    def from_pair_count(cls, pair_count: int) -> Clusters:
        """Build the clusters of `pair_count` independent pairs that have no template."""
        units = np.arange(pair_count).repeat(2).reshape(pair_count, 2)
        return cls(units, np.zeros(pair_count, dtype=np.int64), (None,))

    @property
    def unit_count(self) -> int:
        """The number of independent resampling units."""
        return int(self.units.max()) + 1

    def select(self, pair_indices: Sequence[int] | Int[np.ndarray, " selected"]) -> Clusters:
        """Return the clusters of the pairs at `pair_indices`, which may contain duplicates."""
        if self.prompt_ranks is None:
            prompt_ranks = None
            selected_units = self.units[pair_indices]
            units = np.unique(selected_units, return_inverse=True)[1].reshape(-1, 2)
        else:
            # Pairs that were linked only through an unselected pair become independent.
            prompt_ranks = self.prompt_ranks[pair_indices]
            units = _assign_units(prompt_ranks)
        selected_templates = self.templates[pair_indices]
        used_templates, templates = np.unique(selected_templates, return_inverse=True)
        return replace(
            self,
            units=units,
            templates=templates,
            template_names=tuple(self.template_names[index] for index in used_templates),
            labels={name: tuple(values[index] for index in pair_indices) for name, values in self.labels.items()},
            by_template=self.by_template and len(used_templates) >= self.min_templates,
            prompt_ranks=prompt_ranks,
        )

    def with_labels(self, pair_labels: Sequence[Mapping[str, str]]) -> Clusters:
        """Return a copy that stores `pair_labels`, with None where a pair lacks a label."""
        names = dict.fromkeys(name for labels in pair_labels for name in labels)
        return replace(self, labels={name: tuple(labels.get(name) for labels in pair_labels) for name in names})

    def group_by_label(self, label: str) -> dict[str | None, list[int]]:
        """Return the pair indices for each value of `label`, which is a label name or `"template"`."""
        values_by_label = {"template": tuple(self.template_names[index] for index in self.templates)} | self.labels
        values = values_by_label.get(label) or values_by_label.get(normalize_column_name(label))
        if values is None:
            raise ValueError(
                f"The pairs have no label {label!r}. Use one of {', '.join(values_by_label)}, or pass labels= to "
                "PromptPair."
            )
        groups: dict[str | None, list[int]] = {}
        for index, value in enumerate(values):
            groups.setdefault(value, []).append(index)
        return groups

    def with_template_resampling(self, held_out_templates: bool) -> Clusters:
        """Return a copy with `by_template` set to whether the number of templates is at least a minimum.

        The minimum is `MIN_HELD_OUT_TEMPLATES` if `held_out_templates` is True, and `MIN_TEMPLATES` otherwise.
        """
        min_templates = MIN_HELD_OUT_TEMPLATES if held_out_templates else MIN_TEMPLATES
        return replace(self, by_template=len(self.template_names) >= min_templates, min_templates=min_templates)

    def get_template_masks(self) -> dict[str | None, Bool[np.ndarray, " pair"]]:
        """Return a boolean mask over the pairs for each template."""
        return {name: self.templates == index for index, name in enumerate(self.template_names)}


def _assign_units(prompt_ranks: Int[np.ndarray, "pair 2"]) -> Int[np.ndarray, "pair 2"]:
    """Return each pair's two bootstrap resampling-unit indices, in the lexicographic order of `prompt_ranks`."""
    order = np.lexsort(prompt_ranks.T[::-1])
    sorted_pairs = prompt_ranks[order].tolist()
    unit_by_key: dict[Hashable, int] = {}
    units = np.zeros((len(sorted_pairs), 2), dtype=np.int64)
    for cluster_id, cluster in enumerate(find_linked_clusters([get_link_keys(*pair) for pair in sorted_pairs])):
        has_prompt_units = len({sorted_pairs[index][0] for index in cluster}) > 2
        for index in cluster:
            keys = [("prompt", rank) for rank in sorted_pairs[index]] if has_prompt_units else [cluster_id] * 2
            units[order[index]] = [unit_by_key.setdefault(key, len(unit_by_key)) for key in keys]
    return units
