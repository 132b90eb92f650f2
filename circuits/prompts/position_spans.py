"""Resolves the named positions that a pair declares to ranges of token indices, and validates their names."""

from collections.abc import Mapping

from .pairs import Position, PromptPair
from .tokenization import EncodedPrompt, Tokenizer, locate_characters


def resolve_positions(tokenizer: Tokenizer, pair: PromptPair, side: str, prompt: EncodedPrompt) -> dict[str, range]:
    """Convert the positions and character spans that `pair` declares for `side` to indices into `prompt.ids`.

    Raises:
        ValueError: A position is out of range, is declared twice, or covers no token of the clean prompt.
    """
    is_clean = side == "clean"
    positions = pair.positions if is_clean else pair.corrupt_positions
    spans = {name: _resolve_position(position, prompt) for name, position in positions.items()}
    for name, span in spans.items():
        if not span:
            prompt_name = "prompt" if is_clean else "corrupt prompt"
            raise ValueError(
                f"Position {name!r} is {positions[name]}, outside the {prompt_name}'s {len(prompt.content_range)} "
                "tokens. Indices start at 0 and exclude BOS."
            )
    if not pair.character_spans:
        return spans
    character_spans = [(0, *(clean if is_clean else corrupt)) for clean, corrupt in pair.character_spans.values()]
    for name, span in zip(pair.character_spans, locate_characters(tokenizer, prompt, character_spans), strict=True):
        if name in spans:
            raise ValueError(f"The position {name!r} is in both positions and character_spans. Remove one.")
        if span:
            spans[name] = span
        elif is_clean:
            raise ValueError(f"character_spans[{name!r}] covers no token of the clean prompt. Extend or remove it.")
    return spans


def _resolve_position(position: Position, prompt: EncodedPrompt) -> range:
    """Return the indices into `prompt.ids` of `position`, or an empty range if it is out of bounds."""
    if isinstance(position, int) or len(position) == 2:
        return slice_range(prompt.content_range, position)
    turn, start, stop = position
    is_valid_turn = -len(prompt.turns) <= turn < len(prompt.turns)
    return slice_range(prompt.turns[turn], (start, stop)) if is_valid_turn else range(0)


def slice_range(indices: range, position: int | tuple[int, int]) -> range:
    """Return the subrange of `indices` at the index or span `position`, or an empty range if it is out of bounds."""
    if isinstance(position, int):
        position = (position, len(indices) if position == -1 else position + 1)
    start, stop = position
    is_in_bounds = -len(indices) <= start < len(indices) and stop <= len(indices)
    return indices[start:stop] if is_in_bounds else range(0)


def check_position_names(
    pair: PromptPair, clean_spans: Mapping[str, range], corrupt_spans: Mapping[str, range], token_count: int
) -> None:
    """Reject names that occur only in `corrupt_spans`, and names in `clean_spans` that redefine a built-in position.

    Args:
        pair: The pair that declares the positions.
        clean_spans: The resolved positions of the clean prompt.
        corrupt_spans: The resolved positions of the corrupt prompt.
        token_count: The length of the clean prompt, whose last token is the position `end`.
    """
    if unknown_names := corrupt_spans.keys() - clean_spans.keys():
        raise ValueError(f"corrupt_positions has {min(unknown_names)!r}, which positions lacks. Declare it in both.")
    for name in clean_spans:
        if name == "bos" or name.removeprefix("-").isdecimal():
            raise ValueError(f"A position is named {name!r}, which always means BOS or a token index. Rename it.")
    end_span = clean_spans.get("end", range(token_count - 1, token_count))
    # In a text prompt, a misplaced `end` indicates a tokenizer mismatch, which is an error only if positions are used.
    if len(end_span) > 1 or (end_span.stop != token_count and not isinstance(pair.clean, str)):
        raise ValueError(
            f"The position 'end' is {pair.positions.get('end', end_span)}, but that name always means the prompt's "
            "last token. Rename it, or set it to -1."
        )
