"""Decomposes one MLP's output into units, which are neurons or transcoder features, at each position."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ...config import emit_warning
from ...nn.functional import TensorFn, gather_rows
from ...nn.mlp import MLP
from ..features.dictionary import BoundDictionary
from .blocks import Gradients, Sources, Targets
from .maps import AffineMap, Composition, Projection, freeze_norm

UnitIds = Int[Tensor, " selected"]
"""Ascending indices into the units of a `UnitLayer`, on the CPU."""
CODER_BATCH_SIZE = 256  # the number of dense feature vectors in one call of a transcoder


class UnitLayer(ABC):
    """The units of one MLP that have a non-zero activation, in ascending order of position.

    Attributes:
        kind: `"neuron"` or `"feature"`.
        output_site: The hook site to which the units add their outputs.
        positions: Each unit's token index, on the CPU.
        indices: Each unit's neuron or feature index, on the CPU.
        skip: The linear map from the MLP's residual input to its output that a skip transcoder has.
    """

    kind: str
    output_site: str
    skip: AffineMap | None = None

    def __init__(
        self,
        layer: int,
        resid: Float[Tensor, "pos d_model"],
        input_norm: TensorFn,
        output_norm: AffineMap,
        activations: Float[Tensor, "pos _"],
    ) -> None:
        self.layer = layer
        self.positions, self.indices = activations.nonzero().cpu().T.contiguous()
        self.activations = activations[self.positions, self.indices]
        self._all_positions = torch.arange(len(resid), device=resid.device)
        self._input_norm = freeze_norm(input_norm, resid)
        self._output_norm = output_norm
        self._inputs = self._input_norm.apply(resid, self._all_positions, with_bias=True)

    def __len__(self) -> int:
        return len(self.positions)

    def build_targets(self, units: UnitIds) -> Targets:
        """Return the inputs of `units` as affine functions of the residual stream."""
        positions = self.positions[units]
        device_positions = positions.to(self._inputs.device)
        weights, biases, inputs, slopes = self._linearise_inputs(units, self._inputs[device_positions])
        norm_biases = self._input_norm.apply(torch.zeros_like(weights), device_positions, with_bias=True)
        directions = self._input_norm.apply_transposed(weights, device_positions)
        return Targets(self.layer, positions, directions, biases + (weights * norm_biases).sum(1), inputs, slopes)

    def build_sources(self, units: UnitIds) -> Sources:
        """Return the vectors that `units` add to the residual stream."""
        outputs = self.compute_outputs(units)
        if outputs.shape[1] == 1:  # a cross-layer transcoder writes after any norm
            positions = self.positions[units].to(outputs.device)
            outputs = self._output_norm.apply(outputs[:, 0], positions, with_bias=False)[:, None]
        return Sources(self.layer + 1, self.positions[units], outputs)

    def backpropagate(self, effects: Float[Tensor, " source"]) -> Float[Tensor, "pos d_model"]:
        """Return the gradient at the MLP's residual input, given each unit's activation times its gradient."""
        with torch.enable_grad():
            leaf = self._inputs.clone().requires_grad_()
            activations = self._compute_activations(leaf)[self.positions, self.indices]
            (gradient,) = torch.autograd.grad(activations, leaf, (effects / self.activations).nan_to_num(0, 0, 0))
        return self._input_norm.apply_transposed(gradient, self._all_positions)

    @abstractmethod
    def compute_outputs(self, units: UnitIds) -> Float[Tensor, "selected layer d_model"]:
        """Return the vectors that `units` add at `output_site`, in this layer and in any later ones."""

    @abstractmethod
    def compute_edges(self, gradients: Gradients) -> Float[Tensor, "target source"]:
        """Return the weight of the edge from each unit to each target of `gradients`."""

    @abstractmethod
    def sum_outputs(self) -> tuple[Float[Tensor, "pos layer d_model"], Float[Tensor, "pos d_model"]]:
        """Return the sum of all units' residual vectors at each position, and the output bias."""

    @abstractmethod
    def _compute_activations(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row _"]:
        """Return all activations on the normalised inputs `x`, with the gradient that `_linearise_inputs` defines."""

    @abstractmethod
    def _linearise_inputs(self, units: UnitIds, x: Float[Tensor, "selected d_model"]) -> tuple[Tensor, ...]:
        """Return the weights, biases, values and slopes of the inputs of `units`, given their normalised inputs `x`."""


class NeuronLayer(UnitLayer):
    """The neurons of a dense MLP.

    A neuron's input is its pre-activation. For a gated neuron act(g) * u, the input is defined as that product. It is
    linearised with act(g) / g held constant, and the attribution is divided equally between g and u.
    """

    kind = "neuron"
    output_site = "mlp_unnormed"

    def __init__(
        self,
        mlp: MLP,
        layer: int,
        resid: Float[Tensor, "pos d_model"],
        output_norm: AffineMap,
        activations: Float[Tensor, "pos neuron"],
    ) -> None:
        super().__init__(layer, resid, mlp.norm, output_norm, activations)
        self._mlp = mlp
        self._down = Projection.from_linear(mlp.down)
        self._dense_activations = activations

    def compute_outputs(self, units: UnitIds) -> Float[Tensor, "selected layer d_model"]:
        weights = self._down.weight.T[self.indices[units]].to(self.activations)
        return (weights * self.activations[units, None])[:, None]

    def compute_edges(self, gradients: Gradients) -> Float[Tensor, "target source"]:
        rows = gradients.rows
        bounds = torch.searchsorted(self.positions, torch.arange(len(rows.slices) + 1)).tolist()
        first_position = int(bounds[1] == 0)  # BOS has no units, so its rows are not projected
        first_row = rows.slices[0].stop * first_position
        positions = rows.positions[first_row:]
        gradient = self._output_norm.apply_transposed(gradients.residual[first_row:, self.layer + 1], positions)
        neuron_gradient = self._down.apply_transposed(gradient, positions)
        weights = gradient.new_zeros(len(rows.target_positions), len(self))
        for position in range(first_position, len(rows.slices)):
            first_target, row_slice = rows.first_targets[position], rows.slices[position]
            units = slice(bounds[position], bounds[position + 1])
            block = neuron_gradient[row_slice.start - first_row : row_slice.stop - first_row]
            if units.stop - units.start < block.shape[1]:
                block = block[:, self.indices[units]]
            torch.mul(block, self.activations[units], out=weights[first_target:, units])
        return weights

    def sum_outputs(self) -> tuple[Float[Tensor, "pos layer d_model"], Float[Tensor, "pos d_model"]]:
        output = Composition((self._down, self._output_norm))
        total = output.apply(self._dense_activations, self._all_positions, with_bias=False)
        bias = output.apply(torch.zeros_like(self._dense_activations), self._all_positions, with_bias=True)
        return total[:, None], bias

    def _compute_activations(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row _"]:
        mlp = self._mlp
        up = Projection.from_linear(mlp.up).apply(x, self._all_positions, with_bias=True)
        if mlp.gate is None:
            return mlp.activation(up)
        gate = Projection.from_linear(mlp.gate).apply(x, self._all_positions, with_bias=True)
        return (mlp.activation(gate) / gate).nan_to_num().detach() * gate * up

    def _linearise_inputs(self, units: UnitIds, x: Float[Tensor, "selected d_model"]) -> tuple[Tensor, ...]:
        mlp, indices = self._mlp, self.indices[units]
        terms = []
        for linear in (mlp.up,) if mlp.gate is None else (mlp.up, mlp.gate):
            weights = linear.matrix[indices].to(x)
            biases = x.new_zeros(len(x)) if linear.bias is None else linear.bias[indices].to(x)
            terms.append((weights, biases, (weights * x).sum(1) + biases))
        up_weights, up_biases, up = terms[0]
        if mlp.gate is None:
            with torch.enable_grad():
                leaf = up.clone().requires_grad_()
                (slopes,) = torch.autograd.grad(mlp.activation(leaf).sum(), (leaf,))
            return up_weights, up_biases, up, slopes
        gate_weights, gate_biases, gate = terms[1]
        up_factors = mlp.activation(gate) / 2
        gate_factors = (up_factors / gate).nan_to_num() * up
        weights = up_factors[:, None] * up_weights + gate_factors[:, None] * gate_weights
        biases = up_factors * up_biases + gate_factors * gate_biases
        # The product has degree 2, so its first-order change is twice that of the halved terms.
        return weights, biases, 2 * up_factors * up, torch.full_like(up, 2)


class FeatureLayer(UnitLayer):
    """The active features of a transcoder. A cross-layer transcoder decodes to several layers' concatenated outputs.

    An active feature's input is its activation, and its encoder direction is the gradient of `encode`. For ReLU,
    JumpReLU and TopK, these are the pre-activation and the encoder weights.
    """

    kind = "feature"

    def __init__(
        self,
        dictionary: BoundDictionary,
        layer: int,
        resid: Float[Tensor, "pos d_model"],
        input_norm: TensorFn,
        output_norm: AffineMap,
        is_included: Bool[Tensor, " pos"],
    ) -> None:
        positions = torch.arange(len(resid), device=resid.device)
        features = dictionary.encode(freeze_norm(input_norm, resid).apply(resid, positions, with_bias=True))
        output_norm = output_norm if dictionary.is_unnormed else Composition()
        super().__init__(layer, resid, input_norm, output_norm, features * is_included[:, None])
        self.output_site = "mlp_unnormed" if dictionary.is_unnormed else "mlp"
        self._dictionary = dictionary
        self._feature_count = features.shape[1]
        self._decoder_bias = dictionary.decode(torch.zeros_like(features[:1]))
        if (skip_weight := getattr(dictionary.coder, "W_skip", None)) is not None:
            skip_weight = skip_weight.detach().to(resid)
            if dictionary.centred:
                skip_weight = skip_weight - skip_weight.mean(1, keepdim=True)
            self.skip = Composition((self._input_norm, Projection(skip_weight, None), output_norm))

    @property
    def output_bytes(self) -> int:
        """The size in bytes of the output vectors of all active features."""
        return len(self) * self._decoder_bias.nbytes

    def compute_outputs(self, units: UnitIds) -> Float[Tensor, "selected layer d_model"]:
        indices = self.indices[units].to(self.activations.device)
        if self._decoder_weight is not None:
            vectors = gather_rows(self._decoder_weight, indices).to(self.activations)
        else:
            one_hots = (F.one_hot(chunk, self._feature_count) for chunk in indices.split(CODER_BATCH_SIZE))
            vectors = torch.cat([self._dictionary.decode_without_bias(x.to(self.activations)) for x in one_hots])
        return vectors.mul_(self.activations[units, None]).unflatten(1, (-1, self._inputs.shape[1]))

    def compute_edges(self, gradients: Gradients) -> Float[Tensor, "target source"]:
        return self._all_sources.compute_edges(gradients)

    def sum_outputs(self) -> tuple[Float[Tensor, "pos layer d_model"], Float[Tensor, "pos d_model"]]:
        vectors = self._all_sources.vectors
        total = vectors.new_zeros(len(self._inputs), *vectors.shape[1:])
        total.index_add_(0, self.positions.to(total.device), vectors)
        bias = self._decoder_bias[:, : self._inputs.shape[1]].expand_as(self._inputs)
        # The skip connection already adds the bias of the output norm.
        return total, self._output_norm.apply(bias, self._all_positions, with_bias=self.skip is None)

    @cached_property
    def _all_sources(self) -> Sources:
        return self.build_sources(torch.arange(len(self)))

    @cached_property
    def _decoder_weight(self) -> Tensor | None:
        """The transcoder's `W_dec` if its rows match `decode`, else None. Indexing it is faster than `decode`."""
        weight = getattr(self._dictionary.coder, "W_dec", None)
        if not isinstance(weight, Tensor) or weight.shape != (self._feature_count, self._decoder_bias.shape[1]):
            return None
        weight = weight.detach()
        features = torch.rand(1, len(weight), generator=torch.Generator().manual_seed(0)).to(self.activations)
        expected = self._dictionary.decode(features) - self._decoder_bias
        actual = (features.to(weight.device) @ weight.to(features.dtype)).to(expected)
        return weight if (actual - expected).norm() <= 1e-5 * expected.norm() else None

    def _compute_activations(self, x: Float[Tensor, "row d_model"]) -> Float[Tensor, "row _"]:
        features = self._dictionary.encode(x)
        if not features.requires_grad:
            raise ValueError(
                f"The encode method of the transcoder for m{self.layer} is not differentiable, so its features have no "
                "incoming edges. Remove any torch.no_grad or detach from it."
            )
        return features

    def _linearise_inputs(self, units: UnitIds, x: Float[Tensor, "selected d_model"]) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            leaf = x.clone().requires_grad_()
            features = self._compute_activations(leaf).gather(1, self.indices[units, None].to(x.device))[:, 0]
            (weights,) = torch.autograd.grad(features.sum(), (leaf,))
        if not features.all():
            emit_warning(
                f"A feature of m{self.layer} is within rounding error of its activation threshold, so its whole input "
                "is attributed to the bias."
            )
        activations = self.activations[units]
        return weights, activations - (weights * x).sum(1), activations, torch.ones_like(activations)
