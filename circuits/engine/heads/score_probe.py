"""Measures one head's attention score and weight between two positions, with and without ablations."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ...components import Component
from ...models.introspection import UnsupportedOperationError
from ...nn.functional import upcast
from ...nn.sequence_batch import PackedIndex, SequenceBatch
from ...runtime.devices import copy_to_device
from ...sites import get_site_properties
from ..execution.batch import record_activation
from ..forward_plan import CacheView, ForwardPlan, HookFn, HookSite, StopForward
from ..interventions import get_hook_site, list_hook_sites
from ..job import Chunk
from ..model_runtime import ModelRuntime
from .chunking import map_equal_length_chunks


@dataclass(frozen=True)
class ScoreProbe:
    """Defines the measured quantity, `sum(query_weights[i] * key_weights[j] * score[i, j])`, on each sequence.

    Attributes:
        runtime: The model.
        head: The head whose scores are read.
        sequences: The token ids of each prompt.
        query_weights: The weight of each query token.
        key_weights: The weight of each key token. Reference keys, whose score is subtracted, have negative weights.
        key_mask: The keys over which the attention weight is summed.
    """

    runtime: ModelRuntime
    head: Component
    sequences: Sequence[Sequence[int]]
    query_weights: Float[Tensor, "sequence pos"]
    key_weights: Float[Tensor, "sequence pos"]
    key_mask: Bool[Tensor, "sequence pos"]

    @property
    def cache_key(self) -> tuple[object, ...]:
        """The inputs, other than the model and the sequences, that determine a measurement."""
        return str(self.head), self.query_weights, self.key_weights, self.key_mask

    def get_weights(self, site: str, chunk: Chunk) -> Float[Tensor, "row pos"]:
        """Return the token weights of `site`, `"q"` or `"k"`, for the equal-length sequences in `chunk`."""
        weights = self.query_weights if site == "q" else self.key_weights
        return weights[chunk, : len(self.sequences[chunk[0]])]

    def build_batch(self, chunk: Chunk) -> SequenceBatch:
        """Build the batch of the sequences in `chunk`, with all tokens active."""
        return SequenceBatch.from_sequences([self.sequences[index] for index in chunk], self.runtime.device)

    def measure_attention(self, chunk: Chunk, batch: SequenceBatch, plan: ForwardPlan) -> Float[Tensor, "row 2"]:
        """Run `plan` up to the head's pattern, and return each row's score and attention weight."""
        device = self.runtime.device
        query_weights = copy_to_device(self.get_weights("q", chunk), device)
        measurements: list[Tensor] = []

        def record_weighted_sum(key_weights: Tensor, values: Tensor, tokens: PackedIndex) -> Tensor:
            head_values = upcast(values[:, self.head.index])
            weights = query_weights[tokens.row, tokens.pos, None] * copy_to_device(key_weights, device)[tokens.row]
            token_sums = (head_values.masked_fill(weights == 0, 0) * weights.to(head_values)).sum(1)  # avoids -inf * 0
            measurements.append(tokens.pad(token_sums).sum(1))
            return values

        def stop_forward(values: Tensor, tokens: PackedIndex) -> Tensor:
            raise StopForward

        key_mask = self.key_mask[chunk, : batch.ids.shape[1]]
        hook_fns: dict[HookSite, Sequence[HookFn]] = {
            **plan.hook_fns,
            HookSite("scores", self.head.layer): [partial(record_weighted_sum, self.get_weights("k", chunk))],
            HookSite("pattern", self.head.layer): [partial(record_weighted_sum, key_mask), stop_forward],
        }
        with suppress(StopForward):
            self.runtime.backend.run(batch, replace(plan, hook_fns=hook_fns))
        if len(measurements) < 2:
            raise UnsupportedOperationError(
                f"This model's hooks do not expose the attention scores of {self.head}, so they need the fast path. "
                f"The engine is: {self.runtime.description}. Remove that cause."
            )
        return torch.stack(measurements, 1)

    def measure_ablations(self, site: str, writers: Sequence[Component]) -> Float[Tensor, "sequence variant 2"]:
        """Return the decrease in the score and in the attention weight when each of `writers` is ablated.

        An ablation sets the writer's activation to zero at the tokens of `site`, `"q"` or `"k"`.
        The pass resumes from the unablated run at the writer's layer and at the first of those tokens.
        """
        runtime = self.runtime
        runtime.check_sites({get_hook_site(writer).site for writer in writers})
        resume_sites = [name for name in runtime.backend.capabilities.resume_sites if name != "head"]
        cached_sites = [
            cached for cached in list_hook_sites(runtime.dimensions, resume_sites) if cached.layer <= self.head.layer
        ]
        token_width = sum(runtime.dimensions.estimate_activation_width(*hook_site, 0) for hook_site in cached_sites)

        def measure_chunk(chunk: Chunk) -> Tensor:
            batch = self.build_batch(chunk)
            cache: dict[HookSite, Tensor] = {}
            hook_fns = {cached: [partial(record_activation, cache, cached, batch, None)] for cached in cached_sites}
            intact = self.measure_attention(chunk, batch, ForwardPlan(hook_fns))
            base_cache = CacheView(cache, torch.arange(len(chunk), device=runtime.device))
            token_mask = self.get_weights(site, chunk) != 0
            # No key follows a query, so the query tokens are always recomputed.
            active_start = runtime.backend.get_start_index(token_mask.byte().argmax(1))
            suffixes = SequenceBatch(batch.ids, active_start, batch.output_start, batch.lengths, batch.device)
            changes = []
            for writer in writers:
                hook = partial(_zero_component, writer, copy_to_device(token_mask, runtime.device))
                plan = ForwardPlan({get_hook_site(writer): [hook]}, base_cache, writer.layer)
                changes.append(intact - self.measure_attention(chunk, suffixes, plan))
            return torch.stack(changes, 1)

        return map_equal_length_chunks(
            [runtime],
            self.sequences,
            lambda length: length * token_width * runtime.dtype.itemsize,
            measure_chunk,
            "Ablating writers",
            (self.cache_key, site, list(map(str, writers))),
        )


def _zero_component(
    component: Component, token_mask: Bool[Tensor, "row pos"], activation: Tensor, tokens: PackedIndex
) -> Tensor:
    """Return `activation` with `component` set to zero at the tokens in `token_mask`."""
    mask = token_mask[tokens.row, tokens.pos]
    if get_site_properties(component.site).has_units:
        mask = mask[:, None] & (torch.arange(activation.shape[1], device=mask.device) == component.index)
    return activation.masked_fill(mask.view(*mask.shape, *[1] * (activation.ndim - mask.ndim)), 0)
