"""Test HTML reports and static figure export in headless Chromium."""

import jupyterlab_driver
import planted
import plotly.io
import pytest
import tiny

import circuits

pytestmark = [
    pytest.mark.slow,
    pytest.mark.browser,
    pytest.mark.skipif(jupyterlab_driver.find_chromium() is None, reason="requires Chromium"),
]
MARKUP = "<script>alert(1)</script> <b> $x$"
ALL_FIGURES = "[...document.querySelectorAll('.plotly-graph-div')]"


def test_report_renders_offline_and_escapes_markup(results, tmp_path):
    model = tiny.attach_word_tokenizer(planted.build_model(), ["a", *MARKUP.split(), "b", "c", "d", "e"], bos=None)
    task = circuits.Task([circuits.PromptPair(f"a {MARKUP}", f"b {MARKUP}", "a", "b")], name=MARKUP)
    sections = {"tokens": circuits.summarize(model, task), MARKUP: circuits.attention_patterns(model, task, "0.1")}
    circuits.write_report(tmp_path / "report.html", MARKUP, sections | results)
    unexpected_events = []

    def record_network_request(request):
        if not request.url.startswith(("file:", "data:")):
            unexpected_events.append(request.url)

    with jupyterlab_driver.open_browser_page() as page:
        page.context.set_offline(True)
        page.on("request", record_network_request)
        page.on("pageerror", unexpected_events.append)
        page.on("dialog", unexpected_events.append)
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_function(f"{ALL_FIGURES}.every(figure => figure.querySelector('.main-svg'))")
        assert not unexpected_events
        assert page.inner_text("h1") == MARKUP
        assert MARKUP in page.text_content("figcaption")
        assert page.locator(".plotly-graph-div").nth(1).locator(".xtick text").all_text_contents()[1:] == MARKUP.split()
        page.set_viewport_size({"width": 420, "height": 800})
        page.wait_for_function(f"{ALL_FIGURES}.every(figure => figure.getBoundingClientRect().right <= 420)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 420


def test_figure_exports_to_png_svg_and_pdf(tmp_path):
    figure = circuits.patch(planted.build_model(), planted.build_task(24)).plot()
    paths = [tmp_path / f"heads.{suffix}" for suffix in ("png", "svg", "pdf")]
    plotly.io.write_images([figure] * 3, paths)
    assert [path.read_bytes()[:4] for path in paths] == [b"\x89PNG", b"<svg", b"%PDF"]
    assert "Denoising effect of each head" in paths[1].read_text()
