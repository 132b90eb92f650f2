"""Records a site's activations on a task's clean and corrupt prompts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from plotly.graph_objects import Figure

from ..components import SITES, Component
from ..engine import DirectPath, HookSite, TaskRunner, check_free_memory, enforce_full_precision
from ..prompts.encoding import SIDES
from ..prompts.task import Task
from ..results.base import Result
from ..results.columns import add_name_columns
from ..results.provenance import Provenance
from ..sites import get_site_properties
from .component_selection import Layers, check_dictionaries, derive_listed_positions
from .edited_task import EditedTask
from .positions import ByPosition, compute_position_weights, resolve_positions
from .sweep import resolve_hook_sites
lazy from ..plots.effects import plot_activations

# The site that names the rows of `to_frame`, where it differs from the recorded site.
_ROW_SITES = {"head_out": "head", "neuron": "mlp", "final": "resid"}
Transform = Callable[[HookSite, Tensor], Tensor]


@dataclass(frozen=True, repr=False, eq=False)
class Activations(Result):
    """The activations of one site on each pair's clean and corrupt prompt.

    The trailing axes of `clean` and `corrupt` are `head, d_head` for head, q, k and v; `head, key` for pattern and
    scores; `head, d_model` for head_out; and `expert, d_model` for expert. Other sites have one trailing axis, over the
    residual stream, neurons, features or vocabulary. A score is negative infinity if the key is masked for the query.

    Attributes:
        site: The recorded site.
        layers: The layer index of each entry along the `layer` axis.
        positions: The position name of each entry along the `pos` axis. If it is empty, `pos` indexes tokens,
            including BOS.
        clean: The clean activations, `[prompt, layer, pos, ...]`, on the CPU and zero-padded.
        corrupt: The corrupt activations. `pos` indexes the corrupt prompt's tokens, even if the task aligns them with
            clean tokens at other indices. It is None if the task has no corrupt prompts.
        lengths: The token count of each clean prompt, including BOS.
        provenance: The model, task and settings of the call.
        index_maps: Each pair's clean-to-corrupt and corrupt-to-clean token maps. They are empty if tokens match by
            index.

    Example:
        >>> circuits.activations(model, task, "mlp").to_frame().index.tolist()
        ['m0', 'm1']
    """

    site: str
    layers: tuple[int, ...]
    positions: tuple[str, ...]
    clean: Float[Tensor, "prompt layer pos ..."]
    corrupt: Float[Tensor, "prompt layer pos ..."] | None
    lengths: Int[Tensor, " prompt"]
    provenance: Provenance
    index_maps: tuple[tuple[tuple[int, ...], ...], ...] = ()
    PER_PAIR: ClassVar = ("clean", "corrupt", "lengths")  # unlike in other results, pairs are the first axis
    TERMS = ("head", "MLP")

    def to_frame(self) -> pd.DataFrame:
        """Return the norms of each head's or layer's activations and of their difference, as RMS over tokens."""
        token_count = len(self.lengths) * len(self.positions) or int(self.lengths.sum())
        tensors = {"clean": self._zero_hidden_scores(self.clean)}
        if self.corrupt is not None:
            corrupt = self._align_corrupt_activations(self._zero_hidden_scores(self.corrupt))
            tensors |= {"corrupt": corrupt, "difference": tensors["clean"] - corrupt}
        norms = {
            column: (torch.linalg.vector_norm(tensor, dim=(0, 2, -1)) / token_count**0.5).flatten().numpy()
            for column, tensor in tensors.items()
        }
        return add_name_columns(pd.DataFrame(norms, pd.Index(self._list_row_names(), name="component")))

    def _list_row_names(self) -> list[str]:
        """Return one name per head or expert if the site has that axis, and otherwise one per layer."""
        if self.site == "feature":
            return [f"features in layer {layer}" for layer in self.layers]
        row_site = "head" if get_site_properties(self.site).is_per_head else _ROW_SITES.get(self.site, self.site)
        unit_count = self.clean.shape[3] if get_site_properties(row_site).has_units else 1
        return [str(Component(row_site, layer, index)) for layer in self.layers for index in range(unit_count)]

    def _zero_hidden_scores(self, values: Tensor) -> Tensor:
        return values.masked_fill(values.isneginf(), 0) if self.site == "scores" else values

    def _align_corrupt_activations(
        self, corrupt: Float[Tensor, "prompt layer pos ..."]
    ) -> Float[Tensor, "prompt layer pos ..."]:
        """Return `corrupt` indexed by the clean prompts' tokens."""
        if not any(self.index_maps):
            return corrupt
        aligned = corrupt.clone()
        for values, index_maps in zip(aligned, self.index_maps, strict=True):
            if not index_maps:
                continue
            forward, backward = map(torch.tensor, index_maps)
            if self.site == "scores":
                values[..., : len(forward)] = values[..., forward]
                values[..., len(forward) :] = 0
            elif self.site == "pattern":
                values.copy_(torch.zeros_like(values).index_add_(-1, backward, values[..., : len(backward)]))
            if not self.positions:
                values[:, : len(forward)] = values[:, forward]
                values[:, len(forward) :] = 0
        return aligned

    def _select_indices(self, indices: list[int]) -> Activations:
        """Select the pairs at `indices`, and trim the padding to the longest of their prompts."""
        has_key_axis = get_site_properties(self.site).has_key_axis
        lengths = self.lengths[indices]
        tensors = {side: values[indices] for side in SIDES if (values := getattr(self, side)) is not None}
        max_length = int(lengths.max())
        # A corrupt prompt or an answer can extend past the clean prompt. Its length is inferred from the padding.
        for values in tensors.values() if has_key_axis or not self.positions else ():
            is_used = self._zero_hidden_scores(values).ne(0).movedim(-1 if has_key_axis else 2, 0).flatten(1).any(1)
            max_length = max(max_length, int((is_used * torch.arange(1, len(is_used) + 1)).max()))
        for side, values in tensors.items():
            values = values if self.positions else values[:, :, :max_length]
            tensors[side] = (values[..., :max_length] if has_key_axis else values).contiguous()
        index_maps = tuple(self.index_maps[index] for index in indices) if self.index_maps else ()
        provenance = self.provenance.select(indices)
        return replace(self, **tensors, lengths=lengths, provenance=provenance, index_maps=index_maps)

    def plot(self) -> Figure:
        """Plot the norm of clean − corrupt relative to the clean norm, for each head or layer."""
        return plot_activations(self)

    def to_preview_frame(self) -> pd.DataFrame:
        return self.to_frame().nlargest(10, "clean" if self.corrupt is None else "difference")

    def findings(self) -> list[str]:
        return [f"{self.site} activations of shape {tuple(self.clean.shape)}.", f"{self.provenance}."]


@enforce_full_precision
def activations(
    model: Any,
    task: Task,
    site: str = "head",
    *,
    layers: Layers = None,
    positions: ByPosition | None = None,
    edits: Any = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Activations:
    """Record the activations at `site` on the clean and the corrupt prompts of `task`.

    `"head"` records z, before the output projection. q and k are recorded after any QK-norm and before the rotary
    embedding. Keys and values that several query heads share are repeated for each of them.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs.
        site: A site of `patch`, `"scores"` (attention before the softmax), `"head_out"` (each head's contribution to
            the residual stream), `"final"` (the final residual) or `"logits"`.
        layers: A layer index or an iterable of them. The default is all layers.
        positions: Position names or token indices, as for `by_position` in `patch`. A span is averaged over its
            tokens. The default is every token of the prompt. `"answer"` and `"answer+1"` are along the first answer.
        edits: One dict of edits, as for `intervene`, under which both prompts of each pair run. In the corrupt run,
            `"corrupt"` takes the clean run's value.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. The site `"feature"` requires it,
            and so do edits of features.
        seed: The seed for an edit that resamples.

    Returns:
        The activations, in float32 on the CPU.

    Raises:
        ValueError: If an argument is invalid, the layers' activations differ in size, or the result would exceed free
            memory.

    Example:
        >>> circuits.activations(model, task, "head", layers=1, positions=["end"]).clean.shape
        torch.Size([24, 1, 1, 4, 10])
    """
    if edits is None or site == "feature":
        check_dictionaries(site, dictionaries, task)
    task, positions = derive_listed_positions(model, task, positions)
    edited_task = EditedTask.for_readout(model, task, edits, dictionaries, seed)
    runner = edited_task.runner
    hook_sites, transform = _resolve_recorded_sites(runner, site, layers)
    position_names = tuple(resolve_positions(runner, positions))
    sides = runner.sides
    lengths = {side: torch.tensor([len(pair.get_prompt(side)) for pair in runner.encoded_pairs]) for side in sides}
    weights = {side: compute_position_weights(runner, side, position_names) for side in sides if position_names}
    # An answer position extends the weights, and so the keys of a pattern, past the prompts.
    max_length = max(weights[side].shape[2] if weights else int(lengths[side].max()) for side in sides)

    tensors: dict[str, Tensor] = {}
    for pair_indices, side, hook_site, batch_values in edited_task.iterate_activations(hook_sites):
        if site == "scores":
            batch_values = mask_hidden_scores(batch_values)
        for row, pair_index in enumerate(pair_indices):
            if position_names:
                token_indices = weights[side][pair_index].any(0).nonzero()[:, 0]
            else:
                token_indices = torch.arange(int(lengths[side][pair_index]))
            values = transform(hook_site, batch_values[row, token_indices]).float().cpu()
            if get_site_properties(site).has_key_axis:
                padding = -torch.inf if site == "scores" else 0
                values = torch.nn.functional.pad(values, (0, max_length - values.shape[-1]), value=padding)
            if position_names:
                values = _average_tokens(weights[side][pair_index][:, token_indices], values)
            if not tensors:  # the trailing axes are known only after the first activation
                shape = torch.Size([len(task), len(hook_sites), len(position_names) or max_length, *values.shape[1:]])
                check_free_memory(8 * shape.numel(), f"Storing activations of shape {tuple(shape)}")
                tensors = {name: torch.zeros(shape) for name in sides}
            tensors[side][pair_index, hook_sites.index(hook_site), : len(values)] = values

    alignments = (pair.alignment for pair in runner.encoded_pairs)
    return Activations(
        site=site,
        layers=tuple(hook_site.layer for hook_site in hook_sites),
        positions=position_names,
        clean=tensors["clean"],
        corrupt=tensors.get("corrupt"),
        lengths=lengths["clean"],
        provenance=edited_task.build_provenance(seed),
        index_maps=tuple((alignment.forward, alignment.backward) if alignment else () for alignment in alignments),
    )


def mask_hidden_scores(scores: Float[Tensor, "row query head key"]) -> Float[Tensor, "row query head key"]:
    """Return `scores` with negative infinity at each masked key. A backend can leave a finite mask value or padding."""
    query_indices, key_indices = (torch.arange(scores.shape[axis], device=scores.device) for axis in (1, 3))
    is_future = key_indices > query_indices[:, None, None]
    return scores.masked_fill(is_future | (scores < torch.finfo(scores.dtype).min / 2), -torch.inf)


def _average_tokens(weights: Float[Tensor, "name token"], values: Tensor) -> Float[Tensor, "name ..."]:
    """Average `values` over tokens with `weights`, propagating negative infinity from tokens with non-zero weight."""
    is_hidden = values.isneginf()
    if not is_hidden.any():
        return torch.tensordot(weights, values, 1)
    means = torch.tensordot(weights, values.masked_fill(is_hidden, 0), 1)
    return means.masked_fill(torch.tensordot(weights, is_hidden.float(), 1) > 0, -torch.inf)


def _resolve_recorded_sites(runner: TaskRunner, site: str, layers: Layers) -> tuple[list[HookSite], Transform]:
    """Return the hook sites to record for `site`, and the function that converts a recording to the site's values."""
    dimensions = runner.dimensions
    match site:
        case "final" | "logits" if layers is not None:
            raise ValueError(f"The site {site!r} comes after all layers, but layers is {layers!r}. Omit layers.")
        case "final":
            return [HookSite("resid", dimensions.n_layers)], lambda _, values: values
        case "logits":
            direct_path = DirectPath(runner.runtime)
            return [HookSite("resid", dimensions.n_layers)], lambda _, values: direct_path.compute_logits(values)
        case "head_out":
            runner.require_additive()
            head_sites = resolve_hook_sites(dimensions, "head", layers)
            return head_sites, lambda hook_site, z: runner.runtime.output_projections[hook_site.layer].project_per_head(
                z
            )
    if site not in (*SITES, "scores"):
        raise ValueError(f"There is no site {site!r}. Use one of {', '.join(SITES)}, scores, head_out, final, logits.")
    hook_sites = resolve_hook_sites(dimensions, site, layers)
    if site == "feature":  # reconstruction errors are not recorded
        hook_sites = [hook_site for hook_site in hook_sites if get_site_properties(hook_site.site).is_feature]
    _check_activations_stackable(runner, site, hook_sites)
    return hook_sites, lambda _, values: values


def _check_activations_stackable(runner: TaskRunner, site: str, hook_sites: list[HookSite]) -> None:
    """Raise ValueError unless the activations at `hook_sites` have equal sizes and lie in distinct layers."""
    properties = get_site_properties(site)
    if properties.is_per_head and not properties.has_key_axis:
        sizes = {runner.dimensions.get_head_size(hook_site.layer) for hook_site in hook_sites}
    else:
        sizes = {runner.dimensions.count_components(*hook_site) for hook_site in hook_sites}
    has_repeated_layer = len({hook_site.layer for hook_site in hook_sites}) < len(hook_sites)
    if site == "feature" and (len(sizes) > 1 or has_repeated_layer):
        raise ValueError(
            "The dictionaries differ in size or share a layer, so their features do not stack. Pass one at a time."
        )
    if len(sizes) > 1:
        raise ValueError(
            f"The site {site!r} has the sizes {sorted(sizes)} in these layers, so they do not stack. "
            "Select layers of one size with layers=."
        )
