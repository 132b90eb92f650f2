"""Lists the writers whose outputs sum to the residual stream that a head reads, and maps each into the head's space.

All writers have one form: an activation `[token, component, width]` times a constant weight. `width` is `d_head` for a
head, 1 for a neuron or a feature, and `d_model` for the embedding, an MLP or a reconstruction error.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ...components import Component
from ...nn.attention import Attention
from ...nn.functional import TensorFn, upcast
from ...nn.linear import Linear
from ...nn.mlp import MLP
from ...nn.network import Network
from ...nn.norm import Norm
from ..features.hooks import get_dictionary_sites
from ..forward_plan import HookSite
from ..interventions import get_hook_site
from ..model_runtime import ModelRuntime
from .head_weights import HeadInput, fold_norm

Recorded = Mapping[HookSite, Tensor]
"""The activations of the selected tokens, each as `[token, ...]`."""


@dataclass(frozen=True)
class ReadPath:
    """An affine map from an activation to a head's input space. `post_norm` adds a per-token scale from `norm_site`."""

    matrix: Float[Tensor, "d_head d_in"]
    bias: Float[Tensor, " d_head"]
    post_norm: Norm | None = None
    norm_site: HookSite | None = None

    def prepend_norm(self, post_norm: TensorFn, norm_site: HookSite) -> ReadPath:
        """Return the path from the input of `post_norm`, the norm or scale that follows a sublayer."""
        path = replace(self, matrix=fold_norm(self.matrix, post_norm))
        return replace(path, post_norm=post_norm, norm_site=norm_site) if isinstance(post_norm, Norm) else path

    def prepend_projection(self, projection: Linear) -> ReadPath:
        """Return the path from the input of `projection`."""
        weight = upcast(projection.matrix)
        path = self if projection.bias is None else self.add_bias(projection.bias)
        return replace(path, matrix=(self.matrix.to(weight) @ weight).to(self.matrix))

    def add_bias(self, bias: Float[Tensor, " d_in"]) -> ReadPath:
        """Return the path that adds `bias` to the activation."""
        return replace(self, bias=self.bias + self.matrix @ bias.to(self.matrix))


@dataclass(frozen=True)
class WriterGroup:
    """The writers that share one activation. `read_activation` computes it from the values at `hook_sites`."""

    components: list[Component]
    path: ReadPath
    hook_sites: tuple[HookSite, ...]
    read_activation: Callable[[Recorded], Tensor]

    @classmethod
    def from_components(cls, components: list[Component], path: ReadPath) -> WriterGroup:
        """Build the group of all `components` at one hook site."""
        hook_site = get_hook_site(components[0])
        return cls(components, path, (hook_site,), lambda recorded: recorded[hook_site])

    @property
    def required_sites(self) -> tuple[HookSite, ...]:
        return self.hook_sites if self.path.norm_site is None else (*self.hook_sites, self.path.norm_site)

    @property
    def weight(self) -> Float[Tensor, "component d_in d_head"]:
        return self.path.matrix.T.unflatten(0, (len(self.components), -1))

    def compute_inputs(self, recorded: Recorded) -> tuple[Float[Tensor, "token component d_in"], Tensor]:
        """Return the activation that multiplies `weight`, and the bias. Both include the scale of any post-norm."""
        path = self.path
        activation = self.read_activation(recorded).to(path.matrix)
        activation = activation.reshape(len(activation), len(self.components), -1)
        if path.post_norm is None or path.norm_site is None:
            return activation, path.bias
        scale = path.post_norm.compute_inverse_rms(recorded[path.norm_site])
        return activation * scale[..., None], path.bias * scale


def build_writer_groups(
    runtime: ModelRuntime, network: Network, head_input: HeadInput, splits_neurons: bool
) -> list[WriterGroup]:
    """Return the writers upstream of `head_input`, in execution order.

    A dictionary's features and error replace its host. The last dictionary on the residual stream therefore replaces
    all writers before it.
    """

    def build_path(layer: int) -> ReadPath:
        """Return the path from the residual stream in `layer`. Gemma 4 multiplies that stream after each block."""
        blocks = network.blocks[layer : head_input.layer]
        scale = math.prod(float(block.output_scale) for block in blocks if block.output_scale is not None)
        return ReadPath(head_input.matrix * scale, torch.zeros_like(head_input.offset))

    input_key = Component("resid", head_input.layer).sort_key
    stream_hosts = [
        host for host in runtime.dictionaries if host.site in ("resid", "mid") and host.sort_key <= input_key
    ]
    origin = max(stream_hosts, key=lambda host: host.sort_key, default=Component("input"))
    if stream_hosts:
        groups = _build_dictionary_groups(runtime, origin, build_path(origin.layer))
    else:
        groups = [WriterGroup.from_components([origin], build_path(0))]
    for layer in range(origin.layer, head_input.layer):
        path = build_path(layer)
        if origin != Component("mid", layer):
            groups += _build_attention_groups(runtime, network, layer, path)
        if network.blocks[layer].mlp is not None:
            groups += _build_mlp_groups(runtime, network, layer, path, splits_neurons)
    return groups


def _build_attention_groups(runtime: ModelRuntime, network: Network, layer: int, path: ReadPath) -> list[WriterGroup]:
    attention = network.blocks[layer].attention
    unnormed_path = path.prepend_norm(attention.post_norm, HookSite("attn_unnormed", layer))
    if (node := Component("attn", layer)) in runtime.dictionaries:
        is_unnormed = runtime.dictionaries[node].is_unnormed
        return _build_dictionary_groups(runtime, node, unnormed_path if is_unnormed else path)
    if not isinstance(attention, Attention):
        return [WriterGroup.from_components([node], path)]
    head_path = unnormed_path.prepend_projection(attention.out)
    if (host := Component("z", layer)) in runtime.dictionaries:
        return _build_dictionary_groups(runtime, host, head_path)
    return [WriterGroup.from_components(runtime.dimensions.list_components("head", [layer]), head_path)]


def _build_mlp_groups(
    runtime: ModelRuntime, network: Network, layer: int, path: ReadPath, splits_neurons: bool
) -> list[WriterGroup]:
    mlp = network.blocks[layer].mlp
    assert mlp is not None
    unnormed_path = path.prepend_norm(mlp.post_norm, HookSite("mlp_unnormed", layer))
    if (node := Component("mlp", layer)) in runtime.dictionaries:
        is_unnormed = runtime.dictionaries[node].is_unnormed
        return _build_dictionary_groups(runtime, node, unnormed_path if is_unnormed else path)
    if not splits_neurons or not isinstance(mlp, MLP):
        return [WriterGroup.from_components([node], path)]
    neurons = runtime.dimensions.list_components("neuron", [layer])
    return [WriterGroup.from_components(neurons, unnormed_path.prepend_projection(mlp.down))]


def _build_dictionary_groups(runtime: ModelRuntime, host: Component, path: ReadPath) -> list[WriterGroup]:
    """Return writer groups for the dictionary features of `host`, and for its reconstruction error."""
    dictionary = runtime.dictionaries[host]
    feature_site, error_site = get_dictionary_sites(host.site, host.layer)
    features = runtime.dimensions.list_components(feature_site.site, [host.layer])
    # A coder need not expose its decoder weights. It is affine, so one backward pass gives their product with `path`.
    with torch.enable_grad():
        zeros = path.matrix.new_zeros(len(path.matrix), len(features)).requires_grad_()
        decoded = dictionary.decode(zeros)
        if not decoded.requires_grad:
            raise ValueError(
                f"The dictionary for {host} has no gradient. Its decode must use differentiable torch code."
            )
        (feature_matrix,) = torch.autograd.grad(decoded, zeros, path.matrix)
    decoder_bias = decoded[0].detach()
    if dictionary.offset is not None:
        decoder_bias = decoder_bias + dictionary.offset.to(decoder_bias)
    host_sites = (dictionary.get_hook_site(host), *([HookSite("resid", host.layer)] if host.site == "mid" else []))

    def compute_error(recorded: Recorded) -> Tensor:
        activation = torch.stack([upcast(recorded[hook_site]).flatten(1) for hook_site in host_sites]).sum(0)
        return activation - dictionary.decode_without_bias(recorded[feature_site]) - decoder_bias

    feature_path = replace(path, matrix=feature_matrix, bias=torch.zeros_like(path.bias))
    error = Component(error_site.site, host.layer)
    return [
        WriterGroup.from_components(features, feature_path),
        WriterGroup([error], path.add_bias(decoder_bias), (*host_sites, feature_site), compute_error),
    ]
