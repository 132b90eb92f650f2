"""A self-contained HTML report on several results, with a glossary."""

import re
from collections.abc import Mapping
from difflib import SequenceMatcher
from importlib.resources import files
from os import PathLike
from typing import Any

from jinja2 import Environment
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from ..io.storage import write_file_atomically
from .base import Result
from .columns import drop_name_columns
from .display import render_table
from .figure_text import read_figure_text
from .terminology import describe_metric

MAX_REPORT_ROWS = 150
DEFAULT_TASK_NAME = "task"
_TITLE_HEIGHT = 44  # pixels
_CAPTION_LINE_HEIGHT = 16  # pixels
Block = dict[str, Any]
"""The template variables of one `<section>` of report.html."""


def write_report(path: str | PathLike[str], title: str, sections: Mapping[str, Result]) -> None:
    """Write the results in `sections` to `path` as one HTML page that needs no network connection.

    The page starts with the first result's main finding and figure. Example prompts, the rest of that result, and the
    other results follow. Each term is defined in the first section that declares it, and each figure's caption explains
    its marks. Tables are truncated to 150 rows.

    Args:
        path: The output file, which is replaced atomically.
        title: The page's title.
        sections: The results by heading, in page order.

    Raises:
        ValueError: If `sections` is empty or has a value that is not a result.
        OSError: If the file cannot be written.

    Example:
        >>> from pathlib import Path
        >>> circuits.write_report("report.html", "Repeat task", {"Heads": circuits.patch(model, task)})
        >>> "<h2>Heads</h2>" in Path("report.html").read_text("utf-8")
        True
    """
    if not sections or not all(isinstance(result, Result) for result in sections.values()):
        raise ValueError('sections must map headings to results, as in {"The circuit": circuit}.')
    blocks = _build_report_blocks(sections)
    _remove_repeated_terms(blocks)
    provenances = (getattr(result, "provenance", None) for result in sections.values())
    versions: dict[str, str] = next((provenance.versions for provenance in provenances if provenance is not None), {})
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    page = template.render(title=title, blocks=blocks, versions=versions, plotly=get_plotlyjs())
    write_file_atomically(path, page.encode())


def _build_report_blocks(sections: Mapping[str, Result]) -> list[Block]:
    """Build the report's HTML sections: one per result in `sections`, with example prompts inside the first result."""
    blocks: list[Block] = []
    for heading, result in sections.items():
        figures = list(map(_serialize_figure, result.figures()))
        table = _render_table(result)
        block = {"heading": heading, "terms": result.get_terms()}
        if blocks:
            blocks.append(block | {"lines": result.headline(), "figures": figures, "table": table})
            continue
        findings = result.findings()
        split_index = result.leading_finding_count
        summary_lines = [*findings[:split_index], *result.collect_notes()]
        blocks = [
            block | {"lines": summary_lines, "figures": figures[:1], "is_summary": True},
            *_build_task_blocks(sections),
            {"heading": "The evidence", "lines": findings[split_index:], "figures": figures[1:], "table": table},
        ]
    return blocks


def _build_task_blocks(sections: Mapping[str, Result]) -> list[Block]:
    """Build one block of example prompts for each task in `sections`.

    Tasks with the same name and metric share a block, which shows each distinct first example. Unnamed tasks share a
    block only if their first examples are also equal.
    """
    provenances_by_task: dict[tuple[Any, ...], dict[Any, Any]] = {}
    headings: dict[tuple[Any, ...], str] = {}
    for heading, result in sections.items():
        for provenance in (provenance for provenance in result.get_provenances() if provenance.examples):
            is_unnamed = provenance.task == DEFAULT_TASK_NAME
            key = (provenance.task, provenance.metric, provenance.examples[0] if is_unnamed else None)
            headings.setdefault(key, f"The task of “{heading}”" if is_unnamed else f"The task: {provenance.task}")
            provenances_by_task.setdefault(key, {}).setdefault(provenance.examples[0], provenance)
    blocks = []
    for key, provenances in provenances_by_task.items():
        first = next(iter(provenances.values()))
        examples = list(provenances)
        if len(provenances_by_task) == 1:
            examples = list(dict.fromkeys([*examples, *first.examples]))[: max(len(examples), 3)]
        _, has_corrupt_prompt, has_answer, _ = examples[0]
        sentences = ["The model should continue each clean prompt with the answer."] if has_answer else []
        if has_corrupt_prompt:
            sentences.append(
                "The corrupt prompt differs at the highlighted words, so that the answer no longer follows."
            )
        rows = [(*_diff_prompts(clean, corrupt), answer, wrong) for clean, corrupt, answer, wrong in examples]
        description = " ".join([*sentences, describe_metric(first.metric)])
        blocks.append({"heading": headings[key], "lines": [description], "examples": rows})
    return blocks


def _remove_repeated_terms(blocks: list[Block]) -> None:
    """Remove from each block's `terms` the definitions that an earlier block has."""
    definitions: set[tuple[str, str]] = set()
    for block in blocks:
        block["terms"] = dict(item for item in block.get("terms", {}).items() if item not in definitions)
        definitions.update(block["terms"].items())


def _diff_prompts(clean: str, corrupt: str) -> list[list[tuple[str, bool]]]:
    """Split `clean` and `corrupt` into `(text, is_different)` segments by a word-level diff."""
    if not corrupt:
        return [[(clean, False)], []]
    clean_words, corrupt_words = (re.findall(r"\w+|\W", prompt) for prompt in (clean, corrupt))
    opcodes = SequenceMatcher(None, clean_words, corrupt_words, autojunk=False).get_opcodes()
    return [
        [("".join(clean_words[start:stop]), tag != "equal") for tag, start, stop, _, _ in opcodes],
        [("".join(corrupt_words[start:stop]), tag != "equal") for tag, _, _, start, stop in opcodes],
    ]


def _serialize_figure(figure: Figure) -> dict[str, Any]:
    """Remove the title and caption from `figure`, so that HTML can wrap them, and return them with its JSON."""
    layout = figure.layout
    title, caption, marks = read_figure_text(figure)
    subtitle = layout.title.subtitle.text
    caption_line_count = len(subtitle.split("<br>")) if subtitle else 0
    removed_height = _TITLE_HEIGHT + _CAPTION_LINE_HEIGHT * caption_line_count
    figure.update_layout(
        title=None, height=layout.height - removed_height, margin_t=max(layout.margin.t - removed_height, 0)
    )
    # Escaping "<" prevents the JSON from closing its <script> element.
    return {"title": title, "caption": caption, "marks": marks, "json": figure.to_json().replace("<", "\\u003c")}


def _render_table(result: Result) -> dict[str, str]:
    """Return the HTML and the truncation notice of the preview table of `result`."""
    frame = drop_name_columns(result.to_preview_frame()).head(MAX_REPORT_ROWS)
    return {
        "html": render_table(frame.rename_axis(columns=None)),
        "truncation_notice": result.describe_omitted_rows(len(frame)),
    }
