"""Tokenizes a task for one model, and validates the result before the first forward pass.

1. Encode each pair's prompts and answers, and resolve its named positions to token indices.
2. Check the context length and the range of the token ids.
3. Align the two prompts if they differ in length, or in the indices of a named span.
4. Across pairs, find the common chat preamble, the common position names and evidence of a tokenizer mismatch.

Steps 1 to 3 are memoized for each pair.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from ..config.memoization import memoize
from .alignment import Alignment, AnnotatedPrompt, align_tokens
from .answer_encoding import EncodedAnswers, encode_pair_answers
from .pairs import Chat, PromptPair
from .position_rules import get_remainder_name
from .position_spans import check_position_names, resolve_positions, slice_range
from .sequences import count_common_prefix
from .task import Task
from .tokenization import EncodedPrompt, Ids, Tokenizer, append_space, encode_prompt

Side = Literal["clean", "corrupt"]
SIDES: tuple[Side, Side] = ("clean", "corrupt")
ANSWER_POSITION = re.compile(r"answer(?:\+([0-9]+))?")
"""Matches `answer`, all tokens that predict an answer token, and `answer+1`, the second of them."""


@dataclass(frozen=True)
class EncodedPair:
    """A prompt pair as the token ids of one tokenizer.

    Attributes:
        clean: The token ids of the clean prompt.
        corrupt: The token ids of the corrupt prompt. If `is_paired` is False, it aliases `clean` as a placeholder.
        answers: The token ids of each correct answer.
        wrong: The token ids of each wrong answer.
        bos: Whether the prompts start with BOS.
        positions: The indices into `clean` of each named position.
        template: The template of the `PromptPair`.
        common_position_names: The position names that all pairs of the task define.
        tokenizer_mismatch: A diagnostic message if `positions` were computed with another tokenizer, otherwise `""`.
        preamble_length: In a chat, the length of the prefix before the last user turn that all prompts have in common.
        content_range: The indices into `clean` to which declared positions are relative.
        declared_names: The position names that constrain the alignment, which excludes `end` and derived names.
        alignment: The token alignment from `clean` to `corrupt`. If None, tokens are matched by index.
        is_paired: Whether there is a corrupt prompt.
        scores_text: Whether the metric scores the tokens of `clean` itself. `answers` is then empty.
    """

    clean: Ids
    corrupt: Ids
    answers: tuple[Ids, ...]
    wrong: tuple[Ids, ...]
    bos: bool
    positions: Mapping[str, range]
    template: str | None
    common_position_names: tuple[str, ...] = ()
    tokenizer_mismatch: str = ""
    preamble_length: int = 0
    content_range: range = range(0)
    declared_names: tuple[str, ...] = ()
    alignment: Alignment | None = None
    is_paired: bool = True
    scores_text: bool = False

    @property
    def sides(self) -> tuple[Side, ...]:
        """The sides that have a prompt: clean and corrupt, or only clean if `is_paired` is False."""
        return SIDES if self.is_paired else SIDES[:1]

    @property
    def scored_sequences(self) -> tuple[Ids, ...]:
        """The token sequences that count as correct: `answers`, or all of `clean` after its first token."""
        return (self.clean[1:],) if self.scores_text else self.answers

    def get_output_start(self, side: Side) -> int:
        """Return the index of the first token on `side` at which logits are read."""
        return 0 if self.scores_text else len(self.get_prompt(side)) - 1

    def get_prompt(self, side: Side) -> Ids:
        """Return the token ids of the prompt on `side`."""
        return self.clean if side == "clean" else self.corrupt

    @cached_property
    def common_prefix_length(self) -> int:
        """The number of leading tokens that are equal and aligned in both prompts, excluding a prompt's last token."""
        if not self.is_paired:
            return 0
        prefix_length = count_common_prefix(self.clean[:-1], self.corrupt[:-1])
        return prefix_length if self.alignment is None else min(prefix_length, self.alignment.count_identity_prefix())

    @cached_property
    def continuations(self) -> tuple[Ids, ...]:
        """The minimal set of token sequences to append to the prompt for teacher forcing of all answers."""
        answer_inputs = dict.fromkeys(answer[:-1] for answer in self.answers + self.wrong)
        proper_prefixes = {ids[:length] for ids in answer_inputs for length in range(len(ids))}
        return tuple(ids for ids in answer_inputs if ids not in proper_prefixes) or ((),)

    @cached_property
    def length(self) -> int:
        """The maximum token count of a prompt followed by a continuation."""
        return max(len(self.clean), len(self.corrupt)) + max(map(len, self.continuations))

    def map_indices(self, source_side: Side, target_side: Side) -> list[int]:
        """Return the aligned index on `target_side` for each token index on `source_side`, including answer tokens."""
        if self.alignment is None or source_side == target_side:
            return list(range(self.length))
        alignment = self.alignment if source_side == "clean" else self.alignment.reverse()
        return alignment.map_indices(self.length)

    def locate_position_in_prompt(self, side: Side, position: str) -> Sequence[int] | None:
        """Return the token indices of `position` in the `side` prompt, or None if this pair has no such position."""
        if self.is_answer_position(position):
            return self._locate_answer_position(side, position, self.answers[:1])
        clean_indices = self.locate_position(position)
        if not clean_indices or side == "clean" or self.alignment is None:
            return clean_indices
        if position in ("end", "-1"):
            return range(len(self.corrupt) - 1, len(self.corrupt))
        return self.alignment.map_span(clean_indices)

    def get_corrupt_span(self, name: str) -> range:
        """Return the indices into `corrupt` that are aligned with the position `name`."""
        if self.alignment is None:
            return self.positions[name]
        indices = self.alignment.map_span(self.positions[name])
        return range(indices[0], indices[-1] + 1)

    @property
    def remainder_name(self) -> str:
        """The name of the position that covers `unnamed_indices`: `"other"`, or `"unnamed"` on a name conflict."""
        return get_remainder_name(self.common_position_names)

    @cached_property
    def unnamed_indices(self) -> list[int]:
        """The indices into `clean`, except the last, that are outside all `common_position_names`."""
        named_indices = {index for name in self.common_position_names for index in self.positions[name]}
        return [index for index in range(len(self.clean) - 1) if index not in named_indices]

    def is_answer_position(self, position: str) -> bool:
        """Return whether `position` matches `ANSWER_POSITION`. A declared or derived name takes precedence."""
        return position not in self.positions and ANSWER_POSITION.fullmatch(position) is not None

    def _locate_answer_position(self, side: Side, position: str, answers: Sequence[Ids]) -> range | None:
        """Return the indices of `position` among the tokens that predict the longest of `answers`, or the text."""
        if not self.scored_sequences:
            return None
        start = self.get_output_start(side)
        indices = range(start, start + max(map(len, answers or self.scored_sequences)))
        offset = position.partition("+")[2]
        return indices[int(offset) : int(offset) + 1] if offset else indices

    def locate_position(self, position: str) -> Sequence[int] | None:
        """Return the indices into `clean` of `position`, or None if this pair has no such position.

        Args:
            position: A declared name, `"end"`, `"bos"`, `remainder_name`, a token index that excludes BOS, or an
                answer position. The indices of the last continue into the teacher-forced answer tokens, and are empty
                if this pair's answers are too short.

        Raises:
            ValueError: `position` depends on named positions that were computed with another tokenizer.
        """
        if self.tokenizer_mismatch and (position in self.positions or position == self.remainder_name):
            raise ValueError(
                f"the named positions were probably counted with another tokenizer, since {self.tokenizer_mismatch}. "
                "Build the task for this model, or use indices such as by_position=[-2, -1]."
            )
        if position in self.positions:
            return self.positions[position]
        if self.is_answer_position(position):
            return self._locate_answer_position("clean", position, self.answers + self.wrong)
        if position == self.remainder_name:
            return self.unnamed_indices
        if position == "bos":
            return range(1) if self.bos else None
        if position != "end" and not position.removeprefix("-").isdecimal():
            return None
        index = -1 if position == "end" else int(position)
        return slice_range(range(self.bos, len(self.clean)), index) or None


def encode_task(model: Any, task: Task) -> list[EncodedPair]:
    """Tokenize each pair of `task` with the tokenizer of `model`.

    Raises:
        ValueError: `model` cannot run a pair, a position is invalid, or a pair's prompts differ in token length and
            `task.align_end` is False.
    """
    if not isinstance(task, Task):
        raise ValueError(f"The task is a {type(task).__name__}, but it must be a Task. Use Task(pairs).")
    tokenizer = task.create_tokenizer(model)
    cfg = model.cfg
    chat_settings = (task.chat, task.chat_date, json.dumps(task.chat_template_kwargs))
    cache_key = (
        id(cfg),
        id(getattr(model, "tokenizer", None)),
        task.bos,
        task.insert_space,
        task.metric_name,
        task.resolved_metric.is_function,
        chat_settings,
        get_derived_names(task),
    )
    encoded_pairs = []
    for index, pair in enumerate(task):
        try:
            encoded_pairs.append(memoize(pair, cache_key, partial(_encode_pair, tokenizer, cfg, task, pair)))
        except ValueError as error:
            raise ValueError(f"In {task.describe_origin(index)}: {error}") from None
    if not task.align_end:
        _check_equal_lengths(tokenizer, task, encoded_pairs)
    if encoded_pairs[0].preamble_length:
        preambles = (pair.get_prompt(side)[: pair.preamble_length] for pair in encoded_pairs for side in SIDES)
        preamble_length = count_common_prefix(*preambles)
        encoded_pairs = [replace(pair, preamble_length=preamble_length) for pair in encoded_pairs]
    if not any(pair.positions for pair in encoded_pairs):
        return encoded_pairs
    names = encoded_pairs[0].positions if task.position_rules is None else task.position_rules.names
    common_names = tuple(name for name in names if all(name in pair.positions for pair in encoded_pairs))
    mismatch = _detect_tokenizer_mismatch(task, encoded_pairs)
    return [replace(pair, common_position_names=common_names, tokenizer_mismatch=mismatch) for pair in encoded_pairs]


def describe_tokenization(model: Any, task: Task) -> dict[str, Any]:
    """Return the settings of `task` that affect its token ids on `model`, for a result's provenance."""
    settings: dict[str, Any] = {} if task.insert_space else {"answers": "verbatim"}
    if task.chat or any(isinstance(pair.clean, Chat) for pair in task):
        if task.chat_template_kwargs:
            settings["chat_template_kwargs"] = json.dumps(task.chat_template_kwargs, ensure_ascii=False)
        if task.create_tokenizer(model).chat_renderer.uses_date:
            settings["chat_date"] = task.chat_date
    return settings


def get_derived_names(task: Task) -> tuple[str, ...]:
    """Return the position names of `task` that were derived from its tokens instead of declared by its pairs."""
    rules = task.position_rules
    return rules.names if rules is not None and rules.is_derived else ()


def _encode_pair(tokenizer: Tokenizer, cfg: Any, task: Task, pair: PromptPair) -> EncodedPair:
    has_answers = task.has_answers and task.metric != "text_logprob"
    clean = encode_prompt(tokenizer, pair.clean, task.bos, task.chat, verbatim=not has_answers)
    corrupt = clean
    if pair.corrupt is not None:
        corrupt = encode_prompt(tokenizer, pair.corrupt, task.bos, task.chat, verbatim=not has_answers)
    last_content_token = clean.content_range[-1:]
    answers = (
        encode_pair_answers(tokenizer, task, pair, clean, corrupt) if has_answers else EncodedAnswers((), (), False)
    )
    if answers.needs_space_token:
        clean = append_space(tokenizer, clean)
        corrupt = append_space(tokenizer, corrupt)
    positions = resolve_positions(tokenizer, pair, "clean", clean)
    corrupt_positions = resolve_positions(tokenizer, pair, "corrupt", corrupt) if task.is_paired else {}
    if positions.get("end") == last_content_token:
        # A chat's generation prompt or a space token can follow the content.
        positions["end"] = range(len(clean.ids) - 1, len(clean.ids))
    check_position_names(pair, positions, corrupt_positions, len(clean.ids))
    encoded_pair = EncodedPair(
        clean.ids,
        corrupt.ids,
        answers.correct,
        answers.wrong,
        bos=clean.ids[0] == tokenizer.bos_id,
        positions=positions,
        template=pair.template,
        preamble_length=clean.content_range.start if clean.turns else 0,
        content_range=clean.content_range,
        declared_names=tuple(name for name in positions if name not in ("end", *get_derived_names(task))),
        is_paired=task.is_paired,
        scores_text=not (has_answers or task.is_paired) and task.metric in ("text_logprob", "kl"),
    )
    if encoded_pair.scores_text and len(clean.ids) < 2:
        raise ValueError("The text has one token, so it has no next token to score. Pass a longer text, or answers.")
    _check_model_limits(cfg, encoded_pair)
    clean_spans = {name: positions[name] for name in encoded_pair.declared_names}
    corrupt_spans = {name: span for name, span in corrupt_positions.items() if name in clean_spans}
    if len(clean.ids) == len(corrupt.ids) and corrupt_spans.items() <= clean_spans.items():
        return encoded_pair
    source = _annotate_prompt(tokenizer, clean, clean_spans)
    target = _annotate_prompt(tokenizer, corrupt, corrupt_spans)
    return replace(encoded_pair, alignment=align_tokens(source, target))


def _annotate_prompt(tokenizer: Tokenizer, prompt: EncodedPrompt, spans: Mapping[str, range]) -> AnnotatedPrompt:
    word_starts = {index for index, token_id in enumerate(prompt.ids) if tokenizer.starts_with_space(token_id)}
    return AnnotatedPrompt(prompt.ids, spans, word_starts)


def _detect_tokenizer_mismatch(task: Task, encoded_pairs: Sequence[EncodedPair]) -> str:
    """Return a diagnostic message if the positions of `task` were computed with another tokenizer, otherwise `""`.

    A mismatch is detected if the position `end` is not the last token, or if the prompt lengths in `encoded_pairs`
    are inconsistent with `task.fitted_lengths`.
    """
    for index, pair in enumerate(encoded_pairs):
        end_span = pair.positions.get("end")
        if end_span is not None and end_span.stop != len(pair.clean) and isinstance(task[index].clean, str):
            return f"end is not the last token of {task.describe_origin(index)}"
    lengths = sorted({len(pair.clean) - pair.bos for pair in encoded_pairs})
    if task.fitted_lengths is not None and len(lengths) > 1:
        return f"they are the same for every prompt, and the prompts have {lengths[0]} to {lengths[-1]} tokens"
    if task.fitted_lengths and lengths[0] not in task.fitted_lengths:
        return f"they are for prompts of {task.fitted_lengths[0]} tokens, and these have {lengths[0]}"
    return ""


def _check_model_limits(cfg: Any, pair: EncodedPair) -> None:
    """Raise a ValueError if `pair` exceeds the context length or the vocabulary size in `cfg`."""
    if pair.length > cfg.n_ctx and not pair.answers:
        raise ValueError(
            f"The text has {pair.length} tokens, but the model's context is {cfg.n_ctx}. Shorten it, or split it into "
            "several texts."
        )
    if pair.length > cfg.n_ctx:
        raise ValueError(
            f"The prompt and its answer need {pair.length} tokens, but the model's context is {cfg.n_ctx}. "
            "Shorten the prompt."
        )
    _check_token_ids((pair.clean, pair.corrupt), cfg.d_vocab)
    _check_token_ids(pair.answers + pair.wrong, cfg.d_vocab_out if cfg.d_vocab_out > 0 else cfg.d_vocab)


def _check_token_ids(sequences: Sequence[Ids], vocabulary_size: int) -> None:
    if invalid_ids := [token_id for ids in sequences for token_id in ids if not 0 <= token_id < vocabulary_size]:
        raise ValueError(
            f"Token id {invalid_ids[0]} is outside the model's vocabulary of {vocabulary_size}. "
            "The ids may come from another tokenizer: pass the prompts and answers as text."
        )


def _check_equal_lengths(tokenizer: Tokenizer, task: Task, encoded_pairs: Sequence[EncodedPair]) -> None:
    """Raise `ValueError` if the clean and corrupt prompts of any of `encoded_pairs` differ in token length."""
    unequal_indices = [index for index, pair in enumerate(encoded_pairs) if len(pair.clean) != len(pair.corrupt)]
    if not unequal_indices:
        return
    first_index, *other_indices = unequal_indices
    pair = encoded_pairs[first_index]
    excerpt = slice(max(pair.common_prefix_length - 3, 0), pair.common_prefix_length + 12)
    lines = [
        f"In {task.describe_origin(first_index)}: the clean prompt has {len(pair.clean)} tokens but the corrupt one "
        f"has {len(pair.corrupt)}, so their positions do not correspond:",
        f"  clean    ...|{tokenizer.format_tokens(pair.clean[excerpt])}|...",
        f"  corrupt  ...|{tokenizer.format_tokens(pair.corrupt[excerpt])}|...",
    ]
    if other_indices:
        origins = ", ".join(map(task.describe_origin, other_indices[:8])) + (", ..." if len(other_indices) > 8 else "")
        lines.append(f"The lengths also differ in {len(other_indices)} more: {origins}.")
    lines.append(
        "Use words of the same token length, drop such pairs with task.aligned(model), "
        'or align their tokens with task.aligned(model, "end") (--align drop or --align end).'
    )
    raise ValueError("\n".join(lines))
