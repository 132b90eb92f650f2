"""Parsing of cells that contain the `repr` of a list, array or number."""

import pandas as pd
import pytest
from table_files import read_pair_from_csv

from circuits import PromptPair, Task


@pytest.mark.parametrize("cell", ["[' a', ' b']", "[' a' ' b']", "(' a', ' b')", '[" a"," b"]'])
def test_string_list_cell_parses_to_alternative_answers(tmp_path, cell):
    assert read_pair_from_csv(tmp_path, answer=cell).answers == (" a", " b")


@pytest.mark.parametrize(
    ("cells", "expected_fields"),
    [
        ({"wrong": "[]"}, {}),
        ({"answer": "[np.str_(' x'), np.str_(\"y's\")]"}, {"answer": [" x", "y's"]}),
        ({"answer": "array([' x', ' y'], dtype='<U2')"}, {"answer": [" x", " y"]}),
        ({"answer": '["4.0"]', "wrong": "4.5"}, {"answer": ["4.0"], "wrong": "4.5"}),
        ({"answer": "...", "wrong": "[a]"}, {"answer": "...", "wrong": "[a]"}),
        ({"wrong_ids": "[np.int64(5), np.int64(6)]"}, {"wrong": [5, 6]}),
        ({"wrong_ids": "[ 5 16]"}, {"wrong": [5, 16]}),
        ({"wrong_ids": "tensor([5, 6])"}, {"wrong": [5, 6]}),
    ],
)
def test_unambiguous_repr_cell_is_parsed(tmp_path, cells, expected_fields):
    assert read_pair_from_csv(tmp_path, **cells) == PromptPair("a b", "a c", **{"answer": "x"} | expected_fields)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"answer": "4.0"}, "integer that was saved as a float"),
        ({"answer": "[]"}, "There is no answer"),
        ({"answer": "nan"}, "a missing value"),
        ({"answer": "{'text': ' x'}"}, "printed list or object"),
        ({"answer": "[' a' ' b' ... ' z']"}, "was truncated"),
        ({"wrong_ids": "[ 1  2 ... 9]"}, "was truncated"),
        ({"clean": "[464, 3797]"}, "could be text or token ids"),
        ({"clean": "(464, 3797)"}, "could be text or token ids"),
        ({"clean": "[ 464 3797 ...   13]"}, "was truncated"),
        ({"clean": "[{'text': 'Hi'}]"}, "is a list of spans"),
        ({"clean": "[{'type': 'text', 'text': 'Hi'}]"}, "printed list or object"),
    ],
)
def test_ambiguous_repr_cell_is_rejected(tmp_path, cells, message):
    with pytest.raises(ValueError, match=f"line 2 of a.csv: .*{message}"):
        read_pair_from_csv(tmp_path, **cells)


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("tensor(464)", 464),
        ("np.int64(464)", 464),
        ("array(464)", 464),
        ("tensor(464, device='cuda:0')", 464),
        ("torch.tensor([464])", (464,)),
        ("[tensor(464), tensor(3)]", (464, 3)),
        ("[array([464, 3]), array([5])]", ((464, 3), (5,))),
    ],
)
def test_tensor_repr_is_accepted_only_in_token_id_column(tmp_path, suffix, cell, expected):
    path = tmp_path / f"a.{suffix}"
    frame = pd.DataFrame([{"clean": "a b", "corrupt": "a c", "answer": cell}])
    if suffix == "csv":
        frame.to_csv(path)
    else:
        frame.to_json(path, orient="records", lines=True)
    with pytest.raises(ValueError, match="put token ids under answer_ids"):
        Task.from_file(path)
    assert Task.from_file(path, columns={"answer_ids": "answer"})[0].answer == expected


@pytest.mark.parametrize("text", ["np.sqrt(4)", "x = tensor(4)", "array(n)", "f(x)"])
def test_source_code_cell_is_read_as_text(text):
    assert Task.from_table([{"clean": text, "corrupt": "a", "answer": text}])[0] == PromptPair(text, "a", text)
