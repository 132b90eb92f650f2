"""Defines interventions as typed values, and builds their masks.

An `Intervention` repeats a base run with patches applied. Each kind of patch is a frozen dataclass, and the engine
dispatches on its type. In every mask, 1 applies the operation and 0 leaves the base run unchanged.

    Type              Operation at mask value m
    Replacement       x <- (1 - m) * x + m * x_source
    PathReplacement   the same, with x_source from the forward pass of another intervention
    GradientMask      x <- x + m * (x_source - x_base), to be differentiated at m = 0
    FunctionEdit      x <- function(x, x_source, pair_indices, positions) where m = 1
    PositionCopy      x <- x at another position of the same pass, where m = 1
    EdgeEdit          one of those operations on a node's output, which only the masked readers receive
    EdgeReplacement   as Replacement, for one node's contribution to one reader's input
    EdgeGradientMask  no change; m receives the gradient of an EdgeReplacement at m = 0
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from ..components import Component
from ..model_dimensions import ModelDimensions
from ..prompts.encoding import Side
from .forward_plan import HookSite
from .position_groups import PositionGroups, PositionGroupTable


class ActivationSource(Enum):
    """A run whose activations a patch can read.

    `ActivationSource(ablation)` converts an ablation's name, and `ActivationSource(side)` a side's.
    """

    CLEAN = "clean"
    CORRUPT = "corrupt"
    MEAN = "mean"  # the corrupt runs, averaged over the pairs with the same template and length
    ZERO = "zero"
    CORPUS_MEAN = "corpus_mean"  # one mean over all tokens except the first, which is not ablated
    RESAMPLE = "resample"  # the unablated model on the task's other texts, truncated to each sequence's length
    SOURCE_MODEL = "source model"  # a second model, on the clean prompts
    INTACT_CORRUPT = "intact corrupt"  # the corrupt run without the knockout, which reads its values from this run
    # The clean prompts with all nodes ablated. Edge patches are computed relative to these runs.
    ALL_CORRUPT = "all corrupt"
    ALL_MEAN = "all mean"
    ALL_ZERO = "all zero"
    ALL_CORPUS_MEAN = "all corpus mean"
    ALL_RESAMPLE = "all resample"

    @classmethod
    def from_full_ablation(cls, ablation: ActivationSource) -> ActivationSource:
        """Return the run in which all nodes are replaced from `ablation`."""
        return next(source for source in cls if source.ablation is ablation)

    @property
    def side(self) -> Side:
        """The side of each pair whose token positions index this run's activations."""
        is_corrupt = self in (ActivationSource.CORRUPT, ActivationSource.INTACT_CORRUPT, ActivationSource.MEAN)
        return "corrupt" if is_corrupt else "clean"

    @property
    def ablation(self) -> ActivationSource | None:
        """The source that replaces all nodes in a fully ablated run, or None for any other run."""
        return {
            ActivationSource.ALL_CORRUPT: ActivationSource.CORRUPT,
            ActivationSource.ALL_MEAN: ActivationSource.MEAN,
            ActivationSource.ALL_ZERO: ActivationSource.ZERO,
            ActivationSource.ALL_CORPUS_MEAN: ActivationSource.CORPUS_MEAN,
            ActivationSource.ALL_RESAMPLE: ActivationSource.RESAMPLE,
        }.get(self)


@dataclass(frozen=True, eq=False)
class _SiteMasks:
    """Base class of the patches that select components at hook sites.

    Attributes:
        masks: One `[variant, position_group, component]` mask per hook site. A variant or position-group axis of size
            1 broadcasts. A mask must be on the CPU unless it requires a gradient. At a `"link"` site, the last axis
            has one entry per head and key position group.
    """

    masks: Mapping[HookSite, Shaped[Tensor, "_ _ _"]]

    @property
    def is_replacement(self) -> bool:
        """Whether the patch has no effect at tokens where its source run equals the patched pass."""
        return True

    @property
    def reads_base_run(self) -> bool:
        """Whether the hooks read the base run's recorded activations."""
        return False

    @property
    def needs_all_tokens(self) -> bool:
        """Whether the hooks need all active tokens in each layer, so a pass cannot keep only its output tokens."""
        return False

    @property
    def required_sites(self) -> set[HookSite]:
        """The hook sites whose activations must be recorded before this patch can run."""
        link_sites = {hook_site for hook_site in self.masks if hook_site.site == "link"}
        attention_sites = {HookSite(site, link.layer) for link in link_sites for site in ("pattern", "v")}
        return (self.masks.keys() - link_sites) | attention_sites


@dataclass(frozen=True, eq=False)
class Replacement(_SiteMasks):
    """Replaces the masked activations with those of `source_run`. A fractional mask interpolates linearly."""

    source_run: ActivationSource
    group_table: PositionGroupTable = None


@dataclass(frozen=True, eq=False)
class PathReplacement(_SiteMasks):
    """Replaces the masked activations with their values under `source_intervention`, as path patching requires.

    The values are read before that intervention's patches at the same hook site. A `PathReplacement` must be the only
    patch of its intervention, and cannot be nested.
    """

    source_intervention: Intervention
    group_table: PositionGroupTable = None


@dataclass(frozen=True, eq=False)
class GradientMask(_SiteMasks):
    """Adds `mask * (source_run - base run)`, so that the gradient at a zero mask is an attribution-patching estimate.

    Both terms of the difference are recorded activations, so other patches in the same pass do not change it.
    """

    source_run: ActivationSource
    group_table: PositionGroupTable = None

    @property
    def reads_base_run(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class FunctionEdit(_SiteMasks):
    """Replaces the activation of one component per hook site with the result of `function`.

    Attributes:
        function: Called as `function(activation, source_activation, pair_indices, positions)` on the masked tokens.
            Both activations and the result are `[token, width]`. A link's activation is its term of the head's z.
        source_site: The hook site at which `source_run` is read. By default it is the edited site.
    """

    source_run: ActivationSource
    group_table: PositionGroupTable
    function: Callable[..., Tensor]
    source_site: HookSite | None = None

    @property
    def is_replacement(self) -> bool:
        return False

    @property
    def reads_base_run(self) -> bool:
        return any(hook_site.site == "link" for hook_site in self.masks)  # for the values of inactive tokens

    @property
    def required_sites(self) -> set[HookSite]:
        """The edited hook sites and `source_site`."""
        return super().required_sites | ({self.source_site} if self.source_site else set())


@dataclass(frozen=True, eq=False)
class PositionCopy(_SiteMasks):
    """Replaces the masked activations with those at other positions of the same forward pass.

    `source_run` is the base run. `source_positions` maps each pair's task index and token index to the index to copy.
    """

    source_run: ActivationSource
    group_table: PositionGroupTable
    source_positions: Int[Tensor, "pair pos"]

    @property
    def is_replacement(self) -> bool:
        return False

    @property
    def reads_base_run(self) -> bool:
        return True

    @property
    def needs_all_tokens(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class EdgeEdit(_SiteMasks):
    """Applies `operation` to one node's output, and adds the change to the inputs of the masked readers only.

    Unlike an `EdgeReplacement`, it runs as hooks on the ordinary residual stream, so it combines with other patches.
    `masks`, `source_run` and `group_table` are those of `operation`.

    Attributes:
        operation: A patch with one `[variant, position_group, 1]` mask, at the node's hook site.
        compute_output: Maps the activation at that hook site to the node's `[token, d_model]` output.
        reader_masks: One mask per hook site of a reader's input.
    """

    source_run: ActivationSource
    group_table: PositionGroupTable
    operation: Replacement | FunctionEdit | PositionCopy
    compute_output: Callable[[Tensor], Tensor]
    reader_masks: Mapping[HookSite, Bool[Tensor, "_ _ _"]]

    @property
    def is_replacement(self) -> bool:
        return self.operation.is_replacement

    @property
    def reads_base_run(self) -> bool:
        return self.operation.reads_base_run

    @property
    def needs_all_tokens(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class Complement:
    """The edge mask `1 - keep_mask`, stored without evaluating the subtraction.

    The forward pass multiplies by `1 - mask`. Subtracting twice would copy a large tensor twice, and would round the
    small weights of a learned circuit to 0.

    Attributes:
        keep_mask: The weight with which each edge is kept.
        support: A CPU mask that is True wherever `keep_mask` can be nonzero. It lets the host skip nodes without
            reading a device tensor, which would synchronise.
    """

    keep_mask: Shaped[Tensor, "variant position_group reader source"]
    support: Bool[Tensor, "reader source"] | None = None

    def __len__(self) -> int:
        return len(self.keep_mask)

    @property
    def requires_grad(self) -> bool:
        """Whether autograd tracks the mask."""
        return self.keep_mask.requires_grad


@dataclass(frozen=True, eq=False)
class EdgeReplacement:
    """Replaces the value on each masked edge with its source node's output in `source_run`.

    Entries of `mask` that are not edges are ignored. A node is skipped if no path of unreplaced edges connects it to
    the input and the logits, and its edges then receive no gradient.
    """

    mask: Shaped[Tensor, "variant position_group reader source"] | Complement
    source_run: ActivationSource
    group_table: PositionGroupTable = None


@dataclass(frozen=True, eq=False)
class EdgeGradientMask:
    """Computes a gradient for each edge's entry of `mask`, without changing the forward pass or reading `mask`.

    The gradient is (the source node's output in `source_run` - its clean output) . (the gradient of the reader's
    input), which has the same sign as that of a `GradientMask`.
    """

    mask: Shaped[Tensor, "variant position_group reader source"]
    source_run: ActivationSource
    group_table: PositionGroupTable = None


SingleStagePatch = Replacement | GradientMask | FunctionEdit | PositionCopy | EdgeEdit
"""A patch that reads a recorded run, and therefore needs only one forward pass."""
NodePatch = SingleStagePatch | PathReplacement
EdgeOperation = EdgeReplacement | EdgeGradientMask


@dataclass(frozen=True, eq=False)
class Intervention:
    """Repeats `base_run` with patches applied, once per variant. The first axis of each mask indexes the variants.

    Attributes:
        base_run: The run to repeat: `CLEAN` or `CORRUPT`.
        patches: The patches at hook sites, applied in order.
        edges: An operation on the edges of the residual stream.
        pair_indices: For each variant, the task index of the only pair on which it runs. By default, each variant runs
            on all pairs.
    """

    base_run: ActivationSource
    patches: tuple[NodePatch, ...] = ()
    edges: EdgeOperation | None = None
    pair_indices: Int[Tensor, " variant"] | None = None

    @property
    def masks(self) -> list[Tensor | Complement]:
        """All masks, including those of a `PathReplacement`'s source intervention."""
        masks: list[Tensor | Complement] = [] if self.edges is None else [self.edges.mask]
        for patch in self.patches:
            masks += patch.masks.values()
            if isinstance(patch, PathReplacement):
                masks += patch.source_intervention.masks
        return masks

    @property
    def variant_count(self) -> int:
        """The number of variants, which is 1 if there are no masks."""
        return max(map(len, self.masks), default=1)

    @property
    def first_stage(self) -> Intervention:
        """The source intervention of a `PathReplacement` in `patches`, which runs first, or `self` if there is none."""
        return next((patch.source_intervention for patch in self.patches if isinstance(patch, PathReplacement)), self)

    @property
    def first_stage_patches(self) -> list[SingleStagePatch]:
        """The patches of `first_stage`, which all read recorded runs."""
        return [patch for patch in self.first_stage.patches if not isinstance(patch, PathReplacement)]

    @property
    def required_sites(self) -> set[HookSite]:
        """The hook sites whose activations must be recorded for the patches of both stages."""
        patches = (*self.patches, *self.first_stage.patches)
        return {hook_site for patch in patches for hook_site in patch.required_sites}


def get_hook_site(component: Component) -> HookSite:
    """Return the hook site that holds the activation of `component`."""
    return HookSite("resid", 0) if component.site == "input" else HookSite(component.site, component.layer)


def list_hook_sites(dimensions: ModelDimensions, sites: Sequence[str]) -> list[HookSite]:
    """Return a hook site for each of `sites` in each layer that has it."""
    return [HookSite(site, layer) for site in sites for layer in dimensions.get_layers_with_site(site)]


def list_token_mixing_sites(dimensions: ModelDimensions) -> list[HookSite]:
    """Return the hook sites that move information between positions: heads and linear-attention layers."""
    linear_attention_sites = [HookSite("attn", layer) for layer in dimensions.linear_layers]
    return [*list_hook_sites(dimensions, ["head"]), *linear_attention_sites]


def get_residual_stream_sites(dimensions: ModelDimensions) -> set[HookSite]:
    """Return the hook sites that edge operations read: all node outputs, and the residual stream in each layer."""
    residual_sites = [HookSite("resid", layer) for layer in range(dimensions.n_layers + 1)]
    return {*build_all_node_masks(dimensions), *residual_sites}


def build_node_masks(
    dimensions: ModelDimensions, variants: Sequence[Collection[Component]], position_groups: PositionGroups
) -> dict[HookSite, Tensor]:
    """Build boolean masks in which variant `i` selects the components in `variants[i]`, each at its position."""
    key_group_count = position_groups.count  # the entries per head in a link's mask
    entries_by_site: dict[HookSite, list[tuple[int, int, int]]] = defaultdict(list)
    for variant_index, components in enumerate(variants):
        for component in components:
            group_indices = position_groups.by_position[component.position]
            columns = [component.index]
            if component.site == "link":
                key_groups = position_groups.by_position[component.key]
                columns = [component.index * key_group_count + key_group for key_group in key_groups]
            entries = [(variant_index, group_index, column) for group_index in group_indices for column in columns]
            entries_by_site[get_hook_site(component)] += entries
    masks = {}
    for hook_site, entries in entries_by_site.items():
        column_count = dimensions.count_components(*hook_site) * (key_group_count if hook_site.site == "link" else 1)
        masks[hook_site] = torch.zeros(len(variants), position_groups.count, column_count, dtype=torch.bool)
        masks[hook_site][tuple(torch.tensor(entries, dtype=torch.long).view(-1, 3).T)] = True
    return masks


def build_full_masks(dimensions: ModelDimensions, hook_sites: Collection[HookSite]) -> dict[HookSite, Tensor]:
    """Build masks that select all components at `hook_sites`, in all variants and at all positions."""
    return {
        hook_site: torch.ones(1, 1, dimensions.count_components(*hook_site), dtype=torch.bool)
        for hook_site in hook_sites
    }


def build_all_node_masks(dimensions: ModelDimensions) -> dict[HookSite, Tensor]:
    """Build masks that select all nodes that write to the residual stream, including the embedding."""
    hook_sites = [HookSite("resid", 0), *list_token_mixing_sites(dimensions), *list_hook_sites(dimensions, ["mlp"])]
    return build_full_masks(dimensions, hook_sites)
