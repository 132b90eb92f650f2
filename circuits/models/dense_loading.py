"""Load a dense model from a Hub name, a directory, a state dict file or an in-memory module."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..model_dimensions import is_lens_model
from ..runtime import distributed
from . import state_dicts
from .bridges import build_bridge, check_device, load_legacy_bridge
from .huggingface import (
    cast_parameters,
    explain_load_errors,
    has_unreliable_eager_attention,
    load_module,
    resolve_model_name,
)
from .module_copy import build_checked_bridge, copy_module, is_hugging_face_model
from .peft_adapters import ADAPTER_CONFIG, load_adapter, merge_adapter, read_base_name
from .tokenizer_loading import find_tokenizer, load_tokenizer, resolve_tokenizer


class _LoadedModule(NamedTuple):
    """A Hugging Face or PEFT model that is not yet bridged, and that the loader may modify in place."""

    module: Any
    name: str
    tokenizer: Any
    is_checkpoint: bool = False  # True if transformers built it from files, so it has no adapter or user code


def load_dense_model(
    source: Any, device: Any, dtype: Any, revision: str | None, base: Any = None, tokenizer: Any = None
) -> Any:
    """Load `source` as a TransformerLens model. `load_model` documents the parameters."""
    resolved_dtype = resolve_dtype(dtype)
    placement = resolve_placement(device)
    if is_lens_model(source):
        arguments = {"device": device, "dtype": dtype, "tokenizer": tokenizer, "base": base, "revision": revision}
        _reject_unused_arguments("a TransformerLens model, which is used unchanged", **arguments)
        return source
    tokenizer = resolve_tokenizer(tokenizer)
    if isinstance(source, str) and base is None:
        model = load_legacy_bridge(resolve_model_name(source), resolved_dtype, placement, revision, tokenizer)
        if model is not None:
            return model
    loaded = _load_source(source, device, dtype, revision, base, tokenizer)
    if not loaded.is_checkpoint or has_unreliable_eager_attention(loaded.module.config):
        return build_checked_bridge(loaded.module, loaded.name, loaded.tokenizer)
    commit_hash = getattr(loaded.module.config, "_commit_hash", None)
    model = build_bridge(loaded.module, loaded.name, loaded.tokenizer)
    vars(model)["loaded_revision"] = commit_hash or revision
    return model


def resolve_dtype(dtype: Any) -> torch.dtype:
    """Convert `dtype`, which is a `torch.dtype`, its name, or None for float32, to a supported `torch.dtype`."""
    resolved_dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype or torch.float32
    if resolved_dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise ValueError(f"dtype is {dtype!r}, but it must be float32, bfloat16, float16 or float64.")
    return resolved_dtype


def resolve_placement(device: Any) -> dict[str, Any]:
    """Convert `device` to a loader keyword argument: `device_map` for `"auto"`, and otherwise `device`."""
    if device == "auto":
        return {"device_map": "auto"}
    try:
        resolved_device = distributed.get_default_device() if device is None else torch.device(device)
    except RuntimeError:
        raise ValueError(f'device is {device!r}, but it must be like "cpu", "cuda", "cuda:1" or "auto".') from None
    check_device(resolved_device)
    if resolved_device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f'device is {device!r}, but no CUDA device is available. Use "cpu".')
    return {"device": str(resolved_device)}


def _load_source(
    source: Any, device: Any, dtype: Any, revision: str | None, base: Any, tokenizer: Any
) -> _LoadedModule:
    """Load or copy `source` without a bridge. If `tokenizer` is None, load the one stored with the model."""
    resolved_dtype = resolve_dtype(dtype)
    placement = resolve_placement(device)
    if not isinstance(source, str | PathLike):
        _reject_unused_arguments(f"an in-memory {type(source).__name__}", base=base, revision=revision)
        return _copy_in_memory_model(source, device and placement.get("device"), dtype and resolved_dtype, tokenizer)

    path = Path(source).expanduser()
    if (path / ADAPTER_CONFIG).exists():
        if is_lens_model(base):
            raise ValueError(
                "base is a TransformerLens model, but an adapter's base must be a Hugging Face model, "
                "or its name or directory."
            )
        base_revision = None
        if base is None:
            base, base_revision = read_base_name(path)
        loaded = _load_source(base, device, dtype, revision or base_revision, None, tokenizer or find_tokenizer(path))
        peft_model = load_adapter(merge_adapter(loaded.module), path)
        return _LoadedModule(peft_model, path.resolve().name, loaded.tokenizer)

    if path.exists() and revision is not None:
        path_kind = "directory" if path.is_dir() else "file"
        raise ValueError(f"revision is {revision!r}, but {path} is a {path_kind}, which has no revisions. Omit it.")
    if (weights_path := _find_state_dict_file(path)) is not None:
        module = state_dicts.load_state_dict_model(weights_path, base)
        module = module.to(placement.get("device") or distributed.get_default_device())
        default_tokenizer_name = "gpt2" if module.config.vocab_size == state_dicts.GPT2_VOCAB_SIZE else None
        tokenizer = tokenizer or find_tokenizer(weights_path.parent, base or default_tokenizer_name)
        return _LoadedModule(cast_parameters(module, resolved_dtype), weights_path.stem, tokenizer, is_checkpoint=True)

    _reject_unused_arguments(f"{source}, which is not an adapter, a sparse model or a state dict", base=base)
    name = resolve_model_name(str(source))
    module = load_module(name, resolved_dtype, placement, revision)
    with explain_load_errors(name, revision):
        return _LoadedModule(module, name, tokenizer or load_tokenizer(name, revision), is_checkpoint=True)


def _copy_in_memory_model(module: Any, device: str | None, dtype: torch.dtype | None, tokenizer: Any) -> _LoadedModule:
    if not is_hugging_face_model(module):
        raise ValueError(
            f"load_model takes a name, a directory, or a Hugging Face or PEFT model, not a {type(module).__name__}."
        )
    module = copy_module(module, dtype, device)
    name = module.config.name_or_path or type(module).__name__
    tokenizer = tokenizer or find_tokenizer(module.config.name_or_path)
    return _LoadedModule(module, f"{name}+adapter" if hasattr(module, "peft_config") else name, tokenizer)


def _find_state_dict_file(path: Path) -> Path | None:
    """Return `path` if it is a file, the single weights file of a directory without config.json, or else None."""
    if path.is_file():
        return path
    if not path.is_dir() or (path / "config.json").exists():
        return None
    weight_files = [file for file in path.iterdir() if file.suffix in state_dicts.STATE_DICT_SUFFIXES]
    if len(weight_files) != 1:
        raise ValueError(
            f"The directory {path} contains no model: it has no config.json, and {len(weight_files)} weight files. "
            "Pass a save_pretrained directory or one state dict file."
        )
    return weight_files[0]


def _reject_unused_arguments(source_description: str, **arguments: Any) -> None:
    """Raise a `ValueError` for the first value in `arguments` that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} was passed, but it does not apply to {source_description}. Omit it.")
