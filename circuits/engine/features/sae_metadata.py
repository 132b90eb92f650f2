"""Reads the training hook point and the weight-processing flags of a SAELens dictionary from its metadata."""

from dataclasses import replace
from typing import Any

from ...components import Component
from ...models.weight_processing import (
    compute_value_bias,
    get_unprocessed_mlp_norm,
    has_centred_weights,
    has_folded_value_biases,
    supports_centring,
)
from ...sites import get_site_properties
from .dictionary import BoundDictionary, TranscoderInput
from .hook_names import Activation, resolve_hook_name

_TRANSCODER_INPUTS: dict[str, TranscoderInput] = {"mlp_in": "mlp_in", "normalized": "normalized", "mid": "resid_mid"}
_SPECIAL_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id")
_RELOAD_ADVICE = "Reload the model with circuits.load_model, and do not process its weights"


def apply_metadata(model: Any, host: Component, dictionary: BoundDictionary, is_explicit: bool) -> BoundDictionary:
    """Return `dictionary` with the settings from its coder's metadata, if it has any.

    `is_explicit` is true if the user wrapped the coder in a `Dictionary`, which permits any `host`.
    """
    config = getattr(dictionary.coder, "cfg", None)
    metadata = getattr(config, "metadata", config)
    input_hook = getattr(metadata, "hook_name", None)
    output_hook = getattr(metadata, "hook_name_out", None)
    processing = getattr(metadata, "model_from_pretrained_kwargs", None) or {}
    is_transcoder = hasattr(config, "d_out")
    dictionary = replace(dictionary, excluded_ids=_list_excluded_ids(model, host, metadata))
    hook_name = output_hook if is_transcoder else input_hook
    if hook_name:
        activation = resolve_hook_name(model, hook_name)
        if not is_explicit:
            _check_host(host, hook_name, activation, getattr(metadata, "hook_head_index", None))
        is_unnormed = activation is not None and activation.site == f"{host.site}_unnormed"
        dictionary = replace(dictionary, is_unnormed=is_unnormed)
    if is_transcoder and dictionary.reads is None:
        dictionary = _bind_transcoder_input(model, host, dictionary, input_hook, processing, is_explicit)
    if host.site == "z":
        return _bind_value_bias(model, host, dictionary, processing) if input_hook else dictionary
    if dictionary.reads in ("mlp_in", "normalized"):  # a LayerNorm's output does not depend on its input's mean
        return dictionary
    if processing.get("center_writing_weights"):
        return replace(dictionary, centred=dictionary.centred or supports_centring(model))
    if input_hook and not is_explicit and has_centred_weights(model):
        raise ValueError(
            f"The dictionary for {host} was trained without center_writing_weights, but this model's writing weights "
            f"are centred. {_RELOAD_ADVICE}. If its metadata is incomplete, pass Dictionary(sae, centred=True)."
        )
    return dictionary


def _check_host(host: Component, hook_name: str, activation: Activation | None, head_index: int | None) -> None:
    """Raise `ValueError` unless `activation`, on which the dictionary was trained, is the activation of `host`."""
    site = "" if activation is None else activation.site.removesuffix("_unnormed")
    if activation is None or not get_site_properties(site).is_dictionary_host or head_index is not None:
        head_prefix = "" if head_index is None else f"head {head_index} of "
        raise ValueError(
            f"The dictionary for {host} was trained on {head_prefix}{hook_name}, which is not a supported activation "
            "of this model. Use one for the residual stream, for all heads' z, or for an attention or MLP output."
        )
    if (expected := Component(site, activation.layer)) != host:
        raise ValueError(f"The dictionary for {host} was trained on {hook_name}. Use the key {expected}.")


def _bind_transcoder_input(
    model: Any, host: Component, dictionary: BoundDictionary, hook_name: str | None, processing: Any, is_explicit: bool
) -> BoundDictionary:
    """Set `reads` and `input_norm` of `dictionary` from its input `hook_name` and its weight `processing` flags."""
    activation = resolve_hook_name(model, hook_name) if hook_name else Activation("mlp_in", host.layer)
    if activation is not None and activation.site == "resid" and model.cfg.parallel_attn_mlp:
        activation = activation._replace(site="mid")
    reads = None if activation is None else _TRANSCODER_INPUTS.get(activation.site)
    if activation is None or reads is None or (activation.layer != host.layer and not is_explicit):
        raise ValueError(f"The transcoder for {host} reads {hook_name}, but it must read that MLP's input.")
    if reads != "mlp_in" or host.site != "mlp":
        return replace(dictionary, reads=reads)
    if processing.get("fold_ln"):
        return replace(dictionary, reads="normalized")
    if (norm := get_unprocessed_mlp_norm(model, host.layer)) is None:
        raise ValueError(
            f"The transcoder for {host} was trained without fold_ln, but this model's norm gains are irreversibly "
            f'folded. {_RELOAD_ADVICE}. If its metadata is incomplete, pass Dictionary(coder, reads="normalized").'
        )
    return replace(dictionary, reads=reads, input_norm=norm)


def _bind_value_bias(model: Any, host: Component, dictionary: BoundDictionary, processing: Any) -> BoundDictionary:
    """Return `dictionary`, which encodes head outputs, with `offset` set if `processing` has `fold_value_biases`."""
    if processing.get("fold_value_biases"):
        return replace(dictionary, offset=compute_value_bias(model, host.layer, bool(processing.get("fold_ln"))))
    if has_folded_value_biases(model, host.layer):
        raise ValueError(
            f"The dictionary for {host} was trained without fold_value_biases, but this model's value biases are "
            f"folded. {_RELOAD_ADVICE}."
        )
    return dictionary


def _list_excluded_ids(model: Any, host: Component, metadata: Any) -> tuple[int, ...]:
    """Return the token ids that `metadata.exclude_special_tokens` denotes."""
    setting = getattr(metadata, "exclude_special_tokens", None)
    if setting is not True:
        return tuple(setting or ())
    if model.tokenizer is None:
        raise ValueError(
            f"The dictionary for {host} has exclude_special_tokens=True, but the model has no tokenizer that defines "
            "them. Pass tokenizer= to load_model, or set exclude_special_tokens to a list of token ids."
        )
    return tuple({getattr(model.tokenizer, name) for name in _SPECIAL_TOKEN_IDS} - {None})
