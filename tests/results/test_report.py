"""Tests the tasks, terms, marks and tables of a report."""

import re
from dataclasses import replace

import planted
import pytest

import circuits
from circuits.results.figure_text import read_figure_text


@pytest.fixture
def render_report(tmp_path):
    def render_report(sections):
        circuits.write_report(tmp_path / "report.html", "Title", sections)
        body = (tmp_path / "report.html").read_text().partition("<body>")[2]
        return re.sub(r"(?s)<script.*?</script>", "", body)

    return render_report


@pytest.mark.parametrize("name", ["task", "repeat"])
def test_report_shows_prompts_of_both_tasks_with_one_name(render_report, name):
    tasks = [planted.build_task(8, seed).replace(name=name) for seed in (0, 1)]
    sections = {
        heading: circuits.summarize(planted.build_model(), task) for heading, task in zip("AB", tasks, strict=True)
    }
    page = re.sub("</?mark>", "", render_report(sections))
    for task in tasks:
        assert f"<span>{' '.join(map(str, task[0].clean))}</span>" in page
    assert ("The task of “B”" in page) == (name == "task")


def test_glossary_uses_declared_terms_instead_of_text_matching(render_report, results):
    effects = results["heads"]
    provenance = replace(effects.provenance, notes=("The effects are mostly noise.",))
    page = render_report({"Heads": replace(effects, provenance=provenance)})
    terms = re.findall(r"<dt>(.*?)\.</dt>", page)
    assert "mostly noise" in page
    assert sorted(terms) == sorted(effects.get_terms())
    assert {"denoising", "head", "effect", "interval"} <= set(terms)
    assert "noising" not in terms


def test_each_result_type_declares_terms(results):
    assert [name for name, result in results.items() if not (result.TERMS and result.get_terms())] == []


def test_each_band_and_reference_line_has_a_description(results):
    for name, result in results.items():
        for figure in result.figures():
            has_bands = any(getattr(trace, "fill", None) for trace in figure.data)
            has_shapes = figure.layout.shapes and not figure.layout.meta.get("drawing")
            assert read_figure_text(figure)[2] or not (has_bands or has_shapes), (name, figure.layout.title.text)


def test_report_lists_marks_below_figure(render_report, results):
    page = render_report({"Curve": results["curve"]})
    assert "<li><b>Dotted line:</b> an explained effect of 0.9.</li>" in page
    assert "<li><b>Shaded band around a line:</b> 95% confidence interval.</li>" in page


def test_missing_values_and_intervals_are_not_printed_as_nan(render_report, results):
    model, task = planted.build_model(), planted.build_task(1)
    sections = {
        "comparison": results["comparison"],
        "intervened": circuits.intervene(model, task, {"a0.h1": "corrupt"}),
        "effects": circuits.patch(model, task, "mlp"),
        "faithfulness": circuits.evaluate(model, task, planted.HEADS),
    }
    outputs = [render_report(sections)]
    for result in sections.values():
        hover_texts = [str(trace.hovertext) for trace in result.plot().data]
        outputs += [repr(result), result._repr_html_(), *hover_texts]
    assert re.findall(r"(?i)\bnan\b|<NA>|&lt;NA&gt;", " ".join(outputs)) == []
    assert "too few pairs for an interval" in repr(sections["intervened"])
