"""Reads text from strings, files, tables and datasets, and tokenizes it into fixed-length windows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
lazy from datasets import load_dataset

from ..config import emit_warning
from ..io.rows import Row
from ..io.tables import TABLE_SUFFIXES, is_data_frame, iterate_in_memory_rows, stream_file_rows
from ..io.text import find_data_files, get_suffix, read_text
from .tokenization import Tokenizer

DATASET_PREFIX = "hf:"
TEXT_FILE_SUFFIXES = (".txt", ".md", *TABLE_SUFFIXES)
DEFAULT_CONTEXT_LENGTH = 64
_CHUNK_CHARACTERS = 100_000  # per tokenizer call
_REQUIRED_COLUMNS = [["text"]]
_MAX_ROWS_WITHOUT_TEXT = 10_000  # rejects a stream with no text column before its end
_TRAINING_SPLIT_NAMES = {"train", "training"}
_HELD_OUT_SPLIT_NAMES = {"test", "valid", "validation", "val", "dev", "eval"}
Document = str | Path | np.ndarray
"""A string, a plain-text file that has not been read, or a flat array of token ids."""


@dataclass
class _RowCounts:
    """Counters that distinguish blank rows from rows that store their text under a key other than `text`.

    A blank row has only columns that the rows with text also have.
    """

    text_row_count: int = 0
    text_row_columns: set[str] = field(default_factory=set)
    skipped_by_column: Counter[str] = field(default_factory=Counter)  # rows without text, by their longest cell

    def check_skipped_rows(self, *, is_final: bool) -> None:
        """Raise `ValueError` if most rows store their text under a key other than `text`.

        If only a minority do and `is_final` is True, emit a warning instead.
        """
        counts = {name: count for name, count in self.skipped_by_column.items() if name not in self.text_row_columns}
        if not counts or not self.text_row_count:
            return
        skipped_count = sum(counts.values())
        rows = f"{skipped_count:,} of {skipped_count + self.text_row_count:,} rows"
        cause = f"have {', '.join(map(repr, counts))} but no 'text'"
        if skipped_count > self.text_row_count and (is_final or skipped_count >= _MAX_ROWS_WITHOUT_TEXT):
            raise ValueError(f"{rows} {cause}, the only key that is read. Rename that key to text, or remove the rows.")
        if is_final:
            emit_warning(f"{rows} were skipped: they {cause}. Rename that key to text.")


def tokenize_windows(model: Any, text: Any, context: int, max_tokens: int) -> Int[Tensor, "window pos"]:
    """Tokenize `text` into windows of `context` tokens. Each starts with BOS if the tokenizer has one.

    Args:
        model: The model whose tokenizer is used.
        text: A string, a file, a directory, `"hf:name"` for the training split of a Hugging Face dataset, a table
            with a `text` column, or a list of these. A `[window, pos]` tensor of token ids is only truncated.
        context: The window length.
        max_tokens: The maximum number of tokens to read. At least one window is returned.
    """
    return torch.cat(list(iterate_windows(model, text, context, max_tokens)))


def iterate_windows(model: Any, text: Any, context: int, max_tokens: int) -> Iterator[Int[Tensor, "_ pos"]]:
    """Yield the windows of `tokenize_windows` in chunks, reading `text` lazily."""
    if isinstance(text, Tensor):
        ids = _validate_token_ids(model, text)
        yield ids[: max(max_tokens // ids.shape[1], 1)]
        return
    check_context_length(model, context)
    tokenizer = Tokenizer(model)
    prefix = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    stride = context - len(prefix)
    max_windows = max(max_tokens // stride, 1)
    row_counts = _RowCounts()
    pending_ids: list[int] = []
    window_count = 0
    for chunk in _iterate_text_chunks(text, row_counts):
        pending_ids += tokenizer.encode_text(chunk)
        if count := min(len(pending_ids) // stride, max_windows - window_count):
            yield torch.tensor([prefix + pending_ids[i * stride : (i + 1) * stride] for i in range(count)])
            pending_ids = pending_ids[count * stride :]
            window_count += count
        if window_count == max_windows:
            break
    row_counts.check_skipped_rows(is_final=True)
    if not window_count:
        problem = f"has only {len(pending_ids)} tokens" if pending_ids else "is empty"
        raise ValueError(f"text {problem}, but one window needs {stride} tokens. Pass more text, or lower context.")


def resolve_context_length(model: Any, text: Any, context: int | None) -> int:
    """Return the window length: the width of `text` if it is a tensor, otherwise `context` or the default."""
    if isinstance(text, Tensor) and text.ndim == 2:
        if context not in (None, text.shape[1]):
            raise ValueError(f"context is {context}, but text has windows of {text.shape[1]} tokens. Omit context.")
        context = text.shape[1]
    if context is None:
        context = min(DEFAULT_CONTEXT_LENGTH, model.cfg.n_ctx)
    check_context_length(model, context)
    return context


def check_context_length(model: Any, context: int) -> None:
    """Raise ValueError unless `context` is an integer from 2 to the context length of `model`."""
    if not (isinstance(context, int) and 2 <= context <= model.cfg.n_ctx):
        raise ValueError(f"context is {context!r}, but it must be from 2 to the model's {model.cfg.n_ctx}.")


def _validate_token_ids(model: Any, ids: Tensor) -> Tensor:
    """Check the shape, dtype and range of `ids`, and return them as int64 on the CPU."""
    if ids.ndim != 2 or ids.is_floating_point() or not ids.numel():
        raise ValueError(
            f"text has shape {tuple(ids.shape)} and dtype {ids.dtype}, but token ids must be a non-empty integer "
            "tensor of shape [window, pos]."
        )
    check_context_length(model, ids.shape[1])
    if not 0 <= ids.min() <= ids.max() < model.cfg.d_vocab:
        raise ValueError(
            f"text has token ids from {ids.min()} to {ids.max()}, but the vocabulary size is {model.cfg.d_vocab}."
        )
    return ids.cpu().long()


def iterate_documents(text: Any) -> Iterator[Document]:
    """Lazily yield each string, table row, plain-text file and sequence of token ids in `text`, even if blank."""
    row_counts = _RowCounts()
    yield from _iterate_documents(text, row_counts)
    row_counts.check_skipped_rows(is_final=True)


def split_before_spaces(text: str | Iterable[str]) -> Iterator[str]:
    """Yield `text`, a string or its consecutive segments, in chunks that are split before a space where possible."""
    max_length = 2 * _CHUNK_CHARACTERS
    if isinstance(text, str):
        text = map(text.__getitem__, (slice(start, start + max_length) for start in range(0, len(text), max_length)))
    buffer = ""
    for segment in chain(text, [None]):
        buffer += segment or ""
        while len(buffer) >= (1 if segment is None else max_length):
            space_index = buffer.find(" ", _CHUNK_CHARACTERS, max_length)
            stop = max_length if space_index < 0 else space_index
            yield buffer[:stop]
            buffer = buffer[stop:]


def _iterate_text_chunks(text: Any, row_counts: _RowCounts) -> Iterator[str]:
    """Yield the non-blank documents of `text`, newline-terminated, in chunks of bounded length."""
    for document in _iterate_documents(text, row_counts):
        if isinstance(document, np.ndarray):
            raise ValueError(
                "text contains token ids, but is not a tensor of token ids. Pass one [window, pos] tensor."
            )
        content = read_text(document) if isinstance(document, Path) else document
        if content.strip():
            yield from split_before_spaces(content if content.endswith("\n") else content + "\n")


def _iterate_documents(text: Any, row_counts: _RowCounts) -> Iterator[Document]:
    """Yield each document of `text`, dispatching on its type."""
    if isinstance(text, str) and text.startswith(DATASET_PREFIX):
        name, _, config_name = text.removeprefix(DATASET_PREFIX).partition(":")
        dataset = load_dataset(name, config_name or None, split="train", streaming=True)
        yield from _iterate_documents(dataset, row_counts)
    elif is_path(text):
        for path in _list_training_files(Path(text).expanduser()):
            if get_suffix(path) in TABLE_SUFFIXES:
                yield from _iterate_text_column(stream_file_rows(path, _REQUIRED_COLUMNS), row_counts, path.name)
            else:
                yield path
    elif isinstance(text, str):
        yield text
    elif isinstance(text, Mapping) and "train" in text:
        yield from _iterate_documents(text["train"], row_counts)
    elif isinstance(text, Mapping) and not isinstance(text.get("text", ""), Iterable | None):
        raise ValueError(f"The key 'text' has the value {text['text']!r}, but it must be a string or a list of them.")
    elif isinstance(text, Mapping) and isinstance(text.get("text"), str | None):  # a single row
        row = Row.from_mapping(text, "the data")
        yield from _iterate_text_column([row], row_counts, has_text_column="text" in text)
    elif isinstance(text, Mapping) or is_data_frame(text):
        yield from _iterate_text_column(iterate_in_memory_rows(text, _REQUIRED_COLUMNS), row_counts)
    elif _is_id_sequence(text):
        yield np.asarray(text.detach().cpu() if isinstance(text, Tensor) else text)
    elif isinstance(text, Iterable) and not isinstance(text, bytes) and getattr(text, "ndim", None) != 0:
        for item in text:
            yield from _iterate_documents(item, row_counts)
    else:
        raise ValueError(f"{str(text)[:60]!r} is not text, a file, a table or a tensor of token ids.")


def _is_id_sequence(text: Any) -> bool:
    """Return whether `text` is a flat sequence of numbers. Its dtype and range are not checked."""
    if isinstance(text, Tensor | np.ndarray):
        return text.ndim == 1 and (isinstance(text, Tensor) or text.dtype.kind in "iufb")
    is_sequence = isinstance(text, Sequence) and not isinstance(text, bytes)
    return is_sequence and len(text) > 0 and isinstance(text[0], Integral)


def _list_training_files(path: Path) -> list[Path]:
    """Return the text files under `path`, excluding test and validation splits if a training split exists."""
    files = find_data_files([path], TEXT_FILE_SUFFIXES)
    path_words = {file: set(re.findall("[a-z]+", str(file.relative_to(path)).lower())) for file in files}
    training_files = {file for file in files if path_words[file] & _TRAINING_SPLIT_NAMES}
    if not training_files:
        return files
    return [file for file in files if file in training_files or not path_words[file] & _HELD_OUT_SPLIT_NAMES]


def _iterate_text_column(
    rows: Iterable[Row], row_counts: _RowCounts, source_name: str = "The data", has_text_column: bool = False
) -> Iterator[str]:
    """Yield the `text` cell of each of `rows`, or "" if it is blank, and update `row_counts`.

    Args:
        rows: The rows of one table.
        row_counts: The counters, which are shared by all tables of a corpus.
        source_name: The name of the table in error messages.
        has_text_column: Whether the column is known to exist. Otherwise at least one row must have text.
    """
    column_names: dict[str, None] = {}
    for index, row in enumerate(rows):
        column_names |= dict.fromkeys(row.cells)
        if "text" in row.cells:
            has_text_column = True
            row_counts.text_row_count += 1
            row_counts.text_row_columns.update(row.cells)
            yield row.cells["text"] if isinstance(row.cells["text"], str) else row.get_text(["text"])
        elif column_names and not has_text_column and index >= _MAX_ROWS_WITHOUT_TEXT:
            break
        else:
            if row.cells:
                longest_column = max(row.cells, key=lambda column: len(str(row.cells[column])))
                row_counts.skipped_by_column[longest_column] += 1
                row_counts.check_skipped_rows(is_final=False)
            yield ""
    if column_names and not has_text_column:
        raise ValueError(f"{source_name} has {', '.join(column_names)}, but it needs a column named text.")


def is_path(text: Any) -> bool:
    """Return whether `text` is an existing path or ends in one of `TEXT_FILE_SUFFIXES`."""
    if not isinstance(text, str):
        return isinstance(text, PathLike)
    if "\n" in text or "\0" in text or len(text.encode()) > 250 or not text.strip(" ."):
        return False
    return Path(text).expanduser().exists() or get_suffix(text) in TEXT_FILE_SUFFIXES
