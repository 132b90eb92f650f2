"""Tests the grouping of results by label and template, and the component columns of their data frames."""

import pandas as pd
import pytest
import tiny

import circuits


@pytest.mark.parametrize(
    "compute_result",
    [
        circuits.patch,
        circuits.logit_lens,
        circuits.logit_attribution,
        circuits.activations,
        lambda model, task: circuits.patch_paths(model, task, "logits"),
        lambda model, task: circuits.evaluate(model, task, ["0.1", "2.2"]),
        lambda model, task: circuits.intervene(
            model, task, [{"m1": "zero"}, {"r1": lambda activation, _: 2 * activation}]
        ),
    ],
)
def test_label_group_equals_result_on_pair_subset(tiny_model, compute_result):
    task = tiny.orient_pairs(tiny_model, tiny.build_task(12))
    task = task.replace(pairs=[pair.replace(labels={"odd": index % 2}) for index, pair in enumerate(task)])
    actual = compute_result(tiny_model, task).by("odd").loc["1"].drop(columns="pairs")
    expected = compute_result(tiny_model, task[1::2]).to_group_frame()
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4, check_names=False, check_dtype=False)


def test_per_pair_results_group_by_template(results):
    for name in ("summary", "heads", "edges", "curve", "head_circuit", "trace", "mib", "completeness"):
        assert results[name].by()["pairs"].groupby(level=0).first().sum() in (results[name].provenance.n_pairs, 24)
    with pytest.raises(ValueError, match="no label 'colour'. Use one of template"):
        results["heads"].by("colour")
    with pytest.raises(ValueError, match="cannot be split"):
        results["sparsity"].by()


def test_circuit_frame_has_layer_head_and_position_columns():
    frame = circuits.Circuit(["a5.h11->a8.h6<v>@S1+1", "input->m3"]).to_frame().astype(object).fillna("-")
    assert frame.drop(columns="level").to_dict("list") == {
        "layer": ["-", 5],
        "head": ["-", 11],
        "position": ["-", "S1+1"],
        "reader_layer": [3, 8],
        "reader_head": ["-", 6],
    }
    link = circuits.Circuit(["a9.h9@end<-IO"]).to_frame().iloc[0]
    assert link[["layer", "head", "position", "key"]].tolist() == [9, 9, "end", "IO"]
