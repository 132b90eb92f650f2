"""Tests the token labels of attention heatmaps."""

import html
from dataclasses import replace

import numpy as np

import circuits
from circuits import PromptPair, Task
from circuits.plots.print_size import use_print_width
from circuits.results.figure_text import read_figure_text


def test_non_latin_tokens_decode_losslessly_and_all_have_labels(gpt2):
    prefix = "Привет 你好世界" + " and" * 40
    task = Task([PromptPair(f"{prefix} cat", f"{prefix} dog", "a", "b")], bos=False)
    patterns = circuits.attention_patterns(gpt2, task, "0.0")
    assert "".join(patterns.tokens["clean"]) == f"{prefix} cat"
    assert len(patterns.plot().layout.xaxis.ticktext) == len(patterns.tokens["clean"]) > 50


def test_all_of_60_tokens_have_labels_on_screen(get_token_results):
    layout = get_token_results(60)["patterns"].plot().layout
    assert len(layout.xaxis.ticktext) == len(layout.yaxis.ticktext) == 60


def test_cropped_export_keeps_largest_weight_with_its_tokens(get_token_results, export_texts):
    result = get_token_results(60)["patterns"]
    pattern = np.zeros((2, 60, 60), np.float32)
    pattern[:, :, 0] = 1
    pattern[1, 41, [0, 33]] = 0.25, 0.75
    result = replace(result, patterns={"clean": pattern})
    with use_print_width(3.3):
        figure = result.plot()
    query, key = np.argwhere(np.array(figure.data[1].z) == 0.75)[0]
    expected = [f"{result.tokens['clean'][index].strip()} ({index})" for index in (41, 33)]
    assert (
        list(map(html.unescape, [figure.layout.yaxis2.ticktext[query], figure.layout.xaxis2.ticktext[key]])) == expected
    )
    texts, caption = export_texts(result)
    assert [texts.count(label) for label in expected] == [4, 4]  # on both axes of both heads
    assert "Of 60 tokens, the 19 with the largest weights" in caption


def test_chat_omits_system_prompt_and_scales_colors_to_remaining_tokens(get_token_results):
    result = get_token_results(12)["chat_patterns"]
    figure = result.plot()
    start = 22  # BOS, 20 tokens of the system prompt, and the user's role
    assert [label.strip() for label in figure.layout.xaxis.ticktext] == [
        token.strip() for token in result.tokens["clean"][start:]
    ]
    assert figure.layout.coloraxis.cmax == max(pattern[:, start:, start:].max() for pattern in result.patterns.values())
    assert figure.layout.coloraxis.cmax < 1
    assert "The chat's first 22 tokens" in read_figure_text(figure)[1]
