"""Convert individual projection and normalisation modules to `Linear` and `Norm` views of the same weights."""

from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
lazy from transformers.models.falcon.modeling_falcon import FalconLinear
lazy from transformers.pytorch_utils import Conv1D

from ..nn.linear import Linear
from ..nn.network import Norm, TensorFn, identity
from .families import FamilySpec, NormKind
from .introspection import FastPathUnavailableError, merge_lora_layer, unwrap_component


def find_tensor(module: Any, *names: str) -> Any:
    """Return the first non-None attribute of `module` among `names`, detached, or None if all are missing."""
    candidates = (getattr(module, name, None) for name in names)
    return next((tensor.detach() for tensor in candidates if tensor is not None), None)


def convert_linear(component: Any) -> Linear:
    """Convert the bridged projection `component`, with any active LoRA merged into its weight."""
    module = merge_lora_layer(unwrap_component(component))
    module_type = type(module)
    # The separate comparison imports Falcon's module only for a projection of another type.
    if module_type not in (nn.Linear, Conv1D) and module_type is not FalconLinear:
        raise FastPathUnavailableError(f"a projection is a {module_type.__module__}.{module_type.__name__}")
    weight = module.weight.detach()
    return Linear(weight.T if module_type is Conv1D else weight, find_tensor(module, "bias"))


def convert_hooked_linear(module: Any, name: str) -> Linear:
    """Convert the parameters `W_{name}` and `b_{name}` of a `HookedTransformer` submodule.

    Grouped-query attention stores its key and value parameters with a leading underscore.
    """
    weight = find_tensor(module, f"_W_{name}", f"W_{name}")
    bias = find_tensor(module, f"_b_{name}", f"b_{name}")
    if name == "O":
        weight = weight.flatten(0, 1)
    return Linear(weight.mT, None if bias is None else bias.flatten())


def split_query_and_gate(projection: Linear, d_head: int) -> tuple[Linear, Linear]:
    """Split `projection`, which outputs `d_head` query values and then `d_head` gate values for each head."""
    weight = projection.weight.unflatten(0, (-1, 2, d_head))
    bias = None if projection.bias is None else projection.bias.view(-1, 2, d_head)
    query, gate = (Linear(weight[:, index], None if bias is None else bias[:, index].flatten()) for index in (0, 1))
    return query, gate


def convert_norm(cfg: Any, family: FamilySpec | None, module: Any) -> TensorFn:
    """Convert the normalisation layer `module`, which may be None. Detect its kind if `family` is None."""
    module = unwrap_component(module)
    if module is None or isinstance(module, nn.Identity):
        return identity
    eps = getattr(module, "eps", getattr(module, "variance_epsilon", cfg.eps))
    weight = find_tensor(module, "weight", "w")
    bias = find_tensor(module, "bias", "b")
    kind = _detect_norm_kind(module, weight, cfg.d_model) if family is None else family.norm
    return Norm(weight, bias, eps, subtracts_mean=kind == "layer", has_unit_offset=kind == "rms_plus_one")


def convert_head_norm(cfg: Any, family: FamilySpec, module: Any, spans_heads: bool) -> TensorFn:
    """Convert the q, k or v RMS norm `module`. If `spans_heads` is True, it normalises all heads jointly."""
    norm = convert_norm(cfg, replace(family, norm="rms") if family.norm == "layer" else family, module)
    return (lambda x: norm(x.flatten(1)).view_as(x)) if spans_heads else norm


@torch.no_grad()
def _detect_norm_kind(module: nn.Module, weight: Float[Tensor, " d_model"] | None, d_model: int) -> NormKind:
    """Infer the kind of the norm `module` from `module(ones) - module(zeros)`.

    That difference is 0 for a layer norm, `weight` for an RMS norm, and `weight + 1` for Gemma's RMS norm.
    """
    ones = torch.ones(1, 1, d_model) if weight is None else weight.new_ones(1, 1, d_model)
    gain = (module(ones) - module(0 * ones)).flatten()
    if gain.abs().max() < 1e-3:
        return "layer"
    return "rms_plus_one" if weight is not None and (gain - weight).mean() > 0.5 else "rms"
