"""The input of `importance`: prompts with an answer and a function label, read from tables or CogQA's format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

from ..config import emit_warning
from ..io.cells import convert_cell_to_text
from ..io.rows import Row
from ..io.tables import collect_items, is_data_frame, read_table
from .row_validation import check_choices, check_prompt_columns

PROMPT_COLUMNS = ("prompt", "question", "subquestion", "text")
ANSWER_COLUMNS = ("answer", "target")
LABEL_COLUMNS = ("function", "label", "cognitive_skill", "skill", "class")
GROUP_COLUMNS = ("group", "template")
MIN_EXAMPLES = 8  # per function


@dataclass(frozen=True)
class Example:
    """One prompt for `importance`, with its answer and the label of the cognitive function that it tests.

    Attributes:
        prompt: Text or token ids.
        answer: Text or token ids. A tuple lists alternatives, which are scored by their total probability.
        function: The class label: the ability that the prompt tests.
        group: A key such as a template. Examples with equal keys are on the same side of the held-out split.
        origin: The source location, for error messages.

    Example:
        >>> circuits.studies.Example("2 + 2 =", "4", "math calculation", group="sums")
        Example(prompt='2 + 2 =', answer='4', function='math calculation', group='sums')
    """

    prompt: Any
    answer: Any
    function: str
    group: str | None = None
    origin: str = field(default="", compare=False, repr=False)


def read_examples(data: Any) -> list[Example]:
    """Read examples from `data`: a file, a data frame, or an iterable of `Example` objects, tuples or dicts."""
    if not isinstance(data, str | PathLike | Mapping) and not is_data_frame(data):
        data = [vars(item) if isinstance(item, Example) else item for item in collect_items(data)]
    rows = read_table(data, [PROMPT_COLUMNS, ANSWER_COLUMNS, LABEL_COLUMNS], optional=[GROUP_COLUMNS]).rows
    if all("generated" in row.cells for row in rows):
        return _drop_rare_labels([example for row in rows for example in _parse_cogqa_row(row)])
    return [_parse_example(row) for row in rows]


def normalize_label(label: Any) -> str:
    """Normalize the case and the word separators of `label`. Signs, as in `A-` and `-1`, are preserved."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    text = re.sub(r"(?<=[^\W_])(?! -\d)[ _\-]+(?=[^\W_])", " ", text).rstrip(" .").lower()
    return text.replace("decision making", "decision-making")


def _parse_example(row: Row) -> Example:
    prompt = row.require_cell(PROMPT_COLUMNS)
    answer = row.require_cell(ANSWER_COLUMNS)
    if isinstance(prompt, str):  # a numeric answer is then text, not a token id
        prompt = row.get_text(PROMPT_COLUMNS)
        answers = row.get_list(ANSWER_COLUMNS)
        if not answers or not all(isinstance(item, str | int | float) for item in answers):
            raise ValueError(
                f"In {row.location}: answer is {str(answer)[:60]}, but it must be text or a list of texts."
            )
        check_prompt_columns(row, prompt)
        check_choices(row, prompt, answers)
        alternatives = tuple(dict.fromkeys(map(convert_cell_to_text, answers)))
        answer = alternatives[0] if len(alternatives) == 1 else alternatives
    function = normalize_label(row.get_text(LABEL_COLUMNS))
    group = row.get_cell(GROUP_COLUMNS)
    return Example(prompt, answer, function, None if group is None else convert_cell_to_text(group), row.location)


def _parse_cogqa_row(row: Row) -> Iterator[Example]:
    """Yield one example per subquestion of `row`. Its prompt includes the main question and the earlier steps."""
    prompt = str(row.require_cell(["question"]))
    steps = row.cells["generated"]
    if not isinstance(steps, list) or not all(isinstance(step, Mapping) for step in steps):
        raise ValueError(
            f"In {row.location}: generated must be a list of objects with a subquestion, answer and skill."
        )
    for step_number, cells in enumerate(steps, 1):
        step = Row.from_mapping(cells, f"step {step_number} of {row.location}")
        prompt += f"\nQ: {step.require_cell(['subquestion'])}\nA:"
        answer = step.require_cell(ANSWER_COLUMNS)
        answer = ", ".join(map(str, answer)) if isinstance(answer, list) else str(answer)
        function = normalize_label(step.require_cell(LABEL_COLUMNS))
        yield Example(prompt, answer, function, str(row.cells["question"]), step.location)
        prompt += f" {answer}"


def _drop_rare_labels(examples: list[Example]) -> list[Example]:
    """Remove the `examples` whose label count is below `MIN_EXAMPLES` or 0.5% of the total, unless all are."""
    counts = Counter(example.function for example in examples)
    min_count = max(MIN_EXAMPLES, len(examples) / 200)
    rare_labels = {label for label, count in counts.items() if count < min_count}
    if not rare_labels or len(rare_labels) == len(counts):
        return examples
    label_list = ", ".join(f"{label!r} ({counts[label]})" for label in sorted(rare_labels))
    emit_warning(f"These labels have too few examples, and are excluded: {label_list}.")
    return [example for example in examples if example.function not in rare_labels]
