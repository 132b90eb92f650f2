"""Tests `compare` with the mask protocol and the patching protocol."""

from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch

import circuits
from circuits import Circuit, PromptPair
from circuits.comparison.protocols import ComparisonProtocol
from circuits.discovery import mask_learner, ranking_methods
from circuits.discovery.minibatches import draw_minibatches
from circuits.loading import build_bridge


@pytest.fixture(autouse=True)
def short_learning_schedule(monkeypatch):
    monkeypatch.setattr(ranking_methods, "HEAD_STEPS", 10)


@pytest.fixture(scope="module")
def tiny_model(get_model_and_reference):
    return get_model_and_reference()[0]


@pytest.fixture(scope="module")
def identical_models():
    return {"a": planted.build_model(), "b": planted.build_model()}


@pytest.fixture(scope="module")
def doubled_and_single_models():
    """Two planted models, the first with twice as many circuit heads as the second."""
    return {"doubled": planted.build_model(doubled=True), "single": planted.build_model()}


def build_solvable_task(model, pair_count):
    """Return random pairs whose answers have high logits on the clean prompt and low logits on the corrupt prompt."""
    task = tiny.build_task(pair_count)
    pairs = []
    for pair in task:
        logits = 2 * model(torch.tensor([pair.clean]))[0, -1] - model(torch.tensor([pair.corrupt]))[0, -1]
        pairs.append(PromptPair(pair.clean, pair.corrupt, logits.argmax(), logits.argmin()))
    return task.replace(pairs=pairs)


def test_compare_recovers_planted_size_ratio(doubled_and_single_models):
    comparison = circuits.compare(doubled_and_single_models, planted.build_task(24))
    frame = comparison.to_frame()
    assert frame["size"].tolist() == pytest.approx([4, 2])
    assert frame.iloc[1][["multiplier", "low", "high"]].tolist() == pytest.approx([2, 2, 2])
    assert "fewer heads are needed" in repr(comparison)


def test_mask_protocol_circuit_sizes_match_separate_evaluations(tiny_model):
    gated_model = circuits.add_gates(tiny_model, gate="ramp", bias=5.0)
    task = build_solvable_task(tiny_model, 24)
    comparison = circuits.compare({"a": tiny_model, "b": gated_model}, task)
    splits = comparison.panels[0].splits["b"]
    assert sorted(np.concatenate(splits.scored)) == sorted([*range(24)] * 2)
    sizes = []
    for curve, pair_indices in zip(splits.curves, splits.scored, strict=True):
        subtask = task.select(pair_indices)
        expected = [circuits.evaluate(gated_model, subtask, Circuit(curve.order[:size])).error for size in curve.sizes]
        np.testing.assert_allclose(curve.errors, expected, atol=1e-4)
        sizes += [curve.size_at_error(error) for error in (0.1, 0.15, 0.2, 0.25, 0.3)]
    baseline_row, row = comparison.to_frame().to_dict("records")
    assert row["size"] == pytest.approx(np.exp(np.log(sizes).mean()))
    assert row["multiplier"] == pytest.approx(baseline_row["size"] / row["size"])
    assert row["low"] < row["multiplier"] < row["high"]


def test_ranking_is_independent_of_evaluation_pairs(tiny_model, monkeypatch):
    bipartitions = [(list(range(0, 16, 2)), list(range(1, 16, 2)))]  # the default split depends on the pairs' content
    monkeypatch.setattr(ComparisonProtocol, "split_task", lambda *_: bipartitions)
    models = {"a": tiny_model, "b": tiny_model}
    task = build_solvable_task(tiny_model, 16)
    original = circuits.compare(models, task, splits=2).panels[0].splits["a"]
    evaluation_indices = set(original.scored[0].tolist())
    replacements = build_solvable_task(tiny_model, 32).pairs[16:]
    pairs = [replacements[index] if index in evaluation_indices else pair for index, pair in enumerate(task)]
    modified = circuits.compare(models, task.replace(pairs=pairs), splits=2).panels[0].splits["a"]
    assert modified.curves[0].order == original.curves[0].order
    assert modified.curves[1].order != original.curves[1].order


def test_size_ratio_is_invariant_to_head_permutation(get_model_and_reference):
    hf_model = tiny.build_hugging_face_model("llama")
    permutation = torch.tensor([3, 2, 0, 1])
    for block in hf_model.model.layers:
        attention = block.self_attn
        attention.q_proj.weight.data = attention.q_proj.weight.view(4, 6, 24)[permutation].flatten(0, 1)
        attention.o_proj.weight.data = attention.o_proj.weight.view(24, 4, 6)[:, permutation].flatten(1)
        for projection in (attention.k_proj, attention.v_proj):
            projection.weight.data = projection.weight.view(2, 6, 24).flip(0).flatten(0, 1)
    model = get_model_and_reference("llama")[0]
    comparison = circuits.compare({"a": model, "b": build_bridge(hf_model, "permuted")}, build_solvable_task(model, 24))
    assert comparison.to_frame()["multiplier"].iloc[1] == pytest.approx(1, abs=0.02)
    assert "no difference was found" in comparison.headline()[0]


def test_compare_with_single_model_compares_tasks():
    tasks = [planted.build_task(16), planted.build_task(16, seed=1).replace(name="second")]
    comparison = circuits.compare(planted.build_model(), tasks, splits=2)
    assert comparison.to_frame().loc["second", "planted"][["size", "multiplier", "shared"]].tolist() == [2, 1, 2]
    assert len(comparison.plot().data)
    assert "second against repeat: no difference was found" in repr(comparison)


def test_compare_loads_checkpoint_directories_in_order(tmp_path):
    directories = [tmp_path / name for name in "abc"]
    for directory, is_doubled in zip(directories, (True, True, False), strict=True):
        planted.build_huggingface_model(doubled=is_doubled).save_pretrained(directory)
    comparison = circuits.compare(directories, planted.build_task(16), splits=2)
    assert list(comparison.plot_series().data[0].y) == pytest.approx([1, 1, 2])


@pytest.mark.slow
def test_mask_protocol_recovers_planted_edge_count(doubled_and_single_models, monkeypatch):
    """The schedule is shortened as for heads. tests/discovery/test_ranking_methods.py runs the full schedule."""

    def draw_fewer_minibatches(pairs, pools, row_count, step_count, rng):
        return draw_minibatches(pairs, pools, row_count, step_count // 4, rng)

    monkeypatch.setattr(mask_learner, "draw_minibatches", draw_fewer_minibatches)
    comparison = circuits.compare(doubled_and_single_models, planted.build_task(8), level="edge", splits=2)
    assert comparison.to_frame()["size_at_0.1"].iloc[1] == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "mask", "ranking": "prompt"}, 'require method="patching"'),
        ({"splits": 3}, "even"),
        ({"method": "eap"}, "method is"),
    ],
)
def test_compare_rejects_invalid_settings(identical_models, settings, message):
    with pytest.raises(ValueError, match=message):
        circuits.compare(identical_models, planted.build_task(16), **settings)


def test_patching_protocol_ratio_matches_separate_curves(tiny_model):
    task = build_solvable_task(tiny_model, 64)
    models = {"a": tiny_model, "b": circuits.add_gates(tiny_model, gate="weight", bias=3.0)}
    frame = circuits.compare(models, task, method="patching").to_frame()
    ranking_task, evaluation_task = task.split((1, 1))
    expected_sizes = [
        circuits.explained_effect(model, evaluation_task, circuits.patch(model, ranking_task)).size_at(0.9)
        for model in models.values()
    ]
    row = frame.loc["task", "b"]
    assert frame["size"].tolist() == expected_sizes
    assert row["low"] <= row["multiplier"] == expected_sizes[0] / expected_sizes[1] <= row["high"]


def test_patching_protocol_interval_includes_variance_between_splits(identical_models):
    comparison = circuits.compare(identical_models, planted.build_task(16), method="patching")
    assert comparison.to_frame()["high"].iloc[1] == 1
    (panel,) = comparison.panels
    second_curve = panel.splits["b"].curves[1]
    second_curve.scores[second_curve.sizes < 6] = second_curve.empty  # simulates a worse ranking on one split
    assert replace(panel).multiplier("b")[2] > 3


@pytest.mark.parametrize("level", ["head", "edge"])
@pytest.mark.parametrize("ranking", ["task", "prompt"])
def test_identical_models_have_unit_size_ratio(identical_models, level, ranking):
    task = planted.build_task(16)
    comparison = circuits.compare(identical_models, task, level=level, ranking=ranking, method="patching")
    row = comparison.to_frame().loc["repeat", "b"]
    assert row[["size", "multiplier", "low", "high"]].tolist() == [2 if level == "head" else 3, 1, 1, 1]
    assert ("in-sample" in repr(comparison)) == (ranking == "prompt")


@pytest.mark.parametrize(("opposition", "note"), [(0.6, "keeps only 42% of the gap"), (2.0, "cannot do the task")])
def test_size_ratio_is_nan_for_model_with_degraded_gap(opposition, note):
    models = {"a": planted.build_model(), "b": planted.build_model(opposition)}
    comparison = circuits.compare(models, planted.build_task(16))
    row = comparison.to_frame().loc["repeat", "b"]
    assert np.isnan(row["multiplier"])
    assert note in row["note"]
    assert note in comparison.plot().to_json()


def test_compare_excludes_rehearsed_templates():
    dense_model = planted.build_model()
    task = planted.build_task(64)
    token_ids = torch.randint(8, (48, 6), generator=torch.Generator().manual_seed(0))
    sparse_model = circuits.sparsify(dense_model, token_ids, rehearse=task, steps=4, gate=None, learning_rate=1e-5)
    models = {"dense": dense_model, "sparse": sparse_model}
    rehearsed_task, unseen_task = task.split((1, 1))
    comparison = circuits.compare(models, task)
    assert "sparse (rehearsed)" in comparison.plot().to_json()
    assert "sparse rehearsed repeat" in repr(comparison)
    assert len(comparison.panels[0].summaries["dense"].clean) == len(unseen_task)
    with pytest.raises(ValueError, match="rehearsed every template"):
        circuits.compare(models, rehearsed_task)
