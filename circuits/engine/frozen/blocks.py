"""Runs vectors forwards and gradients backwards through the residual stream and frozen attention.

Sources write to the residual stream at *write points*: point 0 is the embedding, and point `layer + 1` is the output of
that layer's MLP. Targets read the input of an MLP or of the final norm. The passes here cross an MLP only through a
transcoder's linear skip connection, or through a callback.

The backward pass is written by hand. It computes no weight gradients, and for each target only the layers below it and
the positions up to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from ...nn.attention import Attention
from ...nn.functional import repeat_kv, upcast
from .maps import AffineMap, Composition, ElementwiseMap, Projection, freeze_norm

HeadVectors = Float[Tensor, "_ head _"]


@dataclass(frozen=True)
class Targets:
    """The target nodes of one layer, sorted by position. Each node's input is affine in the residual stream.

    Attributes:
        layer: The layer index of the nodes' MLP, or `n_layers` for the logit node.
        positions: The token indices, on the CPU.
        directions: The gradient of each input with respect to the residual stream that it reads.
        biases: Each input's value for a residual of zero.
        inputs: Each input's value in the original forward pass.
        slopes: The derivative of each activation with respect to its input.
    """

    layer: int
    positions: Int[Tensor, " target"]
    directions: Float[Tensor, "target d_model"]
    biases: Float[Tensor, " target"]
    inputs: Float[Tensor, " target"]
    slopes: Float[Tensor, " target"]


@dataclass(frozen=True)
class TargetRows:
    """A packed layout with one row for each target and each position up to that target's, ordered by position."""

    target_positions: Int[Tensor, " target"]  # ascending, on the CPU
    device: torch.device

    @cached_property
    def first_targets(self) -> list[int]:
        """For each position, the smallest index of a target that is located at or after that position."""
        return torch.searchsorted(self.target_positions, torch.arange(int(self.target_positions[-1]) + 1)).tolist()

    @cached_property
    def slices(self) -> list[slice]:
        """The slice of packed rows for each token position."""
        stops = list(accumulate(len(self.target_positions) - first for first in self.first_targets))
        return [slice(start, stop) for start, stop in pairwise([0, *stops])]

    @cached_property
    def padded_indices(self) -> Int[Tensor, " row"]:
        """Each row's index in the flattened `[pos, target]` layout."""
        has_row = torch.arange(len(self.slices))[:, None] <= self.target_positions
        return has_row.flatten().nonzero()[:, 0].to(self.device)

    @cached_property
    def positions(self) -> Int[Tensor, " row"]:
        return self.padded_indices // len(self.target_positions)

    def scatter_directions(self, directions: Float[Tensor, "target d_model"]) -> Float[Tensor, "row d_model"]:
        """Return rows that hold each target's direction at its own position, and zeros elsewhere."""
        targets = self.padded_indices % len(directions)
        return directions[targets] * (self.positions == self.target_positions.to(self.device)[targets])[:, None]


@dataclass(frozen=True)
class Gradients:
    """The result of one backward pass.

    Attributes:
        rows: The layout of both tensors.
        residual: The gradient at each write point that precedes the targets.
        values: For each layer, the gradient at each head's value through the queries at later positions only.
    """

    rows: TargetRows
    residual: Float[Tensor, "row site d_model"]
    values: dict[int, HeadVectors]


@dataclass(frozen=True)
class Sources:
    """Nodes that write `vectors` at consecutive write points from `first_point`, in ascending order of position."""

    first_point: int
    positions: Int[Tensor, " source"]  # on the CPU
    vectors: Float[Tensor, "source site d_model"]

    def compute_edges(self, gradients: Gradients) -> Float[Tensor, "target source"]:
        """Return the weight of the edge from each source to each target of `gradients`."""
        rows = gradients.rows
        residual = gradients.residual[:, self.first_point : self.first_point + self.vectors.shape[1]].flatten(1)
        vectors = self.vectors.flatten(1)[:, : residual.shape[1]]
        weights = vectors.new_zeros(len(rows.target_positions), len(vectors))
        bounds = torch.searchsorted(self.positions, torch.arange(len(rows.slices) + 1)).tolist()
        for first_target, row_slice, (start, stop) in zip(
            rows.first_targets, rows.slices, pairwise(bounds), strict=True
        ):
            if start < stop:
                weights[first_target:, start:stop] = residual[row_slice] @ vectors[start:stop].T
        return weights

    def get_vectors(self, point: int) -> Float[Tensor, "source d_model"]:
        """Return the vectors that the sources write at `point`, which must be at least `first_point`."""
        index = point - self.first_point
        return self.vectors[:, index] if index < self.vectors.shape[1] else torch.zeros_like(self.vectors[:, 0])


@dataclass(frozen=True)
class FrozenAttention:
    """An attention layer with a fixed `pattern`.

    Attributes:
        value: The map from the residual stream to the values, with one value per key-value head.
        output: The map from the head outputs to the residual stream.
        value_layer: The layer whose `value` map supplies the values. It is an earlier one if layers share values.
    """

    pattern: Float[Tensor, "head query key"]
    value: AffineMap
    output: AffineMap
    value_layer: int
    d_head: int
    kv_head_count: int

    @classmethod
    def from_activations(
        cls,
        attention: Attention,
        layer: int,
        resid: Float[Tensor, "pos d_model"],
        pattern: Float[Tensor, "pos head pos"],
        unnormed_output: Float[Tensor, "pos d_model"],
    ) -> FrozenAttention:
        """Freeze `attention` at the activations of one forward pass."""
        positions = torch.arange(len(resid), device=resid.device)
        norm = freeze_norm(attention.norm, resid)
        normalised = norm.apply(resid, positions, with_bias=True)
        projection = Projection.from_linear(attention.v)
        values = projection.apply(normalised, positions, with_bias=True)
        kv_head_count = values.shape[1] // attention.d_head
        value_maps = [norm, projection, freeze_norm(attention.v_norm, values, kv_head_count)]
        if (limit := attention.clip_qkv) is not None:
            values = value_maps[-1].apply(values, positions, with_bias=True)
            is_clipped = values.abs() > limit
            value_maps.append(ElementwiseMap((~is_clipped).to(values), values.clamp(-limit, limit) * is_clipped))
        output_maps = [Projection.from_linear(attention.out), freeze_norm(attention.post_norm, unnormed_output)]
        if attention.output_gate is not None:
            gate_logits = Projection.from_linear(attention.output_gate).apply(normalised, positions, with_bias=True)
            output_maps.insert(0, ElementwiseMap(gate_logits.sigmoid()))
        return cls(
            upcast(pattern).transpose(0, 1),
            Composition(tuple(value_maps)),
            Composition(tuple(output_maps)),
            layer if attention.key_value_layer is None else attention.key_value_layer,
            attention.d_head,
            kv_head_count,
        )

    @cached_property
    def self_weights(self) -> Float[Tensor, "pos head 1"]:
        """The diagonal of `pattern`: each token's attention weight on itself."""
        return self.pattern.diagonal(dim1=1, dim2=2).T[..., None]

    def backpropagate(
        self, gradient: Float[Tensor, "row d_model"], rows: TargetRows
    ) -> tuple[Float[Tensor, "row d"], Float[Tensor, "row head d_head"]]:
        """Return the gradient at the output of `value`, and each query head's contribution from later positions."""
        z_gradient = self.output.apply_transposed(gradient, rows.positions).unflatten(1, (-1, self.d_head))
        head_count, length = len(self.pattern), len(rows.slices)
        padded = z_gradient.new_zeros(head_count, length * len(rows.target_positions), self.d_head)
        padded.index_copy_(1, rows.padded_indices, z_gradient.transpose(0, 1))
        mixed = self.pattern[:, :length, :length].tril(-1).mT @ padded.view(head_count, length, -1)
        cross_gradient = mixed.view_as(padded).transpose(0, 1)[rows.padded_indices]
        value_gradient = torch.addcmul(cross_gradient, z_gradient, self.self_weights[rows.positions])
        if self.kv_head_count < head_count:
            value_gradient = value_gradient.unflatten(1, (self.kv_head_count, -1)).sum(2)
        return value_gradient.flatten(1), cross_gradient


@dataclass(frozen=True)
class FrozenBlock:
    """One block without its MLP. `skip` is a transcoder's skip connection, and `scale` multiplies its output."""

    attention: FrozenAttention
    skip: AffineMap | None
    scale: float


@dataclass(frozen=True)
class FrozenBlocks:
    """The sequence of `FrozenBlock`s of a model, with forward and backward passes through them."""

    blocks: tuple[FrozenBlock, ...]
    is_parallel: bool

    def backpropagate(
        self,
        targets: Targets,
        attention_gradients: dict[int, Tensor] | None = None,
        backpropagate_mlp: Callable[[int, Gradients], Tensor | float] | None = None,
    ) -> Gradients:
        """Compute the gradients of the inputs of `targets`.

        If `attention_gradients` is given, it receives the gradient at each layer's attention output. If
        `backpropagate_mlp` is given, it maps a layer and the gradients so far to the gradient through that layer's MLP.
        """
        rows = TargetRows(targets.positions, targets.directions.device)
        gradient = rows.scatter_directions(targets.directions)
        gradients = Gradients(rows, gradient.new_empty(len(gradient), targets.layer + 1, gradient.shape[1]), {})
        value_gradients: dict[int, list[Tensor]] = {}
        for layer, block in reversed(list(enumerate(self.blocks[: targets.layer + (not self.is_parallel)]))):
            attention = block.attention
            attention_gradient = gradient
            if layer < targets.layer:
                gradient = attention_gradient = gradient if block.scale == 1 else gradient * block.scale
                gradients.residual[:, layer + 1] = gradient
                if block.skip is not None:
                    gradient = gradient + block.skip.apply_transposed(gradient, rows.positions)
                if backpropagate_mlp is not None:
                    gradient = gradient + backpropagate_mlp(layer, gradients)
                attention_gradient = attention_gradient if self.is_parallel else gradient
            if attention_gradients is not None:
                attention_gradients[layer] = attention_gradient
            value_gradient, gradients.values[layer] = attention.backpropagate(attention_gradient, rows)
            value_gradients.setdefault(attention.value_layer, []).append(value_gradient)
            if attention.value_layer == layer:
                first, *others = value_gradients.pop(layer)
                gradient = gradient + attention.value.apply_transposed(sum(others, first), rows.positions)
        gradients.residual[:, 0] = gradient
        return gradients

    def split_edge_by_query(self, source: Sources, target: Targets) -> Float[Tensor, "layer head query"]:
        """Split the edge from one `source` to one `target` by the head and the query that read the source's position.

        The sum over queries equals `split_edges_by_head`. The result is on the CPU.
        """
        attention_gradients: dict[int, Tensor] = {}
        queries = self.backpropagate(target, attention_gradients).rows.positions
        key = int(source.positions)
        no_embeddings = Sources(0, source.positions[:0], source.vectors[:0])  # a forward pass starts at point 0
        source_values = self.compute_source_values([no_embeddings, source])
        parts = source.vectors.new_zeros(len(self.blocks), len(self.blocks[0].attention.pattern), len(queries))
        for layer, gradient in attention_gradients.items():
            attention = self.blocks[layer].attention
            z_gradient = attention.output.apply_transposed(gradient, queries).unflatten(1, (-1, attention.d_head))
            weights = attention.pattern[:, queries, key] * (queries > key)
            parts[layer] = weights * torch.einsum("qhd,shd->hq", z_gradient, source_values[layer])
        return parts.cpu()

    def propagate_biases(self, biases: Sources) -> list[Float[Tensor, "pos d_model"]]:
        """Return the inputs of each MLP and the final norm, computed from only `biases` and the attention biases."""
        return self._run_forward([biases], is_bias_pass=True)[0]

    def compute_source_values(self, groups: Sequence[Sources]) -> list[HeadVectors]:
        """Return each layer's attention values per source in `groups`, using only paths within the source's position.

        `groups` must be in ascending order of `first_point`. A layer has a row for each source that precedes it.
        """
        return self._run_forward(groups, is_bias_pass=False)[1]

    def _run_forward(self, groups: Sequence[Sources], is_bias_pass: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return the residual that each layer's targets read, and each layer's values, with one row per source."""

        def add_writes(resid: Tensor, point: int) -> Tensor:
            writes = torch.cat([group.get_vectors(point) for group in groups if group.first_point <= point])
            writes[: len(resid)] += resid
            return writes

        resid = add_writes(groups[0].vectors[:0, 0], 0)
        all_positions = torch.cat([group.positions for group in groups]).to(resid.device)
        target_inputs: list[Tensor] = []
        layer_values: list[Tensor] = []
        for layer, block in enumerate(self.blocks):
            attention, positions = block.attention, all_positions[: len(resid)]
            if attention.value_layer == layer:
                values = attention.value.apply(resid, positions, is_bias_pass).unflatten(1, (-1, attention.d_head))
                values = repeat_kv(values, len(attention.pattern))
            else:
                values = layer_values[attention.value_layer]
                values = F.pad(values, (0, 0, 0, 0, 0, len(resid) - len(values)))
            layer_values.append(values)
            if is_bias_pass:
                z = torch.einsum("hqk,khd->qhd", attention.pattern, values)
            else:
                z = values * attention.self_weights[positions]
            resid_mid = resid + attention.output.apply(z.flatten(1), positions, is_bias_pass)
            mlp_input = resid if self.is_parallel else resid_mid
            if is_bias_pass:
                target_inputs.append(mlp_input)
            if block.skip is not None:
                resid_mid = resid_mid + block.skip.apply(mlp_input, positions, is_bias_pass)
            resid = add_writes(resid_mid, layer + 1) * block.scale
        return [*target_inputs, resid], layer_values


def split_edges_by_head(
    gradients: Gradients,
    source_values: Sequence[HeadVectors],
    sources: Int[Tensor, " edge"],
    source_positions: Int[Tensor, " edge"],
    targets: Int[Tensor, " edge"],
) -> Float[Tensor, "edge layer head"]:
    """Decompose the weights of cross-position edges into per-head contributions, and return them on the CPU.

    Each path of such an edge exits the source's position through exactly one head, to which it is assigned. The
    contributions therefore sum to the edge's weight.

    Args:
        gradients: The backward pass of the edges' targets.
        source_values: The result of `compute_source_values`.
        sources: Each edge's row in `source_values`, on the CPU.
        source_positions: The position of each edge's source, on the CPU.
        targets: Each edge's index among the targets of `gradients`, on the CPU.
    """
    rows = gradients.rows
    head_shape = len(source_values), source_values[0].shape[1]
    parts = torch.empty(len(sources), *head_shape, dtype=gradients.residual.dtype)
    for position in source_positions.unique().tolist():
        edges = (source_positions == position).nonzero()[:, 0]
        unique_sources, columns = sources[edges].unique(return_inverse=True)
        row_slice = rows.slices[position]
        table = gradients.residual.new_zeros(*head_shape, row_slice.stop - row_slice.start, len(unique_sources))
        for layer, gradient in gradients.values.items():
            values = source_values[layer][unique_sources[unique_sources < len(source_values[layer])]]
            table[layer, :, :, : len(values)] = gradient[row_slice].transpose(0, 1) @ values.permute(1, 2, 0)
        cells = (targets[edges] - rows.first_targets[position]) * len(unique_sources) + columns
        parts[edges] = table.flatten(2).permute(2, 0, 1)[cells].cpu()
    return parts
