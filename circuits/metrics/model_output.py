"""Converts the output of a forward pass to one metric value per prompt, with sums in float32 or wider.

1. A backend returns a `Readout`, which computes logits on demand at the positions that predict answer tokens.
2. `ModelOutput` requests only the logits that the metric needs: single entries for a difference between
   single-token answers, and otherwise the full vocabulary, in chunks of bounded size.
3. A function from `builtin`, or the task's metric function, reduces them to one value per prompt.

An internal metric is read during the pass instead, and an `InternalReadout` holds its values.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Protocol

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..prompts.metric_types import BuiltinMetric, FunctionMetric, Metric, resolve_metric
from . import builtin
from .answer_table import AnswerTable
from .circuit_statistics import compute_kl_divergence

MAX_LOGITS_PER_CHUNK = 2**24  # bounds the memory of a softmax, independently of the number of answers


class Readout(Protocol):
    """The output of a forward pass at the positions that predict answer tokens."""

    def __len__(self) -> int: ...

    @property
    def vocabulary_size(self) -> int:
        """The number of logits at each output position."""
        ...

    @property
    def logits(self) -> Float[Tensor, "output_position vocab"]:
        """The logits at all output positions, recomputed on each access."""
        ...

    def select(self, output_indices: Int[Tensor, " selected"] | slice, /) -> Readout:
        """Return the readout restricted to the output positions at `output_indices`."""
        ...

    def gather_logits(self, output_indices: Int[Tensor, "*any"], ids: Int[Tensor, "*any"], /) -> Float[Tensor, "*any"]:
        """Return `logits[output_indices, ids]`, which a backend may compute without the full unembedding."""
        ...


@dataclass(frozen=True)
class InternalReadout:
    """A `Readout` with the values of an internal metric. `inner` is None if the forward pass exited early."""

    metric_values: Float[Tensor, " row"]
    inner: Readout | None

    def __len__(self) -> int:
        return len(self._get_inner())

    @property
    def vocabulary_size(self) -> int:
        return self._get_inner().vocabulary_size

    @property
    def logits(self) -> Float[Tensor, "output_position vocab"]:
        return self._get_inner().logits

    def select(self, output_indices: Int[Tensor, " selected"] | slice, /) -> Readout:
        return self._get_inner().select(output_indices)

    def gather_logits(self, output_indices: Int[Tensor, "*any"], ids: Int[Tensor, "*any"], /) -> Float[Tensor, "*any"]:
        return self._get_inner().gather_logits(output_indices, ids)

    def _get_inner(self) -> Readout:
        if self.inner is None:
            raise ValueError("This call needs logits, but the pass stopped at an internal metric. Use another metric.")
        return self.inner


@dataclass(frozen=True)
class ModelOutput:
    """The predictions of a forward pass for a batch of pairs, from which metric values are computed.

    Attributes:
        readout: The logits at the output positions of all rows.
        answers: The answer tokens of each row, with their indices into `readout`.
        pairs: The `PromptPair` of each row, which a metric function receives.
        get_reference_logprobs: Returns the clean run's log-probabilities along each row's first answer.
        get_reference_logits: If all tokens of each text are scored, returns the clean run's logits at a slice of the
            output positions. It then replaces `get_reference_logprobs`, whose result would be too large.
    """

    readout: Readout
    answers: AnswerTable
    pairs: Sequence[Any]
    get_reference_logprobs: Callable[[], Float[Tensor, "row token vocab"]]
    get_reference_logits: Callable[[slice], Float[Tensor, "selected vocab"]] | None = None

    def compute_metric(self, metric: str | Metric | Callable[..., Any]) -> Float[Tensor, " row"]:
        """Compute `metric` for each row. An internal metric must be the one that the forward pass read."""
        match resolve_metric(metric):
            case FunctionMetric(function):
                return self._compute_custom_metric(function)
            case BuiltinMetric(name):
                return self._compute_builtin_metric(name)
        if not isinstance(self.readout, InternalReadout):
            raise ValueError(f"This call needs a metric of the logits, but the metric is {metric}. Use another metric.")
        return self.readout.metric_values

    def _compute_builtin_metric(self, name: str) -> Float[Tensor, " row"]:
        match name:
            case "logit_diff":
                return builtin.compute_logit_diff(self._relative_logprobs, self.answers)
            case "logit_margin":
                return builtin.compute_logit_margin(self._relative_logprobs, self.answers)
            case "prob_diff":
                return builtin.compute_prob_diff(self._logprobs, self.answers)
            case "logprob":
                return builtin.compute_logprob(self._logprobs, self.answers)
            case "text_logprob":
                return self._logprobs[:, 0] / self.answers.token_mask[:, 0].sum(1)
            case "kl" if self.get_reference_logits is not None:
                divergences = torch.cat(list(self._map_chunks(self._compute_chunk_divergences)))
                token_mask = self.answers.token_mask[:, 0]
                return -(divergences[self.answers.output_indices[:, 0]] * token_mask).sum(1) / token_mask.sum(1)
            case "kl":
                return builtin.compute_negative_kl(self.get_reference_logprobs(), self.answer_logits, self.answers)
        raise ValueError(f"metric is {name!r}, but it must be a function or the name of a built-in metric.")

    def compute_preference(self) -> Float[Tensor, " row"]:
        """Return 1 for each row in which a correct answer is more probable than all wrong answers, and else 0."""
        return builtin.compute_preference(self._relative_logprobs, self.answers)

    def compute_top1_accuracy(self) -> Float[Tensor, " row"]:
        """Return 1 for each row in which greedy decoding produces a correct answer, and else 0."""
        is_token_predicted = self.predicted_ids[self.answers.output_indices] == self.answers.ids
        is_answer_predicted = (is_token_predicted | ~self.answers.token_mask).all(2)
        return (is_answer_predicted & self.answers.correct_mask).any(1).float()

    @cached_property
    def predicted_ids(self) -> Int[Tensor, " output_position"]:
        """The most probable next token at each output position."""
        return torch.cat([self.readout.select(chunk).logits.argmax(-1) for chunk in self._chunks])

    @cached_property
    def answer_logits(self) -> Float[Tensor, "row token vocab"]:
        """The teacher-forced logits at the positions that predict each token of each row's first answer."""
        output_indices = self.answers.output_indices[:, 0]
        return self.readout.select(output_indices.flatten()).logits.unflatten(0, output_indices.shape)

    @cached_property
    def _chunks(self) -> list[slice]:
        """Slices of the output positions, each with at most `MAX_LOGITS_PER_CHUNK` logits or one position."""
        chunk_size = max(MAX_LOGITS_PER_CHUNK // self.readout.vocabulary_size, 1)
        return [slice(start, start + chunk_size) for start in range(0, len(self.readout), chunk_size)]

    @cached_property
    def _logprobs(self) -> Float[Tensor, "row answer"]:
        """The log-probability of each answer, summed over its tokens."""
        return reduce(torch.add, self._map_chunks(self._compute_chunk_logprobs))

    def _map_chunks(self, compute: Callable[[slice], Tensor]) -> Iterator[Tensor]:
        """Apply `compute` to each of `_chunks`."""
        if len(self._chunks) == 1 or not torch.is_grad_enabled():
            return map(compute, self._chunks)
        # Gradient checkpointing keeps the logits of only one chunk in memory during the backward pass.
        return (checkpoint(compute, chunk, use_reentrant=False, preserve_rng_state=False) for chunk in self._chunks)

    def _compute_chunk_divergences(self, chunk: slice) -> Float[Tensor, " selected"]:
        """Compute the KL divergence from the clean run at the output positions in `chunk`."""
        assert self.get_reference_logits is not None
        logprobs = self.readout.select(chunk).logits.log_softmax(-1)
        return compute_kl_divergence(self.get_reference_logits(chunk).log_softmax(-1), logprobs)

    def _compute_chunk_logprobs(self, chunk: slice) -> Float[Tensor, "row answer"]:
        """Sum the log-probabilities of the answer tokens that the output positions in `chunk` predict."""
        logprobs = self.readout.select(chunk).logits.log_softmax(-1)
        local_indices = self.answers.output_indices - chunk.start
        is_in_chunk = self.answers.token_mask & (local_indices >= 0) & (local_indices < len(logprobs))
        token_logprobs = logprobs[local_indices.clamp(0, len(logprobs) - 1), self.answers.ids]
        return torch.where(is_in_chunk, token_logprobs, 0).sum(2)

    @cached_property
    def _relative_logprobs(self) -> Float[Tensor, "row answer"]:
        """Answer log-probabilities up to a constant per row. Single-token answers need no softmax."""
        if self.answers.ids.shape[2] > 1:
            return self._logprobs
        return self.readout.gather_logits(self.answers.output_indices[..., 0], self.answers.ids[..., 0])

    def _compute_custom_metric(self, metric: Callable[..., Any]) -> Float[Tensor, " row"]:
        """Call `metric` once for each answer length, so that its logits contain no padding."""
        answer_lengths = self.answers.token_mask[:, 0].sum(1)
        metric_values = self.answer_logits.new_zeros(len(answer_lengths))
        for length in answer_lengths.unique().tolist():
            row_indices = (answer_lengths == length).nonzero()[:, 0]
            pairs = [self.pairs[index] for index in row_indices.tolist()]
            row_values = call_custom_metric(metric, self.answer_logits[row_indices, :length], pairs)
            metric_values = metric_values.index_put((row_indices,), row_values)
        return metric_values


def call_custom_metric(
    metric: Callable[..., Any], logits: Float[Tensor, "row token vocab"], pairs: Sequence[Any]
) -> Float[Tensor, " row"]:
    """Return `metric(logits, pairs)` with the dtype and device of `logits`.

    Raises:
        ValueError: `metric` does not return one value for each of `pairs`.
    """
    metric_values = torch.as_tensor(metric(logits, pairs))
    # A metric that calls `squeeze()` returns a scalar for a batch of one prompt.
    if metric_values.shape != (len(pairs),) and (len(pairs) > 1 or metric_values.ndim):
        raise ValueError(
            f"The metric returned shape {tuple(metric_values.shape)} for {len(pairs)} prompts. "
            "It must return one number per prompt: do not average."
        )
    return metric_values.to(logits).view(len(pairs))
