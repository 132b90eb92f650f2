"""Holds an attention layer's weights and settings, and computes its projections and rotary embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .functional import TensorFn, call_module, identity, upcast
from .linear import Linear, fuse_projections
from .norm import Norm, compute_contribution


@dataclass(frozen=True, eq=False)
class RotaryEmbedding:
    """Rotary position embedding (RoPE). `get_tables` maps a sequence length to the cosine and sine tables."""

    get_tables: Callable[[int], tuple[Float[Tensor, "pos d_rotary"], Float[Tensor, "pos d_rotary"]]]
    is_interleaved: bool  # whether dimension 2i rotates with 2i + 1, rather than i with i + d_rotary / 2

    def build_rotation(self, positions: Int[Tensor, " token"], length: int) -> TensorFn:
        """Return a function that rotates `[token, head, d_head]` vectors at `positions` in a sequence of `length`."""
        cos, sin = (table.to(positions.device)[positions, None] for table in self.get_tables(length))
        d_rotary = cos.shape[-1]

        def apply_rotation(x: Tensor) -> Tensor:
            x_rotary = x[..., :d_rotary]
            if self.is_interleaved:
                orthogonal = torch.stack((-x_rotary[..., 1::2], x_rotary[..., ::2]), -1).flatten(-2)
            else:
                orthogonal = torch.cat((-x_rotary[..., d_rotary // 2 :], x_rotary[..., : d_rotary // 2]), -1)
            rotated = torch.addcmul(x_rotary * cos, orthogonal, sin).to(x.dtype)
            return rotated if d_rotary == x.shape[-1] else torch.cat((rotated, x[..., d_rotary:]), -1)

        return apply_rotation


@dataclass(frozen=True)
class Attention:
    """The weights and settings of one softmax attention layer."""

    norm: TensorFn
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    post_norm: TensorFn
    q_norm: TensorFn  # applied to `[token, head, d_head]`, as are `k_norm` and `v_norm`
    k_norm: TensorFn
    rotary: RotaryEmbedding | None
    d_head: int
    scale: float  # multiplies the attention scores
    soft_cap: float | None  # bounds the attention scores
    clip_qkv: float | None
    sliding_window: int | None
    gate: Callable[..., Tensor] | None  # a sparse model's attention gate
    norms_span_heads: bool  # whether `q_norm` and `k_norm` normalise over all heads jointly
    sinks: Float[Tensor, " head"] | None  # per-head attention sink logits, which enter the softmax denominator
    output_gate: Linear | None  # z is multiplied by the sigmoid of this projection
    v_norm: TensorFn = identity
    key_value_layer: int | None = None  # the earlier layer whose keys and values this layer reuses

    def project_qkv(self, sites: str, x: Float[Tensor, "token d_model"]) -> dict[str, Float[Tensor, "token _ d_head"]]:
        """Project the residual `x` to each of `sites`, a substring of "qkv", after QK-norm and before RoPE."""
        if not sites:
            return {}
        projections = [getattr(self, site) for site in sites]
        x = self.norm(x)
        if sites == "qkv" and self._fused_qkv is not None:
            outputs = self._fused_qkv(x).split([len(projection.weight) for projection in projections], 1)
        else:
            outputs = tuple(projection(x) for projection in projections)
        return {
            site: self.apply_qkv_norm(site, output.unflatten(1, (-1, self.d_head)))
            for site, output in zip(sites, outputs, strict=True)
        }

    def project_per_head(
        self, site: str, x: Float[Tensor, "token head d_model"], heads: Int[Tensor, " head"], n_heads: int
    ) -> Float[Tensor, "token head d_head"]:
        """Compute q, k or v for each of `heads` from that head's separate, normalised input in `x`.

        If QK-norm spans the heads, each input is projected through all `n_heads` heads to obtain the norm's scale.
        """
        projection = getattr(self, site)
        if site == "v" or not self.norms_span_heads:
            return self.apply_qkv_norm(site, projection.project_per_head(x, heads, n_heads, self.d_head))
        all_heads = projection(x.flatten(0, 1)).unflatten(1, (-1, self.d_head))
        all_heads = self.apply_qkv_norm(site, all_heads).unflatten(0, x.shape[:2])
        group_size = n_heads // all_heads.shape[2]
        return all_heads[:, torch.arange(len(heads), device=heads.device), heads // group_size]

    def apply_qkv_norm(self, site: str, x: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token head d_head"]:
        """Apply the norm of `site`, which is "q", "k" or "v", to `x`."""
        return {"q": self.q_norm, "k": self.k_norm, "v": self.v_norm}[site](x)

    def compute_pattern(
        self, scores: Float[Tensor, "row head query key"], heads: Int[Tensor, " head"] | None
    ) -> Float[Tensor, "row head query key"]:
        """Return the softmax of `scores` in at least float32. `heads` indexes the sinks, and None means all heads."""
        scores = upcast(scores)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores)[slice(None) if heads is None else heads, None, None]
        return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp()

    @cached_property
    def _fused_qkv(self) -> Linear | None:
        return fuse_projections((self.q, self.k, self.v))


@dataclass(frozen=True)
class LinearAttention:
    """A linear attention layer. It has no patchable heads, and runs through the model's original `module`."""

    norm: TensorFn
    module: nn.Module
    post_norm: TensorFn = identity

    def __call__(self, normalised: Float[Tensor, "row pos d_model"]) -> Float[Tensor, "row pos d_model"]:
        return call_module(self.module, normalised, next(self.module.parameters()).device)


@dataclass(frozen=True)
class HeadOutputProjection:
    """Maps the head outputs z to the residual stream, through W_O and any norm or scale that follows it."""

    projection: Linear
    post_norm: TensorFn
    n_heads: int

    @property
    def couples_heads(self) -> bool:
        """Whether a norm after attention makes each head's contribution depend on the other heads."""
        return isinstance(self.post_norm, Norm)

    def project_sum(self, z: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d_model"]:
        """Return the layer's attention output for the head outputs `z`."""
        return self.post_norm(self.projection(z.flatten(1)))

    def project_per_head(
        self, z: Float[Tensor, "token head d_head"], heads: Int[Tensor, " head"] | None = None
    ) -> Float[Tensor, "token head d_model"]:
        """Return each head's contribution to the residual stream.

        `heads` indexes the heads in `z`, and None means all heads. If `couples_heads`, `z` must hold all heads.
        """
        head_outputs = self.projection.project_head_outputs(z, heads, self.n_heads)
        if not self.couples_heads:
            return self.post_norm(head_outputs)
        if self.projection.bias is not None:  # the norm also scales the bias, so it is divided equally among the heads
            head_outputs = head_outputs + self.projection.bias.to(head_outputs.device) / self.n_heads
        return compute_contribution(self.post_norm, head_outputs, head_outputs.sum(1, keepdim=True))
