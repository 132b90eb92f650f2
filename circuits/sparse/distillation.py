"""Computes the student's loss against the teacher over an importance sample of the vocabulary.

1. Set each token's inclusion probability in proportion to its frequency in the training text.
2. In each step, sample tokens with those probabilities, and include all tokens of the step's text.
3. Compute both softmaxes over the sample, with each token weighted by its inverse inclusion probability.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from ..metrics.circuit_statistics import compute_kl_divergence
from ..nn.linear import apply_linear
from ..nn.network import apply_soft_cap
from ..runtime.devices import copy_to_device, get_free_bytes
from .adapters import should_use_bfloat16
from .sampling import COMMON_TOKEN_COUNT
from .student import Decoder

SAMPLE_SIZE = 5000  # the expected number of sampled tokens per step, in addition to the tokens of its text
COPY_WEIGHT = 3.0  # the additional loss weight of a position, per unit of teacher probability on copying
COMPILED_SAMPLE_MULTIPLE = 2048  # padding to this multiple aligns matmuls and limits recompilation
PADDING_LOGIT = -1e4
COUNTING_CHUNK_WINDOWS = 2**14


class VocabularySample(NamedTuple):
    """A sample of rows of the unembedding, each weighted by its inverse inclusion probability."""

    token_ids: Tensor  # sorted, and padded with the vocabulary size
    weight: Tensor
    bias: Tensor | None
    log_importance_weights: Tensor
    logit_soft_cap: float | None

    def compute_logprobs(self, hidden: Float[Tensor, "*token d_model"]) -> Float[Tensor, "*token selected"]:
        """Return the importance-weighted log-probabilities of the sampled tokens, from the final states `hidden`."""
        logits = apply_linear(hidden.flatten(0, -2).to(self.weight.dtype), self.weight).float()
        logits = apply_soft_cap(logits if self.bias is None else logits + self.bias, self.logit_soft_cap)
        return (logits + self.log_importance_weights).log_softmax(-1).unflatten(0, hidden.shape[:-1])

    def find_columns(self, ids: Int[Tensor, "*any"]) -> Int[Tensor, "*any"]:
        """Return the index of each of `ids` in `token_ids`, which must contain them."""
        return torch.searchsorted(self.token_ids, ids.contiguous())


class Distiller:
    """Runs the teacher, samples the vocabulary, and computes the student's loss.

    Args:
        teacher: The frozen dense decoder.
        windows: The training text, whose token frequencies set the inclusion probabilities.
    """

    def __init__(self, teacher: Decoder, windows: Int[Tensor, "window pos"]) -> None:
        self.teacher = teacher
        self.device = teacher.device
        network = teacher.network
        self._weight = network.unembed.weight
        self._bias = network.unembed.bias
        if teacher.compiled and should_use_bfloat16(network):
            # Softmax is shift-invariant. GPT-2's logits are near -100, where bfloat16 has low resolution.
            can_center = network.logit_soft_cap is None and self._weight.dtype != torch.bfloat16
            self._weight = (self._weight - self._weight.mean(0) if can_center else self._weight).bfloat16()
        token_counts = torch.full((len(self._weight),), 0.5)
        for chunk in windows.split(COUNTING_CHUNK_WINDOWS):
            token_counts += torch.bincount(chunk.flatten(), minlength=len(token_counts))
        self._inclusion_probabilities = _compute_inclusion_probabilities(token_counts)
        self._hidden_cache: dict[bytes, Tensor] = {}
        self._free_cache_bytes = get_free_bytes(self.device) // 6

    def sample_vocabulary(self, required_ids: Int[Tensor, "..."], seed: int) -> VocabularySample:
        """Return a vocabulary sample that contains `required_ids`.

        `required_ids` must be on the CPU. Sampling runs there, to avoid a device synchronization.
        """
        probabilities = self._inclusion_probabilities.index_fill(0, required_ids.flatten(), 1.0)
        vocabulary_size = len(probabilities)
        uniform = torch.rand(vocabulary_size, generator=torch.Generator().manual_seed(seed))
        token_ids = (uniform < probabilities).nonzero()[:, 0]
        padding = (0, -len(token_ids) % COMPILED_SAMPLE_MULTIPLE if self.teacher.compiled else 0)
        log_weights = copy_to_device(F.pad(-probabilities[token_ids].log(), padding, value=PADDING_LOGIT), self.device)
        token_ids = copy_to_device(F.pad(token_ids, padding, value=vocabulary_size), self.device)
        rows = token_ids.clamp_max(vocabulary_size - 1)
        bias = None if self._bias is None else self._bias[rows].float()
        return VocabularySample(token_ids, self._weight[rows], bias, log_weights, self.teacher.network.logit_soft_cap)

    @torch.no_grad()
    def run_teacher(self, ids: Int[Tensor, "row pos"]) -> Float[Tensor, "row pos d_model"]:
        """Return the teacher's hidden states on `ids`, after the final norm."""
        return self.teacher.compute_hidden_states(self.teacher(copy_to_device(ids, self.device)).resid)

    def get_teacher_hidden_states(self, ids: Int[Tensor, "row pos"]) -> Float[Tensor, "row pos d_model"]:
        """Return `run_teacher(ids)`, caching each row in float16 for later epochs if the device is a CPU.

        On a GPU, a constant batch size is faster than the cache.
        """
        if self.device.type != "cpu":
            return self.run_teacher(ids)
        keys = [row.tobytes() for row in ids.numpy()]
        computed = {}
        if missing_indices := [index for index, key in enumerate(keys) if key not in self._hidden_cache]:
            hidden = self.run_teacher(ids[missing_indices]).half()
            computed = {keys[index]: row for index, row in zip(missing_indices, hidden, strict=True)}
            if self._free_cache_bytes > 0:
                self._hidden_cache |= computed
                self._free_cache_bytes -= hidden.nbytes
        rows = [computed[key] if key in computed else self._hidden_cache[key] for key in keys]
        return torch.stack(rows).to(self.teacher.network.unembed.weight.dtype)

    def compute_losses(
        self,
        ids: Int[Tensor, "row pos"],
        teacher_hidden: Float[Tensor, "row pos d_model"],
        student_hidden: Float[Tensor, "row pos d_model"],
        vocabulary: VocabularySample,
        objective: str,
    ) -> tuple[Float[Tensor, " row"], Float[Tensor, " row"]]:
        """Return each row's training loss under `objective`, and its constraint value: the KL or the loss increase."""
        loss_fn = _compute_distillation_loss if objective == "distillation" else _compute_cross_entropy
        if self.teacher.compiled:
            loss_fn = _compile_function(loss_fn)
            for tensor in vocabulary[:-1]:
                if tensor is not None:
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return loss_fn(ids, vocabulary.find_columns(ids), teacher_hidden, student_hidden, vocabulary)


def find_repeated_tokens(ids: Int[Tensor, "row pos"]) -> Tensor:
    """Return a mask of the tokens in `ids` that also occur earlier in their row."""
    return (ids[:, :, None] == ids[:, None]).tril(-1).any(2)


def _compute_distillation_loss(
    ids: Tensor, columns: Tensor, teacher_hidden: Tensor, student_hidden: Tensor, vocabulary: VocabularySample
) -> tuple[Tensor, Tensor]:
    """Return each row's weighted and unweighted mean KL. `columns` is `vocabulary.find_columns(ids)`.

    Positions at which the teacher copies an uncommon token from its context are upweighted. They are rare, so the
    heads that they require would otherwise be pruned first.
    """
    teacher_logprobs = vocabulary.compute_logprobs(teacher_hidden)
    kl = compute_kl_divergence(teacher_logprobs, vocabulary.compute_logprobs(student_hidden))
    context_probabilities = teacher_logprobs.gather(2, columns[:, None].expand(-1, ids.shape[1], -1)).exp().tril()
    is_copy_source = (ids >= COMMON_TOKEN_COUNT) & ~find_repeated_tokens(ids)
    copy_probability = (context_probabilities * is_copy_source[:, None]).sum(2)
    return (kl * (1 + COPY_WEIGHT * copy_probability)).mean(1), kl.detach().mean(1)


def _compute_cross_entropy(
    ids: Tensor, columns: Tensor, teacher_hidden: Tensor, student_hidden: Tensor, vocabulary: VocabularySample
) -> tuple[Tensor, Tensor]:
    """Return each row's next-token loss for the student, and its increase over the teacher's loss."""
    teacher_loss, student_loss = (
        -vocabulary.compute_logprobs(hidden[:, :-1]).gather(2, columns[:, 1:, None]).mean((1, 2))
        for hidden in (teacher_hidden, student_hidden)
    )
    return student_loss, student_loss.detach() - teacher_loss


def _compute_inclusion_probabilities(token_counts: Float[Tensor, " vocab"]) -> Float[Tensor, " vocab"]:
    """Return probabilities proportional to `token_counts`, clamped to 1, that sum to about `SAMPLE_SIZE`."""
    if len(token_counts) <= 2 * SAMPLE_SIZE:
        return torch.ones_like(token_counts)
    probabilities = token_counts / token_counts.sum()
    for _ in range(20):
        probabilities = (probabilities * SAMPLE_SIZE / probabilities.sum()).clamp_max(1)
    return probabilities


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function)
