from functools import cache

import pytest
from figure_checks import read_svg
from figure_inputs import build_token_results


@pytest.fixture(scope="session")
def get_token_results():
    """Return a function that builds the results with a token axis once for each token count."""
    return cache(build_token_results)


@pytest.fixture
def export_texts(tmp_path):
    """Return a function that saves a result's figure as SVG, and returns the strings in it and the caption."""

    def export_texts(result, width=3.3, figure=0):
        caption = result.save_figure(tmp_path / "figure.svg", width=width, figure=figure).caption
        return [text.text for text in read_svg((tmp_path / "figure.svg").read_bytes())[2]], caption

    return export_texts
