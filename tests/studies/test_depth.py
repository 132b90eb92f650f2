"""Counts of head categories by depth."""

import planted
import tiny

import circuits
from circuits import studies


def test_layer_bins_are_half_open():
    chart = studies.by_depth(tiny.build_toy_model(n_layers=6), {"1.0": "a", (2, 0): "a", "L2H1": "b", "5.0": "a"})
    assert chart.to_frame().to_dict("list") == {"a": [1, 1, 0, 1], "b": [0, 1, 0, 0]}
    assert list(chart.to_frame().index) == ["[0, 2)", "[2, 3)", "[3, 5)", "[5, 6)"]
    assert chart.plot().data[0].text == ("100%", "50%", "", "100%")


def test_rest_argument_labels_heads_outside_compared_circuits():
    model = planted.build_model()
    comparison = circuits.compare({"a": model, "b": model}, planted.build_task(24), method="patching", splits=2)
    counts = studies.by_depth(model, comparison.shared(), rest="neither").to_frame()
    assert counts.sum().to_dict() == {"neither": 6, "all": 2}
