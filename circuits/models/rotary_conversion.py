"""Build each layer's `RotaryEmbedding` from the cosine and sine tables that the model computes."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..nn.network import RotaryEmbedding
from .families import FamilySpec
from .introspection import FastPathUnavailableError, get_text_config, is_bridge, unwrap_component


def build_rotary_embeddings(model: Any, family: FamilySpec, sequence_length: int) -> list[RotaryEmbedding | None]:
    """Return the rotary embedding of each layer of `model`, or None for a layer without one.

    Raises:
        FastPathUnavailableError: If the tables depend on the batch at `sequence_length` tokens.
    """
    config = get_text_config(model)
    layer_count = model.cfg.n_layers
    if config is None:
        get_tables = cache(partial(_get_native_tables, model))
        return [RotaryEmbedding(get_tables, is_interleaved=family.rotary_layout == "interleaved")] * layer_count
    rotary_module = unwrap_component(model.rotary_emb)
    weight = next(model.parameters()).detach()  # supplies the dtype and device of the tables
    _check_static_tables(rotary_module, config, sequence_length)

    def compute_tables(layer_type_args: tuple[str, ...], position_count: int) -> tuple[Tensor, Tensor]:
        positions = torch.arange(position_count, device=weight.device)[None]
        if hasattr(rotary_module, "mrope_section"):  # multimodal positions have three axes, which are equal for text
            positions = positions.expand(3, 1, -1)
        cos, sin = (table[0] for table in rotary_module(weight, positions, *layer_type_args))
        return (cos.repeat(1, 2), sin.repeat(1, 2)) if family.has_half_width_rotary else (cos, sin)

    layers = range(layer_count)
    args_by_layer = [(config.layer_types[layer],) if family.has_rotary_per_layer_type else () for layer in layers]
    embeddings = {
        args: RotaryEmbedding(cache(partial(compute_tables, args)), is_interleaved=False) for args in args_by_layer
    }
    flags_field = family.rotary_layers_field
    has_rotary = [True] * layer_count if flags_field is None else getattr(config, flags_field)
    return [embeddings[args_by_layer[layer]] if has_rotary[layer] else None for layer in layers]


def _check_static_tables(rotary_module: Any, config: Any, sequence_length: int) -> None:
    """Raise `FastPathUnavailableError` if `sequence_length` activates dynamic or LongRoPE scaling.

    Above its length threshold, each of these computes the tables from the longest sequence in the batch.
    """
    declared_type = rotary_module.rope_type
    rope_types = {*declared_type.values()} if isinstance(declared_type, dict) else {declared_type}
    for rope_type in rope_types & {"dynamic", "longrope"}:
        max_length = config.max_position_embeddings
        if rope_type == "longrope":
            max_length = config.rope_parameters.get("original_max_position_embeddings", 0)
        if sequence_length > max_length:
            raise FastPathUnavailableError(
                f"above {max_length} tokens, {rope_type} rotary positions depend on the batch"
            )


def _get_native_tables(model: Any, position_count: int) -> tuple[Tensor, Tensor]:
    """Return cosine and sine tables for `position_count` positions, for a model of TransformerLens-native modules."""
    attention = unwrap_component(model.blocks[0].attn)
    if is_bridge(model):
        return attention.rotary.cos_cached, attention.rotary.sin_cached
    weight = next(model.parameters()).detach()
    attention.apply_rotary(weight.new_zeros(1, position_count, 1, model.cfg.d_head))  # extends the cached tables
    return attention.rotary_cos, attention.rotary_sin
