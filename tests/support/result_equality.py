"""Field-by-field comparison of two results, up to rounding error."""

import dataclasses
import re
from collections.abc import Mapping
from decimal import Decimal

import numpy as np
import pandas as pd
import torch

TOLERANCE = 2e-4
DICTIONARY_FIT = re.compile(r"\d+%(?= of that site)")  # it is measured on the shortest and the longest prompt alone
NUMBER = re.compile(r"(?<![\w.])([-+]?\d+\.\d+(?:e[-+]?\d+)?|\de[-+]\d+)")


def flatten_fields(value, path="result"):
    """Map the path of each array, scalar and string in a nested value to that leaf."""
    if path.endswith(".mean_groups") and len(value):  # only the partition matters, and not its numbering
        return {path: pd.factorize(np.array(value))[0]}
    if path.endswith(".prompt_ranks") and value is not None:  # only the order matters
        return {path: np.unique(value, return_inverse=True)[1]}
    if isinstance(value, torch.Tensor):
        return {path: value.detach().cpu().numpy()}
    if isinstance(value, pd.DataFrame):
        children = {"index": list(map(str, value.index))} | {name: value[name].tolist() for name in value}
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, Mapping):
        children = value
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, int | float) for item in value):
            return {path: np.array(value)}
        children = dict(enumerate(value))
    else:
        return {path: None if value is pd.NA else str(value) if isinstance(value, str) else value}
    return {
        key: leaf for name, child in children.items() for key, leaf in flatten_fields(child, f"{path}.{name}").items()
    }


def flatten_display(result):
    """Flatten the data frame and headline of `result`, or its fields if it is not a `Result`."""
    if not hasattr(result, "headline"):
        return flatten_fields(result)
    return flatten_fields(result.to_frame(), "frame") | flatten_fields(result.headline(), "headline")


def flatten_result(result):
    return flatten_fields(result) | flatten_display(result)


def assert_leaves_close(actual, expected, ignored=()):
    """Assert that two flattened results match, except at paths that match a regular expression in `ignored`."""

    def filter_leaves(leaves):
        return {path: leaf for path, leaf in leaves.items() if not any(re.search(pattern, path) for pattern in ignored)}

    actual, expected = filter_leaves(actual), filter_leaves(expected)
    assert expected
    differences = [
        f"{path}: {actual.get(path, '<missing>')!r:.300} != {expected.get(path, '<missing>')!r:.300}"
        for path in expected | actual
        if path not in actual or path not in expected or not is_close(actual[path], expected[path], path)
    ]
    assert not differences, "\n".join([f"{len(differences)} fields differ", *differences[:12]])


def is_close(actual, expected, path):
    if isinstance(actual, str) and isinstance(expected, str):
        return is_text_close(actual, expected)
    if not all(isinstance(value, np.ndarray | np.number | int | float) for value in (actual, expected)):
        return actual == expected
    is_same_shape = np.shape(actual) == np.shape(expected)
    # A resampled gap can be close to 0, and the rounding error of a ratio grows with the ratio's square.
    scale = np.nan_to_num(np.abs(expected)) if path.endswith((".low", ".high")) else 0
    return is_same_shape and np.allclose(actual, expected, TOLERANCE * (1 + scale), TOLERANCE, equal_nan=True)


def is_text_close(actual, expected):
    """Return whether two texts match, allowing each printed number to differ by one in its last digit."""
    actual_parts, expected_parts = (NUMBER.split(DICTIONARY_FIT.sub("", text)) for text in (actual, expected))
    if actual_parts[::2] != expected_parts[::2]:
        return False
    numbers = zip(map(Decimal, actual_parts[1::2]), map(Decimal, expected_parts[1::2]), strict=True)
    return all(
        abs(a - b) <= max(1.01 * 10.0 ** b.as_tuple().exponent, TOLERANCE * (1 + float(b) ** 2)) for a, b in numbers
    )
