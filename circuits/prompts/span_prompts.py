"""Parses prompts that a table stores as lists of text spans, each of which becomes a named position."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from .pairs import CharacterSpans


class Span(NamedTuple):
    """A substring of a prompt, with an optional position name."""

    name: str | None
    text: str


def parse_spans(value: Any) -> list[Span] | None:
    """Parse `value` as a list of spans, or return None if it has another form.

    The accepted forms are `{name: text}`, and a list of strings, `[name, text]` pairs or `{"name", "text"}` objects.
    """
    if isinstance(value, Mapping) and "role" not in value and not value.keys() & {"prompt", "text"}:
        value = list(value.items())
    spans = list(map(_parse_span, value)) if isinstance(value, list | tuple) else []
    return [span for span in spans if span is not None] if spans and None not in spans else None


def _parse_span(item: Any) -> Span | None:
    match item:
        case {"role": _} | {"type": _}:  # a chat message, or a content block of one
            return None
        case [str(name), str(text)] | {"name": str(name), "text": str(text)} | {"label": str(name), "text": str(text)}:
            return Span(name, text)
        case str(text) | {"text": str(text)}:
            return Span(None, text)
    return None


def join_spans(clean: list[Span], corrupt: list[Span]) -> tuple[str, str, dict[str, CharacterSpans]]:
    """Concatenate the spans of `clean` and of `corrupt`, and return both texts and their `character_spans`.

    If no span has a name, the names are `span1`, `span2` and so on.

    Raises:
        ValueError: The span names differ between the prompts or repeat in one, or the spans lack spaces.
    """
    _check_spaces(clean)
    _check_spaces(corrupt)
    clean_offsets = _compute_offsets(clean)
    corrupt_offsets = _compute_offsets(corrupt)
    if clean_offsets.keys() != corrupt_offsets.keys():
        raise ValueError(
            f"The clean prompt has the spans {', '.join(clean_offsets)}, but the corrupt prompt has "
            f"{', '.join(corrupt_offsets)}. Give both the same spans."
        )
    character_spans = {
        name: ((start, stop), corrupt_offsets[name]) for name, (start, stop) in clean_offsets.items() if start < stop
    }
    return _concatenate_spans(clean), _concatenate_spans(corrupt), character_spans


def _concatenate_spans(spans: list[Span]) -> str:
    return "".join(span.text for span in spans)


def _check_spaces(spans: list[Span]) -> None:
    """Reject `spans` that appear to be words without separating spaces, which concatenation would merge."""
    boundaries = [previous.text[-1:] + current.text[:1] for previous, current in pairwise(spans)]
    if not boundaries or any(character.isspace() for character in "".join(boundaries)):
        return
    merges_words = any(boundary.isascii() and boundary.isalpha() for boundary in boundaries)
    if merges_words or not any(span.name for span in spans):
        raise ValueError(
            f"The spans would be joined into {_concatenate_spans(spans)[:60]!r}, with no space between any two. "
            'Include the spaces, as in ["When", " Mary"], or provide text and the column character_spans.'
        )


def _compute_offsets(spans: list[Span]) -> dict[str, tuple[int, int]]:
    """Return the character range of each named span in the concatenation of `spans`.

    A range excludes surrounding whitespace, which may belong to a token of the next span.
    """
    is_numbered = len(spans) > 1 and not any(span.name for span in spans)
    offsets: dict[str, tuple[int, int]] = {}
    stops = accumulate(len(span.text) for span in spans)
    for ordinal, (span, stop) in enumerate(zip(spans, stops, strict=True), 1):
        name = f"span{ordinal}" if is_numbered else span.name
        if name in offsets:
            raise ValueError(f"Two spans of one prompt are named {name!r}. Rename one.")
        if name:
            start = stop - len(span.text.lstrip())
            offsets[name] = (start, start + len(span.text.strip()))
    return offsets
