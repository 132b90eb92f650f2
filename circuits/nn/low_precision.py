"""Runs a float32 model's matmuls in bfloat16 for mask learning. Their inputs and outputs remain float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ..runtime import devices
from .attention import Attention
from .functional import TensorFn
from .linear import USE_ONEDNN, Linear
from .network import Network

MIN_MODEL_WIDTH = 256  # below this d_model, the casts take longer than the bfloat16 matmuls save
ROW_ALIGNMENT = 16  # oneDNN compiles a kernel for each new shape, so batched matmuls pad their rows to a multiple


@dataclass
class LowPrecisionCache:
    """Holds the bfloat16 projections and each model's backend for one `allow_low_precision` context."""

    linears: dict[object, Linear] = field(default_factory=dict)
    backends: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)

    def get_linear(self, linear: Linear, linear_class: type[Linear]) -> Linear:
        """Return `linear` as a `linear_class`, cached by the address and layout of its weight."""
        weight = linear.weight
        key = linear_class, weight.data_ptr(), weight.shape, weight.stride()
        return self.linears.setdefault(key, linear_class(weight, linear.bias))


LOW_PRECISION_CACHE: ContextVar[LowPrecisionCache | None] = ContextVar("low_precision_cache", default=None)


@contextmanager
def allow_low_precision(allowed: bool = True) -> Iterator[None]:
    """Permit bfloat16 gradient passes in this context if `allowed` is True. Reported metrics keep full precision.

    The bfloat16 weights are cached, so the model's weights must not change inside the context.
    """
    token = LOW_PRECISION_CACHE.set(LowPrecisionCache() if allowed else None)
    try:
        yield
    finally:
        LOW_PRECISION_CACHE.reset(token)


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has hardware support for bfloat16 matmuls."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported()
    return device.type == "cpu" and USE_ONEDNN and torch.cpu._is_avx512_bf16_supported()


def to_bfloat16(network: Network, cache: LowPrecisionCache) -> Network | None:
    """Return `network` with bfloat16 matmuls, or None if they are not faster or their weights do not fit in memory."""
    attentions = (block.attention for block in network.blocks)
    weights = [attention.out.weight for attention in attentions if isinstance(attention, Attention)]
    device = network.unembed.weight.device
    is_uniform = all(weight.device == device and weight.dtype == torch.float32 for weight in weights)
    is_faster = has_fast_bfloat16(device) and (device.type == "cpu" or devices.uses_gpu_schedule(device))
    if not (is_uniform and is_faster and network.dimensions.d_model >= MIN_MODEL_WIDTH):
        return None
    model_bytes = 16 * sum(weight.nbytes for weight in weights)  # a block is 12 to 16 times as large as its W_O
    if not cache.linears and 4 * model_bytes > devices.get_free_bytes(device):
        return None
    network = network.map_projections(lambda _, linear: cache.get_linear(linear, BFloat16Linear))
    return replace(network, unembed=cache.get_linear(network.unembed, BFloat16Unembedding))


def build_bfloat16_matmul(matrix: Float[Tensor, "d_out d_in"]) -> TensorFn:
    """Return a function that computes `x @ matrix.T` in bfloat16.

    `matrix` must be frozen, and on a device for which `has_fast_bfloat16` is true.
    """
    if matrix.device.type == "cpu":
        weight = _PrepackedWeight(matrix)
        return lambda x: _PrepackedMatmul.apply(x, weight)
    # Tensor cores need a row count that is a multiple of 8, which GPT-2's vocabulary size of 50,257 is not.
    padded = F.pad(matrix.bfloat16(), (0, 0, 0, -len(matrix) % 8))
    if len(padded) == len(matrix):
        return lambda x: F.linear(x.bfloat16(), padded).to(x.dtype)
    return lambda x: F.linear(x.bfloat16(), padded)[:, : len(matrix)].to(x.dtype)


class _PrepackedWeight:
    """A matrix and its transpose in oneDNN's bfloat16 layout. Each is packed on first use."""

    def __init__(self, matrix: Float[Tensor, "d_out d_in"]) -> None:
        self._matrix = matrix

    @cached_property
    def forward_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._matrix.bfloat16().contiguous(), 256)

    @cached_property
    def backward_weight(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self._matrix.bfloat16().T.contiguous(), 256)


class _PrepackedMatmul(torch.autograd.Function):
    """A CPU matmul with a `_PrepackedWeight`, differentiable with respect to the input only."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: _PrepackedWeight) -> Tensor:
        ctx.weight = weight
        return _apply_prepacked_matmul(x, weight.forward_weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _apply_prepacked_matmul(gradient, ctx.weight.backward_weight), None


def _apply_prepacked_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x.bfloat16().contiguous(), weight, None, "none", [], "").to(x.dtype)


class _PaddedBatchedMatmul(torch.autograd.Function):
    """`torch.bmm` in the dtype of the weight, with the input's rows padded to a multiple of `ROW_ALIGNMENT`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        row_count = x.shape[1]
        padded = weight.new_empty(len(x), row_count + -row_count % ROW_ALIGNMENT, x.shape[2])
        padded[:, :row_count] = x
        padded[:, row_count:] = 0
        return torch.bmm(padded, weight)[:, :row_count].float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _PaddedBatchedMatmul.apply(gradient, ctx.weight.mT), None


@dataclass(frozen=True)
class BFloat16Linear(Linear):
    """A `Linear` whose matmuls use cached bfloat16 copies of the weight."""

    def __call__(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token d_out"]:
        output = self._matmul_fn(x)
        return output if self.bias is None else output + self.bias

    @cached_property
    def _matmul_fn(self) -> TensorFn:
        return build_bfloat16_matmul(self.matrix)

    @cached_property
    def _per_head_weight(self) -> Float[Tensor, "*d_out d_in"]:
        return self.weight.bfloat16().contiguous()

    @cached_property
    def _transposed_weight(self) -> Float[Tensor, "d_in d_out"]:
        return self.weight.T.bfloat16().contiguous()

    def _apply_batched_matmul(self, x: Tensor, weight: Tensor) -> Tensor:
        if x.device.type == "cpu":
            return _PaddedBatchedMatmul.apply(x, weight)
        return torch.bmm(x.bfloat16(), weight).float()


@dataclass(frozen=True)
class BFloat16Unembedding(Linear):
    """An unembedding that computes the mean logit in float32, and the deviations from it in bfloat16.

    GPT-2's mean logit is about −100, where the spacing of bfloat16 values is 0.5.
    """

    def __call__(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token d_out"]:
        output = self._centred_matmul_fn(x) + (x @ self._mean_row)[:, None]
        return output if self.bias is None else output + self.bias

    @cached_property
    def _mean_row(self) -> Float[Tensor, " d_in"]:
        return self.matrix.mean(0)

    @cached_property
    def _centred_matmul_fn(self) -> TensorFn:
        return build_bfloat16_matmul((self.matrix - self._mean_row).bfloat16())
