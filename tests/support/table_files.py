"""Helpers that write a table to a temporary file and read it as a task."""

import pandas as pd

from circuits import Task


def write_and_read_task(path, content, **settings):
    """Write `content`, text or bytes, to `path`, and return the task that `Task.from_file` reads from it."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Task.from_file(path, **settings)


def read_pair_from_csv(directory, columns=None, **cells):
    """Write one row with pandas to a.csv in `directory`, and return its pair. `cells` overrides the default cells."""
    pd.DataFrame([{"clean": "a b", "corrupt": "a c", "answer": "x"} | cells]).to_csv(directory / "a.csv")
    return Task.from_file(directory / "a.csv", columns=columns)[0]
