"""Stateless tensor functions that several layers use."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

TensorFn = Callable[[Tensor], Tensor]


def identity(x: Tensor) -> Tensor:
    """Return `x`. A layer uses this function in place of a norm or scale that its model family lacks."""
    return x


def upcast(x: Float[Tensor, "*any"]) -> Float[Tensor, "*any"]:
    """Cast `x` to float32 if it has lower precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` on the device of `indices`, which may differ from that of `table`."""
    return table[indices.to(table.device)].to(indices.device)


def repeat_kv(x: Tensor, n_heads: int) -> Tensor:
    """Repeat the grouped keys or values `x` along axis -2, so that there are `n_heads` of them."""
    return x if x.shape[-2] == n_heads else x.repeat_interleave(n_heads // x.shape[-2], dim=-2)


def apply_soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Return `cap * tanh(x / cap)`, or `x` if `cap` is None."""
    return x if cap is None else cap * torch.tanh(x / cap)


def call_module(module: nn.Module, x: Tensor, device: torch.device) -> Tensor:
    """Call `module` on `x` moved to `device`, and return its first output on the device of `x`."""
    output = module(x.to(device))
    return (output[0] if isinstance(output, tuple) else output).to(x.device)
