"""Validators for common argument types. Each error message states the parameter, its value and the constraint."""

from collections.abc import Collection
from numbers import Integral
from typing import Any


def check_count(name: str, value: Any, minimum: int = 1, *, maximum: int | None = None) -> None:
    """Raise ValueError unless `value` is an integer from `minimum` to `maximum`. `name` is the parameter's name.

    Call it before allocating memory in proportion to `value`.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}, but it must be an integer of at least {minimum}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} is {int(value):,}, but it must be at most {maximum:,}. Pass a smaller value.")


def check_flag(name: str, value: Any, advice: str = "") -> None:
    """Raise ValueError unless `value` equals True or False. `advice` is appended to the message.

    Without this check, a non-empty string or list would be truthy, and its contents would be ignored.
    """
    if not any(value == flag for flag in (True, False)):
        raise ValueError(f"{name} is {value!r}, but it must be True or False. {advice}".strip())


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise ValueError unless `value` is one of the strings in `choices`. `name` is the parameter's name."""
    if not isinstance(value, str) or value not in choices:
        *leading_choices, last_choice = (f'"{choice}"' for choice in choices)
        valid_choices = f"{', '.join(leading_choices)} or {last_choice}" if leading_choices else last_choice
        raise ValueError(f"{name} is {value!r}, but it must be {valid_choices}.")
