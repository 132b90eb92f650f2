"""Convert a TransformerLens model to a `Network` for the fast path. The network holds views of the model's weights.

1. Look up the model's `FamilySpec`, and reject position embeddings, activations and weights that are unsupported.
2. Build each layer's rotary embedding (`rotary_conversion.py`).
3. Convert each block's token mixer and MLP, with the norms before and after them (`layer_conversion.py`).
4. Convert the embedding, the final norm and the unembedding.

The caller validates the network's logits against the model's before using it.
"""

from dataclasses import replace
from typing import Any

from ..model_dimensions import ModelDimensions, get_head_size, get_mixer_name, get_mlp_name
from ..nn.attention_gate import get_attention_gate
from ..nn.layer_embeddings import EmbeddingBranch, LayerEmbeddings
from ..nn.linear import Linear
from ..nn.network import (
    MLP,
    Attention,
    Block,
    HeadOutputProjection,
    LinearAttention,
    MixtureOfExperts,
    Network,
    RotaryEmbedding,
    Scale,
    TensorFn,
    identity,
)
from .families import ACTIVATIONS, FAMILIES, FamilySpec, NormKind
from .introspection import (
    FastPathUnavailableError,
    build_frozen_module,
    get_architecture,
    get_projection_modules,
    get_text_config,
    is_bridge,
    unwrap_component,
)
from .layer_conversion import (
    convert_head_norm,
    convert_hooked_linear,
    convert_linear,
    convert_norm,
    find_tensor,
    split_query_and_gate,
)
from .mixtures import Gemma4Mixture, GraniteMixture
from .rotary_conversion import build_rotary_embeddings

TOY_ARCHITECTURES = (None, "TransformerLensNative")  # architecture names of models built from a TransformerLens config


def get_family(model: Any) -> FamilySpec | None:
    """Return the `FamilySpec` of `model`, or None if its architecture is not registered.

    For TransformerLens-native modules, `model.cfg` determines the norm kind and the rotary layout.
    """
    architecture = get_architecture(model)
    if architecture not in FAMILIES and architecture not in TOY_ARCHITECTURES:
        return None
    if get_text_config(model) is not None:
        return FAMILIES[str(architecture)]
    norm: NormKind = "rms" if str(model.cfg.normalization_type).startswith("RMS") else "layer"
    is_interleaved = is_bridge(model) or model.cfg.rotary_adjacent_pairs
    family = FAMILIES.get(str(architecture), FamilySpec(norm))
    return replace(family, norm=norm, rotary_layout="interleaved" if is_interleaved else "halves")


def build_network(model: Any, sequence_length: int = 1) -> Network:
    """Convert `model` to an unvalidated `Network`, for sequences of up to `sequence_length` tokens.

    Raises:
        FastPathUnavailableError: If the fast path does not support the architecture or the weight format.
    """
    cfg = model.cfg
    family = get_family(model)
    dimensions = ModelDimensions.from_model(model)
    if family is None:
        raise FastPathUnavailableError(f"the fast path does not support {get_architecture(model)}")
    _check_fast_path_support(model, dimensions)
    try:
        rotary_embeddings: list[RotaryEmbedding | None] = [None] * cfg.n_layers
        position_embeddings = None
        if cfg.positional_embedding_type == "rotary":
            rotary_embeddings = build_rotary_embeddings(model, family, sequence_length)
        elif cfg.positional_embedding_type == "standard":
            position_embeddings = find_tensor(unwrap_component(model.pos_embed), "weight", "W_pos")
        embed, final_norm, unembed = build_input_output_layers(model)
        blocks = tuple(
            _build_block(model, family, dimensions, layer, rotary) for layer, rotary in enumerate(rotary_embeddings)
        )
        return Network(
            embed=embed,
            position_embeddings=position_embeddings,
            blocks=blocks,
            is_parallel=bool(cfg.parallel_attn_mlp),
            final_norm=final_norm,
            unembed=unembed,
            logit_soft_cap=get_logit_cap(model),
            logit_scale=build_logit_scale(model),
            dimensions=dimensions,
            layer_embeddings=_build_layer_embeddings(model, family) if dimensions.has_layer_embeddings else None,
        )
    except AttributeError as error:
        raise FastPathUnavailableError(f"a submodule that the fast path requires is missing: {error}") from None


def build_input_output_layers(model: Any) -> tuple[TensorFn, TensorFn, Linear]:
    """Return the token embedding, the final norm and the unembedding of `model`."""
    unembed = convert_linear(model.unembed) if is_bridge(model) else convert_hooked_linear(model.unembed, "U")
    embedding = unwrap_component(model.embed)
    embedding_scale = build_config_scale(model, "embedding_multiplier")
    embedding_device = next(embedding.parameters()).device
    family = get_family(model)
    if family is not None and get_text_config(model) is None and model.cfg.final_rms:
        family = replace(family, norm="rms")
    final_norm = convert_norm(model.cfg, family, getattr(model, "ln_final", None))
    return lambda ids: embedding_scale(embedding(ids.to(embedding_device))), final_norm, unembed


def get_logit_cap(model: Any) -> float | None:
    """Return the soft cap that `model` applies to its output logits, or None if it has no soft cap."""
    return _parse_soft_cap(model.cfg.output_logits_soft_cap)


def build_logit_scale(model: Any) -> TensorFn:
    """Return the function that divides by the config field `logits_scaling`, or the identity function."""
    divisor = build_config_scale(model, "logits_scaling")
    return Scale(1 / divisor.factor) if isinstance(divisor, Scale) else identity


def build_config_scale(model: Any, field_name: str) -> TensorFn:
    """Return the function that multiplies by the config field `field_name`, or the identity if the family has none."""
    family = get_family(model)
    config = get_text_config(model)
    if config is None or family is None or not family.has_config_scales:
        return identity
    return Scale(getattr(config, field_name))


def build_sublayer_norms(model: Any, block: Any, norm_name: str) -> tuple[TensorFn, TensorFn]:
    """Return the pre-norm and post-norm of the attention (`norm_name="ln1"`) or the MLP (`"ln2"`) in `block`.

    If there is no post-norm, the second function applies the family's `residual_multiplier`, if any.
    """
    family = get_family(model)
    pre_norm = getattr(block, norm_name, None)
    post_norm = getattr(block, f"{norm_name}_post", None)
    if pre_norm is None and model.cfg.parallel_attn_mlp:  # attention and the MLP use the same norm
        pre_norm = getattr(block, "ln1", None)
    if family is not None and not family.has_pre_norms:
        # TransformerLens 3 registers the post-norms of such a family under the pre-norm names.
        post_norm = pre_norm if post_norm is None else post_norm
        pre_norm = None
    if family is not None and not family.has_post_norms:
        post_norm = None
    residual_scale = build_config_scale(model, "residual_multiplier")
    return (
        convert_norm(model.cfg, family, pre_norm),
        residual_scale if post_norm is None else convert_norm(model.cfg, family, post_norm),
    )


def build_attention_projections(block: Any) -> dict[str, Linear]:
    """Return the attention projections of `block`, keyed by "q", "k", "v" and "o". Latent attention has a subset."""
    if hasattr(block.attn, "original_component"):
        return {name: convert_linear(module) for name, module in get_projection_modules(block.attn).items()}
    return {name: convert_hooked_linear(block.attn, name.upper()) for name in "qkvo"}


def build_attention_output(model: Any, layer: int) -> HeadOutputProjection:
    """Return the output projection and post-norm that map the head outputs of `layer` to the residual stream."""
    block = model.blocks[layer]
    projection = build_attention_projections(block)["o"]
    _, post_norm = build_sublayer_norms(model, block, "ln1")
    return HeadOutputProjection(projection, post_norm, model.cfg.n_heads)


def build_down_projection(model: Any, block: Any) -> Linear:
    """Return the projection from the MLP neurons of `block` to the MLP output."""
    return convert_linear(_get_mlp(block).out) if is_bridge(model) else convert_hooked_linear(block.mlp, "out")


def has_cross_head_norms(model: Any, block: Any) -> bool:
    """Return whether the q and k norms of `block` normalise all heads jointly (OLMo 2), not per head (Qwen 3)."""
    weight = find_tensor(unwrap_component(getattr(block.attn, "q_norm", None)), "weight", "w")
    return weight is not None and len(weight) != get_head_size(block, model.cfg.d_head)


def find_key_value_layer(model: Any, layer: int) -> int | None:
    """Return the index of the earlier layer whose keys and values `layer` reuses, or None if it reuses none."""
    config = get_text_config(model)
    first_shared_layer = model.cfg.n_layers - (getattr(config, "num_kv_shared_layers", None) or 0)
    if layer < first_shared_layer:
        return None
    return max(index for index in range(first_shared_layer) if config.layer_types[index] == config.layer_types[layer])


def _check_fast_path_support(model: Any, dimensions: ModelDimensions) -> None:
    """Raise `FastPathUnavailableError` for unsupported position embeddings, MLPs or weight formats in `model`."""
    position_type = model.cfg.positional_embedding_type
    if position_type not in ("standard", "rotary", "none"):
        raise FastPathUnavailableError(f"the fast path does not support {position_type} positions")
    if not model.cfg.attn_only:
        activation_name = _get_activation_name(model)
        if activation_name not in ACTIVATIONS or (dimensions.n_experts and not is_bridge(model)):
            raise FastPathUnavailableError(f"the fast path does not support this {activation_name} MLP")
    if not all(weight.is_floating_point() and not weight.is_meta for weight in model.parameters()):
        raise FastPathUnavailableError("the weights are quantised or offloaded")


def _build_block(
    model: Any, family: FamilySpec, dimensions: ModelDimensions, layer: int, rotary: RotaryEmbedding | None
) -> Block:
    block = model.blocks[layer]
    attention: Attention | LinearAttention
    if layer in dimensions.linear_layers:
        pre_norm, post_norm = build_sublayer_norms(model, block, "ln1")
        attention = LinearAttention(pre_norm, build_frozen_module(getattr(block, get_mixer_name(block))), post_norm)
    else:
        attention = _build_attention(model, family, layer, rotary)
    mlp: MLP | MixtureOfExperts | None = None
    if not model.cfg.attn_only:
        mlp = _build_mixture(model, block) if dimensions.n_experts else _build_mlp(model, block)
    embedding_branch = _build_embedding_branch(model, family, block) if dimensions.has_layer_embeddings else None
    output_scale = unwrap_component(block)._buffers.get("layer_scalar")
    return Block(attention, mlp, embedding_branch, output_scale)


def _build_attention(model: Any, family: FamilySpec, layer: int, rotary: RotaryEmbedding | None) -> Attention:
    cfg = model.cfg
    block = model.blocks[layer]
    module = unwrap_component(block.attn)
    config = get_text_config(model)
    if config is not None:
        scale = getattr(module, family.scale_attribute)
        sliding_window = family.get_window(config, layer)
        clip_qkv = None if family.clip_field is None else getattr(config, family.clip_field)
    else:
        scale = 1 / float(module.scale if is_bridge(model) else module.attn_scale)
        sliding_window = cfg.window_size if getattr(module, "attn_type", None) == "local" else None
        clip_qkv = getattr(cfg, "clip_qkv", None)

    projections = build_attention_projections(block)
    query_projection = projections["q"]
    output_gate = None
    if family.has_output_gate:
        query_projection, output_gate = split_query_and_gate(query_projection, cfg.d_head)
    key_value_layer = find_key_value_layer(model, layer)
    key_value_projections = projections
    if key_value_layer is not None:
        key_value_projections = build_attention_projections(model.blocks[key_value_layer])

    pre_norm, post_norm = build_sublayer_norms(model, block, "ln1")
    spans_heads = has_cross_head_norms(model, block)
    return Attention(
        norm=pre_norm,
        q=query_projection,
        k=key_value_projections["k"],
        v=key_value_projections.get("v", key_value_projections["k"]),  # Gemma 4's global layers may tie v to k
        out=projections["o"],
        post_norm=post_norm,
        q_norm=convert_head_norm(cfg, family, getattr(block.attn, "q_norm", None), spans_heads),
        k_norm=convert_head_norm(cfg, family, getattr(block.attn, "k_norm", None), spans_heads),
        rotary=rotary,
        d_head=get_head_size(block, cfg.d_head),
        scale=scale,
        soft_cap=_parse_soft_cap(cfg.attn_scores_soft_cap),
        clip_qkv=clip_qkv,
        sliding_window=sliding_window,
        gate=get_attention_gate(block),
        norms_span_heads=spans_heads,
        sinks=find_tensor(module, "sinks"),
        output_gate=output_gate,
        v_norm=convert_head_norm(cfg, family, block.attn._modules.get("v_norm"), spans_heads=False),
        key_value_layer=key_value_layer,
    )


def _build_mlp(model: Any, block: Any) -> MLP:
    gate = None
    neuron_bias = None
    if is_bridge(model):
        up = convert_linear(getattr(_get_mlp(block), "in"))
        if model.cfg.gated_mlp:
            gate = convert_linear(_get_mlp(block).gate)
    else:
        up = convert_hooked_linear(block.mlp, "in")
        if model.cfg.gated_mlp:  # a HookedTransformer adds `b_in` after the gate multiplication
            gate = convert_hooked_linear(block.mlp, "gate")
            neuron_bias = up.bias
            up = Linear(up.weight, None)
    pre_norm, post_norm = build_sublayer_norms(model, block, "ln2")
    activation = ACTIVATIONS[_get_activation_name(model)]
    return MLP(pre_norm, up, gate, activation, build_down_projection(model, block), post_norm, neuron_bias)


def _build_mixture(model: Any, block: Any) -> MixtureOfExperts:
    pre_norm, post_norm = build_sublayer_norms(model, block, "ln2")
    if "router" in block._modules:
        return MixtureOfExperts(identity, Gemma4Mixture(block), post_norm)
    module = GraniteMixture(block) if "moe" in block._modules else build_frozen_module(block.mlp)
    return MixtureOfExperts(pre_norm, module, post_norm)


def _build_layer_embeddings(model: Any, family: FamilySpec) -> LayerEmbeddings:
    base_model = model.original_model.model
    decoder = getattr(base_model, "language_model", base_model)
    table = decoder.embed_tokens_per_layer
    device = next(table.parameters()).device
    return LayerEmbeddings(
        table=lambda ids: table(ids.to(device)),
        projection=convert_linear(decoder.per_layer_model_projection),
        projection_scale=decoder.per_layer_model_projection_scale,
        norm=convert_norm(model.cfg, family, decoder.per_layer_projection_norm),
        sum_scale=decoder.per_layer_input_scale,
        layer_count=model.cfg.n_layers,
    )


def _build_embedding_branch(model: Any, family: FamilySpec, block: Any) -> EmbeddingBranch:
    return EmbeddingBranch(
        gate=convert_linear(block.per_layer_input_gate),
        activation=ACTIVATIONS[_get_activation_name(model)],
        projection=convert_linear(block.per_layer_projection),
        post_norm=convert_norm(model.cfg, family, block.post_per_layer_input_norm),
    )


def _get_activation_name(model: Any) -> str:
    family = get_family(model)
    config = get_text_config(model)
    if family is None or family.activation_field is None or config is None:
        return model.cfg.act_fn
    return getattr(config, family.activation_field)


def _get_mlp(block: Any) -> Any:
    return getattr(block, get_mlp_name(block) or "mlp")


def _parse_soft_cap(value: float | None) -> float | None:
    """Return `value` if it is positive, and otherwise None. TransformerLens encodes "no cap" as a negative value."""
    return value if value and value > 0 else None
