"""Tests streaming a corpus as windows that preserve its tokens and document boundaries."""

import gzip
import itertools
import tracemalloc

import datasets
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from circuits.prompts import corpus, text_windows
from circuits.prompts.text_windows import TextWindow, iterate_window_blocks

DOCUMENTS = ["w3 w4 w5 w6 w7", "", "w8 w9"]
EXPECTED_WINDOWS = [
    TextWindow((1, 3, 4, 5), 6, 0, -1),
    TextWindow((1, 6, 7), None, 0, 2),
    TextWindow((1, 8, 9), None, 2, -1),
]


@pytest.fixture(scope="module")
def model():
    return tiny.attach_word_tokenizer(tiny.build_model())


def list_windows(model, text, context=None, tokens=None):
    return [window for block in iterate_window_blocks(model, text, context, tokens) for window in block]


def test_each_source_type_gives_identical_windows(model, tmp_path):
    (tmp_path / "a.txt").write_text(DOCUMENTS[0], "utf-16")
    (tmp_path / "b.md").write_text(" \n")
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(DOCUMENTS[2].encode()))
    frame = pd.DataFrame({"text": DOCUMENTS, "url": "a"})
    dataset = datasets.Dataset.from_pandas(frame)
    for source in (DOCUMENTS, iter(DOCUMENTS), np.array(DOCUMENTS), frame, frame["text"], dataset, tmp_path):
        assert list_windows(model, source, 4) == EXPECTED_WINDOWS, type(source)


def test_token_ids_are_not_split_and_get_no_bos(model):
    rows = [[5, 6, 7], [8, 9, 10]]
    expected = [TextWindow(tuple(row), None, index, 0) for index, row in enumerate(rows)]
    for source in (rows, np.array(rows), torch.tensor(rows), list(torch.tensor(rows))):
        assert list_windows(model, source) == expected


@given(st.lists(st.lists(st.integers(3, 40), min_size=1), min_size=1), st.integers(2, 9), st.integers(2, 60))
def test_windows_reconstruct_documents_up_to_token_limit(model, documents, context, tokens):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(corpus, "_CHUNK_CHARACTERS", 8)
        monkeypatch.setattr(text_windows, "BLOCK_TOKENS", 10)
        windows = list_windows(model, [" ".join(f"w{i}" for i in ids) for ids in documents], context, tokens)
    assert [i for window in windows for i in window.ids[1:]] == [i for ids in documents for i in ids][:tokens]
    for ids, next_id, document_index, offset in windows:
        assert len(ids) <= context
        assert [*ids[1:], next_id] == [*documents[document_index], None][offset + 1 : offset + len(ids) + 1]


def test_token_limit_stops_infinite_stream(model):
    assert len(list_windows(model, itertools.repeat("w3 w4"), tokens=10)) == 5


def test_file_is_streamed_in_constant_memory(model, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_CHUNK_CHARACTERS", 500)
    monkeypatch.setattr(text_windows, "_READ_SIZE", 500)
    monkeypatch.setattr(text_windows, "BLOCK_TOKENS", 500)
    peaks = []
    for repeat_count in (2000, 20_000):
        (tmp_path / "a.txt").write_text("w3" + " " * 48 + ("w4" + " " * 48) * repeat_count)
        tracemalloc.start()
        window_count = sum(map(len, iterate_window_blocks(model, tmp_path / "a.txt", 11)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert window_count == repeat_count // 10 + 1
    assert peaks[1] < peaks[0] + 100_000  # the second file is 900,000 bytes larger


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "text is empty"),
        ([" ", "\n"], {}, "text is empty"),
        ([[5], [6]], {}, "single token"),
        ("missing.txt", {}, "There is no file missing.txt"),
        (None, {}, "is not text"),
        ([[5, 9999]], {}, "token ids from 5 to 9999"),
        (torch.ones(2, 3), {}, "must be integers"),
        ("w3 w4", {"context": 10**6}, "context is 1000000"),
        ("w3 w4", {"tokens": 0}, "tokens is 0"),
    ],
)
def test_invalid_input_is_rejected(model, text, settings, message):
    with pytest.raises(ValueError, match=message):
        list_windows(model, text, **settings)


@pytest.mark.parametrize(("name", "message"), [("a.txt", "not UTF-8"), ("a.txt.gz", "cannot be decompressed")])
def test_undecodable_file_is_rejected(model, tmp_path, name, message):
    (tmp_path / name).write_bytes(b"w3 w4 \xe9 w5")
    with pytest.raises(ValueError, match=message):
        list_windows(model, tmp_path / name)
