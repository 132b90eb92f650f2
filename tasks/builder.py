"""Fills templates and samples distinct prompt pairs, for `from_template` and the built-in tasks."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from random import Random
from string import Formatter
from typing import Any

from circuits.config import emit_warning
from circuits.config.notes import store_warnings
from circuits.prompts.pairs import Chat, Position, Prompt, PromptPair
from circuits.prompts.task import MAX_PAIRS, Task
from circuits.prompts.tokenization import (
    EncodedPrompt,
    Tokenizer,
    check_model_is_loaded,
    encode_prompt,
    locate_characters,
)

MAX_ATTEMPTS_PER_PAIR = 300
GPT2_NAMES = ("gpt2", "gpt2-small", "openai-community/gpt2")

Template = str | Chat
"""A format string, or a chat whose turns are format strings."""


class TooFewPairsError(ValueError):
    """The templates and words yield fewer than the requested number of valid pairs."""


class TaskBuilder:
    """Builds a task by rejection sampling, with the tokenization settings of the resulting task.

    Args:
        model: The model whose tokenizer determines token lengths and positions.
        pair_count: The number of pairs to sample.
        settings: Keyword arguments of `Task`.

    Raises:
        ValueError: `pair_count` or `settings` is invalid. Both are checked before any sampling.
    """

    def __init__(self, model: Any, pair_count: int, settings: Mapping[str, Any]) -> None:
        is_integer = isinstance(pair_count, Integral) and not isinstance(pair_count, bool)
        if not is_integer or not 1 <= pair_count <= MAX_PAIRS:
            raise ValueError(
                f"n is {pair_count!r}, which would give an empty or oversized task. "
                f"Use an integer from 1 to {MAX_PAIRS:,}."
            )
        self._pair_count: int = int(pair_count)
        self._settings: Mapping[str, Any] = settings
        prototype = Task([PromptPair("clean", "corrupt", "answer")], **settings)
        self._chat: bool = prototype.chat
        self.align_end: bool = prototype.align_end
        self.tokenizer: Tokenizer = prototype.create_tokenizer(model)
        self._encode_prompt: Callable[[Prompt], EncodedPrompt] = lru_cache(8)(self._encode_prompt_uncached)

    def _encode_prompt_uncached(self, prompt: Prompt) -> EncodedPrompt:
        return encode_prompt(self.tokenizer, prompt, bos=False, chat=self._chat)

    def have_equal_lengths(self, clean: Prompt, corrupt: Prompt) -> bool:
        """Return whether `clean` and `corrupt` have the same number of tokens."""
        return len(self._encode_prompt(clean).ids) == len(self._encode_prompt(corrupt).ids)

    def locate_slots(self, template: Template, values: Mapping[str, Any]) -> tuple[Template, list[Position | None]]:
        """Fill `template` with `values`, and return the prompt and each slot's position, or None for an empty slot."""
        prompt, character_spans = _format_template(template, values)
        encoded_prompt = self._encode_prompt(prompt)
        token_spans = locate_characters(self.tokenizer, encoded_prompt, character_spans)
        positions: list[Position | None] = []
        for (turn, _, _), token_span in zip(character_spans, token_spans, strict=True):
            offset = (encoded_prompt.turns[turn] if encoded_prompt.turns else encoded_prompt.content_range).start
            start = token_span.start - offset
            stop = token_span.stop - offset
            if not token_span:
                positions.append(None)
            elif isinstance(template, Chat):
                positions.append((turn, start, stop))
            else:
                positions.append(start if len(token_span) == 1 else (start, stop))
        return prompt, positions

    def fill_template(self, template: Template, values: Mapping[str, Any]) -> tuple[Template, dict[str, Any]]:
        """Fill `template` with `values`, and return the prompt and its slot positions by name.

        For a text prompt, the positions also include `end`.
        """
        names = get_slot_names(template)
        prompt, slots = self.locate_slots(template, values)
        positions = {name: position for name, position in zip(names, slots, strict=True) if position is not None}
        if isinstance(prompt, str):
            positions["end"] = len(self._encode_prompt(prompt).content_range) - 1
        return prompt, positions

    @store_warnings
    def sample_task(
        self,
        sample_pair: Callable[[Random, int], PromptPair],
        template_count: int,
        seed: int,
        is_valid: Callable[[PromptPair], bool] | None = None,
    ) -> Task:
        """Sample distinct pairs round-robin over the templates, and return them as a task.

        A template is removed from the queue after `MAX_ATTEMPTS_PER_PAIR` consecutive rejections, with a warning if
        it produced no pair.

        Args:
            sample_pair: Returns a candidate pair for a random number generator and a template index.
            template_count: The number of templates.
            seed: The seed of the random number generator.
            is_valid: The acceptance test. By default, a pair's prompts must have equal token lengths.

        Raises:
            TooFewPairsError: The queue is empty before `pair_count` pairs are accepted.
        """
        rng = Random(seed)
        queue = rng.sample(range(template_count), template_count)
        pairs: dict[tuple[Prompt, Prompt], PromptPair] = {}

        def is_acceptable(pair: PromptPair) -> bool:
            if (pair.clean, pair.corrupt) in pairs or pair.clean == pair.corrupt or pair.answer == pair.wrong:
                return False
            return is_valid(pair) if is_valid else self.have_equal_lengths(pair.clean, pair.corrupt)

        used_indices: set[int] = set()
        dropped_templates: list[str | None] = []
        while len(pairs) < self._pair_count and queue:
            template_index = queue.pop(0)
            candidates = (sample_pair(rng, template_index) for _ in range(MAX_ATTEMPTS_PER_PAIR))
            if pair := next(filter(is_acceptable, candidates), None):
                pairs[pair.clean, pair.corrupt] = pair
                queue.append(template_index)
                used_indices.add(template_index)
            elif template_index not in used_indices:
                dropped_templates.append(sample_pair(Random(0), template_index).template)
        if len(pairs) < self._pair_count:
            raise TooFewPairsError(
                f"Only {len(pairs)} different pairs with prompts of equal token length were sampled, and n is "
                f"{self._pair_count}. Lower n, or add words or templates."
            )
        for template in dict.fromkeys(dropped_templates):
            emit_warning(
                f"The template {template!r} was dropped: it yielded no two distinct prompts of equal token length."
            )
        return Task(list(pairs.values()), **self._settings)

    def filter_equal_length_words(self, words: Iterable[str], min_count: int = 8) -> list[str]:
        """Return the single-token `words` or, if fewer than `min_count`, those with the most common token count."""
        token_counts = {word: len(self.tokenizer.encode_answer("a", word)) for word in words}
        histogram = Counter(token_counts.values())
        selected_length = 1 if histogram[1] >= min_count else histogram.most_common(1)[0][0]
        return [word for word, token_count in token_counts.items() if token_count == selected_length]


def _format_template(template: Template, values: Mapping[str, Any]) -> tuple[Template, list[tuple[int, int, int]]]:
    """Fill `template` with `values`, and return the prompt and the `(turn, start, stop)` characters of each slot."""
    contents = []
    character_spans = []
    for turn, content in enumerate(get_turn_contents(template)):
        text = ""
        for literal, field, format_spec, conversion in Formatter().parse(content):
            text += literal
            if field is not None:
                conversion_suffix = f"!{conversion}" if conversion else ""
                word = f"{{{field}{conversion_suffix}:{format_spec}}}".format(**values)
                character_spans.append((turn, len(text), len(text) + len(word)))
                text += word
        contents.append(text)
    if isinstance(template, str):
        return contents[0], character_spans
    turns = tuple((role, text) for (role, _), text in zip(template.turns, contents, strict=True))
    return Chat(turns), character_spans


def get_turn_contents(template: Template) -> list[str]:
    """Return the format string of each turn of `template`. Plain text is one turn."""
    return [template] if isinstance(template, str) else [content for _, content in template.turns]


def get_slot_names(template: Template) -> list[str]:
    """Return the position name of each slot of `template`, in order. A repeated slot is numbered from 1.

    Raises:
        ValueError: A name is empty, is a built-in position, or equals another slot's name.
    """
    fields = [field for content in get_turn_contents(template) for _, field, _, _ in Formatter().parse(content)]
    slots = [field.partition("[")[0].partition(".")[0] for field in fields if field is not None]
    names = [
        slot if slots.count(slot) == 1 else f"{slot}{slots[: index + 1].count(slot)}"
        for index, slot in enumerate(slots)
    ]
    for slot, name in zip(slots, names, strict=True):
        if name in ("end", "bos") or not slot or slot.isdecimal():
            raise ValueError(
                f"A template has the slot {{{slot}}}, but a slot names a position, and end, bos and integers are "
                "built-in positions. Rename the slot."
            )
        if names.count(name) > 1:
            raise ValueError(
                f"Two slots of a template would both be the position {name!r}, since a repeated slot is numbered. "
                "Rename one of them."
            )
    return names


def get_published_circuit_settings(model: Any, circuit: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return the `Task` settings that attach the published `circuit` if `model` is GPT-2 small, and {} otherwise."""
    check_model_is_loaded(model)
    return {"published": circuit, "published_on": GPT2_NAMES} if model.cfg.model_name in GPT2_NAMES else {}
