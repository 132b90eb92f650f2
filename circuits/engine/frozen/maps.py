"""Affine maps on packed `[row, width]` tensors. A map can depend on each row's position, and has a transpose."""

from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float, Int
from torch import Tensor

from ...nn.functional import TensorFn
from ...nn.linear import Linear, apply_linear
from ...nn.norm import Norm

Rows = Float[Tensor, "row _"]
Positions = Int[Tensor, " row"]


class AffineMap(Protocol):
    """An affine function of each row, in the dtype of its argument."""

    def apply(self, x: Rows, positions: Positions, with_bias: bool) -> Rows:
        """Apply the affine map to `x` at `positions`. If `with_bias` is False, omit the bias term."""
        ...

    def apply_transposed(self, gradient: Rows, positions: Positions) -> Rows:
        """Convert the `gradient` at the output to the gradient at the input."""
        ...


@dataclass(frozen=True)
class ElementwiseMap:
    """An elementwise affine map, `x * scales + offsets`, for a constant factor, a frozen gate or a frozen clamp."""

    scales: Float[Tensor, "pos #d"]
    offsets: Float[Tensor, "pos d"] | None = None

    def apply(self, x: Rows, positions: Positions, with_bias: bool) -> Rows:
        x = x * self.scales[positions]
        return x + self.offsets[positions] if with_bias and self.offsets is not None else x

    def apply_transposed(self, gradient: Rows, positions: Positions) -> Rows:
        return gradient * self.scales[positions]


@dataclass(frozen=True)
class FrozenNorm:
    """A norm with fixed `scales`. Each group of columns, such as one head's values, is normalised separately."""

    norm: Norm
    scales: Float[Tensor, "pos group 1"]

    def apply(self, x: Rows, positions: Positions, with_bias: bool) -> Rows:
        x = self.norm.apply_linear_map(self._split_groups(x)) * self.scales[positions]
        if with_bias and self.norm.subtracts_mean and self.norm.bias is not None:
            x = x + self.norm.bias.to(x)
        return x.flatten(1)

    def apply_transposed(self, gradient: Rows, positions: Positions) -> Rows:
        return (self.norm.apply_transposed_map(self._split_groups(gradient)) * self.scales[positions]).flatten(1)

    def _split_groups(self, x: Rows) -> Tensor:
        return x.unflatten(1, (self.scales.shape[1], -1))


@dataclass(frozen=True)
class Projection:
    """A linear layer that upcasts a half-precision weight per matmul, to avoid storing an upcast copy."""

    weight: Float[Tensor, "d_out d_in"]
    bias: Float[Tensor, " d_out"] | None

    @classmethod
    def from_linear(cls, linear: Linear) -> Projection:
        """Build a `Projection` from `linear`, copying a slice of a fused weight matrix once instead of per matmul."""
        weight = linear.matrix
        return cls(weight if weight.T.is_contiguous() else weight.contiguous(), linear.bias)

    def apply(self, x: Rows, positions: Positions, with_bias: bool) -> Rows:
        bias = self.bias.to(x.dtype) if with_bias and self.bias is not None else None
        return apply_linear(x, self.weight.to(x.dtype), bias)

    def apply_transposed(self, gradient: Rows, positions: Positions) -> Rows:
        return apply_linear(gradient, self.weight.to(gradient.dtype).T)


@dataclass(frozen=True)
class Composition:
    """Applies `maps` in order. With no maps, it is the identity."""

    maps: tuple[AffineMap, ...] = ()

    def apply(self, x: Rows, positions: Positions, with_bias: bool) -> Rows:
        for affine_map in self.maps:
            x = affine_map.apply(x, positions, with_bias)
        return x

    def apply_transposed(self, gradient: Rows, positions: Positions) -> Rows:
        for affine_map in reversed(self.maps):
            gradient = affine_map.apply_transposed(gradient, positions)
        return gradient


def freeze_norm(norm: TensorFn, x: Float[Tensor, "pos d"], group_count: int = 1) -> AffineMap:
    """Return `norm`, which may also be a `Scale` or the identity, with its scales fixed at those of the input `x`."""
    if isinstance(norm, Norm):
        return FrozenNorm(norm, norm.compute_inverse_rms(x.unflatten(1, (group_count, -1))))
    ones = x.new_ones(len(x), 1)
    scales = norm(ones)
    return Composition() if scales is ones else ElementwiseMap(scales)
