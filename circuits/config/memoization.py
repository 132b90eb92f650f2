"""Memoises values for the duration of one search, during which its model and tokenizer do not change."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_CACHE: ContextVar[dict[Hashable, tuple[Any, Any]] | None] = ContextVar("memoization_cache", default=None)


@contextmanager
def enable_memoization() -> Iterator[None]:
    """Cache the return values of `memoize` until the `with` block exits."""
    token = _CACHE.set({})
    try:
        yield
    finally:
        _CACHE.reset(token)


def memoize[Value](owner: object, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `compute()`, cached by `id(owner)` and `key`. Outside `enable_memoization`, nothing is cached."""
    cache = _CACHE.get()
    if cache is None:
        return compute()
    if (id(owner), key) not in cache:
        cache[id(owner), key] = owner, compute()  # the reference to `owner` prevents reuse of its id
    return cache[id(owner), key][1]
