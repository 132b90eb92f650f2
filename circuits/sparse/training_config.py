"""Defines and validates the hyperparameters of `sparsify`."""

import math
from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import Any

from ..config.validation import check_choice, check_count
from ..nn.attention_gate import GATE_KINDS, RAMP_WIDTH

PENALTY_EXPONENTS = {"edges": 1.0, "heads": 0.5}
"""The exponent of each head's density in the penalty. An exponent below 1 induces head-level sparsity."""
OBJECTIVES = ("distillation", "cross_entropy")
INTEGER_RANGES = {
    "rank": (1, 2**14),
    "steps": (1, 10**7),
    "batch_size": (1, 2**16),
    "context": (2, 2**20),
    "seed": (0, 2**62),
    "mined_pairs": (0, 2**14),
}
MIN_MINING_CONTEXT = 8
_REQUIRED_DIGEST_FIELDS = ("gate", "penalty", "rank", "steps", "batch_size", "context", "learning_rate", "seed")


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of a training run. The field names are keywords of `sparsify`, and are stored in files."""

    max_loss_increase: float = 0.1  # in nats per token on held-out text; inf disables the bound
    gate: str | None = "ramp"  # None trains a control with all edges open
    penalty: str = "edges"
    rank: int | None = 24  # None trains all weights of the blocks' projections
    steps: int = 1000
    batch_size: int = 8  # in windows
    context: int = 64
    learning_rate: float = 1e-3
    seed: int = 0
    max_divergence: float = 0.1  # the KL from the dense model, in nats per token on held-out text; inf disables it
    target_density: float | None = None  # if set, the controller tracks this instead of the bounds
    ramp_width: float = RAMP_WIDTH
    objective: str = "distillation"
    mined_pairs: int = 0  # counterfactual pairs per step, in addition to `batch_size` windows
    effect_penalty: float = 0.0  # the loss weight of each mined pair's circuit error

    def __post_init__(self) -> None:
        if self.gate not in (*GATE_KINDS, None):
            raise ValueError(f'gate is {self.gate!r}, but it must be "ramp", "weight", "score", or None for a control.')
        if self.penalty not in PENALTY_EXPONENTS:
            raise ValueError(f"penalty is {self.penalty!r}, but it must be {' or '.join(PENALTY_EXPONENTS)}.")
        check_choice("objective", self.objective, OBJECTIVES)
        for name, (minimum, maximum) in INTEGER_RANGES.items():
            if name != "rank" or self.rank is not None:
                check_count(name, getattr(self, name), minimum, maximum=maximum)
        for name in ("max_loss_increase", "max_divergence", "learning_rate", "ramp_width"):
            value = getattr(self, name)
            is_bound = name.startswith("max_")
            if not (_is_number(value) and value > 0 and (is_bound or math.isfinite(value))):
                raise ValueError(f"{name} is {value!r}, but it must be above 0{'' if is_bound else ', and finite'}.")
        if not (_is_number(self.effect_penalty) and 0 <= self.effect_penalty < math.inf):
            raise ValueError(f"effect_penalty is {self.effect_penalty!r}, but it must be finite and at least 0.")
        if self.target_density is not None and not (_is_number(self.target_density) and 0 < self.target_density < 1):
            raise ValueError(f"target_density is {self.target_density!r}, but it must be between 0 and 1, as in 0.01.")
        self._check_field_conflicts()

    def get_digest_settings(self) -> dict[str, Any]:
        """Return the fields that identify a checkpoint. Bounds are excluded, so that a run can resume with new bounds.

        An optional field is omitted at its default, so that adding a field does not invalidate saved checkpoints.
        """
        defaults = {field.name: field.default for field in fields(self)}
        settings = {
            name: value
            for name, value in asdict(self).items()
            if name in _REQUIRED_DIGEST_FIELDS or value != defaults[name]
        }
        settings.pop("max_divergence", None)
        return settings | {"max_loss_increase": None}

    def _check_field_conflicts(self) -> None:
        """Raise ValueError if individually valid fields conflict."""
        if self.ramp_width != RAMP_WIDTH and self.gate not in ("ramp", None):
            raise ValueError(f'ramp_width is {self.ramp_width}, but gate={self.gate!r} has no ramp. Use gate="ramp".')
        if self.effect_penalty and not self.mined_pairs:
            raise ValueError(f"effect_penalty is {self.effect_penalty}, but mined_pairs is 0. Set mined_pairs too.")
        if self.mined_pairs and self.context < MIN_MINING_CONTEXT:
            raise ValueError(f"context is {self.context}, but mined_pairs needs at least {MIN_MINING_CONTEXT} tokens.")
        if self.target_density is None and min(self.max_loss_increase, self.max_divergence) == math.inf:
            raise ValueError("max_loss_increase and max_divergence are both inf. Set one, or set target_density.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
