"""Converts prompts and answers to token ids, handling BOS, chat templates and the space before an answer."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, NamedTuple

import regex

from .chat_templates import DEFAULT_CHAT_DATE, ChatRenderer, TurnLayout
from .pairs import Chat, Prompt, TextOrIds
from .spacing import SPACE_CHARACTERS, needs_space, strip_trailing_space

Ids = tuple[int, ...]

_REPLACEMENT_CHARACTER = "\N{REPLACEMENT CHARACTER}"  # the decoding of an incomplete UTF-8 sequence
_MAX_INCOMPLETE_TOKENS = 32  # the maximum number of consecutive tokens that end inside a character


class Tokenizer:
    """A wrapper of a model's Hugging Face tokenizer that never adds special tokens implicitly.

    Args:
        model: The model. If it has no tokenizer, encoding raises a ValueError, and decoding returns the ids as text.
        chat_template_kwargs: The arguments of the chat template.
        chat_date: The date that replaces the current date in the chat template.
    """

    def __init__(
        self, model: Any, chat_template_kwargs: Mapping[str, Any] | None = None, chat_date: str = DEFAULT_CHAT_DATE
    ) -> None:
        check_model_is_loaded(model)
        self._tokenizer = getattr(model, "tokenizer", None)
        self._chat_template_kwargs = chat_template_kwargs or {}
        self._chat_date = chat_date
        self._encode_suffix = cache(self._encode_suffix_uncached)
        self._decode_ids = cache(lambda ids: self.hf_tokenizer.decode(list(ids)))

    @property
    def hf_tokenizer(self) -> Any:
        """The wrapped Hugging Face tokenizer. Access raises a ValueError if the model has no tokenizer."""
        if self._tokenizer is None:
            raise ValueError("The model has no tokenizer, so it cannot encode text. Pass token ids instead.")
        return self._tokenizer

    @property
    def bos_id(self) -> int | None:
        """The id of the BOS token, or None if there is none. The EOS that TransformerLens substitutes is ignored."""
        tokenizer = self._tokenizer
        if tokenizer is None:
            return None
        is_substitute = tokenizer.init_kwargs.get("bos_token") is None and tokenizer.bos_token == tokenizer.eos_token
        return None if is_substitute else tokenizer.bos_token_id

    @cached_property
    def chat_renderer(self) -> ChatRenderer:
        """The renderer of the tokenizer's chat template."""
        return ChatRenderer(self.hf_tokenizer, self._chat_template_kwargs, self._chat_date)

    def encode_text(self, text: str) -> Ids:
        """Return the token ids of `text`, without added special tokens."""
        return tuple(self.hf_tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode_tokens(self, ids: Sequence[int]) -> list[str]:
        """Decode each of `ids` separately. A token that contains an incomplete character becomes `<token ID>`."""
        if self._tokenizer is None:
            return list(map(str, ids))
        decoded_tokens = ((token_id, self._decode_ids((token_id,))) for token_id in ids)
        return [f"<token {token_id}>" if _REPLACEMENT_CHARACTER in text else text for token_id, text in decoded_tokens]

    def decode_incrementally(self, ids: Sequence[int]) -> list[str]:
        """Return the text that each of `ids` appends. A multi-token character is assigned to its last token."""
        if self._tokenizer is None:
            return self.decode_tokens(ids)
        token_texts: list[str] = []
        start = 0
        emitted_length = 0
        for stop in range(1, len(ids) + 1):
            text = self._decode_ids(tuple(ids[start:stop]))
            if text.endswith(_REPLACEMENT_CHARACTER) and stop < len(ids) and stop - start < _MAX_INCOMPLETE_TOKENS:
                text = text.rstrip(_REPLACEMENT_CHARACTER)
                token_texts.append(text[emitted_length:])
                emitted_length = len(text)
            else:
                token_texts.append(text[emitted_length:])
                start = stop
                emitted_length = 0
        return token_texts

    def decode_text(self, ids: Sequence[int]) -> str:
        """Decode `ids` to one string."""
        return " ".join(map(str, ids)) if self._tokenizer is None else self._tokenizer.decode(list(ids))

    def format_tokens(self, ids: Sequence[int], collapsed_count: int = 0) -> str:
        """Join the decoded `ids` with `|`, replacing the first `collapsed_count` tokens with their count."""
        if collapsed_count:
            return f"[{collapsed_count} shared tokens]|{self.format_tokens(ids[collapsed_count:])}"
        return "|".join(self.decode_incrementally(ids)).replace("\n", "\\n")

    def format_answers(self, answers: Sequence[Sequence[int]]) -> str:
        """Format the first three `answers`, followed by the count of the remaining ones."""
        suffix = f" and {len(answers) - 3} more" if len(answers) > 3 else ""
        return ", ".join(repr(self.format_tokens(ids)) for ids in answers[:3]) + suffix

    def get_non_special_ids(self, d_vocab: int) -> list[int]:
        """Return the token ids below `d_vocab`, except special tokens and padding rows of the embedding."""
        if self._tokenizer is None:
            return list(range(d_vocab))
        special_ids = set(self._tokenizer.all_special_ids)
        return [token_id for token_id in range(min(d_vocab, len(self._tokenizer))) if token_id not in special_ids]

    def get_word_ids(self, d_vocab: int) -> list[int]:
        """Return token ids below `d_vocab` for sampling random text.

        These are the lowercase words among the first 10,000 ids. If there are fewer than 100 such words, all
        non-special ids in that range are returned.
        """
        if self._tokenizer is None:
            return list(range(d_vocab))
        ids = self.get_non_special_ids(min(d_vocab, 10_000))
        entries = zip(ids, self._tokenizer.convert_ids_to_tokens(ids), strict=True)
        word_ids = [token_id for token_id, token in entries if regex.fullmatch("[Ġ▁][a-z]{4,}", token or "")]
        return word_ids if len(word_ids) >= 100 else ids

    def find_token_spans(self, text: str, character_spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return the span of the tokens of `text` that overlap each of `character_spans`, or (0, 0) if none does."""
        encoding = self.hf_tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = list(enumerate(encoding["offset_mapping"]))
        token_spans = []
        for start, stop in character_spans:
            indices = [
                index for index, (token_start, token_stop) in offsets if token_start < stop and token_stop > start
            ]
            token_spans.append((indices[0], indices[-1] + 1) if indices else (0, 0))
        return token_spans

    def starts_with_space(self, token_id: int) -> bool:
        """Return whether the token `token_id` starts with a space."""
        if self._tokenizer is None or token_id < 0:
            return False
        # SentencePiece drops the leading space when it decodes a single token, so read the vocabulary entry.
        return (self._tokenizer.convert_ids_to_tokens(token_id) or "").startswith(("Ġ", "▁", " "))

    def encode_answer(self, prompt: str, answer: str, insert_space: bool = True) -> Ids:
        """Return the token ids of `answer` as a continuation of `strip_trailing_space(prompt)`.

        If `insert_space` is True, one space is inserted where `answer` starts a new word.
        """
        text = self._format_answer(prompt, answer, insert_space)
        last_word = _get_last_word(strip_trailing_space(prompt))
        # SentencePiece prepends a space to a text that is encoded in isolation, but not to one after a newline.
        return self._encode_suffix(last_word, text) or self._encode_suffix("\n", text) or self.encode_text(text)

    def encode_answers(self, prompt: str, answers: Sequence[TextOrIds], insert_space: bool) -> tuple[bool, list[Ids]]:
        """Encode `answers` as continuations of `prompt`, moving a common leading space token to the prompt.

        The prompt's last position must predict the token at which the answers differ, so a space that is a separate
        token before all `answers` belongs to the prompt.

        Returns:
            Whether a space token must follow `strip_trailing_space(prompt)`, and the token ids of each answer.
        """
        stripped_prompt = strip_trailing_space(prompt)
        last_word = _get_last_word(stripped_prompt)
        has_trailing_space = stripped_prompt != prompt

        def encode_answer_after_space(answer: TextOrIds) -> Ids | None:
            if not isinstance(answer, str):
                return answer if has_trailing_space and not self.starts_with_space(answer[0]) else None
            text = self._format_answer(prompt, answer, insert_space)
            if not text.startswith(" ") or (answer.startswith(" ") and not has_trailing_space):
                return None
            return self._encode_suffix(last_word + " ", text[1:])

        answer_ids = list(takewhile(bool, map(encode_answer_after_space, answers)))
        if len(answer_ids) == len(answers):
            return True, [ids for ids in answer_ids if ids]
        return False, self.encode_continuations(prompt, answers, insert_space)

    def encode_continuations(self, prompt: str, answers: Sequence[TextOrIds], insert_space: bool) -> list[Ids]:
        """Return the token ids of each of `answers` directly after `strip_trailing_space(prompt)`."""
        return [
            self.encode_answer(prompt, answer, insert_space) if isinstance(answer, str) else answer
            for answer in answers
        ]

    def _format_answer(self, prompt: str, answer: str, insert_space: bool) -> str:
        """Return `answer` with the leading space that it requires after `strip_trailing_space(prompt)`."""
        stripped_prompt = strip_trailing_space(prompt)
        answer = answer.rstrip(SPACE_CHARACTERS) or answer
        if answer.startswith(" "):
            return answer
        if stripped_prompt != prompt:
            return " " + answer
        is_new_word = insert_space and needs_space(prompt, answer) and not prompt.endswith(self._special_tokens)
        return " " + answer if is_new_word else answer

    @cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(self.hf_tokenizer.all_special_tokens)

    def _encode_suffix_uncached(self, prefix: str, suffix: str) -> Ids:
        """Return the ids of `suffix` in the tokenization of `prefix + suffix`, or () if it merges with `prefix`."""
        prefix_ids = self.encode_text(prefix)
        joint_ids = self.encode_text(prefix + suffix)
        return joint_ids[len(prefix_ids) :] if joint_ids[: len(prefix_ids)] == prefix_ids else ()


def _get_last_word(text: str) -> str:
    """Return the last word of `text` with its surrounding whitespace. No earlier text can merge with an answer."""
    return text[max(text.rstrip().rfind(" "), 0) :]


class EncodedPrompt(NamedTuple):
    """The token ids of a prompt, with the offsets that convert positions to token indices.

    Attributes:
        ids: The token ids, including BOS and chat template tokens.
        text: The rendered text that an answer continues, or None if the prompt is token ids.
        content_range: The token indices to which positions are relative: all except BOS, or a chat's last user turn.
        turns: The token indices of each turn of a chat.
        layouts: The location of each turn in `text`. Plain text is one turn.
        added_bos: Whether `ids` starts with a BOS token that `text` lacks.
    """

    ids: Ids
    text: str | None
    content_range: range
    turns: tuple[range, ...] = ()
    layouts: tuple[TurnLayout, ...] = ()
    added_bos: bool = False


def encode_prompt(
    tokenizer: Tokenizer, prompt: Prompt, bos: bool | str, chat: bool, verbatim: bool = False
) -> EncodedPrompt:
    """Tokenize `prompt` without its trailing space, with the settings `bos` and `chat` of a `Task`.

    `append_space` restores the space if it is a separate token before the answer. With `verbatim`, a plain text
    keeps its trailing space, since no answer follows it.
    """
    if isinstance(prompt, str) and not prompt.strip(" "):
        raise ValueError(f"The prompt {prompt!r} is blank, but it must contain text.")
    if chat and isinstance(prompt, tuple):
        raise ValueError("chat=True wraps text in a user turn, but this prompt is token ids. Use chat=False.")
    if bos is True and tokenizer.bos_id is None:
        raise ValueError('bos=True, but the model has no BOS token. Use bos="auto".')
    if chat and isinstance(prompt, str):
        prompt = Chat((("user", prompt),))
    if isinstance(prompt, Chat):
        return _encode_chat(tokenizer, prompt, bos is True)
    text = prompt if isinstance(prompt, str) else None
    ids = (
        tokenizer.encode_text(prompt if verbatim else strip_trailing_space(prompt))
        if isinstance(prompt, str)
        else prompt
    )
    needs_bos = bos is True or (bos == "auto" and text is not None)
    bos_ids = _get_missing_bos(tokenizer, ids) if needs_bos else ()
    ids = (*bos_ids, *ids)
    layouts = () if text is None else (TurnLayout(text, range(len(text)), 0),)
    content_range = range(int(ids[0] == tokenizer.bos_id), len(ids))
    return EncodedPrompt(ids, text, content_range, (), layouts, bool(bos_ids))


def _encode_chat(tokenizer: Tokenizer, chat: Chat, needs_bos: bool) -> EncodedPrompt:
    text, layouts = tokenizer.chat_renderer.render_chat(chat)
    stripped_text = strip_trailing_space(text)
    ids = tokenizer.encode_text(stripped_text)
    bos_ids = _get_missing_bos(tokenizer, ids) if needs_bos else ()
    character_spans = [(layout.characters.start, layout.characters.stop) for layout in layouts]
    token_spans = tokenizer.find_token_spans(stripped_text, character_spans)
    turns = tuple(range(start + len(bos_ids), stop + len(bos_ids)) for start, stop in token_spans)
    return EncodedPrompt((*bos_ids, *ids), text, turns[chat.last_user_turn], turns, tuple(layouts), bool(bos_ids))


def _get_missing_bos(tokenizer: Tokenizer, ids: Ids) -> Ids:
    """Return the BOS id as a 1-tuple, or () if `tokenizer` has no BOS or `ids` already starts with it."""
    bos_id = tokenizer.bos_id
    return () if bos_id is None or bos_id in ids[:1] else (bos_id,)


def encode_prompt_with_span(tokenizer: Tokenizer, prompt: str, span: tuple[int, int], chat: bool) -> tuple[Ids, range]:
    """Return the token ids of `prompt`, and the indices of the tokens that overlap the character range `span`."""
    encoded_prompt = encode_prompt(tokenizer, prompt, "auto", chat)
    return encoded_prompt.ids, locate_characters(tokenizer, encoded_prompt, [(0, *span)])[0]


def append_space(tokenizer: Tokenizer, prompt: EncodedPrompt) -> EncodedPrompt:
    """Return `prompt` with a space token appended. `content_range` includes that token if the text ends in a space."""
    assert prompt.text is not None
    ids = (*prompt.ids[: prompt.added_bos], *tokenizer.encode_text(strip_trailing_space(prompt.text) + " "))
    has_trailing_space = prompt.layouts[-1].content.endswith(tuple(SPACE_CHARACTERS))

    def extend_span(span: range) -> range:
        return range(span.start, len(ids)) if has_trailing_space and span.stop == len(prompt.ids) else span

    turns = tuple(map(extend_span, prompt.turns))
    return prompt._replace(ids=ids, content_range=extend_span(prompt.content_range), turns=turns)


def locate_characters(
    tokenizer: Tokenizer, prompt: EncodedPrompt, spans: Iterable[tuple[int, int, int]]
) -> list[range]:
    """Convert each `(turn, start, stop)` character range in `spans` to the overlapping indices into `prompt.ids`.

    Raises:
        ValueError: `prompt` is token ids, a span is out of range, or the chat template alters the span's text.
    """
    if prompt.text is None:
        raise ValueError("character_spans needs text prompts, but this prompt is token ids. Use positions=.")
    text_spans = []
    for turn, start, stop in spans:
        content, characters, shift = prompt.layouts[turn]
        if not 0 <= start <= stop <= len(content):
            raise ValueError(f"The span ({start}, {stop}) is outside the prompt's {len(content)} characters.")
        # Trailing whitespace would overlap the next word's token.
        stop = start + len(content[start:stop].rstrip() or content[start:stop])
        text_start = max(start + shift, characters.start)
        text_stop = min(stop + shift, characters.stop)
        if prompt.text[text_start : max(text_stop, 0)].strip() != content[start:stop].strip():
            raise ValueError(
                f"The chat template rewrites or removes {content[start:stop]!r} in turn {turn}, so it has no "
                "position. Write the turn as the template renders it, or move that text out of the reasoning block."
            )
        text_spans.append((text_start, text_stop) if text_start < text_stop else (0, 0))
    token_spans = tokenizer.find_token_spans(strip_trailing_space(prompt.text), text_spans)
    return [range(start + prompt.added_bos, stop + prompt.added_bos) for start, stop in token_spans]


def check_model_is_loaded(model: Any) -> None:
    """Raise a ValueError if `model` is a model name instead of a loaded model."""
    if isinstance(model, str):
        raise ValueError(f"The model is the string {model!r}. Load it first, with circuits.load_model({model!r}).")


def check_model_compatibility(model: Any, other_model: Any, parameter_name: str) -> None:
    """Check that `other_model`, passed as `parameter_name`, can run on the token id tensors of `model`.

    Raises:
        ValueError: The models differ in vocabulary size or device, or their tokenizers map a token to different ids.
    """
    if other_model.cfg.d_vocab != model.cfg.d_vocab:
        raise ValueError(
            f"The {parameter_name} model has a vocabulary of {other_model.cfg.d_vocab} tokens, but it must match the "
            f"model's {model.cfg.d_vocab}."
        )
    device = next(model.parameters()).device
    other_device = next(other_model.parameters()).device
    if other_device != device:
        raise ValueError(f"{parameter_name} is on {other_device} but model is on {device}. Move both to one device.")
    tokenizer = getattr(model, "tokenizer", None)
    other_tokenizer = getattr(other_model, "tokenizer", None)
    if tokenizer is None or other_tokenizer is None:
        return
    other_vocabulary = other_tokenizer.get_vocab()
    if any(other_vocabulary.get(token, token_id) != token_id for token, token_id in tokenizer.get_vocab().items()):
        raise ValueError(
            f"The {parameter_name} model's tokenizer maps tokens to different ids. Use a model with the same tokenizer."
        )
