"""Compute the explorer's data for one prompt pair: attention, per-token effects and next-token predictions."""

from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component
from ..discovery.circuit import Circuit
from ..discovery.scoring import CircuitScorer
from ..engine import (
    ActivationSource,
    DirectPath,
    Intervention,
    Scope,
    SequenceRunner,
    TaskRunner,
    UnsupportedOperationError,
    list_hook_sites,
)
from ..metrics.model_output import ModelOutput
from ..patching.attribution import measure_noising_effects
from ..patching.direct_effects import record_direct_outputs
from ..patching.positions import get_token_positions
from ..prompts.encoding import SIDES
from ..prompts.tokenization import Tokenizer

TOP_TOKEN_COUNT = 5  # the length of each list of predicted, promoted or suppressed tokens
MAX_MEASURED_TOKENS = 128  # effects are measured only on this many tokens at the end of a prompt
TopTokens = list[tuple[str, float]]


class PairState:
    """The measurements of one model on one prompt pair.

    Args:
        runner: The runner of a task that contains only this pair.
        gap: The divisor that normalises effects, or None if the pair has neither a corrupt prompt nor an ablation.

    Attributes:
        has_predictions: Whether the metric reads the next-token logits, so that predictions describe it.
        link_error: The reason why the model has no link effects, or "" if it has them or they were not requested.
    """

    def __init__(self, runner: TaskRunner, gap: float | None) -> None:
        self.pair = runner.encoded_pairs[0]
        self.has_predictions = runner.metric_reader is None and not self.pair.scores_text
        self.link_error = ""
        self._runner = runner
        self._has_links = bool(gap) and self.pair.is_paired  # a link has no mean
        self._gap = gap
        self._tokenizer = Tokenizer(runner.model)
        self._heads = runner.dimensions.list_components("head")
        self._position_names = list(get_token_positions(runner))
        token_count = len(self._position_names)
        first_measured_index = max(self.pair.common_prefix_length, token_count - MAX_MEASURED_TOKENS)
        self._measured_indices = range(first_measured_index, token_count)
        if self._has_links and token_count <= MAX_MEASURED_TOKENS:
            # Cache the link inputs of all layers now. Otherwise each head selection would rerun both prompts.
            with suppress(UnsupportedOperationError):
                runner.get_baseline_metrics(list_hook_sites(runner.dimensions, ["pattern", "v"]))

    def build_attention_rows(self, node: Component, query: int) -> list[dict[str, Any]]:
        """Return each prompt's tokens, and the attention of `node` from the token aligned with clean index `query`.

        The attention is empty unless `node` is a head.
        """
        rows = []
        for side_index, side in enumerate(SIDES if self._has_links else SIDES[:1]):
            aligned_query = self.pair.map_indices("clean", side)[query]
            attention = []
            if node.site == "head":
                patterns = self._attention_patterns[side_index]
                attention = patterns[self._heads.index(node), aligned_query].double().numpy().round(6).tolist()
            tokens = self._tokenizer.decode_incrementally(self.pair.get_prompt(side))
            rows.append({"side": side, "tokens": tokens, "query": aligned_query, "attention": attention})
        return rows

    def compute_token_effects(self, node: Component) -> list[float]:
        """Return the noising effect of the head or MLP `node` at each token of the clean prompt, one at a time."""
        members = [node.at(self._position_names[index]) for index in self._measured_indices]
        return self._compute_noising_effects(Scope("node"), members, self._measured_indices)

    def compute_link_effects(self, head: Component, query: int) -> list[float]:
        """Return the noising effect of the link of `head` from `query` to each key, or [] if links are unsupported."""
        if not self._has_links:
            return []
        keys = range(0)
        if query in self._measured_indices:
            keys = range(max(query + 1 - MAX_MEASURED_TOKENS, 0), query + 1)
        names = self._position_names
        links = [Component("link", head.layer, head.index, names[query], names[key]) for key in keys]
        try:
            return self._compute_noising_effects(Scope("link", (head.layer,)), links, keys)
        except ValueError as error:
            self.link_error = str(error).partition(". ")[0]
            return []

    def compute_direct_logits(
        self, direct_path: DirectPath | None, node: Component, query: int
    ) -> dict[str, TopTokens]:
        """Return the tokens with the highest and lowest centred direct logit contributions from `node` at `query`."""
        if direct_path is None:
            return {}
        outputs = record_direct_outputs(self._runner, direct_path, node, self._position_names[query])
        logits = outputs.compute_mean_logits()
        vocab_size = len(getattr(self._runner.model, "tokenizer", None) or logits)
        logits = (logits - logits.mean())[:vocab_size]
        suppressed_tokens = [(token, -value) for token, value in decode_top_tokens(self._tokenizer, -logits)]
        return {"promotes": decode_top_tokens(self._tokenizer, logits), "suppresses": suppressed_tokens}

    @cached_property
    def model_prediction(self) -> TopTokens:
        """The full model's most probable next tokens on the clean prompt."""
        probabilities = self._runner.run_intervention(Intervention(ActivationSource.CLEAN), compute_probabilities)
        return decode_top_tokens(self._tokenizer, torch.from_numpy(probabilities[0, 0]))

    def predict_tokens_with_circuit(self, circuit: Circuit) -> TopTokens:
        """Return the most probable next tokens on the clean prompt, with the heads outside `circuit` ablated."""
        scorer = CircuitScorer(self._runner, Scope("head", circuit.layers), list(circuit), circuit.ablation)
        probabilities = scorer.evaluate_subsets([range(len(circuit))], compute_probabilities)
        return decode_top_tokens(self._tokenizer, torch.from_numpy(probabilities[0, 0]))

    def _compute_noising_effects(self, scope: Scope, members: list[Component], token_indices: range) -> list[float]:
        """Return one value per token: the normalised effects of `members` at `token_indices`, and 0 elsewhere."""
        if not self._gap:
            return []
        effects = np.zeros(len(self._position_names))
        if members:
            effects[token_indices] = measure_noising_effects(self._runner, scope, members)[:, 0] / self._gap
        return effects.tolist()

    @cached_property
    def _attention_patterns(self) -> list[Tensor]:
        prompts = [self.pair.get_prompt(side) for side in self.pair.sides]
        return SequenceRunner(self._runner.runtime).record_attention_patterns(prompts, self._heads)


def decode_top_tokens(tokenizer: Tokenizer, values: Float[Tensor, " vocab"]) -> TopTokens:
    """Return the `TOP_TOKEN_COUNT` largest entries of `values` as `(token, value)` tuples, in descending order."""
    top_values, top_ids = values.topk(min(TOP_TOKEN_COUNT, len(values)))
    return list(zip(tokenizer.decode_tokens(top_ids.tolist()), top_values.tolist(), strict=True))


def compute_probabilities(output: ModelOutput) -> Float[Tensor, "case vocab"]:
    """Return the next-token distribution of `output` at the first answer position."""
    return output.answer_logits[:, 0].softmax(-1)
