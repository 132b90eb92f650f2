"""Creates trainable adapters for the projections of a frozen network, and merges them into its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ..nn.linear import Linear, apply_linear
from ..nn.low_precision import build_bfloat16_matmul, has_fast_bfloat16
from ..nn.network import Attention, Network

Adapter = dict[str, Tensor]
"""Tensors keyed by `layer.projection.tensor`. A weight W becomes (1 + gain) · W + up @ down + delta, plus `bias`."""

PROJECTION_TENSOR_NAMES = ("down", "up", "delta", "gain", "bias")
GATE_TENSOR_NAMES = ("threshold", "first")
"""The adapter keys, as `layer.name`, of a gate's `bias` and `first_token_bias`."""
MIN_BFLOAT16_WIDTH = 256  # bfloat16 gives no speedup below this d_model


def get_projections(network: Network) -> dict[str, Linear]:
    """Return the linear layers in the blocks of `network`, keyed by `layer.projection`."""
    projections: dict[str, Linear] = {}
    network.map_projections(projections.setdefault)
    return projections


def get_projection_tensors(adapter: Adapter, name: str) -> dict[str, Tensor]:
    """Return the tensors of `adapter` for the projection `name`, such as `3.q`."""
    return {key: adapter[f"{name}.{key}"] for key in PROJECTION_TENSOR_NAMES if f"{name}.{key}" in adapter}


def create_adapter(network: Network, rank: int | None, generator: torch.Generator) -> Adapter:
    """Return an adapter that is initialized to leave the output of `network` unchanged.

    Args:
        network: The network whose projections are adapted.
        rank: The rank of each weight update, or None for a full-rank update.
        generator: The random number generator for the `down` matrices.
    """
    adapter: Adapter = {}
    for name, linear in get_projections(network).items():
        d_out, d_in = linear.matrix.shape
        if rank is None:
            tensors = {"delta": torch.zeros(d_out, d_in)}
        else:
            tensors = {"down": torch.randn(rank, d_in, generator=generator) / d_in**0.5, "up": torch.zeros(d_out, rank)}
        if name.endswith((".q", ".v")):
            tensors["gain"] = torch.zeros(d_out)
        if linear.bias is not None:
            tensors["bias"] = torch.zeros(d_out)
        adapter |= {f"{name}.{key}": tensor.to(linear.weight.device) for key, tensor in tensors.items()}
    return adapter


def couple_value_biases(network: Network, adapter: Adapter, inverse: bool = False) -> Adapter:
    """Return `adapter` with the projection of each value bias update subtracted from the output bias update.

    The two terms cancel if attention sums to 1, so the negated update is the fallback value of a head's closed edges.
    This parameterization converges much faster than two independent biases. `inverse=True` reverses the coupling.
    """
    coupled = dict(adapter)
    for layer, block in enumerate(network.blocks):
        value_key = f"{layer}.v.bias"
        output_key = f"{layer}.out.bias"
        if value_key in adapter and output_key in adapter and isinstance(block.attention, Attention):
            offset = project_value_bias(block.attention.out.matrix, adapter[value_key], block.attention.d_head)
            coupled[output_key] = adapter[output_key] + offset if inverse else adapter[output_key] - offset
    return coupled


def project_value_bias(
    output_weight: Float[Tensor, "d_model d_in"], value_bias: Float[Tensor, " d"], d_head: int
) -> Float[Tensor, " d_model"]:
    """Return the contribution of `value_bias` to the residual stream if each head's attention weights sum to 1."""
    group_size = output_weight.shape[1] // len(value_bias)  # query heads per value head
    return output_weight.float() @ value_bias.view(-1, 1, d_head).expand(-1, group_size, -1).flatten()


@dataclass(frozen=True)
class AdaptedLinear(Linear):
    """A linear layer that computes in the dtype of its frozen weight, and adds unmerged adapter tensors."""

    matmul: Callable[[Tensor], Tensor]  # multiplies its input by the frozen weight
    tensors: Mapping[str, Tensor]
    upcast_output: bool  # whether to return float32

    def __call__(self, x: Float[Tensor, "token d_in"]) -> Float[Tensor, "token d_out"]:
        x = x.to(self.weight.dtype)
        tensors = {name: tensor.to(x.dtype) for name, tensor in self.tensors.items() if name != "gain"}
        bias = self.bias if self.bias is None or "bias" not in tensors else self.bias + tensors["bias"]
        output = self.matmul(x)
        if "gain" in self.tensors:
            output = output * (1 + self.tensors["gain"])
        if bias is not None:
            output = output + bias
        if "up" in tensors:
            low_rank = x @ tensors["down"].T
            if output.dtype == x.dtype and not torch.compiler.is_compiling():
                output = output.addmm_(low_rank, tensors["up"].T)
            else:  # the compiler fuses this addition itself
                output = output + low_rank @ tensors["up"].T
        if "delta" in tensors:
            output = output + x @ tensors["delta"].T
        return output.float() if self.upcast_output else output


def should_use_bfloat16(network: Network) -> bool:
    """Return whether bfloat16 matmuls are faster for `network`, based on its device and its d_model."""
    weight = network.unembed.weight
    return has_fast_bfloat16(weight.device) and weight.shape[1] >= MIN_BFLOAT16_WIDTH


def convert_to_mixed_precision(network: Network, upcast_attention: bool = True) -> Network:
    """Return `network` with `AdaptedLinear` projections, in bfloat16 if `should_use_bfloat16(network)` is True.

    Args:
        network: The dense network, which is not modified.
        upcast_attention: Whether to return q, k and v in float32. Gates require this, and sampling does not.
    """
    dtype = torch.bfloat16 if should_use_bfloat16(network) else network.unembed.weight.dtype

    def cast_projection(name: str, linear: Linear) -> Linear:
        bias = None if linear.bias is None else linear.bias.to(dtype)
        weight = linear.matrix.to(dtype).contiguous()
        can_pack = weight.is_cpu and dtype == torch.bfloat16 and has_fast_bfloat16(weight.device)
        matmul = build_bfloat16_matmul(weight) if can_pack else partial(apply_linear, weight=weight)
        return AdaptedLinear(weight, bias, matmul, {}, upcast_attention and name.endswith((".q", ".k", ".v")))

    return network.map_projections(cast_projection)


def attach_adapter(network: Network, adapter: Adapter) -> Network:
    """Return a view of the mixed-precision `network` that applies `adapter` without merging it."""
    return network.map_projections(lambda name, linear: replace(linear, tensors=get_projection_tensors(adapter, name)))  # type: ignore[call-arg]


@torch.no_grad()
def merge_adapter(network: Network, adapter: Adapter) -> None:
    """Add `adapter` in place to the weights of `network`, which it shares with its model."""
    for name, linear in get_projections(network).items():
        device = linear.weight.device
        tensors = {key: tensor.to(device).float() for key, tensor in get_projection_tensors(adapter, name).items()}
        matrix = linear.matrix.float()
        if "gain" in tensors:
            matrix = matrix * (1 + tensors["gain"][:, None])
        matrix = matrix + (tensors["up"] @ tensors["down"] if "up" in tensors else tensors["delta"])
        linear.weight.copy_(matrix.reshape(linear.weight.shape))
        if linear.bias is not None and "bias" in tensors:
            linear.bias.add_(tensors["bias"].to(linear.bias))
