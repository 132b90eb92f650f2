"""Tests the size validation of the task builders, and the labels of the agreement task."""

import pytest
from text_models import CHAT_TEMPLATES, create_text_model

import circuits
from circuits import tasks


@pytest.fixture(scope="module")
def model():
    return create_text_model(CHAT_TEMPLATES["plain"])


def test_invalid_sizes_are_rejected_before_sampling(model):
    with pytest.raises(ValueError, match="Only 2 different pairs can be made"):
        tasks.from_template(model, "{A}", "{B}", "Tom", words={"A B": ["cat", "dog"]}, n=10**6)
    with pytest.raises(ValueError, match="length is 101, but it must be from 2 to 100"):
        tasks.copy(model, length=101)
    with pytest.raises(ValueError, match="n is True"):
        tasks.ioi(model, True)


def test_gpt2_solves_agreement_task_with_both_number_labels(gpt2):
    summary = circuits.summarize(gpt2, tasks.agreement(gpt2, 32))
    assert summary.can_do and set(summary.by("number").index.get_level_values(0)) == {"singular", "plural"}
