"""Round trips of generated and extreme tasks through `Task.save` and `Task.from_file`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from circuits import PromptPair, Task

TEXTS = st.text(st.sampled_from(" \r\n\t,;\"'=-[]().0a\\é😀"), min_size=1, max_size=8).filter(str.strip)
TEXTS |= st.sampled_from(['["a"]', "[1]", "4.0", "nan", "[]", "[np.str_('a')]", "a\r\nb", "clean"])
TOKEN_IDS = st.lists(st.integers(0, 99), min_size=1, max_size=3)
PROMPTS = TEXTS | TOKEN_IDS
ANSWERS = TEXTS | st.integers(0, 99) | st.lists(PROMPTS | st.integers(0, 99), min_size=1, max_size=3)
POSITIONS = st.sampled_from([None, {"S": 1, "span": (0, 2)}])
PAIRS = st.builds(
    PromptPair, PROMPTS, PROMPTS, ANSWERS, ANSWERS | st.none(), positions=POSITIONS, template=TEXTS | st.none()
)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "parquet", "xlsx"])
@given(pairs=st.lists(PAIRS, min_size=1, max_size=3), bos=st.sampled_from(["auto", True, False]), chat=st.booleans())
def test_generated_task_round_trips_through_each_format(tmp_path_factory, suffix, pairs, bos, chat):
    task = Task(pairs, name="generated", metric="logprob", bos=bos, chat=chat)
    path = tmp_path_factory.mktemp("task") / f"a.{suffix}"
    try:
        task.save(path)
    except ValueError as error:
        assert suffix == "xlsx"
        assert "Excel would" in str(error)
        assert "\\r" in repr(pairs)
    else:
        assert Task.from_file(path) == task


@pytest.mark.parametrize(
    "pair", [PromptPair("a\r\nb", "a\rc", "x"), PromptPair("a", "b", [*map("word{}".format, range(12_000))])]
)
def test_csv_round_trip_preserves_line_endings_and_long_cells(tmp_path, pair):
    Task([pair]).save(tmp_path / "a.csv")
    assert Task.from_file(tmp_path / "a.csv")[0] == pair


def test_saved_task_with_callable_metric_requires_metric_argument(tmp_path):
    Task([PromptPair("a b", "a c", "x", "y")], metric=len).save(tmp_path / "a.json")
    with pytest.raises(ValueError, match="pass it as metric="):
        Task.from_file(tmp_path / "a.json")
