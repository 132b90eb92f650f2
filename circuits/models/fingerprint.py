"""Fingerprint a model, so that caches, checkpoints and saved adapters can detect any change to its function.

1. Hash all parameters and buffers. Attention gates are hashed separately.
2. Hash the Hugging Face config, and the qualified names of the functions that the modules can call.
3. Hash TransformerLens's config, and the scalar attributes of each module.
4. Record what a hash cannot cover: user hooks, user-replaced code, and quantised or offloaded weights.
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from itertools import chain
from operator import attrgetter
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from ..config.memoization import memoize
from ..nn.attention_gate import AttentionGate
from .introspection import (
    HOOK_REGISTRY_NAMES,
    get_hugging_face_config,
    get_model_lock,
    is_quantised,
    list_modules,
    unwrap_function,
)
from .tensor_hashing import hash_tensors, hash_tensors_on_device

# These packages count as library code regardless of their install location.
LIBRARY_PACKAGES = ("circuits", "torch", "transformer_lens", "better_abc", "transformers")
# These modules define hooks that are present on an unmodified model.
LIBRARY_HOOK_MODULES = (
    "transformers.utils.output_capturing",
    "transformer_lens.model_bridge.generalized_components.block",
)
DEVICE_DIGEST_PREFIX = "folded-"  # marks a digest from `hash_tensors_on_device`; saved results contain this string
_SCALAR_TYPES = {bool, int, float, str, type(None), torch.dtype}
_CONTAINER_TYPES = (list, tuple, dict)
_IGNORED_ATTRIBUTES = {
    *vars(nn.Module()),
    *("device", "n_devices", "ctx", "_output_capturing_hooks_installed", "_score_hook_id"),
}
_IGNORED_CONFIG_FIELDS = ("_name_or_path", "use_cache", "output_attentions", "output_hidden_states", "pad_token_id")
# torch.compile replaces these methods of nn.Module process-wide. A forward pass does not call them.
_REPLACED_BY_COMPILE = ("__init__", "__setstate__")


@dataclass(frozen=True)
class ModelFingerprint:
    """Digests of the state that determines a model's outputs. They are reproducible across processes.

    Attributes:
        weights: The digest of all parameters and buffers, excluding attention gates.
        gates: The digest of the attention gates' tensors.
        config: The digest of the Hugging Face config and of the names of the modules' functions.
        settings: The digest of TransformerLens's config and of the modules' scalar attributes.
        user_code_reason: A description of the user hooks or replaced code in the model, or "" if there are none.
        has_unreadable_weights: Whether any weights are quantised or offloaded, so that `weights` is incomplete.
    """

    weights: str
    gates: str
    config: str
    settings: str
    user_code_reason: str
    has_unreadable_weights: bool

    @property
    def is_complete(self) -> bool:
        """Whether the digests fully determine the model. If False, results from the model must not be cached."""
        return not (self.user_code_reason or self.has_unreadable_weights)


def compute_fingerprint(model: Any, portable: bool = False) -> ModelFingerprint:
    """Compute the fingerprint of `model`. All weights are read, because a write to `.data` is otherwise undetectable.

    Args:
        model: A TransformerLens model.
        portable: If True, the fingerprint is device-independent. That copies GPU weights to the CPU, which is slow.
    """
    return memoize(model.blocks, ("fingerprint", portable), lambda: _compute_uncached_fingerprint(model, portable))


def has_user_code_in_bridge(model: Any) -> bool:
    """Return whether a TransformerLens module in `model` has user-replaced code or a user-registered torch hook."""
    lens_modules = [module for module in list_modules(model) if _is_lens_module(module)]
    _, functions = _collect_settings_and_functions(model, lens_modules)
    # Only hook points have `fwd_hooks`. The caller can disable their hooks.
    has_torch_hooks = _has_user_hooks(module for module in lens_modules if not hasattr(module, "fwd_hooks"))
    return has_torch_hooks or not all(map(_is_library_code, functions))


def _compute_uncached_fingerprint(model: Any, portable: bool) -> ModelFingerprint:
    with get_model_lock(model):
        modules = list_modules(model)
        gates = [module for module in modules if isinstance(module, AttentionGate)]
        tensors = _collect_tensors(module for module in modules if not isinstance(module, AttentionGate))
        settings, functions = _collect_settings_and_functions(model, modules)
        user_code_reason = _describe_user_code(modules, functions)

    readable_tensors = [tensor for tensor in tensors if not tensor.is_meta]
    if not portable and any(tensor.device.type != "cpu" for tensor in readable_tensors):
        weights_digest = DEVICE_DIGEST_PREFIX + hash_tensors_on_device(readable_tensors)
    else:
        weights_digest = hash_tensors(readable_tensors)

    config = get_hugging_face_config(model)
    config_items = () if config is None else config.to_dict().items()
    config_fields = {name: value for name, value in config_items if name not in _IGNORED_CONFIG_FIELDS}
    function_names = list(map(_get_qualified_name, functions))
    return ModelFingerprint(
        weights=weights_digest,
        gates=hash_tensors(_collect_tensors(gates)),
        config=xxhash.xxh3_128_hexdigest(repr([config_fields, function_names]).encode()),
        settings=xxhash.xxh3_128_hexdigest(repr(settings).encode()),
        user_code_reason=user_code_reason,
        has_unreadable_weights=len(readable_tensors) < len(tensors) or is_quantised(model),
    )


def _describe_user_code(modules: list[nn.Module], functions: list[FunctionType]) -> str:
    """Describe the user hooks on `modules` or the first user-defined item of `functions`, or return `""`."""
    if _has_user_hooks(modules):
        return "the model has user-defined hooks"
    for function in functions:
        if not _is_library_code(function):
            return f"the model calls the user-defined function {_get_qualified_name(function)}"
    return ""


def _collect_tensors(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Return the direct parameters and buffers of `modules`, deduplicated by object identity."""
    registries = (registry for module in modules for registry in (module._parameters, module._buffers))
    tensors = (tensor for registry in registries for tensor in registry.values() if tensor is not None)
    return list({id(tensor): tensor for tensor in tensors}.values())


def _collect_settings_and_functions(model: Any, modules: list[nn.Module]) -> tuple[list[Any], list[FunctionType]]:
    """Return the scalar attributes of `model.cfg` and `modules`, and the functions that `modules` can call."""
    settings: list[Any] = [(name, value) for name, value in vars(model.cfg).items() if _is_setting(name, value)]
    functions = list(_iterate_class_functions(dict.fromkeys(map(type, modules))))
    for module in modules:
        settings.append(type(module).__name__)
        # TransformerLens modules store state from their last forward pass in private attributes.
        ignores_private_attributes = _is_lens_module(module)
        for name, value in vars(module).items():
            if name in _IGNORED_ATTRIBUTES or value is None or (type(value) in _CONTAINER_TYPES and not value):
                continue
            if _is_setting(name, value):
                if not (ignores_private_attributes and name.startswith("_")):
                    settings.append((name, value))
            elif isinstance(function := unwrap_function(value), FunctionType):
                functions.append(function)
    return settings, list(dict.fromkeys(functions))


def _is_lens_module(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformer_lens")


def _is_setting(name: str, value: Any) -> bool:
    """Return whether the attribute `name` is fingerprinted: `value` is a scalar or a non-empty container of scalars."""
    if name in _IGNORED_ATTRIBUTES:
        return False
    if type(value) in _CONTAINER_TYPES:
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(type(item) in _SCALAR_TYPES for item in items)
    return type(value) in _SCALAR_TYPES and value is not None


def _iterate_class_functions(classes: Iterable[type]) -> Iterator[FunctionType]:
    """Yield the methods of `classes` and their bases, and the functions of the library modules that define them."""
    bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    module_names = dict.fromkeys(["torch.nn.functional", *(base.__module__ for base in bases)])
    library_modules = [
        sys.modules[name] for name in module_names if name.partition(".")[0] in LIBRARY_PACKAGES and name in sys.modules
    ]
    for namespace in (*bases, *library_modules):
        ignored_names = _REPLACED_BY_COMPILE if namespace is nn.Module else ()
        for name, value in vars(namespace).items():
            if type(value) is FunctionType and name not in ignored_names:
                yield value


def _get_qualified_name(function: FunctionType) -> str:
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"


def _is_library_code(function: FunctionType) -> bool:
    """Return whether `function`, and any function that it wraps, is defined in an installed package.

    A user-defined function can read arbitrary state, such as a notebook variable, so a digest cannot cover it.
    """
    wrapped = unwrap_function(getattr(function, "__wrapped__", None))
    if isinstance(wrapped, FunctionType) and not _is_library_code(wrapped):
        return False
    module_name = function.__globals__.get("__name__")
    return wrapped is not None if module_name is None else _is_installed(module_name.partition(".")[0])


@cache
def _is_installed(package: str) -> bool:
    """Return whether `package` is in the standard library, in site-packages, or listed in an installer's RECORD.

    The source files of an editable install are not listed in a RECORD, so they count as user code.
    """
    if package in LIBRARY_PACKAGES or package in sys.stdlib_module_names:
        return True
    filename = getattr(sys.modules.get(package), "__file__", None)
    if package == "__main__" or filename is None:
        return False
    path = Path(filename)
    directory = path.parents[1] if path.stem == "__init__" else path.parent
    if directory.name in ("site-packages", "dist-packages"):
        return True
    records = (distribution.read_text("RECORD") or "" for distribution in distributions(path=[str(directory)]))
    return any(f"{path.relative_to(directory).as_posix()}," in record for record in records)


def _has_user_hooks(modules: Iterable[nn.Module]) -> bool:
    """Return whether a global torch hook exists, or `modules` have a hook that is not a library hook or a gate."""
    global_hooks = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    registries = filter(None, chain.from_iterable(map(attrgetter(*HOOK_REGISTRY_NAMES), modules)))
    hooks = (hook for registry in registries for hook in registry.values())
    return bool(global_hooks) or not all(map(_is_library_hook, hooks))


def _is_library_hook(hook: Any) -> bool:
    is_gate = isinstance(getattr(hook, "__self__", None), AttentionGate)
    return is_gate or getattr(unwrap_function(hook), "__module__", "") in LIBRARY_HOOK_MODULES
