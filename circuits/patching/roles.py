"""Classifies attention heads by task-independent type, such as induction or copying.

1. Run sequences of random tokens that are repeated once. Over the repeat, average each head's attention to the previous
   token, the duplicate token, the token after the duplicate (induction) and the first token.
2. Pass sampled words and names through each head's OV circuit and the unembedding. Compute the fractions for which
   the input token has the maximum logit (copying) and the minimum logit (copy suppression).
3. Assign each role whose score reaches its threshold in `ROLE_THRESHOLDS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
lazy from plotly.graph_objects import Figure

from .. import config
from ..components import Component, Member, parse_components, parse_member
from ..engine import HookSite, PackedIndex, SequenceRunner, ValueMaps, enforce_full_precision
from ..model_dimensions import ModelDimensions
from ..prompts.tokenization import Tokenizer
from ..prompts.word_lists import NAMES
from ..results.base import Result
from ..results.provenance import Provenance
lazy from ..plots.depth import plot_roles

ROLE_THRESHOLDS = {
    "previous token": 0.4,
    "duplicate token": 0.3,
    "induction": 0.3,
    "first-token sink": 0.7,
    "copying": 0.15,
    "copy suppression": 0.15,
}
"""The minimum score for each role, in the column order of `Roles.scores`."""
SEQUENCE_COUNT = 8
MAX_PERIOD = 24  # the number of random tokens that each sequence repeats
COPY_TOKEN_COUNT = 32  # the maximum number of words, and of names, for the copying scores


@dataclass(frozen=True, repr=False, eq=False)
class Roles(Result):
    """Each head's score for each head type (role), such as induction. `roles[head]` lists the roles of `head`.

    A role is a head type that is measured on random tokens. It does not imply that the head contributes to any task.

    Attributes:
        heads: The head names.
        scores: The scores, from 0 to 1. The columns are previous token, duplicate token, induction, first-token sink,
            copying and copy suppression.
        provenance: The model and settings of the call.

    Example:
        >>> circuits.head_roles(text_model, ["a0.h0", "a1.h1"]).scores.shape
        (2, 6)
    """

    heads: tuple[str, ...]
    scores: Float[np.ndarray, "head role"]
    provenance: Provenance
    TERMS = ("head",)

    def __getitem__(self, head: Any) -> str:
        """Return the comma-separated roles of `head`, or an empty string if no role is assigned."""
        if (name := str(parse_member(head))) not in self.heads:
            raise ValueError(f"{name} is not among the heads whose roles were measured.")
        return ", ".join(self._assign_roles(self.scores[self.heads.index(name)]))

    def categories(self) -> dict[str, str]:
        """Return the primary role of each head, as the `categories` argument of `studies.by_depth`.

        Returns:
            A mapping from head name to role, or to `"none"`. A head is a first-token sink only if it has no other role.

        Example:
            >>> circuits.head_roles(model, "a0.h0").categories()
            {'a0.h0': 'none'}
        """
        return {
            head: next(iter(self._assign_roles(head_scores)), "none")
            for head, head_scores in zip(self.heads, self.scores, strict=True)
        }

    def to_frame(self) -> pd.DataFrame:
        """Return one row per head, with its score for each role and its assigned roles."""
        frame = pd.DataFrame(self.scores, pd.Index(self.heads, name="component"), list(ROLE_THRESHOLDS))
        return frame.assign(role=[", ".join(self._assign_roles(head_scores)) for head_scores in self.scores])

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the rows of the two highest-scoring heads for each role."""
        return self.to_frame().iloc[np.unique(self.scores.argsort(0)[-2:])]

    def plot(self) -> Figure:
        """Plot the heads' roles by layer."""
        return plot_roles(self)

    def findings(self) -> list[str]:
        assigned_roles = [role for head_scores in self.scores for role in self._assign_roles(head_scores)]
        role_counts = ", ".join(f"{assigned_roles.count(role)} {role}" for role in ROLE_THRESHOLDS)
        return [f"Roles of {len(self.heads)} heads: {role_counts}.", f"{self.provenance}."]

    @staticmethod
    def _assign_roles(scores: Float[np.ndarray, " role"]) -> list[str]:
        """Return the roles whose entry in `scores` is at least their threshold in `ROLE_THRESHOLDS`.

        The first-token sink is sorted last, because most heads attend to the first token when they are inactive.
        """
        thresholds = ROLE_THRESHOLDS.items()
        roles = [role for (role, threshold), score in zip(thresholds, scores, strict=True) if score >= threshold]
        return sorted(roles, key=lambda role: role == "first-token sink")


@enforce_full_precision
def head_roles(model: Any, heads: Any = None, *, seed: int = 0) -> Roles:
    """Score `heads` as previous-token, duplicate-token, induction, sink, copying and copy-suppression heads.

    The first four scores are mean attention weights on repeated random tokens. The copying score is the fraction of
    sampled words and names for which the head's OV circuit gives the input token the highest logit. The
    copy-suppression score uses the lowest logit. No score measures a head's contribution to a task.

    Args:
        model: A TransformerLens model.
        heads: One or more head names. The default is all heads.
        seed: The seed for the random tokens.

    Returns:
        Each head's score for each role, from 0 to 1.

    Raises:
        ValueError: If `heads` is empty or invalid, or the model's context is shorter than 5 tokens.

    Example:
        >>> "first-token sink" in circuits.head_roles(model)["a0.h1"]
        True
    """
    dimensions = ModelDimensions.from_model(model)
    if heads is None:
        components = dimensions.list_components("head")
    else:
        components = parse_components(heads, ("head",), "assigned a role")
    dimensions.check_members(components)
    if not components:
        raise ValueError("Roles need at least one head. Name one in heads, or omit heads to score all of them.")
    return HeadRoleScorer(model, seed).score_heads(components)


class HeadRoleScorer:
    """Computes role scores: attention scores for all heads at construction, and copying scores on demand."""

    def __init__(self, model: Any, seed: int) -> None:
        tokenizer = Tokenizer(model)
        rng = Random(seed)
        word_ids = tokenizer.get_word_ids(model.cfg.d_vocab)
        period = min(MAX_PERIOD, (model.cfg.n_ctx - 1) // 2, len(word_ids))
        if period < 2:
            raise ValueError(f"Roles need a context of at least 5 tokens, but the model's n_ctx is {model.cfg.n_ctx}.")
        bos_id = tokenizer.bos_id
        start_ids = [rng.choice(word_ids) if bos_id is None else bos_id for _ in range(SEQUENCE_COUNT)]
        sequences = [[start_id, *rng.sample(word_ids, period) * 2] for start_id in start_ids]
        self._runner = SequenceRunner.from_model(model, sequences)
        self._attention_scores = _compute_attention_scores(self._runner, sequences, period)

        names = NAMES.split() if getattr(model, "tokenizer", None) else []
        encoded_names = [tokenizer.encode_answer("to", name) for name in names]
        name_ids = [token_ids[0] for token_ids in encoded_names if len(token_ids) == 1]
        self._copy_token_ids = rng.sample(word_ids, min(COPY_TOKEN_COUNT, len(word_ids))) + name_ids[:COPY_TOKEN_COUNT]
        self._value_maps = ValueMaps(self._runner)
        self._token_inputs = self._value_maps.compute_token_inputs(self._copy_token_ids)
        self._provenance = Provenance.from_sequences(
            self._runner, "repeated random tokens", sequences, "attention and weights", "roles", seed
        )

    def score_heads(self, heads: Sequence[Component]) -> Roles:
        """Return the role scores of `heads`."""
        attention_layers = self._runner.dimensions.get_layers_with_site("head")
        layer_rows = [attention_layers.index(head.layer) for head in heads]
        attention_scores = self._attention_scores[layer_rows, [head.index for head in heads]]
        copying_scores = self._runner.map_items(
            heads, self._compute_copying_scores, "Reading weights", self._copy_token_ids
        )
        scores = torch.cat([attention_scores, copying_scores], 1).double().numpy()
        return Roles(tuple(str(head.node) for head in heads), scores, self._provenance)

    def _compute_copying_scores(self, head: Component) -> Float[Tensor, " role"]:
        """Compute the fractions of input tokens that receive the highest and the lowest logit from `head`."""
        token_ids = torch.tensor(self._copy_token_ids, device=self._value_maps.device)[:, None]
        values = self._value_maps.compute_values(head, self._token_inputs.get_layer_input(head.layer))
        logits = self._value_maps.build_logit_map(head)(values)
        min_logits, max_logits = logits.aminmax(dim=1, keepdim=True)
        is_extreme = logits.gather(1, token_ids) == torch.cat([max_logits, min_logits], 1)
        return (is_extreme & (max_logits > min_logits)).float().mean(0)


def get_head_role_labels(model: Any, nodes: Sequence[Member]) -> dict[Member, str]:
    """Return the roles of the heads in `nodes`, for a report. The dict is empty if roles cannot be measured."""
    heads = [node for node in nodes if isinstance(node, Component) and node.site == "head"]
    try:
        with config.settings(distributed=False):
            roles = head_roles(model, heads)
    except ValueError as error:
        if isinstance(error.__cause__, torch.OutOfMemoryError):
            raise
        return {}
    return {head: roles[head] for head in heads if roles[head]}


def _compute_attention_scores(
    runner: SequenceRunner, sequences: list[list[int]], period: int
) -> Float[Tensor, "layer head role"]:
    """Compute each head's previous-token, duplicate-token, induction and first-token attention scores.

    Each of `sequences` is a start token followed by two copies of `period` random tokens.
    """

    def score_chunk(sequence_indices: list[int]) -> Tensor:
        layer_scores: list[Tensor] = []
        repeat_spans = [range(period + 1, 2 * period + 1)] * len(sequence_indices)
        record_span_mean = runner.build_span_mean_hook(repeat_spans, layer_scores)

        def record_attention(pattern: Float[Tensor, "token head key"], tokens: PackedIndex) -> Tensor:
            queries = tokens.pos
            # The previous token, the duplicate token, the token after the duplicate, and the first token.
            keys = torch.stack([queries - 1, queries - period, queries - period + 1, torch.zeros_like(queries)], 1)
            record_span_mean(pattern.gather(2, keys.clamp_min(0)[:, None].expand(-1, pattern.shape[1], -1)), tokens)
            return pattern

        hook_sites = [HookSite("pattern", layer) for layer in runner.dimensions.get_layers_with_site("head")]
        hooks = {hook_site: [record_attention] for hook_site in hook_sites}
        runner.run_to_hook_site(hook_sites[-1], [sequences[index] for index in sequence_indices], hooks)
        return torch.stack(layer_scores, 1)

    return runner.map_sequences(sequences, score_chunk, "Recording attention").mean(0)
