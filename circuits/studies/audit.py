"""Reads and writes audit files, in which an annotator labels each head's token mappings to check a classifier."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import pandas as pd

from ..components import parse_member
from ..io.rows import Row
from ..io.spreadsheet_export import encode_csv
from ..io.storage import write_file_atomically
from ..io.tables import read_table
from .mapping_classifier import Mappings

_BOOLEAN_VALUES = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("no", "n", "false", "0"), False)
_AGREEMENT_LABELS = {
    (True, True): "both",
    (False, False): "neither",
    (False, True): "missed",
    (True, False): "invented",
}
"""Keyed by whether the describer, and whether the annotator, reported a pattern."""


def check_audit_path(path: str | PathLike[str]) -> None:
    """Raise ValueError unless `path` is a CSV or TSV file name that does not exist yet."""
    if Path(path).suffix.lower() not in (".csv", ".tsv"):
        raise ValueError(f"The audit file is {path}, but its name must end in .csv or .tsv.")
    if Path(path).expanduser().exists():
        raise ValueError(f"{path} exists, and may contain annotations. Choose another name, or delete it.")


def write_audit_file(path: str | PathLike[str], mappings: Mapping[str, Mappings]) -> None:
    """Write each head's token `mappings` to `path`, with an empty `pattern` column for blind annotation."""
    check_audit_path(path)
    formatted_mappings = list(map(_format_mappings, mappings.values()))
    frame = pd.DataFrame({"head": list(mappings), "pattern": "", "mappings": formatted_mappings})
    write_file_atomically(path, encode_csv(frame, "\t" if Path(path).suffix.lower() == ".tsv" else ","))


def read_annotations(path: str | PathLike[str]) -> dict[str, tuple[bool, Row]]:
    """Return `{head: (has_pattern, row)}` for the annotated heads in the audit file at `path`."""
    annotations = {}
    for row in read_table(path, [["head"], ["pattern"]]).rows:
        value = str(row.cells.get("pattern", "")).strip().lower()
        if not value:
            continue
        if value not in _BOOLEAN_VALUES:
            raise ValueError(f"In {row.location}: pattern is {value!r}. Write yes or no, or leave it empty.")
        head = str(parse_member(row.require_cell(["head"])))
        if head in annotations:
            raise ValueError(f"In {row.location}: {head} is annotated twice. Remove one row.")
        annotations[head] = _BOOLEAN_VALUES[value], row
    if not annotations:
        raise ValueError(f"No head in {path} is annotated yet. Write yes or no in the column pattern.")
    return annotations


def read_audit_file(
    path: str | PathLike[str], mappings: Mapping[str, Mappings], descriptions: Mapping[str, str]
) -> dict[str, str]:
    """Compare the annotations at `path` with `descriptions`, and return each annotated head's agreement label.

    Raises:
        ValueError: If the mappings in the file differ from `mappings`.
    """
    annotations = read_annotations(path)
    for head, (_, row) in annotations.items():
        expected = _format_mappings(mappings[head]) if head in mappings else None
        if expected is None or str(row.cells.get("mappings", expected)).split() != expected.split():
            raise ValueError(
                f"In {row.location}: these are not this model's mappings of {head}. Use the model that wrote the file."
            )
    return {
        head: _AGREEMENT_LABELS[bool(descriptions[head]), has_pattern] for head, (has_pattern, _) in annotations.items()
    }


def _format_mappings(mappings: Mappings) -> str:
    return "; ".join(f"{source!r} → {' '.join(map(repr, targets))}" for source, targets in mappings)
