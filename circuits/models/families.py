"""Register the Hugging Face architectures that the fast path supports. Other architectures use the hooks backend.

To support a similar architecture, add an entry to `FAMILIES`. An incorrect entry cannot produce incorrect results: the
fast path is validated against the model before use, and falls back to hooks if the logits differ.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch.nn.functional as F

from ..nn.network import TensorFn

NormKind = Literal["layer", "rms", "rms_plus_one"]
"""The normalisation type. `"layer"` subtracts the mean. `"rms_plus_one"` (Gemma) has the gain `weight + 1`."""


def get_no_window(config: Any, layer: int) -> int | None:
    """Return None for any `config` and `layer`, for model families without sliding-window attention."""
    return None


def get_window_by_layer_type(config: Any, layer: int) -> int | None:
    """Return `config.sliding_window` if `layer` has the type "sliding_attention", and otherwise None."""
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def get_global_window(config: Any, layer: int) -> int | None:
    """Return `config.sliding_window`, which applies to all layers, or None if it is unset."""
    return getattr(config, "sliding_window", None)


@dataclass(frozen=True)
class FamilySpec:
    """The properties of an architecture that cannot be read from TransformerLens's config or module names.

    Conversion detects these features from a block's submodules, so they have no field: q and k norms, attention sinks,
    experts, linear attention, shared keys and values, and per-layer embeddings.

    Attributes:
        norm: The normalisation type.
        has_pre_norms: Whether the attention and MLP inputs are normalised.
        has_post_norms: Whether the attention and MLP outputs are normalised.
        get_window: Maps the Hugging Face config and a layer index to the sliding window size, or None.
        scale_attribute: The attribute of the attention module that holds the scale of the attention scores.
        clip_field: The config field that holds the clipping bound for q, k and v.
        rotary_layout: Whether rotary embeddings pair the two halves of a head, or adjacent elements.
        has_rotary_per_layer_type: Whether sliding and full attention layers have separate rotary tables.
        has_half_width_rotary: Whether a rotary table stores each angle once, instead of once per half.
        rotary_layers_field: The config field that holds a rotary flag per layer. If None, all layers are rotary.
        has_output_gate: Whether the query projection also outputs a sigmoid gate for each head's output.
        has_config_scales: Whether config fields scale the embeddings, the sublayer outputs and the logits.
        activation_field: The config field that names the MLP activation, if `cfg.act_fn` is incorrect.
    """

    norm: NormKind
    has_pre_norms: bool = True
    has_post_norms: bool = False
    get_window: Callable[[Any, int], int | None] = get_no_window
    scale_attribute: str = "scaling"
    clip_field: str | None = None
    rotary_layout: Literal["halves", "interleaved"] = "halves"
    has_rotary_per_layer_type: bool = False
    has_half_width_rotary: bool = False
    rotary_layers_field: str | None = None
    has_output_gate: bool = False
    has_config_scales: bool = False
    activation_field: str | None = None


_GEMMA_2 = FamilySpec("rms_plus_one", has_post_norms=True, get_window=get_window_by_layer_type)
_GEMMA_3 = replace(_GEMMA_2, has_rotary_per_layer_type=True)
_GEMMA_4 = replace(_GEMMA_3, norm="rms")
_OLMO_2 = FamilySpec("rms", has_pre_norms=False, has_post_norms=True)
_QWEN_HYBRID = FamilySpec("rms_plus_one", has_output_gate=True)
FAMILIES = {
    "GPT2LMHeadModel": FamilySpec("layer"),
    "GPTNeoXForCausalLM": FamilySpec("layer"),
    "LlamaForCausalLM": FamilySpec("rms"),
    "SmolLM3ForCausalLM": FamilySpec("rms", get_window=get_window_by_layer_type, rotary_layers_field="no_rope_layers"),
    "MistralForCausalLM": FamilySpec("rms", get_window=get_global_window),
    "MixtralForCausalLM": FamilySpec("rms", get_window=get_global_window),
    "Phi3ForCausalLM": FamilySpec("rms", get_window=get_global_window),
    "GraniteForCausalLM": FamilySpec("rms", has_config_scales=True),
    "Qwen2ForCausalLM": FamilySpec("rms", get_window=get_window_by_layer_type),
    "Qwen3ForCausalLM": FamilySpec("rms", get_window=get_window_by_layer_type),
    "Qwen3MoeForCausalLM": FamilySpec("rms", get_window=get_global_window),
    "Qwen3NextForCausalLM": _QWEN_HYBRID,
    "Qwen3_5ForCausalLM": _QWEN_HYBRID,
    "Qwen3_5MoeForCausalLM": _QWEN_HYBRID,
    "OlmoForCausalLM": FamilySpec("layer", clip_field="clip_qkv"),
    "OlmoeForCausalLM": FamilySpec("rms", clip_field="clip_qkv"),
    "Olmo2ForCausalLM": _OLMO_2,
    "Olmo3ForCausalLM": replace(_OLMO_2, get_window=get_window_by_layer_type, has_rotary_per_layer_type=True),
    "Gemma2ForCausalLM": _GEMMA_2,
    "Gemma3ForCausalLM": _GEMMA_3,
    "Gemma3ForConditionalGeneration": _GEMMA_3,
    "Gemma4ForCausalLM": _GEMMA_4,
    "Gemma4ForConditionalGeneration": _GEMMA_4,
    "Gemma4UnifiedForConditionalGeneration": _GEMMA_4,
    "JambaForCausalLM": FamilySpec("rms"),
    "BambaForCausalLM": FamilySpec("rms"),
    "GraniteMoeHybridForCausalLM": FamilySpec("rms", has_config_scales=True),
    "Lfm2ForCausalLM": FamilySpec("rms"),
    "FalconForCausalLM": FamilySpec("layer", scale_attribute="inv_norm_factor", activation_field="activation"),
    "GptOssForCausalLM": FamilySpec("rms", get_window=get_window_by_layer_type, has_half_width_rotary=True),
}
"""The specification of each Hugging Face class name. For a multimodal class, it describes the text decoder."""

_TANH_GELU = partial(F.gelu, approximate="tanh")
ACTIVATIONS: dict[str, TensorFn] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
}
