"""Saves and loads a sparse model as one file with its gates, its adapter and a reference to its base model."""

from collections.abc import Callable
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..engine import compute_fingerprint, distributed
from ..io.migrations import SPARSE_METADATA_FIELDS, rename_fields_for_storage, rename_stored_keys
from ..io.storage import compute_digest, read_bundle, write_bundle
from ..nn.attention_gate import get_attention_gate
from .gated import SparseModelMetadata, apply_adapter_and_gates, get_sparse_metadata, is_base_model

SPARSE_MODEL_FILENAME = "sparse.safetensors"
_BUNDLE_KIND = "sparse model"


def save_model(model: Any, folder: str | PathLike[str], *, overwrite: bool = False) -> Path:
    """Write the gates and the adapter of the sparse `model` to a directory that `load_model` can read.

    The base model is not copied. `load_model` loads it by its recorded name or path, or takes it as `base=`.

    Args:
        model: A model from `sparsify` or `add_gates`.
        folder: The output directory, which is created if necessary.
        overwrite: Whether to replace an existing sparse model in that directory.

    Returns:
        The path of the directory.

    Raises:
        ValueError: `model` is not sparse, its weights or config changed after sparsification, or the directory
            already contains a sparse model and `overwrite` is False.

    Example:
        >>> directory = circuits.save_model(circuits.add_gates(model), "gated")
        >>> [path.name for path in directory.iterdir()]
        ['sparse.safetensors']
    """
    metadata = get_sparse_metadata(model)
    if metadata is None:
        raise ValueError("model is not sparse. Pass a model from sparsify or add_gates, or use save_pretrained.")
    _check_model_unmodified(model)
    adapter = dict(vars(model)["sparse_adapter"])
    for layer, gate in enumerate(map(get_attention_gate, model.blocks)):
        if gate is not None:
            adapter |= {f"{layer}.threshold": gate.bias, f"{layer}.first": gate.first_token_bias}
    header = rename_fields_for_storage(asdict(metadata), SPARSE_METADATA_FIELDS)
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in adapter.items()}
    path = Path(folder).expanduser() / SPARSE_MODEL_FILENAME
    if path.exists() and not overwrite:
        # In a distributed run, another process may have written the same model.
        is_duplicate = distributed.is_distributed_launch() and (
            compute_digest(*read_bundle(path, _BUNDLE_KIND)) == compute_digest(header, arrays)
        )
        if not is_duplicate:
            raise ValueError(f"{folder} already contains a sparse model. Use another directory, or overwrite=True.")
    write_bundle(path, _BUNDLE_KIND, header, arrays)
    return path.parent


def load_sparse_model(path: Path, name: str, load_base: Callable[[str, str | None], Any]) -> Any:
    """Load the sparse model in the file `path`.

    Args:
        path: A file that `save_model` wrote.
        name: The name of the returned model.
        load_base: Maps the base model's name and revision to a model that may be modified in place.
    """
    header, arrays = read_bundle(path, _BUNDLE_KIND)
    metadata = SparseModelMetadata(**rename_stored_keys(header, SPARSE_METADATA_FIELDS))
    model = load_base(metadata.base_model_name, metadata.revision)
    if not is_base_model(metadata, model):
        raise ValueError(
            f"{path} is an adapter for another base model: it was trained on {metadata.base_model_name}, and the "
            f"loaded weights of {model.cfg.model_name} differ. Pass the matching model to load_model as base=."
        )
    adapter = {key: torch.from_numpy(array) for key, array in arrays.items()}
    return apply_adapter_and_gates(model, metadata, adapter, name)


def _check_model_unmodified(model: Any) -> None:
    """Raise ValueError if the fingerprint of `model` has changed since `apply_adapter_and_gates`."""
    expected = vars(model)["sparse_fingerprint"]
    actual = compute_fingerprint(model, portable=True)
    if (actual.weights, actual.config) != (expected.weights, expected.config):
        modified = "weights" if actual.weights != expected.weights else "config or code"
        raise ValueError(
            f"The model's {modified} changed after sparsification, and the saved adapter would omit that change. "
            "Revert the change, or apply it to the base model first."
        )
