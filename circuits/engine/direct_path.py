"""Computes a component's direct effect on the logits: its output through the final norm and the unembedding."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..components import Component, get_host_site
from ..models.additivity import compute_downstream_scale
from ..models.conversion import (
    build_down_projection,
    build_input_output_layers,
    build_logit_scale,
    build_sublayer_norms,
    get_logit_cap,
)
from ..models.introspection import FastPathUnavailableError
from ..models.validation import compute_relative_error
from ..nn.functional import apply_soft_cap, upcast
from ..nn.norm import compute_contribution
from ..sites import get_site_properties
from .forward_plan import ForwardPlan, HookSite
from .model_runtime import ModelRuntime
from .validation import record_example_activations

Residual = Float[Tensor, "token d_model"]
VOCAB_CHUNK_SIZE = 4096  # rows of the unembedding that are upcast at once


class DirectPath:
    """Applies a model's final norm and unembedding. The constructor validates both against the backend's logits."""

    @torch.no_grad()
    def __init__(self, runtime: ModelRuntime) -> None:
        self._runtime = runtime
        self.final_site = HookSite("resid", runtime.dimensions.n_layers)
        try:
            _, self._final_norm, self._unembed = build_input_output_layers(runtime.model)
        except (FastPathUnavailableError, AttributeError) as reason:
            raise ValueError(f"This model's unembedding cannot be read ({reason}). Use logit_lens.") from None
        self._logit_scale = build_logit_scale(runtime.model)
        self.logit_cap = get_logit_cap(runtime.model)

        final_residual = record_example_activations(runtime, [self.final_site])(*self.final_site)
        actual = self.compute_logits(final_residual[runtime.examples.output_indices])
        expected = runtime.backend.run(runtime.examples, ForwardPlan()).logits
        if not compute_relative_error(actual, expected) <= runtime.tolerance:
            raise ValueError("This model does not end in a plain norm and unembedding. Use logit_lens.")

    def compute_logits(self, final_residual: Residual) -> Float[Tensor, "token vocab"]:
        """Compute the logits of `final_residual`, including any soft cap."""
        return apply_soft_cap(self._compute_uncapped_logits(final_residual), self.logit_cap)

    def apply_final_norm(
        self, terms: Float[Tensor, "token component d_model"], final_residual: Residual
    ) -> Float[Tensor, "token component d_model"]:
        """Return the contribution of each of `terms` to the final norm's output, at the scale of `final_residual`."""
        return self._logit_scale(compute_contribution(self._final_norm, upcast(terms), final_residual[:, None]))

    def apply_unembedding(self, normalized: Residual) -> Float[Tensor, "token vocab"]:
        """Multiply `normalized` by the unembedding matrix, without the bias or the soft cap."""
        weight = self._unembed.weight
        return upcast(normalized.to(weight) @ weight.T).to(normalized.device)

    def compute_answer_directions(
        self, answer_ids: Int[Tensor, "token answer"], final_residual: Residual
    ) -> tuple[Float[Tensor, "token answer d_model"], Float[Tensor, "token answer"]]:
        """Return the unembedding rows and logits of `answer_ids`. A soft cap scales each row as it scales the logit."""
        weight, bias = self._unembed.weight, self._unembed.bias
        answer_ids = answer_ids.to(weight.device)
        directions = upcast(weight[answer_ids]).to(final_residual.device)
        normalized = upcast(self._logit_scale(self._final_norm(final_residual)))
        uncapped_logits = torch.linalg.vecdot(directions, normalized[:, None])
        if bias is not None:
            uncapped_logits = uncapped_logits + bias.to(answer_ids.device)[answer_ids].to(uncapped_logits)
        logits = apply_soft_cap(uncapped_logits, self.logit_cap)
        return directions * (logits / uncapped_logits).nan_to_num(1.0)[..., None], logits

    def compute_cap_factors(self, final_residual: Residual) -> Float[Tensor, "token vocab"]:
        """Compute the ratio of each soft-capped logit to its uncapped value."""
        uncapped_logits = self._compute_uncapped_logits(final_residual)
        factors = apply_soft_cap(uncapped_logits, self.logit_cap) / uncapped_logits
        return factors.nan_to_num(1.0).to(final_residual.device)

    def compute_vocabulary_mean(self, final_residual: Residual) -> tuple[Residual, Float[Tensor, " token"]]:
        """Average the directions and the logits of `compute_answer_directions` over the vocabulary."""
        weight = self._unembed.weight
        factor_chunks = self.compute_cap_factors(final_residual).split(VOCAB_CHUNK_SIZE, 1)
        chunks = zip(factor_chunks, weight.split(VOCAB_CHUNK_SIZE), strict=True)
        direction_sum = torch.stack([factors @ upcast(rows).to(factors) for factors, rows in chunks]).sum(0)
        return direction_sum / len(weight), self.compute_logits(final_residual).mean(1).to(final_residual.device)

    def compute_site_outputs(
        self, hook_site: HookSite, activation: Float[Tensor, "token ..."]
    ) -> Float[Tensor, "token component d_model"]:
        """Compute the residual-stream contribution of each component at `hook_site` from its `activation`."""
        if hook_site.site == "head":
            return self._runtime.output_projections[hook_site.layer].project_per_head(activation)
        return activation[:, None]

    def get_norm_input_site(self, component: Component) -> HookSite | None:
        """Return the hook site of the input to the post-sublayer norm or scale, for a dictionary `component`.

        The result is None if `component` is not a feature or error, or if no norm or scale can follow it.
        """
        if not get_site_properties(component.site).needs_dictionary:
            return None
        host = Component(get_host_site(component.site), component.layer)
        hook_site = self._runtime.dictionaries[host].get_hook_site(host)
        return hook_site if hook_site.site in ("head", "attn_unnormed", "mlp_unnormed") else None

    def compute_component_output(
        self, component: Component, activation: Float[Tensor, "token ..."], norm_input: Tensor | None = None
    ) -> Residual:
        """Compute the contribution of `component` to the final residual stream.

        `activation` is the value at its hook site, and `norm_input` the value at `get_norm_input_site(component)`.
        """
        scale = compute_downstream_scale(self._runtime.model, component.layer)
        if get_site_properties(component.site).needs_dictionary:
            return scale * self._compute_dictionary_output(component, activation, norm_input)
        return scale * self._compute_node_output(component, activation)

    def _compute_uncapped_logits(self, final_residual: Residual) -> Float[Tensor, "token vocab"]:
        return upcast(self._unembed(self._logit_scale(self._final_norm(final_residual))))

    def _compute_dictionary_output(
        self, component: Component, activation: Tensor, norm_input: Tensor | None
    ) -> Residual:
        """Compute the residual-stream contribution of `component`, a dictionary feature or reconstruction error."""
        model = self._runtime.model
        host = Component(get_host_site(component.site), component.layer)
        output = activation
        if get_site_properties(component.site).is_feature:
            output = self._runtime.dictionaries[host].decode_without_bias(_isolate_feature(activation, component.index))
        if norm_input is None:
            return output
        if host.site == "z":
            projection = self._runtime.output_projections[host.layer].projection
            output = output @ projection.matrix.T.to(output)
            norm_input = projection(norm_input.flatten(1))
        _, post_norm = build_sublayer_norms(model, model.blocks[host.layer], "ln2" if host.site == "mlp" else "ln1")
        return compute_contribution(post_norm, output, norm_input)

    def _compute_node_output(self, component: Component, activation: Tensor) -> Residual:
        """Compute the residual-stream contribution of `component`, a head, MLP, neuron or expert."""
        index = component.index
        if not get_site_properties(component.site).is_inside_mlp:
            return self.compute_site_outputs(HookSite(component.site, component.layer), activation)[:, index]
        model = self._runtime.model
        block = model.blocks[component.layer]
        _, post_norm = build_sublayer_norms(model, block, "ln2")
        if component.site == "expert":
            if "router" in block._modules:
                raise ValueError(
                    f"Two norms follow this model's experts, so the output of {component} cannot be isolated. "
                    f"Use m{component.layer}."
                )
            return compute_contribution(post_norm, activation[:, index], activation.sum(1))
        try:
            projection = build_down_projection(model, block)
        except (FastPathUnavailableError, AttributeError) as reason:
            raise ValueError(
                f"The output weights of {component} cannot be read ({reason}). Use m{component.layer}."
            ) from None
        neuron_output = activation[:, index, None] * projection.matrix[:, index].to(activation)
        return compute_contribution(post_norm, neuron_output, projection(activation))


def _isolate_feature(features: Float[Tensor, "token feature"], index: int) -> Float[Tensor, "token feature"]:
    """Return a copy of `features` with all columns except `index` set to zero."""
    isolated = torch.zeros_like(features)
    isolated[:, index] = features[:, index]
    return isolated
