"""The hook backend: executes a `ForwardPlan` through TransformerLens hooks, for models that the fast backend rejects.

1. Map each hook site to a TransformerLens hook name, and wrap its hook functions in a `HookAdapter`.
2. Register the hooks, call the model on complete sequences, and remove the hooks.
3. Raise an error if a hook was never called, and otherwise return the output tokens' logits.
"""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor

from ...components import Component
from ...model_dimensions import ModelDimensions, get_experts, get_mixer_name, get_mlp_name
from ...models.conversion import build_config_scale, find_key_value_layer, has_cross_head_norms
from ...models.introspection import (
    FastPathUnavailableError,
    UnsupportedOperationError,
    freeze_parameters,
    is_bridge,
    is_quantised,
    unwrap_component,
    use_eval_mode,
)
from ...nn.attention import HeadOutputProjection
from ...nn.functional import TensorFn, identity, upcast
from ...nn.low_precision import LowPrecisionCache
from ...nn.mlp import run_experts_with_hook
from ...nn.network import Network
from ...nn.norm import Scale
from ...nn.sequence_batch import SequenceBatch
from ...sites import get_site_properties
from ..edges.streams import EdgeStream
from ..forward_plan import READER_INPUT_SITES, ForwardPlan, HookSite, check_hook_sites
from .hook_adapter import HookAdapter
from .protocol import BackendCapabilities

HOOK_NAMES = {
    "resid": "hook_resid_pre",
    "q_input": "hook_q_input",
    "k_input": "hook_k_input",
    "v_input": "hook_v_input",
    "mlp_input": "hook_mlp_in",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "head": "attn.hook_z",
    "attn": "hook_attn_out",
    "expert": "mlp.experts",
    "mlp": "hook_mlp_out",
}
MAX_EAGER_LOGITS = 2**27  # a forward pass with more logits defers the unembedding until a metric requests them
NamedHooks = list[tuple[str, TensorFn]]


@dataclass(frozen=True)
class HookLogits:
    """A `Readout` whose logits are `unembed(states)`. By default, `states` are the logits."""

    states: Float[Tensor, "output _"]
    vocabulary_size: int
    unembed: TensorFn = identity

    def __len__(self) -> int:
        return len(self.states)

    @property
    def logits(self) -> Float[Tensor, "output vocab"]:
        return upcast(self.unembed(self.states)).to(self.states.device)

    def select(self, output_indices: Int[Tensor, " selected"] | slice) -> HookLogits:
        return HookLogits(self.states[output_indices], self.vocabulary_size, self.unembed)

    def gather_logits(self, output_indices: Int[Tensor, "*any"], ids: Int[Tensor, "*any"]) -> Float[Tensor, "*any"]:
        return self.logits[output_indices, ids]


class HookBackend:
    """A `Backend` that runs all tokens through all layers, so it uses only the hook functions of a plan."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.dimensions = ModelDimensions.from_model(model)
        self._hook_points = model.hook_dict
        self._verified_sites: set[str] = set()
        head_layers = self.dimensions.get_layers_with_site("head")
        blocks = [model.blocks[layer] for layer in head_layers]
        self._has_latent_kv = any(hasattr(unwrap_component(block.attn), "kv_a_proj_with_mqa") for block in blocks)
        self._has_qk_norm = any(getattr(block.attn, "q_norm", None) is not None for block in blocks)
        # Gemma 4's bridge calls Hugging Face's attention, so q, k and v are hooked at the outputs of their norms.
        self._has_v_norm = any("v_norm" in block.attn._modules for block in blocks)
        self._shared_kv_layers: set[int] = set()
        for layer in head_layers:
            if (source_layer := find_key_value_layer(model, layer)) is not None:
                self._shared_kv_layers |= {layer, source_layer}
        self._supports_edges = not (
            self.dimensions.linear_layers or any(has_cross_head_norms(model, block) for block in blocks)
        )
        self._transposed_sites = frozenset({"scores", "pattern"})
        if self._has_latent_kv:
            self._transposed_sites |= {"q", "k", "v"}
        elif self._has_qk_norm and is_bridge(model) and not self._has_v_norm:
            self._transposed_sites |= {"q", "k"}
        self.capabilities = BackendCapabilities(
            resume_sites=(),
            supports_mixed_lengths=False,  # padding would be visible to user hooks and to length-dependent RoPE
            max_batch_size=1 if is_quantised(model) else None,  # 8-bit matmuls compute their scale over the batch
            unembeds_all_tokens=True,
            stores_edge_inputs=True,
            kv_replica_count=1 if self._has_latent_kv else _compute_group_size(model.cfg, blocks),
            can_skip_nodes=False,
            has_exact_edges=False,
        )

    def run(self, batch: SequenceBatch, plan: ForwardPlan, edges: EdgeStream | None = None) -> HookLogits:
        check_hook_sites(plan, self.dimensions, has_edges=edges is not None)
        needs_input_hooks = edges is not None or any(site in READER_INPUT_SITES for site, _ in plan.hook_fns)
        if needs_input_hooks and not self._supports_edges:
            raise UnsupportedOperationError(
                "This family's edges need the fast path, since hooks cannot give each head a separate input. "
                'Remove any user hooks, replaced code or quantisation, or use level="node".'
            )
        needs_per_head_kv = edges is not None or any(
            get_site_properties(site).is_shared_by_query_heads for site, _ in plan.hook_fns
        )
        adapter = self._build_adapter(batch, self.capabilities.kv_replica_count if needs_per_head_kv else 1)
        ids = batch.ids[:, : adapter.length].to(batch.device)
        ids = repeat(ids, "row pos -> (replica row) pos", replica=adapter.replica_count)
        vocabulary_size = self.model.cfg.d_vocab
        with use_eval_mode(self.model), freeze_parameters(self.model), ExitStack() as stack:
            is_deferred = ids.numel() * vocabulary_size > MAX_EAGER_LOGITS and self._can_defer_unembedding(ids[:1])
            hooks = self._build_plan_hooks(plan, adapter)
            if needs_input_hooks:
                stack.enter_context(_enable_input_hooks(self.model))
            if edges is not None:
                hooks += self._build_edge_hooks(edges, adapter)
            uncalled_names = {name for name, _ in hooks}
            for name, function in hooks:
                stack.callback(self._register_hook(name, function, uncalled_names))
            states = self._run_to_unembedding(ids)[0] if is_deferred else self.model(ids)
        if uncalled_names:
            raise UnsupportedOperationError(
                f"The model never called its hook {min(uncalled_names)}, so that site cannot be used on it."
            )
        tokens = batch.output_tokens
        states = states[tokens.row.to(states.device), tokens.pos.to(states.device)].to(batch.device)
        if is_deferred:
            return HookLogits(states, vocabulary_size, self._apply_unembedding)
        return HookLogits(states, states.shape[1])

    def get_start_index(self, earliest_change: Int[Tensor, "*any"]) -> Int[Tensor, "*any"]:
        return torch.zeros_like(earliest_change)

    def convert_output_projections(
        self, projections: Mapping[int, HeadOutputProjection]
    ) -> Mapping[int, HeadOutputProjection]:
        return projections

    def allocate_kv_cache(self, ids: Int[Tensor, "row pos"]) -> None:
        return None

    @torch.no_grad()
    def check_sites(self, sites: Collection[str], example: SequenceBatch) -> None:
        """Raise if the hook of one of `sites` is missing, is never called, or has its return value ignored."""
        for site in sorted(set(sites) - self._verified_sites):
            layer = next(iter(self.dimensions.get_layers_with_site(site)), 0)
            nan_plan = ForwardPlan({HookSite(site, layer): [lambda value, _: torch.full_like(value, torch.nan)]})
            if self.run(example, nan_plan).logits.equal(self.run(example, ForwardPlan()).logits):
                raise UnsupportedOperationError(
                    f"The model ignores edits at its {site} hook, so that site cannot be used on it."
                )
            self._verified_sites.add(site)

    @torch.enable_grad()
    def check_gradients(self, example: SequenceBatch) -> None:
        """Raise if the model's quantised matmuls have no backward pass, which would make all attributions 0."""
        if not is_quantised(self.model):
            return
        scale = torch.ones((), device=example.device, requires_grad=True)
        hook_site = HookSite("head", self.dimensions.get_layers_with_site("head")[0])
        loss = self.run(example, ForwardPlan({hook_site: [lambda z, _: z * scale]})).logits.square().sum()
        if not loss.requires_grad or not torch.autograd.grad(loss, scale, materialize_grads=True)[0]:
            raise UnsupportedOperationError(
                "No gradient flows through this model's quantised weights on this device. "
                "Use exact patching, or load the model in bfloat16."
            )

    def to_bfloat16(self, cache: LowPrecisionCache) -> None:
        return None

    def get_network(self) -> Network:
        raise FastPathUnavailableError("the model runs through hooks")

    def get_hook_name(self, hook_site: HookSite) -> str:
        """Return the name of the TransformerLens hook point or submodule whose output is `hook_site`."""
        site, layer = hook_site
        if layer == self.model.cfg.n_layers:
            return f"blocks.{layer - 1}.hook_resid_post"
        block = self.model.blocks[layer]
        if self._is_linear_attention_output(hook_site):
            return f"blocks.{layer}.{get_mixer_name(block)}.hook_out"
        if site == "neuron":
            return f"blocks.{layer}.{get_mlp_name(block)}.hook_post"
        if site in ("attn_unnormed", "mlp_unnormed"):
            module_name = get_mixer_name(block) if site == "attn_unnormed" else get_mlp_name(block)
            return f"blocks.{layer}.{module_name}{'.hook_out' if is_bridge(self.model) else ''}"
        properties = get_site_properties(site)
        if properties.is_shared_by_query_heads and layer in self._shared_kv_layers:
            raise UnsupportedOperationError(
                f"Layer {layer} shares its keys and values with other layers, so its {site} needs the fast path. "
                "Remove any user hooks, replaced code or quantisation, or select other layers."
            )
        if properties.is_attention_input and self._has_v_norm:
            return f"blocks.{layer}.attn.{site}_norm"
        if site in ("q", "k") and self._has_qk_norm:
            norm_output = f"hook_{site}_normed" if is_bridge(self.model) else f"{site}_norm"
            return f"blocks.{layer}.attn.{norm_output}"
        if site not in HOOK_NAMES:
            raise UnsupportedOperationError(f"TransformerLens has no hook for site {site!r}, so it cannot be edited.")
        return f"blocks.{layer}.{HOOK_NAMES[site]}"

    def _is_linear_attention_output(self, hook_site: HookSite) -> bool:
        return hook_site.site == "attn" and hook_site.layer in self.dimensions.linear_layers

    def _build_adapter(self, batch: SequenceBatch, replica_count: int) -> HookAdapter:
        return HookAdapter(
            tokens=batch.active_tokens,
            row_count=len(batch.ids),
            length=int(batch.lengths.max()),
            key_count=batch.ids.shape[1],
            replica_count=replica_count,
            n_heads=self.model.cfg.n_heads,
            d_head=self.model.cfg.d_head,
            transposed_sites=self._transposed_sites,
        )

    def _build_plan_hooks(self, plan: ForwardPlan, adapter: HookAdapter) -> NamedHooks:
        """Return a TransformerLens hook name and function for each hook site of `plan`."""

        def apply_hooks(hook_site: HookSite, activation: Tensor) -> Tensor:
            function = partial(plan.apply_hooks, hook_site, tokens=adapter.tokens)
            if self._is_linear_attention_output(hook_site):  # its hook point precedes the residual multiplier
                scale = build_config_scale(self.model, "residual_multiplier")
                if isinstance(scale, Scale) and scale.factor != 1:
                    return adapter.apply_packed(hook_site.site, function, scale(activation)) / scale.factor
            return adapter.apply_packed(hook_site.site, function, activation)

        hook_sites = list(plan.hook_fns)
        if adapter.replica_count > 1:  # the hook on z selects each head's output from that head's replica
            hook_sites += [HookSite("head", layer) for layer in self.dimensions.get_layers_with_site("head")]
        return [
            (self.get_hook_name(hook_site), partial(apply_hooks, hook_site)) for hook_site in dict.fromkeys(hook_sites)
        ]

    def _build_edge_hooks(self, edges: EdgeStream, adapter: HookAdapter) -> NamedHooks:
        """Return hooks that write each node's output to `edges`, and read each node's input from `edges`."""
        hooks: NamedHooks = []
        head_inputs: dict[int, Tensor] = {}

        def add_hook(layer: int, name: str, site: str, function: TensorFn) -> None:
            hooks.append((f"blocks.{layer}.{name}", partial(adapter.apply_packed, site, function)))

        def record_output(write: Callable[[Tensor], None], output: Tensor) -> Tensor:
            write(output)
            return output

        def read_head_input(layer: int, qkv_index: int, _: Tensor) -> Tensor:
            if layer not in head_inputs:
                head_inputs[layer] = edges.read_head_inputs(layer)
            return head_inputs[layer][:, qkv_index]

        def read_input(node: Component, _: Tensor) -> Tensor:
            return edges.read_input(node)

        cfg = self.model.cfg
        add_hook(0, "hook_resid_pre", "resid", partial(record_output, edges.write_embeddings))
        for layer in range(cfg.n_layers):
            for qkv_index, site in enumerate("qkv"):
                add_hook(layer, f"hook_{site}_input", f"{site}_input", partial(read_head_input, layer, qkv_index))
            add_hook(layer, "attn.hook_z", "head", partial(record_output, partial(edges.write_head_outputs, layer)))
            if not cfg.attn_only:
                mlp = Component("mlp", layer)
                add_hook(layer, "hook_mlp_in", "resid", partial(read_input, mlp))
                add_hook(layer, "hook_mlp_out", "mlp", partial(record_output, partial(edges.write_output, mlp)))
        add_hook(cfg.n_layers - 1, "hook_resid_post", "resid", partial(read_input, Component("logits")))
        return hooks

    def _register_hook(self, name: str, function: TensorFn, uncalled_names: set[str]) -> Callable[[], None]:
        """Register `function` at `name` after the user's hooks, and return a callback that removes it.

        When the hook is called, it removes `name` from `uncalled_names`.
        """
        thread_id = threading.get_ident()

        def run_hook(value: Tensor, hook: Any = None) -> Tensor:
            if threading.get_ident() != thread_id:  # another thread is calling the same model
                return value
            uncalled_names.discard(name)
            return function(value)

        def run_expert_hook(experts: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], _: Tensor) -> Tensor:
            return run_experts_with_hook(experts, run_hook, *args, *kwargs.values())

        if name.endswith(".experts"):
            experts = get_experts(self.model.blocks[int(name.split(".")[1])])
            if isinstance(experts, torch.nn.ModuleList):
                raise UnsupportedOperationError(
                    'This model\'s experts can be patched only through circuits.load_model. Use site="mlp".'
                )
            return experts.register_forward_hook(run_expert_hook, with_kwargs=True).remove
        if name.endswith(("_norm", ".attn", ".mlp")):
            return self.model.get_submodule(name).register_forward_hook(lambda _, __, value: run_hook(value)).remove
        if name not in self._hook_points:
            raise UnsupportedOperationError(f"The model has no hook {name}, so that site cannot be used on it.")
        hook_point = self._hook_points[name]
        hook_point.add_hook(run_hook)
        return partial(_remove_hook, hook_point, hook_point.fwd_hooks[-1])

    def _run_to_unembedding(
        self, ids: Int[Tensor, "row pos"]
    ) -> tuple[Float[Tensor, "row pos d_model"], Float[Tensor, "1 pos vocab"]]:
        """Run the model on `ids`, and return the unembedding's input for all rows and the first row's logits."""
        hidden_states = []

        def record_and_truncate(_: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            hidden_states.append(inputs[0])
            return inputs[0][:1]

        with self.model.unembed.register_forward_pre_hook(record_and_truncate):
            logits = self.model(ids)
        return hidden_states[0], logits

    def _apply_unembedding(self, states: Float[Tensor, "output d_model"]) -> Float[Tensor, "output vocab"]:
        return self.model.unembed(states[None])[0]

    @torch.no_grad()
    def _can_defer_unembedding(self, ids: Int[Tensor, "1 pos"]) -> bool:
        """Return whether the logits equal the unembedding's output, with no scale or soft cap after it."""
        states, logits = self._run_to_unembedding(ids[:, :2])
        return torch.allclose(self._apply_unembedding(states[0]).to(logits), logits[0], atol=1e-5)


def _compute_group_size(cfg: Any, blocks: list[Any]) -> int:
    """Return the least common multiple, over `blocks`, of the number of query heads per key-value head."""
    n_kv_heads = None if getattr(cfg, "ungroup_grouped_query_attention", False) else cfg.n_key_value_heads
    if not n_kv_heads:
        return 1
    group_sizes = [vars(unwrap_component(block.attn)).get("num_key_value_groups", 1) for block in blocks]
    return math.lcm(cfg.n_heads // n_kv_heads, *group_sizes)


def _remove_hook(hook_point: Any, handle: Any) -> None:
    """Remove the hook with `handle` from the TransformerLens `hook_point`, and preserve its other hooks."""
    handle.hook.remove()
    hook_point.fwd_hooks[:] = [other for other in hook_point.fwd_hooks if other is not handle]


@contextmanager
def _enable_input_hooks(model: Any) -> Iterator[None]:
    """Enable the hook points of `model` at each head's and MLP's input, and restore its config flags on exit."""
    flags = {"use_attn_in": False, "use_split_qkv_input": True, "use_hook_mlp_in": not model.cfg.attn_only}
    original_flags = {flag: getattr(model.cfg, flag) for flag in reversed(flags)}

    def set_flags(values: dict[str, bool]) -> None:
        for flag, value in values.items():
            if getattr(model.cfg, flag) != value:
                getattr(model, f"set_{flag}")(value)

    try:
        try:
            set_flags(flags)
        except NotImplementedError as error:
            raise UnsupportedOperationError(
                f"Edges need each head's own input, which this model does not expose: {error}"
            ) from None
        yield
    finally:
        set_flags(original_flags)
