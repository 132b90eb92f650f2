"""Inspect a TransformerLens model: its modules, its hooks, and the Hugging Face model that a bridge wraps."""

import copy
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..model_dimensions import unwrap_component as unwrap_component

FUSED_QKV_NAMES = ("c_attn", "query_key_value", "qkv_proj", "Wqkv")  # Hugging Face names of fused q, k, v projections
HOOK_REGISTRY_NAMES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_model_locks: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class UnsupportedOperationError(ValueError):
    """The model or metric does not support the requested operation. Callers may catch it to skip optional work."""


class FastPathUnavailableError(Exception):
    """The fast path cannot run this model. The message states the reason."""


def is_bridge(model: Any) -> bool:
    """Return whether `model` is a `TransformerBridge`, as opposed to a `HookedTransformer`."""
    return hasattr(model, "original_model")


def get_architecture(model: Any) -> str | None:
    """Return the Hugging Face class name that TransformerLens records for `model`, if any."""
    return model.cfg.architecture if is_bridge(model) else model.cfg.original_architecture


def get_hugging_face_config(model: Any) -> Any:
    """Return the Hugging Face config of `model`, or None if it consists of TransformerLens-native modules."""
    config = getattr(getattr(model, "original_model", None), "config", None)
    return config if hasattr(config, "model_type") else None


def get_text_config(model: Any) -> Any:
    """Return the Hugging Face config of the text decoder of `model` (a sub-config if multimodal), or None."""
    config = get_hugging_face_config(model)
    return None if config is None else config.get_text_config()


def has_processed_weights(model: Any) -> bool:
    """Return whether TransformerLens has folded or centred the weights of `model`, which changes its activations."""
    if is_bridge(model):
        return bool(getattr(model, "_weights_processed", False))
    if model.cfg.original_architecture is None:
        return False
    attention = model.blocks[0].attn
    has_folded_biases = not attention.b_V.any() and attention.b_O.any()
    is_centred = any(weight.mean(-1).abs().max() < 1e-5 * weight.abs().max() for weight in (attention.W_O, model.W_U))
    has_folded_norms = str(model.cfg.normalization_type).endswith("Pre")
    return bool(has_folded_biases or is_centred or has_folded_norms)


def is_quantised(model: Any) -> bool:
    """Return whether any parameter of `model` has an integer or 8-bit dtype."""
    return not all(weight.is_floating_point() and weight.itemsize > 1 for weight in model.parameters())


def list_modules(model: Any) -> list[nn.Module]:
    """Return the unique modules of `model` in depth-first order, including the model that a bridge wraps.

    `TransformerBridge.modules()` omits the wrapped model.
    """
    modules_by_id = {}
    stack = [model.original_model] if is_bridge(model) else []
    stack.append(next(model.modules()))  # the root module, even if `model` is a weak proxy
    while stack:
        module = stack.pop()
        if module is not None and id(module) not in modules_by_id:
            modules_by_id[id(module)] = module
            stack.extend(reversed(module._modules.values()))
    return list(modules_by_id.values())


def get_model_lock(model: Any) -> Any:
    """Return the reentrant lock that a thread must hold while it reads or sets the hooks or flags of `model`."""
    return _model_locks.setdefault(model.blocks, threading.RLock())


@contextmanager
def use_eval_mode(model: Any) -> Iterator[None]:
    """Lock `model` and set its modules to eval mode. Restore each module's `training` flag on exit."""
    with get_model_lock(model):
        training_modules = [module for module in list_modules(model) if module.training]
        try:
            for module in training_modules:
                module.training = False
            yield
        finally:
            for module in training_modules:
                module.training = True


@contextmanager
def freeze_parameters(module: Any) -> Iterator[None]:
    """Temporarily clear `requires_grad` on the parameters of `module`, so that backward passes do not set `.grad`."""
    trainable_weights = [weight for weight in getattr(module, "parameters", list)() if weight.requires_grad]
    try:
        for weight in trainable_weights:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in trainable_weights:
            weight.requires_grad_(True)


@contextmanager
def disable_hooks(model: Any) -> Iterator[None]:
    """Temporarily remove all user hooks and attention gates from the hook points of `model`."""
    with get_model_lock(model):
        states = [vars(hook_point) for hook_point in {*model.hook_dict.values()}]
        saved_registries = [(state, name, state[name]) for state in states for name in HOOK_REGISTRY_NAMES]
        try:
            for state, name, _ in saved_registries:
                state[name] = OrderedDict()
            yield
        finally:
            for state, name, hooks in saved_registries:
                state[name] = hooks


def build_unbridged_model(model: Any) -> nn.Module:
    """Return a shallow copy of the Hugging Face model in the bridge `model`, without wrappers and in eval mode.

    A bridge replaces the wrapped model's submodules and reimplements attention, so `model.original_model` is not an
    independent reference. The copy runs Hugging Face's code on the same tensors.
    """
    return _copy_unbridged_module(model.original_model, {})


def build_frozen_module(component: nn.Module) -> nn.Module:
    """Return a shallow copy of the bridged `component` with detached parameters and no bridge or accelerate wrapper."""
    copies_by_id: dict[int, nn.Module] = {}
    root_copy = _copy_unbridged_module(component, copies_by_id)
    for state in map(vars, copies_by_id.values()):
        state["_parameters"] = {
            name: None if weight is None else weight.detach() for name, weight in state["_parameters"].items()
        }
        state.pop("forward", None)  # accelerate's override moves tensors between devices, and calls the original module
    return root_copy


def _copy_unbridged_module(module: nn.Module, copies_by_id: dict[int, nn.Module]) -> nn.Module:
    """Recursively shallow-copy `module` without bridge wrappers and hooks. `copies_by_id` memoises the copies."""
    while (wrapped := unwrap_component(module)) is not module and wrapped is not None:
        module = wrapped
    if id(module) not in copies_by_id:
        copies_by_id[id(module)] = copy.copy(module)
        state = vars(copies_by_id[id(module)])
        state["_modules"] = {
            name: None if child is None else _copy_unbridged_module(child, copies_by_id)
            for name, child in state["_modules"].items()
        }
        state |= {name: _filter_bridge_hooks(state[name]) for name in HOOK_REGISTRY_NAMES}
        state["training"] = False
        if _is_bridge_function(state.get("forward")):
            del state["forward"]
    return copies_by_id[id(module)]


def unwrap_function(function: Any) -> Any:
    """Return the callable inside `function`, after removing any `partial` and bound-method wrappers."""
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    return function


def _is_bridge_function(function: Any) -> bool:
    return str(getattr(unwrap_function(function), "__module__", "")).startswith("transformer_lens")


def _filter_bridge_hooks(hooks: dict[int, Any]) -> dict[int, Any]:
    """Return a copy of the registry `hooks` without the hooks that TransformerLens defines."""
    return OrderedDict((key, hook) for key, hook in hooks.items() if not _is_bridge_function(hook))


@torch.no_grad()
def merge_lora_layer(module: Any) -> Any:
    """Return a projection equivalent to the PEFT LoRA layer `module`. Return any other module unchanged.

    Raises:
        FastPathUnavailableError: If the layer is a LoRA variant, has a bias, is quantised, or is disabled but merged.
    """
    if not (hasattr(module, "base_layer") and hasattr(module, "lora_A")):
        return module
    base_layer = unwrap_component(module.base_layer)
    adapter_names = [name for name in module.active_adapters if name in module.lora_A]
    if module.disable_adapters and module.merged:
        raise FastPathUnavailableError("a LoRA is disabled but still merged")
    if module.disable_adapters or module.merged or not adapter_names:
        return base_layer
    if getattr(module, "lora_variant", None) or any(module.lora_B[name].bias is not None for name in adapter_names):
        raise FastPathUnavailableError("the fast path supports only standard LoRA without a bias")
    if not base_layer.weight.is_floating_point():
        raise FastPathUnavailableError("the weights are quantised")
    weight = base_layer.weight.float() + sum(module.get_delta_weight(name).float() for name in adapter_names)
    merged_weight = nn.Parameter(weight.to(base_layer.weight.dtype), requires_grad=False)
    merged_layer = copy.copy(base_layer)
    vars(merged_layer)["_parameters"] = base_layer._parameters | {"weight": merged_weight}
    return merged_layer


def get_fused_projection(attention: Any) -> nn.Module | None:
    """Return the fused projection from which the bridge split q, k and v of `attention`, or None if there is none."""
    if not hasattr(attention, "split_qkv_matrix"):
        return None
    children = unwrap_component(attention)._modules
    return next((unwrap_component(children[name]) for name in FUSED_QKV_NAMES if name in children), None)


def split_fused_projection(attention: Any) -> dict[str, nn.Module]:
    """Split the current weights of the fused projection of `attention`, including any LoRA, into q, k and v."""
    attention_copy = copy.copy(unwrap_component(attention))
    vars(attention_copy)["_modules"] = {
        name: merge_lora_layer(unwrap_component(child)) if name in FUSED_QKV_NAMES else child
        for name, child in attention_copy._modules.items()
    }
    with torch.device("meta"):  # skips the random initialisation of the new layers, whose weights are overwritten
        return dict(zip("qkv", attention.split_qkv_matrix(attention_copy), strict=True))


def get_projection_modules(attention: Any) -> dict[str, nn.Module]:
    """Return the q, k, v and o modules of the bridged `attention`, including any LoRA on a fused projection."""
    projections = {name: getattr(attention, name) for name in "qkvo" if name in attention._modules}
    if hasattr(get_fused_projection(attention), "base_layer"):  # the bridge's split omits the LoRA
        projections |= split_fused_projection(attention)
    return projections
