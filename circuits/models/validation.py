"""Compute the reference logits and errors that validate a bridge and the fast path against the Hugging Face model."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ..nn.network import upcast
from ..nn.sequence_batch import SequenceBatch
from .introspection import (
    FastPathUnavailableError,
    build_unbridged_model,
    get_fused_projection,
    get_hugging_face_config,
    has_processed_weights,
    split_fused_projection,
    unwrap_component,
    use_eval_mode,
)
from .tensor_hashing import hash_tensors

Logits = Float[Tensor, "output vocab"]
ArithmeticContext = Callable[[], AbstractContextManager[Any]]
"""A factory for the context manager in which a forward pass runs, such as `Float32Arithmetic`."""
_fused_digests: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
"""The digest of each attention module's fused projection when it last matched the bridge's q, k and v copies."""


def get_tolerance(dtype: torch.dtype) -> float:
    """Return the maximum relative logit error that is attributed to rounding in `dtype`."""
    return 1e-3 if dtype.itemsize >= 4 else 0.1


def compute_relative_error(actual: Float[Tensor, "*any vocab"], expected: Float[Tensor, "*any vocab"]) -> float:
    """Return the relative L2 error of `actual` against `expected`: the maximum over centred and raw logits.

    A constant shift of one position's logits changes no probability, so it is measured only against the raw logits.
    GPT-2's logits are near -100, where the bfloat16 spacing is 0.5.
    """
    difference = actual - expected
    centred_error = _centre_logits(difference).norm() / _centre_logits(expected).norm().clamp_min(1e-20)
    raw_error = difference.norm() / expected.norm().clamp_min(1e-20)
    return float(torch.maximum(centred_error, raw_error))


@torch.no_grad()
def compute_model_logits(model: Any, batch: SequenceBatch, arithmetic: ArithmeticContext = nullcontext) -> Logits:
    """Call the TransformerLens `model` in eval mode, and return its logits at the output positions of `batch`."""
    with use_eval_mode(model), arithmetic():
        return _select_output_logits(model(batch.ids.to(batch.device)), batch)


@torch.no_grad()
def compute_hugging_face_logits(
    model: Any, batch: SequenceBatch, arithmetic: ArithmeticContext = nullcontext
) -> Logits | None:
    """Return the logits of the unbridged Hugging Face model in `model` at the output positions of `batch`.

    Return None if it is not a valid reference: it is absent, it cannot run without the bridge, the weights are
    processed, or the bridge's q, k and v copies were modified.
    """
    if get_hugging_face_config(model) is None or has_processed_weights(model) or _has_modified_qkv_copies(model):
        return None
    try:
        with arithmetic():
            reference_model = build_unbridged_model(model)
            logits = reference_model(batch.ids.to(batch.device), use_cache=False, output_attentions=False).logits
    except torch.OutOfMemoryError:
        raise
    except Exception:  # TransformerLens restructures some families so that they run only through the bridge
        return None
    return _select_output_logits(logits, batch)


def record_fused_digests(model: Any) -> None:
    """Record the digest of each fused projection in the new bridge `model`.

    The digests later distinguish a modified fused projection from modified q, k and v copies.
    """
    for attention in _list_fused_attentions(model):
        _fused_digests[attention] = _hash_fused_projection(attention)


def has_ignored_adapter(model: Any) -> bool:
    """Return whether `model` has an active LoRA on a fused projection, which the bridge's attention never calls."""
    adapted_attentions = filter(_has_fused_adapter, _list_fused_attentions(model))
    try:
        return not all(map(_qkv_copies_match_fused_weights, adapted_attentions))
    except FastPathUnavailableError:
        return True


def _centre_logits(logits: Float[Tensor, "*any vocab"]) -> Float[Tensor, "*any vocab"]:
    return logits - logits.mean(-1, keepdim=True)


def _select_output_logits(logits: Float[Tensor, "row pos vocab"], batch: SequenceBatch) -> Logits:
    return upcast(logits.to(batch.device)[batch.output_tokens.row, batch.output_tokens.pos])


def _has_modified_qkv_copies(model: Any) -> bool:
    """Return whether the bridge's separate q, k and v weights in `model` differ from their fused projection.

    Raises:
        ValueError: If a fused projection was modified and its copies were not, so that the change has no effect.
    """
    is_modified = False
    for layer, attention in enumerate(_list_fused_attentions(model)):
        if _has_fused_adapter(attention):
            continue
        if _qkv_copies_match_fused_weights(attention):
            _fused_digests[attention] = _hash_fused_projection(attention)
        elif _fused_digests.get(attention) in (None, _hash_fused_projection(attention)):
            is_modified = True
        else:
            raise ValueError(
                f"Layer {layer}'s fused query-key-value weights were edited, but TransformerLens runs unedited copies "
                f"of them. Edit model.blocks[{layer}].attn.q, .k and .v, or edit before building the bridge."
            )
    return is_modified


def _list_fused_attentions(model: Any) -> list[Any]:
    attentions = (getattr(block, "attn", None) for block in model.blocks)
    return [attention for attention in attentions if get_fused_projection(attention) is not None]


def _has_fused_adapter(attention: Any) -> bool:
    return hasattr(get_fused_projection(attention), "base_layer")


def _hash_fused_projection(attention: Any) -> str:
    projection = get_fused_projection(attention)
    assert projection is not None
    # A hash of signs would miss a rescaling, and a hash at full precision would change with the model's dtype.
    return hash_tensors(weight.bfloat16() for weight in projection.parameters() if not weight.is_meta)


def _qkv_copies_match_fused_weights(attention: Any) -> bool:
    """Return whether the q, k and v copies of `attention` equal the current weights of its fused projection."""
    for name, expected_module in split_fused_projection(attention).items():
        actual_module = unwrap_component(getattr(attention, name))
        for actual, expected in zip(actual_module.parameters(), expected_module.parameters(), strict=False):
            if not actual.is_meta and not expected.is_meta and not actual.equal(expected.to(actual.device)):
                return False
    return True
