"""The input of `saliency`: questions with reference answers and key spans.

They come from built-in fact templates, tables, NQ-open, TriviaQA or relation files.
"""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import regex
lazy from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from ..config import emit_warning
from ..io.cells import convert_cell_to_text
from ..io.rows import Row
from ..io.tables import TABLE_SUFFIXES, collect_items, is_data_frame, read_table
from ..io.text import find_data_files
from . import word_pairs
from .row_validation import check_choices, check_prompt_columns

QUESTION_COLUMNS = ("prompt", "question")
ANSWER_COLUMNS = ("answers", "answer", "golden_answer")
KEY_COLUMNS = ("key", "subject", "key_span")
RELATION_COLUMNS = ("relation",)
_QUESTION_PREFIX = "Q: "
_WORD = regex.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)?(?!\p{Latin})|[\p{Han}\p{Hiragana}\p{Katakana}]|[\p{L}\p{M}\p{N}]+")
_TIME_ZONE_AREAS = ("Africa", "America", "Asia", "Atlantic", "Australia", "Europe", "Indian", "Pacific")
_FACT_TEMPLATES = {
    "capital": (
        word_pairs.CAPITALS,
        "The capital of {} is|The capital city of {} is called|{} is governed from the city of",
    ),
    "language": (
        word_pairs.LANGUAGES,
        "The main language of {} is|Most people in {} speak|In {}, the official language is",
    ),
    "continent": (
        word_pairs.CONTINENTS,
        "{} lies on the continent of|The continent that holds {} is|{} is a country in",
    ),
    "state capital": (
        word_pairs.STATE_CAPITALS,
        "The state capital of {} is|The legislature of {} meets in the city of",
    ),
    "country": (word_pairs.CITIES, "The city of {} is in|{} is a city in the country of|She was born in {},"),
    "currency": (
        word_pairs.CURRENCIES,
        "The currency of {} is the|In {}, people pay with the|The money used in {} is called the",
    ),
    "maker": (word_pairs.MANUFACTURERS, "The {} is made by|The {} was developed by|The company behind the {} is"),
}


@dataclass(frozen=True)
class Question:
    """One question for `saliency`.

    Attributes:
        prompt: The text that the model continues.
        answers: The reference answers. A single string or number is converted to a tuple.
        key: The substring of `prompt` that identifies the subject. The default is the longest sequence of capitalized
            words, or else of any words, without a stop word.
        relation: A group within which correct and incorrect answers are balanced.
        origin: The source location, for error messages.
        span: The character span of `key` in `prompt`.

    Raises:
        ValueError: If `answers` has no text, `prompt` has no words, or `key` does not occur in `prompt`.

    Example:
        >>> question = circuits.studies.Question("The capital of France is", "Paris")
        >>> question.answers, question.key
        (('Paris',), 'France')
    """

    prompt: str
    answers: Sequence[str]
    key: str | None = None
    relation: str | None = None
    origin: str = field(default="", compare=False, repr=False)
    span: tuple[int, int] | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "answers", tuple(dict.fromkeys(_flatten_answers(self.answers))))
        if not self.answers:
            raise ValueError(f"In {self._location}: the question {self.prompt!r} has no answer as text. Add one.")
        if self.span is None:
            span = find_key_span(self.prompt) if self.key is None else self._locate_key(self.key)
            object.__setattr__(self, "span", span)
        object.__setattr__(self, "key", self.prompt[slice(*self.span or ())])

    def is_answered_by(self, text: str) -> bool:
        """Return whether `text` contains a reference answer at word boundaries, ignoring accents and punctuation.

        The match is case-sensitive only for answers of one or two characters, except "no".
        """
        normalized_text = _normalize_words(text)

        def contains_answer(answer: str) -> bool:
            normalized_answer = _normalize_words(answer)
            if not normalized_answer.strip():  # the answer is only punctuation
                return answer in text
            if len(normalized_answer) <= 4 and normalized_answer.lower() != " no ":  # the length includes two spaces
                return normalized_answer in normalized_text
            return normalized_answer.casefold() in normalized_text.casefold()

        return any(map(contains_answer, self.answers))

    @property
    def _location(self) -> str:
        return self.origin or "a question"

    def _locate_key(self, key: str) -> tuple[int, int]:
        """Return the character span of `key` in the prompt, preferring word boundaries and then the exact case."""
        key_pattern = r"\s+".join(map(regex.escape, key.split()))
        for pattern in (rf"\b{key_pattern}\b", rf"(?i)\b{key_pattern}\b", f"(?i){key_pattern}") if key_pattern else ():
            if match := regex.search(pattern, self.prompt):
                return match.span()
        raise ValueError(
            f"In {self._location}: the key {key!r} does not occur in the question {self.prompt!r}. "
            "Copy it from the question, or omit it to use the default key."
        )


def find_key_span(question: str) -> tuple[int, int]:
    """Return the character span of the default key of `question`.

    The key is the longest run of capitalized words without a stop word, or of any non-stop words if none is
    capitalized. Ties are broken in favour of the last run.
    """
    words = list(enumerate(regex.finditer(r"\w[\w'’\-]*", question)))
    content_words = [(index, word) for index, word in words if word[0].lower() not in ENGLISH_STOP_WORDS]
    # The first word of a sentence is always capitalized, so it is excluded.
    capitalized_words = [(index, word) for index, word in content_words if index and word[0][0].isupper()]
    phrases: list[list[Any]] = []
    previous_index = -2
    for index, word in capitalized_words or content_words or words:
        if index != previous_index + 1:
            phrases.append([])
        phrases[-1].append(word)
        previous_index = index
    if not phrases:
        raise ValueError(f"The question {question!r} has no words. It must contain at least one.")
    longest_phrase = max(reversed(phrases), key=len)
    return longest_phrase[0].start(), longest_phrase[-1].end()


def fact_questions() -> list[Question]:
    """Return the default dataset of `saliency`: factual prompts in seven relations.

    The prompts come from templates, so each key is exactly the subject. A language model wrote the facts, so they are
    model-labelled.

    Returns:
        938 questions, each with one reference answer.

    Example:
        >>> questions = circuits.studies.fact_questions()
        >>> len(questions), questions[0].relation
        (938, 'capital')
    """
    return [
        _fill_template(template, subject, answer, relation)
        for relation, (facts, templates) in _FACT_TEMPLATES.items()
        for template in templates.split("|")
        for subject, answer in facts.items()
    ]


def read_questions(data: Any, chat: bool) -> list[Question]:
    """Read questions from `data`: file or directory paths, a data frame, or a list of questions, tuples or dicts."""
    if not isinstance(data, Mapping) and not is_data_frame(data):
        data = [data] if isinstance(data, str | PathLike) else collect_items(data)
        if data and all(isinstance(item, Question) for item in data):
            return data
        if data and all(isinstance(item, str | PathLike) for item in data):
            paths = find_data_files(data, TABLE_SUFFIXES)
            return collect_items(question for path in paths for question in _read_question_file(path, chat))
    table = read_table(data, [QUESTION_COLUMNS, ANSWER_COLUMNS], optional=[KEY_COLUMNS, RELATION_COLUMNS])
    return list(_parse_question_rows(table.rows, chat))


def _read_question_file(path: Any, chat: bool) -> Iterator[Question]:
    """Yield the questions in `path`. A relation file's subjects are inserted into its first prompt template."""
    table = read_table(path, [QUESTION_COLUMNS, ANSWER_COLUMNS])
    templates = table.metadata.get("prompt_templates_zs") or table.metadata.get("prompt_templates")
    if not templates:
        yield from _parse_question_rows(table.rows, chat)
        return
    template = str(templates[0] if isinstance(templates, list) else templates)
    relation = str(table.metadata.get("name", path))
    if "{}" not in template:
        raise ValueError(f"In {path}: the template {template!r} has no {{}} for the subject. Add it.")
    for row in table.rows:
        subject = row.get_text(["subject"]).strip()
        yield _fill_template(template, subject, row.require_cell(["object"]), relation, row.location)


def _parse_question_rows(rows: Sequence[Row], chat: bool) -> Iterator[Question]:
    """Yield a `Question` for each of `rows`. If `chat` is False, a `question` column gets a `Q:` and `A:` template."""
    valid_rows = [row for row in rows if str(row.get_cell(["improper"])).strip().lower() not in ("true", "1", "yes")]
    if len(valid_rows) < len(rows):
        emit_warning(f"{len(rows) - len(valid_rows)} questions are marked improper, and are excluded.")
    for row in valid_rows:
        text = row.get_text(QUESTION_COLUMNS).strip()
        answers = row.get_list(ANSWER_COLUMNS)
        if "golden_answer" in row.cells and row.get_cell(ANSWER_COLUMNS[:2]) is None:
            answers = _split_triviaqa_aliases(str(row.cells["golden_answer"]))
        key = row.get_cell(KEY_COLUMNS)
        relation = None if row.get_cell(RELATION_COLUMNS) is None else row.get_text(RELATION_COLUMNS).strip()
        question = Question(text, answers, None if key is None else convert_cell_to_text(key), relation, row.location)
        check_prompt_columns(row, text)
        check_choices(row, text, question.answers)
        if chat or "prompt" in row.cells:
            yield question
            continue
        prompt = f"{_QUESTION_PREFIX}{text}{'?' if text[-1].isalnum() else ''}\nA:"
        start, stop = (offset + len(_QUESTION_PREFIX) for offset in question.span or (0, 0))
        yield Question(prompt, question.answers, question.key, relation, row.location, (start, stop))


def _fill_template(template: str, subject: str, answer: Any, relation: str, origin: str = "") -> Question:
    """Build the question with `subject` in the `{}` slot of `template`, and with `subject` as its key."""
    prefix, _, suffix = template.partition("{}")
    key_span = len(prefix), len(prefix) + len(subject)
    return Question(prefix + subject + suffix, answer, subject, relation, origin, key_span)


def _flatten_answers(answers: Any) -> Iterator[str]:
    """Yield the non-empty strings in `answers`: text, a number, a list, or a TriviaQA or SQuAD answer object."""
    if isinstance(answers, Mapping):
        answers = [value for name, value in answers.items() if str(name).lower() in ("value", "aliases", "text")]
    if isinstance(answers, list | tuple):
        for item in answers:
            yield from _flatten_answers(item)
    elif text := convert_cell_to_text(answers).strip():
        yield text


def _normalize_words(text: str) -> str:
    """Return the words of `text` without accents, each delimited by spaces. A signed number is one word."""
    stripped = regex.sub(r"(?<=\p{Latin})\p{M}+|(?<=\d),(?=\d{3}\b)", "", unicodedata.normalize("NFKD", text))
    return " ".join(["", *_WORD.findall(stripped), ""])


def _split_triviaqa_aliases(text: str) -> list[str]:
    """Split the slash-separated aliases in `text`, dropping the prefixes of `UN/LOCODE:ATVIE` and `Europe/Vienna`."""
    segments = text.split("/")

    def is_prefix(segment: str, next_segment: str) -> bool:
        is_time_zone = segment in _TIME_ZONE_AREAS and next_segment != segment and segments.count(next_segment) > 1
        return is_time_zone or next_segment.startswith("LOCODE")

    return [
        segment
        for segment, next_segment in zip(segments, [*segments[1:], ""], strict=True)
        if not is_prefix(segment, next_segment)
    ]
