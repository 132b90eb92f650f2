"""The input of `vocabulary_maps`: built-in and user-defined word relations, tokenized to single-token pairs."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

from ..config import emit_warning
from ..io.cells import convert_cell_to_text
from ..io.tables import TABLE_SUFFIXES, collect_items, is_data_frame, read_table
from ..io.text import find_data_files
from ..prompts.tokenization import Tokenizer
from ..prompts.word_lists import NAMES
from . import word_pairs

SOURCE_COLUMNS = ("source", "subject")
TARGET_COLUMNS = ("target", "object")
MIN_PAIRS = 10  # per relation
TokenRelations = dict[str, list[tuple[int, int]]]
"""The `(source, target)` token ids of each relation."""

_COMMON_WORDS = [*word_pairs.PLURALS, *word_pairs.PAST_TENSES, *word_pairs.COMPARATIVES]
BUILT_IN_RELATIONS: dict[str, Mapping[str, str]] = {
    "word copying": {word: word for word in _COMMON_WORDS},
    "name copying": {name: name for name in NAMES.split()},
    "capitalised": {word: word.capitalize() for word in _COMMON_WORDS},
    "plural": word_pairs.PLURALS,
    "past tense": word_pairs.PAST_TENSES,
    "comparative": word_pairs.COMPARATIVES,
    "antonym": word_pairs.ANTONYMS,
    "synonym": word_pairs.SYNONYMS,
    "successor": word_pairs.SUCCESSORS,
    "country to capital": word_pairs.CAPITALS,
    "country to language": word_pairs.LANGUAGES,
    "city to country": word_pairs.CITIES,
}


def tokenize_relations(model: Any, relations: Any) -> tuple[TokenRelations, tuple[str, ...]]:
    """Tokenize `relations` (None for the built-in ones), retaining the pairs whose words are single tokens.

    Returns:
        The relations with at least `MIN_PAIRS` such pairs, and a note that lists any others.
    """
    tokenizer = Tokenizer(model)
    if relations is None and getattr(model, "tokenizer", None) is None:
        return {}, ()
    token_relations = {}
    excluded_relations = []
    for name, pairs in _read_relations(BUILT_IN_RELATIONS if relations is None else relations).items():
        encoded_pairs = [[_encode_word(tokenizer, model.cfg.d_vocab, word) for word in pair] for pair in pairs]
        token_pairs = list(
            dict.fromkeys((source[0], target[0]) for source, target in encoded_pairs if len(source) == len(target) == 1)
        )
        if len(token_pairs) >= MIN_PAIRS:
            token_relations[name] = token_pairs
        else:
            excluded_relations.append(f"{name} ({len(token_pairs)} of {len(pairs)})")
    if not excluded_relations:
        return token_relations, ()
    note = f"A relation needs {MIN_PAIRS} pairs of single tokens. These have too few: {', '.join(excluded_relations)}."
    if relations is not None:
        if not token_relations:
            raise ValueError(f"{note} Add pairs of common words.")
        emit_warning(note)
    return token_relations, (note,)


def _encode_word(tokenizer: Tokenizer, d_vocab: int, word: Any) -> tuple[int, ...]:
    """Return the token ids of `word` after a space. An integer `word` is validated as a token id."""
    if isinstance(word, str):
        return tokenizer.encode_answer("of ", word.strip())
    if not 0 <= word < d_vocab:
        raise ValueError(f"Token id {word} is outside the model's vocabulary of {d_vocab}. Pass the words as text.")
    return (int(word),)


def _read_relations(data: Any) -> dict[str, list[tuple[Any, Any]]]:
    """Return `{relation: [(source, target), ...]}` from `data`: a mapping, a table, or file or directory paths."""
    if isinstance(data, Mapping):
        relations = {
            str(name): collect_items(pairs.items() if isinstance(pairs, Mapping) else pairs)
            for name, pairs in data.items()
        }
        for name, pairs in relations.items():
            if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
                raise ValueError(
                    f'The relation {name!r} must contain pairs, as in {{"plural": [("cat", "cats"), ...]}}.'
                )
        return relations
    if not is_data_frame(data):
        data = [data] if isinstance(data, str | PathLike) else collect_items(data)  # it is iterated twice
    required = [SOURCE_COLUMNS, TARGET_COLUMNS]
    if is_data_frame(data) or not all(isinstance(item, str | PathLike) for item in data):
        tables = [("relation", read_table(data, required, optional=[["relation"]]))]
    else:
        tables = [(path.stem, read_table(path, required)) for path in find_data_files(data, TABLE_SUFFIXES)]
    relations = {}
    for default_name, table in tables:
        for row in table.rows:
            relation_cell = row.get_cell(["relation"])
            name = convert_cell_to_text(
                table.metadata.get("name", default_name) if relation_cell is None else relation_cell
            ).strip()
            relations.setdefault(name, []).append((row.get_text(SOURCE_COLUMNS), row.get_text(TARGET_COLUMNS)))
    return relations
