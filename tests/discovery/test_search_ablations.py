"""Tests searches under ablations other than the corrupt prompts."""

import planted
import pytest

import circuits
from circuits.discovery import mask_learner
from circuits.discovery.minibatches import draw_minibatches


@pytest.fixture(autouse=True)
def short_learning_schedule(monkeypatch):
    def draw_fewer_minibatches(pairs, pools, row_count, step_count, rng):
        return draw_minibatches(pairs, pools, row_count, 6, rng)

    monkeypatch.setattr(mask_learner, "draw_minibatches", draw_fewer_minibatches)


@pytest.mark.parametrize(("ablation", "expected_names"), [(None, {"a1.h2"}), ("resample", planted.HEADS)])
def test_search_without_corrupt_prompts_does_not_depend_on_other_seeds(
    planted_model, planted_task, ablation, expected_names
):
    """Corpus-mean ablation skips the first token, where a0.h1 has already written the answer."""
    task = planted_task.replace(pairs=[pair.replace(corrupt=None) for pair in planted_task])
    expected = circuits.find_circuit(planted_model, task, ablation=ablation)
    actual = circuits.find_circuit(planted_model, task, ablation=ablation, stability=2)
    assert set(actual.names) == expected_names
    assert circuits.evaluate(planted_model, task, actual).explained > 0.9
    assert actual.ablation == (ablation or "corpus_mean")
    assert actual.evidence.curve.order == expected.evidence.curve.order


@pytest.mark.parametrize("search", [circuits.find_circuit, circuits.learn_ranking])
def test_zero_ablation_needs_no_clean_to_corrupt_gap(planted_model, planted_task, search):
    pairs = [pair.replace(corrupt=[*pair.clean[:-1], (pair.clean[-1] + 1) % 8]) for pair in planted_task]
    task = planted_task.replace(pairs=pairs)
    with pytest.raises(ValueError, match="not significantly different|same mean metric"):
        search(planted_model, task)
    assert set(search(planted_model, task, ablation="zero").names[:2]) == planted.HEADS


def test_search_warns_if_ablation_gap_is_within_sampling_error(planted_model, planted_task):
    pairs = [pair.replace(answer=pair.wrong, wrong=pair.answer) for pair in planted_task[:9]]
    task = planted_task.replace(pairs=[*pairs, *planted_task[9:20]])
    with pytest.warns(UserWarning, match="may fit noise"):
        circuits.learn_ranking(planted_model, task, ablation="zero")
