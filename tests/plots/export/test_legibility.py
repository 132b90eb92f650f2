"""Exports every kind of figure at both paper widths, and measures the text in the files."""

import pytest
from figure_checks import find_text_faults, read_svg
from figure_inputs import build_large_circuits, build_large_comparison

from circuits.plots.export.annotations import OMITTED_LABEL_NOTE
from circuits.plots.export.files import encode_figure
from circuits.plots.print_size import use_print_width

pytestmark = pytest.mark.slow
WIDTHS = (3.3, 6.75)


def list_figures(result):
    """Return the distinct figures of `result.figures()` and of each `plot_*` method that applies to `result`."""
    figures = result.figures()
    for name in (name for name in dir(type(result)) if name.startswith("plot_")):
        if name != "plot_patterns":  # `figures()` includes the patterns if they were recorded
            figures.append(getattr(result, name)())
    return list({figure.layout.title.text: figure for figure in figures}.values())


def collect_faults(results, width):
    """Return the faults in the exported text of all figures of `results`, by result name and figure title."""
    faults = {}
    for name, result in results.items():
        with use_print_width(width):
            figures = list_figures(result)
        for figure in figures:
            content, text = encode_figure(figure, width, "svg")
            page_width, _, texts = read_svg(content)
            assert page_width == pytest.approx(72 * width) and texts and text.title, name
            omissions = [OMITTED_LABEL_NOTE] if OMITTED_LABEL_NOTE in text.caption else []
            if figure_faults := find_text_faults(content) + omissions:
                faults[name, text.title] = figure_faults
    return faults


@pytest.mark.parametrize("width", WIDTHS)
def test_figures_of_all_result_types_are_legible(results, width):
    assert collect_faults(results, width) == {}


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("token_count", [12, 60])
def test_figures_with_token_axes_are_legible(get_token_results, token_count, width):
    assert collect_faults(get_token_results(token_count), width) == {}


@pytest.mark.parametrize("width", WIDTHS)
def test_large_circuits_and_comparisons_are_legible(results, width):
    large_results = build_large_circuits() | {"comparison": build_large_comparison(results["comparison"])}
    assert collect_faults(large_results, width) == {}


@pytest.mark.parametrize(
    ("x", "y", "size", "expected"),
    [(20, 20, 6, "is 6.0 pt"), (95, 20, 7, "is cut off"), (20, 3, 7, "is cut off"), (25, 46, 7, "overlaps")],
)
def test_fault_detector_finds_each_kind_of_fault(x, y, size, expected):
    def build_text(x, y, size):
        style = f"font-size: {size}px; font-family: 'DejaVu Sans'"
        return f'<text style="{style}" x="{x}" y="{y}" transform="rotate(-0 {x} {y})">label</text>'

    page = '<svg width="100pt" height="60pt" viewBox="0 0 100 60">{}</svg>'
    assert find_text_faults(page.format(build_text(20, 50, 7) + build_text(20, 20, 7))) == []
    (fault,) = find_text_faults(page.format(build_text(20, 50, 7) + build_text(x, y, size)))
    assert expected in fault
