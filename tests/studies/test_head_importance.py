"""Head importance on a model with a planted circuit."""

import numpy as np
import planted
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from circuits import studies
from circuits.studies.head_importance import find_elbow


@pytest.fixture(scope="module")
def model():
    return planted.build_model()


@pytest.mark.parametrize("method", ["probe", "ablation"])
def test_planted_heads_rank_highest(model, method):
    result = studies.importance(model, planted.build_examples(), method=method)
    for function in result.functions:
        assert result.top(function)[0] in planted.HEADS | {planted.NEGATIVE_HEAD}
        assert planted.HEADS & {*result.top(function)}
    assert (result.checks()["masked"] < -1).all()
    if method == "probe":
        assert result.accuracy["probe"] > 0.95
        assert result.accuracy["words"] < 0.8
        assert result.accuracy["shuffled"] == pytest.approx(result.accuracy["chance"], abs=0.15)
        assert result.shuffled.max() < 0.3 * result.scores.max(1).min()


def test_uninformative_labels_emit_chance_level_warning(model):
    examples = [
        (prompt, answer, "ab"[index // 4 % 2]) for index, (prompt, answer, _) in enumerate(planted.build_examples())
    ]
    with pytest.warns(UserWarning, match="AT CHANCE"):
        result = studies.importance(model, examples, method="probe")
    assert "AT CHANCE" in result.plot().layout.title.subtitle.text


@given(st.integers(1, 20), st.integers(21, 200), st.floats(0.1, 1e3), st.randoms())
def test_elbow_equals_count_of_high_scores_in_step_curve(high_count, head_count, scale, rng):
    scores = [scale] * high_count + [scale / 100] * (head_count - high_count + 1)
    rng.shuffle(scores)
    assert find_elbow(np.array(scores)) == high_count


def test_undersized_class_is_rejected_unless_excluded(model):
    examples = [*planted.build_examples(), ([1, 2, 3], 1, "Rare")]
    with pytest.raises(ValueError, match="'rare' has 1 examples, and at least 8"):
        studies.importance(model, examples)
    assert studies.importance(model, examples, functions=["0", "1"], method="ablation").functions == ("0", "1")
    with pytest.raises(ValueError, match="'rare' has 1 distinct prompts"):
        studies.importance(model, [*examples, *examples[-1:] * 9])


def test_scores_are_invariant_to_order_of_alternative_answers():
    text_model = tiny.attach_word_tokenizer(planted.build_model(), list("abcdefgh"), bos=None)
    prompts = [(f"{first} {middle} {last}", first) for first in "ab" for middle in "cdef" for last in "cdef"]
    scores, reversed_scores = (
        studies.importance(text_model, [(prompt, ["g", first][::step], first) for prompt, first in prompts]).scores
        for step in (1, -1)
    )
    assert scores == pytest.approx(reversed_scores, abs=1e-4)
    assert scores.max() > 0.5
