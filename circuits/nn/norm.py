"""Implements LayerNorm and RMSNorm, and their linearisation at a fixed scale."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from .functional import TensorFn, upcast


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if `subtracts_mean` is True, and otherwise an RMSNorm."""

    weight: Float[Tensor, " d"] | None
    bias: Float[Tensor, " d"] | None
    eps: float
    subtracts_mean: bool
    has_unit_offset: bool  # whether the gain is `1 + weight`, as in Gemma

    def __call__(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
        if self.subtracts_mean:
            weight = None if self.weight is None else self.weight.to(x.device)
            bias = None if self.bias is None else self.bias.to(x.device)
            return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps)
        upcast_x = upcast(x)
        return self._apply_gain(upcast_x * self.compute_inverse_rms(upcast_x)).to(x.dtype)

    def compute_inverse_rms(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token 1"]:
        """Return the reciprocal root mean square of each token in `x`, after any mean subtraction."""
        x = upcast(self.subtract_mean(x))
        return torch.rsqrt(torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1] + self.eps)

    def apply_linear_map(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
        """Apply the mean subtraction and the gain to `x`, without the bias or the per-token scale."""
        return self._apply_gain(self.subtract_mean(x))

    def apply_transposed_map(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
        """Apply the transpose of `apply_linear_map` to `x`."""
        return self.subtract_mean(self._apply_gain(x))

    def subtract_mean(self, x: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
        """Subtract each token's mean from `x` for a LayerNorm. An RMSNorm returns `x`."""
        return x - x.mean(-1, keepdim=True) if self.subtracts_mean else x

    def _apply_gain(self, x: Tensor) -> Tensor:
        if self.weight is None:
            return x
        return x * (self.weight.to(x) + 1) if self.has_unit_offset else x * self.weight.to(x)


@dataclass(frozen=True)
class Scale:
    """Multiplies its input by the constant `factor`."""

    factor: float

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factor


def compute_contribution(
    post_norm: TensorFn, term: Float[Tensor, "*any"], total: Float[Tensor, "..."]
) -> Float[Tensor, "*any"]:
    """Return the additive contribution of `term` to `post_norm(total)`, with a norm's scale frozen at `total`."""
    if isinstance(post_norm, Norm):
        return (post_norm.apply_linear_map(upcast(term)) * post_norm.compute_inverse_rms(total)).to(term.dtype)
    return post_norm(term)
