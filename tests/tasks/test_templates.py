"""Tests the slots, answers, rejection notes and size limit of `from_template`."""

import pytest
import tiny
from text_models import CHAT_TEMPLATES, create_messages, create_text_model, decode_pair, decode_positions

import circuits
from circuits import PromptPair, tasks
from circuits.prompts.encoding import encode_task


@pytest.fixture(scope="module")
def model():
    return create_text_model(CHAT_TEMPLATES["plain"])


def test_end_position_is_trailing_space_token(model):
    task = tasks.from_template(model, "{A} + 1 = ", "{B} + 1 = ", "{A}", "{B}", words={"A B": ["1", "2", "3"]}, n=2)
    assert decode_positions(model, encode_task(model, task)[0]) == {"A": task[0].labels["A"], "end": " "}
    assert encode_task(model, task)[0].tokenizer_mismatch == ""


def test_answer_continues_bracketed_acronym_without_space(model):
    task = tasks.from_template(model, "The {A} (CC", "The {B} (CC", "Q", "R", words={"A B": ["cat", "dog"]}, n=2)
    assert decode_pair(model, encode_task(model, task)[0]) == (f"The {task[0].labels['A']} (CC", "Q")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("The {end} saw {A} and", r"slot \{end\}"),
        (create_messages("The {end} saw {A} and"), r"slot \{end\}"),
        ("The {A} saw {A} and {A1}", "both be the position 'A1'"),
        ("The {A}{suffix} saw", "two slots overlap in one token"),
    ],
)
def test_reserved_duplicate_or_overlapping_slots_are_rejected(model, template, message):
    words = {"A": ["cat"], "A1": ["dog"], "end": ["cow"], "suffix": ["s"]}
    with pytest.raises(ValueError, match=message):
        tasks.from_template(model, template, "The Tom saw", "Tom", words=words, n=1)


def test_slot_applies_format_conversion(model):
    words = {"A B": ["cat", "dog"]}
    task = tasks.from_template(model, "a {A!r} is", "a {B!r} is", "Tom", words=words, n=1)
    assert task[0].clean == f"a {task[0].labels['A']!r} is"
    assert decode_positions(model, encode_task(model, task)[0])["A"].strip() == repr(task[0].labels["A"])


def test_slot_in_two_word_lists_is_rejected(model):
    words = {"A B": ["cat", "dog"]}
    with pytest.raises(ValueError, match="slot 'A' twice"):
        tasks.from_template(model, "{A}", "{B}", "Tom", words=words | {"A": ["cow"]}, n=1)


def test_saved_result_reports_dropped_pairs_and_templates(tmp_path):
    model = tiny.attach_word_tokenizer(tiny.build_model())
    words = {"A B": ["w10", "w11", "w12", "w13 w14"]}
    with pytest.warns(UserWarning, match="[Dd]ropped"):
        task = tasks.from_template(
            model, ["w3 {A} w4", "w5 {A}"], ["w3 {B} w4", "w5 w6 w7 w8 {B}"], "w6", "w7", words=words, n=5
        )
        task = task.replace(pairs=[*task, PromptPair("w3 w4", "w3", "w6", "w7")]).aligned(model)
    circuits.summarize(model, task[:4]).save(tmp_path / "summary.json")
    text = repr(circuits.load(tmp_path / "summary.json"))
    assert "'w5 {A}' was dropped" in text and "sampled pairs, because their prompts differ" in text
    assert "Dropped 1 of 6 pairs" in text
