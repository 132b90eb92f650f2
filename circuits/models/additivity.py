"""Detect architectures whose residual stream is not the sum of the head and MLP outputs."""

import math
from typing import Any

from ..model_dimensions import ModelDimensions
from .introspection import UnsupportedOperationError, unwrap_component


def check_additive_architecture(model: Any) -> None:
    """Raise `UnsupportedOperationError` if residual edges and direct logit attribution are undefined for `model`."""
    dimensions = ModelDimensions.from_model(model)
    if dimensions.has_opaque_layers:
        reason = dimensions.explain_missing_site("head", 0)
        raise UnsupportedOperationError(f"This model has no edges or direct effects: {reason}")
    causes = []
    if dimensions.has_layer_embeddings:
        causes.append("adds a per-layer token embedding to the residual stream")
    if any(_get_layer_scale(block) != 1 for block in model.blocks):
        causes.append("multiplies the residual stream by a layer_scalar")
    if causes:
        raise UnsupportedOperationError(
            f"Each layer of this model {' and '.join(causes)}, so that stream is not the sum of its head and MLP "
            'outputs. It has no edges or direct effects. Use level="head" or level="node", patch_paths or logit_lens.'
        )


def compute_downstream_scale(model: Any, layer: int) -> float:
    """Return the product of the `layer_scalar` factors between `layer` (inclusive) and the final norm of `model`."""
    return math.prod(map(_get_layer_scale, list(model.blocks)[layer:]))


def _get_layer_scale(block: Any) -> float:
    return float(unwrap_component(block)._buffers.get("layer_scalar", 1))
