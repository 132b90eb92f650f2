"""Tests the insertion of a space between a prompt and a text answer."""

import pytest
from text_models import CHAT_TEMPLATES, create_text_model, decode_pair, encode_pair

from circuits.prompts.tokenization import Tokenizer


@pytest.fixture(scope="module")
def model():
    return create_text_model(CHAT_TEMPLATES["plain"])


@pytest.mark.parametrize(
    ("prompt", "answer", "expected_tokens"),
    [
        ("gave it to", " Mary", [" Mary"]),
        ("gave it to", "Mary", [" Mary"]),
        ("gave it to ", "Mary", [" Mary"]),
        ("gave it to  ", " Mary", [" Mary"]),
        ("gave it to", "Mary ", [" Mary"]),
        ("1, 2, 3,", "4", [" 4"]),
        ("on July 4,", "2001", [" 2001"]),
        ("about 4,", "000", ["000"]),
        ("2 + 2 =", "4", [" 4"]),
        ("big ->", "small", [" small"]),
        ("It is", "-5", [" -", "5"]),
        ("It is -", "5", ["5"]),
        ("the boys'", "ball", [" ball"]),
        ("import os.", "path", ["path"]),
        ("It ended.", "Then", [" Then"]),
        ("the 3", "rd", ["rd"]),
        ("Answer:", "Paris", [" Paris"]),
        ('she said "go"', "and", [" and"]),
        ('she said "', "go", ["go"]),
        ("in the year", "2001", [" 2001"]),
        ("to the year 17", "32", ["32"]),
        ("to the year 13", "02", ["02"]),
        ("to the year 19", "85", ["85"]),
        ("pi is 3.", "14", ["14"]),
        ("2+2=", "4", ["4"]),
        ("2+2= ", "4", [" 4"]),
        ("a line\n", "The", ["The"]),
        ("end<|endoftext|>", "The", ["The"]),
        ("the end", ".", ["."]),
        ("gave it to", "Siobhan", [" Si", "ob", "han"]),
    ],
)
def test_space_is_inserted_only_at_word_boundary(gpt2, prompt, answer, expected_tokens):
    pair = encode_pair(gpt2, prompt, prompt, answer)
    assert Tokenizer(gpt2).decode_tokens(pair.answers[0]) == expected_tokens
    assert gpt2.tokenizer.decode(pair.clean[1:]) == prompt.rstrip(" ")


def test_space_insertion_depends_on_script(gpt2):
    assert gpt2.tokenizer.decode(encode_pair(gpt2, "日本の首都は", "日本の首都は", "東京").answers[0]) == "東京"
    assert gpt2.tokenizer.decode(encode_pair(gpt2, "это", "это", "дом").answers[0]) == " дом"


def test_insert_space_false_appends_answer_verbatim(model):
    assert decode_pair(model, encode_pair(model, "a cow", "a dog", "s", insert_space=False)) == ("a cow", "s")
    assert decode_pair(model, encode_pair(model, "a ", "an ", "cow", insert_space=False)) == ("a", " cow")
