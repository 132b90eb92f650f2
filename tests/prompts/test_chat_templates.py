"""Tests the rendering of chats, including prefills, reasoning blocks, template arguments and dates."""

import pytest
import tiny
from text_models import (
    CHAT_MODEL_NAME,
    CHAT_TEMPLATES,
    build_capital_chat,
    create_chat_template,
    create_messages,
    create_text_model,
    decode_pair,
    decode_positions,
    encode_pair,
)

import circuits
from circuits import PromptPair, Task, tasks
from circuits.prompts.encoding import encode_task
from circuits.prompts.tokenization import Tokenizer

HEADER = "<|start|>user\nName a cat<|stop|>\n<|start|>assistant\n"
EMPTY_BLOCK = "<think>\n\n</think>\n\n"
REASONING_TEMPLATES = [name for name in CHAT_TEMPLATES if name != "plain"]


@pytest.fixture(scope="module")
def model():
    return create_text_model(CHAT_TEMPLATES["plain"])


def test_chat_prompt_matches_apply_chat_template(pretrained):
    model = pretrained(CHAT_MODEL_NAME)
    pair = encode_pair(
        model, "Name the capital of France.", "Name the capital of Spain.", " Paris", positions={"c": 4}, chat=True
    )
    messages = [{"role": "user", "content": "Name the capital of France."}]
    assert list(pair.clean) == model.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert model.tokenizer.decode(pair.answers[0]) == "Paris"
    assert model.tokenizer.decode(pair.clean[pair.positions["c"][0]]) == " France"


def test_chat_flag_equals_single_user_message(pretrained):
    model = pretrained(CHAT_MODEL_NAME)
    text_pair = PromptPair("Is ice cold?", "Is ice hot?", "Yes", "No", positions={"word": 2})
    message_pair = text_pair.replace(clean=create_messages(text_pair.clean), corrupt=create_messages(text_pair.corrupt))
    assert encode_task(model, Task([text_pair], chat=True)) == encode_task(model, Task([message_pair]))


def test_chat_with_system_turn_and_prefill_locates_slots_in_all_turns(pretrained):
    model = pretrained(CHAT_MODEL_NAME)
    words = {"A B": [("France", "Paris"), ("Spain", "Madrid"), ("Italy", "Rome")], "topic": ["geography"]}
    clean = build_capital_chat("{A[0]}")
    corrupt = build_capital_chat("{B[0]}")
    task = tasks.from_template(model, clean, corrupt, "{A[1]}", "{B[1]}", words=words, n=4)
    tokenizer = Tokenizer(model)
    pair = encode_task(model, task)[0]
    country = task[0].labels["A[0]"]
    messages = [message | {"content": message["content"].strip()} for message in task[0].clean.messages]
    assert list(pair.clean) == model.tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    slot_texts = {
        name: tokenizer.format_tokens(pair.clean[span.start : span.stop]) for name, span in pair.positions.items()
    }
    assert slot_texts == {"topic": " geography", "A1": f" {country}", "A2": f" {country}"}
    assert tokenizer.format_tokens(pair.answers[0]) == f" {task[0].labels['A[1]']}"
    summary = circuits.summarize(model, task)
    assert summary.accuracy == 1
    assert "shared tokens]|What" in repr(summary) and "geography" not in repr(summary)


def test_end_position_is_last_token_of_generation_prompt(pretrained):
    (pair,) = encode_task(pretrained(CHAT_MODEL_NAME), tasks.ioi(pretrained(CHAT_MODEL_NAME), 1, chat=True))
    assert [*pair.positions["end"]] == [len(pair.clean) - 1]


def test_chat_without_chat_template_is_rejected(gpt2):
    with pytest.raises(ValueError, match="chat template"):
        encode_pair(gpt2, "a", "b", "c", chat=True)


@pytest.mark.parametrize("name", REASONING_TEMPLATES)
def test_answer_follows_closed_reasoning_block(name):
    model = create_text_model(CHAT_TEMPLATES[name])
    pair = encode_pair(model, "Name a cat", "Name a dog", "Tom", chat=True, positions={"noun": -1})
    assert decode_pair(model, pair) == (HEADER + EMPTY_BLOCK, "Tom")
    assert decode_positions(model, pair) == {"noun": " cat"}


def test_answer_follows_channel_header():
    model = create_text_model(
        create_chat_template("('final:\\n' if message.role == 'assistant' else '') + message.content")
    )
    assert (
        decode_pair(model, encode_pair(model, "Name a cat", "Name a dog", "Tom", chat=True))[0] == f"{HEADER}final:\n"
    )


@pytest.mark.parametrize("name", CHAT_TEMPLATES)
@pytest.mark.parametrize("reply", ["<think>\nan Ann\n</think>\n\nit is", "<think>\nit is"])
def test_prefill_retains_exactly_one_reasoning_block(name, reply):
    model = create_text_model(CHAT_TEMPLATES[name])
    messages = create_messages("Name a cat", reply)
    pair = encode_pair(model, messages, messages, "Tom", positions={"verb": 0, "noun": 2})
    assert decode_pair(model, pair) == (HEADER + reply, " Tom")
    assert decode_positions(model, pair) == {"verb": "Name", "noun": " cat"}


def test_slot_is_located_after_reformatted_reasoning_and_rejected_inside_it():
    model = create_text_model(CHAT_TEMPLATES["reformats reasoning"])
    words = {"A B": ["cat", "dog"]}
    clean, corrupt = (create_messages("Name it", f"<think>an</think>The {{{slot}}} is") for slot in "AB")
    task = tasks.from_template(model, clean, corrupt, "{A}", "{B}", words=words, n=1)
    assert decode_positions(model, encode_task(model, task)[0]) == {"A": f" {task[0].labels['A']}"}
    clean, corrupt = (create_messages("Name it", f"<think>{{{slot}}}</think>it is") for slot in "AB")
    with pytest.raises(ValueError, match="rewrites or removes"):
        tasks.from_template(model, clean, corrupt, "{A}", "{B}", words=words, n=1)


def test_template_kwargs_are_forwarded_and_unknown_names_rejected():
    model = create_text_model(create_chat_template(prefix="{% if enable_thinking is false %}Lee {% endif %}"))
    arguments = model, "Name a cat", "Name a dog", "Tom"
    pair = encode_pair(*arguments, chat=True, chat_template_kwargs={"enable_thinking": False})
    assert decode_pair(model, pair) == (f"Lee {HEADER}", "Tom")
    with pytest.raises(ValueError, match=r"'enable_thinkng'.*does not read"):
        encode_pair(*arguments, chat=True, chat_template_kwargs={"enable_thinkng": False})


def test_template_renders_chat_date_instead_of_current_date():
    model = create_text_model(create_chat_template(prefix="{{ strftime_now('%-d %b %Y, %m') }}"))
    arguments = model, "Name a cat", "Name a dog", "Tom"
    assert decode_pair(model, encode_pair(*arguments, chat=True))[0] == f"1 Jan 2026, 01{HEADER}"
    assert (
        decode_pair(model, encode_pair(*arguments, chat=True, chat_date="2024-07-26"))[0] == f"26 Jul 2024, 07{HEADER}"
    )
    with pytest.raises(ValueError, match="chat_date is 'today'"):
        encode_pair(*arguments, chat_date="today")


def test_result_records_chat_date_and_template_kwargs():
    model = tiny.attach_word_tokenizer(tiny.build_model())
    model.tokenizer.chat_template = (
        "{{ strftime_now('w%d') }} {{ word }} {% for m in messages %}{{ m.content }} {% endfor %}"
    )
    task = Task(
        [PromptPair("w3 w4", "w3 w5", 6, 7)], chat=True, chat_date="2025-02-13", chat_template_kwargs={"word": "w9"}
    )
    summary = circuits.summarize(model, task)
    assert summary.tokens["clean"] == ("w13|w9|w3|w4",)
    assert "chat_date=2025-02-13" in repr(summary) and '{"word": "w9"}' in repr(summary)


@pytest.mark.parametrize("template", ["Name a {A} is\n", "\n Name a {A} is "])
def test_slot_positions_ignore_whitespace_around_turn(model, template):
    words = {"A B": ["cat", "dog"]}
    task = tasks.from_template(model, template, template.replace("A", "B"), "Tom", words=words, n=2, chat=True)
    pair = encode_task(model, task)[0]
    assert decode_positions(model, pair) == {"A": f" {task[0].labels['A']}", "end": "\n"}
    assert pair.locate_position("end") == range(len(pair.clean) - 1, len(pair.clean))


@pytest.mark.parametrize(
    ("prefix", "name", "cause"),
    [
        ("{% for tool in tools %}{{ tool.name }}{% endfor %}", "tools", "'NoneType' object is not iterable"),
        ("{% set count = (functions + []) | length %}", "functions", "'functions' is undefined"),
    ],
)
def test_missing_template_argument_error_includes_template_exception_message(prefix, name, cause):
    model = create_text_model(create_chat_template(prefix=prefix))
    with pytest.raises(ValueError, match=f"{cause}.*chat_template_kwargs"):
        encode_pair(model, "Name a cat", "Name a dog", "Tom", chat=True)
    pair = encode_pair(model, "Name a cat", "Name a dog", "Tom", chat=True, chat_template_kwargs={name: []})
    assert decode_pair(model, pair) == (HEADER, "Tom")
