"""Tests the conversion of a table's extra columns to labels, and of serialized messages to chats."""

import pandas as pd
from text_models import build_capital_chat

from circuits import Task


def test_extra_columns_become_labels_and_serialized_messages_become_chats(tmp_path):
    frame = pd.DataFrame(
        {
            "clean": [build_capital_chat("Peru")],
            "corrupt": [build_capital_chat("Chad")],
            "answer": "Lima",
            "Region Name": "Andes",
            "n": 3,
        }
    )
    frame.to_csv(tmp_path / "task.csv")
    for task in (Task.from_table(frame), Task.from_file(tmp_path / "task.csv")):
        assert task[0].labels == {"region_name": "Andes", "n": "3"} and task[0].clean.messages == build_capital_chat(
            "Peru"
        )
