"""Serialization of results to a JSON header and named arrays, without pickle.

A value that JSON cannot represent is encoded as an object whose key identifies its type: `tensor`, `array`, `member`
(a component or edge), `items` (a dict) or `type` (a dataclass). Lists and tuples are both decoded as tuples.
"""

import sys
from dataclasses import fields, is_dataclass
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
lazy import torch

from ..components import Component, Edge, parse_member
from ..io.migrations import get_code_class_name, get_stored_class_name, migrate_result_fields, serialize_result_fields
from ..io.storage import read_bundle, write_bundle

SAVED_TYPES = {
    "Provenance": "results.provenance",
    "Clusters": "prompts.clusters",
    "CircuitScope": "results.circuit_scope",
    "PositionRules": "prompts.position_rules",
    "Shape": "model_dimensions",
    "Summary": "patching.summary",
    "Activations": "patching.activations",
    "Means": "patching.means",
    "Effects": "patching.effects",
    "Intervened": "patching.intervention_result",
    "GeneratedText": "patching.generation_result",
    "TextScan": "patching.scan_result",
    "ScanExample": "patching.scan_example",
    "AttentionSource": "patching.scan_example",
    "Readings": "patching.readings",
    "Completeness": "discovery.validation",
    "ShuffledSearch": "discovery.validation",
    "Trace": "discovery.trace",
    "Circuit": "discovery.circuit",
    "Evidence": "discovery.evidence",
    "Faithfulness": "discovery.faithfulness",
    "Curve": "discovery.curves",
    "Ranking": "discovery.ranking",
    "Graph": "discovery.mib",
    "MIBScores": "discovery.mib",
    "AttributionGraph": "attribution_graph.graph",
    "Adjacency": "attribution_graph.adjacency",
    "GraphNodes": "attribution_graph.adjacency",
    "GraphVerification": "attribution_graph.verification",
    "Sparsity": "sparse.sparsity",
    "Comparison": "comparison.result",
    "Splits": "comparison.size_ratios",
    "Panel": "comparison.result",
    "AttentionPatterns": "patching.attention",
    "AttentionExplanation": "attention_analysis.explanation",
    "SideTerms": "attention_analysis.explanation",
    "HeadTables": "attention_analysis.tables",
    "Composition": "attention_analysis.composition",
    "HeadComparison": "comparison.head_result",
    "Roles": "patching.roles",
    "Importance": "studies.head_importance",
    "Masking": "studies.masking",
    "VocabularyMaps": "studies.vocabulary",
    "DepthChart": "studies.depth",
    "AttentionProfile": "studies.filler",
    "Saliency": "studies.saliency_result",
    "Pathways": "studies.saliency_result",
}
"""The allowlist of classes that a file may instantiate: each stored class name, and the module that exports it."""

_EXPORT_SUFFIXES = (".csv", ".tsv", ".html", ".png", ".svg", ".pdf")


def save_result(result: Any, path: str | PathLike[str]) -> None:
    """Write the dataclass `result` to `path`, in the format that `load` reads."""
    suffix = Path(path).suffix.lower()
    if suffix in _EXPORT_SUFFIXES:
        raise ValueError(f"save writes .json or .safetensors, not {suffix}. Use to_csv, save_figure or write_report.")
    arrays: dict[str, np.ndarray] = {}
    header = _encode_value(result, arrays)
    write_bundle(path, "result", header, arrays)


def load(path: str | PathLike[str]) -> Any:
    """Load the result that this or an earlier release saved at `path`.

    Loading needs no model and executes no code from the file. A field that an older file lacks takes its default.

    Args:
        path: A JSON or safetensors file from a result's `save` method.

    Returns:
        A result of the type that was saved.

    Raises:
        ValueError: If the file is missing, fails its checksum, is not a result, or is from a newer release.

    Example:
        >>> circuits.patch(model, task).save("effects.json")
        >>> type(circuits.load("effects.json")).__name__
        'Effects'
    """
    header, arrays = read_bundle(Path(path), "result")
    return _decode_value(header, arrays)


def _encode_value(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return a JSON-serializable encoding of `value`, and add the arrays that it references to `arrays`."""
    torch = sys.modules.get("torch")  # if torch was never imported, `value` cannot be a tensor
    if torch is not None and isinstance(value, torch.Tensor):
        return {"tensor": _encode_value(value.detach().cpu().numpy(), arrays)}
    if isinstance(value, np.ndarray):
        array_name = str(len(arrays))
        arrays[array_name] = value
        return {"array": array_name}
    if isinstance(value, Component | Edge):
        return {"member": str(value)}
    if is_dataclass(value):
        class_name = get_stored_class_name(type(value).__name__)
        field_values = {field.name: getattr(value, field.name) for field in fields(value)}
        stored_fields = serialize_result_fields(class_name, field_values)
        encoded_fields = {name: _encode_value(item, arrays) for name, item in stored_fields.items()}
        return {"type": class_name, "fields": encoded_fields}
    if isinstance(value, dict):
        return {"items": [[_encode_value(key, arrays), _encode_value(item, arrays)] for key, item in value.items()]}
    if isinstance(value, tuple | list):
        return [_encode_value(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode_value(encoded: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Reconstruct the value that `_encode_value` converted to `encoded` and `arrays`."""
    match encoded:
        case list():
            return tuple(_decode_value(item, arrays) for item in encoded)
        case {"tensor": array}:
            return torch.from_numpy(_decode_value(array, arrays))
        case {"array": array_name}:
            return arrays[array_name]
        case {"member": member_name}:
            return parse_member(member_name)
        case {"items": items}:
            return dict(_decode_value(items, arrays))
        case {"type": class_name, "fields": encoded_fields}:
            return _decode_dataclass(class_name, encoded_fields, arrays)
    return encoded


def _decode_dataclass(class_name: str, encoded_fields: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    """Instantiate the class with the stored name `class_name`, which must be in `SAVED_TYPES`."""
    if class_name not in SAVED_TYPES:
        raise ValueError(f"The file contains the unknown class {class_name}. Upgrade lens-circuits.")
    cls = getattr(import_module(f"circuits.{SAVED_TYPES[class_name]}"), get_code_class_name(class_name))
    declared_names = [field.name for field in fields(cls)]
    arguments = migrate_result_fields(class_name, encoded_fields, declared_names)
    if unknown_names := arguments.keys() - declared_names:
        raise ValueError(
            f"The file contains the unknown field {class_name}.{unknown_names.pop()}. Upgrade lens-circuits."
        )
    return cls(**{name: _decode_value(item, arrays) for name, item in arguments.items()})
