"""Describes one forward pass independently of the backend that runs it.

A `ForwardPlan` holds hook functions, which replace activations at hook sites. It also refers to the cached
activations of the base run, the unpatched run on the same prompts, which the fast backend reads instead of
recomputing them. Activations are packed as `[token, ...]`, and a `PackedIndex` gives each token's row and position.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from ..model_dimensions import ModelDimensions
from ..nn.sequence_batch import PackedIndex

LAYER_SITES = (
    *("resid", "attn_input", "q_input", "k_input", "v_input"),
    *("q", "k", "v", "keys", "values", "scores", "pattern", "head", "attn_unnormed", "attn"),
    *("mlp_input", "neuron", "expert", "mlp_unnormed", "mlp"),
)
"""The activations that can be hooked, in the order in which a layer computes them."""
READER_INPUT_SITES = tuple(site for site in LAYER_SITES if site.endswith("_input"))


class HookSite(NamedTuple):
    """One activation of one layer. `HookSite("resid", n_layers)` is the final residual.

    | `site` | Activation |
    |---|---|
    | `resid` | The residual stream at the layer's input |
    | `q_input`, `k_input`, `v_input` | The residual that each query head's projection reads, `[token, head, d_model]` |
    | `attn_input`, `mlp_input` | The residual that a linear attention layer or an MLP reads |
    | `q`, `k`, `v` | The projections before RoPE, with one vector per query head |
    | `keys`, `values` | The entries of the KV cache, after RoPE |
    | `scores`, `pattern` | The attention scores before and after the softmax, as `[token, head, key]` |
    | `head` | The head outputs z, before the output projection |
    | `neuron`, `expert` | The MLP's hidden activations, or the expert outputs as `[token, expert, d_model]` |
    | `attn`, `mlp` | The sublayer output that is added to the residual stream |
    | `attn_unnormed`, `mlp_unnormed` | That output before any norm or scale that follows the sublayer |
    """

    site: str
    layer: int


HookFn = Callable[[Tensor, PackedIndex], Tensor]
"""Takes a packed activation and the index of its tokens, and returns the activation that replaces it."""

ActivationCache = Mapping[HookSite, Tensor]
"""The recorded activations of one run, each as `[sequence, pos, ...]`."""


class StopForward(Exception):
    """Raised by a hook function to end the forward pass once the required activations are recorded."""


@dataclass(frozen=True)
class CacheView:
    """Indexes an activation cache by the rows of one forward pass.

    Attributes:
        cache: The recorded activations.
        sequence_indices: The cached sequence for each row. Rows that patch the same prompt share one sequence.
        aligned_positions: The cached position for each position of each row, if the two prompts differ in length.
    """

    cache: ActivationCache
    sequence_indices: Int[Tensor, " row"]
    aligned_positions: Int[Tensor, "row pos"] | None = None

    def gather_tokens(self, hook_site: HookSite, tokens: PackedIndex) -> Float[Tensor, "token ..."]:
        """Return the cached activation at `hook_site` for `tokens`, in the packed layout."""
        activation = self.cache[hook_site]
        length = activation.shape[1]
        index_key = "cache_index", self.sequence_indices, self.aligned_positions, length  # tensors hash by `id`
        if index_key not in tokens.tensor_cache:
            pos = tokens.pos if self.aligned_positions is None else self.aligned_positions[tokens.row, tokens.pos]
            tokens.tensor_cache[index_key] = self.sequence_indices[tokens.row] * length + pos
        return activation.flatten(0, 1).index_select(0, tokens.tensor_cache[index_key].to(activation.device))

    def gather_rows(self, hook_site: HookSite) -> Float[Tensor, "row pos ..."]:
        """Return a copy of the cached activation at `hook_site` for all positions of each row."""
        return self.cache[hook_site].index_select(0, self.sequence_indices)


@dataclass(frozen=True)
class InPlaceCacheView(CacheView):
    """A cache with one sequence per row. `gather_rows` does not copy, so each forward pass updates it in place."""

    def gather_rows(self, hook_site: HookSite) -> Tensor:
        return self.cache[hook_site]


@dataclass(frozen=True)
class ForwardPlan:
    """The hook functions of one forward pass, and the computation that the fast backend may skip.

    Attributes:
        hook_fns: The functions to apply at each hook site, in order.
        base_cache: The base run. It supplies the keys and values of the tokens before each row's active tokens.
        start_layer: The layer at which to resume from the base run's residual. None starts from the token ids.
        skipped_sites: The `head` and `mlp` sites to read from the base run, because their inputs are unchanged or a
            hook function overwrites them completely.
        output_tokens_only: Whether only the output tokens, at which the metric reads logits, need to be computed
            after the last attention layer that runs.
        read_only_sites: The sites whose hook functions only read the activation, which an edge pass permits.
    """

    hook_fns: Mapping[HookSite, Sequence[HookFn]] = field(default_factory=dict)
    base_cache: CacheView | None = None
    start_layer: int | None = None
    skipped_sites: frozenset[HookSite] = frozenset()
    output_tokens_only: bool = False
    read_only_sites: frozenset[HookSite] = frozenset()

    def apply_hooks(self, hook_site: HookSite, value: Tensor, tokens: PackedIndex) -> Tensor:
        """Return the activation `value` of `tokens` after the hook functions at `hook_site`."""
        for hook_fn in self.hook_fns.get(hook_site, ()):
            value = hook_fn(value, tokens)
        return value

    def get_cached_activation(self, hook_site: HookSite, tokens: PackedIndex) -> Tensor:
        """Return the base run's activation at `hook_site` for `tokens`."""
        assert self.base_cache is not None
        return self.base_cache.gather_tokens(hook_site, tokens)


def check_hook_sites(plan: ForwardPlan, dimensions: ModelDimensions, has_edges: bool) -> None:
    """Raise `ValueError` if `plan` has a hook function that would never be called.

    `has_edges` is true for a forward pass that patches edges, which can edit its input and KV cache only.
    """
    for hook_site in plan.hook_fns:
        site, layer = hook_site
        if site not in LAYER_SITES or not dimensions.count_components(site, layer):
            reason = dimensions.explain_missing_site(site, layer)
            raise ValueError(f"The model has no site {site!r} in layer {layer}: {reason}")
        if (
            has_edges
            and hook_site not in (HookSite("resid", 0), *plan.read_only_sites)
            and site not in ("keys", "values")
        ):
            raise ValueError(
                f"A forward pass that patches edges cannot also edit {site!r} in layer {layer}. "
                "Patch that component's edges instead."
            )
