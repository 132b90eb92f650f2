"""Defines `PromptPair`, and validates and normalizes its prompts, answers and positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

TextOrIds = str | tuple[int, ...]
"""A string, or a tuple of token ids."""

Position = int | tuple[int, int] | tuple[int, int, int]
"""A token index, a `(start, stop)` span of tokens, or a `(turn, start, stop)` span in a chat."""

CharacterSpans = tuple[tuple[int, int], tuple[int, int]]
"""A half-open span of characters in the clean text, and the corresponding span in the corrupt text."""


@dataclass(frozen=True)
class Chat:
    """A conversation as `(role, content)` turns. A final assistant turn is a prefill of the completion."""

    turns: tuple[tuple[str, str], ...]

    @classmethod
    def from_messages(cls, messages: Sequence[Any], description: str) -> Chat:
        """Build a chat from `{"role", "content"}` dicts. `description` names `messages` in the error message."""
        for message in messages:
            has_string_values = isinstance(message, Mapping) and all(isinstance(text, str) for text in message.values())
            if not has_string_values or message.keys() != {"role", "content"}:
                raise ValueError(
                    f"The {description} has the message {message!r}. "
                    'Write each as {"role": "user", "content": "..."}.'
                )
        return cls(tuple((message["role"], message["content"]) for message in messages))

    @property
    def messages(self) -> list[dict[str, str]]:
        """The turns in the message format of Hugging Face chat templates."""
        return [{"role": role, "content": content} for role, content in self.turns]

    @property
    def has_prefill(self) -> bool:
        """Whether the last turn is an assistant turn, which the answer continues."""
        return self.turns[-1][0] == "assistant"

    @property
    def last_user_turn(self) -> int:
        """The index of the last user turn, or 0 if there is none. Positions are relative to it by default."""
        return max((index for index, (role, _) in enumerate(self.turns) if role == "user"), default=0)


Prompt = TextOrIds | Chat


@dataclass(frozen=True, init=False, eq=False)
class PromptPair:
    """A clean prompt on which the model should predict `answer`, and a corrupt prompt on which it should not.

    The constructor validates types only. Token lengths and positions are checked when a call tokenizes the task.

    Args:
        clean: The clean prompt, as text, token ids or a list of chat messages.
        corrupt: The corrupt prompt, in one of the same forms, or None in an unpaired task.
        answer: The correct answer as text or a token id, or a list of alternatives. `[12, 7]` is two answers, and
            `[[12, 7]]` is one answer of two tokens. It can be None if the metric needs no answer.
        wrong: The wrong answer or answers, in the same form. Logit differences require one.
        positions: Maps a name to a token index or a half-open `(start, stop)` span in the clean prompt. Indices
            exclude BOS, and negative indices count from the end. In a chat they are relative to the last user turn,
            and `(turn, start, stop)` is a span of any turn.
        template: An identifier of the prompt's pattern. Pairs with the same template are averaged together in mean
            ablation, and are held out together in splits.
        labels: Attributes by which results can be grouped, such as `{"pronoun": "she"}`. Values become strings.
        corrupt_positions: The indices of the same names in the corrupt prompt, where they differ. Spans of the same
            name are aligned with each other. By default they are inferred from the equal tokens around them.
        character_spans: Positions that are independent of the tokenizer. Maps a name to a half-open span of
            characters in the clean text and one in the corrupt text, as in `{"subject": ((4, 10), (4, 7))}`.

    Raises:
        ValueError: A prompt or `answer` is empty, an argument has none of these forms, or `character_spans` is
            passed with a prompt that is not text.

    Example:
        >>> pair = circuits.PromptPair("Mary met", "John met", [" Tom", " Ann"], " Bob", positions={"subject": 0})
        >>> pair.answers, pair.wrong_answers
        ((' Tom', ' Ann'), (' Bob',))
    """

    clean: Prompt
    corrupt: Any  # a `Prompt`, or None in an unpaired task
    answer: Any
    wrong: Any
    positions: Mapping[str, Position]
    template: str | None
    labels: Mapping[str, str]
    corrupt_positions: Mapping[str, Position]
    character_spans: Mapping[str, CharacterSpans]

    def __init__(
        self,
        clean: Any,
        corrupt: Any = None,
        answer: Any = None,
        wrong: Any = None,
        *,
        positions: Mapping[str, Any] | None = None,
        template: Any = None,
        labels: Mapping[str, Any] | None = None,
        corrupt_positions: Mapping[str, Any] | None = None,
        character_spans: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(labels, Mapping | None):
            raise ValueError(f"labels is {labels!r}, but it must map names to values, as in {{'pronoun': 'she'}}.")
        has_wrong = wrong is not None and convert_to_python_value(wrong) not in ([], ())
        fields = {
            "clean": _parse_prompt(clean, "clean prompt"),
            "corrupt": None if corrupt is None else _parse_prompt(corrupt, "corrupt prompt"),
            "answer": None if answer is None and not has_wrong else _parse_answers(answer, "answer"),
            "wrong": _parse_answers(wrong, "wrong answer") if has_wrong else None,
            "positions": _parse_positions("positions", positions),
            "corrupt_positions": _parse_positions("corrupt_positions", corrupt_positions),
            "character_spans": _parse_character_spans(character_spans),
            "template": None if template is None else str(template),
            "labels": {str(name): str(value) for name, value in (labels or {}).items()},
        }
        if corrupt_positions and corrupt is None:
            raise ValueError("corrupt_positions is given, but there is no corrupt prompt. Omit corrupt_positions.")
        if character_spans and not all(isinstance(fields[side], str | None) for side in ("clean", "corrupt")):
            raise ValueError("character_spans needs two text prompts. For token ids or messages, use positions=.")
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PromptPair) and (self._content, self._spans) == (other._content, other._spans)

    def __hash__(self) -> int:
        return hash(self._content)

    def replace(self, **changes: Any) -> PromptPair:
        """Return a copy of the pair with the fields in `changes` replaced.

        Args:
            **changes: New values for any of the constructor's parameters. Positions are not adjusted to a new prompt.

        Returns:
            A new, validated pair.

        Raises:
            ValueError: A new value is invalid.

        Example:
            >>> pair = circuits.PromptPair("Mary said", "John said", " she", " he")
            >>> pair.replace(labels={"pronoun": "she"}).labels
            {'pronoun': 'she'}
        """
        return replace(self, **changes)

    @property
    def _content(self) -> tuple[Any, ...]:
        return self.clean, self.corrupt, self.answers, self.wrong_answers, self.template

    @property
    def _spans(self) -> tuple[Mapping[str, Any], ...]:
        return self.positions, self.corrupt_positions, self.character_spans

    @property
    def answers(self) -> tuple[TextOrIds, ...]:
        """The correct answers, each as text or a tuple of token ids. The tuple is empty if `answer` is None."""
        return () if self.answer is None else _list_alternatives(self.answer)

    @property
    def wrong_answers(self) -> tuple[TextOrIds, ...]:
        """The wrong answers, each as text or a tuple of token ids. The tuple is empty if `wrong` is None."""
        return () if self.wrong is None else _list_alternatives(self.wrong)


def convert_to_python_value(value: Any) -> Any:
    """Convert a NumPy or torch `value` to a Python list or scalar. Return any other `value` unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _parse_prompt(value: Any, description: str) -> Prompt:
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        return Chat.from_messages(value, description)
    return value if isinstance(value, Chat) else _parse_text_or_ids(value, description)


def _parse_text_or_ids(value: Any, description: str) -> TextOrIds:
    value = convert_to_python_value(value)
    if isinstance(value, str) and value:
        return value
    if isinstance(value, Sequence) and value and all(_is_integer(convert_to_python_value(item)) for item in value):
        return tuple(int(item) for item in value)
    raise ValueError(f"The {description} is {value!r}, but it must be text or a flat list of token ids, and not empty.")


def _parse_answers(value: Any, description: str) -> Any:
    """Normalize `value` to one answer, or to a tuple of answers if it is a sequence of alternatives."""

    def parse_answer(item: Any) -> Any:
        return int(item) if _is_integer(convert_to_python_value(item)) else _parse_text_or_ids(item, description)

    value = convert_to_python_value(value)
    has_alternatives = isinstance(value, Sequence) and not isinstance(value, str) and value
    return tuple(map(parse_answer, value)) if has_alternatives else parse_answer(value)


def _list_alternatives(answer: Any) -> tuple[TextOrIds, ...]:
    """Convert a normalized `answer` to a tuple of alternatives, in which a single token id becomes a 1-tuple."""
    alternatives = answer if isinstance(answer, tuple) else (answer,)
    return tuple((item,) if isinstance(item, int) else item for item in alternatives)


def _parse_positions(parameter: str, positions: Any) -> dict[str, Position]:
    if not isinstance(positions, Mapping | None):
        raise ValueError(f"{parameter} is {positions!r}, but it must map names to tokens, as in {{'subject': 3}}.")
    return {str(name): _parse_position(name, value) for name, value in (positions or {}).items()}


def _parse_position(name: str, value: Any) -> Position:
    value = convert_to_python_value(value)
    if isinstance(value, range | slice) and value.step in (None, 1):
        value = (value.start or 0, value.stop)
    if _is_integer(value):
        return int(value)
    if isinstance(value, tuple | list) and len(value) in (2, 3) and all(map(_is_integer, value)):
        return tuple(map(int, value))  # type: ignore[return-value]
    raise ValueError(f"Position {name!r} is {value!r}, but it must be a token index or a (start, stop) span.")


def _parse_character_spans(spans: Any) -> dict[str, CharacterSpans]:
    match spans:
        case None:
            return {}
        case Mapping():
            return {str(name): _parse_span_pair(name, convert_to_python_value(value)) for name, value in spans.items()}
    raise ValueError(f"character_spans is {spans!r}, but it must map names to spans, as in {{'a': ((0, 4), (0, 7))}}.")


def _parse_span_pair(name: str, value: Any) -> CharacterSpans:
    match value:
        case [[Integral() as start, Integral() as stop], [Integral() as corrupt_start, Integral() as corrupt_stop]]:
            return (int(start), int(stop)), (int(corrupt_start), int(corrupt_stop))
    raise ValueError(
        f"character_spans[{name!r}] is {value!r}, but it must be ((start, stop), (corrupt_start, corrupt_stop))."
    )
