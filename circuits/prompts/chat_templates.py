"""Renders a conversation in a tokenizer's chat template, up to the token that predicts the answer."""

import datetime
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError, UndefinedError

from .pairs import Chat
from .sequences import count_common_prefix

DEFAULT_CHAT_DATE = "2026-01-01"
_RESERVED_KWARGS = frozenset(
    {"conversation", "messages", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message"}
)
# Private-use characters, which templates neither strip nor escape.
_TURN_MARKER, _REPLY_MARKER = "\U000f0000", "\U000f0001"
_TAG = r"<{0}(?:\w+[:|])?think(?:ing)?(?::\w+)?>|\[{0}THINK\]"
_OPENING_TAG, _CLOSING_TAG, _REASONING_TAG = (re.compile(_TAG.format(slash)) for slash in ("", "/", "/?"))
_TRAILING_TAGS = re.compile(rf"(?:(?:{_REASONING_TAG.pattern})\s*)+\Z")
_DATE_DIRECTIVE = re.compile(r"%(-?)([aAbBcdDeFhHIjmMpSTuUwWxXyYzZ])")


class TurnLayout(NamedTuple):
    """The location of a chat turn in the rendered text.

    Attributes:
        content: The text of the turn before rendering.
        characters: The indices into the rendered text that the template copied verbatim from `content`.
        shift: An index into the rendered text, minus the corresponding index into `content`.
    """

    content: str
    characters: range
    shift: int


class ChatRenderer:
    """Renders chats in the template of `tokenizer`, with the arguments `kwargs` and a fixed `date`."""

    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any], date: str) -> None:
        if not tokenizer.chat_template:
            raise ValueError(
                "A chat needs a chat template, and this tokenizer has none. Pass plain text with chat=False."
            )
        self._tokenizer = tokenizer
        self._kwargs = kwargs
        template = tokenizer.get_chat_template(tools=kwargs.get("tools"))
        if unused_names := [name for name in kwargs if not re.search(rf"\b{re.escape(name)}\b", template)]:
            raise ValueError(
                f"chat_template_kwargs has {unused_names[0]!r}, which this model's chat template does not read. "
                "Correct the name, or remove it."
            )
        self.uses_date = "strftime_now" in template
        self._template = _define_date_macro(template, parse_chat_date(date)) if self.uses_date else template

    def render_chat(self, chat: Chat) -> tuple[str, list[TurnLayout]]:
        """Render `chat` up to the start of the answer, and return the text and the location of each turn in it.

        The whitespace around each turn is stripped, as in most templates, except at the end of a prefill.

        Raises:
            ValueError: A turn contains the template's control strings, or the template rejects or omits a turn.
        """
        if control_strings := [
            string for string in self._control_strings for _, content in chat.turns if string in content
        ]:
            raise ValueError(
                f"The chat template is applied automatically, but the text already contains its "
                f"{control_strings[0]!r}. Pass rendered text as a string, with chat=False."
            )
        stripped_chat = Chat(tuple((role, content.strip()) for role, content in chat.turns))
        if chat.has_prefill:
            stripped_chat = _replace_content(stripped_chat, len(chat.turns) - 1, chat.turns[-1][1].lstrip())
        text = self._render_prompt(stripped_chat)
        layouts = []
        for turn, (_, content) in enumerate(chat.turns):
            characters, offset = self._locate_turn(stripped_chat, turn, text)
            leading_whitespace = len(content) - len(content.lstrip())
            layouts.append(TurnLayout(content, characters, characters.start - offset - leading_whitespace))
        return text, layouts

    def _locate_turn(self, chat: Chat, turn: int, text: str) -> tuple[range, int]:
        """Return the range of `text` that is copied from `turn` of `chat`, and its offset in the turn's content."""
        content = chat.turns[turn][1]
        start = self._find_marker(chat, turn, _TURN_MARKER)
        prefix_length = count_common_prefix(text[start:], content)
        if prefix_length == len(content):
            return range(start, start + prefix_length), 0
        # The template has edited the content, typically by reformatting or removing its reasoning.
        stop = self._find_marker(chat, turn, content + _TURN_MARKER)
        suffix_length = count_common_prefix(text[:stop][::-1], content[::-1])
        if prefix_length > suffix_length:
            return range(start, start + prefix_length), 0
        return range(stop - suffix_length, stop), len(content) - suffix_length

    def _find_marker(self, chat: Chat, turn: int, content: str) -> int:
        """Render `chat` with `turn` replaced by `content`, and return the index of the turn marker."""
        index = self._render_prompt(_replace_content(chat, turn, content)).find(_TURN_MARKER)
        if index < 0:
            raise ValueError(f"The chat template omits turn {turn} ({chat.turns[turn][0]}). Merge it into another.")
        return index

    def _render_prompt(self, chat: Chat) -> str:
        return self._render_prefill(chat) if chat.has_prefill else self._render_generation_prompt(chat)

    def _render_generation_prompt(self, chat: Chat) -> str:
        """Render `chat` with its generation prompt, extended past any reasoning block or channel header."""
        generation_prompt = self._apply_template(chat, add_generation_prompt=True)
        try:
            reply_prefix = self._render_truncated_chat(Chat((*chat.turns, ("assistant", ""))))
        except ValueError:  # some templates reject an assistant turn that has no reasoning field
            reply_prefix = ""
        if reply_prefix.startswith(generation_prompt) and not _find_trailing_opening_tag(reply_prefix):
            return reply_prefix
        if opening_tag := _find_trailing_opening_tag(generation_prompt):
            # The opening and the closing tag start with the same character.
            tag_index = max(count_common_prefix(generation_prompt, reply_prefix) - 1, 0)
            if _CLOSING_TAG.search(reply_prefix, tag_index):
                return reply_prefix
            closing_tag = f"{opening_tag[0]}/{opening_tag[1:]}"
            return generation_prompt + (f"\n{closing_tag}\n\n" if generation_prompt.endswith("\n") else closing_tag)
        # Cohere's templates open the reasoning with one special token, and the answer with another.
        return reply_prefix if reply_prefix and generation_prompt.endswith("_THINKING|>") else generation_prompt

    def _render_prefill(self, chat: Chat) -> str:
        """Render `chat` to the end of its prefill, restoring a reasoning block that the template drops or repeats."""
        text = self._render_truncated_chat(chat)
        content = chat.turns[-1][1]
        if not _REASONING_TAG.search(content):
            return text
        generation_prompt = self._apply_template(Chat(chat.turns[:-1]), add_generation_prompt=True)
        header = _TRAILING_TAGS.sub("", generation_prompt)
        reply = text[count_common_prefix(header, text) :]
        has_all_text = all(segment.strip() in reply for segment in _REASONING_TAG.split(content))
        has_same_tags = len(_CLOSING_TAG.findall(reply)) == len(_CLOSING_TAG.findall(content))
        if has_all_text and has_same_tags and len(_OPENING_TAG.findall(reply)) == 1:
            return text
        if _OPENING_TAG.match(content):
            return header + content
        return generation_prompt + content if _find_trailing_opening_tag(generation_prompt) else text

    def _render_truncated_chat(self, chat: Chat) -> str:
        """Render `chat`, and truncate it at a marker appended to its last turn.

        Unlike `continue_final_message=True`, this preserves trailing whitespace and accepts reformatted reasoning.
        """
        marked_chat = _replace_content(chat, len(chat.turns) - 1, chat.turns[-1][1] + _REPLY_MARKER)
        text, marker, _ = self._apply_template(marked_chat, add_generation_prompt=False).partition(_REPLY_MARKER)
        if not marker:
            raise ValueError("The chat template omits the assistant's last turn. Remove that turn.")
        return text

    def _apply_template(self, chat: Chat, *, add_generation_prompt: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._kwargs,
            )
        except (UndefinedError, TypeError, AttributeError, LookupError, ArithmeticError) as error:
            raise ValueError(
                f"The chat template fails on these turns ({type(error).__name__}: {error}). If it needs an argument, "
                "such as a list of tools, pass that in chat_template_kwargs. Otherwise pass the prompts as plain text."
            ) from error
        except TemplateError as error:
            raise ValueError(f"The chat template rejects these turns ({error}). Change their roles or order.") from None

    @cached_property
    def _control_strings(self) -> list[str]:
        """The special tokens and delimiters that the template renders around a user turn, except reasoning tags."""
        text = self._apply_template(Chat((("user", _TURN_MARKER),)), add_generation_prompt=True)
        prefix, _, suffix = text.partition(_TURN_MARKER)
        tokens = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in prefix + suffix]
        delimiters = [prefix.strip().rpartition("\n")[2], suffix.strip()]
        strings = tokens + [delimiter for delimiter in delimiters if len(delimiter) > 3 and not delimiter.isalnum()]
        return [string for string in strings if not _REASONING_TAG.fullmatch(string)]


def parse_chat_date(value: Any) -> datetime.date:
    """Convert `value`, a date or an ISO 8601 string, to a date."""
    try:
        return datetime.datetime.fromisoformat(str(value)).date()
    except ValueError:
        raise ValueError(f'chat_date is {value!r}, but it must be a date such as "{DEFAULT_CHAT_DATE}".') from None


def validate_template_kwargs(kwargs: Any) -> dict[str, Any]:
    """Return a deep copy of `kwargs`. They are saved with tasks and results, so they must be JSON values."""
    if not isinstance(kwargs, Mapping):
        raise ValueError(
            f"chat_template_kwargs is {kwargs!r}, but it must be a dict, as in {{'enable_thinking': False}}."
        )
    if reserved := _RESERVED_KWARGS & kwargs.keys():
        raise ValueError(f"chat_template_kwargs has {min(reserved)!r}, which the task sets itself. Remove it.")
    try:
        return json.loads(json.dumps(dict(kwargs)))
    except TypeError as error:
        raise ValueError(f"chat_template_kwargs must hold only JSON values: {error}.") from None


def _define_date_macro(template: str, date: datetime.date) -> str:
    """Prepend to `template` a macro that shadows `strftime_now` with `date`, since a function cannot be passed in."""
    filters = ""
    for flag, letter in sorted(set(_DATE_DIRECTIVE.findall(template))):
        value = date.strftime(f"%{letter}")
        if flag:  # `%-d` is `%d` without padding
            value = value.lstrip("0 ") or "0"
        filters += f' | replace("%{flag}{letter}", {json.dumps(value)})'
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def _find_trailing_opening_tag(text: str) -> str | None:
    """Return the opening reasoning tag at the end of `text`, or None."""
    match = re.search(rf"({_OPENING_TAG.pattern})\s*\Z", text)
    return match[1] if match else None


def _replace_content(chat: Chat, turn: int, content: str) -> Chat:
    """Return a copy of `chat` in which the turn at index `turn` has the text `content`."""
    return Chat((*chat.turns[:turn], (chat.turns[turn][0], content), *chat.turns[turn + 1 :]))
