"""Columns that are parsed from member names, for filtering, grouping and pivoting a result's table."""

import pandas as pd

_NODE_PATTERN = r"(?:mid|[amrz])(?P<{0}layer>\d+)(?:\.h(?P<{0}head>\d+)|\.[nef](?P<{0}unit>\d+))?"
_REQUIRED_COLUMNS = ("layer", "head", "position")
NAME_COLUMNS = (*_REQUIRED_COLUMNS, "unit", "key", "reader_layer", "reader_head")


def add_name_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with columns that are parsed from the member names in its index.

    `layer`, `head` and `position` are always added, and describe an edge's source. The others are added only if a row
    has them: `unit` for a neuron, expert or feature, `key` for a link, and `reader_layer` and `reader_head` for edges.
    """
    names = frame.index.to_series().astype(str)
    # A `+` joins the members of a set, which has no single layer, unless it occurs within the one position name.
    is_member_set = names.str.contains("+", regex=False) & ~names.str.fullmatch(r"[^+]*@[^@]*")
    names = names.mask(is_member_set, "")
    source_columns = names.str.extract("^" + _NODE_PATTERN.format("")).astype("Int64")
    reader_columns = names.str.extract("->" + _NODE_PATTERN.format("reader_")).astype("Int64")
    position_columns = names.str.extract(r"@(?P<position>.*?)(?:<-(?P<key>.*))?$")
    parsed = pd.concat([source_columns, reader_columns, position_columns], axis=1)
    added_columns = [name for name in NAME_COLUMNS if name in _REQUIRED_COLUMNS or parsed[name].notna().any()]
    return frame.assign(**{name: parsed[name].array for name in added_columns})


def drop_name_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` without the columns of `add_name_columns`, which are redundant in a display."""
    if frame.index.name == "component" and "layer" in frame:
        return frame.drop(columns=list(NAME_COLUMNS), errors="ignore")
    return frame
