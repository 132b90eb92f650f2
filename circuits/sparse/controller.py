"""Sets the Lagrange multiplier of the density penalty with a PI controller.

1. After each step, update a moving average of the controlled statistic: the KL, the loss increase or the log density.
2. Add the offset between held-out and training text, which each evaluation recalibrates.
3. Compare the result with a setpoint that tightens during training.
4. Set the log of the Lagrange multiplier to the sum of a proportional and an integral term of that error.
"""

import math
from dataclasses import dataclass, field

from .training_config import TrainingConfig

BOUND_SLACK = 0.6  # the initial relaxation of the bound: closing edges early and recovering the loss late works best
BOUND_SETPOINT = 0.92  # the final setpoint as a fraction of the bound, so that the last evaluations meet the bound
DENSITY_TOLERANCE = 1.1  # the maximum ratio of the held-out density to `target_density`
DENSITY_SCHEDULE_END = 0.6  # the fraction of the steps after which the setpoint equals `target_density`
INITIAL_DENSITY_MULTIPLIER = 0.04
MIN_DENSITY = 1e-9
MAX_INTEGRAL_TERM = 4

Evaluation = dict[str, float]
"""The metrics of one evaluation on held-out text."""


@dataclass
class TrainingState:
    """The checkpointed state of a training run, excluding its parameters and optimizer state.

    `io.migrations.TRAINING_STATE_FIELDS` maps the keys in a checkpoint to these field names.
    """

    step: int = 0
    lagrange_multiplier: float = 0.0
    integral_term: float = 0.0
    moving_average: float | None = None  # of the controlled statistic, on training batches
    held_out_offset: float = 0.0  # the statistic at the last evaluation, minus `moving_average` at that step
    task_loss_weights: list[float] = field(default_factory=list)  # one for each rehearsal task
    history: list[Evaluation] = field(default_factory=list)
    best_evaluation: Evaluation | None = None
    initial_log_density: float | None = None


class BoundController:
    """A PI controller that keeps the KL divergence or the loss increase at `BOUND_SETPOINT` times its upper bound."""

    def __init__(self, config: TrainingConfig) -> None:
        self.config = config
        controls_kl = config.max_divergence < math.inf and (
            config.objective == "distillation" or config.max_loss_increase == math.inf
        )
        self._bound = config.max_divergence if controls_kl else config.max_loss_increase

    def update_lagrange_multiplier(
        self, state: TrainingState, constraint: float, density: float, progress: float
    ) -> None:
        """Update `state` from a step's `constraint` value. `progress` is the completed fraction of the steps."""
        average = constraint if state.moving_average is None else 0.95 * state.moving_average + 0.05 * constraint
        state.moving_average = average
        setpoint = self._bound * BOUND_SETPOINT * (1 + BOUND_SLACK * max(1 - progress / 0.9, 0))
        violation = _clamp_magnitude((average + state.held_out_offset) / setpoint - 1, 1)
        integral_gain = min(12 / self.config.steps, 0.05)
        state.integral_term = _clamp_magnitude(state.integral_term - violation * integral_gain, MAX_INTEGRAL_TERM)
        # Without the proportional term, the controller would overshoot and oscillate for hundreds of steps.
        state.lagrange_multiplier = self._bound * math.exp(state.integral_term - violation)

    def calibrate_offset(self, state: TrainingState, evaluation: Evaluation) -> None:
        """Set `state.held_out_offset` from the tighter constraint in `evaluation`."""
        held_out_value = compute_constraint_ratio(self.config, evaluation) * self._bound
        state.held_out_offset = held_out_value - (state.moving_average or 0.0)


class DensityController:
    """A PI controller that anneals the log density from its initial value to the log of `target_density`."""

    def __init__(self, config: TrainingConfig, target_density: float) -> None:
        self.config = config
        self._log_target = math.log(target_density)

    def update_lagrange_multiplier(
        self, state: TrainingState, constraint: float, density: float, progress: float
    ) -> None:
        """Update `state` from a step's `density`. `progress` is the completed fraction of the steps."""
        if self.config.gate is None:  # without gates, the Lagrange multiplier scales only the rehearsal loss
            state.lagrange_multiplier = INITIAL_DENSITY_MULTIPLIER
            return
        log_density = math.log(max(density, MIN_DENSITY))
        if state.initial_log_density is None:
            state.initial_log_density = log_density
        average = log_density if state.moving_average is None else 0.8 * state.moving_average + 0.2 * log_density
        state.moving_average = average
        remaining_fraction = max(1 - progress / DENSITY_SCHEDULE_END, 0) ** 1.5
        setpoint = self._log_target + max(state.initial_log_density - self._log_target, 0) * remaining_fraction
        error = _clamp_magnitude(average + state.held_out_offset - setpoint, 1)
        integral_gain = min(20 / self.config.steps, 0.05)
        state.integral_term = _clamp_magnitude(state.integral_term + error * integral_gain, MAX_INTEGRAL_TERM)
        state.lagrange_multiplier = INITIAL_DENSITY_MULTIPLIER * math.exp(state.integral_term + 3 * error)

    def calibrate_offset(self, state: TrainingState, evaluation: Evaluation) -> None:
        """Set `state.held_out_offset` from the density in `evaluation`."""
        state.held_out_offset = math.log(max(evaluation["density"], MIN_DENSITY)) - (state.moving_average or 0.0)


def create_controller(config: TrainingConfig) -> BoundController | DensityController:
    """Return a `DensityController` if `config` has a target density, and otherwise a `BoundController`."""
    if config.target_density is None:
        return BoundController(config)
    return DensityController(config, config.target_density)


def compute_constraint_ratio(config: TrainingConfig, evaluation: Evaluation) -> float:
    """Return the maximum ratio of the loss increase or the KL in `evaluation` to its bound in `config`.

    An evaluation from format version 1 has no KL, which then counts as infinite.
    """
    ratios = []
    if config.max_loss_increase < math.inf:
        ratios.append(evaluation["loss_increase"] / config.max_loss_increase)
    if config.max_divergence < math.inf:
        ratios.append(evaluation.get("divergence", math.inf) / config.max_divergence)
    return max(ratios, default=0.0)


def meets_constraints(config: TrainingConfig, evaluation: Evaluation) -> bool:
    """Return whether `evaluation` meets the bounds of `config` and, for a gated model, its target density."""
    target_density = None if config.gate is None else config.target_density
    meets_density = target_density is None or evaluation["density"] <= DENSITY_TOLERANCE * target_density
    return meets_density and compute_constraint_ratio(config, evaluation) <= 1


def _clamp_magnitude(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
