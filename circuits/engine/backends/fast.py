"""The fast backend: a transformer forward pass that recomputes only the activations that a patch can change.

`_ForwardPass.run_layers` executes a `ForwardPlan` in these steps:

1. Load the base run's residual at `plan.start_layer` for the active tokens. These are the tokens from each row's
   first changed position onwards, packed as `[token, d_model]`.
2. In each layer, project the active tokens to q, k and v, and insert k and v into a copy of the base run's KV cache,
   which supplies the earlier tokens. Then apply attention and the MLP.
3. After computing each activation, apply the plan's hook functions at that hook site. A patch is such a function.
4. From the last attention layer that runs, compute only the output tokens, at which the metric reads logits.
5. Return the final residual as `LazyLogits`, which unembeds only the vocabulary entries that the metric requests.

`_ForwardPass.run_edges` is the equivalent for edge patching, where an `EdgeStream` replaces the residual stream.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from ...components import Component
from ...models.introspection import UnsupportedOperationError
from ...nn.attention import Attention, HeadOutputProjection, LinearAttention, RotaryEmbedding
from ...nn.functional import TensorFn, apply_soft_cap, repeat_kv
from ...nn.low_precision import LowPrecisionCache, to_bfloat16
from ...nn.mlp import MLP, MixtureOfExperts
from ...nn.network import LazyLogits, Network
from ...nn.sequence_batch import PackedIndex, SequenceBatch
from ..edges.streams import EdgeStream, HeadVectors, Resid
from ..forward_plan import CacheView, ForwardPlan, HookSite, InPlaceCacheView, check_hook_sites
from .protocol import BackendCapabilities


class FastBackend:
    """A `Backend` that runs the model's weights through `_ForwardPass`."""

    capabilities = BackendCapabilities(
        resume_sites=("resid", "head", "keys", "values"),
        supports_mixed_lengths=True,
        max_batch_size=None,
        unembeds_all_tokens=False,
        stores_edge_inputs=False,
        kv_replica_count=1,
        can_skip_nodes=True,
        has_exact_edges=True,
    )

    def __init__(self, network: Network) -> None:
        self.network = network

    def run(self, batch: SequenceBatch, plan: ForwardPlan, edges: EdgeStream | None = None) -> LazyLogits:
        check_hook_sites(plan, self.network.dimensions, has_edges=edges is not None)
        forward_pass = _ForwardPass(self.network, batch, plan)
        resid = forward_pass.run_layers() if edges is None else forward_pass.run_edges(edges)
        return LazyLogits(self.network, resid)

    def get_start_index(self, earliest_change: Int[Tensor, "*any"]) -> Int[Tensor, "*any"]:
        return earliest_change

    def convert_output_projections(
        self, projections: Mapping[int, HeadOutputProjection]
    ) -> Mapping[int, HeadOutputProjection]:
        attentions: list[Any] = [block.attention for block in self.network.blocks]
        return {layer: replace(output, projection=attentions[layer].out) for layer, output in projections.items()}

    def allocate_kv_cache(self, ids: Int[Tensor, "row pos"]) -> CacheView:
        # Projecting one placeholder token gives the shape and dtype of each layer's cache entries.
        zero = torch.zeros(1, dtype=torch.long, device=ids.device)
        embedding = self.network.embed_tokens(zero, zero)
        cache = {}
        for layer, block in enumerate(self.network.blocks):
            if isinstance(block.attention, LinearAttention):
                cache[HookSite("keys", layer)] = embedding.new_zeros(*ids.shape, *embedding.shape)
                continue
            v = block.attention.project_qkv("v", embedding)["v"]
            for site in ("keys", "values"):
                cache[HookSite(site, layer)] = v.new_zeros(*ids.shape, *v.shape[1:])
        return InPlaceCacheView(cache, torch.arange(len(ids), device=ids.device))

    def check_sites(self, sites: Collection[str], example: SequenceBatch) -> None:
        """Do nothing, since this backend supports all sites."""

    def check_gradients(self, example: SequenceBatch) -> None:
        """Do nothing, since this backend is always differentiable."""

    def to_bfloat16(self, cache: LowPrecisionCache) -> FastBackend | None:
        network = to_bfloat16(self.network, cache)
        return None if network is None else FastBackend(network)

    def get_network(self) -> Network:
        return self.network


@dataclass
class _ForwardPass:
    """The state of one execution of `plan` on `batch`."""

    network: Network
    batch: SequenceBatch
    plan: ForwardPlan
    _rotations: dict[tuple[RotaryEmbedding, bool], TensorFn] = field(default_factory=dict)
    # The inputs and projections of the layers whose keys and values later layers reuse, as in Gemma 4.
    _shared_kv_inputs: dict[int, Tensor] = field(default_factory=dict)
    _shared_kv: dict[int, dict[str, Tensor]] = field(default_factory=dict)

    def run_layers(self) -> Float[Tensor, "output d_model"]:
        """Run the blocks from `plan.start_layer`, and return the final residual of the output tokens."""
        plan = self.plan
        blocks = self.network.blocks
        layers = range(plan.start_layer or 0, len(blocks))
        # Only attention moves information between tokens, so after it only the output tokens can affect the metric.
        last_attention_layer = max(
            (layer for layer in layers if HookSite("head", layer) not in plan.skipped_sites), default=layers.start
        )
        tokens = self.batch.active_tokens
        resid = self._load_input()
        for layer in layers:
            block = blocks[layer]
            resid = kv_resid = plan.apply_hooks(HookSite("resid", layer), resid, tokens)
            if layer in self.network.key_value_layers:
                self._shared_kv_inputs[layer] = kv_resid
            if layer == last_attention_layer and plan.output_tokens_only:
                tokens = self.batch.output_tokens
                resid = resid.index_select(0, self.batch.output_indices)
            resid_mid = resid + self._run_attention(block.attention, layer, resid, kv_resid, tokens)
            if block.mlp is None:
                resid = resid_mid
            else:
                mlp_input = resid if self.network.is_parallel else resid_mid
                resid = resid_mid + self._run_mlp(block.mlp, layer, mlp_input, tokens)
                resid = self._apply_embedding_and_scale(layer, resid, tokens)
        resid = plan.apply_hooks(HookSite("resid", len(blocks)), resid, tokens)
        return resid.index_select(0, self.batch.output_indices) if tokens is self.batch.active_tokens else resid

    def run_edges(self, edges: EdgeStream) -> Float[Tensor, "output d_model"]:
        """Run the nodes that `edges` selects, each on a separate input, and return the output tokens' residual."""
        if self.network.key_value_layers:
            raise UnsupportedOperationError(
                'Later layers reuse the keys and values of earlier ones, so there are no edges. Use level="node".'
            )
        tokens = self.batch.active_tokens
        edges.write_embeddings(self.plan.apply_hooks(HookSite("resid", 0), self._load_input(), tokens))
        for layer, block in enumerate(self.network.blocks):
            attention = block.attention
            if isinstance(attention, LinearAttention):
                if edges.is_computed(node := Component("attn", layer)):
                    output = self._run_linear_attention(attention, layer, edges.read_input(node), tokens)
                    edges.write_output(node, attention.post_norm(output))
            elif len(edges.get_computed_heads(layer)):
                z = self._compute_z_from_edges(attention, layer, edges)
                edges.write_head_outputs(layer, self.plan.apply_hooks(HookSite("head", layer), z, tokens))
            if block.mlp is not None and edges.is_computed(node := Component("mlp", layer)):
                edges.write_output(node, self._run_mlp(block.mlp, layer, edges.read_input(node), tokens))
        return edges.read_input(Component("logits")).index_select(0, self.batch.output_indices)

    def _load_input(self) -> Resid:
        """Return the cached residual at `plan.start_layer` for the active tokens, or their embeddings if it is None."""
        tokens = self.batch.active_tokens
        if self.plan.start_layer is None:
            return self.network.embed_tokens(self.batch.active_ids, tokens.pos)
        return self.plan.get_cached_activation(HookSite("resid", self.plan.start_layer), tokens)

    def _run_attention(
        self, attention: Attention | LinearAttention, layer: int, resid: Tensor, kv_resid: Tensor, queries: PackedIndex
    ) -> Float[Tensor, "query d_model"]:
        """Return the attention output for `queries`, whose residual is `resid`. `kv_resid` covers all active tokens."""
        if isinstance(attention, LinearAttention):
            kv_resid = self.plan.apply_hooks(HookSite("attn_input", layer), kv_resid, self.batch.active_tokens)
            output = self._run_linear_attention(attention, layer, kv_resid, queries)
        else:
            z = self._compute_z(attention, layer, resid, kv_resid, queries)
            output = attention.out(self.plan.apply_hooks(HookSite("head", layer), z, queries).flatten(1))
        output = attention.post_norm(self.plan.apply_hooks(HookSite("attn_unnormed", layer), output, queries))
        return self.plan.apply_hooks(HookSite("attn", layer), output, queries)

    def _run_mlp(self, mlp: MLP | MixtureOfExperts, layer: int, resid: Resid, tokens: PackedIndex) -> Resid:
        """Return the MLP output for `tokens`, whose residual is `resid`."""
        plan = self.plan
        output_site = HookSite("mlp", layer)
        if output_site in plan.skipped_sites:
            output = plan.get_cached_activation(output_site, tokens)
        else:
            resid = plan.apply_hooks(HookSite("mlp_input", layer), resid, tokens)
            inner_site = HookSite(mlp.inner_site, layer)
            inner_hook = partial(plan.apply_hooks, inner_site, tokens=tokens) if inner_site in plan.hook_fns else None
            output = mlp(resid, inner_hook, partial(plan.apply_hooks, HookSite("mlp_unnormed", layer), tokens=tokens))
        return plan.apply_hooks(output_site, output, tokens)

    def _compute_z(
        self,
        attention: Attention,
        layer: int,
        resid: Float[Tensor, "query d_model"],
        kv_resid: Float[Tensor, "key d_model"],
        queries: PackedIndex,
    ) -> Float[Tensor, "query head d_head"]:
        """Return the head outputs z for `queries`, projecting q from `resid`, and k and v from `kv_resid`."""
        plan = self.plan
        active_tokens = self.batch.active_tokens
        is_skipped = HookSite("head", layer) in plan.skipped_sites
        # Path patching records q, k or v through a hook, so a hooked projection runs even if z is read from the cache.
        sites = "".join(site for site in "qkv" if not is_skipped or HookSite(site, layer) in plan.hook_fns)
        if attention.key_value_layer is not None:
            qkv = attention.project_qkv(sites.strip("kv"), resid)
            qkv |= {site: self._get_shared_kv(attention.key_value_layer)[site] for site in sites.strip("q")}
        elif queries is active_tokens:
            qkv = attention.project_qkv(sites, resid)
        else:
            qkv = attention.project_qkv(sites.strip("kv"), resid) | attention.project_qkv(sites.strip("q"), kv_resid)
        head_inputs = {}
        for site in qkv:
            tokens, site_resid = (queries, resid) if site == "q" else (active_tokens, kv_resid)
            if (hook_site := HookSite(f"{site}_input", layer)) in plan.hook_fns:
                inputs = plan.apply_hooks(hook_site, site_resid[:, None].expand(-1, self._n_heads, -1), tokens)
                head_inputs[site] = attention.norm(inputs)
                qkv[site] = attention.project_per_head(site, head_inputs[site], self._all_heads, self._n_heads)
            if (hook_site := HookSite(site, layer)) in plan.hook_fns:
                qkv[site] = plan.apply_hooks(hook_site, repeat_kv(qkv[site], self._n_heads), tokens)
        if is_skipped:
            return plan.get_cached_activation(HookSite("head", layer), queries)
        z = self._compute_attention(attention, layer, qkv["q"], qkv["k"], qkv["v"], queries)
        if attention.output_gate is None:
            return z
        if "q" in head_inputs:
            return self._gate_per_head(attention, z, head_inputs["q"], self._all_heads)
        return z * attention.output_gate(attention.norm(resid)).view_as(z).sigmoid()

    def _compute_z_from_edges(self, attention: Attention, layer: int, edges: EdgeStream) -> HeadVectors:
        """Return z for the heads that `edges` selects."""
        tokens = self.batch.active_tokens
        if (qkv := edges.project_qkv(layer, attention)) is not None:
            q, k, v = map(attention.apply_qkv_norm, "qkv", qkv.unbind(1), strict=True)
            return self._compute_attention(attention, layer, q, k, v, tokens)
        heads = edges.get_computed_heads(layer)
        inputs = attention.norm(edges.read_head_inputs(layer)).unbind(1)
        q, k, v = (
            attention.project_per_head(site, x, heads, self._n_heads) for site, x in zip("qkv", inputs, strict=True)
        )
        z = self._compute_attention(attention, layer, q, k, v, tokens, heads)
        return self._gate_per_head(attention, z, inputs[0], heads)

    def _gate_per_head(self, attention: Attention, z: HeadVectors, query_inputs: Tensor, heads: Tensor) -> HeadVectors:
        """Apply any output gate to the outputs `z` of `heads`. It reads the same normalised input as the query."""
        gate = attention.output_gate
        if gate is None:
            return z
        return z * gate.project_per_head(query_inputs, heads, self._n_heads, attention.d_head).sigmoid()

    def _compute_attention(
        self,
        attention: Attention,
        layer: int,
        q: Float[Tensor, "query head d_head"],
        k: Float[Tensor, "key _ d_head"],
        v: Float[Tensor, "key _ d_head"],
        queries: PackedIndex,
        heads: Int[Tensor, " head"] | None = None,
    ) -> Float[Tensor, "query head d_head"]:
        """Compute scaled dot-product attention over the KV cache. `heads` indexes `q`, and None means all heads."""
        if attention.clip_qkv is not None:
            q, k, v = (x.clamp(-attention.clip_qkv, attention.clip_qkv) for x in (q, k, v))
        q = self._apply_rotary(attention, q, queries)
        k = self._apply_rotary(attention, k, self.batch.active_tokens)
        k = self._update_kv_cache(HookSite("keys", layer), k, heads)
        v = self._update_kv_cache(HookSite("values", layer), v, heads)
        mask = self.batch.get_attention_mask(queries, attention.sliding_window)
        q = queries.pad(q).transpose(1, 2)
        is_hooked = HookSite("scores", layer) in self.plan.hook_fns or HookSite("pattern", layer) in self.plan.hook_fns
        if is_hooked or attention.gate is not None or attention.soft_cap is not None or attention.sinks is not None:
            # The fused kernel neither exposes nor modifies the scores, so they are materialised here.
            k, v = (repeat_kv(x, q.shape[1]).transpose(1, 2) for x in (k, v))
            scores = apply_soft_cap(q @ k.mT * attention.scale, attention.soft_cap).masked_fill(~mask, -torch.inf)
            scores = self._apply_pattern_hooks(HookSite("scores", layer), scores, queries)
            pattern = attention.compute_pattern(scores, heads)
            if attention.gate is not None:
                pattern = attention.gate(scores, pattern, heads)
            z = self._apply_pattern_hooks(HookSite("pattern", layer), pattern.to(v.dtype), queries) @ v
        else:
            n_kv_heads = max(k.shape[2], v.shape[2])  # a hook on k or v expands that tensor to one per query head
            key_count = int(self.batch.lengths.max())  # a generation cache also has entries for future tokens
            k, v = (repeat_kv(x[:, :key_count], n_kv_heads).transpose(1, 2) for x in (k, v))
            mask = mask[..., :key_count]
            z = F.scaled_dot_product_attention(q, k, v, mask, scale=attention.scale, enable_gqa=n_kv_heads < q.shape[1])
        return queries.pack(z.transpose(1, 2))

    def _update_kv_cache(
        self, hook_site: HookSite, entries: HeadVectors, heads: Tensor | None
    ) -> Float[Tensor, "row pos _ d_head"]:
        """Return the base run's keys or values at `hook_site`, with the active tokens' replaced by `entries`."""
        tokens = self.batch.active_tokens
        entries = self.plan.apply_hooks(hook_site, entries, tokens)
        if self.plan.base_cache is None:
            if tokens.padded_pos.shape == self.batch.ids.shape:
                return tokens.pad(entries)
            return self._scatter_active(entries, entries.new_zeros(*self.batch.ids.shape, *entries.shape[1:]))
        cached = self.plan.base_cache.gather_rows(hook_site)
        if heads is not None:
            group_size = self._n_heads // cached.shape[2]
            return self._scatter_active(entries, cached.index_select(2, heads // group_size))
        n_kv_heads = max(cached.shape[2], entries.shape[1])
        return self._scatter_active(repeat_kv(entries, n_kv_heads), repeat_kv(cached, n_kv_heads))

    def _scatter_active(self, entries: HeadVectors, cache: Tensor) -> Float[Tensor, "row pos head d_head"]:
        """Write the packed `entries` into `cache` in place, at the active tokens."""
        return cache.flatten(0, 1).index_copy_(0, self._active_cache_indices, entries).view_as(cache)

    def _apply_pattern_hooks(
        self, hook_site: HookSite, pattern: Float[Tensor, "row head query key"], queries: PackedIndex
    ) -> Float[Tensor, "row head query key"]:
        """Apply the hook functions at `hook_site` to `pattern`, which they receive packed as `[token, head, key]`."""
        if hook_site not in self.plan.hook_fns:
            return pattern
        packed = self.plan.apply_hooks(hook_site, queries.pack(pattern.transpose(1, 2)), queries)
        return queries.pad(packed).transpose(1, 2)

    def _apply_rotary(self, attention: Attention, x: HeadVectors, tokens: PackedIndex) -> HeadVectors:
        """Apply RoPE to `x` at `tokens`. Layers with the same rotary embedding share the cosine and sine lookup."""
        if attention.rotary is None:
            return x
        key = attention.rotary, tokens is self.batch.active_tokens  # the alternative is `output_tokens`
        if key not in self._rotations:
            self._rotations[key] = attention.rotary.build_rotation(tokens.pos, self.batch.ids.shape[1])
        return self._rotations[key](x)

    def _run_linear_attention(
        self, attention: LinearAttention, layer: int, kv_resid: Float[Tensor, "key d_model"], queries: PackedIndex
    ) -> Float[Tensor, "query d_model"]:
        """Run `attention` on complete sequences, reading earlier tokens' inputs from the `keys` cache of `layer`."""
        inputs = self._update_kv_cache(HookSite("keys", layer), attention.norm(kv_resid)[:, None], None)
        return attention(inputs[:, :, 0])[queries.row, queries.pos]

    def _get_shared_kv(self, layer: int) -> dict[str, Tensor]:
        """Return the keys and values of `layer` for a later layer to reuse, without the k and v hooks of `layer`."""
        if layer not in self._shared_kv:
            if layer not in self._shared_kv_inputs:  # `plan.start_layer` is after `layer`
                hook_site = HookSite("resid", layer)
                tokens = self.batch.active_tokens
                resid = self.plan.get_cached_activation(hook_site, tokens)
                self._shared_kv_inputs[layer] = self.plan.apply_hooks(hook_site, resid, tokens)
            attention: Any = self.network.blocks[layer].attention
            self._shared_kv[layer] = attention.project_qkv("kv", self._shared_kv_inputs[layer])
        return self._shared_kv[layer]

    def _apply_embedding_and_scale(self, layer: int, resid: Resid, tokens: PackedIndex) -> Resid:
        """Add the per-layer embedding to `resid` and apply the block's output scale, if the block has them."""
        block = self.network.blocks[layer]
        if block.embedding_branch is not None:
            embedding = self._layer_embeddings[:, layer]
            if tokens is not self.batch.active_tokens:
                embedding = embedding.index_select(0, self.batch.output_indices)
            resid = resid + block.embedding_branch(resid, embedding)
        return resid if block.output_scale is None else resid * block.output_scale.to(resid)

    @cached_property
    def _layer_embeddings(self) -> Float[Tensor, "token layer d"]:
        """The active tokens' per-layer embeddings. They depend only on the token ids, so hooks do not affect them."""
        assert self.network.layer_embeddings is not None
        ids = self.batch.active_ids
        return self.network.layer_embeddings(ids, self.network.embed_tokens(ids, self.batch.active_tokens.pos))

    @cached_property
    def _active_cache_indices(self) -> Int[Tensor, " token"]:
        """Each active token's index in a flattened `[row, pos]` cache."""
        return self.batch.active_tokens.row * self.batch.ids.shape[1] + self.batch.active_tokens.pos

    @cached_property
    def _all_heads(self) -> Int[Tensor, " head"]:
        return torch.arange(self._n_heads, device=self.batch.device)

    @property
    def _n_heads(self) -> int:
        return self.network.dimensions.n_heads
