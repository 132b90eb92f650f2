"""Detect and invert the effects of TransformerLens's weight processing on the activations that dictionaries read."""

import weakref
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from ..model_dimensions import ModelDimensions
from ..nn.network import Norm, TensorFn, repeat_kv
from .conversion import build_attention_projections, build_sublayer_norms
from .introspection import has_processed_weights, unwrap_component

_unprocessed_norms: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def save_mlp_norms(model: Any) -> None:
    """Copy the parameters of each MLP pre-norm in the new bridge `model`, because `fold_ln` overwrites them."""
    for block in model.blocks:
        if (norm := block._modules.get("ln2")) is not None:
            parameters = unwrap_component(norm).named_parameters()
            _unprocessed_norms[block] = {name: parameter.detach().clone() for name, parameter in parameters}


def get_unprocessed_mlp_norm(model: Any, layer: int) -> TensorFn | None:
    """Return the MLP pre-norm of `layer` with its parameters from before `fold_ln`, or None if they were not saved."""
    block = model.blocks[layer]
    norm, _ = build_sublayer_norms(model, block, "ln2")
    if not (has_processed_weights(model) and isinstance(norm, Norm) and _is_folded_norm(norm)):
        return norm
    if (parameters := _unprocessed_norms.get(block)) is None:
        return None
    return replace(norm, weight=parameters.get("weight"), bias=parameters.get("bias"))


def supports_centring(model: Any) -> bool:
    """Return whether all norms of `model` subtract the mean, which `center_writing_weights` requires."""
    return str(model.cfg.normalization_type).startswith("LN") and not model.cfg.final_rms


def has_centred_weights(model: Any) -> bool:
    """Return whether `center_writing_weights` was applied to `model`, based on its first attention output matrix."""
    if not (has_processed_weights(model) and supports_centring(model)):
        return False
    first_layer = ModelDimensions.from_model(model).get_layers_with_site("head")[0]
    weight = build_attention_projections(model.blocks[first_layer])["o"].matrix.float()
    return bool(weight.mean(0).abs().max() < 1e-3 * weight.abs().mean())


def has_folded_value_biases(model: Any, layer: int) -> bool:
    """Return whether `fold_value_biases` has moved the value bias of `layer` into its output bias."""
    if not has_processed_weights(model):
        return False
    projections = build_attention_projections(model.blocks[layer])
    value_bias = projections["v"].bias
    output_bias = projections["o"].bias
    return value_bias is not None and output_bias is not None and not value_bias.any() and bool(output_bias.any())


def compute_value_bias(model: Any, layer: int, includes_norm_bias: bool) -> Float[Tensor, " d"]:
    """Return the constant that `fold_value_biases` subtracts from the concatenated head outputs of `layer`.

    Set `includes_norm_bias` to account for `fold_ln`, which first moves the pre-norm's bias into the value bias.
    """
    block = model.blocks[layer]
    dimensions = ModelDimensions.from_model(model)
    value_projection = build_attention_projections(block)["v"]
    norm, _ = build_sublayer_norms(model, block, "ln1")
    constant_input = value_projection.weight.new_zeros(1, dimensions.d_model)
    if includes_norm_bias and isinstance(norm, Norm) and norm.bias is not None:
        constant_input = norm.bias[None]
    head_biases = value_projection(constant_input).view(-1, dimensions.get_head_size(layer))
    return repeat_kv(head_biases, dimensions.n_heads).flatten()


def _is_folded_norm(norm: Norm) -> bool:
    has_unit_gain = norm.weight is None or bool((norm.weight + norm.has_unit_offset == 1).all())
    return has_unit_gain and (norm.bias is None or not norm.bias.any())
