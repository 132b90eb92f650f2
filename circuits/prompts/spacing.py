"""Decides whether a space separates a prompt from a text answer."""

import regex

SPACE_CHARACTERS = " \N{NO-BREAK SPACE}"

# A letter, mark or digit of a script that separates words with spaces.
_WORD_CHARACTER = (
    r"[[\p{L}\p{M}\p{N}]--[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]]"
)
_WORD_END = regex.compile(rf"(?V1)(?:{_WORD_CHARACTER}|[.,;:!?)\]%”»]|s['’]| [=+*/<>→–—\-]{{1,3}})\Z")
_WORD_START = regex.compile(rf"(?V1){_WORD_CHARACTER}|\p{{Sc}}|-\d")
_NUMBER_END = regex.compile(r"\d([.,:]?)\Z")
_COMPOUND_WORD = regex.compile(r"\d\0(?:(?:st|nd|rd|th)\b|-)|\w\.\0\p{Ll}|-\0\d")
"""Matches a NUL-separated prompt and answer that form one word, such as 3rd, 1914-18, os.path or -5."""
_OPEN_ACRONYM = regex.compile(r"[(\[]\p{Lu}[\p{Lu}.&]*\0\p{Lu}{1,2}s?\.?[)\]]?\Z")
"""Matches a NUL-separated prompt and answer that form a bracketed acronym, such as "(CE" and "O"."""


def strip_trailing_space(prompt: str) -> str:
    """Remove the trailing spaces of `prompt`, or only one space if they are indentation after a newline."""
    stripped_prompt = prompt.rstrip(SPACE_CHARACTERS)
    return prompt.removesuffix(" ") if stripped_prompt.endswith("\n") else stripped_prompt


def needs_space(prompt: str, answer: str) -> bool:
    """Return whether `answer` starts a new word after `prompt`, in a script that separates words with spaces."""
    if not _WORD_START.match(answer):
        return False
    if answer[0].isdigit() and (number_end := _NUMBER_END.search(prompt)):
        return _starts_new_number(prompt, answer, punctuation=number_end[1])
    if _COMPOUND_WORD.search(f"{prompt[-2:]}\0{answer}") or _OPEN_ACRONYM.search(f"{prompt[-16:]}\0{answer}"):
        return False
    ends_with_closing_quote = prompt.endswith('"') and prompt.count('"') % 2 == 0
    return ends_with_closing_quote or bool(_WORD_END.search(prompt[-4:]))


def _starts_new_number(prompt: str, answer: str, punctuation: str) -> bool:
    """Return whether `punctuation` separates the last number of `prompt` from a new number in `answer`.

    It does if `prompt` already uses it with a space between two numbers, or if it is a comma and `answer` is not a
    group of three digits. Otherwise `answer` continues the number.
    """
    if not punctuation:
        return False
    is_list_separator = bool(regex.search(rf"\d\{punctuation} \d", prompt))
    return is_list_separator or (punctuation == "," and len(answer) != 3)
