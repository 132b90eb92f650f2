"""Tests reading training text from strings, directories, tables and datasets."""

import itertools
import json

import datasets
import pandas as pd
import pytest
import tiny
import torch
from sparse_training import TOKEN_IDS

from circuits.prompts.corpus import tokenize_windows
from circuits.sparse.training_data import read_corpus

LINES = [f"w{3 + index} w9, w{20 + index} w4" for index in range(12)]


@pytest.fixture(scope="module")
def model():
    return tiny.attach_word_tokenizer(tiny.build_model())


def assert_source_matches_lines(model, source):
    assert torch.equal(tokenize_windows(model, source, 5, 1000), tokenize_windows(model, "\n".join(LINES), 5, 1000))


def test_dataset_directory_yields_only_training_split(model, tmp_path):
    for name in ("README.md", "LICENSE.txt", ".cache/a.txt", "data/._a.txt", "out/run.json", "out/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("w5 " * 50)
    (tmp_path / "dataset_infos.json").write_text('{"default": {}}')
    (tmp_path / "data" / "parent").symlink_to(tmp_path)
    for name, lines in (("test-00000", ["w6 w6"]), ("train-00000", LINES[:5]), ("train-00001", LINES[5:])):
        pd.DataFrame({"text": lines}).to_parquet(tmp_path / "data" / f"{name}.parquet")
    assert_source_matches_lines(model, tmp_path)


def test_dataset_saved_to_disk_is_read(model, tmp_path):
    splits = {"train": LINES, "test": ["w6 w6"]}
    dataset = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": rows}) for name, rows in splits.items()})
    dataset.save_to_disk(tmp_path)
    assert_source_matches_lines(model, str(tmp_path))


def test_directory_with_only_readme_is_rejected(model, tmp_path):
    (tmp_path / "README.md").write_text("w5 " * 50)
    with pytest.raises(ValueError, match="apart from any README"):
        tokenize_windows(model, tmp_path, 5, 1000)


def test_single_column_tsv_preserves_commas(model, tmp_path):
    (tmp_path / "a.tsv").write_text("\n".join(["text", *LINES]))
    assert_source_matches_lines(model, tmp_path / "a.tsv")


def test_majority_of_rows_without_text_key_raises(model, tmp_path):
    rows = [{"id": 1, "content": "w6 w6"}] * 99 + [{"id": 2, "text": "\n".join(LINES)}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source in (tmp_path / "a.jsonl", pd.DataFrame(rows)):
        with pytest.raises(ValueError, match="99 of 100 rows have 'content' but no 'text'"):
            tokenize_windows(model, source, 5, 1000)


def test_minority_of_rows_without_text_key_warns(model):
    rows = pd.DataFrame([{"content": "w6 w6"}, *({"text": line} for line in LINES)])
    with pytest.warns(UserWarning, match="1 of 13 rows were skipped: they have 'content' but no 'text'"):
        assert_source_matches_lines(model, rows)


def test_stream_with_majority_of_rows_without_text_key_raises_early(model):
    class MixedDataset:
        column_names = ["text", "content"]

        def __iter__(self):
            return iter([{"text": "w3"}, *[{"content": "w6"}] * 20_000])

    with pytest.raises(ValueError, match="10,000 of 10,001 rows have 'content'"):
        tokenize_windows(model, MixedDataset(), 5, 1000)


@pytest.mark.filterwarnings("error:.*rows were skipped")
def test_blank_rows_do_not_warn(model):
    assert_source_matches_lines(model, pd.DataFrame({"text": ["", *LINES, None], "url": "a"}))


def test_infinite_stream_without_text_column_is_rejected(model):
    class InfiniteDataset:
        column_names = ["content"]

        def __iter__(self):
            return itertools.repeat({"content": "w6"})

    with pytest.raises(ValueError, match="has content, but it needs a column named text"):
        tokenize_windows(model, InfiniteDataset(), 5, 1000)


def test_corpus_is_exempt_from_table_row_limit(model, tmp_path):
    pd.DataFrame({"text": ["w3 w4 w5 w6"] * 1_000_001}).to_parquet(tmp_path / "a.parquet")
    assert tokenize_windows(model, tmp_path / "a.parquet", 5, 8).tolist() == [[1, 3, 4, 5, 6]] * 2


def test_memory_mapped_corpus_equals_in_memory_windows(model):
    documents = [" ".join(f"w{token}" for token in row) for row in TOKEN_IDS.tolist()]
    assert read_corpus(model, iter(documents), 16, 400).equal(tokenize_windows(model, documents, 16, 400))


def test_all_text_source_types_yield_identical_windows(gpt2, tmp_path):
    lines = [f"Line {index} of a short story." for index in range(30)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    (tmp_path / "hub").mkdir()
    (tmp_path / "hub" / "train.csv").write_text("\n".join(["text", *lines]))
    sources = [
        lines,
        tmp_path / "a.txt",
        str(tmp_path / "hub" / "train.csv"),
        datasets.Dataset.from_dict({"text": lines}),
        f"hf:{tmp_path}/hub",
    ]
    expected = tokenize_windows(gpt2, "\n".join(lines), 16, 150)
    assert expected.shape == (10, 16)
    assert (expected[:, 0] == 50256).all()
    for source in sources:
        assert tokenize_windows(gpt2, source, 16, 150).equal(expected), source
