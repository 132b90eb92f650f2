"""Saving and loading of each result type."""

import pandas as pd
import pytest

import circuits
from circuits.io.storage import compute_digest, read_bundle, write_bundle


@pytest.mark.slow
def test_all_result_types_round_trip_through_both_formats(results, tmp_path):
    for name, result in results.items():
        expected_frame = result.to_frame()
        expected_text = repr(result)
        digests = set()
        for suffix in (".json", ".safetensors"):
            result.save(tmp_path / f"{name}{suffix}")
            digests.add(compute_digest(*read_bundle(tmp_path / f"{name}{suffix}", "result")))
            loaded = circuits.load(tmp_path / f"{name}{suffix}")
            assert type(loaded) is type(result)
            pd.testing.assert_frame_equal(loaded.to_frame(), expected_frame)
            assert repr(loaded) == expected_text
        # Both formats decode to identical data, so one comparison of the figures covers both.
        assert len(digests) == 1
        assert loaded.plot().to_json() == result.plot().to_json()


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"type": "ModelDimensions", "fields": {}}, "unknown class ModelDimensions"),
        ({"type": "DepthChart", "fields": {"colour": "red"}}, "unknown field DepthChart.colour"),
    ],
)
def test_unknown_class_or_field_is_rejected(tmp_path, header, message):
    write_bundle(tmp_path / "a.json", "result", header, {})
    with pytest.raises(ValueError, match=message):
        circuits.load(tmp_path / "a.json")
