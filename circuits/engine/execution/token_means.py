"""Computes and applies corpus means: one mean activation over all tokens except the first of each sequence.

The first token's activations are outliers, so that token is excluded from the mean and is not ablated.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from jaxtyping import Float
from torch import Tensor

from ...nn.functional import upcast
from ...nn.sequence_batch import PackedIndex, SequenceBatch
from ..ablations import CorpusMeans
from ..features.hooks import AdditiveHook
from ..forward_plan import CacheView, ForwardPlan, HookFn, HookSite, StopForward
from ..job import Chunk, Job, split_indices_evenly
from ..memory import MemoryBudget
from ..model_runtime import ModelRuntime
from .blending import unsqueeze_like


@torch.inference_mode(False)
@torch.no_grad()
def sum_activations(
    runtime: ModelRuntime, sequences: Sequence[Sequence[int]], hook_sites: Collection[HookSite]
) -> dict[HookSite, Tensor]:
    """Sum the activations at `hook_sites` over all but the first token of `sequences`, in float64 on the CPU."""
    budget = MemoryBudget(runtime)
    lengths = list(map(len, sequences))
    supports_mixed_lengths = runtime.backend.capabilities.supports_mixed_lengths

    def get_bucket(index: int) -> int:
        return lengths[index].bit_length() if supports_mixed_lengths else lengths[index]

    def split_indices(indices: Chunk) -> list[Chunk]:
        chunks = []
        for _, group in groupby(sorted(indices, key=lengths.__getitem__), get_bucket):
            bucket = list(group)
            length = lengths[bucket[-1]]
            sequence_bytes = budget.estimate_forward_bytes(length, 1, length, edited_sites=hook_sites)
            chunks += split_indices_evenly(budget.clamp_batch_size(budget.size // sequence_bytes), bucket)
        return chunks

    def sum_chunk(chunk: Chunk) -> dict[HookSite, Tensor]:
        chunk_sums: dict[HookSite, Tensor] = {}

        def record_sum(hook_site: HookSite, activation: Tensor, tokens: PackedIndex) -> Tensor:
            chunk_sums[hook_site] = upcast(activation).where(unsqueeze_like(tokens.pos > 0, activation), 0).sum(0)
            if len(chunk_sums) == len(hook_sites):
                raise StopForward
            return activation

        batch = SequenceBatch.from_sequences([sequences[index] for index in chunk], runtime.device)
        with suppress(StopForward):
            runtime.backend.run(batch, ForwardPlan({site: [partial(record_sum, site)] for site in hook_sites}))
        return chunk_sums

    sums: dict[HookSite, Tensor] = {}
    job = Job(budget, [runtime], tuple, "Averaging")
    for _, chunk_sums in job.iterate_chunks(range(len(sequences)), split_indices, sum_chunk):
        for hook_site, chunk_sum in chunk_sums.items():
            sums[hook_site] = sums.get(hook_site, 0) + chunk_sum.cpu().double()
    return sums


class TokenMeans:
    """Caches the corpus means of one task on the device: those of `corpus_means`, or else those of `prompts`."""

    def __init__(
        self, runtime: ModelRuntime, prompts: Sequence[Sequence[int]], corpus_means: CorpusMeans | None
    ) -> None:
        self._runtime = runtime
        self._prompts = prompts
        self._corpus_means = corpus_means
        self._means: dict[HookSite, Tensor] = {}

    def compute_means(self, hook_sites: Collection[HookSite]) -> None:
        """Compute or load the means at `hook_sites`. The prompts are not sharded across processes."""
        missing_sites = [hook_site for hook_site in hook_sites if hook_site not in self._means]
        if self._corpus_means is not None:
            means = {hook_site: self._corpus_means.get_mean(*hook_site) for hook_site in missing_sites}
        elif missing_sites:
            token_count = sum(len(prompt) - 1 for prompt in self._prompts)
            sums = sum_activations(self._runtime, self._prompts, missing_sites)
            means = {hook_site: site_sum / token_count for hook_site, site_sum in sums.items()}
        else:
            return
        self._means |= {site: mean.to(self._runtime.device, self._runtime.dtype) for site, mean in means.items()}

    def build_view(self) -> CacheView:
        """Return a `CacheView` that broadcasts each mean to all tokens. `compute_means` must be called first."""
        return _ConstantView(self._means, torch.zeros(0, dtype=torch.long))


@dataclass(frozen=True)
class _ConstantView(CacheView):
    """A `CacheView` whose `cache` holds one activation per hook site, for all tokens."""

    def gather_tokens(self, hook_site: HookSite, tokens: PackedIndex) -> Float[Tensor, "token ..."]:
        mean = self.cache[hook_site]
        return mean.expand(len(tokens), *mean.shape)


def skip_first_token(hook: HookFn) -> AdditiveHook:
    """Return the `AdditiveHook` `hook` with a delta of 0 at position 0."""
    assert isinstance(hook, AdditiveHook)

    def compute_delta(tokens: PackedIndex) -> Tensor:
        delta = hook.compute_delta(tokens)
        return delta * unsqueeze_like(tokens.pos > 0, delta)

    return AdditiveHook(compute_delta)
