"""Stops searches with a fake clock or a signal, and compares complete results."""

import itertools
import math
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import planted

import circuits
from circuits.results.serialization import _encode_value
from circuits.runtime import distributed, stopping


def use_fake_clock():
    """Return a context manager in which the clock advances by one second at each reading: one per chunk of work."""
    return mock.patch.object(stopping, "monotonic", side_effect=itertools.count())


def count_chunks(search):
    """Return the result of `search(timeout=...)` without a limit, and its number of opportunities to stop."""
    with use_fake_clock() as clock:
        return search(timeout=math.inf), clock.call_count - 1


def assert_results_identical(actual, expected):
    """Assert that all saved fields are equal, bit for bit."""
    actual_arrays, expected_arrays = {}, {}
    np.testing.assert_equal(_encode_value(actual, actual_arrays), _encode_value(expected, expected_arrays))
    np.testing.assert_equal(actual_arrays, expected_arrays)


def save_stopped_searches(output_directory):
    """Stop one search by the timeout of rank 1 and one by an interrupt of rank 0, then resume. Save all results."""
    rank = distributed.get_rank()
    search = partial(circuits.find_circuit, planted.build_model(), planted.build_task(24), method="acdc")
    checkpoint = Path(output_directory) / "search"
    results = {"uninterrupted": search()}
    with use_fake_clock():
        results["timeout"] = search(timeout=3 if rank == 1 else None, checkpoint=checkpoint)
    check_stop = stopping.check_stop
    call_indices = itertools.count()

    def interrupt_once():
        if rank == 0 and next(call_indices) == 2:
            signal.raise_signal(signal.SIGINT)
        check_stop()

    with mock.patch.object(stopping, "check_stop", interrupt_once):
        results["interrupt"] = search(checkpoint=checkpoint)
    results["resumed"] = search(checkpoint=checkpoint)
    for name, result in results.items():
        result.save(Path(output_directory) / f"{name}-{rank}.json")
