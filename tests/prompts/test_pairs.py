"""Tests the argument validation of `PromptPair`."""

import pytest

from circuits import PromptPair


@pytest.mark.parametrize(
    "arguments", [("", "b", "c"), ("a", "b", ""), ("a", "b", []), ("a", "b", 1.5), ([[1]], [2], 3), ("a", "b", True)]
)
def test_empty_or_mistyped_prompt_or_answer_is_rejected(arguments):
    with pytest.raises(ValueError, match="must be text or a flat list"):
        PromptPair(*arguments)


def test_chat_message_without_content_is_rejected():
    with pytest.raises(ValueError, match="Write each as"):
        PromptPair([{"role": "user"}], "b", "c")
