"""Computes the loss of one training step, as a sum over microbatches that is independent of the partition."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from ..runtime.devices import copy_to_device
from .counterfactuals import PairMetric, compute_circuit_errors
from .distillation import Distiller, VocabularySample
from .rehearsal import RehearsalTask, compute_rehearsal_loss
from .soft_gates import GateNoise, sum_densities
from .student import Decoder, DecoderOutput, HeadPatch
from .training_config import PENALTY_EXPONENTS, TrainingConfig

REHEARSAL_WEIGHT = 20.0  # the weight of the mean rehearsal loss, relative to the log density on text
PAIR_WEIGHT = 0.1  # the weight of the mined pairs' mean matching loss, relative to the mean loss per token
TEXT_STATISTICS = ("constraint", "density", "matching_loss", "circuit_error")


@dataclass(frozen=True)
class StepInputs:
    """The inputs of one step. The rows of `ids` are the text windows, then the pairs' clean and corrupt windows."""

    ids: Int[Tensor, "row pos"]  # on the CPU
    pair_spans: Int[Tensor, "pair 2"]  # the replaced position and the target position, on the CPU
    pair_uniform: Float[Tensor, "pair 2"]  # `uniform` for `compute_circuit_errors`, on the CPU
    vocabulary: VocabularySample
    task_pair_indices: list[list[int]]
    task_loss_weights: list[float]
    lagrange_multiplier: float
    temperature: Float[Tensor, ""]
    seed: int

    @property
    def window_count(self) -> int:
        """The number of rows that do not belong to a mined pair."""
        return len(self.ids) - 2 * len(self.pair_spans)


@dataclass(frozen=True)
class MicrobatchIndices:
    """Indices into a step's windows and mined pairs, or the index of one rehearsal task."""

    window_indices: Sequence[int] = ()
    pair_indices: Sequence[int] = ()
    task_index: int | None = None


class Objective(nn.Module):
    """The loss on text and mined pairs, plus a Lagrange multiplier times the penalty terms.

    The penalty terms are the log of each window's expected density and the rehearsal loss. One Lagrange multiplier
    scales both, so that neither can cause a violation of the bounds.
    """

    def __init__(
        self, student: Decoder, distiller: Distiller, rehearsal_tasks: Sequence[RehearsalTask], config: TrainingConfig
    ) -> None:
        super().__init__()
        self.student = student
        self.distiller = distiller
        self.rehearsal_tasks = rehearsal_tasks
        self.config = config

    def forward(
        self, inputs: StepInputs, microbatch: MicrobatchIndices
    ) -> tuple[Float[Tensor, ""], Float[Tensor, " _"]]:
        """Return the contributions of `microbatch` to the step's loss and statistics.

        The statistics are `TEXT_STATISTICS`, then each task's relative gap deficit. An empty microbatch returns a zero
        loss that depends on all parameters.
        """
        task_count = len(self.rehearsal_tasks)
        statistics = torch.zeros(len(TEXT_STATISTICS) + task_count, device=self.student.device)
        if (task_index := microbatch.task_index) is not None:
            loss, gap_deficit = compute_rehearsal_loss(
                self.student,
                self.distiller,
                self.rehearsal_tasks[task_index],
                inputs.task_pair_indices[task_index],
                inputs.task_loss_weights[task_index],
                inputs.temperature,
                inputs.seed,
            )
            statistics[len(TEXT_STATISTICS) + task_index] = gap_deficit
            return loss * inputs.lagrange_multiplier * REHEARSAL_WEIGHT / task_count, statistics
        if not microbatch.window_indices and not microbatch.pair_indices:
            return 0 * torch.stack([parameter.flatten()[0] for parameter in self.parameters()]).sum(), statistics
        return self._compute_text_loss(inputs, microbatch, statistics), statistics

    def _compute_text_loss(self, inputs: StepInputs, microbatch: MicrobatchIndices, statistics: Tensor) -> Tensor:
        """Return the loss on the windows and mined pairs of `microbatch`, and write their `statistics` in place."""
        student = self.student
        step_row_count = len(inputs.ids)
        window_count = len(microbatch.window_indices)
        pair_indices = list(microbatch.pair_indices)
        clean_rows = [inputs.window_count + index for index in pair_indices]
        corrupt_rows = [row + len(inputs.pair_spans) for row in clean_rows]
        rows = [*microbatch.window_indices, *clean_rows, *corrupt_rows]
        ids = copy_to_device(inputs.ids[rows], student.device)
        # In a pair, only queries from the replaced token to the target can be in the circuit.
        spans = inputs.pair_spans[pair_indices]
        positions = torch.arange(ids.shape[1])
        penalty_mask = torch.ones(ids.shape, dtype=torch.bool)
        penalty_mask[window_count:] = ((spans[:, :1] <= positions) & (positions <= spans[:, 1:])).repeat(2, 1)

        teacher_hidden = self.distiller.get_teacher_hidden_states(inputs.ids[rows])
        noise = GateNoise(inputs.temperature, inputs.seed, rows, step_row_count)
        output = student(ids, noise, copy_to_device(penalty_mask, student.device))
        losses, constraints = self.distiller.compute_losses(
            ids, teacher_hidden, student.compute_hidden_states(output.resid), inputs.vocabulary, self.config.objective
        )
        statistics[0] = constraints[:window_count].sum() / inputs.window_count
        if output.expected_densities is not None:
            exponent = PENALTY_EXPONENTS[self.config.penalty]
            log_density = sum_densities(output.expected_densities, exponent).log()
            losses = losses + inputs.lagrange_multiplier * log_density / exponent
            statistics[1] = output.densities[:window_count].mean(1).sum() / inputs.window_count
        loss = losses.sum() / step_row_count
        if pair_indices:
            clean_noise = GateNoise(inputs.temperature, inputs.seed, clean_rows, step_row_count)
            pair_losses = self._compute_pair_losses(inputs, pair_indices, ids, teacher_hidden, output, clean_noise)
            matching_loss, circuit_error = (values.sum() / len(inputs.pair_spans) for values in pair_losses)
            statistics[2] = matching_loss.detach()
            statistics[3] = circuit_error.detach()
            loss = loss + PAIR_WEIGHT * matching_loss + self.config.effect_penalty * circuit_error
        return loss

    def _compute_pair_losses(
        self,
        inputs: StepInputs,
        pair_indices: list[int],
        ids: Int[Tensor, "row pos"],
        teacher_hidden: Float[Tensor, "row pos d_model"],
        output: DecoderOutput,
        clean_noise: GateNoise,
    ) -> tuple[Float[Tensor, " pair"], Float[Tensor, " pair"]]:
        """Return the teacher-matching loss and the top-k circuit's gap error for each of `pair_indices`.

        The last rows of `ids`, `teacher_hidden` and `output` are the pairs' clean windows, then their corrupt windows.
        """
        student = self.student
        pair_count = len(pair_indices)
        clean_ids = ids[-2 * pair_count : -pair_count]
        target_positions = copy_to_device(inputs.pair_spans[pair_indices, 1], student.device)

        def select_targets(states: Tensor, side_count: int) -> Tensor:
            sides = states[-side_count * pair_count :].unflatten(0, (side_count, pair_count))
            return sides.take_along_dim(target_positions.view(1, -1, 1, 1), 2)[:, :, 0]

        def compute_target_logprobs(resid: Tensor, side_count: int) -> Tensor:
            return inputs.vocabulary.compute_logprobs(student.compute_hidden_states(select_targets(resid, side_count)))

        def run_patched(patch: HeadPatch) -> Tensor:
            return compute_target_logprobs(student(clean_ids, clean_noise, patch=patch).resid, 1)[0]

        metric = PairMetric(inputs.vocabulary.compute_logprobs(select_targets(teacher_hidden, 2)))
        logprobs = compute_target_logprobs(output.resid, 2)
        matching_losses = metric.compute_matching_losses(logprobs)
        if not self.config.effect_penalty:
            return matching_losses, torch.zeros_like(matching_losses)
        corrupt_head_outputs = [z[-pair_count:] for z in output.head_outputs]
        uniform = copy_to_device(inputs.pair_uniform[pair_indices], student.device)
        return matching_losses, compute_circuit_errors(metric, run_patched, logprobs[1], corrupt_head_outputs, uniform)
