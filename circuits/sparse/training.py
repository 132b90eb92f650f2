"""Runs the training loop of `sparsify`.

1. Each step samples its windows, pairs and noise from the seed and the step index, so that the result depends neither
   on interruptions nor on the number of processes.
2. Each process accumulates gradients over its microbatches. DistributedDataParallel then sums them.
3. Adam updates the student, and a controller updates the Lagrange multiplier.
4. Periodically, the student is evaluated on held-out text with deterministic gates, and a checkpoint is saved.
"""

import gc
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from accelerate import Accelerator
lazy from accelerate.utils import AutocastKwargs

from ..config import create_progress_bar, get_settings
from ..engine import ModelRuntime, distributed
from ..engine.backends.fast import FastBackend
from ..engine.memory import SizeLimit
from ..io.migrations import TRAINING_STATE_FIELDS, rename_fields_for_storage, rename_stored_keys
from ..io.storage import read_bundle, write_bundle
from .adapters import Adapter
from .controller import Evaluation, TrainingState, create_controller, meets_constraints
from .distillation import Distiller
from .evaluation import evaluate_windows
from .mining import PAIR_COLUMNS, build_pair_ids
from .objective import TEXT_STATISTICS, MicrobatchIndices, Objective, StepInputs
from .rehearsal import INITIAL_TASK_LOSS_WEIGHT, TOKENS_PER_STEP, RehearsalTask, update_task_loss_weight
from .student import create_teacher_and_student
from .training_config import TrainingConfig

TEMPERATURE_RANGES = {"ramp": (0.4, 0.15), "weight": (0.4, 0.1), "score": (1.0, 0.3), None: (1.0, 1.0)}
"""The initial and the final temperature of each gate type."""
REHEARSAL_INTEGRAL_TERM = -1.5  # a lower initial value, since rehearsal adds KL at the same Lagrange multiplier
LEARNING_RATE_FACTORS = {"threshold": 30, "first": 30, "gain": 3}
MAX_EVALUATION_INTERVAL = 200  # in steps
ADAM_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")
WINDOW_STREAM = 1  # the random stream of the window permutations
PAIR_STREAM = 4  # the random stream of the pair permutations


def format_evaluation(evaluation: Evaluation) -> str:
    """Format the density, the loss increase and the KL of `evaluation` on one line."""
    return (
        f"{evaluation['density']:.2%} of edges open, loss {evaluation['loss_increase']:+.3f}, "
        f"KL {evaluation['divergence']:.3f}"
    )


class Trainer:
    """Owns the student, the optimizer and the controller of one training run.

    Args:
        runtime: The runtime of the dense model, which must use the fast path.
        windows: The training text.
        held_out_windows: The evaluation text.
        rehearsal_tasks: The tasks whose prompts are included in each step.
        config: The hyperparameters.
        run_digest: A digest of the model, the text and the settings, which identifies a checkpoint.
        compiled: Whether to use `torch.compile`.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        windows: Int[Tensor, "window pos"],
        held_out_windows: Int[Tensor, "_ pos"],
        rehearsal_tasks: Sequence[RehearsalTask],
        config: TrainingConfig,
        run_digest: str,
        compiled: bool = False,
    ) -> None:
        self.runtime = runtime
        self.windows = windows
        self.held_out_windows = held_out_windows
        self.rehearsal_tasks = rehearsal_tasks
        self.config = config
        self._run_digest = run_digest
        teacher, self.student = create_teacher_and_student(runtime.backend.get_network(), config, compiled)
        self.distiller = Distiller(teacher, windows)
        self.mined_pairs = torch.zeros(0, len(PAIR_COLUMNS), dtype=torch.long)
        self.state = TrainingState(integral_term=REHEARSAL_INTEGRAL_TERM if rehearsal_tasks else 0.0)
        self.best_adapter: Adapter = {}
        self._controller = create_controller(config)
        self._objective: Any = Objective(self.student, self.distiller, rehearsal_tasks, config)
        if distributed.get_world_size() > 1:
            distributed.all_reduce_sum(torch.zeros(1), run_digest)  # raises unless all processes have the same digest
            # Precision and compilation are configured per block, so the launcher's settings must be disabled.
            handlers = [AutocastKwargs(enabled=False)]
            accelerator = Accelerator(cpu=not torch.cuda.is_available(), dynamo_backend="no", kwargs_handlers=handlers)
            self._objective = accelerator.prepare_model(self._objective, device_placement=False)
        self._parameters = {name: tensor for name, tensor in self.student.adapter.items() if tensor.requires_grad}
        self._optimizer = _create_optimizer(self._parameters)
        row_count = config.batch_size + 2 * config.mined_pairs
        error_message = f"{runtime.device} ran out of memory even with one window per pass. Lower context or rank."
        self._row_limit = SizeLimit(min(get_settings().batch_size or row_count, row_count), 1, error_message)

    def train(self, checkpoint_path: Path | None) -> None:
        """Train to the last step, resuming from `checkpoint_path` if it exists and saving to it at each evaluation."""
        step_count = self.config.steps
        if checkpoint_path is not None and checkpoint_path.exists():
            self._load_checkpoint(checkpoint_path)
            self._reevaluate_if_bounds_changed()
        with create_progress_bar("Sparsifying", step_count) as progress_bar:
            progress_bar.update(self.state.step)
            while self.state.step < step_count:
                self.run_step()
                progress_bar.update()
                if _is_evaluation_due(step_count - self.state.step, step_count):
                    progress_bar.set_postfix_str(format_evaluation(self.evaluate_student()), refresh=False)
                    if checkpoint_path is not None and distributed.get_rank() == 0:
                        self._save_checkpoint(checkpoint_path)

    def run_step(self) -> dict[str, float]:
        """Update the student and the Lagrange multiplier once, and return the step's `TEXT_STATISTICS`."""
        state = self.state
        config = self.config
        inputs = self._sample_inputs()
        statistics = self._compute_gradients(inputs)
        gradient_norm = torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
        schedule_factor = _compute_schedule_factor(state.step, config.steps)
        for group in self._optimizer.param_groups:
            group["lr"] = config.learning_rate * group["factor"] * schedule_factor
        self._optimizer.step()
        *values, norm = torch.cat([statistics, gradient_norm[None]]).tolist()  # the step's only synchronization
        if not math.isfinite(norm):
            raise ValueError(
                f"The gradient norm is {norm} at step {state.step}. Lower learning_rate, which is "
                f"{config.learning_rate}, or load a float16 model in bfloat16 or float32."
            )
        text_statistics = dict(zip(TEXT_STATISTICS, values, strict=False))
        gap_deficits = values[len(TEXT_STATISTICS) :]
        state.task_loss_weights = list(
            map(update_task_loss_weight, inputs.task_loss_weights, gap_deficits, strict=True)
        )
        self._controller.update_lagrange_multiplier(
            state, text_statistics["constraint"], text_statistics["density"], state.step / config.steps
        )
        state.step += 1
        return text_statistics

    @torch.no_grad()
    def evaluate_student(self) -> Evaluation:
        """Evaluate on the held-out windows, and update `best_adapter` if the result is the best feasible one so far."""
        state = self.state
        config = self.config
        metrics = evaluate_windows(
            self.runtime,
            FastBackend(self.student.export_network()),
            FastBackend(self.student.frozen_network),
            self.held_out_windows,
            lambda: (self._run_digest, state.step),
        )
        evaluation = {  # these keys are stored in checkpoints and saved models
            "step": state.step,
            "bound": config.max_loss_increase,
            "divergence_bound": config.max_divergence,
            "loss_increase": float((metrics.losses - metrics.reference_losses).mean()),
            "divergence": float(metrics.divergences.mean()),
            "density": float(np.nanmean(metrics.densities)),
            "multiplier": state.lagrange_multiplier,
        }
        state.history.append(evaluation)
        self._controller.calibrate_offset(state, evaluation)
        # Density ranks checkpoints only if minimizing it on text is the sole objective.
        prefers_latest = config.gate is None or self.rehearsal_tasks or config.mined_pairs or config.target_density
        best = state.best_evaluation
        is_improvement = best is None or prefers_latest or evaluation["density"] <= best["density"]
        if is_improvement and meets_constraints(config, evaluation):
            state.best_evaluation = evaluation
            self.best_adapter = self.student.export_adapter()
        return evaluation

    def _reevaluate_if_bounds_changed(self) -> None:
        """Re-evaluate the student if the checkpoint's loss or KL bound differs from that of `config`.

        `state.best_evaluation` is discarded if it violates the new bounds.
        """
        latest = self.state.history[-1]
        bounds = (self.config.max_loss_increase, self.config.max_divergence)
        if (latest["bound"], latest.get("divergence_bound")) == bounds:
            return
        best = self.state.best_evaluation
        if best is not None and not meets_constraints(self.config, best):
            self.state.best_evaluation = None
        self.evaluate_student()

    def _sample_inputs(self) -> StepInputs:
        """Sample the current step's inputs, as a deterministic function of the seed and the step index."""
        state = self.state
        config = self.config
        tasks = self.rehearsal_tasks
        rng = np.random.default_rng([config.seed, 0, state.step])
        seed = int(rng.integers(2**62))
        task_pair_indices = [task.sample_pair_indices(TOKENS_PER_STEP // min(len(tasks), 2), rng) for task in tasks]
        pairs = _select_batch(self.mined_pairs, config.mined_pairs, config.seed, PAIR_STREAM, state.step)
        windows = _select_batch(self.windows, config.batch_size, config.seed, WINDOW_STREAM, state.step)
        ids = torch.cat([windows, *build_pair_ids(self.windows, pairs)])
        temperature = float(np.interp(state.step / config.steps, (0, 1), TEMPERATURE_RANGES[config.gate]))
        return StepInputs(
            ids=ids,
            pair_spans=pairs[:, [PAIR_COLUMNS.index("position"), PAIR_COLUMNS.index("target")]],
            pair_uniform=torch.from_numpy(rng.random((len(pairs), 2), np.float32)),
            vocabulary=self.distiller.sample_vocabulary(ids, seed),
            task_pair_indices=task_pair_indices,
            task_loss_weights=state.task_loss_weights or [INITIAL_TASK_LOSS_WEIGHT] * len(tasks),
            lagrange_multiplier=state.lagrange_multiplier,
            temperature=torch.full((), temperature, device=self.student.device),
            seed=seed,
        )

    def _compute_gradients(self, inputs: StepInputs) -> Float[Tensor, " _"]:
        """Set each parameter's gradient for `inputs`, and return the statistics summed over processes.

        After an out-of-memory error, the step is retried with half the microbatch size.
        """
        initial_row_limit = self._row_limit.size
        is_distributed = distributed.get_world_size() > 1
        while True:
            try:
                with self._objective.no_sync() if is_distributed else nullcontext():
                    statistics = self._accumulate_gradients(inputs)
                break
            except torch.OutOfMemoryError as error:
                self._row_limit.halve_size(initial_row_limit, error)
            gc.collect()  # the traceback references the failed pass's tensors until the except block exits
            torch.cuda.empty_cache()
        if not is_distributed:
            return statistics
        # An empty pass triggers the all-reduce. It cannot run out of memory, which would block the other processes.
        self._run_microbatch(inputs, MicrobatchIndices())
        return distributed.all_reduce_sum(statistics)

    def _accumulate_gradients(self, inputs: StepInputs) -> Float[Tensor, " _"]:
        """Backpropagate this process's shard of `inputs` in microbatches, and return the summed statistics."""
        self._optimizer.zero_grad()
        window_indices = distributed.get_local_shard(range(inputs.window_count))
        pair_indices = distributed.get_local_shard(range(len(inputs.pair_spans)))
        task_indices = distributed.get_local_shard(range(len(self.rehearsal_tasks)))
        row_count = len(window_indices) + 2 * len(pair_indices)
        count = min(math.ceil(row_count / self._row_limit.size), len(window_indices) + len(pair_indices))
        # Pairs are assigned in reverse order, so that they go to the microbatches with the fewest windows.
        microbatches = [
            MicrobatchIndices(window_indices[index::count], pair_indices[count - 1 - index :: count])
            for index in range(count)
        ]
        microbatches += [MicrobatchIndices(task_index=index) for index in task_indices]
        return torch.stack([self._run_microbatch(inputs, microbatch) for microbatch in microbatches]).sum(0)

    @torch.enable_grad()
    def _run_microbatch(self, inputs: StepInputs, microbatch: MicrobatchIndices) -> Float[Tensor, " _"]:
        """Run the forward and backward pass of `microbatch`, and return its statistics."""
        loss, statistics = self._objective(inputs, microbatch)
        (loss * distributed.get_world_size()).backward()  # converts DistributedDataParallel's mean to a sum
        return statistics

    def _save_checkpoint(self, path: Path) -> None:
        """Write the parameters, the best adapter, the optimizer state and `state` to `path`."""
        tensors = {f"now/{name}": parameter for name, parameter in self._parameters.items()}
        tensors |= {f"best/{name}": tensor for name, tensor in self.best_adapter.items()}
        for name, parameter in self._parameters.items():
            tensors |= {f"{key}/{name}": self._optimizer.state[parameter][key] for key in ADAM_STATE_KEYS}
        arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
        header = {
            "identity": self._run_digest,
            "state": rename_fields_for_storage(asdict(self.state), TRAINING_STATE_FIELDS),
        }
        write_bundle(path, "checkpoint", header, arrays)

    def _load_checkpoint(self, path: Path) -> None:
        """Restore the trainer from `path`. Raise ValueError if its run digest differs."""
        header, arrays = read_bundle(path, "checkpoint")
        if header["identity"] != self._run_digest:
            raise ValueError(
                f"{path} is from a run with another model, text or settings. "
                "Pass the same arguments to resume it, or use another checkpoint directory."
            )
        self.state = TrainingState(**rename_stored_keys(header["state"], TRAINING_STATE_FIELDS))
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        self.best_adapter = {
            name.removeprefix("best/"): tensor for name, tensor in tensors.items() if name.startswith("best/")
        }
        for name, parameter in self._parameters.items():
            parameter.data.copy_(tensors[f"now/{name}"])
            self._optimizer.state[parameter] = {
                key: tensors[f"{key}/{name}"].to(parameter.device) for key in ADAM_STATE_KEYS
            }


def _create_optimizer(parameters: Adapter) -> torch.optim.Adam:
    """Return a fused Adam optimizer for `parameters`, with one parameter group per learning rate factor."""
    parameters_by_factor: dict[int, list[Tensor]] = {}
    for name, parameter in parameters.items():
        factor = LEARNING_RATE_FACTORS.get(name.rpartition(".")[2], 1)
        parameters_by_factor.setdefault(factor, []).append(parameter)
    groups = [{"params": group, "factor": factor} for factor, group in parameters_by_factor.items()]
    return torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)


def _select_batch(rows: Tensor, batch_size: int, seed: int, stream: int, step: int) -> Tensor:
    """Return the batch of `rows` for `step`, sampled without replacement per epoch.

    The RNG is seeded with `seed`, `stream` and the epoch index.
    """
    batch_size = min(batch_size, len(rows))
    if not batch_size:
        return rows[:0]
    epoch, batch_index = divmod(step, len(rows) // batch_size)
    permutation = _get_permutation(len(rows), seed, stream, epoch)
    return rows[permutation[batch_index * batch_size : (batch_index + 1) * batch_size].tolist()]


@lru_cache(maxsize=2)
def _get_permutation(item_count: int, seed: int, stream: int, epoch: int) -> Int[np.ndarray, " item"]:
    return np.random.default_rng([seed, stream, epoch]).permutation(item_count)


def _compute_schedule_factor(step: int, step_count: int) -> float:
    """Return the learning rate factor at `step`: a linear warmup for 20 steps, and a linear decay over the last 60%."""
    return min((step + 1) / 20, 1, (1 - step / step_count) / 0.6 + 0.02)


def _is_evaluation_due(remaining_steps: int, step_count: int) -> bool:
    """Return whether to evaluate when `remaining_steps` of `step_count` steps remain.

    The interval is a tenth of `step_count`, at most `MAX_EVALUATION_INTERVAL`, and is divided by 3 in the last
    interval.
    """
    interval = min(MAX_EVALUATION_INTERVAL, math.ceil(step_count / 10))
    return remaining_steps % (interval if remaining_steps > interval else math.ceil(interval / 3)) == 0
