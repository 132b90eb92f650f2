"""Binds the `dictionaries` argument to the sites of a model, and validates each dictionary before use."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch
from jaxtyping import Int
from torch import Tensor, nn

from ...components import Component, parse_components
from ...config.validation import check_choice
from ...model_dimensions import ModelDimensions
from ...models.conversion import build_sublayer_norms
from ...nn.functional import TensorFn, identity
from ...nn.norm import Norm
from ...sites import HOST_SITES
from ..batch_independence import find_batch_dependence, sample_test_rows
from .dictionary import BoundDictionary, Dictionary, TranscoderInput
from .sae_metadata import apply_metadata

AFFINITY_TOLERANCE = 0.05  # the maximum relative difference between decode(a) + decode(b) and decode(a + b)


def bind_dictionaries(
    dictionaries: Any, dimensions: ModelDimensions, like: Tensor, model: Any
) -> tuple[dict[Component, BoundDictionary], ModelDimensions]:
    """Validate `dictionaries` and bind each to its host, the component whose activation it decomposes.

    Args:
        dictionaries: The user's mapping from site names to coders or `Dictionary` objects.
        dimensions: The dimensions of `model`.
        like: A tensor with the model's device and dtype.
        model: The model, whose weight processing must match each dictionary's metadata.

    Returns:
        The bound dictionaries by host, and `dimensions` with each host's feature count.
    """
    if not isinstance(dictionaries, Mapping) or not dictionaries:
        raise ValueError(f'dictionaries is {str(dictionaries)[:60]}, but it must be like {{"r8": sae}}.')
    bound_dictionaries = {}
    feature_counts = {}
    for name, value in dictionaries.items():
        (host,) = parse_components([name], HOST_SITES, "the site of a dictionary")
        dimensions.check_members([host])
        if host.position is not None or host in bound_dictionaries:
            raise ValueError(f"The dictionaries key {name} is a duplicate or has a position. Name each site once: r8.")
        declared = value if isinstance(value, Dictionary) else Dictionary(value)
        dictionary = BoundDictionary(_prepare_coder(declared.coder), declared.reads, declared.centred)
        dictionary = apply_metadata(model, host, dictionary, is_explicit=declared is value)
        width = dimensions.n_heads * dimensions.get_head_size(host.layer) if host.site == "z" else dimensions.d_model
        _check_dictionary_settings(host, dictionary)
        feature_counts[host] = _count_features(host, dictionary, width, like)
        _check_token_independence(host, dictionary, width, like)
        bound_dictionaries[host] = dictionary
    return bound_dictionaries, replace(dimensions, features=feature_counts)


def get_input_norm(model: Any, layer: int, dictionary: BoundDictionary) -> TensorFn:
    """Return the function from the residual stream to the input of `dictionary`, if it is a transcoder in `layer`."""
    if dictionary.reads in (None, "resid_mid"):
        return identity
    norm = dictionary.input_norm or build_sublayer_norms(model, model.blocks[layer], "ln2")[0]
    if dictionary.reads == "normalized" and isinstance(norm, Norm):
        return replace(norm, weight=None, bias=None)
    return norm


def _prepare_coder(coder: Any) -> Any:
    """Return `coder`, or a copy that computes in float32 on flat `[token, width]` inputs.

    In half precision, a feature's contribution would be lost to rounding against a large decoder bias.
    """
    if not isinstance(coder, nn.Module):
        return coder
    if any(weight.is_floating_point() and weight.itemsize < 4 for weight in coder.parameters()):
        coder = copy.deepcopy(coder).float()
    if getattr(coder, "hook_z_reshaping_mode", False):
        coder = copy.copy(coder)
        coder.turn_off_forward_pass_hook_z_reshaping()
    return coder


def _check_dictionary_settings(host: Component, dictionary: BoundDictionary) -> None:
    """Raise `ValueError` if `dictionary` lacks a method, has an invalid `reads`, or normalises its input per token."""
    coder = dictionary.coder
    if not all(callable(getattr(coder, name, None)) for name in ("encode", "decode")):
        raise ValueError(f"The dictionary for {host} is a {type(coder).__name__}. It needs encode and decode methods.")
    if dictionary.reads is not None:
        check_choice("reads", dictionary.reads, get_args(TranscoderInput))
        if host.site != "mlp":
            raise ValueError(f"A transcoder reconstructs an MLP's output. Use the key m{host.layer} instead of {host}.")
    normalisation = getattr(getattr(coder, "cfg", None), "normalize_activations", None)
    if normalisation in ("layer_norm", "constant_norm_rescale"):
        raise ValueError(
            f"The dictionary for {host} rescales each token (normalize_activations={normalisation!r}), so its features "
            "are not comparable between runs and cannot be patched. Use a dictionary without per-token normalisation."
        )


@torch.no_grad()
def _count_features(host: Component, dictionary: BoundDictionary, width: int, like: Tensor) -> int:
    """Return the feature count of `dictionary`. Raise `ValueError` unless its decoder is affine with output `width`."""
    generator = torch.Generator().manual_seed(0)
    try:
        feature_count = dictionary.encode(torch.randn(3, width, generator=generator).to(like)).shape[1]
        first, second = torch.randn(2, 1, feature_count, generator=generator).to(like.device)
        decoded = dictionary.decode_without_bias(torch.cat([first, second, first + second]))
        decoded_first, decoded_second, decoded_sum = decoded.float()
    except (RuntimeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"The dictionary for {host} cannot encode and decode [token, {width}] activations ({error}). "
            "Use one that was trained on this model."
        ) from error
    deviation = (decoded_first + decoded_second - decoded_sum).norm()
    if decoded_sum.shape != (width,) or deviation > AFFINITY_TOLERANCE * decoded_sum.norm():
        raise ValueError(
            f"The dictionary for {host} must decode affinely, to a bias plus one vector of size {width} per feature."
        )
    return feature_count


@torch.no_grad()
def _check_token_independence(host: Component, dictionary: BoundDictionary, width: int, like: Tensor) -> None:
    """Raise `ValueError` if the encoding or decoding of one token depends on the other tokens in the batch."""

    def apply_to_rows(function: TensorFn, values: Tensor, indices: Int[Tensor, " row"]) -> Tensor:
        return function(values[indices])

    for test_rows in sample_test_rows(width):
        inputs = test_rows.to(like)
        features = dictionary.encode(inputs.clone())
        for method_name, values in (("encode", inputs), ("decode", features)):
            if reason := find_batch_dependence(partial(apply_to_rows, getattr(dictionary, method_name), values)):
                raise ValueError(
                    f"The dictionary for {host} must {method_name} each token independently, but {reason}. Call its "
                    "eval(), and convert a BatchTopK dictionary to its inference form, which has a fixed threshold."
                )
