"""Computes edge attributions (EAP and EAP-IG) as the gradient of an edge mask, without changing the forward pass.

1. Compute each source's delta, its clean output minus its ablated output, from the two cached runs.
2. Run an ordinary forward pass, whose rows repeat the prompts once per integration step.
3. In the backward pass, sum the gradient at each reader's input over the steps.
4. Return the dot product of that sum with each upstream source's delta as the gradient of `mask[reader, source]`.

The deltas are the same in all steps, so summing in step 3 leaves one matmul per sublayer in step 4.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from ...components import Component
from ...nn.attention import Attention
from ...nn.functional import repeat_kv
from ...nn.norm import Norm
from ..forward_plan import CacheView, HookSite
from .streams import EdgeContext, HeadVectors, Resid

InputGradients = Float[Tensor, "_ reader d_model"]
"""The gradients at the readers' inputs for `EdgeContext.tokens`, summed over the integration steps."""


class GradientEdgeStream:
    """An `EdgeStream` that behaves as the plain residual stream, and backpropagates attributions to `context.mask`."""

    def __init__(self, context: EdgeContext, clean_cache: CacheView) -> None:
        dimensions = context.dimensions
        self._context = context
        self._all_heads = torch.arange(dimensions.n_heads, device=context.mask.device)

        def compute_delta(site: str, layer: int) -> Float[Tensor, "token 1 d_model"]:
            clean_output = clean_cache.gather_tokens(HookSite(site, layer), context.tokens)
            return (clean_output - context.get_ablated_activation(site, layer))[:, None]

        deltas = [compute_delta("resid", 0)]
        reader_counts = []
        for layer in range(dimensions.n_layers):
            if layer in dimensions.linear_layers:
                deltas.append(compute_delta("attn", layer))
                reader_counts.append(1)
            else:
                z = clean_cache.gather_tokens(HookSite("head", layer), context.tokens)
                deltas.append(context.compute_head_deltas(layer, z, self._all_heads))
                reader_counts.append(3 * dimensions.n_heads)
            if dimensions.d_mlp:
                deltas.append(compute_delta("mlp", layer))
                reader_counts.append(1)
        self._deltas = torch.cat(deltas, 1)
        # Backward callbacks must not reference `self`: it holds the autograd graph, and the cycle would never be freed.
        self._sum_integration_steps = partial(_sum_integration_steps, len(context.tokens))
        self._masks = iter(context.mask.split([*reader_counts, 1], dim=1))  # one per sublayer, and then the logits

    def write_embeddings(self, embeddings: Resid) -> None:
        self._resid = embeddings

    def get_computed_heads(self, layer: int) -> Int[Tensor, " head"]:
        return self._all_heads

    def read_head_inputs(self, layer: int) -> Float[Tensor, "token qkv head d_model"]:
        self._layer_input = self._resid
        inputs = self._resid[:, None].expand(-1, 3 * len(self._all_heads), -1)
        return self._attach_mask_gradient(inputs, Component("q", layer), self._sum_integration_steps).unflatten(
            1, (3, -1)
        )

    def project_qkv(self, layer: int, attention: Attention) -> Float[Tensor, "token qkv head d_head"] | None:
        """Return q, k and v for `layer` from one projection for all heads, or None if `attention` does not allow it.

        Only the input gradients are computed per head.
        """
        norm = attention.norm
        if not isinstance(norm, Norm) or attention.norms_span_heads or attention.output_gate is not None:
            return None
        self._layer_input = self._resid
        resid = self._resid.detach()
        projections = attention.q, attention.k, attention.v
        n_heads = len(self._all_heads)
        token_count = len(self._context.tokens)
        # An appended zero row gives the contribution of the biases.
        normalised = norm(F.pad(self._resid, (0, 0, 0, 1)))
        outputs = [
            repeat_kv(projection(normalised).unflatten(1, (-1, attention.d_head)), n_heads)
            for projection in projections
        ]
        qkv, bias_term = torch.stack(outputs, 1).split([len(resid), 1])
        qkv_without_bias = (qkv - bias_term).detach()

        def compute_input_gradients(gradient: Float[Tensor, "token qkv head d_head"]) -> InputGradients:
            """Backpropagate `gradient` through the norm at a fixed scale, and subtract the scale's radial term."""
            inverse_rms = norm.compute_inverse_rms(resid).to(resid.dtype)
            gradient = gradient * inverse_rms[..., None, None]
            site_gradients = zip(projections, _sum_integration_steps(token_count, gradient).unbind(1), strict=True)
            head_gradients = [projection.backpropagate_per_head(summed) for projection, summed in site_gradients]
            fixed_scale_term = norm.apply_transposed_map(torch.cat(head_gradients, 1))
            radial = torch.linalg.vecdot(gradient, qkv_without_bias).flatten(1).unflatten(0, (-1, token_count))
            direction = (norm.subtract_mean(resid) * inverse_rms).unflatten(0, (-1, token_count))
            return fixed_scale_term.baddbmm_(
                radial.permute(1, 2, 0), direction.transpose(0, 1), alpha=-1 / resid.shape[1]
            )

        return self._attach_mask_gradient(qkv, Component("q", layer), compute_input_gradients)

    def write_head_outputs(self, layer: int, z: HeadVectors) -> None:
        self._resid = self._resid + self._context.output_projections[layer].project_sum(z)

    def is_computed(self, node: Component) -> bool:
        return True

    def read_input(self, node: Component) -> Resid:
        is_parallel_mlp = node.site == "mlp" and self._context.dimensions.parallel
        resid = self._layer_input if is_parallel_mlp else self._resid
        return self._attach_mask_gradient(resid[:, None], node, self._sum_integration_steps)[:, 0]

    def write_output(self, node: Component, output: Resid) -> None:
        self._resid = self._resid + output

    def _attach_mask_gradient(
        self, value: Tensor, first_reader: Component, compute_input_gradients: Callable[[Tensor], InputGradients]
    ) -> Tensor:
        """Return `value` with a backward function that produces the gradient of the next sublayer's mask.

        Args:
            value: The sublayer's inputs, or its q, k and v.
            first_reader: The sublayer's first reader, which determines the upstream sources.
            compute_input_gradients: Maps the gradient of `value` to the gradients at the readers' inputs.
        """
        mask = next(self._masks)
        position_group = self._context.position_group
        deltas = self._deltas[:, : self._context.dimensions.count_upstream_sources(first_reader)]

        def compute_mask_gradient(gradient: Tensor) -> Tensor:
            attributions = torch.bmm(compute_input_gradients(gradient), deltas.mT)
            mask_gradient = torch.zeros_like(mask)
            mask_gradient[..., : deltas.shape[1]].index_add_(0, position_group, attributions.to(mask.dtype))
            return mask_gradient

        return _MaskGradient.apply(value, mask, compute_mask_gradient)


def _sum_integration_steps(token_count: int, x: Tensor) -> Tensor:
    """Sum `x` over the integration steps, each of which occupies `token_count` entries of the first axis."""
    return x.unflatten(0, (-1, token_count)).sum(0)


class _MaskGradient(torch.autograd.Function):
    """The identity function on `value`. Its backward pass returns `compute_mask_gradient`'s result for `mask`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, mask: Tensor, compute_mask_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.compute_mask_gradient = compute_mask_gradient
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return gradient, ctx.compute_mask_gradient(gradient), None
