"""Holds a batch of prompt pairs as tensors with their recorded runs, and builds the microbatches of its passes.

A sequence is a prompt followed by one continuation: all tokens of an answer except the last, for teacher forcing.
A pair therefore has one sequence per continuation on each side, and only one if all answers are single tokens.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...metrics.answer_table import AnswerTable
from ...metrics.model_output import ModelOutput, Readout
from ...nn.sequence_batch import PackedIndex, SequenceBatch
from ...prompts.encoding import SIDES, EncodedPair, Side
from ...prompts.pairs import PromptPair
from ...runtime.devices import copy_to_device
from ..forward_plan import ActivationCache, CacheView, ForwardPlan, HookFn, HookSite
from ..interventions import ActivationSource
from ..model_runtime import ModelRuntime
from .aligned_view import AlignedCacheView
from .metric_reader import MetricReader

MeasureFn = Callable[[ModelOutput], Float[Tensor, "case ..."]]
"""Computes one or more values per case of a `ModelOutput`, such as the metric."""


@dataclass(frozen=True)
class Microbatch:
    """The input of one forward pass. A case is one (intervention variant, prompt pair), with one row per sequence."""

    variant_indices: Int[Tensor, " case"]
    pair_indices: Int[Tensor, " case"]  # into the `PairBatch`
    side: Side
    sequences: SequenceBatch
    case_indices: Int[Tensor, " row"]
    sequence_indices: Int[Tensor, " row"]  # into the first axis of the `PairBatch`'s recorded activations

    @property
    def row_pair_indices(self) -> Int[Tensor, " row"]:
        """Each row's pair index in the `PairBatch`."""
        return self.pair_indices[self.case_indices]


@dataclass(frozen=True)
class Recording:
    """The activations and the output of one run on a `PairBatch`."""

    activations: ActivationCache
    readout: Readout


class PairBatch:
    """The pairs of a task whose runs are recorded and cached together.

    Args:
        runtime: The model and its backend.
        task_indices: The indices of the batch's pairs in the task.
        encoded_pairs: All tokenised pairs of the task.
        pairs: All pairs of the task.
        metric_reader: The reader of the task's metric, if that is internal.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        task_indices: Sequence[int],
        encoded_pairs: Sequence[EncodedPair],
        pairs: Sequence[PromptPair],
        metric_reader: MetricReader | None = None,
    ) -> None:
        self.runtime = runtime
        self.task_indices = torch.tensor(task_indices)
        self.encoded_pairs = [encoded_pairs[index] for index in task_indices]
        self.pairs = [pairs[index] for index in task_indices]
        self.recordings: dict[ActivationSource, Recording] = {}
        self.sequence_counts = torch.tensor([len(pair.continuations) for pair in self.encoded_pairs])
        self.prefix_lengths = torch.tensor([pair.common_prefix_length for pair in self.encoded_pairs])
        self.padded_length = max(pair.length for pair in self.encoded_pairs)
        self.is_aligned = all(pair.alignment is None for pair in self.encoded_pairs)  # tokens correspond by index
        self.prompt_lengths: dict[Side, Tensor] = {}
        self._token_ids: dict[Side, Tensor] = {}
        self._sequence_lengths: dict[Side, Tensor] = {}
        self.sides = self.encoded_pairs[0].sides
        self.metric_reader = metric_reader
        self.output_starts: dict[Side, Tensor] = {}  # each pair's first token at which logits are read
        self.metric_tokens = {
            side: metric_reader.build_token_weights(task_indices, side, self.padded_length)
            for side in self.sides
            if metric_reader is not None
        }
        for side in self.sides:
            self.output_starts[side] = torch.tensor([pair.get_output_start(side) for pair in self.encoded_pairs])
            sequences = [
                torch.tensor(pair.get_prompt(side) + continuation)
                for pair in self.encoded_pairs
                for continuation in pair.continuations
            ]
            ids = pad_sequence(sequences, batch_first=True)
            self._token_ids[side] = torch.nn.functional.pad(ids, (0, self.padded_length - ids.shape[1]))
            self._sequence_lengths[side] = torch.tensor([len(sequence) for sequence in sequences])
            self.prompt_lengths[side] = torch.tensor([len(pair.get_prompt(side)) for pair in self.encoded_pairs])

    def __len__(self) -> int:
        return len(self.pairs)

    def build_microbatch(
        self,
        side: Side,
        variant_indices: Int[Tensor, " case"],
        pair_indices: Int[Tensor, " case"],
        start_positions: Int[Tensor, " case"],
        output_ranges: Int[Tensor, "2 pair"] | None = None,
    ) -> Microbatch:
        """Build a microbatch of cases whose activations equal the base run's before `start_positions`.

        `output_ranges` holds the start and stop of each pair's output tokens. No later token is computed. By default,
        they are the tokens at which logits are read.
        """
        row_counts = self.sequence_counts[pair_indices]
        case_indices = torch.repeat_interleave(row_counts)
        # A case's rows are its pair's sequences in order, so the two index ranges differ by the offset of their ends.
        offsets = self.sequence_counts.cumsum(0)[pair_indices] - row_counts.cumsum(0)
        sequence_indices = offsets[case_indices] + torch.arange(len(case_indices))
        row_pair_indices = pair_indices[case_indices]
        lengths = self._sequence_lengths[side][sequence_indices]
        output_start = self.output_starts[side][row_pair_indices]
        if output_ranges is not None:
            lengths = torch.minimum(lengths, output_ranges[1, row_pair_indices])
            output_start = torch.minimum(output_ranges[0, row_pair_indices], lengths - 1)
        if self.metric_tokens:
            start_positions = torch.minimum(start_positions, self.metric_tokens[side].starts[pair_indices])
        active_start = self.runtime.backend.get_start_index(torch.minimum(start_positions[case_indices], output_start))
        ids = self._token_ids[side][sequence_indices]
        sequences = SequenceBatch(ids, active_start, output_start, lengths, self.runtime.device)
        return Microbatch(variant_indices, pair_indices, side, sequences, case_indices, sequence_indices)

    def build_full_microbatch(self, side: Side, start_positions: Int[Tensor, " pair"] | None = None) -> Microbatch:
        """Build a microbatch with one case per pair, computed from `start_positions` or else from position 0."""
        zeros = torch.zeros(len(self), dtype=torch.long)
        start_positions = zeros if start_positions is None else start_positions
        return self.build_microbatch(side, zeros, torch.arange(len(self)), start_positions)

    def get_position_map(self, side: Side, target_side: Side) -> Int[Tensor, "pair pos"] | None:
        """Return the aligned position on `target_side` for each position on `side`, or None for the identity map."""
        return None if side == target_side or self.is_aligned else self._position_maps[side]

    def build_view(
        self,
        cache: ActivationCache,
        side: Side,
        microbatch: Microbatch,
        cache_indices: Int[Tensor, " sequence"] | None = None,
    ) -> CacheView:
        """Build a view that indexes `cache` by the rows and positions of `microbatch`.

        Args:
            cache: Activations whose positions are those of `side`.
            side: The side on which `cache` was recorded.
            microbatch: The microbatch that reads the view.
            cache_indices: Each sequence's index in `cache`. By default it is the sequence's index in this batch.
        """
        device = self.runtime.device
        indices = microbatch.sequence_indices if cache_indices is None else cache_indices[microbatch.sequence_indices]
        indices = copy_to_device(indices, device)
        if side == microbatch.side or self.is_aligned:
            return CacheView(cache, indices)
        pair_indices = microbatch.row_pair_indices
        aligned_positions = copy_to_device(self._position_maps[microbatch.side][pair_indices], device)
        inverse_positions = copy_to_device(self._position_maps[side][pair_indices], device)
        return AlignedCacheView(cache, indices, aligned_positions, inverse_positions=inverse_positions)

    @torch.no_grad()
    def record_activations(
        self,
        runtime: ModelRuntime,
        microbatch: Microbatch,
        hook_sites: Collection[HookSite],
        hooks: Mapping[HookSite, Sequence[HookFn]],
        prefix_cache: ActivationCache | None = None,
        reads_metric: bool = False,
    ) -> Recording:
        """Run `microbatch` under `hooks` and record `hook_sites`, and an internal metric if `reads_metric`.

        Inactive tokens are copied from `prefix_cache`.
        """
        cache: dict[HookSite, Tensor] = {}
        all_hooks = dict(hooks)
        for hook_site in hook_sites:
            recording_hook = partial(record_activation, cache, hook_site, microbatch.sequences, prefix_cache)
            all_hooks[hook_site] = [*hooks.get(hook_site, ()), recording_hook]
        base_cache = None if prefix_cache is None else self.build_view(prefix_cache, microbatch.side, microbatch)
        run_forward = partial(runtime.backend.run, microbatch.sequences)
        plan = ForwardPlan(all_hooks, base_cache)
        return Recording(cache, self.run_plan(run_forward, plan, microbatch) if reads_metric else run_forward(plan))

    def run_plan(
        self,
        run_forward: Callable[[ForwardPlan], Readout],
        plan: ForwardPlan,
        microbatch: Microbatch,
        stops_at_metric: bool = False,
    ) -> Readout:
        """Return `run_forward(plan)`, extended with the internal metric's values if the task has such a metric.

        If `stops_at_metric` is True, the forward pass exits early at that metric's site.
        """
        if self.metric_reader is None:
            return run_forward(plan)
        row_weights = self.metric_tokens[microbatch.side].weights[:, microbatch.sequence_indices]
        return self.metric_reader.run_plan(run_forward, plan, row_weights, microbatch.case_indices, stops_at_metric)

    def build_output(self, readout: Readout, pair_indices: Int[Tensor, " case"] | None = None) -> ModelOutput:
        """Combine `readout` with the answers of `pair_indices`, by default all pairs, for a metric to read."""
        pair_indices = torch.arange(len(self)) if pair_indices is None else pair_indices
        pairs = [self.pairs[index] for index in pair_indices.tolist()]
        device_indices = copy_to_device(pair_indices, self.runtime.device)
        answers = self._answer_table.select_pairs(device_indices)
        get_reference_logits = self._build_reference_lookup(pair_indices) if self.encoded_pairs[0].scores_text else None
        return ModelOutput(readout, answers, pairs, lambda: self._clean_logprobs[device_indices], get_reference_logits)

    def _build_reference_lookup(self, pair_indices: Int[Tensor, " case"]) -> Callable[[slice], Tensor]:
        """Return a function that maps a token slice of the pairs `pair_indices` to the clean run's logits."""

        @cache
        def get_output_indices() -> Int[Tensor, " output"]:
            lengths = self.prompt_lengths["clean"]
            stops = lengths.cumsum(0)[pair_indices]
            tokens = PackedIndex.from_ranges(stops - lengths[pair_indices], stops, self.runtime.device)
            return tokens.pos

        return lambda chunk: self.recordings[ActivationSource.CLEAN].readout.select(get_output_indices()[chunk]).logits

    @cached_property
    def _answer_table(self) -> AnswerTable:
        return AnswerTable.from_pairs(self.encoded_pairs, self.runtime.device)

    @cached_property
    def _position_maps(self) -> dict[Side, Int[Tensor, "pair pos"]]:
        """For each side (clean or corrupt), a map from each position to the aligned position on the other side."""
        position_maps = {}
        for side, target_side in (SIDES, SIDES[::-1]):
            rows = [torch.tensor(pair.map_indices(side, target_side)) for pair in self.encoded_pairs]
            position_maps[side] = pad_sequence(rows, batch_first=True).clamp_max(self.padded_length - 1)
        return position_maps

    @cached_property
    def _clean_logprobs(self) -> Float[Tensor, "pair token vocab"]:
        """The clean run's log-probabilities, which are the reference distribution of the KL divergence."""
        with torch.no_grad():
            return self.build_output(self.recordings[ActivationSource.CLEAN].readout).answer_logits.log_softmax(-1)


def record_activation(
    cache: dict[HookSite, Tensor],
    hook_site: HookSite,
    sequences: SequenceBatch,
    prefix_cache: ActivationCache | None,
    activation: Tensor,
    tokens: PackedIndex,
) -> Tensor:
    """Store the packed `activation` in `cache[hook_site]` as `[row, pos, ...]`, and return it unchanged.

    Positions outside `tokens` are copied from `prefix_cache`, or are zero. Bind the first four parameters for a hook.
    """
    if prefix_cache is None:
        cache[hook_site] = activation.new_zeros(*sequences.ids.shape, *activation.shape[1:])
    else:
        cache[hook_site] = prefix_cache[hook_site].clone(memory_format=torch.contiguous_format)
    padded_length = sequences.ids.shape[1]
    key = "flat_index", padded_length
    if key not in tokens.tensor_cache:
        tokens.tensor_cache[key] = tokens.row * padded_length + tokens.pos
    cache[hook_site].flatten(0, 1).index_copy_(0, tokens.tensor_cache[key], activation)
    return activation
