"""Converts activations between TransformerLens's `[batch, pos, ...]` layouts and the packed layout of hook functions.

Under grouped-query attention, a TransformerLens hook cannot give different keys to the query heads of one group. The
batch is therefore replicated once per head in a group: replica i receives the keys and values of each group's i-th
head, and supplies that head's output.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from ...nn.functional import TensorFn, repeat_kv
from ...nn.sequence_batch import PackedIndex
from ...sites import get_site_properties


@dataclass(frozen=True)
class HookAdapter:
    """Applies functions on packed activations to the tensors of one TransformerLens forward pass.

    Attributes:
        tokens: The active tokens, which the functions receive.
        row_count: The number of rows in one replica.
        length: The sequence length of the model's input.
        key_count: The size to which the key axis of scores and patterns is padded.
        replica_count: The number of replicas of the batch.
        n_heads: The number of query heads.
        d_head: The head size, for hooks whose tensor has no head axis.
        transposed_sites: The sites whose four-dimensional tensors have the head axis before the position axis.
    """

    tokens: PackedIndex
    row_count: int
    length: int
    key_count: int
    replica_count: int
    n_heads: int
    d_head: int
    transposed_sites: frozenset[str]

    def apply_packed(self, site: str, function: TensorFn, activation: Tensor) -> Tensor:
        """Apply `function` to the packed form of `activation` at `site`, and restore the original layout."""
        batch_shape = self.replica_count * self.row_count, self.length
        is_transposed = site in self.transposed_sites and activation.ndim == 4
        value = activation.transpose(1, 2) if is_transposed else activation
        shape = value.shape
        if site == "head":
            value = value.reshape(*batch_shape, self.n_heads, -1)
        elif get_site_properties(site).is_attention_input and not is_transposed:
            value = value.reshape(*batch_shape, -1, shape[3] if len(shape) == 4 else self.d_head)
        elif site == "expert" or value.ndim == 2:  # experts and OPT's MLP flatten the batch and position axes
            value = value.unflatten(0, batch_shape)
        value = self._apply_to_replicas(site, function, value.unflatten(0, (self.replica_count, -1))).reshape(shape)
        return value.transpose(1, 2) if is_transposed else value

    def _apply_to_replicas(
        self, site: str, function: TensorFn, replicas: Float[Tensor, "replica row pos ..."]
    ) -> Tensor:
        """Merge `replicas` into one activation, apply `function`, and distribute the result over the replicas."""
        value = replicas[0]
        properties = get_site_properties(site)
        is_grouped = properties.is_shared_by_query_heads
        if is_grouped:
            value = repeat_kv(value, self.n_heads)
        elif (properties.has_key_axis or site == "head") and self.replica_count > 1:
            diagonal = replicas.unflatten(3, (-1, self.replica_count)).diagonal(dim1=0, dim2=4)
            value = rearrange(diagonal, "row pos group d replica -> row pos (group replica) d")
        index = self.tokens.row.to(value.device), self.tokens.pos.to(value.device)
        packed = value[index].to(self.tokens.row.device)
        width = value.shape[-1]
        if properties.has_key_axis:
            packed = F.pad(packed, (0, self.key_count - width))
        value = value.index_put(index, function(packed)[..., :width].to(value))
        if is_grouped:
            # `replica_count` is a common multiple of all layers' group sizes, so it can exceed this layer's.
            by_head = rearrange(value, "row pos (group head) d -> head row pos group d", group=replicas.shape[3])
            return by_head.repeat(self.replica_count // len(by_head), 1, 1, 1, 1)
        return value.expand_as(replicas)
