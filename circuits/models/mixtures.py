"""Define standalone modules for the mixture-of-experts layers that Hugging Face computes inline in a decoder layer."""

from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from .introspection import build_frozen_module


class GraniteMixture(nn.Module):
    """The sum of the routed experts and the shared MLP of a Granite 4.0-H `block`. The input must be normalised."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.routed = build_frozen_module(block.moe)
        self.shared_mlp = build_frozen_module(block.shared_mlp)

    def forward(self, x: Float[Tensor, "1 token d_model"]) -> Float[Tensor, "1 token d_model"]:
        return self.routed(x) + self.shared_mlp(x)


class Gemma4Mixture(nn.Module):
    """The sum of the routed experts and the dense MLP of a Gemma 4 `block`.

    Each branch has a separate pre-norm and post-norm, so the input is the unnormalised residual.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.router = build_frozen_module(block.router)
        self.experts = build_frozen_module(block.experts)
        self.expert_input_norm = build_frozen_module(block.pre_feedforward_layernorm_2)
        self.expert_output_norm = build_frozen_module(block.post_feedforward_layernorm_2)
        dense_layers = (block.ln2, block.mlp, block.post_feedforward_layernorm_1)
        self.dense = nn.Sequential(*map(build_frozen_module, dense_layers))

    def forward(self, resid: Float[Tensor, "1 token d_model"]) -> Float[Tensor, "1 token d_model"]:
        _, routing_weights, expert_indices = self.router(resid[0])
        expert_output = self.experts(self.expert_input_norm(resid[0]), expert_indices, routing_weights)
        return self.dense(resid) + self.expert_output_norm(expert_output)
