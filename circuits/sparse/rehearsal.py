"""Computes the rehearsal loss, which preserves the teacher's behavior on a task's prompts with few active heads.

1. Run the teacher and the student on both sides of a sample of the task's pairs.
2. Penalize the KL at the answer positions, the change of the gap, and the KL at the other computed positions.
3. Penalize the density of each head, from the first token at which a pair's prompts differ.
4. While the student's gap is below the teacher's, increase the task's loss weight. This raises the terms of step 2
   and lowers the term of step 3.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ..config import emit_warning
from ..engine import get_task_runner
from ..metrics.answer_table import AnswerTable
from ..metrics.circuit_statistics import compute_kl_divergence
from ..metrics.model_output import ModelOutput
from ..nn.network import LazyLogits
from ..nn.sequence_batch import SequenceBatch
from ..prompts.encoding import SIDES, EncodedPair, encode_task
from ..prompts.task import Task
from .distillation import Distiller
from .soft_gates import GateNoise, sum_densities
from .student import Decoder
from .training_config import PENALTY_EXPONENTS

TOKENS_PER_STEP = 128  # prompt tokens for one task; each of several tasks gets half as many
GAP_SAMPLE_SIZE = 32  # the number of pairs on which a model's gap is estimated
MIN_RETAINED_GAP_FRACTION = 0.8  # of the dense model's gap; below it, the sparse model fails the task
HEAD_PENALTY_WEIGHT = 2.0  # the weight of the log of the number of active heads, relative to the KL at the answer
GAP_LOSS_WEIGHT = 1.0  # the loss for a gap deficit of 100%, in nats
GAP_EXCESS_WEIGHT = 0.3  # the weight of a gap increase, relative to a gap decrease
PROMPT_KL_WEIGHT = 0.25  # the weight of the KL at each computed position, per unit of task loss weight
INITIAL_TASK_LOSS_WEIGHT = 1.0
TASK_LOSS_WEIGHT_RATE = 0.2
MAX_TASK_LOSS_WEIGHT = 4.0


@dataclass(frozen=True)
class RehearsalTask:
    """The training split of a task, with its token ids."""

    task: Task
    encoded_pairs: Sequence[EncodedPair]
    mean_absolute_gap: float  # of the dense model

    @classmethod
    def from_task(cls, model: Any, task: Task) -> RehearsalTask:
        """Tokenize `task`, and estimate the mean absolute gap of the dense `model` on it."""
        clean_metric, corrupt_metric = get_task_runner(model, task[:GAP_SAMPLE_SIZE]).get_baseline_metrics()
        return cls(task, encode_task(model, task), float(np.abs(clean_metric - corrupt_metric).mean()))

    def sample_pair_indices(self, token_count: int, rng: np.random.Generator) -> list[int]:
        """Sample at least one pair index, with replacement, so that the prompts total about `token_count` tokens."""
        mean_length = float(np.mean([pair.length for pair in self.encoded_pairs]))
        pair_count = max(round(token_count / (2 * mean_length)), 1)
        return rng.integers(len(self.encoded_pairs), size=pair_count).tolist()

    def warn_if_gap_lost(self, dense_model: Any, sparse_model: Any) -> None:
        """Warn if `sparse_model` retains less than `MIN_RETAINED_GAP_FRACTION` of the gap of `dense_model`.

        The training bounds apply to text, so they do not guarantee task performance.
        """
        sample = self.task[:GAP_SAMPLE_SIZE]
        dense_gap, sparse_gap = (get_task_runner(model, sample).gap for model in (dense_model, sparse_model))
        if dense_gap > 0 and sparse_gap < MIN_RETAINED_GAP_FRACTION * dense_gap:
            emit_warning(
                f"The sparse model retains only {sparse_gap / dense_gap:.0%} of the gap on {self.task.name}, which it "
                "rehearsed. Increase steps, or lower max_loss_increase and max_divergence."
            )


def update_task_loss_weight(loss_weight: float, gap_deficit: float) -> float:
    """Return `loss_weight` after one integral-control step on `gap_deficit`, the relative decrease in metric gap.

    With a constant weight, the loss would be minimized by failing a task that requires many heads. The weight also
    scales the KL within the prompt, without which the student overfits to the training templates.
    """
    return min(max(loss_weight + TASK_LOSS_WEIGHT_RATE * gap_deficit, 0), MAX_TASK_LOSS_WEIGHT)


def compute_rehearsal_loss(
    student: Decoder,
    distiller: Distiller,
    rehearsal_task: RehearsalTask,
    pair_indices: list[int],
    loss_weight: float,
    temperature: Float[Tensor, ""],
    seed: int,
) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
    """Return the rehearsal loss on `pair_indices`, and the mean relative decrease of the student's metric gap.

    Args:
        student: The decoder that is trained.
        distiller: Supplies the teacher and the vocabulary sample.
        rehearsal_task: The task that `pair_indices` index.
        pair_indices: The pairs of this step.
        loss_weight: The task's current value from `update_task_loss_weight`.
        temperature: The temperature of the gates' sigmoid relaxation.
        seed: The seed of the gate noise and of the vocabulary sample.
    """
    pairs = [rehearsal_task.encoded_pairs[index] for index in pair_indices]
    # There is one row for each continuation of each clean prompt, followed by the same rows for the corrupt prompts.
    rows = [
        (pair, pair.get_prompt(side), continuation)
        for side in SIDES
        for pair in pairs
        for continuation in pair.continuations
    ]
    prompt_ends = torch.tensor([len(prompt) - 1 for _, prompt, _ in rows])
    output_starts = [min(pair.common_prefix_length, len(prompt) - 1) for pair, prompt, _ in rows]
    token_lists = [prompt + continuation for _, prompt, continuation in rows]
    sequences = SequenceBatch.from_sequences(token_lists, student.device, output_starts)
    ids = sequences.ids.to(sequences.device)
    noise = GateNoise(temperature, seed, list(range(len(rows))), len(rows))
    penalty_mask = _build_penalty_mask(sequences, [pair.common_prefix_length for pair, _, _ in rows])
    # Prompt lengths vary between steps, so compiled blocks would be recompiled repeatedly.
    with torch.no_grad():
        teacher_output = distiller.teacher(ids, eager=True)
    student_output = student(ids, noise, penalty_mask, eager=True)

    network = student.network
    output_tokens = sequences.output_tokens
    readouts = [
        LazyLogits(network, output.resid[output_tokens.row, output_tokens.pos])
        for output in (teacher_output, student_output)
    ]
    vocabulary = distiller.sample_vocabulary(sequences.ids, seed)
    sampled_logprobs = (vocabulary.compute_logprobs(network.apply_final_norm(readout.resid)) for readout in readouts)
    prompt_kl = compute_kl_divergence(*sampled_logprobs).sum() / len(rows)

    answer_indices = (output_tokens.pos >= prompt_ends.to(sequences.device)[output_tokens.row]).nonzero()[:, 0]
    answer_readouts = [readout.select(answer_indices) for readout in readouts]
    teacher_logprobs, student_logprobs = (readout.logits.log_softmax(-1) for readout in answer_readouts)
    answer_kl = compute_kl_divergence(teacher_logprobs, student_logprobs).mean()
    teacher_gaps, student_gaps = (
        _compute_gaps(rehearsal_task, pair_indices, readout, teacher_logprobs) for readout in answer_readouts
    )
    gap_deficits = (teacher_gaps - student_gaps) * teacher_gaps.sign() / max(rehearsal_task.mean_absolute_gap, 1e-6)
    gap_loss = GAP_LOSS_WEIGHT * torch.maximum(gap_deficits, -GAP_EXCESS_WEIGHT * gap_deficits).mean()
    loss = (1 + loss_weight) * (answer_kl + gap_loss) + loss_weight * PROMPT_KL_WEIGHT * prompt_kl
    if student_output.expected_densities is not None:
        soft_head_counts = sum_densities(student_output.expected_densities, PENALTY_EXPONENTS["heads"])
        head_weight = HEAD_PENALTY_WEIGHT * (1 - loss_weight / MAX_TASK_LOSS_WEIGHT) ** 2
        loss = loss + head_weight * soft_head_counts.mean().log()
    return loss, gap_deficits.detach().mean()


def _build_penalty_mask(sequences: SequenceBatch, prefix_lengths: list[int]) -> Bool[Tensor, "row query"]:
    """Return a mask of the non-padding queries from index `prefix_lengths`, where clean and corrupt prompts diverge."""
    positions = torch.arange(sequences.ids.shape[1])
    mask = (positions >= torch.tensor(prefix_lengths)[:, None]) & (positions < sequences.lengths[:, None])
    return mask.to(sequences.device)


def _compute_gaps(
    rehearsal_task: RehearsalTask,
    pair_indices: list[int],
    readout: LazyLogits,
    reference_logprobs: Float[Tensor, "output vocab"],
) -> Float[Tensor, " pair"]:
    """Return each pair's clean metric minus its corrupt metric, from `readout`.

    The `kl` metric compares both sides with the clean rows of `reference_logprobs`.
    """
    pair_count = len(pair_indices)
    encoded_pairs = [rehearsal_task.encoded_pairs[index] for index in pair_indices]
    answers = AnswerTable.from_pairs(encoded_pairs, reference_logprobs.device)
    answers = answers.select_pairs(torch.arange(pair_count).repeat(2))
    pairs = [rehearsal_task.task[index] for index in pair_indices] * 2

    def get_clean_logprobs() -> Tensor:
        return reference_logprobs[answers.output_indices[:pair_count, 0].repeat(2, 1)]

    output = ModelOutput(readout, answers, pairs, get_clean_logprobs)
    clean_metric, corrupt_metric = output.compute_metric(rehearsal_task.task.metric).split(pair_count)
    return clean_metric - corrupt_metric
