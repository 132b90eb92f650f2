"""Tests the heatmap of patching effects."""

import numpy as np
import pytest
from figure_inputs import build_word_model, build_word_task

import circuits
from circuits.plots.print_size import use_print_width
from circuits.results.figure_text import read_figure_text


def test_head_heatmap_has_layer_rows_and_zero_centered_color_scale(results):
    figure = results["heads"].plot()
    np.testing.assert_array_equal(figure.data[0].z, results["heads"].values.reshape(2, 4))
    assert figure.layout.coloraxis.cmin == -figure.layout.coloraxis.cmax


@pytest.mark.parametrize("width", [3.3, 6.75])
@pytest.mark.parametrize("name", ["layer_sweep", "head_sweep"])
def test_sweep_labels_each_of_60_tokens(get_token_results, export_texts, name, width):
    effects = get_token_results(60)[name]
    assert len(effects.plot().layout.xaxis.ticktext) == 60
    assert {" ".join(label.split()) for label in effects.positions.values()} <= set(export_texts(effects, width)[0])


def test_transposed_sweep_has_each_effect_at_its_labels(get_token_results):
    effects = get_token_results(60)["head_sweep"]
    with use_print_width(3.3):
        figure = effects.plot()
    positions = [label.split()[0] for label in figure.layout.yaxis.ticktext]
    expected = [[effects[f"{head}@{position}"] for head in figure.layout.xaxis.ticktext] for position in positions]
    np.testing.assert_array_equal(figure.data[0].z, expected)


def test_chat_sweep_omits_system_prompt():
    task = build_word_task(12, chat=True)
    figure = circuits.patch(build_word_model(), task, "resid", by_position="tokens").plot()
    assert not any("system" in label for label in figure.layout.xaxis.ticktext)
    assert "Of 34 positions, the 11 with the largest effects" in read_figure_text(figure)[1]
