"""The default examples of `importance`, and the parsing of example files."""

import json

import pandas as pd
import pytest

from circuits import studies
from circuits.studies.examples import read_examples


def test_default_examples_have_100_prompts_and_8_templates_per_function():
    distinct_counts = pd.DataFrame(map(vars, studies.function_examples())).groupby("function").nunique()
    assert len(distinct_counts) == 8
    assert (distinct_counts["prompt"] >= 100).all()
    assert (distinct_counts["group"] >= 8).all()


def test_cogqa_file_expands_subquestions_and_drops_rare_labels(tmp_path):
    steps = [
        {"subquestion": "How many?", "answer": 12, "cognitive_skill": "Math Calculation"},
        {"subquestion": "Which?", "answer": "B", "cognitive_skill": "Decision-making"},
    ]
    records = [{"question": f"Q{index}", "answer": "x", "generated": steps} for index in range(8)]
    records[0]["generated"] = [*steps, {"subquestion": "Why?", "answer": "y", "cognitive_skill": "Rare"}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    with pytest.warns(UserWarning, match=r"'rare' \(1\)"):
        examples = read_examples(tmp_path / "a.json")
    assert len(examples) == 16
    assert examples[0].answer == "12"
    assert examples[1] == studies.Example("Q0\nQ: How many?\nA: 12\nQ: Which?\nA:", "B", "decision-making", "Q0")


def test_missing_answer_error_reports_line_number(tmp_path):
    (tmp_path / "a.csv").write_text("My data\n\nPrompt;Answer;Label\n1 + 1 =;02;Math_Calculation\n;;\nx;;y\n")
    with pytest.raises(ValueError, match="line 6 of a.csv: there is no answer"):
        read_examples(tmp_path / "a.csv")


def test_numeric_answer_to_text_prompt_is_read_as_text():
    frame = pd.DataFrame({"prompt": ["1 + 1 ="], "answer": [2], "function": ["Math_Calculation"]})
    assert read_examples(frame) == [studies.Example("1 + 1 =", "2", "math calculation")]


def test_label_normalization_preserves_signs():
    labels = ["A", "A-", "A+", "-1", "1", "shift -1", "shift 1", "Math_Calculation", "math - calculation."]
    examples = read_examples([("a", "b", label) for label in labels])
    expected = ["a", "a-", "a+", "-1", "1", "shift -1", "shift 1", "math calculation", "math calculation"]
    assert [example.function for example in examples] == expected
