"""Atomic writes, and validation of bundles when they are read."""

import errno
import json
import os

import numpy as np
import planted
import pytest

import circuits
from circuits.io import storage


@pytest.fixture(scope="module")
def effects():
    return circuits.patch(planted.build_model(), planted.build_task(4))


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_truncated_or_modified_file_is_rejected(effects, tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    effects.save(path)
    content = path.read_bytes()
    for corrupted_content in (content[: len(content) // 2], b"", content.replace(b"denoise", b"nonoise")):
        path.write_bytes(corrupted_content)
        with pytest.raises(ValueError, match="is damaged"):
            circuits.load(path)


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_newer_format_version_is_rejected(effects, tmp_path, monkeypatch, suffix):
    path = tmp_path / f"a{suffix}"
    with monkeypatch.context() as patcher:
        patcher.setattr(storage, "FORMAT_VERSION", 99)
        effects.save(path)
    with pytest.raises(ValueError, match="version 99. Upgrade"):
        circuits.load(path)


def test_non_numeric_dtype_is_rejected(effects, tmp_path):
    path = tmp_path / "a.json"
    effects.save(path)
    envelope = json.loads(path.read_text())
    next(iter(envelope["arrays"].values()))["dtype"] = "U100000"
    path.write_text(json.dumps(envelope))
    with pytest.raises(ValueError, match="dtype is 'U100000', but it must be numeric"):
        circuits.load(path)


def test_failed_write_preserves_existing_file(effects, tmp_path, monkeypatch):
    path = tmp_path / "effects"
    effects.save(path)

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space left on device. Nothing was replaced"):
        effects.select([0, 1]).save(path)
    assert np.array_equal(circuits.load(path).per_prompt, effects.per_prompt)
    assert list(tmp_path.iterdir()) == [path]
