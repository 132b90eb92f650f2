"""Reads an `AttentionMetric` or an `ActivationMetric` during a forward pass, and can stop the pass there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...components import get_host_site
from ...metrics.model_output import InternalReadout, Readout
from ...nn.functional import upcast
from ...nn.sequence_batch import PackedIndex
from ...prompts.encoding import EncodedPair, Side
from ...prompts.metric_types import ActivationMetric, AttentionMetric, Metric
from ...prompts.task import Task
from ...runtime.devices import copy_to_device
from ..features.hooks import append_hook
from ..forward_plan import ForwardPlan, HookSite, StopForward
from ..interventions import get_hook_site
from ..model_runtime import ModelRuntime

_ATTENTION_INPUTS = ("q", "k", "v", "pattern")
_DIRECT_INPUTS = {
    **{site: ("resid", f"{site}_input") for site in "qkv"},
    "pattern": ("q", "k", "scores"),
    "head": ("pattern", "v", "link", "z"),
    "z": ("head",),
    "attn": ("head", "resid", "attn_input"),
    "mid": ("attn",),
    **dict.fromkeys(("neuron", "expert"), ("mid", "mlp_input")),
    "mlp": ("neuron", "expert"),
}
"""For each site, the sites of the same layer from which it is computed. A feature counts as its host."""


@dataclass(frozen=True)
class TokenWeights:
    """The token positions and weights of an internal metric, for the clean or the corrupt prompts of a batch.

    Attributes:
        weights: Each token's weight in the mean over the metric's first position. For an `AttentionMetric`, the
            second entry is a mask of the key tokens.
        starts: For each pair, the first token index of the metric's first position.
        stops: For each pair, the exclusive end index of that position.
    """

    weights: Float[Tensor, "position sequence pos"]
    starts: Int[Tensor, " pair"]
    stops: Int[Tensor, " pair"]


class MetricReader:
    """Computes the internal metric of `task`. The constructor validates it against the model and `encoded_pairs`."""

    def __init__(self, runtime: ModelRuntime, task: Task, encoded_pairs: Sequence[EncodedPair]) -> None:
        self.metric: Metric = task.resolved_metric
        assert self.metric.component is not None
        self.component = self.metric.component
        self.hook_site = get_hook_site(self.component)
        self._runtime = runtime
        self._encoded_pairs = encoded_pairs
        is_attention = isinstance(self.metric, AttentionMetric)
        runtime.dimensions.check_members([self.component.node if is_attention else self.component.at(None)])
        self._check_positions(task)
        direction = self.metric.unit_direction if isinstance(self.metric, ActivationMetric) else None
        dtype = torch.promote_types(runtime.dtype, torch.float32)
        self._direction = None if direction is None else torch.tensor(direction, dtype=dtype).to(runtime.device)
        self._unit_index = torch.tensor([self.component.index]).to(runtime.device)
        self._upstream_sites = {get_host_site(self.hook_site.site)}
        for _ in _DIRECT_INPUTS:  # the transitive closure
            self._upstream_sites |= {name for site in self._upstream_sites for name in self._list_inputs(site)}

    @property
    def start_layer(self) -> int:
        """The last layer at which a pass can resume and still compute the metric."""
        return min(self.hook_site.layer, self._runtime.dimensions.n_layers - 1)

    def depends_on(self, hook_site: HookSite) -> bool:
        """Return whether a patch at `hook_site` can change the metric."""
        if hook_site.layer != self.hook_site.layer:
            return hook_site.layer < self.hook_site.layer
        return get_host_site(hook_site.site) in self._upstream_sites

    def build_token_weights(self, task_indices: Sequence[int], side: Side, padded_length: int) -> TokenWeights:
        """Locate the metric's positions on `side` of the pairs at `task_indices`, in their first answer's sequence."""
        pairs = [self._encoded_pairs[index] for index in task_indices]
        weights = torch.zeros(len(self.metric.positions), sum(len(pair.continuations) for pair in pairs), padded_length)
        starts, stops = [], []
        offset = 0
        for pair in pairs:
            prefix = pair.answers[0][:-1] if pair.answers else ()
            row = offset + [ids[: len(prefix)] for ids in pair.continuations].index(prefix)
            offset += len(pair.continuations)
            query_indices, *key_indices = self._locate_positions(pair, side)
            weights[0, row, query_indices] = 1 / len(query_indices)
            for indices in key_indices:
                weights[1, row, indices] = 1
            starts.append(min(query_indices))
            stops.append(max(query_indices) + 1)
        return TokenWeights(weights, torch.tensor(starts), torch.tensor(stops))

    def run_plan(
        self,
        run_forward: Callable[[ForwardPlan], Readout],
        plan: ForwardPlan,
        row_weights: Float[Tensor, "position row pos"],
        case_indices: Int[Tensor, " row"],
        stops_at_metric: bool,
    ) -> InternalReadout:
        """Call `run_forward` on `plan` with a hook that reads the metric, after all other hooks at its site.

        Args:
            run_forward: Runs a plan on the microbatch.
            plan: The plan of the intervention.
            row_weights: `TokenWeights.weights` for each row of the microbatch.
            case_indices: Each row's case.
            stops_at_metric: Whether to end the pass at the hook. The output tokens must then include the read tokens.
        """
        device = self._runtime.device
        weights = copy_to_device(row_weights, device)
        case_values: list[Tensor] = []

        def read_metric(activation: Tensor, tokens: PackedIndex) -> Tensor:
            values = self._compute_token_values(activation, tokens, weights) * weights[0][tokens.row, tokens.pos]
            zeros = values.new_zeros(int(case_indices[-1]) + 1)
            case_values.append(zeros.index_add(0, copy_to_device(case_indices, device), tokens.pad(values).sum(1)))
            if stops_at_metric:
                raise StopForward
            return activation

        hook_fns = {hook_site: list(functions) for hook_site, functions in plan.hook_fns.items()}
        append_hook(hook_fns, self.hook_site, read_metric)
        plan = replace(
            plan,
            hook_fns=hook_fns,
            start_layer=None if plan.start_layer is None else min(plan.start_layer, self.start_layer),
            skipped_sites=self._update_skipped_sites(plan.skipped_sites, stops_at_metric),
            output_tokens_only=plan.output_tokens_only and stops_at_metric,
            read_only_sites=plan.read_only_sites | {self.hook_site},
        )
        logits = None
        with suppress(StopForward):
            logits = run_forward(plan)
        return InternalReadout(case_values.pop(), logits)

    def _update_skipped_sites(self, skipped_sites: frozenset[HookSite], stops_at_metric: bool) -> frozenset[HookSite]:
        """Return `skipped_sites`, updated so that the sublayer that contains the metric is computed.

        Skipping later attention layers restricts the metric's layer to the output tokens.
        """
        site, layer = self.hook_site
        if stops_at_metric:
            first_layer = layer + (get_host_site(site) != "resid")
            later_layers = range(first_layer, self._runtime.dimensions.n_layers)
            skipped_sites |= {HookSite("head", index) for index in later_layers}
        if site in _ATTENTION_INPUTS:
            return skipped_sites - {HookSite("head", layer)}
        return skipped_sites - {HookSite("mlp", layer)} if site == "neuron" else skipped_sites

    def _compute_token_values(
        self, activation: Tensor, tokens: PackedIndex, weights: Float[Tensor, "position row pos"]
    ) -> Float[Tensor, " token"]:
        """Return the attention to the key tokens, the unit's activation or the projection, for each of `tokens`."""
        site, layer = self.hook_site
        index = self.component.index
        if site == "pattern":
            return (upcast(activation[:, index]) * weights[1][tokens.row]).sum(1)
        if self._direction is None:
            return upcast(activation[:, index])
        vectors = activation[:, index] if activation.ndim == 3 else activation
        width, d_model = vectors.shape[1], self._runtime.dimensions.d_model
        if site == "head" and len(self._direction) == d_model != width:
            projection = self._runtime.output_projections[layer]
            z = activation.to(self._runtime.dtype)
            if projection.couples_heads:
                vectors = projection.project_per_head(z)[:, index]
            else:
                vectors = projection.project_per_head(z[:, index, None], self._unit_index)[:, 0]
        elif len(self._direction) != width:
            alternative = f", or {d_model} for its output in the residual stream" if site == "head" else ""
            raise ValueError(
                f"direction has {len(self._direction)} values, but it must have {width}, the width of "
                f"{self.component.at(None)}{alternative}."
            )
        return upcast(vectors) @ self._direction

    def _list_inputs(self, site: str) -> tuple[str, ...]:
        is_parallel_mlp = site == "mid" and self._runtime.dimensions.parallel
        return ("resid",) if is_parallel_mlp else _DIRECT_INPUTS.get(site, ())

    def _locate_positions(self, pair: EncodedPair, side: Side) -> list[list[int]]:
        """Return the token indices of each of the metric's positions on `side` of `pair`."""
        located = {name: list(pair.locate_position_in_prompt(side, name) or ()) for name in self.metric.positions}
        for name, indices in located.items():
            if not indices:
                valid_names = ", ".join(dict.fromkeys([*pair.positions, "end"]))
                raise ValueError(
                    f"the metric reads the position {name!r}, which has no token. Use one of {valid_names}, or a token "
                    "index."
                )
        return [located[name] for name in self.metric.positions]

    def _check_positions(self, task: Task) -> None:
        """Raise ValueError if a pair lacks one of the metric's positions, or no query can attend to a key."""
        is_causal = False
        for index, pair in enumerate(self._encoded_pairs):
            try:
                query_indices, *key_indices = self._locate_positions(pair, "clean")
            except ValueError as error:
                raise ValueError(f"In {task.describe_origin(index)}: {error}") from None
            is_causal |= all(min(indices) <= max(query_indices) for indices in key_indices)
        if not is_causal:
            query, key = self.metric.positions
            raise ValueError(
                f"The key {key!r} follows the query {query!r} in every prompt, so the attention weight is always 0. "
                "Swap query and key."
            )
