"""Tests the token ids of answers, including the assignment of a space token to the prompt."""

import pytest
from text_models import CHAT_TEMPLATES, create_text_model, decode_pair, encode_pair


@pytest.fixture(scope="module")
def model():
    return create_text_model(CHAT_TEMPLATES["plain"])


@pytest.mark.parametrize(
    ("prompt", "answer", "wrong", "expected"),
    [
        ("3 + 4 = ", "7", "8", ("3 + 4 = ", "7")),
        ("3 + 4 = ", " 7", " 8", ("3 + 4 = ", "7")),
        ("3 + 4 =", "7", "8", ("3 + 4 = ", "7")),
        ("3 + 4 =", " 7", " 8", ("3 + 4 =", " 7")),
        ("3 + 4 = ", "7", "seven", ("3 + 4 =", " 7")),
        ("gave it to ", "Mary", "Tom", ("gave it to", " Mary")),
        ("The cat cow (CC", "Q", "R", ("The cat cow (CC", "Q")),
        ("The CC", "Q", "R", ("The CC ", "Q")),
    ],
)
def test_space_token_common_to_all_answers_moves_to_prompt(model, prompt, answer, wrong, expected):
    pair = encode_pair(model, prompt, prompt, answer, wrong)
    assert decode_pair(model, pair) == expected
    assert pair.corrupt == pair.clean


def test_trailing_space_is_preserved_before_unspaced_answer_id(model):
    digit_id, name_id = model.tokenizer.convert_tokens_to_ids(["7", "ĠMary"])
    assert decode_pair(model, encode_pair(model, "3 + 4 = ", "3 + 5 = ", digit_id)) == ("3 + 4 = ", "7")
    assert decode_pair(model, encode_pair(model, "gave to ", "gave it ", name_id)) == ("gave to", " Mary")
    ids = model.tokenizer.encode("3 + 4 = ")
    assert decode_pair(model, encode_pair(model, ids, ids, "7")) == ("3 + 4 = ", "7")


def test_logprob_drops_answer_that_extends_shorter_answer(model):
    pair = encode_pair(model, "saw", "met", ["Mary Lee", "Mary", "Tom"], metric="logprob")
    assert list(map(model.tokenizer.decode, pair.answers)) == [" Mary", " Tom"]


def test_answer_starting_with_bos_is_rejected(gpt2):
    with pytest.raises(ValueError, match="starts with BOS"):
        encode_pair(gpt2, "a", "b", gpt2.to_tokens(" Mary"))
