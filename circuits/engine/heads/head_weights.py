"""Extracts one head's weight matrices, with the centring and the gain of each adjacent norm folded in.

After folding, a norm reduces to one scale per token. With those scales frozen, the query is an affine function of the
residual stream x:

    q = head_scale * (residual_scale * matrix @ x + offset)
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ...components import Component
from ...models.conversion import build_network
from ...models.introspection import FastPathUnavailableError, UnsupportedOperationError
from ...nn.attention import Attention
from ...nn.functional import TensorFn, upcast
from ...nn.network import Network
from ...nn.norm import Norm
from ..model_runtime import ModelRuntime


def get_network(runtime: ModelRuntime) -> Network:
    """Return the weights of `runtime` as a `Network`, even if `runtime` uses the hook backend."""
    try:
        if runtime.description == "fast":
            return runtime.backend.get_network()
        return build_network(runtime.model, runtime.examples.ids.shape[1])
    except FastPathUnavailableError as reason:
        raise UnsupportedOperationError(
            f"This model's query and key weights cannot be read, because {reason}. "
            'Use patch with site="q" or site="k", or patch_paths.'
        ) from None


def get_attention(network: Network, layer: int) -> Attention:
    """Return the softmax attention of `layer`, which must have heads."""
    attention = network.blocks[layer].attention
    assert isinstance(attention, Attention)
    return attention


def fold_norm(matrix: Float[Tensor, "d_out d_model"], norm: TensorFn) -> Float[Tensor, "d_out d_model"]:
    """Return the matrix that applies the linear part of `norm`, which may be a constant scale, and then `matrix`."""
    return norm.apply_transposed_map(matrix) if isinstance(norm, Norm) else norm(matrix)


@dataclass(frozen=True)
class HeadInput:
    """The map from the residual stream to the query, key or value of one head, before rotary embedding.

    Attributes:
        attention: The layer that computes the projection.
        layer: The index of that layer.
        site: `"q"`, `"k"` or `"v"`.
        group_index: The head's index in the projection's output. Grouped query heads share one key and value.
        gain: The gain of the norm that follows the projection, or ones.
        matrix: The linear part.
        offset: The constant part, from the biases of the input norm and of the projection.
    """

    attention: Attention
    layer: int
    site: str
    group_index: int
    gain: Float[Tensor, " d_head"]
    matrix: Float[Tensor, "d_head d_model"]
    offset: Float[Tensor, " d_head"]

    @classmethod
    def from_network(cls, network: Network, head: Component, site: str, device: torch.device) -> HeadInput:
        """Extract the map to `site` of `head`, in at least float32 on `device`."""
        attention = get_attention(network, head.layer)
        if attention.key_value_layer is not None:
            raise UnsupportedOperationError(
                f"{head} reuses the keys and values of layer {attention.key_value_layer}, so they are not a function "
                "of its layer's input. Use a head of an earlier layer."
            )
        projection = getattr(attention, site)
        weights = projection.matrix.unflatten(0, (-1, attention.d_head))
        group_index = head.index * len(weights) // network.dimensions.n_heads
        weight = upcast(weights[group_index]).to(device)
        # An RMS norm maps a vector of ones to its gain. `compute_scales` absorbs the factor that its epsilon adds.
        gain = attention.apply_qkv_norm(site, weight.new_ones(1, *weights.shape[:2]))[0, group_index]
        offset = weight @ attention.norm(weight.new_zeros(weight.shape[1], dtype=weights.dtype)).to(weight)
        if projection.bias is not None:
            offset = offset + projection.bias.view(-1, attention.d_head)[group_index].to(offset)
        matrix = fold_norm(gain[:, None] * weight, attention.norm)
        return cls(attention, head.layer, site, group_index, gain, matrix, gain * offset)

    def compute_scales(
        self, resid: Float[Tensor, "token d_model"]
    ) -> tuple[Float[Tensor, "token 1"], Float[Tensor, "token 1"]]:
        """Return each token's scale in the input norm and in the post-projection norm, or 1 for an absent norm."""
        norm = self.attention.norm
        projected = upcast(getattr(self.attention, self.site)(norm(resid))).unflatten(1, (-1, len(self.gain)))
        scaled_norm = self.attention.apply_qkv_norm(self.site, projected)[:, self.group_index].norm(dim=1, keepdim=True)
        unscaled_norm = (self.gain * projected[:, self.group_index]).norm(dim=1, keepdim=True)
        head_scale = torch.where(unscaled_norm > 0, scaled_norm / unscaled_norm, 1.0)
        return norm.compute_inverse_rms(resid) if isinstance(norm, Norm) else torch.ones_like(head_scale), head_scale

    def project_without_bias(self, resid: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_head"]:
        """Apply `matrix` to `resid`, with the norm scales that `resid` itself produces."""
        residual_scale, head_scale = self.compute_scales(resid.to(getattr(self.attention, self.site).weight.dtype))
        return head_scale * residual_scale * (resid.to(self.matrix) @ self.matrix.T)


def get_output_matrix(network: Network, head: Component, device: torch.device) -> Float[Tensor, "d_model d_head"]:
    """Return W_O of `head`, followed by the linear part of any norm or scale after attention."""
    attention = get_attention(network, head.layer)
    rows = upcast(attention.out.matrix.T.unflatten(0, (network.dimensions.n_heads, -1))[head.index]).to(device)
    post_norm = attention.post_norm
    return (post_norm.apply_linear_map(rows) if isinstance(post_norm, Norm) else post_norm(rows)).T
