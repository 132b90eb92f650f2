"""Assembles the layers into a `Network`, the family-independent decoder that the fast backend runs.

A network references the model's weights without copying them. Other packages import the layers from this module.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from ..model_dimensions import ModelDimensions
from .attention import Attention, HeadOutputProjection, LinearAttention, RotaryEmbedding
from .functional import TensorFn, apply_soft_cap, gather_rows, identity, repeat_kv, upcast
from .layer_embeddings import EmbeddingBranch, LayerEmbeddings
from .linear import Linear
from .mlp import MLP, MixtureOfExperts
from .norm import Norm, Scale, compute_contribution

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "HeadOutputProjection",
    "LazyLogits",
    "LinearAttention",
    "MixtureOfExperts",
    "Network",
    "Norm",
    "RotaryEmbedding",
    "Scale",
    "TensorFn",
    "apply_soft_cap",
    "compute_contribution",
    "identity",
    "repeat_kv",
    "upcast",
]


@dataclass(frozen=True)
class Block:
    """One transformer block. `mlp` is None in an attention-only model."""

    attention: Attention | LinearAttention
    mlp: MLP | MixtureOfExperts | None
    embedding_branch: EmbeddingBranch | None = None
    output_scale: Float[Tensor, " 1"] | None = None  # multiplies the residual stream at the end of the block


@dataclass(frozen=True)
class Network:
    """A decoder-only transformer as plain tensors and functions."""

    embed: TensorFn
    position_embeddings: Float[Tensor, "pos d_model"] | None
    blocks: tuple[Block, ...]
    is_parallel: bool  # whether attention and the MLP read the same residual, as in GPT-NeoX
    final_norm: TensorFn
    unembed: Linear
    logit_soft_cap: float | None
    logit_scale: TensorFn  # applied to the input of `unembed`
    dimensions: ModelDimensions
    layer_embeddings: LayerEmbeddings | None = None

    @cached_property
    def key_value_layers(self) -> frozenset[int]:
        """The indices of the layers whose keys and values later layers reuse."""
        layers = (getattr(block.attention, "key_value_layer", None) for block in self.blocks)
        return frozenset(layer for layer in layers if layer is not None)

    def embed_tokens(
        self, ids: Int[Tensor, " token"], positions: Int[Tensor, " token"]
    ) -> Float[Tensor, "token d_model"]:
        """Return the token embeddings of `ids`, plus any learned position embeddings of `positions`."""
        embeddings = self.embed(ids).detach().to(ids.device)
        if self.position_embeddings is None:
            return embeddings
        return embeddings + gather_rows(self.position_embeddings, positions)

    def apply_final_norm(self, resid: Float[Tensor, "token d_model"]) -> Float[Tensor, "token d_model"]:
        """Apply the final norm and the logit scale to `resid`, which gives the input of the unembedding."""
        return self.logit_scale(self.final_norm(resid))

    def map_projections(self, transform: Callable[[str, Linear], Linear]) -> Network:
        """Return a copy in which each block projection is `transform(name, projection)`, with names such as `"3.q"`."""

        def transform_sublayer(layer: int, sublayer: Any, names: tuple[str, ...]) -> Any:
            projections = {
                name: transform(f"{layer}.{name}", projection)
                for name in names
                if isinstance(projection := getattr(sublayer, name, None), Linear)
            }
            return replace(sublayer, **projections)

        blocks = []
        for layer, block in enumerate(self.blocks):
            attention = transform_sublayer(layer, block.attention, ("q", "k", "v", "out"))
            mlp = block.mlp and transform_sublayer(layer, block.mlp, ("up", "gate", "down"))
            blocks.append(replace(block, attention=attention, mlp=mlp))
        return replace(self, blocks=tuple(blocks))

    def replace_gates(self, get_gate: Callable[[int], Callable[..., Tensor] | None]) -> Network:
        """Return a copy with `get_gate(layer)` as the attention gate of each softmax attention layer."""
        blocks = list(self.blocks)
        for layer, block in enumerate(blocks):
            if isinstance(block.attention, Attention):
                blocks[layer] = replace(block, attention=replace(block.attention, gate=get_gate(layer)))
        return replace(self, blocks=tuple(blocks))


@dataclass(frozen=True)
class LazyLogits:
    """A `Readout` that stores the final residual, and unembeds only the vocabulary entries that are requested."""

    network: Network
    resid: Float[Tensor, "output d_model"]

    def __len__(self) -> int:
        return len(self.resid)

    @property
    def vocabulary_size(self) -> int:
        return len(self.network.unembed.weight)

    @property
    def logits(self) -> Float[Tensor, "output vocab"]:
        """The logits over the full vocabulary, recomputed on each access."""
        return apply_soft_cap(upcast(self.network.unembed(self._hidden_states)), self.network.logit_soft_cap)

    def select(self, output_indices: Int[Tensor, " selected"] | slice) -> LazyLogits:
        """Return the readout of the output tokens at `output_indices`."""
        return LazyLogits(self.network, self.resid[output_indices])

    def gather_logits(self, output_indices: Int[Tensor, "*any"], ids: Int[Tensor, "*any"]) -> Float[Tensor, "*any"]:
        """Return `logits[output_indices, ids]`, using only the unembedding rows of `ids`."""
        unembed = self.network.unembed
        logits = (upcast(self._hidden_states)[output_indices] * upcast(gather_rows(unembed.weight, ids))).sum(-1)
        if unembed.bias is not None:
            logits = logits + gather_rows(unembed.bias, ids)
        return apply_soft_cap(logits, self.network.logit_soft_cap)

    @cached_property
    def _hidden_states(self) -> Float[Tensor, "output d_model"]:
        return self.network.apply_final_norm(self.resid)
