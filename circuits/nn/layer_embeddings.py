"""Implements Gemma 4's per-layer embeddings: after its MLP, each layer adds a gated embedding of the token id."""

from dataclasses import dataclass

from jaxtyping import Float, Int
from torch import Tensor

from .functional import TensorFn
from .linear import Linear


@dataclass(frozen=True)
class LayerEmbeddings:
    """Computes each layer's embedding from a lookup table and a projection of the input embedding."""

    table: TensorFn
    projection: Linear
    projection_scale: float
    norm: TensorFn
    sum_scale: float
    layer_count: int

    def __call__(
        self, ids: Int[Tensor, " token"], embeddings: Float[Tensor, "token d_model"]
    ) -> Float[Tensor, "token layer d"]:
        projected = (self.projection(embeddings) * self.projection_scale).unflatten(1, (self.layer_count, -1))
        table_rows = self.table(ids).detach().to(ids.device).view_as(projected)
        return (self.norm(projected) + table_rows) * self.sum_scale


@dataclass(frozen=True)
class EmbeddingBranch:
    """Computes one layer's residual update from the residual stream and that layer's embedding."""

    gate: Linear
    activation: TensorFn
    projection: Linear
    post_norm: TensorFn

    def __call__(
        self, resid: Float[Tensor, "token d_model"], embedding: Float[Tensor, "token d"]
    ) -> Float[Tensor, "token d_model"]:
        return self.post_norm(self.projection(self.activation(self.gate(resid)) * embedding))
