"""Streams a corpus as token windows that never span two documents, in memory that is independent of its size.

`corpus.iterate_windows` packs documents into windows of equal length for training, and drops the remainder. The
windows here preserve each token and each document boundary, so their lengths differ.
"""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.validation import check_count
from ..io.storage import check_file
from .corpus import DEFAULT_CONTEXT_LENGTH, Document, check_context_length, iterate_documents, split_before_spaces
from .tokenization import Ids, Tokenizer

MAX_TOKENS = 10**12
BLOCK_TOKENS = 2**15  # the number of tokens at which a block of windows is complete
_READ_SIZE = 2**16  # characters or token ids


class TextWindow(NamedTuple):
    """Consecutive tokens of one document, which the model runs as one sequence.

    Attributes:
        ids: The token ids, including any BOS. There are at least two.
        next_id: The token that follows `ids`, or None at the end of the document.
        document_index: The index of the string, table row, file or sequence of token ids in the corpus.
        offset: The index of `ids[0]` among the document's tokens. If BOS was prepended, it is decremented by 1.
    """

    ids: Ids
    next_id: int | None
    document_index: int
    offset: int


def iterate_window_blocks(
    model: Any, text: Any, context: int | None = None, tokens: int | None = None
) -> Iterator[list[TextWindow]]:
    """Lazily yield the windows of `text` in order, in blocks of about `BLOCK_TOKENS` tokens.

    Args:
        model: The model whose tokenizer and context length apply.
        text: Any corpus that `corpus.tokenize_windows` reads, or sequences of token ids of any lengths. Each window of
            text starts with BOS if the tokenizer has one. BOS is never added to token ids.
        context: The maximum window length. The default is 64 for text, and the model's context length for token ids.
        tokens: The maximum number of tokens to read, without added BOS tokens. None reads the entire corpus.

    Raises:
        ValueError: If an argument is invalid, or no document has enough tokens for a window.
    """
    tokenizer = Tokenizer(model)
    if context is not None:
        check_context_length(model, context)
    if tokens is not None:
        check_count("tokens", tokens, 2, maximum=MAX_TOKENS)
    block: list[TextWindow] = []
    block_token_count = 0
    for window in _iterate_windows(model, tokenizer, text, context, tokens or MAX_TOKENS):
        if block_token_count >= BLOCK_TOKENS:
            yield block
            block, block_token_count = [], 0
        block.append(window)
        block_token_count += len(window.ids)
    if not block:
        raise ValueError("text is empty, or each of its documents is a single token. Pass more text.")
    yield block


def _iterate_windows(
    model: Any, tokenizer: Tokenizer, text: Any, context: int | None, remaining_count: int
) -> Iterator[TextWindow]:
    """Yield the windows of each document of `text`, until `remaining_count` tokens have been read."""
    for document_index, document in enumerate(iterate_documents(text)):
        is_text = not isinstance(document, np.ndarray)
        prefix = (tokenizer.bos_id,) if is_text and tokenizer.bos_id is not None else ()
        default_context = min(DEFAULT_CONTEXT_LENGTH, model.cfg.n_ctx) if is_text else model.cfg.n_ctx
        stride = (context or default_context) - len(prefix)
        ids = chain.from_iterable(_iterate_id_chunks(tokenizer, document, model.cfg.d_vocab))
        offset = -len(prefix)
        next_id = next(ids, None)
        while next_id is not None:
            content = (next_id, *islice(ids, min(stride, remaining_count) - 1))
            next_id = next(ids, None)
            if len(prefix) + len(content) > 1:
                yield TextWindow(prefix + content, next_id, document_index, offset)
            offset += len(content)
            remaining_count -= len(content)
            if not remaining_count:
                return


def _iterate_id_chunks(tokenizer: Tokenizer, document: Document, vocabulary_size: int) -> Iterator[Iterable[int]]:
    """Yield the token ids of `document` in chunks of bounded length. Blank text yields no chunks."""
    if isinstance(document, np.ndarray):
        if len(document):
            _check_token_ids(document, vocabulary_size)
        yield from (document[start : start + _READ_SIZE].tolist() for start in range(0, len(document), _READ_SIZE))
        return
    for chunk in split_before_spaces(_stream_text_file(document) if isinstance(document, Path) else document):
        if chunk.strip():
            yield tokenizer.encode_text(chunk)


def _check_token_ids(ids: np.ndarray, vocabulary_size: int) -> None:
    if ids.dtype.kind not in "iu":
        raise ValueError(f"text has a sequence of dtype {ids.dtype}, but token ids must be integers.")
    if not 0 <= ids.min() <= ids.max() < vocabulary_size:
        raise ValueError(
            f"text has token ids from {ids.min()} to {ids.max()}, but the vocabulary size is {vocabulary_size}. "
            "Use this model's tokenizer."
        )


def _stream_text_file(path: Path) -> Iterator[str]:
    """Yield the text of `path` in segments, decompressed if its suffix is `.gz`, and with LF line endings."""
    check_file(path)
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, "rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with open_file(path, "rt", encoding=encoding) as file:
            while segment := file.read(_READ_SIZE):
                yield segment
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be decompressed ({error}). Copy or download it again.") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
