"""Decomposes one head's attention score into terms for the upstream components (writers) of its query and key.

1. Record the writers' activations at the query tokens and the key tokens, and the model's own score.
2. Freeze each norm's scale. The query and the key are then sums of one vector per writer, and a bias.
3. Apply each token's rotary embedding to those vectors, and sum over the tokens with the probe's weights.
4. A writer's term is the dot product of its vector with the total vector of the other side.
5. Compare the sum of the terms with the recorded score. The check is independent, since no term is a residual.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...models.introspection import UnsupportedOperationError
from ...nn.functional import apply_soft_cap
from ...nn.sequence_batch import PackedIndex
from ...runtime.devices import copy_to_device
from ..forward_plan import ForwardPlan, HookSite
from ..job import Chunk
from ..memory import check_free_memory
from .chunking import map_equal_length_chunks
from .head_weights import HeadInput, get_attention, get_network
from .score_probe import ScoreProbe
from .writers import Recorded, WriterGroup, build_writer_groups

SITES = ("q", "k")
MIN_TOLERANCE = 1e-4  # of the sum of the terms, relative to the norms of the query and the key
ACTIVATION_COPIES = 4  # tensors of the size of the writers' activations that exist simultaneously


@dataclass(frozen=True)
class ScoreTerms:
    """The attention score decomposition per sequence. `terms` and `vectors` have the keys `"q"` and `"k"`.

    Attributes:
        terms: One term per writer, followed by the bias term.
        vectors: One vector per selected writer, then the bias, and then the sum of the unselected writers. The dot
            product of a query vector and a key vector is the term of that pair.
        attention: The attention weight.
    """

    terms: dict[str, Float[Tensor, "sequence _"]]
    vectors: dict[str, Float[Tensor, "sequence _ d_head"]]
    attention: Float[Tensor, " sequence"]


@dataclass(frozen=True)
class _FrozenInput:
    """A head's query or key at the selected tokens, as the sum of `activations[i] * weights[i]` times `transforms`."""

    rows: Int[Tensor, " token"]
    activations: list[Float[Tensor, "token _ _"]]
    weights: list[Float[Tensor, "_ _ d_head"]]
    transforms: Float[Tensor, "token d_head d_head"]  # the scale of the QK norm, and the rotary embedding

    def compute_totals(self) -> Float[Tensor, "token d_head"]:
        """Return the sum of all writers' vectors at each token."""
        products = [
            x.flatten(1) @ weight.flatten(0, 1) for x, weight in zip(self.activations, self.weights, strict=True)
        ]
        return (torch.stack(products).sum(0)[:, None] @ self.transforms)[:, 0]

    def compute_terms(self, directions: Float[Tensor, "token d_head"]) -> Float[Tensor, "token component"]:
        """Return the dot product of each writer's vector with `directions`, without materialising those vectors."""
        directions = (self.transforms @ directions[..., None])[..., 0]
        terms = [
            (x * (directions @ weight.flatten(0, 1).T).view_as(x)).sum(2)
            for x, weight in zip(self.activations, self.weights, strict=True)
        ]
        return torch.cat(terms, 1)

    def compute_vectors(self, indices: Sequence[int]) -> Float[Tensor, "token selected d_head"]:
        """Return the vectors of the writers at the ascending `indices`."""
        vectors = []
        starts = accumulate(map(len, self.weights), initial=0)
        for start, x, weight in zip(starts, self.activations, self.weights, strict=False):
            if local_indices := [index - start for index in indices if start <= index < start + len(weight)]:
                vectors.append(torch.einsum("tcw,cwd->tcd", x[:, local_indices], weight[local_indices]))
        return torch.cat(vectors, 1) @ self.transforms

    def sum_rows(self, values: Float[Tensor, "token ..."], row_count: int) -> Float[Tensor, "row ..."]:
        """Sum `values` over the tokens of each row."""
        return values.new_zeros(row_count, *values.shape[1:]).index_add_(0, self.rows, values)


class ScoreDecomposer:
    """Decomposes the score that `probe` defines. With `splits_neurons`, an MLP's neurons are separate writers.

    Attributes:
        attention: The head's layer.
        writers: The writers of `"q"` and of `"k"`, in execution order.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, probe: ScoreProbe, splits_neurons: bool) -> None:
        runtime = probe.runtime
        if runtime.dimensions.has_layer_embeddings:
            raise UnsupportedOperationError(
                f"The score of {probe.head} is not a sum over heads and MLPs, because each layer of this model also "
                'adds a per-layer token embedding to the residual stream. Use patch_paths, or patch with site="k".'
            )
        network = get_network(runtime)
        self._probe = probe
        self.attention = get_attention(network, probe.head.layer)
        self._inputs = {site: HeadInput.from_network(network, probe.head, site, runtime.device) for site in SITES}
        self._groups: dict[str, list[WriterGroup]] = {
            site: build_writer_groups(runtime, network, self._inputs[site], splits_neurons) for site in SITES
        }
        self.writers = {site: [writer for group in self._groups[site] for writer in group.components] for site in SITES}

    def decompose_scores(self, selected_indices: Mapping[str, Sequence[int]]) -> ScoreTerms:
        """Compute all writers' terms, and the vectors of the writers at the ascending `selected_indices` of each site.

        Raises:
            UnsupportedOperationError: If the terms do not sum to the model's score.
        """
        probe, d_head = self._probe, self.attention.d_head
        term_counts = [len(self.writers[site]) + 1 for site in SITES]
        vector_sizes = [(len(selected_indices[site]) + 2) * d_head for site in SITES]
        column_counts = [*term_counts, *vector_sizes, 1, 1]
        check_free_memory(16 * sum(column_counts) * len(probe.sequences), "Storing each writer's terms for each pair")
        activation_width = sum(group.path.matrix.shape[1] for site in SITES for group in self._groups[site])
        token_bytes = 4 * (ACTIVATION_COPIES * (activation_width + sum(vector_sizes)) + d_head**2)
        token_count = int(((probe.query_weights != 0) | (probe.key_weights != 0)).sum(1).max())
        rows = map_equal_length_chunks(
            [probe.runtime],
            probe.sequences,
            lambda _: token_count * token_bytes,
            partial(self._decompose_chunk, selected_indices),
            "Decomposing scores",
            (probe.cache_key, term_counts, [list(selected_indices[site]) for site in SITES]),
        )
        query_terms, key_terms, query_vectors, key_vectors, attention, errors = rows.split(column_counts, 1)
        self._check_errors(errors[:, 0])
        return ScoreTerms(
            {"q": query_terms, "k": key_terms},
            {"q": query_vectors.unflatten(1, (-1, d_head)), "k": key_vectors.unflatten(1, (-1, d_head))},
            attention[:, 0],
        )

    def _decompose_chunk(self, selected_indices: Mapping[str, Sequence[int]], chunk: Chunk) -> Float[Tensor, "row _"]:
        """Return the score terms, vectors and measurements of the sequences in `chunk`, concatenated by column."""
        row_count = len(chunk)
        frozen, coefficients, measured = self._freeze_inputs(chunk)
        token_totals = {site: frozen[site].compute_totals() for site in SITES}
        totals = {"q": frozen["q"].sum_rows(coefficients["q"] * token_totals["q"], row_count)}
        coefficients["k"] = coefficients["k"] * self.attention.scale
        if self.attention.soft_cap is not None:  # there is one query token, so each key has one factor
            uncapped = (totals["q"][frozen["k"].rows] * token_totals["k"]).sum(1, keepdim=True) * self.attention.scale
            coefficients["k"] *= (apply_soft_cap(uncapped, self.attention.soft_cap) / uncapped).nan_to_num(1.0)
        totals["k"] = frozen["k"].sum_rows(coefficients["k"] * token_totals["k"], row_count)

        terms, vectors = [], []
        magnitudes = torch.ones_like(measured[:, 0])
        for site, other_site in (SITES, SITES[::-1]):
            side, weights = frozen[site], coefficients[site]
            terms.append(side.sum_rows(side.compute_terms(weights * totals[other_site][side.rows]), row_count))
            token_vectors = side.compute_vectors([*selected_indices[site], len(self.writers[site])])
            selected = side.sum_rows(weights[..., None] * token_vectors, row_count)
            vectors.append(torch.cat([selected.flatten(1), totals[site] - selected.sum(1)], 1))
            magnitudes *= side.sum_rows((weights * token_totals[site]).norm(dim=1), row_count)
        errors = (terms[0].sum(1) - measured[:, 0]).abs() / magnitudes.clamp_min(1e-3)
        return torch.cat([*terms, *vectors, measured[:, 1:], errors[:, None]], 1)

    def _freeze_inputs(self, chunk: Chunk) -> tuple[dict[str, _FrozenInput], dict[str, Tensor], Float[Tensor, "row 2"]]:
        """Run `chunk`, and return each site's frozen input and token weights, and the probe's measurements."""
        probe, device = self._probe, self._probe.runtime.device
        batch = probe.build_batch(chunk)
        length = batch.ids.shape[1]
        recorded: dict[str, dict[HookSite, Tensor]] = {site: {} for site in SITES}
        token_indices = {site: probe.get_weights(site, chunk).flatten().nonzero()[:, 0] for site in SITES}
        device_indices = {site: copy_to_device(token_indices[site], device) for site in SITES}

        def record_tokens(hook_site: HookSite, activation: Tensor, tokens: PackedIndex) -> Tensor:
            for site in SITES:
                recorded[site][hook_site] = activation.index_select(0, device_indices[site])
            return activation

        hook_sites = {HookSite("resid", head_input.layer) for head_input in self._inputs.values()}
        hook_sites.update(
            hook_site for site in SITES for group in self._groups[site] for hook_site in group.required_sites
        )
        plan = ForwardPlan({hook_site: [partial(record_tokens, hook_site)] for hook_site in hook_sites})
        measured = probe.measure_attention(chunk, batch, plan)
        frozen = {site: self._freeze_input(site, recorded[site], device_indices[site], length) for site in SITES}
        weights = {
            site: probe.get_weights(site, chunk).flatten()[token_indices[site], None].to(measured) for site in SITES
        }
        return frozen, weights, measured

    def _freeze_input(self, site: str, recorded: Recorded, indices: Int[Tensor, " token"], length: int) -> _FrozenInput:
        """Linearise `site` at the tokens with the packed `indices`. The last writer is the bias."""
        head_input, groups = self._inputs[site], self._groups[site]
        residual_scale, head_scale = head_input.compute_scales(recorded[HookSite("resid", head_input.layer)])
        activations = []
        bias = head_input.offset
        for group in groups:
            activation, group_bias = group.compute_inputs(recorded)
            activations.append(activation * residual_scale[..., None])
            bias = bias + group_bias * residual_scale
        identity = torch.eye(len(head_input.offset), dtype=bias.dtype, device=bias.device)[None]
        transforms = identity * head_scale[..., None]
        if self.attention.rotary is not None:
            transforms = self.attention.rotary.build_rotation(indices % length, length)(transforms)
        weights = [*(group.weight for group in groups), identity]
        return _FrozenInput(indices // length, [*activations, bias[:, None]], weights, transforms)

    def _check_errors(self, errors: Float[Tensor, " sequence"]) -> None:
        """Raise `UnsupportedOperationError` with the cause if one of the relative `errors` exceeds rounding error."""
        runtime = self._probe.runtime
        if errors.max() <= max(MIN_TOLERANCE, 4 * torch.finfo(runtime.dtype).eps):
            return
        if not errors.isfinite().all():
            cause = "An activation is NaN or infinite. Load the model in float32."
        elif self.attention.clip_qkv is not None:
            cause = (
                f"The model clips queries and keys at clip_qkv={self.attention.clip_qkv}, which is not linear. "
                'Use patch with site="q" or site="k".'
            )
        else:
            cause = (
                "A hook or replaced code changes the residual stream or the scores, so they are not the sum of the "
                f"writers' outputs. Remove it. The engine is: {runtime.description}."
            )
        raise UnsupportedOperationError(
            f"The terms of {self._probe.head} do not sum to its score: the relative error is {errors.max():.1e} in "
            f"pair {int(errors.argmax())}. {cause}"
        )
