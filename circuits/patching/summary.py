"""Summarises a model's baseline performance on a task, and the tokens that the metric scores."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
lazy from plotly.graph_objects import Figure

from ..engine import ActivationSource, Intervention, enforce_full_precision, get_task_runner
from ..io.migrations import count_formatted_answers
from ..metrics.model_output import ModelOutput
from ..prompts.clusters import Clusters
from ..prompts.encoding import SIDES, EncodedPair
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from ..results.base import Result
from ..results.provenance import Provenance
from ..results.statistics import MIN_PAIRS, is_consistent_with_zero
from .component_selection import check_dictionaries
lazy from ..plots.curves import plot_summary


@dataclass(frozen=True, repr=False, eq=False)
class Summary(Result):
    """A model's metric values and accuracy on a task, with no intervention.

    Attributes:
        tokens: Each pair's `"clean"`, `"corrupt"`, `"answer"` and `"wrong"` tokens, separated by `|`.
        clean: The metric on each clean prompt.
        corrupt: The metric on each corrupt prompt. It is NaN for an unpaired task.
        correct: 1 if the most probable correct answer outranks every wrong answer on the clean prompt, and otherwise 0.
            For a pair with no wrong answers, it equals `greedy`. Without answers, both are NaN.
        greedy: 1 if greedy decoding of the clean prompt produces a correct answer, and otherwise 0.
        chance: The chance accuracy, which is the mean of `pair_chances`.
        provenance: The model, task and settings of the call.
        predicted: The most probable next token for each clean prompt.
        preamble: The chat template tokens that prefix every prompt.
        pair_chances: Each pair's fraction of answers that are correct, or 0 if it has no wrong answers.
        alignments: Each pair's differing spans. An entry is empty if tokens match by index.

    Example:
        >>> summary = circuits.summarize(model, task)
        >>> summary.accuracy, summary.chance
        (1.0, 0.5)
    """

    tokens: dict[str, tuple[str, ...]]
    clean: Float[np.ndarray, " pair"]
    corrupt: Float[np.ndarray, " pair"]
    correct: Float[np.ndarray, " pair"]
    greedy: Float[np.ndarray, " pair"]
    chance: float
    provenance: Provenance
    predicted: tuple[str, ...] = ()
    preamble: tuple[str, ...] = ()
    pair_chances: tuple[float, ...] = ()
    alignments: tuple[str, ...] = ()
    PER_PAIR: ClassVar = ("tokens", "clean", "corrupt", "correct", "greedy", "predicted", "pair_chances", "alignments")
    TERMS = ("effect",)

    @property
    def accuracy(self) -> float:
        """The mean of `correct` over pairs."""
        return float(self.correct.mean())

    @property
    def gap(self) -> float:
        """The mean of `clean - corrupt`, in the metric's units."""
        return float((self.clean - self.corrupt).mean())

    @property
    def can_do(self) -> bool:
        """Whether the model performs the task reliably.

        The accuracy must be at least 0.5, and 1.96 standard errors above chance. The gap must be positive, and its 95%
        interval must exclude 0. The gap test is skipped for an unpaired task. The result is False without answers.
        """
        clusters = self.provenance.clusters or Clusters.from_pair_count(len(self.clean))
        margin = 1.96 / clusters.unit_count**0.5 if clusters.unit_count >= MIN_PAIRS else 0.0
        is_above_chance = self.accuracy - self.chance > margin * (self.chance * (1 - self.chance)) ** 0.5
        has_gap = not self.provenance.is_paired or (
            self.gap > 0 and not is_consistent_with_zero(self.clean - self.corrupt, clusters)
        )
        return bool(self.accuracy >= 0.5 and is_above_chance and has_gap)

    def _select_indices(self, indices: list[int]) -> Self:
        """Select the pairs at `indices`, and recompute the chance accuracy for them."""
        chances = self.pair_chances or tuple(
            map(_parse_chance_accuracy, self.tokens["answer"], self.tokens["wrong"], strict=True)
        )
        selected_chances = tuple(chances[index] for index in indices)
        selection = super()._select_indices(indices)
        return replace(selection, chance=float(np.mean(selected_chances)), pair_chances=selected_chances)

    def to_frame(self) -> pd.DataFrame:
        """Return one row per pair, with its tokens, its metric values and whether the model is correct."""
        text_columns = self.tokens | ({"alignment": self.alignments} if any(self.alignments) else {})
        value_columns = {"clean_score": self.clean, "corrupt_score": self.corrupt, "correct": self.correct > 0}
        frame = pd.DataFrame({**text_columns, **value_columns})
        omitted_columns = [] if self.provenance.is_paired else ["corrupt", "corrupt_score"]
        omitted_columns += [] if self._has_answers else ["answer", "wrong", "correct"]
        return frame.drop(columns=omitted_columns).rename_axis(index="pair", columns=self.provenance.metric)

    @property
    def _has_answers(self) -> bool:
        return not np.isnan(self.correct).all()

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the first four rows, with the chat preamble collapsed to its token count."""
        frame = self.to_frame().head(4)
        if self.preamble:
            preamble_text = "|".join(self.preamble).replace("\n", "\\n")
            for side in SIDES[: 1 + self.provenance.is_paired]:
                frame[side] = f"[{len(self.preamble)} shared tokens]" + frame[side].str.removeprefix(preamble_text)
        return frame

    def to_group_frame(self) -> pd.DataFrame:
        row = {"clean": self.clean.mean(), "corrupt": self.corrupt.mean(), "gap": self.gap, "accuracy": self.accuracy}
        return pd.DataFrame(row, pd.Index([self.provenance.metric], name="metric"))

    def plot(self) -> Figure:
        """Plot the metric on the clean and the corrupt prompts."""
        return plot_summary(self)

    def findings(self) -> list[str]:
        return [self.sentence(), *self._describe_alignments(), f"{self.provenance}."]

    def _describe_alignments(self) -> list[str]:
        aligned_count = sum(map(bool, self.alignments))
        if not aligned_count:
            return []
        return [
            f"The prompts of {aligned_count} of {len(self.clean)} pairs are aligned: equal tokens are matched, and so "
            "are the clean and corrupt spans in the alignment column."
        ]

    def sentence(self) -> str:
        """Return a sentence that states `can_do`, the accuracies and the mean metric values."""
        values = f"{self.provenance.metric} {self.clean.mean():.4g}"
        if self.provenance.is_paired:
            values += f" on clean prompts and {self.corrupt.mean():.4g} on corrupt ones"
        if not self._has_answers:
            return f"The task has no answers, so it has no accuracy: {values}."
        return (
            f"The model {'can' if self.can_do else 'CANNOT reliably'} do this task: accuracy {self.accuracy:.0%} "
            f"(chance {self.chance:.0%}; greedy {self.greedy.mean():.0%}), {values}."
            f"{self._describe_greedy_errors()}"
        )

    def _describe_greedy_errors(self) -> str:
        """List the most frequent incorrect predictions, or return an empty string if greedy accuracy is at least 0.5.

        A model can rank the right answer above the wrong one, and still predict a third token.
        """
        if not self.predicted or self.greedy.mean() >= 0.5:
            return ""
        pair_count = len(self.greedy)
        counts = Counter(token for token, is_correct in zip(self.predicted, self.greedy, strict=True) if not is_correct)
        top_tokens = sorted(counts, key=lambda token: (-counts[token], token))[:3]
        token_list = ", ".join(f"{token!r} ({counts[token] / pair_count:.0%})" for token in top_tokens)
        text = f" Greedy decoding mostly produces another continuation, beginning with {token_list}."
        predictions_and_answers = zip(self.predicted, self.tokens["answer"], strict=True)
        missing_space_count = sum(repr(f" {token}") == answer for token, answer in predictions_and_answers)
        if 2 * missing_space_count >= pair_count:
            text += (
                " That is the answer without its space: to continue a word, create the task with insert_space=False."
            )
        return text


@enforce_full_precision
def summarize(model: Any, task: Task, *, dictionaries: Any = None) -> Summary:
    """Evaluate `model` on `task` with no intervention, and report the tokens that are scored.

    Call it before patching: effects are fractions of the gap, so they are uninformative if the model fails the task.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs and the metric.
        dictionaries: The dictionary of a feature that the metric reads, as in `patch`.

    Returns:
        The tokens, the metric on each clean and corrupt prompt, the accuracy, and whether the model performs the task.

    Raises:
        ValueError: If `model` is not a TransformerLens model, or `task` cannot be encoded for it.

    Example:
        >>> circuits.summarize(model, task).can_do
        True
    """
    check_dictionaries("summary", dictionaries, task)
    runner = get_task_runner(model, task, dictionaries=dictionaries)
    tokenizer = Tokenizer(model)
    pairs = runner.encoded_pairs
    statistics = runner.run_intervention(Intervention(ActivationSource.CLEAN), _compute_prediction_statistics)[0]
    prefers_answer, is_greedy_correct, predicted_ids = statistics.T
    if not pairs[0].answers:
        is_greedy_correct = np.full(len(pairs), np.nan)
    tokens: dict[str, tuple[str, ...]] = {
        side: tuple(tokenizer.format_tokens(pair.get_prompt(side)) if side in pair.sides else "" for pair in pairs)
        for side in SIDES
    }
    tokens["answer"] = tuple(tokenizer.format_answers(pair.answers) for pair in pairs)
    tokens["wrong"] = tuple(tokenizer.format_answers(pair.wrong) for pair in pairs)
    pair_chances = tuple(_compute_chance_accuracy(len(pair.answers), len(pair.wrong)) for pair in pairs)
    clean, corrupt = runner.get_baseline_metrics()
    return Summary(
        tokens=tokens,
        clean=clean,
        corrupt=corrupt,
        correct=np.where([bool(pair.wrong) for pair in pairs], prefers_answer, is_greedy_correct),
        greedy=is_greedy_correct,
        chance=float(np.mean(pair_chances)),
        provenance=Provenance.from_runner(runner, "unpatched", "corrupt", 0),
        predicted=tuple(tokenizer.decode_tokens(predicted_ids.astype(int))),
        preamble=tuple(tokenizer.decode_incrementally(pairs[0].clean[: pairs[0].preamble_length])),
        pair_chances=pair_chances,
        alignments=tuple(_format_alignment(tokenizer, pair) for pair in pairs),
    )


def _compute_chance_accuracy(answer_count: int, wrong_count: int) -> float:
    """Return the accuracy of a uniform choice among the answers, or 0 if `wrong_count` is 0."""
    return answer_count / (answer_count + wrong_count) if wrong_count else 0.0


def _parse_chance_accuracy(answers: str, wrong: str) -> float:
    """Compute the chance accuracy from `Tokenizer.format_answers` output, for a file that has no `pair_chances`."""
    return _compute_chance_accuracy(count_formatted_answers(answers), count_formatted_answers(wrong))


def _format_alignment(tokenizer: Tokenizer, pair: EncodedPair) -> str:
    """Format the differing spans of `pair`, as in `' Play|Station' ↔ ' Kindle'`."""
    if pair.alignment is None:
        return ""
    descriptions = []
    for clean_span, corrupt_span in pair.alignment.differing_spans:
        # An empty span is displayed as the adjacent token to which the other side is mapped.
        clean_indices = clean_span or [pair.alignment.backward[corrupt_span.start]]
        corrupt_indices = corrupt_span or [pair.alignment.forward[clean_span.start]]
        clean = tokenizer.format_tokens([pair.clean[index] for index in clean_indices])
        corrupt = tokenizer.format_tokens([pair.corrupt[index] for index in corrupt_indices])
        descriptions.append(f"{clean!r} ↔ {corrupt!r}")
    return "; ".join(descriptions)


def _compute_prediction_statistics(output: ModelOutput) -> Float[Tensor, "row 3"]:
    """Return three columns for `output`: correct-over-wrong accuracy, greedy accuracy, and the top-1 token id."""
    answers = output.answers
    scores_text = output.get_reference_logits is not None
    last_prompt_indices = answers.output_counts.cumsum(0) - 1 if scores_text else answers.output_indices[:, 0, 0]
    predicted_ids = output.predicted_ids[last_prompt_indices].float()
    return torch.stack([output.compute_preference(), output.compute_top1_accuracy(), predicted_ids], 1)
