"""The scope of a circuit: which components its evaluation ablates, and which run intact."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ..model_dimensions import ModelDimensions
from ..prompts.position_rules import PositionRules
from ..sites import LevelProperties, get_level_properties
from .terminology import ABLATION_PHRASES


@dataclass(frozen=True)
class CircuitScope:
    """The set of members that are ablated unless a circuit contains them. No other component is ablated.

    Attributes:
        level: The type of the members, such as `"head"` or `"edge"`.
        layers: The layers whose members can be ablated, or None for all layers.
        hosts: At the feature level, the activations that have dictionaries.
        ablation: `"corrupt"`, `"mean"`, `"zero"`, `"corpus_mean"` or `"resample"`.
        positions: The position names that the members use.
        position_rules: The definitions of those names, or None if each task resolves them independently.
        shape: The model's dimensions, if known.
        means_digest: The digest of the result of `compute_means`, if that is the ablation.
    """

    level: str
    layers: tuple[int, ...] | None = None
    hosts: tuple[str, ...] = ()
    ablation: str = "corrupt"
    positions: tuple[str, ...] = ()
    position_rules: PositionRules | None = None
    shape: ModelDimensions | None = field(default=None, compare=False, repr=False)
    means_digest: str = field(default="", repr=False)

    @classmethod
    def from_dimensions(
        cls,
        dimensions: ModelDimensions,
        level: str,
        layers: Iterable[int] | None,
        ablation: str,
        positions: Collection[str],
        position_rules: PositionRules | None,
    ) -> CircuitScope:
        """Build a normalized scope.

        `layers` is stored as None if it excludes no layer. `position_rules` is stored as None if `positions` does not
        depend on it.
        """
        selected_layers = None if layers is None else tuple(sorted(set(layers)))
        if selected_layers is not None and not _find_excluded_layers(dimensions, level, selected_layers):
            selected_layers = None
        if position_rules is not None and not position_rules.applies_to(positions):
            position_rules = None
        hosts = tuple(map(str, dimensions.features)) if get_level_properties(level).needs_dictionaries else ()
        return cls(level, selected_layers, hosts, ablation, tuple(positions), position_rules, dimensions)

    @property
    def is_implied_by_names(self) -> bool:
        """Whether the members' names alone determine this scope. A list of heads does not imply the node level."""
        has_settings = self.layers is not None or self.hosts or self.position_rules or self.ablation != "corrupt"
        return not has_settings and self._level_properties.is_implied_by_names

    def describe(self) -> str:
        """Return sentences that state the ablated components, the ablation type and the intact components.

        All headlines, captions and reports use this text.

        Example:
            >>> print(circuits.Circuit(["a0.h1"], ablation="zero").scope.describe())
            Outside the circuit, all heads are set to zero. The embeddings and all MLPs run intact.
        """
        sentences = [f"Outside the circuit, {self._describe_ablated_members()} {ABLATION_PHRASES[self.ablation]}."]
        if self._level_properties.has_edge_members:
            sentences.append("That includes edges from the embeddings and the MLPs, so no other path runs intact.")
        else:
            sentences.append(f"{_join_phrases(['The embeddings', *self._list_intact_components()])} run intact.")
        if self.shape is not None and self.shape.has_layer_embeddings:
            sentences.append("The embedding that each layer adds for the prompt's own tokens is never ablated.")
        if self.positions and not self._level_properties.has_key_positions:
            sentences.append("A member with a position is kept only there, and is ablated at every other token.")
        if self.position_rules is not None and self.position_rules.remainder_name in self.positions:
            sentences.append(self.position_rules.describe_remainder())
        return " ".join(sentences)

    @property
    def _level_properties(self) -> LevelProperties:
        return get_level_properties(self.level)

    @property
    def _plural_noun(self) -> str:
        if self._level_properties.has_node_members and self.shape is not None and not self.shape.d_mlp:
            return "heads"  # an attention-only model
        return self._level_properties.plural_noun

    def _describe_ablated_members(self) -> str:
        host_phrase = f" at {_join_phrases(self.hosts)}" if self.hosts else ""
        if self.layers is None:
            return f"all {self._plural_noun}{host_phrase}"
        return f"the {self._plural_noun}{host_phrase} in {describe_layers(self.layers)}"

    def _list_intact_components(self) -> list[str]:
        """Return a noun phrase for each type of component that is never ablated, except the embeddings."""
        dimensions = self.shape
        phrases = []
        if self._level_properties.ablates_only_attention:
            if dimensions is None or dimensions.d_mlp:
                phrases.append("all MLPs")
            if dimensions is not None and dimensions.linear_layers:
                phrases.append(f"the linear attention in {describe_layers(dimensions.linear_layers)}")
        phrases += self._level_properties.intact_modules
        if self.layers is not None:
            excluded_layers = [] if dimensions is None else _find_excluded_layers(dimensions, self.level, self.layers)
            layer_phrase = describe_layers(excluded_layers) if excluded_layers else "all other layers"
            phrases.append(f"the {self._plural_noun} in {layer_phrase}")
        return phrases


def describe_layers(layers: Sequence[int] | None) -> str:
    """Format `layers` as a phrase such as "layer 2" or "layers 0, 1 and 4 to 11". None means all layers."""
    if layers is None:
        return "all layers"
    phrases: list[str] = []
    # Consecutive layers have the same difference between their value and their index.
    for _, group in groupby(enumerate(sorted(layers)), lambda item: item[1] - item[0]):
        consecutive = [layer for _, layer in group]
        phrases += [f"{consecutive[0]} to {consecutive[-1]}"] if len(consecutive) > 2 else map(str, consecutive)
    return f"{'layer' if len(layers) == 1 else 'layers'} {_join_phrases(phrases)}"


def _find_excluded_layers(dimensions: ModelDimensions, level: str, layers: Collection[int]) -> list[int]:
    """Return the layers that have members of `level` and are not in `layers`."""
    sites = get_level_properties(level).member_sites
    available_layers = {layer for site in sites for layer in dimensions.get_layers_with_site(site)}
    return sorted(available_layers - set(layers))


def _join_phrases(phrases: Sequence[str]) -> str:
    """Join `phrases` in the form "a, b and c"."""
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}" if len(phrases) > 1 else "".join(phrases)
