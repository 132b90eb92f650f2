"""Defines the differentiable relaxations of the attention gate, and the density penalty, for training."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from ..nn.attention_gate import Pattern

MIN_SURROGATE_TEMPERATURE = 0.3  # in units of the gate's margin
DENSITY_EPSILON = 1e-4  # keeps the gradient of a fractional power finite at zero density


@dataclass(frozen=True)
class GateNoise:
    """The gate noise for a subset of a step's rows. A row's noise is independent of its microbatch."""

    temperature: Float[Tensor, ""]
    seed: int
    row_indices: list[int]
    step_row_count: int

    def create_generator(self) -> torch.Generator:
        """Return a generator seeded with `seed`, on the device of `temperature`."""
        return torch.Generator(self.temperature.device).manual_seed(self.seed)

    def sample_uniform_noise(self, generator: torch.Generator, head_count: int, length: int) -> Pattern:
        """Sample U(0, 1) noise for one layer's attention edges in all rows of the step, and select `row_indices`."""
        shape = (self.step_row_count, head_count, length, length)
        return torch.rand(shape, generator=generator, device=generator.device)[self.row_indices]


def relax_ramp_gate(margin: Pattern, width: float) -> Pattern:
    """Return `margin / width` clamped to [0, 1], with a sigmoid surrogate gradient.

    The exact gradient is zero on a closed edge, which could then never reopen.
    """
    surrogate = torch.sigmoid((margin - width / 2) / max(MIN_SURROGATE_TEMPERATURE, width / 4))
    return (margin.detach() / width).clamp(0, 1) + (surrogate - surrogate.detach())


def sample_step_gate(probability: Pattern, uniform: Pattern) -> Pattern:
    """Return a Bernoulli(`probability`) sample from the noise `uniform`, with a straight-through gradient."""
    return probability + ((uniform < probability).float() - probability).detach()


def sum_densities(densities: Float[Tensor, "row head"], exponent: float) -> Float[Tensor, " row"]:
    """Return the sum over heads of `densities` raised to `exponent`."""
    return (densities + DENSITY_EPSILON).pow(exponent).sum(1)
