"""Defines the interface between the engine and a backend."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Int
from torch import Tensor

from ...metrics.model_output import Readout
from ...nn.attention import HeadOutputProjection
from ...nn.low_precision import LowPrecisionCache
from ...nn.network import Network
from ...nn.sequence_batch import SequenceBatch
from ..edges.streams import EdgeStream
from ..forward_plan import CacheView, ForwardPlan


@dataclass(frozen=True)
class BackendCapabilities:
    """The properties of a backend that determine batching and memory estimates.

    Attributes:
        resume_sites: The sites that a base run must cache in each layer for a forward pass to resume from it.
        supports_mixed_lengths: Whether prompts of different lengths may share a forward pass.
        max_batch_size: The limit on prompts per forward pass, if a prompt's output depends on the rest of the batch.
        unembeds_all_tokens: Whether logits are computed for all tokens, rather than the output tokens only.
        stores_edge_inputs: Whether each head's input is stored for the backward pass.
        kv_replica_count: The replicas of each row that are needed to patch grouped keys and values per query head.
        can_skip_nodes: Whether edge patching can omit nodes, and tokens within a node.
        has_exact_edges: Whether the edge decomposition is exact by construction, so that it needs no validation.
    """

    resume_sites: tuple[str, ...]
    supports_mixed_lengths: bool
    max_batch_size: int | None
    unembeds_all_tokens: bool
    stores_edge_inputs: bool
    kv_replica_count: int
    can_skip_nodes: bool
    has_exact_edges: bool


class Backend(Protocol):
    """Executes forward passes on one model."""

    capabilities: BackendCapabilities

    def run(self, batch: SequenceBatch, plan: ForwardPlan, edges: EdgeStream | None = None) -> Readout:
        """Run `plan` on `batch` and return the output tokens' logits. Raise if a hook function cannot be applied.

        If `edges` is set, it supplies each node's input in place of the residual stream.
        """
        ...

    def get_start_index(self, earliest_change: Int[Tensor, "*any"]) -> Int[Tensor, "*any"]:
        """Return the first layer or position to compute, given the first modified one, `earliest_change`."""
        ...

    def convert_output_projections(
        self, projections: Mapping[int, HeadOutputProjection]
    ) -> Mapping[int, HeadOutputProjection]:
        """Return the per-layer `projections` with matmuls in this backend's precision."""
        ...

    def allocate_kv_cache(self, ids: Int[Tensor, "row pos"]) -> CacheView | None:
        """Return an empty KV cache for generation with the shape of `ids`, or None if the backend has no KV cache."""
        ...

    def check_sites(self, sites: Collection[str], example: SequenceBatch) -> None:
        """Raise `UnsupportedOperationError` if a hook function at one of `sites` would have no effect on `example`."""
        ...

    def check_gradients(self, example: SequenceBatch) -> None:
        """Raise `UnsupportedOperationError` if no gradient flows through the model on `example`."""
        ...

    def to_bfloat16(self, cache: LowPrecisionCache) -> Backend | None:
        """Return a backend with bfloat16 matmuls whose weights are stored in `cache`, or None if there is none."""
        ...

    def get_network(self) -> Network:
        """Return the model as a `Network`, or raise `FastPathUnavailableError` if it is unavailable."""
        ...
