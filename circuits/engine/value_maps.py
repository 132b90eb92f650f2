"""Computes each attention head's OV circuit, from token embeddings to logits, from the weights alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component
from ..models.conversion import build_attention_projections, build_input_output_layers, build_sublayer_norms
from ..models.introspection import FastPathUnavailableError
from ..nn.functional import TensorFn, upcast
from ..nn.linear import Linear, apply_linear
from ..nn.norm import Norm
from .forward_plan import HookSite
from .sequence_runner import SequenceRunner, build_recording_hook


@dataclass(frozen=True)
class TokenInputs:
    """Context-free representations of tokens: their embeddings, and the first MLP's output on those."""

    embedded: Float[Tensor, "token d_model"]
    after_first_mlp: Float[Tensor, "token d_model"]

    def get_layer_input(self, layer: int) -> Float[Tensor, "token d_model"]:
        """Return the input of the heads in `layer`. After layer 0, the first MLP's output is used as the embedding."""
        return self.after_first_mlp if layer else self.embedded


class ValueMaps:
    """Applies each head's OV circuit, W_V·W_O·W_U, with the norms' centring and gains and without biases."""

    def __init__(self, runner: SequenceRunner) -> None:
        model = runner.model
        self._runner = runner
        self.device = runner.device
        attention_modules = (block._modules.get("attn") for block in model.blocks)
        has_value_norm = any("v_norm" in getattr(attention, "_modules", ()) for attention in attention_modules)
        if runner.dimensions.head_sizes or has_value_norm:
            raise ValueError("This model normalises its values, so W_V·W_O is not a head's map. Use another model.")
        self._norms = {}  # by layer: the norms before and after attention
        self._projections = {}  # by layer: the value and output projections
        try:
            self._embed, self._final_norm, self._unembed = build_input_output_layers(model)
            for layer in runner.dimensions.get_layers_with_site("head"):
                self._norms[layer] = build_sublayer_norms(model, model.blocks[layer], "ln1")
                projections = build_attention_projections(model.blocks[layer])
                self._projections[layer] = {"v": projections["v"], "o": projections["o"]}
        except (FastPathUnavailableError, AttributeError, KeyError) as reason:
            raise ValueError(
                f"This model's value and output weights cannot be read ({reason}). Use another model."
            ) from None
        self._d_head = model.cfg.d_head
        self._head_count = model.cfg.n_heads

    @torch.no_grad()
    def compute_token_inputs(self, token_ids: Sequence[int]) -> TokenInputs:
        """Compute the representations of `token_ids`, without position embeddings or attention."""
        runner = self._runner
        embedded = self._embed(torch.tensor(token_ids, dtype=torch.long)).to(self.device)
        if not runner.dimensions.d_mlp or not len(token_ids):
            return TokenInputs(embedded, embedded)
        mlp_outputs: list[Tensor] = []
        hooks = {
            HookSite("resid", 0): [lambda activation, _: embedded.to(activation)],
            HookSite("attn", 0): [lambda activation, _: torch.zeros_like(activation)],
            HookSite("mlp", 0): [build_recording_hook(mlp_outputs)],
        }
        # The attention output is discarded, so short rows of equal length are the cheapest layout.
        row_length = next(size for size in (4, 2, 1) if not len(token_ids) % size and size <= runner.model.cfg.n_ctx)
        rows = [token_ids[start : start + row_length] for start in range(0, len(token_ids), row_length)]
        runner.run_to_hook_site(HookSite("mlp", 0), rows, hooks)
        return TokenInputs(embedded, mlp_outputs[0].to(self.device))

    @torch.no_grad()
    def compute_gains(self, layer: int, inputs: Float[Tensor, "token d_model"]) -> Float[Tensor, "token head"]:
        """Compute ‖e·W_V·W_O‖ / ‖e‖ for each row e of `inputs` and each head in `layer`, from W_O's Gram matrices."""
        pre_norm, _ = self._norms[layer]
        values = apply_linear(_apply_linearized_norm(pre_norm, inputs), self._projections[layer]["v"].matrix)
        values = upcast(values).unflatten(1, (-1, self._d_head))
        values = values.repeat_interleave(self._head_count // values.shape[1], 1).transpose(0, 1)
        output_weights = upcast(self._compute_output_weights(layer, slice(None)))
        squared_norms = (values @ (output_weights @ output_weights.mT) * values).sum(2).clamp_min(0)
        return squared_norms.sqrt().T / upcast(inputs).norm(dim=1, keepdim=True).clamp_min(1e-20)

    @torch.no_grad()
    def compute_values(self, head: Component, inputs: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_head"]:
        """Compute the value vectors of `head` for `inputs`."""
        pre_norm, _ = self._norms[head.layer]
        value_weights = self._projections[head.layer]["v"].matrix.unflatten(0, (-1, self._d_head))
        kv_head_index = head.index * len(value_weights) // self._head_count
        return upcast(apply_linear(_apply_linearized_norm(pre_norm, inputs), value_weights[kv_head_index]))

    @torch.no_grad()
    def build_logit_map(self, head: Component) -> Linear:
        """Build the linear map W_O·W_U from the value vectors of `head` to the logits."""
        output_weights = self._compute_output_weights(head.layer, slice(head.index, head.index + 1))[0]
        normalized_weights = _apply_linearized_norm(self._final_norm, output_weights)
        return Linear(upcast(apply_linear(normalized_weights, self._unembed.matrix)).T, None)

    def _compute_output_weights(self, layer: int, heads: slice) -> Float[Tensor, "head d_head d_model"]:
        """Return W_O for `heads` in `layer`, with any post-attention norm folded in."""
        _, post_norm = self._norms[layer]
        weights = self._projections[layer]["o"].matrix.T.unflatten(0, (self._head_count, -1))
        return _apply_linearized_norm(post_norm, weights[heads].to(self.device))


def _apply_linearized_norm(norm: TensorFn, inputs: Tensor) -> Tensor:
    """Apply the centring and gain of `norm` to `inputs`. Any other function is treated as the identity."""
    return norm.apply_linear_map(inputs) if isinstance(norm, Norm) else inputs
