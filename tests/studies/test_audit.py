"""Writing, annotating and reading an audit file."""

import pandas as pd
import pytest
import tiny

from circuits import studies


def test_audit_round_trip_reports_annotator_classifier_agreement(tmp_path):
    descriptions = iter(["described", None] * 6)
    path = tmp_path / "audit.csv"
    maps = studies.vocabulary_maps(tiny.build_model(), describer=lambda mappings: next(descriptions))
    maps.write_audit(path)
    assert "described" not in path.read_text()
    with pytest.raises(ValueError, match="No head .* is annotated yet"):
        maps.read_audit(path)
    with pytest.raises(ValueError, match="may contain annotations"):
        maps.write_audit(path)

    frame = pd.read_csv(path, dtype=str)
    frame.loc[:3, "pattern"] = ["Yes", "no ", "N", "TRUE"]
    frame.to_csv(path, sep=";", index=False)
    assert maps.read_audit(path) == {"a0.h0": "both", "a0.h1": "neither", "a0.h2": "invented", "a0.h3": "missed"}
    with pytest.raises(ValueError, match="not this model's mappings"):
        studies.vocabulary_maps(tiny.build_model(seed=1)).read_audit(path)
