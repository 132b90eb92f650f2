"""Defines `Task`, a sequence of prompt pairs with a metric and tokenization settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, overload

from ..config import emit_warning
from ..config.notes import store_warnings
from ..config.validation import check_flag
from .chat_templates import DEFAULT_CHAT_DATE, parse_chat_date, validate_template_kwargs
from .metric_types import BuiltinMetric, FunctionMetric, Metric, resolve_metric
from .pairs import Prompt, PromptPair
from .position_rules import PositionRules
from .saved_tasks import write_task
from .selection import Selection, resolve_selection
from .splits import split_indices
from .task_files import read_pairs
from .texts import build_unpaired_prompts, select_default_metric
from .tokenization import Tokenizer, encode_prompt

MAX_PAIRS = 1_000_000


@dataclass(frozen=True, repr=False)
class Task(Sequence[PromptPair]):
    """An immutable sequence of prompt pairs, with a metric and tokenization settings.

    A task is independent of any model. Token lengths, positions and token ids are checked when a call tokenizes it,
    and `summarize` tests whether a model can perform it. An integer index returns a pair, and a slice returns a task.

    Args:
        pairs: The `PromptPair` objects, at most 1,000,000. Either all of them have a corrupt prompt or none has, and
            the same holds for answers.
        name: The name that results and reports display.
        metric: `"logit_diff"`, `"logit_margin"`, `"prob_diff"`, `"logprob"`, `"kl"`, `"text_logprob"`, an
            `AttentionMetric`, an `ActivationMetric`, or a function
            `metric(logits[batch, answer_pos, vocab], pairs) -> [batch]`. A higher value must be better.
        bos: Whether to prepend the tokenizer's BOS token if a prompt lacks it. `"auto"` prepends it to plain text,
            and never to token ids or chats.
        chat: Whether to render each text prompt as a user turn in the model's chat template.
        align_end: Whether to align prompts of unequal token length. Otherwise such a pair raises an error.
        insert_space: Whether to insert a space between a prompt and a text answer that starts a new word. If False,
            the answer is appended verbatim, so it can continue a word.
        chat_template_kwargs: JSON values to pass to the chat template, such as `{"enable_thinking": False}`.
        chat_date: The ISO date that replaces the current date in a chat template, so that tokens are reproducible.
        published: Maps each role in a published circuit to the names of its members.

    Attributes:
        published_on: The names of the models to which `published` applies. If empty, it applies to all models.
        origins: The source location of each pair, such as `"line 7 of pairs.csv"`, for error messages.
        held_out_templates: Whether the templates are a held-out sample, so that intervals resample them.
        fitted_lengths: None unless a file defined one set of positions for all prompts. The prompts must then have
            one token length, which must be in this tuple unless it is empty.
        notes: The warnings raised during construction, such as a count of dropped pairs. Each result repeats them.
        position_rules: The definitions of the position names, if they were derived or come from a circuit.

    Raises:
        ValueError: `pairs` is empty, too long or contains another type, or a setting is invalid.

    Example:
        >>> pairs = [circuits.PromptPair([1, 5, 6], [2, 5, 6], 1, 2), circuits.PromptPair([3, 5, 7], [4, 5, 7], 3, 4)]
        >>> circuits.Task(pairs, name="first token")
        Task('first token', 2 pairs, metric=logit_diff)
    """

    pairs: Sequence[PromptPair]
    _: KW_ONLY
    name: str = "task"
    metric: str | Metric | Callable[..., Any] = "logit_diff"
    bos: bool | str = "auto"
    chat: bool = False
    align_end: bool = False
    insert_space: bool = True
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)
    chat_date: str = DEFAULT_CHAT_DATE
    published: Mapping[str, Sequence[str]] = field(default_factory=dict, compare=False)
    published_on: Sequence[str] = field(default=(), compare=False)
    origins: Sequence[str] = field(default=(), compare=False)
    held_out_templates: bool = field(default=False, compare=False)
    fitted_lengths: tuple[int, ...] | None = field(default=None, compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    position_rules: PositionRules | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "pairs", (self.pairs,) if isinstance(self.pairs, PromptPair) else tuple(self.pairs))
        if not self.pairs:
            raise ValueError(f"The task {self.name!r} is empty. Pass at least one PromptPair.")
        if len(self.pairs) > MAX_PAIRS:
            raise ValueError(f"The task has {len(self):,} pairs, and the limit is {MAX_PAIRS:,}. Use a sample.")
        for index, pair in enumerate(self.pairs):
            if not isinstance(pair, PromptPair):
                raise ValueError(f"Item {index} is {pair!r}. Write it as PromptPair(clean, corrupt, answer, wrong).")
            for noun, name in (("corrupt prompt", "corrupt"), ("answer", "answer")):
                if (getattr(pair, name) is None) != (getattr(self.pairs[0], name) is None):
                    missing_index, present_index = (index, 0) if getattr(pair, name) is None else (0, index)
                    raise ValueError(
                        f"In {self.describe_origin(missing_index)}: there is no {noun}, but "
                        f"{self.describe_origin(present_index)} has one. Give one for all pairs, or for none."
                    )
        match self.resolved_metric:  # a metric has one representation, so that equal tasks compare equal
            case BuiltinMetric(metric) | FunctionMetric(metric):
                object.__setattr__(self, "metric", metric)
        if self.bos not in ("auto", True, False):
            raise ValueError(f'bos is {self.bos!r}, but it must be "auto", True or False.')
        if self.bos != "auto":
            object.__setattr__(self, "bos", bool(self.bos))
        object.__setattr__(self, "notes", (self.notes,) if isinstance(self.notes, str) else tuple(self.notes))
        object.__setattr__(self, "chat_template_kwargs", validate_template_kwargs(self.chat_template_kwargs))
        object.__setattr__(self, "chat_date", parse_chat_date(self.chat_date).isoformat())
        check_flag("align_end", self.align_end)
        check_flag("insert_space", self.insert_space)
        check_flag("chat", self.chat, "For a system turn, pass each prompt as a list of messages.")

    def __len__(self) -> int:
        return len(self.pairs)

    @overload
    def __getitem__(self, index: int) -> PromptPair: ...
    @overload
    def __getitem__(self, index: slice) -> Task: ...
    def __getitem__(self, index: int | slice) -> PromptPair | Task:
        return self.select(range(len(self))[index]) if isinstance(index, slice) else self.pairs[index]

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self)} {'pairs' if self.is_paired else 'texts'}, metric={self.metric_name})"

    @property
    def metric_name(self) -> str:
        """The label of the metric in results. For a function, it is the `__name__`."""
        return self.resolved_metric.name

    @property
    def resolved_metric(self) -> Metric:
        """`metric` as a `Metric`."""
        return resolve_metric(self.metric)

    @property
    def is_paired(self) -> bool:
        """Whether the pairs have corrupt prompts. If False, effects are in the metric's units."""
        return self.pairs[0].corrupt is not None

    @property
    def has_answers(self) -> bool:
        """Whether the pairs have answers."""
        return self.pairs[0].answer is not None

    def require_pairs(self, operation: str) -> None:
        """Raise a ValueError that names `operation` if the task has no corrupt prompts."""
        if not self.is_paired:
            raise ValueError(
                f"{operation} needs a corrupt prompt for each text, but the task {self.name!r} has none. Build the "
                "task from PromptPair(clean, corrupt, answer), or from a table with a corrupt column."
            )

    def require_answers(self, operation: str) -> None:
        """Raise a ValueError that names `operation` if the task has no answers, or its metric ignores them."""
        if not self.has_answers:
            raise ValueError(
                f"{operation} needs an answer for each prompt, but the task {self.name!r} has none. Add them, as in "
                "Task.from_texts(texts, answers=...)."
            )
        if self.metric == "text_logprob":
            raise ValueError(f'{operation} needs answers, but the metric text_logprob ignores them. Use "logprob".')

    def require_logit_metric(self, operation: str) -> None:
        """Raise a ValueError that names `operation` if the metric reads an internal activation."""
        if not self.resolved_metric.reads_logits:
            raise ValueError(
                f"{operation} needs a metric of the logits, but the task's metric is the {self.metric_name}. Use "
                'another, as in task.replace(metric="logprob").'
            )

    def describe_origin(self, index: int) -> str:
        """Return the source location of the pair at `index`, for error messages."""
        return self.origins[index] if self.origins else f"{'pair' if self.is_paired else 'text'} {index}"

    def create_tokenizer(self, model: Any) -> Tokenizer:
        """Wrap the tokenizer of `model` with this task's `chat_template_kwargs` and `chat_date`."""
        return Tokenizer(model, self.chat_template_kwargs, self.chat_date)

    def select(self, indices: Selection) -> Task:
        """Return a task with the pairs at `indices` and the same settings.

        Args:
            indices: Pair indices, which may be negative or repeated, a boolean mask with one value per pair, or a
                slice.

        Returns:
            A task whose pairs are in the order of `indices`.

        Raises:
            ValueError: The selection is empty, an index is out of range, or the mask has the wrong length.

        Example:
            >>> task.select([0, 2, -1])
            Task('repeat', 3 pairs, metric=logit_diff)
        """
        pair_indices = resolve_selection(indices, len(self))
        origins = [self.origins[index] for index in pair_indices] if self.origins else ()
        return replace(self, pairs=[self.pairs[index] for index in pair_indices], origins=origins)

    def replace(self, **changes: Any) -> Task:
        """Return a copy of the task with the fields in `changes` replaced.

        Args:
            **changes: New values for any of the constructor's parameters. New `pairs` reset `origins` and
                `position_rules`, unless those are passed too.

        Returns:
            A new, validated task.

        Raises:
            ValueError: A new value is invalid.

        Example:
            >>> task.replace(metric="kl")
            Task('repeat', 24 pairs, metric=kl)
        """
        if "pairs" in changes:
            changes.setdefault("origins", ())
            changes.setdefault("position_rules", None)
        return replace(self, **changes)

    @store_warnings
    def split(self, shares: float | Sequence[float] = (0.4, 0.35, 0.25), *, seed: int = 0) -> tuple[Task, ...]:
        """Split the pairs into disjoint tasks with sizes approximately proportional to `shares`.

        Pairs with the same clean prompt, or the same two prompts swapped, stay in one partition. With at least four
        templates, the last partition receives entire templates if the sizes permit. If nearly all pairs are linked,
        the prompts are partitioned instead, and the pairs that span two partitions are dropped with a warning.
        Prompts are compared by equality, so near-duplicates are not detected.

        Args:
            shares: The relative size of each partition, or the fraction in the first of two. The default gives the
                training, validation and test sets of a circuit search.
            seed: The seed of the shuffle. The result is independent of the order of the pairs.

        Returns:
            One task for each partition.

        Raises:
            ValueError: `shares` is invalid, or a partition would have fewer than four distinct pairs.

        Example:
            >>> train, test = task.split(0.75)
            >>> len(train), len(test)
            (17, 7)
        """
        fractions = shares if isinstance(shares, Sequence) else (shares, 1 - shares)
        split = split_indices(self.pairs, fractions, seed)
        *training_tasks, held_out_task = (self.select(partition) for partition in split.partitions)
        held_out_templates = split.has_held_out_templates or self.held_out_templates
        return (*training_tasks, replace(held_out_task, held_out_templates=held_out_templates))

    @store_warnings
    def aligned(self, model: Any, how: str = "drop") -> Task:
        """Return a task that drops or aligns the pairs whose prompts differ in token length.

        Alignment does not modify or pad a prompt. It matches equal tokens, and named spans with each other. Inside a
        differing span, tokens are matched from the end, and surplus tokens map to the other span's first token.

        Args:
            model: The model whose tokenizer determines the lengths.
            how: `"drop"` removes such pairs with a warning, which can bias the sample towards short words. `"end"`
                keeps them and sets `align_end=True`.

        Returns:
            A task that `model` can run without a length error.

        Raises:
            ValueError: `how` is invalid, or all pairs would be dropped.

        Example:
            >>> equal = circuits.PromptPair("w3 w4", "w3 w5", "w6", "w7")
            >>> unequal = circuits.PromptPair("w3 w4", "w3 w5 w8", "w6", "w7")
            >>> circuits.Task([equal, unequal]).aligned(text_model).notes
            ('Dropped 1 of 2 pairs, whose prompts differ in token length.',)
        """
        if how not in ("drop", "end"):
            raise ValueError(f'how is {how!r}, but it must be "drop" or "end".')
        if how == "end":
            return replace(self, align_end=True)
        tokenizer = self.create_tokenizer(model)

        def count_tokens(prompt: Prompt) -> int:
            return len(encode_prompt(tokenizer, prompt, self.bos, self.chat).ids)

        pair_indices = [
            index
            for index, pair in enumerate(self)
            if pair.corrupt is None or count_tokens(pair.clean) == count_tokens(pair.corrupt)
        ]
        if not pair_indices:
            raise ValueError('No pair has prompts of equal token length. Use task.aligned(model, "end").')
        if dropped_count := len(self) - len(pair_indices):
            emit_warning(f"Dropped {dropped_count} of {len(self)} pairs, whose prompts differ in token length.")
        return self.select(pair_indices)

    @classmethod
    def from_texts(
        cls,
        texts: Any,
        *,
        answers: Any = None,
        wrong: Any = None,
        positions: Any = None,
        labels: Any = None,
        **settings: Any,
    ) -> Task:
        """Build an unpaired task (one without corrupt prompts) from `texts`. Its effects are in the metric's units.

        The default metric is `"logit_diff"` if `wrong` is set, and `"logprob"` if only `answers` is set. Otherwise it
        is `"text_logprob"`, the mean next-token log-probability of a text, and an effect is the loss increase in nats.

        Args:
            texts: The prompts, each as text, token ids or a list of chat messages. A single string is one prompt.
            answers: For each text, the correct answer as a string or token id, or a list of alternatives.
            wrong: For each text, the incorrect answer or answers, in the same format as `answers`.
            positions: A mapping from position name to token index or span, either one per text or one for all texts.
            labels: A mapping from label name to value for grouping results, either one per text or one for all texts.
            **settings: Keyword arguments of `Task`.

        Returns:
            A task whose pairs have `corrupt=None`.

        Raises:
            ValueError: A text is empty or blank, or another argument does not have one entry per text.

        Example:
            >>> circuits.Task.from_texts(["The cat sat.", "It rained all day."])
            Task('task', 2 texts, metric=text_logprob)
            >>> circuits.Task.from_texts(["Paris is in"], answers=[" France"]).metric
            'logprob'
        """
        columns = {"answers": answers, "wrong": wrong, "positions": positions, "labels": labels}
        pairs = build_unpaired_prompts(texts, columns)
        settings.setdefault("metric", select_default_metric(pairs))
        return cls(pairs, **settings)

    @classmethod
    def from_file(cls, path: str | PathLike[str], *, columns: Mapping[str, str] | None = None, **settings: Any) -> Task:
        """Read a task from the CSV, TSV, JSON, JSON Lines, Parquet, Arrow or Excel file at `path`.

        A table with no corrupt column gives an unpaired task, as `from_texts` does. Its prompt column can also be
        named `text` or `prompt`. A `.txt` file with no header has one text per line.

        Args:
            path: The file, which may be gzipped. It has one pair per row.
            columns: Maps a field to the file's column name or dotted path. The fields are `clean`, `corrupt`,
                `answer` and `wrong`, the same with the suffix `_ids` for token ids, `positions`, `corrupt_positions`,
                `character_spans` and `template`. Columns that map to no field become labels.
            **settings: Keyword arguments of `Task`, which override the settings stored in the file.

        Returns:
            A task whose `origins` hold the location of each pair in the file.

        Raises:
            ValueError: The file is malformed, a required column is missing, or a cell is ambiguous.

        Example:
            >>> task.save("pairs.jsonl")
            >>> circuits.Task.from_file("pairs.jsonl", metric="logprob")
            Task('repeat', 24 pairs, metric=logprob)
        """
        return cls.from_table(Path(path), columns=columns, **settings)

    @classmethod
    @store_warnings
    def from_table(cls, rows: Any, *, columns: Mapping[str, str] | None = None, **settings: Any) -> Task:
        """Build a task from the in-memory table `rows`.

        Args:
            rows: A DataFrame, a Hugging Face dataset or a list of dicts, with one pair per row.
            columns: Maps a field to the table's column name, as in `from_file`.
            **settings: Keyword arguments of `Task`, which override the settings stored in the table.

        Returns:
            A task with one pair for each row.

        Raises:
            ValueError: A required column is missing, or a cell is ambiguous.

        Example:
            >>> rows = [{"prompt": "Paris is in", "corrupt": "Rome is in", "answer": "France", "wrong": "Italy"}]
            >>> circuits.Task.from_table(rows, columns={"clean": "prompt"})[0].clean
            'Paris is in'
        """
        pairs, stored_settings = read_pairs(rows, columns, settings.get("metric"))
        return cls(pairs, **stored_settings | settings)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the pairs and settings atomically to `path`, in a format that `from_file` reads.

        A metric function is stored by name only, so it must be passed to `from_file` again as `metric=`.

        Args:
            path: The file to create or replace. Its suffix selects the format: `.csv`, `.tsv`, `.json`, `.jsonl`,
                `.parquet` or `.xlsx`.

        Raises:
            ValueError: The suffix is unsupported, or `.xlsx` cannot store a text unchanged.

        Example:
            >>> task.save("task.csv")
            >>> circuits.Task.from_file("task.csv") == task
            True
        """
        write_task(self, path)
