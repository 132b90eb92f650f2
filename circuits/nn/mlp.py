"""Implements the feed-forward layers, a dense MLP and a mixture of experts, with hooks on their inner activations."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .functional import TensorFn, call_module, identity
from .linear import Linear


@dataclass(frozen=True)
class MLP:
    """A dense feed-forward layer, which is a gated linear unit if `gate` is set."""

    norm: TensorFn
    up: Linear
    gate: Linear | None
    activation: TensorFn
    down: Linear
    post_norm: TensorFn
    neuron_bias: Float[Tensor, " neuron"] | None = None  # `HookedTransformer` adds a gated MLP's bias after the gate

    inner_site: ClassVar[str] = "neuron"

    def __call__(
        self,
        resid: Float[Tensor, "token d_model"],
        inner_hook: TensorFn | None = None,
        output_hook: TensorFn = identity,
    ) -> Float[Tensor, "token d_model"]:
        """Run the layer, applying `inner_hook` to the neurons and `output_hook` to the input of `post_norm`."""
        x = self.norm(resid)
        neurons = self.activation(self.up(x)) if self.gate is None else self.activation(self.gate(x)) * self.up(x)
        if self.neuron_bias is not None:
            neurons = neurons + self.neuron_bias.to(neurons.device)
        if inner_hook is not None:
            neurons = inner_hook(neurons)
        return self.post_norm(output_hook(self.down(neurons)))


@dataclass(frozen=True)
class MixtureOfExperts:
    """A mixture-of-experts layer, which runs through the model's original `module`."""

    norm: TensorFn
    module: nn.Module
    post_norm: TensorFn

    inner_site: ClassVar[str] = "expert"

    def __call__(
        self,
        resid: Float[Tensor, "token d_model"],
        inner_hook: TensorFn | None = None,
        output_hook: TensorFn = identity,
    ) -> Float[Tensor, "token d_model"]:
        """Run the layer, applying `inner_hook` to the expert outputs and `output_hook` to the input of `post_norm`."""
        module = self.module if inner_hook is None else _insert_expert_hook(self.module, inner_hook)
        output = call_module(module, self.norm(resid)[None], next(self.module.parameters()).device)
        return self.post_norm(output_hook(output[0]))


def run_experts_with_hook(
    experts: Any,
    hook: TensorFn,
    x: Float[Tensor, "token d_model"],
    expert_indices: Int[Tensor, "token selected"],
    routing_weights: Float[Tensor, "token selected"],
) -> Float[Tensor, "token d_model"]:
    """Run the Hugging Face module `experts` on `x`, applying `hook` before the sum over experts.

    `hook` receives the weighted expert outputs as `[token, expert, d_model]`, with 0 for each unselected expert.
    """
    repeated_x = x.repeat_interleave(expert_indices.shape[1], 0)
    selected_outputs = experts.forward(repeated_x, expert_indices.reshape(-1, 1), routing_weights.reshape(-1, 1))
    token_indices = torch.arange(len(x), device=x.device)[:, None]
    outputs = selected_outputs.new_zeros(len(x), experts.num_experts, x.shape[1])
    outputs = outputs.index_put((token_indices, expert_indices), selected_outputs.unflatten(0, expert_indices.shape))
    return hook(outputs).sum(1).to(x.device)


def _insert_expert_hook(module: Any, hook: TensorFn) -> nn.Module:
    """Return a shallow copy of `module` whose `experts`, or those of its child `routed`, apply `hook`."""
    module = copy.copy(module)
    if "experts" in module._modules:
        replacement: dict[str, Any] = {"experts": partial(run_experts_with_hook, module.experts, hook)}
    else:
        replacement = {"routed": _insert_expert_hook(module.routed, hook)}
    vars(module)["_modules"] = module._modules | replacement
    return module
