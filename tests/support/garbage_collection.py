"""A pytest plugin that keeps the garbage collector from repeatedly traversing the imported libraries' objects."""

import gc

import pytest

COLLECTION_THRESHOLD = 20_000  # net container allocations between two collections of the youngest generation

gc.disable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    """Exclude every object that exists after pytest's collection phase from garbage collection, and enable it."""
    gc.freeze()
    gc.set_threshold(COLLECTION_THRESHOLD)
    gc.enable()


def pytest_unconfigure():
    """Unfreeze the objects, which extension modules would otherwise report as leaks at exit."""
    gc.unfreeze()
