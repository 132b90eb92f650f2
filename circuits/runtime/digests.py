"""Computes content digests that are equal across processes and runs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import xxhash
from torch import Tensor


def compute_digest(value: Any) -> str:
    """Hash `value`, which may nest tensors, arrays, dataclasses and containers. A function is hashed by name only."""
    hasher = xxhash.xxh3_128()
    for chunk in _serialize_value(value):
        hasher.update(chunk)
    return hasher.hexdigest()


def _serialize_value(value: Any) -> Iterator[bytes]:
    """Yield the bytes that identify `value`."""
    if isinstance(value, Tensor | np.ndarray):
        array = value.detach().cpu().numpy() if isinstance(value, Tensor) else value
        yield from (f"{array.dtype}{array.shape}".encode(), array.tobytes())
    elif is_dataclass(value):
        # The class name distinguishes operations that have equal fields.
        yield from _serialize_value([type(value).__name__, *(getattr(value, field.name) for field in fields(value))])
    elif isinstance(value, Iterable) and not isinstance(value, str):
        yield b"["
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _serialize_value(item)
        yield b"]"
    elif callable(value):
        yield f"{getattr(value, '__qualname__', type(value).__name__)},".encode()
    else:
        yield f"{value!r},".encode()
