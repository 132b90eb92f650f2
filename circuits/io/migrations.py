"""Compatibility with saved files: their stored names, and migrations from earlier format versions.

A stored name never changes. To rename a saved class or field in code, add it to a name map here. The functions
operate on plain data, before any object is constructed. A fallback that needs a model or a task cannot be in this
layer, and is next to the class that it serves.
"""

import ast
import re
from collections.abc import Collection, Mapping
from typing import Any

from .cells import parse_string_list
from .spreadsheet_export import unescape_formula

RESULT_CLASS_NAMES = {"Shape": "ModelDimensions"}
"""Maps a stored class name to the name in code, where they differ."""

RESULT_FIELD_NAMES = {"Masking": {"chosen": "selected"}}
"""Maps a stored class name to the map from its stored field names to those in code, where they differ."""

TRAINING_STATE_FIELDS = {
    "multiplier": "lagrange_multiplier",
    "pressure": "integral_term",
    "divergence": "moving_average",
    "offset": "held_out_offset",
    "cares": "task_loss_weights",
    "best": "best_evaluation",
}
"""Maps the keys of a training checkpoint's `state` to the field names of `TrainingState`."""

SPARSE_METADATA_FIELDS = {
    "base": "base_model_name",
    "earlier": "previous_recipes",
    "trained_on": "training_window_checksums",
    "base_rounding": "base_is_half_precision",
}
"""Maps the keys of a sparse model's header to the field names of `SparseModelMetadata`."""

OPTIONAL_RUN_SETTINGS = (
    "start",
    "columns",
    "max_divergence",
    "target_density",
    "objective",
    "ramp_width",
    "mined_pairs",
    "effect_penalty",
)
"""Command-line settings that an older `run.json` lacks. They enter the progress directory's digest only when set."""

_UNRECORDED_FIELDS = "unrecorded_fields"  # a dataclass field that lists the fields that its file lacked
_NOTE_REPLACEMENTS = {
    "and the corrupt scores": "and the corrupt metric values",
    "cannot be told from 0 on these pairs, so shares of it are mostly noise. The model may not do this task": (
        "is not significantly different from 0 on these pairs, so normalized effects are mostly noise. "
        "The model may not perform this task"
    ),
    "Rounding here moves shares on the order of": "Rounding here changes normalized effects on the order of",
}


def rename_stored_keys(values: Mapping[str, Any], field_names: Mapping[str, str]) -> dict[str, Any]:
    """Return `values` with each stored key replaced by its field name in `field_names`."""
    return {field_names.get(key, key): value for key, value in values.items()}


def rename_fields_for_storage(values: Mapping[str, Any], field_names: Mapping[str, str]) -> dict[str, Any]:
    """Return `values` with each field name replaced by its stored key. This inverts `rename_stored_keys`."""
    return rename_stored_keys(values, {name: key for key, name in field_names.items()})


def get_code_class_name(stored_name: str) -> str:
    """Return the current class name for `stored_name`, the class name in a result file."""
    return RESULT_CLASS_NAMES.get(stored_name, stored_name)


def get_stored_class_name(code_name: str) -> str:
    """Return the name under which result files store the class `code_name`."""
    return next((stored_name for stored_name, name in RESULT_CLASS_NAMES.items() if name == code_name), code_name)


def migrate_result_fields(
    stored_class_name: str, stored_fields: Mapping[str, Any], declared_names: Collection[str]
) -> dict[str, Any]:
    """Convert the fields of one object in a result file to keyword arguments for its class.

    A field that an older file lacks takes its dataclass default. If the class declares `unrecorded_fields`, that
    argument lists the missing fields, so that a default is not mistaken for a recorded value.

    Args:
        stored_class_name: The object's class name in the file.
        stored_fields: The object's values, by stored field name.
        declared_names: The names of the class's dataclass fields.
    """
    values = rename_stored_keys(stored_fields, RESULT_FIELD_NAMES.get(stored_class_name, {}))
    if _UNRECORDED_FIELDS in declared_names:
        missing_names = tuple(name for name in declared_names if name not in values and name != _UNRECORDED_FIELDS)
        values.setdefault(_UNRECORDED_FIELDS, missing_names)
    return values


def serialize_result_fields(stored_class_name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the dataclass fields `values` as a result file stores them. This inverts `migrate_result_fields`."""
    omitted_names = {_UNRECORDED_FIELDS, *values.get(_UNRECORDED_FIELDS, ())}
    recorded_values = {name: value for name, value in values.items() if name not in omitted_names}
    return rename_fields_for_storage(recorded_values, RESULT_FIELD_NAMES.get(stored_class_name, {}))


def migrate_note(note: str) -> str:
    """Return a saved gap or rounding `note` in the current wording, for comparison with a regenerated note."""
    for stored_text, current_text in _NOTE_REPLACEMENTS.items():
        note = note.replace(stored_text, current_text)
    return note


def count_formatted_answers(text: str) -> int:
    """Count the answers in `text`, from `Tokenizer.format_answers`, for a saved `Summary` without `pair_chances`."""
    remainder = re.search(r" and (\d+) more\Z", text)
    return 3 + int(remainder[1]) if remainder else len(ast.literal_eval(f"[{text}]"))


def migrate_task_row(cells: Mapping[str, Any], *, is_json: bool, is_file: bool) -> dict[str, Any]:
    """Restore the original strings in `cells`, a row of a saved task of format version 1 or 2.

    Unlike format 3, these formats do not protect text such as `05` from conversion to a number.

    Args:
        cells: The row's values by column name. Columns without free text are returned unchanged.
        is_json: Whether the row comes from JSON, which stores lists natively and escapes no formulas.
        is_file: Whether the row comes from a file, whose reader has already removed the formula escapes.

    Raises:
        ValueError: If a prompt or an answer was converted to a number, so that its spelling is lost.
    """
    pair_columns = ("clean", "corrupt", "answer", "wrong")
    migrated_cells = dict(cells)
    for column in (*pair_columns, "template", "chat_date", "task"):
        cell = cells.get(column)
        if column in pair_columns and isinstance(cell, int | float):
            raise ValueError(
                f"{column} is the number {cell}, but it was saved as text, which may have had another spelling. "
                "Use Task.from_file, or pandas.read_csv(path, dtype=str, keep_default_na=False)."
            )
        if isinstance(cell, str) and not is_json:
            text = cell if is_file else unescape_formula(cell)
            alternatives = parse_string_list(text) if column in ("answer", "wrong") else []
            migrated_cells[column] = alternatives or text
    return migrated_cells


def migrate_run_record(record: dict[str, Any], sparse_model_filename: str) -> dict[str, Any]:
    """Return `record`, the content of a command's `run.json`, with the entries that older format versions lack."""
    settings = dict.fromkeys(OPTIONAL_RUN_SETTINGS) | record["settings"]
    files = list(record["files"])
    if settings.get("command") == "sparsify" and sparse_model_filename not in files:  # format version 1 omitted it
        files.append(sparse_model_filename)
    return {"digests": {}} | record | {"settings": settings, "files": files}
