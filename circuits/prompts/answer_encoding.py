"""Converts the correct and wrong answers of a pair to token ids that continue its encoded prompts."""

from typing import Any, NamedTuple

from .pairs import Chat, PromptPair, TextOrIds
from .spacing import strip_trailing_space
from .task import Task
from .tokenization import EncodedPrompt, Ids, Tokenizer


class EncodedAnswers(NamedTuple):
    """The distinct token sequences of a pair's answers, and whether both prompts must end in a space token."""

    correct: tuple[Ids, ...]
    wrong: tuple[Ids, ...]
    needs_space_token: bool


def encode_pair_answers(
    tokenizer: Tokenizer, task: Task, pair: PromptPair, clean: EncodedPrompt, corrupt: EncodedPrompt
) -> EncodedAnswers:
    """Encode the answers of `pair` as continuations of `clean`, with the settings of `task`.

    Raises:
        ValueError: A multi-token answer starts with BOS, or an answer is both correct and wrong.
    """
    candidates: list[Any] = [*pair.answers, *pair.wrong_answers]
    continues_prefill = isinstance(pair.clean, Chat) and pair.clean.has_prefill and clean.turns[-1]
    if clean.turns and not continues_prefill and task.insert_space:
        # The first token of a chat completion has no leading space.
        candidates = list(map(_strip_leading_space, candidates))
    needs_space_token = False
    if clean.text is not None and corrupt.text is not None:
        needs_space_token, candidates = tokenizer.encode_answers(clean.text, candidates, task.insert_space)
    elif any(isinstance(answer, str) for answer in candidates):
        context = tokenizer.hf_tokenizer.decode(clean.ids) if clean.text is None else clean.text
        if clean.text is None and strip_trailing_space(context) != context:
            # The prompt's ids already end in the space, and no space is inserted after a newline.
            context = "\n"
            candidates = list(map(_strip_leading_space, candidates))
        candidates = tokenizer.encode_continuations(context, candidates, task.insert_space)
    correct = tuple(dict.fromkeys(candidates[: len(pair.answers)]))
    wrong = tuple(dict.fromkeys(candidates[len(pair.answers) :]))
    _check_answers(tokenizer, correct, wrong)
    if task.metric in ("logprob", "prob_diff"):
        correct = _drop_extended_answers(correct)
        wrong = _drop_extended_answers(wrong)
    return EncodedAnswers(correct, wrong, needs_space_token)


def _check_answers(tokenizer: Tokenizer, correct: tuple[Ids, ...], wrong: tuple[Ids, ...]) -> None:
    for ids in correct + wrong:
        if len(ids) > 1 and ids[0] == tokenizer.bos_id:
            raise ValueError(
                f"The answer {tokenizer.format_tokens(ids)!r} starts with BOS. Pass it as text, or tokenize it with "
                "prepend_bos=False."
            )
    if duplicates := set(correct) & set(wrong):
        raise ValueError(
            f"{tokenizer.format_tokens(duplicates.pop())!r} is both a correct and a wrong answer. Remove one."
        )


def _drop_extended_answers(answers: tuple[Ids, ...]) -> tuple[Ids, ...]:
    """Remove each of `answers` that has another answer as a prefix, since the prefix's probability includes it."""
    distinct_answers = set(answers)
    return tuple(ids for ids in answers if not any(ids[:stop] in distinct_answers for stop in range(1, len(ids))))


def _strip_leading_space(answer: TextOrIds) -> TextOrIds:
    return (answer.lstrip(" ") or answer) if isinstance(answer, str) else answer
