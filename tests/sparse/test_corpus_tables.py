"""Reading a text corpus from tables and directories."""

import numpy as np
import pandas as pd
import pytest
import tiny

import circuits

LINES = [f"w{3 + index} w9 w{20 + index} w4" for index in range(12)]


@pytest.fixture(scope="module")
def text_model():
    return tiny.attach_word_tokenizer(tiny.build_model())


@pytest.fixture(scope="module")
def plain_text_losses(text_model):
    return circuits.sparsity(text_model, "\n".join(LINES), context=8).losses


@pytest.mark.parametrize("source", ["frame", "columns.json", "a.ndjson", "a.parquet", "directory", "dicts"])
def test_tabular_corpus_matches_plain_text_losses(text_model, plain_text_losses, tmp_path, source):
    frame = pd.DataFrame({"id": range(12), "text": LINES})
    frame.to_json(tmp_path / "columns.json")
    frame.to_json(tmp_path / "a.ndjson", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "directory").mkdir()
    for index, line in enumerate(LINES):
        (tmp_path / "directory" / f"{index:02}.txt").write_text(line)
    corpus = {"frame": frame, "dicts": frame.to_dict("records")}.get(source, str(tmp_path / source))
    np.testing.assert_array_equal(circuits.sparsity(text_model, corpus, context=8).losses, plain_text_losses)


@pytest.mark.parametrize(
    ("table", "message"), [({"body": ["w3"]}, "column named text"), (pd.DataFrame({"text": [[1, 2]]}), "a list")]
)
def test_table_without_string_text_column_is_rejected(text_model, table, message):
    with pytest.raises(ValueError, match=message):
        circuits.sparsity(text_model, table)
