"""Atomic file writes, directory locks, and bundles: versioned, checksummed files of a JSON header and arrays."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from filelock import FileLock, Timeout

FORMAT_VERSION = 2
LOCK_FILE = ".lens-circuits.lock"
Arrays = Mapping[str, np.ndarray]


def write_file_atomically(path: str | PathLike[str], content: bytes) -> None:
    """Write `content` to `path` by renaming a temporary file, so that a failed write leaves `path` unchanged."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a directory. Pass a file path.")
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(error.errno, f"Could not write {path}: {error.strerror}. Nothing was replaced.") from None


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`. The operating system releases the lock if the process is killed."""
    lock_path = directory / LOCK_FILE
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another run is using {directory}. Wait for it to finish, or choose another directory."
        ) from None
    except OSError as error:
        raise OSError(error.errno, f"Could not write in {directory}: {error.strerror}.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()


def write_bundle(path: str | PathLike[str], kind: str, header: Any, arrays: Arrays) -> None:
    """Write `header` and `arrays` to `path`: as JSON if its suffix is .json, and otherwise as safetensors.

    Args:
        path: The output file, which is replaced atomically.
        kind: The content type, such as `"result"`, which `read_bundle` checks.
        header: A JSON-serializable value.
        arrays: Numeric arrays by name.
    """
    arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    envelope = {
        "format": f"lens-circuits {kind}",
        "version": FORMAT_VERSION,
        "sha256": compute_digest(header, arrays),
        "header": header,
    }
    if Path(path).suffix.lower() == ".json":
        envelope["arrays"] = {
            name: {"dtype": array.dtype.name, "shape": array.shape, "values": array.tolist()}
            for name, array in arrays.items()
        }
        write_file_atomically(path, json.dumps(envelope).encode())
    else:
        write_file_atomically(path, safetensors.numpy.save(arrays, {"lens-circuits": json.dumps(envelope)}))


def read_bundle(path: str | PathLike[str], kind: str) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the header and arrays of the bundle at `path`.

    Raises:
        ValueError: If the file is missing, corrupted, of a newer format version, or not of type `kind`.
    """
    path = Path(path).expanduser()
    check_file(path)
    problem = f"{path} is damaged, or is not a {kind} saved by lens-circuits"
    try:
        envelope, arrays = _read_envelope(path)
        file_format = envelope["format"]
        is_newer = envelope["version"] > FORMAT_VERSION
        # A newer version may compute its checksum differently.
        is_intact = is_newer or envelope["sha256"] == compute_digest(envelope["header"], arrays)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError) as error:
        raise ValueError(f"{problem} ({type(error).__name__}: {error}). Restore or regenerate it.") from None
    if is_newer:
        raise ValueError(f"{path} has format version {envelope['version']}. Upgrade lens-circuits to read it.")
    if file_format != f"lens-circuits {kind}":
        raise ValueError(f"{path} is a {file_format}, not a {kind}.")
    if not is_intact:
        raise ValueError(f"{problem} (its checksum does not match). Restore or regenerate it.")
    return envelope["header"], arrays


def check_file(path: Path) -> None:
    """Raise ValueError if `path` is not an existing file."""
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")


def compute_digest(header: Any, arrays: Arrays) -> str:
    """Return the SHA-256 hex digest of `header` and of the names, dtypes, shapes and values of `arrays`."""
    hasher = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name}{array.dtype.name}{array.shape}".encode())
        # JSON does not preserve a NaN's sign or payload.
        canonical = np.where(np.isnan(array), np.nan, array) if array.dtype.kind == "f" else array
        hasher.update(np.ascontiguousarray(canonical).data)  # no copy, since the array may be a large memory map
    return hasher.hexdigest()


def _read_envelope(path: Path) -> tuple[Any, dict[str, np.ndarray]]:
    """Return the JSON envelope and the arrays in `path`, without validating them."""
    if path.suffix.lower() == ".json":
        envelope = json.loads(path.read_bytes())
        arrays = {
            name: np.array(stored["values"], _parse_dtype(stored["dtype"])).reshape(stored["shape"])
            for name, stored in envelope["arrays"].items()
        }
        return envelope, arrays
    with safetensors.safe_open(path, "numpy") as file:
        envelope = json.loads(file.metadata()["lens-circuits"])
    return envelope, safetensors.numpy.load_file(path)


def _parse_dtype(name: str) -> np.dtype:
    """Return the NumPy dtype `name`. Raise `ValueError` if it is not numeric, which bounds the memory of a file."""
    dtype = np.dtype(name)
    if dtype.kind not in "biuf":
        raise ValueError(f"dtype is {name!r}, but it must be numeric")
    return dtype
