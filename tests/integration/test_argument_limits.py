"""Public functions reject an excessive count before they allocate memory for it."""

import planted
import pytest
import tiny

import circuits
from circuits import studies


@pytest.fixture(scope="module")
def model():
    return planted.build_model()


@pytest.mark.parametrize(
    ("function_name", "arguments"),
    [
        ("attribute", {"steps": 10**8}),
        ("attribute", {"by_position": range(10**12)}),
        ("find_circuit", {"stability": 10**9}),
        ("find_circuit", {"layers": range(10**12)}),
        ("completeness", {"circuit": ["0.1"], "subsets": 10**9}),
        ("evaluate", {"circuit": ["0.1"], "layers": range(10**12)}),
    ],
)
def test_count_above_limit_is_rejected(model, function_name, arguments):
    with pytest.raises(ValueError, match=f"{list(arguments)[-1]} (is|has more than) [0-9,]+"):
        getattr(circuits, function_name)(model, planted.build_task(24), **arguments)


def test_split_and_size_counts_above_limit_are_rejected(model):
    task = planted.build_task(8)
    with pytest.raises(ValueError, match="splits is 1,000,000,000, but it must be at most 100"):
        circuits.compare({"a": model, "b": model}, task, splits=10**9)
    with pytest.raises(ValueError, match="sizes has more than"):
        circuits.explained_effect(model, task, circuits.patch(model, task), sizes=range(10**12))
    with pytest.raises(ValueError, match="shares has 1,000,000,000 values"):
        task.split(range(1, 10**9 + 1))


def test_filler_and_function_counts_above_limit_are_rejected():
    text_model = tiny.attach_word_tokenizer(tiny.build_model())
    with pytest.raises(ValueError, match="count is 10,000,000,000,000, but it must be at most"):
        studies.attention_profile(text_model, ("w3", "w4"), filler="w9", count=10**13)
    with pytest.raises(ValueError, match="1,001 functions, and the limit is 1,000"):
        studies.importance(text_model, [("w3", "w4", index) for index in range(1001)])
