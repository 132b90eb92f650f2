"""Validates the head arguments of this package's calls."""

from typing import Any

from ..components import Component, parse_components
from ..model_dimensions import ModelDimensions


def parse_head(model: Any, name: Any, parameter_name: str = "head") -> Component:
    """Parse `name`, and raise ValueError unless it is exactly one head of `model`, without a position."""
    dimensions = ModelDimensions.from_model(model)
    heads = parse_components(name, ("head",), f"the argument {parameter_name}")
    if len(heads) != 1 or heads[0].position is not None:
        raise ValueError(f"{parameter_name} is {name!r}, but it must be one head without a position, such as a5.h5.")
    dimensions.check_members(heads)
    return heads[0]
