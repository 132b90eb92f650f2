"""Describe a model's dimensions, and enumerate the components and residual edges that they imply."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from .components import Component, Edge, Member, get_host_site
from .sites import get_site_properties

_OPAQUE_ARCHITECTURES = ("NemotronHForCausalLM",)


@dataclass(frozen=True, repr=False)
class ModelDimensions:
    """The sizes and layer types of a model. Field names are part of the saved-result format.

    `==` compares every field. Use `is_compatible_with` for dimensions that may have been loaded from a file.

    Attributes:
        n_layers: The number of transformer blocks.
        n_heads: The number of query heads in each attention layer.
        d_model: The width of the residual stream.
        d_head: The width of one head's value vector.
        d_mlp: The number of neurons in an MLP, or 0 in an attention-only model.
        parallel: Whether each MLP reads the same residual as the heads of its layer.
        linear_layers: The layers without heads: linear attention, state-space or convolution layers.
        expert_layers: The layers whose MLP is a mixture of experts.
        n_experts: The number of routed experts in each of `expert_layers`.
        features: The feature count of each attached dictionary, keyed by the component that it reconstructs.
        head_sizes: The head width of each layer, or empty if all equal `d_head`.
        mlp_widths: The neuron count of each layer, or empty if all equal `d_mlp`.
        has_layer_embeddings: Whether each layer also reads an embedding of the token ids.
        has_opaque_layers: Whether TransformerLens exposes only the residual stream.
        unrecorded_fields: The fields that were absent from a saved file. They hold defaults, not the model's values.
    """

    n_layers: int
    n_heads: int
    d_model: int
    d_head: int
    d_mlp: int
    parallel: bool
    linear_layers: tuple[int, ...] = ()
    expert_layers: tuple[int, ...] = ()
    n_experts: int = 0
    features: dict[Component, int] = field(default_factory=dict, hash=False)
    head_sizes: tuple[int, ...] = ()
    mlp_widths: tuple[int, ...] = ()
    has_layer_embeddings: bool = False
    has_opaque_layers: bool = False
    unrecorded_fields: tuple[str, ...] = ()

    @classmethod
    def from_model(cls, model: Any) -> ModelDimensions:
        """Read the dimensions of `model`. Raise a `ValueError` if it is not a TransformerLens decoder."""
        if not is_lens_model(model):
            raise ValueError(
                f"The model is a {type(model).__name__}, but it must be a decoder-only HookedTransformer or "
                "TransformerBridge. Pass it, or a name such as gpt2, through circuits.load_model."
            )
        cfg = model.cfg
        blocks = list(model.blocks)
        is_opaque = getattr(cfg, "architecture", None) in _OPAQUE_ARCHITECTURES

        # In latent attention (DeepSeek V3), values have a different width from queries and keys.
        hugging_face_config = getattr(getattr(model, "original_model", None), "config", None)
        latent_value_size = getattr(hugging_face_config, "v_head_dim", None)
        d_head = latent_value_size or cfg.d_head
        head_sizes = tuple(latent_value_size or get_head_size(block, cfg.d_head) for block in blocks)
        linear_layers = tuple(layer for layer, block in enumerate(blocks) if "attn" not in block._modules)

        expert_counts = [_count_experts(block) for block in blocks]
        default_width = cfg.d_mlp or 4 * cfg.d_model
        mlp_widths: tuple[int, ...] = ()
        if cfg.attn_only or is_opaque:
            d_mlp = 0
        elif any(expert_counts):
            d_mlp = default_width
        else:
            mlp_widths = tuple(_count_neurons(block) or default_width for block in blocks)
            d_mlp = mlp_widths[0]

        return cls(
            n_layers=cfg.n_layers,
            n_heads=cfg.n_heads,
            d_model=cfg.d_model,
            d_head=d_head,
            d_mlp=d_mlp,
            parallel=bool(cfg.parallel_attn_mlp),
            linear_layers=() if is_opaque else linear_layers,
            expert_layers=tuple(layer for layer, count in enumerate(expert_counts) if count),
            n_experts=max(expert_counts),
            head_sizes=head_sizes if set(head_sizes) != {d_head} else (),
            mlp_widths=mlp_widths if len(set(mlp_widths)) > 1 else (),
            has_layer_embeddings="per_layer_projection" in blocks[0]._modules,
            has_opaque_layers=is_opaque,
        )

    def __repr__(self) -> str:
        values = {entry.name: getattr(self, entry.name) for entry in fields(self)}
        required_names = ("n_layers", "n_heads", "d_model", "d_head", "d_mlp", "parallel")
        arguments = (f"{name}={value!r}" for name, value in values.items() if value or name in required_names)
        return f"ModelDimensions({', '.join(arguments)})"

    def is_compatible_with(self, other: ModelDimensions) -> bool:
        """Return whether `other` describes the same architecture, on the fields that both instances recorded.

        `features` is ignored, because dictionaries are an argument of a call and not a property of the model.
        """
        ignored_names = {"features", "unrecorded_fields", *self.unrecorded_fields, *other.unrecorded_fields}
        names = (entry.name for entry in fields(self) if entry.name not in ignored_names)
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def get_head_size(self, layer: int) -> int:
        """Return the width of one head in `layer`."""
        return self.head_sizes[layer] if self.head_sizes else self.d_head

    def get_mlp_width(self, layer: int) -> int:
        """Return the number of MLP neurons in `layer`."""
        return self.mlp_widths[layer] if self.mlp_widths else self.d_mlp

    def get_layers_with_site(self, site: str) -> list[int]:
        """Return the indices of the layers that have at least one component at `site`."""
        # A dictionary may read the final residual, which has the layer index `n_layers`.
        layer_count = self.n_layers + get_site_properties(site).needs_dictionary
        return [layer for layer in range(layer_count) if self.count_components(site, layer)]

    def count_components(self, site: str, layer: int) -> int:
        """Return the number of components at `site` in `layer`. Layer `n_layers` has only the final residual."""
        properties = get_site_properties(site)
        if properties.needs_dictionary:
            feature_count = self.features.get(Component(get_host_site(site), layer), 0)
            return feature_count if properties.is_feature else min(feature_count, 1)
        if not 0 <= layer < self.n_layers:
            return int(site == "resid" and layer == self.n_layers)
        if self.has_opaque_layers and not properties.is_residual_stream:
            return 0
        if properties.is_per_head:
            return 0 if layer in self.linear_layers else self.n_heads
        match site:
            case "z":
                return int(layer not in self.linear_layers)
            case "mid":
                return int(not self.parallel)
            case "expert":
                return self.n_experts if layer in self.expert_layers else 0
            case "neuron":
                return 0 if self.n_experts else self.get_mlp_width(layer)
            case "mlp" | "mlp_unnormed":
                return min(self.d_mlp, 1)
        return 1

    def estimate_activation_width(self, site: str, layer: int, key_count: int) -> int:
        """Estimate the number of elements per token at `site` in `layer`, for a sequence of `key_count` tokens."""
        component_count = self.count_components(site, layer)
        properties = get_site_properties(site)
        if properties.has_key_axis:
            return component_count * key_count
        if site == "expert":
            return component_count * self.d_model
        if site == "neuron" or properties.is_feature:
            return component_count
        return max(self.d_model, self.n_heads * max((self.d_head, *self.head_sizes)))

    def list_components(self, site: str, layers: Iterable[int] | None = None) -> list[Component]:
        """Return the components at `site` in `layers` (default: all), ordered by layer and then by index."""
        layers = self.get_layers_with_site(site) if layers is None else layers
        return [
            Component(site, layer, index) for layer in layers for index in range(self.count_components(site, layer))
        ]

    def check_members(self, members: Iterable[Member]) -> None:
        """Raise a `ValueError` if any component or edge in `members` does not exist in the model."""
        for member in members:
            if isinstance(member, Edge):
                self.check_members([member.source, member.reader])
                self.check_nodes([member.source, member.reader])
                if not self.valid_edge_mask[self.get_edge_index(member)]:
                    note = " (in this model an MLP runs beside its layer's heads)" if self.parallel else ""
                    raise ValueError(f"There is no edge {member}: a source must run before its reader{note}.")
            elif not 0 <= member.index < self.count_components(member.site, member.layer):
                raise ValueError(f"The model has no {member}: {self.explain_missing_site(member.site, member.layer)}")

    def check_nodes(self, components: Iterable[Component]) -> None:
        """Raise a `ValueError` if `components` includes an attention layer with heads, which is not a graph node."""
        for component in components:
            if component.site == "attn" and component.layer not in self.linear_layers:
                raise ValueError(
                    f"{component} is an attention layer, not a graph node. Name its heads, such as {component}.h0."
                )

    def explain_missing_site(self, site: str, layer: int) -> str:
        """Return the error message clause that explains why a component at `site` in `layer` does not exist."""
        properties = get_site_properties(site)
        if properties.needs_dictionary:
            if not self.features:
                return 'features need dictionaries={"r8": sae}.'
            descriptions = (f"{host} with {count:,} features" for host, count in self.features.items())
            return f"the dictionaries are {', '.join(descriptions)}."
        if self.has_opaque_layers:
            return (
                "TransformerLens wraps each attention, MLP and Mamba layer of this family as one opaque mixer, "
                'and exposes no heads or MLPs in it. Use the residual stream, as in site="resid".'
            )
        if (properties.is_per_head or site == "z") and layer in self.linear_layers:
            return f"layer {layer} is linear attention, which has no heads. It is the single node a{layer}."
        if site == "mid" and self.parallel:
            return "its MLPs run in parallel with attention, so there is no residual between the two."
        if site == "neuron" and self.n_experts:
            return 'a mixture of experts has no single neuron layer. Use its experts, such as m3.e0, or site="mlp".'
        if self.n_experts:
            mlp_description = f"{self.n_experts} experts in each of {len(self.expert_layers)} layers"
        elif layer in range(len(self.mlp_widths)):
            mlp_description = f"{self.mlp_widths[layer]} neurons in layer {layer}"
        else:
            mlp_description = f"MLPs of {self.d_mlp} neurons" if self.d_mlp else "no MLPs"
        return f"it has layers 0 to {self.n_layers - 1}, heads 0 to {self.n_heads - 1} and {mlp_description}."

    def _list_components_in_execution_order(self, head_sites: Iterable[str]) -> list[Component]:
        """Return each layer's components at `head_sites` (or its linear attention node), followed by its MLP."""
        components = []
        for layer in range(self.n_layers):
            attention_sites = ("attn",) if layer in self.linear_layers else head_sites
            for site in (*attention_sites, "mlp"):
                components += self.list_components(site, [layer])
        return components

    @cached_property
    def source_indices(self) -> dict[Component, int]:
        """The index of each component that writes to the residual stream, in execution order."""
        sources = [Component("input"), *self._list_components_in_execution_order(["head"])]
        return {source: index for index, source in enumerate(sources)}

    @cached_property
    def reader_indices(self) -> dict[Component, int]:
        """The index of each component that reads from the residual stream, in execution order."""
        readers = [*self._list_components_in_execution_order("qkv"), Component("logits")]
        return {reader: index for index, reader in enumerate(readers)}

    @cached_property
    def reader_node_indices(self) -> Int[np.ndarray, " reader"]:
        """The source index of each reader's node. The logits have index `len(source_indices)`."""
        logits_index = len(self.source_indices)
        return np.array([self.source_indices.get(reader.node, logits_index) for reader in self.reader_indices])

    def count_upstream_sources(self, reader: Component) -> int:
        """Return the number of sources that write to the residual stream before `reader` reads it."""
        if reader.site == "logits":
            return len(self.source_indices)
        if reader.node.site == "mlp" and not self.parallel:
            return self.source_indices[reader.node]
        first_site = "attn" if reader.layer in self.linear_layers else "head"
        return self.source_indices[Component(first_site, reader.layer)]

    @cached_property
    def valid_edge_mask(self) -> Bool[np.ndarray, "reader source"]:
        """The adjacency matrix of the full graph: True where the source is upstream of the reader."""
        upstream_counts = np.array([self.count_upstream_sources(reader) for reader in self.reader_indices])
        return np.arange(len(self.source_indices)) < upstream_counts[:, None]

    @cached_property
    def edges(self) -> list[Edge]:
        """All residual edges, in the order of `valid_edge_mask.nonzero()`."""
        sources = list(self.source_indices)
        return [
            Edge(source, reader)
            for reader in self.reader_indices
            for source in sources[: self.count_upstream_sources(reader)]
        ]

    def get_edge_index(self, edge: Edge) -> tuple[int, int]:
        """Return the `(reader, source)` index of `edge` in `valid_edge_mask`."""
        return self.reader_indices[edge.reader], self.source_indices[edge.source]


def is_lens_model(model: Any) -> bool:
    """Return whether `model` has the interface of a `HookedTransformer` or a `TransformerBridge`."""
    return all(hasattr(model, name) for name in ("cfg", "blocks", "hook_dict"))


def get_mlp_name(block: Any) -> str | None:
    """Return the TransformerLens attribute name of the MLP in `block`, or None if it has no MLP."""
    return next((name for name in ("mlp", "shared_mlp", "moe") if name in block._modules), None)


def get_mixer_name(block: Any) -> str:
    """Return the attribute name of the token-mixing layer in `block`: attention, state-space or convolution."""
    return next((name for name in ("attn", "linear_attn", "conv") if name in block._modules), "mixer")


def get_experts(block: Any) -> Any:
    """Return the module that contains the routed experts of `block`, or None if it has none."""
    parents = (unwrap_component(block._modules.get("mlp")), unwrap_component(block._modules.get("moe")), block)
    candidates = (parent._modules.get("experts") for parent in parents if parent is not None)
    return next((unwrap_component(candidate) for candidate in candidates if candidate is not None), None)


def get_head_size(block: Any, default: int) -> int:
    """Return the `head_dim` of the attention module in `block`, or `default` if it defines none."""
    attention = unwrap_component(block._modules.get("attn"))
    return default if attention is None else vars(attention).get("head_dim", default)


def unwrap_component(module: Any) -> Any:
    """Return the module that the bridge component `module` wraps. Return any other value unchanged."""
    return getattr(module, "original_component", module)


def _count_neurons(block: Any) -> int | None:
    """Return the input width of the MLP output projection in `block`. `cfg.d_mlp` is wrong for some families."""
    mlp_name = get_mlp_name(block)
    if mlp_name is None:
        return None
    output_projection = unwrap_component(block._modules[mlp_name]._modules.get("out"))
    return getattr(output_projection, "in_features", None)


def _count_experts(block: Any) -> int:
    experts = get_experts(block)
    return 0 if experts is None else getattr(experts, "num_experts", None) or len(experts)
