"""Selects next tokens greedily or by sampling, independently of how sequences are batched."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor

from ..runtime.devices import copy_to_device


@dataclass(frozen=True)
class TokenSampler:
    """Samples with the Gumbel-max trick, from noise that depends only on the prompt's seed and the step.

    All variants of a prompt therefore share their noise, and their completions differ only through their logits. Unlike
    inverse transform sampling, a rounding error changes the token only at a near tie.

    Attributes:
        temperature: The divisor of the logits. 0 selects the most probable token.
        top_k: If set, only the tokens with the `top_k` largest logits can be sampled.
        top_p: Only the smallest set of most probable tokens with this total probability can be sampled.
        prompt_seeds: One seed per prompt.
    """

    temperature: float
    top_k: int | None
    top_p: float
    prompt_seeds: Sequence[int]

    def select_tokens(
        self, logits: Float[Tensor, "row vocab"], prompt_indices: Int[Tensor, " row"], step: int
    ) -> Int[Tensor, " row"]:
        """Return each row's token at `step`, on the CPU. Raise ValueError if a maximum logit is not finite."""
        max_logits, token_ids = logits.max(-1)
        if not max_logits.isfinite().all():
            raise ValueError(
                f"The logits are NaN or infinite at generated token {step}. Check the edits, or load the model in "
                "float32."
            )
        if not self.temperature:
            return token_ids.cpu()
        distinct_indices, noise_indices = prompt_indices.unique(return_inverse=True)
        noise = torch.stack([self._draw_noise(index, step, logits.shape[1]) for index in distinct_indices.tolist()])
        noise = copy_to_device(noise, logits.device)[copy_to_device(noise_indices, logits.device)]
        return (self._truncate_logits((logits - max_logits[:, None]) / self.temperature) + noise).argmax(-1).cpu()

    def _truncate_logits(self, logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row vocab"]:
        """Set the logits outside `top_k`, and then those outside `top_p`, to negative infinity."""
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
        if self.top_p < 1:
            sorted_logits = logits.sort(descending=True).values
            last_indices = (sorted_logits.softmax(-1).cumsum(-1)[:, :-1] < self.top_p).sum(-1, keepdim=True)
            logits = logits.masked_fill(logits < sorted_logits.gather(1, last_indices), -torch.inf)
        return logits

    def _draw_noise(self, prompt_index: int, step: int, vocabulary_size: int) -> Float[Tensor, " vocab"]:
        """Draw Gumbel noise on the CPU, so that a seed gives the same noise for any device."""
        seed = xxhash.xxh3_64_intdigest(b"%d" % step, self.prompt_seeds[prompt_index])
        uniform = torch.rand(vocabulary_size, dtype=torch.double, generator=torch.Generator().manual_seed(seed))
        return uniform.log_().neg_().log_().neg_().float()
