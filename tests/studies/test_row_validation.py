"""Study readers reject a row if they would ignore its passage or choices."""

import datetime
from functools import partial

import pytest

from circuits.studies.examples import read_examples
from circuits.studies.questions import read_questions

pytestmark = pytest.mark.parametrize(
    "read_rows", [read_examples, partial(read_questions, chat=False)], ids=["examples", "questions"]
)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"choices": ["red", "blue"], "answer": 1}, "may refer to one of the choices"),
        ({"choices": "['1', '2']", "answer": "1"}, "may refer to one of the choices"),
        ({"choices": {"text": ["red", "blue"], "label": ["A", "B"]}, "answer": "B"}, "may refer to one of the choices"),
        ({"option1": "red", "option2": "blue", "answer": "2"}, "may refer to one of the choices"),
        ({"text": "The sky is blue."}, "text is 'The sky is blue.', which is not part of the prompt"),
        ({"context": "The sky is blue."}, "context is .* would be ignored"),
        ({"answer": datetime.date(2020, 3, 1)}, "must be text"),
    ],
)
def test_row_with_unused_passage_or_ambiguous_answer_is_rejected(read_rows, cells, message):
    with pytest.raises(ValueError, match=f"item 0: .*{message}"):
        read_rows([{"question": "Which color?", "answer": "blue", "function": "f"} | cells])


@pytest.mark.parametrize(
    "cells",
    [
        {"prompt": "Which color?", "choices": ["red", "blue"], "answer": "blue"},
        {"prompt": "Which? A. red B. blue", "choices": ["red", "blue"], "answer": "B"},
        {"prompt": "It is blue. Which color?", "text": "It is blue.", "question": "Which color?", "answer": "blue"},
    ],
)
def test_row_with_redundant_columns_is_accepted(read_rows, cells):
    assert read_rows([cells | {"function": "f"}])[0].prompt == cells["prompt"]
