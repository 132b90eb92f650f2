"""Reading tasks from other projects' formats: EAP and auto-circuit files, custom columns, and lists of spans."""

import json

import pandas as pd
import pytest
import tiny
from table_files import read_pair_from_csv, write_and_read_task

import circuits
from circuits import PromptPair, Task

SPAN_FORMATS = {
    "texts": (lambda spans: list(spans.values()), "span2"),
    "pairs": (lambda spans: list(map(list, spans.items())), "subject"),
    "objects": (lambda spans: [{"name": name, "text": text} for name, text in spans.items()], "subject"),
    "mapping": (dict, "subject"),
}
"""For each format, a function that converts `{name: text}` to it, and the resulting name of the subject's position."""


@pytest.fixture(scope="module")
def text_model():
    return tiny.attach_word_tokenizer(tiny.build_model())


def test_eap_ioi_csv_parses_token_id_columns(tmp_path):
    path = tmp_path / "ioi.csv"
    content = ",clean,corrupted,corrupted_hard,correct_idx,incorrect_idx\n7,a b,a c,a d,12,13.0\n"
    assert write_and_read_task(path, content).pairs == (PromptPair("a b", "a c", 12, 13),)
    assert write_and_read_task(path, content, columns={"corrupt": "corrupted_hard"})[0].corrupt == "a d"


@pytest.mark.parametrize("column", ["label", "correct_idx"])
def test_eap_greater_than_csv_expands_year_to_answer_sets(tmp_path, column):
    task = write_and_read_task(tmp_path / "years.csv", f"clean,corrupted,{column}\nfrom 1307 to 13,from 1301 to 13,7\n")
    assert task.metric == "prob_diff"
    assert (task[0].wrong[-1], task[0].answer[0]) == ("07", "08")
    assert len(task[0].answer + task[0].wrong) == 100


def test_auto_circuit_json_parses_prompts_and_positions(tmp_path):
    prompts = [
        {"clean": "a b", "corrupt": "a c", "answers": [" x", " y"], "wrong_answers": [" z"]},
        {"clean": [1, 2], "corrupt": [1, 3], "answers": [4], "wrong_answers": []},
    ]
    content = json.dumps({"word_idxs": {"S": 1}, "seq_labels": ["a", "S"], "prompts": prompts})
    assert write_and_read_task(tmp_path / "auto.json", content).pairs == (
        PromptPair("a b", "a c", [" x", " y"], [" z"], positions={"S": 1}),
        PromptPair([1, 2], [1, 3], [4], positions={"S": 1}),
    )


@pytest.mark.parametrize(
    ("metadata", "second_suffix"),
    [({"word_idxs": {"S": 1, "end": 2}}, ""), ({"seq_labels": list("abc")}, ""), ({}, " w8")],
)
def test_positions_from_different_tokenizer_are_rejected(text_model, tmp_path, metadata, second_suffix):
    prompts = [
        {
            "clean": f"w3 w4 w5 w6{suffix}",
            "corrupt": f"w3 w9 w5 w6{suffix}",
            "answers": ["w10"],
            "wrong_answers": ["w11"],
        }
        for suffix in ("", second_suffix)
    ]
    task = write_and_read_task(tmp_path / "a.json", json.dumps({"prompts": prompts, "word_idxs": {"S": 1}} | metadata))
    assert len(circuits.patch(text_model, task, by_position=[-1])) == 12
    with pytest.raises(ValueError, match="counted with another tokenizer"):
        circuits.patch(text_model, task, by_position=True)


def test_columns_argument_distinguishes_token_ids_from_text(tmp_path):
    assert read_pair_from_csv(tmp_path, {"answer_ids": "clean_answer_idx"}, clean_answer_idx=5335).answer == 5335
    assert read_pair_from_csv(tmp_path, {"answer": "total"}, total=5335).answer == "5335"
    with pytest.raises(ValueError, match="use the key answer_ids"):
        read_pair_from_csv(tmp_path, {"answer": "clean_answer_idx"}, clean_answer_idx=5335)


def test_columns_argument_rejects_unknown_column(tmp_path):
    with pytest.raises(ValueError, match="columns names 'wrnog'"):
        read_pair_from_csv(tmp_path, {"wrong": "wrnog"}, wrong="y")


@pytest.mark.parametrize("table_format", ["records", "jsonl", "csv", "parquet", "flattened"])
def test_columns_argument_resolves_dotted_paths(tmp_path, table_format):
    records = [{"prompt": "a b", "random_counterfactual": {"prompt": "a c"}, "choices": [" x", " y"]}]
    columns = {"clean": "prompt", "corrupt": "random_counterfactual.prompt", "answer": "choices.1"}
    (tmp_path / "a.jsonl").write_text(json.dumps(records[0]))
    pd.DataFrame(records).to_csv(tmp_path / "a.csv")
    pd.DataFrame(records).to_parquet(tmp_path / "a.parquet")
    in_memory_tables = {"records": records, "flattened": pd.json_normalize(records)}
    table = in_memory_tables.get(table_format, tmp_path / f"a.{table_format}")
    assert Task.from_table(table, columns=columns).pairs == (PromptPair("a b", "a c", " y"),)
    with pytest.raises(ValueError, match="columns names 'choices.2', but no row"):
        Task.from_table(table, columns=columns | {"wrong": "choices.2"})


@pytest.mark.parametrize("span_format", SPAN_FORMATS)
def test_prompt_spans_become_named_positions(text_model, tmp_path, span_format):
    format_spans, position_name = SPAN_FORMATS[span_format]
    clean, corrupt = ({"prefix": "w3 ", "subject": subject, "verb": " w8"} for subject in ("w4 w5", "w6 w17"))
    frame = pd.DataFrame([{"clean": format_spans(clean), "corrupt": format_spans(corrupt), "answer": "w9"}])
    task = Task.from_table(frame, metric="logprob")
    assert (task[0].clean, task[0].corrupt) == ("w3 w4 w5 w8", "w3 w6 w17 w8")
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    task.save(tmp_path / "saved.csv")
    assert all(Task.from_file(path).pairs == task.pairs for path in tmp_path.iterdir())
    effects = circuits.patch(text_model, task, "resid", layers=0, by_position=True)
    assert effects[f"r0@{position_name}"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("clean", "corrupt", "message"),
    [
        (["When", "Mary"], ["When", "John"], "joined into 'WhenMary'"),
        (["a", " b"], ["a", " b", " c"], "Give both the same spans"),
        ([["x", "a"], ["x", " b"]], [["x", "a"], ["x", " c"]], "Two spans of one prompt are named 'x'"),
        (["a", " b"], "a c", "Give both prompts as spans"),
    ],
)
def test_inconsistent_spans_are_rejected(clean, corrupt, message):
    with pytest.raises(ValueError, match=f"item 0: .*{message}"):
        Task.from_table([{"clean": clean, "corrupt": corrupt, "answer": "x"}])
