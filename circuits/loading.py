"""Load a dense or sparse model as a TransformerLens bridge."""

from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from .engine import build_bridge, copy_model, enforce_full_precision, load_dense_model, resolve_dtype, resolve_placement
from .model_dimensions import is_lens_model
from .sparse.gated import check_dense_model
from .sparse.serialization import SPARSE_MODEL_FILENAME, load_sparse_model

__all__ = ["build_bridge", "load_model"]
BUNDLED_MODEL_NAMES = ("gpt2-sparse", "gpt2-sparse-tasks")


@enforce_full_precision
def load_model(
    name_or_folder: Any,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    base: Any = None,
) -> Any:
    """Load `name_or_folder` as a `TransformerBridge` with unprocessed weights, in eval mode.

    Remote code and pickled objects are never executed. An in-memory Hugging Face or PEFT model is deep-copied, so
    memory must hold both models, and later changes to the original do not affect the copy.

    Args:
        name_or_folder: A Hugging Face Hub name; `"gpt2-sparse"` or `"gpt2-sparse-tasks"`; the directory of a model, of
            a PEFT adapter or of `save_model` output; a state dict file; or a Hugging Face or PEFT model.
        tokenizer: A Hugging Face tokenizer, or its name or directory. The default is the model's stored tokenizer.
        device: A torch device, or `"auto"` to shard the model across all GPUs. A model on disk defaults to CUDA if
            available. An in-memory model defaults to its current device.
        dtype: float32, bfloat16, float16 or float64. A model on disk defaults to float32. An in-memory model defaults
            to its current dtype.
        revision: A Hub branch, tag or commit hash.
        base: The base model of an adapter, sparse model or state dict. It overrides the stored base model name.

    Returns:
        The bridge. A TransformerLens model passed as `name_or_folder` is returned unchanged.

    Raises:
        ValueError: If the model cannot be found or read, if its weights do not match its config, or if an argument
            does not apply to this kind of `name_or_folder`.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> config = GPT2Config(n_layer=2, n_head=2, n_embd=8, vocab_size=16, bos_token_id=0, eos_token_id=0)
        >>> loaded = circuits.load_model(GPT2LMHeadModel(config))
        >>> type(loaded).__name__, loaded.cfg.n_layers, loaded.training
        ('TransformerBridge', 2, False)
    """
    sparse_file = _find_sparse_file(name_or_folder)
    if sparse_file is None:
        return load_dense_model(name_or_folder, device, dtype, revision, base, tokenizer)

    def load_base_model(stored_name: str, stored_revision: str | None) -> Any:
        if base is None:
            default_revision = None if Path(stored_name).exists() else stored_revision
            return load_dense_model(stored_name, device, dtype, revision or default_revision, tokenizer=tokenizer)
        if not is_lens_model(base):
            return load_dense_model(base, device, dtype, revision, tokenizer=tokenizer)
        _check_base_options(base, device, dtype, revision)
        check_dense_model(base, None)
        return load_dense_model(copy_model(base), device=None, dtype=None, revision=None, tokenizer=tokenizer)

    model_name = Path(name_or_folder).expanduser().resolve().name
    return load_sparse_model(sparse_file, model_name, load_base_model)


def _find_sparse_file(source: Any) -> Path | None:
    """Return the sparse model file that `source` refers to, or None if `source` is not a sparse model."""
    if not isinstance(source, str | PathLike):
        return None
    path = Path(source).expanduser() / SPARSE_MODEL_FILENAME
    if source not in BUNDLED_MODEL_NAMES:
        return path if path.exists() else None
    if path.exists():
        raise ValueError(
            f"{source} is ambiguous: it names both a bundled model and a local directory that contains a sparse model. "
            f'Write "./{source}" for the directory, or rename the directory to load the bundled model.'
        )
    return Path(str(files("circuits.sparse").joinpath(f"{source}.safetensors")))


def _check_base_options(base: Any, device: Any, dtype: Any, revision: str | None) -> None:
    """Raise a `ValueError` if `device`, `dtype` or `revision` conflicts with `base`, which is copied unchanged."""
    weight = next(base.parameters())
    is_other_device = (
        device not in (None, "auto") and torch.device(resolve_placement(device)["device"]).type != weight.device.type
    )
    if is_other_device or revision is not None or (dtype is not None and resolve_dtype(dtype) != weight.dtype):
        raise ValueError(
            f"base is an in-memory model in {weight.dtype} on {weight.device}, and is copied unchanged. "
            "Omit device, dtype and revision, or pass the base model's name."
        )
