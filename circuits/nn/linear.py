"""Multiplies activations by a model's frozen weights, for all heads jointly or with a separate input per head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

# PyTorch dispatches float32 matmuls to MKL, which is half as fast as oneDNN on AMD processors with AVX-512.
# With AVX2 only, oneDNN is half as fast as MKL on a transposed weight, such as GPT-2's.
USE_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
_MIN_ONEDNN_ELEMENTS = 2**16  # for a smaller weight, creating the oneDNN kernel takes longer than it saves


class _OneDNNLinear(torch.autograd.Function):
    """`F.linear` through oneDNN, differentiable with respect to the input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _OneDNNLinear.apply(gradient, ctx.weight.T, None), None, None


def apply_linear(
    x: Float[Tensor, "token d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "token d_out"]:
    """Compute `F.linear(x, weight, bias)` on the device of `weight`, with the fastest full-precision kernel."""
    bias = None if bias is None else bias.to(weight.device)
    if weight.device != x.device:
        return apply_linear(x.to(weight.device), weight, bias).to(x.device)
    is_cpu_float32 = x.device.type == "cpu" and x.dtype == torch.float32
    is_frozen = not (weight.requires_grad or (bias is not None and bias.requires_grad))
    if not (USE_ONEDNN and is_cpu_float32 and is_frozen and weight.numel() >= _MIN_ONEDNN_ELEMENTS):
        return torch.nn.functional.linear(x, weight, bias)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):  # oneDNN is very slow on a strided slice
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    return _OneDNNLinear.apply(x, weight, bias)


@dataclass(frozen=True)
class Linear:
    """A linear projection whose tensors are views of the model's parameters. `weight` may have a leading head axis."""

    weight: Float[Tensor, "*d_out d_in"]
    bias: Float[Tensor, " d_out"] | None

    @property
    def matrix(self) -> Float[Tensor, "d_out d_in"]:
        """`weight` with any head axis flattened."""
        return self.weight.flatten(0, -2)

    def __call__(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token d_out"]:
        return apply_linear(x, self.matrix, self.bias)

    def project_per_head(
        self, x: Float[Tensor, "token head d_in"], heads: Int[Tensor, " head"], n_heads: int, d_head: int
    ) -> Float[Tensor, "token head d_head"]:
        """Project each head's separate input in `x`. `heads` indexes the layer's `n_heads` query heads."""
        weight = self._split_heads(d_head)
        group_indices = heads.to(weight.device) // (n_heads // len(weight))
        head_weights = weight.mT if len(heads) == n_heads else _select_heads(weight.mT, group_indices)
        output = self._apply_per_head_matmul(x, head_weights)
        return output if self.bias is None else output + self.bias.view(-1, d_head)[group_indices].to(output.device)

    def backpropagate_per_head(self, gradient: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token head d_in"]:
        """Map the output `gradient` of all query heads to the gradient at each head's separate input."""
        return self._apply_per_head_matmul(gradient, self._split_heads(gradient.shape[2]))

    def project_head_outputs(
        self, z: Float[Tensor, "token head d_head"], heads: Int[Tensor, " head"] | None, n_heads: int
    ) -> Float[Tensor, "token head d_out"]:
        """Multiply each head of `z` by its slice of this output projection, without the bias.

        `heads` indexes the layer's `n_heads` heads, and None means all heads.
        """
        weight = self._transposed_weight.unflatten(0, (n_heads, -1))
        if heads is not None and len(heads) < n_heads:
            weight = _select_heads(weight, heads.to(weight.device))
        return self._apply_per_head_matmul(z, weight)

    @property
    def _per_head_weight(self) -> Float[Tensor, "*d_out d_in"]:
        """`weight` in the dtype of the per-head matmuls. A low-precision subclass overrides it."""
        return self.weight

    @property
    def _transposed_weight(self) -> Float[Tensor, "d_in d_out"]:
        return self.weight.T

    def _split_heads(self, d_head: int) -> Float[Tensor, "_ d_head d_in"]:
        weight = self._per_head_weight
        return weight if weight.ndim == 3 else weight.unflatten(0, (-1, d_head))

    def _apply_per_head_matmul(
        self, x: Float[Tensor, "token head d_in"], weight: Float[Tensor, "_ d_in d_out"]
    ) -> Float[Tensor, "token head d_out"]:
        """Multiply each head of `x` by its group's matrix in `weight`.

        The heads of one group are folded into the token axis, so that a shared matrix is not copied.
        """
        grouped = rearrange(x.to(weight.device), "token (group head) d -> group (token head) d", group=len(weight))
        output = self._apply_batched_matmul(grouped, weight)
        return rearrange(output, "group (token head) d -> token (group head) d", token=len(x)).to(x.device)

    def _apply_batched_matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.bmm(x, weight)


def _select_heads(
    weight: Float[Tensor, "head d_in d_out"], heads: Int[Tensor, " selected"]
) -> Float[Tensor, "selected d_in d_out"]:
    """Return a copy of `weight[heads]` that has the memory layout of `weight`."""
    return weight.index_select(0, heads) if weight.stride(2) == 1 else weight.mT.index_select(0, heads).mT


def fuse_projections(projections: Sequence[Linear]) -> Linear | None:
    """Return one projection for `projections` if they are adjacent slices of one matrix, as in GPT-2, or else None."""
    first_weight = projections[0].weight
    d_out = sum(len(projection.weight) for projection in projections)
    biases = [projection.bias for projection in projections if projection.bias is not None]
    if type(projections[0]) is not Linear or len(biases) != len(projections):
        return None
    expected_stride = (1, d_out)
    expected_address = first_weight.data_ptr()
    for projection in projections:
        if projection.weight.stride() != expected_stride or projection.weight.data_ptr() != expected_address:
            return None
        expected_address += len(projection.weight) * first_weight.itemsize
    return Linear(first_weight.as_strided((d_out, first_weight.shape[1]), expected_stride), torch.cat(biases))
