"""Ambiguous task arguments are interpreted correctly, cause a warning, or are rejected."""

import numpy as np
import pytest
import tiny

import circuits
from circuits import PromptPair, Task, studies, tasks

WORDS = {"A B": ["John", "Mary", "Anna", "Tom"]}


@pytest.fixture(scope="module")
def chat_model():
    model = tiny.attach_word_tokenizer(tiny.build_model())
    model.tokenizer.chat_template = "<s> {{ messages[0].content }} w9 w8"
    return model


@pytest.mark.parametrize("mask", [[False, False, True, True], np.arange(4) > 1])
def test_select_accepts_boolean_mask(mask):
    task = tiny.build_task(4)
    assert task.select(mask).pairs == task.pairs[2:]


@pytest.mark.parametrize(
    ("selection", "message"),
    [([True], "mask has 1 values"), ([0, True], "True selects no pair"), ([9], "9 selects no")],
)
def test_select_rejects_invalid_mask_or_index(selection, message):
    with pytest.raises(ValueError, match=message):
        tiny.build_task(4).select(selection)


def test_template_with_explicit_bos_has_correct_positions(gpt2):
    templates = (f"<|endoftext|>Then {{{slot}}} said that" for slot in "AB")
    task = tasks.from_template(gpt2, *templates, "{A}", "{B}", words=WORDS, n=6)
    assert circuits.patch(gpt2, task, "resid", layers=0, by_position=True)["r0@A"] == pytest.approx(1, abs=1e-4)


def test_dropped_templates_and_pairs_emit_warnings(gpt2):
    clean_templates = ["Then {A} said", "So {A} left"]
    corrupt_templates = ["Then {B} said", "So {B} went off"]
    with pytest.warns(UserWarning, match="The template 'So {A} left'"):
        task = tasks.from_template(gpt2, clean_templates, corrupt_templates, "{A}", "{B}", words=WORDS, n=4)
    with pytest.warns(UserWarning, match="1 of 5 pairs"):
        assert task.replace(pairs=[*task, PromptPair("a b", "a", "x", "y")]).aligned(gpt2) == task


@pytest.mark.parametrize("text", ["<s> w3 w4", "w3 w4 w9 w8"])
def test_chat_rejects_already_templated_prompt(chat_model, text):
    with pytest.raises(ValueError, match="chat template is applied"):
        circuits.summarize(chat_model, Task([PromptPair(text, text, "w5", "w6")], chat=True))


def test_chat_rejects_token_id_prompts(chat_model):
    with pytest.raises(ValueError, match="this prompt is token ids"):
        circuits.summarize(chat_model, tiny.build_task(chat=True))


def test_chat_rejects_non_boolean_value(chat_model):
    message = "chat is 'Be brief.', but it must be True or False"
    with pytest.raises(ValueError, match=message):
        Task([PromptPair("a b", "a c", "x", "y")], chat="Be brief.")
    with pytest.raises(ValueError, match=message):
        studies.attention_profile(chat_model, chat="Be brief.")


def test_two_answers_without_wrong_answer_are_rejected_as_ambiguous(get_model_and_reference):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match=r"both count as right. If they are \[right, wrong\]"):
        circuits.patch(model, Task([PromptPair([3, 4], [3, 5], [6, 7])]))
