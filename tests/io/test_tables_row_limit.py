"""A table that exceeds the row limit is rejected before any `Row` is constructed."""

import itertools

import pandas as pd
import pytest
import tiny

from circuits import Task, studies
from circuits.io.rows import Row

RECORD = {"clean": "a", "corrupt": "b", "answer": "c"}
ROW_COUNT = 1_000_001
FILE_WRITERS = {
    "a.csv": lambda path: path.write_text("clean,corrupt,answer\n" + "a,b,c\n" * ROW_COUNT),
    "a.jsonl": lambda path: path.write_text('{"clean":"a"}\n' * (ROW_COUNT + 1)),
    "a.json": lambda path: path.write_text('{"pairs":[' + ",".join(['{"clean":"a"}'] * ROW_COUNT) + "]}"),
    "a.parquet": lambda path: pd.DataFrame(RECORD, range(ROW_COUNT)).to_parquet(path),
}


@pytest.fixture(autouse=True)
def failing_row_constructor(monkeypatch):
    monkeypatch.setattr(Row, "__init__", lambda *_: pytest.fail("A Row was constructed before the row count check."))


@pytest.mark.parametrize("file_name", FILE_WRITERS)
def test_file_exceeding_row_limit_is_rejected(tmp_path, file_name):
    FILE_WRITERS[file_name](tmp_path / file_name)
    with pytest.raises(ValueError, match=f"more than 1,000,000 rows in {file_name}"):
        Task.from_file(tmp_path / file_name)


@pytest.mark.parametrize(
    "create_table",
    [
        lambda: pd.DataFrame(RECORD, range(ROW_COUNT)),
        lambda: {column: range(10**10) for column in RECORD},
        lambda: itertools.repeat(RECORD),
    ],
    ids=["frame", "columns", "infinite"],
)
def test_in_memory_table_exceeding_row_limit_is_rejected(create_table):
    with pytest.raises(ValueError, match="more than 1,000,000 rows"):
        Task.from_table(create_table())


@pytest.mark.parametrize("study_name", ["importance", "saliency", "vocabulary_maps", "attention_profile"])
def test_study_rejects_infinite_iterator(study_name):
    model = tiny.attach_word_tokenizer(tiny.build_model())
    options = {"filler": "w9", "count": 2} if study_name == "attention_profile" else {}
    with pytest.raises(ValueError, match="more than 1,000,000 rows"):
        getattr(studies, study_name)(model, itertools.repeat(("w3", "w4")), **options)
