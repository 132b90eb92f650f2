"""Tests `save_figure` and `show_figure`: formats, arguments, captions and literal text."""

import base64
import io
import re
import sys

import matplotlib
import planted
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import circuits
from circuits.plots.export import files

MARKUP = r"<b>$x_1$ & \frac</b>"


@pytest.fixture(scope="module")
def effects():
    return circuits.patch(planted.build_model(), planted.build_task(24))


@pytest.fixture(autouse=True)
def block_kaleido(monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)


def test_pdf_has_requested_width_and_truetype_text(effects, tmp_path):
    effects.save_figure(tmp_path / "a.pdf", width=3.3)
    content = (tmp_path / "a.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", content)[1]) == pytest.approx(3.3 * 72)
    assert b"/FontFile2" in content
    assert b"/Type3" not in content


def test_png_has_300_dpi_and_default_width(effects, tmp_path):
    effects.save_figure(tmp_path / "a.PNG")
    with Image.open(tmp_path / "a.PNG") as image:
        assert image.width == 6.75 * 300


@pytest.mark.parametrize("suffix", ["pdf", "svg", "png"])
def test_file_is_reproducible_and_independent_of_rcparams(effects, tmp_path, suffix):
    effects.save_figure(tmp_path / f"a.{suffix}", width=3.3)
    settings = {"text.usetex": True, "savefig.bbox": "tight", "pdf.fonttype": 3, "font.size": 30}
    with matplotlib.rc_context(settings):
        effects.save_figure(tmp_path / f"b.{suffix}", width=3.3)
        assert {name: matplotlib.rcParams[name] for name in settings} == settings
    assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


def test_title_and_caption_are_returned_and_not_drawn(results, tmp_path):
    title, caption = results["curve"].save_figure(tmp_path / "a.svg")
    assert title == "Explained effect of the top-ranked heads, on held-out pairs"
    assert caption.startswith("planted on repeat")
    assert "Shaded band around a line: 95% confidence interval." in caption
    assert not re.search("planted|top-ranked", (tmp_path / "a.svg").read_text())


def test_user_text_is_literal(export_texts, tmp_path):
    texts, _ = export_texts(circuits.Circuit(["a0.h1"]).labelled({"a0.h1": MARKUP}), 6.75)
    assert MARKUP in texts
    summary = circuits.summarize(planted.build_model(), planted.build_task(8).replace(name=MARKUP))
    assert MARKUP in summary.save_figure(tmp_path / "a.pdf").title


@pytest.mark.filterwarnings("error")
def test_character_without_glyph_is_drawn_as_escape_sequence(export_texts):
    texts, _ = export_texts(circuits.Circuit(["a0.h1"]).labelled({"a0.h1": "Привет\t\U000e0fff"}), 6.75)
    assert r"Привет\t\U000e0fff" in texts


def test_figure_is_selected_by_index_or_name(results, tmp_path):
    circuit = results["flow"]
    titles = [circuit.save_figure(tmp_path / "a.svg", figure=figure).title for figure in (0, 1, -1, "wiring")]
    expected = [circuit.plot(), *circuit.figures()[1:] * 2, circuit.plot_wiring()]
    assert titles == [figure.layout.title.text for figure in expected]
    with pytest.raises(ValueError, match=r"figure is 2, but it must be one of: 0 \(A circuit.*1 \(Expl.*'wiring'"):
        circuit.save_figure(tmp_path / "a.svg", figure=2)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [("a.jpg", {}, "must end in"), ("a.pdf", {"figure": "wiring"}, "figure is 'wiring'")]
    + [("a.pdf", {"width": width}, "width is") for width in (0, 1, 240, float("nan"), "3.3")],
)
def test_invalid_argument_is_rejected_without_writing(effects, tmp_path, name, settings, message):
    with pytest.raises(ValueError, match=message):
        effects.save_figure(tmp_path / name, **settings)
    assert not list(tmp_path.iterdir())


def test_export_does_not_change_later_screen_figures(results, tmp_path):
    expected = results["flow"].plot().to_json()
    results["flow"].save_figure(tmp_path / "a.svg", width=3.3)
    assert results["flow"].plot().to_json() == expected


def test_notebook_gets_png_and_escaped_caption_without_kaleido(monkeypatch):
    outputs = {}
    monkeypatch.setattr(files, "display", lambda value: outputs.update(DisplayFormatter().format(value)[0]))
    circuits.patch(planted.build_model(), planted.build_task(8).replace(name=MARKUP)).show_figure(width=3.3)
    assert Image.open(io.BytesIO(base64.b64decode(outputs["image/png"]))).width == 660
    assert "&lt;b&gt;<span>$</span>x_1" in outputs["text/html"]
