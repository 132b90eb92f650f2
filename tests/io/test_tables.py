"""Reading tables from each file format and in-memory type, and the locations in error messages."""

import gzip
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from table_files import write_and_read_task

import circuits
from circuits import PromptPair, Task

PAIRS = (PromptPair("Then, Ann met", "Then, Bob met", "01", "NA"), PromptPair("a b", "a c", "True", "1.50"))
HEADER = "clean,corrupt,answer,wrong\n"
ROWS = '"Then, Ann met","Then, Bob met",01,NA\na b,a c,True,1.50\n'
RECORDS = [{"clean": pair.clean, "corrupt": pair.corrupt, "answer": pair.answer, "wrong": pair.wrong} for pair in PAIRS]
TEXT_FILES = {
    "plain.csv": HEADER + ROWS,
    "excel.CSV": "\ufeffsep=;\r\nClean;Corrupt;Answer;Wrong;\r\n"
    "Then, Ann met;Then, Bob met;01;NA;\r\n;;;;\r\na b;a c;True;1.50;\r\n",
    "titled.csv": "My prompts,,,\n\n" + HEADER + "\n" + ROWS + "\n\n",
    "tabs.csv": "clean\tcorrupted\tanswer\tWrong Answer\nThen, Ann met\tThen, Bob met\t01\tNA\na b\ta c\tTrue\t1.50",
    "padded.txt": 'clean, corrupt, answer, wrong\n"Then, Ann met", "Then, Bob met", 01, NA\na b, a c, True, 1.50\n',
    "indexed.csv": pd.DataFrame(RECORDS).assign(metric="other").to_csv(),
    "list.json": json.dumps(RECORDS, indent=2),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)) + "\n",
    "lines.json": "\n".join(json.dumps({key.upper(): value for key, value in record.items()}) for record in RECORDS),
}

FRAME = pd.DataFrame({"clean": ["a b", "é c"], "corrupt": ["a c", "é d"], "answer": ["01", "x"], "wrong": ["NA", "7"]})
FRAME_PAIRS = (PromptPair("a b", "a c", "01", "NA"), PromptPair("é c", "é d", "x", "7"))
FRAME_WRITERS = {
    "a.parquet": FRAME.to_parquet,
    "a.xlsx": FRAME.to_excel,
    "titled.xlsx": lambda path: FRAME.assign(wrong=["NA", 7]).to_excel(path, startrow=2, index=False),
    "a.csv.gz": FRAME.to_csv,
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "unicode.txt": lambda path: FRAME.to_csv(path, sep="\t", encoding="utf-16", lineterminator="\r\n", index=False),
    **{
        f"{orient}.json": lambda path, orient=orient: FRAME.to_json(path, orient=orient)
        for orient in ("columns", "index", "split", "table")
    },
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("list"))),
}


@pytest.mark.parametrize("file_name", TEXT_FILES)
def test_csv_dialects_and_json_layouts_parse_to_equal_pairs(tmp_path, file_name):
    task = write_and_read_task(tmp_path / file_name, TEXT_FILES[file_name])
    assert task.pairs == PAIRS
    assert task.metric == "logit_diff"


@pytest.mark.parametrize("file_name", FRAME_WRITERS)
def test_pandas_export_formats_parse_to_equal_pairs(tmp_path, file_name):
    FRAME_WRITERS[file_name](tmp_path / file_name)
    assert Task.from_file(tmp_path / file_name).pairs == FRAME_PAIRS


@pytest.mark.parametrize("table", [FRAME, FRAME.to_dict("records"), FRAME.to_dict("list"), "dataset"], ids=type)
def test_in_memory_tables_parse_to_equal_tasks(table):
    table = datasets.Dataset.from_pandas(FRAME) if isinstance(table, str) else table
    assert Task.from_table(table, metric="logprob") == Task(FRAME_PAIRS, metric="logprob")


def test_data_frame_supports_array_cells_and_missing_values():
    frame = pd.DataFrame({"x": [np.array([1, 2])] * 2, "y": [np.array([1, 3])] * 2, "a": [4, 5], "w": [6, None]})
    task = Task.from_table(frame, columns={"clean_ids": "x", "corrupt_ids": "y", "answer_ids": "a", "wrong_ids": "w"})
    assert task.pairs == (PromptPair([1, 2], [1, 3], 4, 6), PromptPair([1, 2], [1, 3], 5))


def test_integer_in_text_answer_column_is_rejected():
    with pytest.raises(ValueError, match="item 0: The answer 4 could be text or a token id"):
        Task.from_table(FRAME.assign(answer=[4, 5]))


def test_dataset_dict_requires_split_selection():
    with pytest.raises(ValueError, match="splits train. Choose one"):
        Task.from_table(datasets.DatasetDict(train=datasets.Dataset.from_pandas(FRAME)))


def test_concatenated_csv_files_ignore_repeated_header_and_byte_order_mark(tmp_path):
    task = write_and_read_task(tmp_path / "a.csv", "clean,corrupt,answer\na,b,c\n".encode("utf-8-sig") * 2)
    assert task.pairs == (PromptPair("a", "b", "c"),) * 2


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", HEADER, "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.csv", "question,answer\na,b\n", "no header with the columns clean, corrupt"),
        ("a.csv", HEADER + ROWS + "Then, Ann,Then, Bob,x,y\n", "line 4 of a.csv: there are 6 cells"),
        ("a.csv", HEADER + '"two\nlines",b,c,d\n\na,b,,d\n', "line 5 of a.csv: There is no answer"),
        ("a.csv", HEADER + '"open,b,c,d\na,b,c,d\n', "line 2 of a.csv"),
        ("a.csv", "clean,corrupt,answer,Answer\na,b,c,d\n", "occurs twice"),
        ("a.csv", "clean,corrupt,answers\na,b,[5335]\n", "line 2 .* text or token ids"),
        ("a.csv", "clean,corrupt,correct_idx\na,b,Mary\n", "line 2 .* must be a token id"),
        ("a.csv", (HEADER + "é,b,c,d").encode("cp1252"), "not UTF-8"),
        ("a.jsonl", json.dumps(RECORDS[0]) + '\n{"clean": "a",\n', "line 3 of a.jsonl: this is not valid JSON"),
        (
            "a.jsonl",
            json.dumps(RECORDS[0]) + '\n{"clean": "a", "corrupt": "b", "answer": 7}',
            "line 2 .* text or a token id",
        ),
        ("a.json", json.dumps([RECORDS[0], {"clean": "a"}], indent=1), r"item 2 \(line 8\)"),
        ("a.json", json.dumps({"lens_circuits_format": 99, "pairs": RECORDS}), "Upgrade"),
    ],
)
def test_malformed_table_error_includes_description_and_line_number(tmp_path, file_name, content, message):
    with pytest.raises(ValueError, match=message):
        write_and_read_task(tmp_path / file_name, content)


def test_tokenization_error_reports_line_number(tmp_path, gpt2):
    task = write_and_read_task(tmp_path / "a.csv", HEADER + ROWS + "a b c,a b,x,y\n")
    with pytest.raises(ValueError, match="line 4 of a.csv: the clean prompt has"):
        circuits.patch(gpt2, task)


@pytest.mark.parametrize("file_name", ["a.json", "a.csv.gz", "a.parquet", "a.xlsx"])
def test_corrupted_table_file_is_rejected(tmp_path, file_name):
    truncated_gzip = gzip.compress(FRAME.to_csv().encode())[:-9]
    content = b"[" * 2000 + b"]" * 2000 if file_name == "a.json" else truncated_gzip
    with pytest.raises(ValueError, match=file_name):
        write_and_read_task(tmp_path / file_name, content)
