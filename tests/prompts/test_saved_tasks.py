"""Tests that a saved task is restored exactly or rejected after truncation, concatenation or a pandas round trip."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from repository_paths import SAVED_DIRECTORY
from text_models import build_capital_chat

from circuits import PromptPair, Task

PAIRS = [PromptPair("a b", "a c", "Paris", "Rome"), PromptPair("é d", "é e", "London", "Berlin")]
CONVERTIBLE_TEXTS = [
    "-5",
    "7",
    "05",
    " 7",
    "2.50",
    "4.0",
    "1e3",
    "NA",
    "None",
    "True",
    "50%",
    "=a",
    "'=a",
    "'-5",
    '["a"]',
]
PANDAS_WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl"])
def test_truncation_at_any_byte_is_rejected(tmp_path, suffix):
    path = tmp_path / f"task.{suffix}"
    Task(PAIRS, metric="logprob").save(path)
    content = path.read_bytes()
    for byte_count in range(len(content) - 1):  # only the final newline is redundant
        path.write_bytes(content[:byte_count])
        with pytest.raises(ValueError, match=f"task.{suffix}"):
            Task.from_file(path)


def test_truncated_format_1_csv_is_rejected(tmp_path):
    content = (SAVED_DIRECTORY / "1-tasks" / "task.csv").read_bytes()
    (tmp_path / "task.csv").write_bytes(content[: content.rindex(b"nan") + 2])
    with pytest.raises(ValueError, match="line 4 of task.csv: the row lacks lens_circuits_format"):
        Task.from_file(tmp_path / "task.csv")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("settings", [{"metric": "kl"}, {"bos": False}, {"chat": True}, {"align_end": True}], ids=str)
@pytest.mark.parametrize("order", [1, -1])
def test_concatenated_tasks_with_different_settings_are_rejected(tmp_path, suffix, settings, order):
    path = tmp_path / f"task.{suffix}"
    contents = []
    for task in (Task(PAIRS), Task(PAIRS, **settings))[::order]:
        task.save(path)
        contents.append(path.read_bytes())
    path.write_bytes(b"".join(contents))
    with pytest.raises(ValueError, match=f"line [34] of task.{suffix}"):
        Task.from_file(path)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_concatenated_tasks_with_equal_settings_are_accepted(tmp_path, suffix):
    path = tmp_path / f"task.{suffix}"
    Task(PAIRS, metric="kl").save(path)
    path.write_bytes(path.read_bytes() * 2)
    assert Task.from_file(path) == Task(PAIRS * 2, metric="kl")


def test_filtered_rows_are_accepted(tmp_path):
    Task(PAIRS).save(tmp_path / "task.csv")
    frame = pd.read_csv(tmp_path / "task.csv")
    frame.tail(1).to_csv(tmp_path / "task.csv")
    assert Task.from_file(tmp_path / "task.csv") == Task(PAIRS[1:])
    assert Task.from_table(frame.head(1)) == Task(PAIRS[:1])


@pytest.mark.parametrize("text", CONVERTIBLE_TEXTS)
def test_text_subject_to_type_coercion_round_trips_through_pandas(tmp_path, text):
    task = Task([PromptPair(text, "a", text, template=text), PromptPair(text, "b", text, "9")], name=text, bos=False)
    task.save(tmp_path / "task.csv")
    frame = pd.read_csv(tmp_path / "task.csv")
    loaded_task = Task.from_table(frame)
    assert loaded_task == task
    assert loaded_task[0].answer == text
    for suffix, write_frame in PANDAS_WRITERS.items():
        write_frame(frame, tmp_path / f"copy.{suffix}")
        assert Task.from_file(tmp_path / f"copy.{suffix}") == task


@given(st.lists(st.text(st.sampled_from("-+. 01eE'=NA[]\""), min_size=1, max_size=4), min_size=1, max_size=2))
def test_generated_answers_round_trip_through_pandas(tmp_path_factory, answers):
    task = Task([PromptPair("a", "b", answer) for answer in answers])
    path = tmp_path_factory.mktemp("t") / "task.csv"
    task.save(path)
    assert Task.from_table(pd.read_csv(path)) == task


def test_format_2_table_unescapes_text_and_rejects_parsed_numbers():
    row = {"clean": "'=a", "corrupt": "b", "lens_circuits_format": 2}
    assert Task.from_table([row | {"answer": "'-5"}])[0] == PromptPair("=a", "b", "-5")
    with pytest.raises(ValueError, match="answer is the number 5, but it was saved as text"):
        Task.from_table([row | {"answer": 5}])


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet", "xlsx"])
def test_all_settings_round_trip_through_each_format(tmp_path, suffix):
    settings = {
        "insert_space": False,
        "chat_template_kwargs": {"enable_thinking": False, "tools": None},
        "chat_date": "2025-03-04",
        "held_out_templates": True,
        "notes": ("Dropped 2 of 4 pairs.",),
        "published": {"mover": ["a0.h1"]},
        "published_on": ("gpt2",),
        "fitted_lengths": (2,),
    }
    pair = PromptPair("a b", "a c d", "x", positions={"noun": 1}, corrupt_positions={"noun": (1, 3)}, labels={"k": "v"})
    Task([pair], **settings).save(tmp_path / f"task.{suffix}")
    task = Task.from_file(tmp_path / f"task.{suffix}")
    assert {name: getattr(task, name) for name in settings} == settings
    assert task[0] == pair and task[0].labels == {"k": "v"}


@pytest.mark.parametrize("rules", ['{"names": 3}', '{"names": [1], "is_derived": true, "layouts": []}', "[]"])
def test_malformed_position_rules_are_rejected(rules):
    row = {"clean": "a b", "corrupt": "a c", "answer": "x", "position_rules": rules, "lens_circuits_format": 3}
    with pytest.raises(ValueError, match="position_rules is .* Remove that column"):
        Task.from_table([row])


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl", ".parquet", ".xlsx"])
def test_chats_and_labels_round_trip_through_each_format(suffix, tmp_path):
    pair = PromptPair(
        build_capital_chat("Peru"),
        build_capital_chat("Chad"),
        "4",
        "a",
        positions={"A": (2, 1, 2)},
        labels={"clean": "01"},
    )
    Task([pair]).save(tmp_path / f"task{suffix}")
    loaded_pair = Task.from_file(tmp_path / f"task{suffix}")[0]
    assert loaded_pair == pair
    assert loaded_pair.labels == {"clean": "01"}
