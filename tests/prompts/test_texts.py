"""Tests unpaired tasks from texts, tables and files, and the storage of their metrics."""

import pandas as pd
import pytest
import torch

from circuits import ActivationMetric, AttentionMetric, PromptPair, Task
from circuits.prompts.encoding import encode_task
from circuits.prompts.position_inference import derive_used_positions

TEXTS = ["w3 w4, w5", 'w6 "w7"']


@pytest.mark.parametrize(
    ("arguments", "metric"),
    [({}, "text_logprob"), ({"answers": ["a", "b"]}, "logprob"), ({"answers": [3, 4], "wrong": [5, 6]}, "logit_diff")],
)
def test_default_metric_depends_on_answer_arguments(arguments, metric):
    task = Task.from_texts(TEXTS, **arguments)
    assert (task.metric, task.is_paired, task[0].corrupt) == (metric, False, None)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("one text", ["one text"]),
        (pd.Series(TEXTS), TEXTS),
        (iter(TEXTS), TEXTS),
        (torch.tensor([[3, 4], [5, 6]]), [(3, 4), (5, 6)]),
        ([3, 4], [(3, 4)]),
    ],
)
def test_texts_accept_common_containers(texts, expected):
    assert [pair.clean for pair in Task.from_texts(texts)] == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Task.from_texts([]), "texts is empty"),
        (lambda: Task.from_texts(["a", ""]), "Text 1 is ''"),
        (lambda: Task.from_texts([" \n"]), "empty or blank"),
        (lambda: Task.from_texts(["a", None]), "In text 1"),
        (lambda: Task.from_texts(TEXTS, answers=["a"]), "answers has 1 entries"),
        (lambda: Task.from_texts(TEXTS, wrong=["a", "b"]), "The answer is None"),
        (lambda: Task.from_texts(pd.DataFrame({"text": TEXTS})), "Task.from_table"),
        (lambda: Task([PromptPair("a", "b", "c"), PromptPair("a", None, "c")]), "In pair 1: there is no corrupt"),
        (lambda: Task.from_table([{"clean": "a", "corrupted_hard": "b", "answer": "c"}]), "named corrupted_hard"),
        (lambda: Task.from_table([{"clean": "a", "answer": "b"}, {"clean": "c"}]), "item 1: There is no answer"),
        (lambda: AttentionMetric("m0", "end", 0), "cannot be a metric's head"),
        (lambda: AttentionMetric("a0.h0", None, 0), "query is None"),
        (lambda: ActivationMetric("r1"), "Pass direction"),
        (lambda: ActivationMetric("m0.n1", [1.0]), "Omit direction"),
        (lambda: ActivationMetric("r1", [0.0, 0.0]), "not zero"),
        (lambda: ActivationMetric("r1", torch.ones(2, 2)), "one axis"),
    ],
)
def test_invalid_input_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
@pytest.mark.parametrize("column", ["text", "prompt", "clean"])
def test_table_without_corrupt_column_is_unpaired(tmp_path, suffix, column):
    frame = pd.DataFrame({column: TEXTS, "answer": ["a", "b"]})
    path = tmp_path / f"texts{suffix}"
    writers = {
        ".csv": lambda: frame.to_csv(path, index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(path),
    }
    writers[suffix]()
    assert (
        Task.from_file(path)
        == Task.from_table(frame, name="texts")
        == Task.from_texts(TEXTS, answers=["a", "b"], name="texts")
    )


def test_text_file_has_one_text_per_line(tmp_path):
    path = tmp_path / "lines.txt"
    path.write_bytes(b"Text, as a first word\r\n\r\n[1, 2] \t\nfirst, text, last")
    assert [pair.clean for pair in Task.from_file(path)] == ["Text, as a first word", "[1, 2]", "first, text, last"]


def test_unused_columns_are_reported():
    with pytest.warns(UserWarning, match="became labels: target"):
        assert Task.from_table([{"text": "a b", "target": "c"}]).metric == "text_logprob"


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl", ".xlsx"])
def test_task_metric_round_trips_through_serialization(tmp_path, suffix):
    tasks = [
        Task.from_texts(TEXTS),
        Task.from_texts(TEXTS, answers=["a", "b"], metric="kl"),
        Task.from_texts(
            TEXTS, metric=ActivationMetric("r1@0", torch.randn(5, generator=torch.Generator().manual_seed(0)))
        ),
        Task([PromptPair("a b", "a c")], metric=AttentionMetric("1.2", "end", 0)),
    ]
    for task in tasks:
        task.save(tmp_path / f"task{suffix}")
        assert Task.from_file(tmp_path / f"task{suffix}") == task


def test_answer_position_is_derived_only_if_each_paired_prompt_contains_the_answer(tiny_model):
    def locate_answer(pair):
        task = derive_used_positions(tiny_model, Task([pair]), ["answer"])
        return list(encode_task(tiny_model, task)[0].locate_position("answer"))

    assert locate_answer(PromptPair([5, 6, 7, 8], [4, 6, 7, 8], 6)) == [1]
    assert locate_answer(PromptPair([5, 6, 7, 8], [4, 6, 7, 8], [[9, 10]])) == [3, 4]
    assert locate_answer(PromptPair([5, 6, 7, 8], None, 6)) == [3]


def test_text_without_answers_preserves_trailing_space(gpt2):
    (pair,) = encode_task(gpt2, Task.from_texts("The end "))
    assert gpt2.tokenizer.decode(pair.clean[1:]) == "The end "
