"""Defines the sparse-attention gate that training, the hook backend and the fast backend all use."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

Pattern = Float[Tensor, "row head query key"]
GATE_KINDS = ("ramp", "weight", "score")
RAMP_WIDTH = 0.5  # the default margin at which the ramp gate reaches 1
STRAIGHT_THROUGH_TEMPERATURE = 0.5  # the sigmoid temperature of a step gate's backward pass, in units of margin


class AttentionGate(nn.Module):
    """Masks attention edges without renormalising the pattern, so that a head's output can be exactly zero.

    An attention edge is open where its margin is positive. The margin is q·k/√d + bias for the `"score"` gate
    (Draye et al., arXiv 2512.05865), and log(attention weight) + bias for the other two. `"score"` and `"weight"` are
    step functions. `"ramp"` is continuous: it multiplies an open edge's weight by min(margin / width, 1).

    Args:
        kind: One of `GATE_KINDS`.
        bias: The per-head offset of the margin.
        first_token_bias: An additional offset for edges to the first token. That token is an attention sink, so its
            edge would otherwise always be open.
        width: The margin at which the ramp gate reaches 1.
    """

    bias: Float[Tensor, " head"]
    first_token_bias: Float[Tensor, " head"]

    def __init__(
        self,
        kind: str,
        bias: Float[Tensor, " head"],
        first_token_bias: Float[Tensor, " head"],
        width: float = RAMP_WIDTH,
    ) -> None:
        super().__init__()
        self.kind = kind
        self.width = width
        self.register_buffer("bias", bias, persistent=False)
        self.register_buffer("first_token_bias", first_token_bias, persistent=False)
        self._scores: list[Tensor] = []

    def compute_margin(self, scores: Pattern, pattern: Pattern, heads: Int[Tensor, " head"] | None = None) -> Pattern:
        """Return each attention edge's margin. `heads` indexes the heads in `pattern`, and None means all heads."""
        head_index = slice(None) if heads is None else heads
        bias = self.bias.to(scores.device)[head_index]
        first_token_bias = self.first_token_bias.to(scores.device)[head_index]
        return compute_margin(self.kind, scores, pattern, infer_attention_mask(scores), bias, first_token_bias)

    def forward(self, scores: Pattern, pattern: Pattern, heads: Int[Tensor, " head"] | None = None) -> Pattern:
        """Return `pattern` multiplied by the gate values. `scores` are the masked pre-softmax attention scores."""
        margin = self.compute_margin(scores, pattern, heads)
        if self.kind == "ramp":
            return pattern * (margin / self.width).clamp(0, 1).to(pattern.dtype)
        gate_values = (margin > 0).to(pattern.dtype)
        if margin.requires_grad:
            # A step function has zero gradient, so attribution would miss each edge that a patch opens or closes.
            # The backward pass therefore uses a sigmoid straight-through estimator.
            surrogate = torch.sigmoid(margin.nan_to_num() / STRAIGHT_THROUGH_TEMPERATURE).to(pattern.dtype)
            gate_values = gate_values + (surrogate - surrogate.detach())
        return pattern * gate_values

    def attach(self, attention: Any, has_scores: bool) -> None:
        """Register the gate on the TransformerLens module `attention`, and on its score hook if `has_scores` is True.

        The gate uses PyTorch hooks, which run before TransformerLens hooks and are not removed by `reset_hooks`.
        """
        attention.hook_pattern.gate = self
        attention.hook_pattern.register_forward_hook(self._gate_pattern, prepend=True)
        if has_scores:
            attention.hook_attn_scores.register_forward_pre_hook(self._move_score_hook_last)
            self._score_hook_id = attention.hook_attn_scores.register_forward_hook(self._record_scores).id

    def _move_score_hook_last(self, hook_point: nn.Module, inputs: Any) -> None:
        """Run `_record_scores` after all other hooks, so that it records the scores that reach the softmax."""
        hook_point._forward_hooks.move_to_end(self._score_hook_id)  # type: ignore[attr-defined]

    def _record_scores(self, hook_point: nn.Module, inputs: Any, scores: Pattern) -> None:
        self._scores[:] = [scores]

    def _gate_pattern(self, hook_point: nn.Module, inputs: Any, pattern: Pattern) -> Pattern:
        if self.kind == "score" and not self._scores:
            raise ValueError('gate is "score", but this model does not expose its attention scores. Use gate="weight".')
        scores = self._scores.pop() if self._scores else pattern.detach().log()
        return self(scores, pattern)


def compute_margin(
    kind: str,
    scores: Pattern,
    pattern: Pattern,
    attention_mask: Bool[Tensor, "#row 1 query key"],
    bias: Float[Tensor, " head"],
    first_token_bias: Float[Tensor, " head"],
) -> Pattern:
    """Return each attention edge's float32 margin under the gate `kind`. `AttentionGate` defines the parameters."""
    gate_input = scores.float() if kind == "score" else pattern.float().clamp_min(1e-30).log()
    key_rank = attention_mask.cumsum(-1)
    # A query with a single unmasked key is the first token itself, and does not get `first_token_bias`.
    is_first_key = (key_rank == 1) & (key_rank[..., -1:] > 1)
    return gate_input + bias.float()[:, None, None] + first_token_bias.float()[:, None, None] * is_first_key


def infer_attention_mask(scores: Pattern) -> Bool[Tensor, "row 1 query key"]:
    """Return the boolean attention mask that was applied to `scores`."""
    return scores[:, :1] > torch.finfo(scores.dtype).min / 2


def get_attention_gate(block: Any) -> AttentionGate | None:
    """Return the gate attached to the TransformerLens `block`, or None if its attention is dense."""
    hook_point = getattr(getattr(block, "attn", None), "hook_pattern", None)
    return getattr(hook_point, "gate", None)
