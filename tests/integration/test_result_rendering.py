"""Tests the tables, figures and HTML reports of results, and the escaping of user-supplied text in them."""

import re

import planted
import pytest

import circuits
from circuits import PromptPair, Task

UNESCAPED_MARKUP = "<script>alert(1)</script> <b> $x$"


def assert_markup_is_escaped(output):
    decoded = output.replace("\\u003c", "<").replace("\\u003e", ">").replace("\\u002f", "/")
    assert not re.search(r"alert\(1\)</script>|<b> |\$x\$", decoded)


@pytest.mark.slow
def test_all_result_types_render_frame_figure_and_html(results):
    for name, result in results.items():
        assert len(result.to_frame()), name
        assert "<table" in result._repr_html_(), name
        assert result.plot().layout.title.text, name


@pytest.mark.parametrize(
    "name", ["heads", "by_position", "paths", "edges", "faithfulness", "curve", "head_circuit", "trace", "mib"]
)
def test_frame_and_figure_include_patching_direction(results, name):
    expected = "denoise, logit_diff" if name in ("heads", "by_position") else "noise, logit_diff"
    title = results[name].plot().layout.title
    assert results[name].to_frame().columns.name == expected
    assert "logit_diff" not in title.text
    subtitle = title.subtitle.text.replace("<br>", " ")
    assert ("all MLPs run intact" if name == "head_circuit" else f"({expected})") in subtitle


def test_markup_in_task_and_model_names_is_escaped(tmp_path):
    model = planted.build_model()
    task = planted.build_task(24).replace(name=UNESCAPED_MARKUP)
    results = [
        circuits.patch(model, task),
        circuits.find_circuit(model, task, method="gradient"),
        circuits.summarize(model, task),
        circuits.compare({UNESCAPED_MARKUP: model, "b": model}, task),
    ]
    sections = {f"{UNESCAPED_MARKUP}{index}": result for index, result in enumerate(results)}
    circuits.write_report(tmp_path / "report.html", UNESCAPED_MARKUP, sections)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert_markup_is_escaped(page.replace("$x$", ""))  # the page does not load MathJax
    for result in results:
        assert_markup_is_escaped(result._repr_html_() + "".join(figure.to_json() for figure in result.figures()))


def test_markup_in_prompts_is_escaped(gpt2, tmp_path):
    task = Task([PromptPair(f"={UNESCAPED_MARKUP} cat", f"={UNESCAPED_MARKUP} dog", "a", "b")], bos=False)
    summary = circuits.summarize(gpt2, task)
    assert_markup_is_escaped(summary._repr_html_())
    tick_labels = "".join(circuits.attention_patterns(gpt2, task, "0.0").plot().layout.xaxis.ticktext)
    assert tick_labels.startswith("=&lt;script&gt;")
    assert "&#36;x&#36;" in tick_labels
    summary.to_csv(tmp_path / "a.csv")
    assert "\n0,'=" in (tmp_path / "a.csv").read_text()


def test_report_orders_sections_and_defines_each_term_once(results, tmp_path):
    sections = {"Circuit": results["head_circuit"], "Edges": results["edges"]}
    circuits.write_report(tmp_path / "a.html", "Title", sections)
    page = (tmp_path / "a.html").read_text().partition("<body>")[2]
    order = ["2 heads explain", "<figure>", "The task: repeat", "<mark>", "The evidence", "<h2>Edges", "10 of 110 rows"]
    assert sorted(order, key=page.index) == order
    assert [page.count(f"<dt>{term}.") for term in ("effect", "noising", "error", "edge")] == [1] * 4
    assert page.index("<dt>effect") < page.index("The task") < page.index("<h2>Edges") < page.index("<dt>edge")
