"""A slow reference implementation of the engine, with which it shares no code.

It runs the Hugging Face forward pass on one unpadded sequence at a time, with PyTorch hooks and a custom attention
function in which each head has a separate q, k and v. A hook is a function `hook(site, layer, value)` that receives a
`[pos, ...]` activation and returns its replacement, or None to leave it unchanged.
"""

from functools import cache, partial

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

_GATED_QUERY_SITE = "q_and_gate"  # the q projection in families where it also produces each head's output gate


def _compute_attention(module, q, k, v, mask, scaling=None, softcap=None, s_aux=None, **_):
    """Compute eager attention for a batch of one sequence, and call `module.reference_hook` on each intermediate."""
    apply_hook = module.reference_hook
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (apply_hook(site, x[0].transpose(0, 1)) for site, x in zip("qkv", (q, k, v), strict=True))
    scores = torch.einsum("ihd,jhd->ihj", q, k) * (scaling or q.shape[-1] ** -0.5)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = apply_hook("scores", scores + mask[0, 0][:, None])
    if s_aux is not None:  # an attention sink is an additional key without a value
        scores = torch.cat([scores, s_aux.expand(len(scores), -1)[..., None]], -1)
    pattern = apply_hook("pattern", scores.softmax(-1)[..., : len(k)])
    return torch.einsum("ihj,jhd->ihd", pattern, v)[None].contiguous(), None


AttentionInterface.register("reference", _compute_attention)
AttentionMaskInterface.register("reference", eager_mask)


def _get_first_attribute(module, *names):
    return next(getattr(module, name) for name in names if hasattr(module, name))


def _get_attention(block):
    return _get_first_attribute(block, "attn", "attention", "self_attn")


def _get_attention_post_norm(block):
    """Return the norm that follows the attention of `block`, as in Gemma 2 and OLMo 2, or None."""
    return block.post_attention_layernorm if hasattr(block, "post_feedforward_layernorm") else None


def _get_gain(norm):
    return norm.weight + type(norm).__name__.startswith("Gemma")  # Gemma stores the gain minus 1


def _apply_linearised_norm(norm, x):
    """Apply the mean subtraction and gain of `norm` to `x`, without its scale or bias. `norm` may be None."""
    if norm is None:
        return x
    return _get_gain(norm) * (x - x.mean(-1, keepdim=True) * isinstance(norm, torch.nn.LayerNorm))


class ReferenceModel:
    """Computes interventions on `hf_model` with PyTorch hooks, which it registers permanently."""

    def __init__(self, hf_model):
        config = hf_model.config.get_text_config()
        config._attn_implementation = "reference"
        self.hf_model = hf_model.requires_grad_(False)
        self.decoder = getattr(hf_model.base_model, "language_model", hf_model.base_model)
        self.blocks = list(_get_first_attribute(self.decoder, "h", "layers"))
        self.n_layers = len(self.blocks)
        self.n_heads = config.num_attention_heads
        self.residual_scale = getattr(config, "residual_multiplier", 1)
        self.linear_layers = {layer for layer, block in enumerate(self.blocks) if hasattr(block, "linear_attn")}
        self.activations = {}  # of the current or latest forward pass, by (site, layer)
        self._hook = None
        self._final_norm = _get_first_attribute(self.decoder, "ln_f", "final_layer_norm", "norm")
        for layer in range(self.n_layers):
            self._register_block_hooks(layer)
        self._register_input_hook(self._final_norm, "logits", 0)

    def get_output_projection(self, layer):
        return _get_first_attribute(_get_attention(self.blocks[layer]), "c_proj", "dense", "o_proj")

    def run_with_cache(self, ids, hook=None):
        """Return the logits of the sequence `ids` under `hook`, and all activations by (site, layer)."""
        self._hook = hook
        self.activations = {}
        return self.hf_model(torch.tensor([ids]), use_cache=False).logits[0], self.activations

    def compute_pair_metric(self, pair, run):
        """Return the mean log-probability of the correct answers of `pair`, minus that of its wrong answers.

        `run(clean_ids, corrupt_ids)` returns the logits.
        """

        @cache
        def compute_logprobs(answer_prefix):
            return run(pair.clean + answer_prefix, pair.corrupt + answer_prefix).log_softmax(-1)

        def compute_answer_logprob(answer):
            logprobs = compute_logprobs(answer[:-1])
            return sum(logprobs[index - len(answer), token] for index, token in enumerate(answer))

        correct, wrong = (
            torch.stack([compute_answer_logprob(answer) for answer in answers]).mean()
            for answers in (pair.answers, pair.wrong_answers)
        )
        return correct - wrong

    def compute_metric_values(self, task, run):
        """Return the metric of each pair in `task`. `run(pair, clean_ids, corrupt_ids)` returns the logits."""
        return np.array([float(self.compute_pair_metric(pair, partial(run, pair))) for pair in task])

    def compute_baselines(self, task, hook=None):
        """Return the metric values of the clean and of the corrupt prompts of `task`, under `hook`."""
        return [
            self.compute_metric_values(task, lambda _, clean_ids, __: self.run_with_cache(clean_ids, hook)[0]),
            self.compute_metric_values(task, lambda _, __, corrupt_ids: self.run_with_cache(corrupt_ids, hook)[0]),
        ]

    def compute_effects(self, task, direction, run):
        """Return each pair's normalised effect. `run(pair, base_ids, source_ids)` returns the patched logits."""
        clean, corrupt = self.compute_baselines(task)
        gap = (clean - corrupt).mean()
        if direction == "noise":
            return (clean - self.compute_metric_values(task, run)) / gap
        patched = self.compute_metric_values(
            task, lambda pair, clean_ids, corrupt_ids: run(pair, corrupt_ids, clean_ids)
        )
        return (patched - corrupt) / gap

    def run_patched(self, base_ids, source_ids, targets):
        """Return the logits of `base_ids` with the activations at `targets` from the run on `source_ids`."""
        _, source_activations = self.run_with_cache(source_ids)
        return self.run_with_cache(base_ids, build_patch_hook(source_activations, targets))[0]

    def run_path_patched(
        self, base_ids, source, senders, receivers, through_mlps=True, final_hook=lambda site, layer, value: value
    ):
        """Return the logits of `base_ids` with the paths from `senders` to `receivers` patched from `source`.

        `source` is a tuple of token ids, or a source for `build_patch_hook`. `final_hook` runs last in each forward
        pass on `base_ids`.
        """
        layers = range(self.n_layers)
        frozen_targets = [("attn" if layer in self.linear_layers else "head", layer, None, None) for layer in layers]
        if not through_mlps:
            frozen_targets += [("mlp", layer, None, None) for layer in layers]
        patch_senders = build_patch_hook(
            self.run_with_cache(source)[1] if isinstance(source, tuple) else source, senders
        )
        freeze_outputs = build_patch_hook(self.run_with_cache(base_ids, final_hook)[1], frozen_targets)
        receiver_inputs = {}

        def record_and_patch(site, layer, value):
            receiver_inputs[site, layer] = value
            return final_hook(site, layer, patch_senders(site, layer, freeze_outputs(site, layer, value)))

        def patch_receivers(site, layer, value):
            return final_hook(site, layer, build_patch_hook(receiver_inputs, receivers)(site, layer, value))

        self.run_with_cache(base_ids, record_and_patch)
        return self.run_with_cache(base_ids, patch_receivers)[0]

    def run_with_link_weights(self, ids, corrupt_ids, weights):
        """Return the logits of `ids` with each link interpolated between its corrupt and its current value.

        `weights` maps a link to the weight of its current value, and an omitted link has weight 0.
        """
        _, corrupt_activations = self.run_with_cache(corrupt_ids)

        def interpolate_links(site, layer, z):
            if site != "head":
                return None
            keep_mask = torch.zeros_like(corrupt_activations["pattern", layer])
            for link, weight in weights.items():
                if link.layer == layer:
                    keep_mask[int(link.position), link.index, int(link.key)] = weight
            current_terms, corrupt_terms = (
                torch.einsum("ihj,jhd->ihjd", activations["pattern", layer], activations["v", layer])
                for activations in (self.activations, corrupt_activations)
            )
            return (keep_mask[..., None] * current_terms + (1 - keep_mask[..., None]) * corrupt_terms).sum(2)

        return self.run_with_cache(ids, interpolate_links)[0]

    def shift_rotary_positions(self, values, offsets):
        """Apply RoPE to the `[pos, head, d_head]` tensor `values`, advancing each position by one of `offsets`."""
        cos, sin = self.hf_model.base_model.rotary_emb(values, torch.tensor([offsets]))
        return apply_rotary_pos_emb(values[None], values[None], cos, sin, unsqueeze_dim=2)[0][0]

    def build_attention_knockout_hook(self, span):
        """Return a hook that zeroes the attention from later tokens to `span`, and renormalises the pattern."""

        def mask_attention(site, layer, value):
            if site != "pattern":
                return None
            value[span.stop :, :, span.start : span.stop] = 0
            return value / value.sum(-1, keepdim=True)

        return mask_attention

    def compute_value_map(self, layer, head, inputs):
        """Return the output of the OV circuit of `head` in `layer` for each residual in `inputs`, and its logits.

        Norms apply only their mean subtraction and gain. Biases are removed by subtracting the output for zero.
        """
        block = self.blocks[layer]
        attention = _get_attention(block)
        project_values = _get_first_attribute(attention, "c_attn", "query_key_value", "v_proj").forward
        x = _apply_linearised_norm(getattr(block, "ln_1", getattr(block, "input_layernorm", None)), inputs)
        values = project_values(x) - project_values(0 * x)
        if hasattr(attention, "v_proj"):
            values = values.view(len(x), -1, attention.head_dim).repeat_interleave(attention.num_key_value_groups, 1)
        elif hasattr(attention, "c_attn"):
            values = values.chunk(3, -1)[2].view(len(x), self.n_heads, -1)
        else:
            values = values.view(len(x), self.n_heads, -1).chunk(3, -1)[2]
        output = _apply_linearised_norm(_get_attention_post_norm(block), self._project_head(layer, head, values))
        return output, _apply_linearised_norm(self._final_norm, output) @ self.hf_model.get_output_embeddings().weight.T

    def compute_source_outputs(self, activations):
        """Return each source's contribution to the residual stream in the run `activations`, by source name."""
        outputs = {"input": activations["resid", 0]}
        for layer in range(self.n_layers):
            if layer in self.linear_layers:
                outputs[f"a{layer}"] = activations["attn", layer]
            else:
                head_outputs = self._compute_head_outputs(layer, activations["head", layer])
                outputs |= {f"a{layer}.h{head}": output for head, output in enumerate(head_outputs)}
            outputs[f"m{layer}"] = activations["mlp", layer]
        return outputs

    def run_with_reader_offsets(self, ids, get_offset, hook=lambda site, layer, value: value):
        """Return the logits of `ids` with `get_offset(reader_name, source_outputs)` added to each reader's input.

        Each reader's activation comes from a separate forward pass of the full model, so this is very slow. Readers
        with equal offsets share that forward pass. `hook` runs before the offsets, and must not edit q, k, v or an MLP.
        """
        overrides = {}

        def run_with_offset(offset_site=None, offset=0):
            def apply_overrides(site, layer, value):
                value = hook(site, layer, value)
                return value + offset if (site, layer) == offset_site else overrides.get((site, layer), value)

            return self.run_with_cache(ids, apply_overrides)

        def compute_current_outputs():
            return self.compute_source_outputs(run_with_offset()[1])

        def compute_attention_overrides(layer):
            outputs = compute_current_outputs()
            runs_by_offset = {}

            def compute_activation(reader_name, site):
                offset = get_offset(reader_name, outputs)
                key = torch.as_tensor(offset).detach().double().numpy().tobytes()
                if key not in runs_by_offset or getattr(offset, "requires_grad", False):
                    runs_by_offset[key] = run_with_offset(("resid", layer), offset)[1]
                return runs_by_offset[key][site, layer]

            if layer in self.linear_layers:
                return {("attn", layer): compute_activation(f"a{layer}", "attn")}
            layer_overrides = {}
            for site in "qkv":
                hooked_site = _GATED_QUERY_SITE if site == "q" and self.linear_layers else site
                head_values = [
                    compute_activation(f"a{layer}.h{head}<{site}>", hooked_site)[:, head]
                    for head in range(self.n_heads)
                ]
                layer_overrides[hooked_site, layer] = torch.stack(head_values, 1)
            return layer_overrides

        for layer in range(self.n_layers):
            overrides |= compute_attention_overrides(layer)
            mlp_offset = get_offset(f"m{layer}", compute_current_outputs())
            overrides["mlp", layer] = run_with_offset(("mlp_in", layer), mlp_offset)[1]["mlp", layer]
        return run_with_offset(("logits", 0), get_offset("logits", compute_current_outputs()))[0]

    def _project_head(self, layer, head, z):
        """Return the output projection of `head` in the `[pos, head, d_head]` tensor `z`, without the bias."""
        project = self.get_output_projection(layer).forward
        masked_z = (z * (torch.arange(self.n_heads) == head)[:, None]).flatten(1)
        return project(masked_z) - project(0 * masked_z)

    def _compute_head_outputs(self, layer, z):
        """Return each head's contribution to the residual stream. A post-norm divides it by the RMS of their sum."""
        outputs = [self.residual_scale * self._project_head(layer, head, z) for head in range(self.n_heads)]
        if (norm := _get_attention_post_norm(self.blocks[layer])) is None:
            return outputs
        eps = _get_first_attribute(norm, "eps", "variance_epsilon")
        rms = (sum(outputs).square().mean(-1, keepdim=True) + eps).sqrt()
        return [_get_gain(norm) * output / rms for output in outputs]

    def _apply_hook(self, site, layer, value):
        """Return `value` after the current hook, and record it in `self.activations`."""
        replacement = self._hook and self._hook(site, layer, value)
        self.activations[site, layer] = value if replacement is None else replacement
        return self.activations[site, layer]

    def _register_block_hooks(self, layer):
        block = self.blocks[layer]
        post_norm = _get_attention_post_norm(block)
        self._register_input_hook(block, "resid", layer)
        if layer in self.linear_layers:
            self._register_output_hook(block.linear_attn, "attn", layer)
        else:
            self._register_head_hooks(layer)
            self._register_output_hook(post_norm or self.get_output_projection(layer), "attn", layer)
        if hasattr(block.mlp, "experts"):
            block.mlp.experts.register_forward_hook(partial(self._apply_expert_hook, layer))
        else:
            down_projection = _get_first_attribute(block.mlp, "c_proj", "dense_4h_to_h", "down_proj")
            self._register_input_hook(down_projection, "neuron", layer)
        self._register_output_hook(block.post_feedforward_layernorm if post_norm else block.mlp, "mlp", layer)
        mlp_input_names = ("pre_feedforward_layernorm", "mlp") if post_norm else ("ln_2", "post_attention_layernorm")
        self._register_input_hook(_get_first_attribute(block, *mlp_input_names), "mlp_in", layer)

    def _register_head_hooks(self, layer):
        def apply_per_head(site, value):
            return self._apply_hook(site, layer, value[0].unflatten(1, (self.n_heads, -1))).flatten(1)[None]

        attention = _get_attention(self.blocks[layer])
        attention.reference_hook = lambda site, value: self._apply_hook(site, layer, value)
        self.get_output_projection(layer).register_forward_pre_hook(lambda _, args: apply_per_head("head", args[0]))
        if self.linear_layers:
            attention.q_proj.register_forward_hook(lambda _, __, output: apply_per_head(_GATED_QUERY_SITE, output))

    def _apply_expert_hook(self, layer, experts, args, _):
        """Hook each expert's output, which is the output of `experts` with all other routing weights set to 0."""
        x, expert_indices, routing_weights = args
        outputs = [
            experts.forward(x, expert_indices, routing_weights * (expert_indices == expert))
            for expert in range(experts.num_experts)
        ]
        return self._apply_hook("expert", layer, torch.stack(outputs, 1)).sum(1)

    def _register_input_hook(self, module, site, layer):
        module.register_forward_pre_hook(lambda _, args: (self._apply_hook(site, layer, args[0][0])[None], *args[1:]))

    def _register_output_hook(self, module, site, layer):
        def replace_output(module, args, output):
            if isinstance(output, tuple):
                return (replace_output(module, args, output[0]), *output[1:])
            return self._apply_hook(site, layer, output[0] * self.residual_scale)[None] / self.residual_scale

        module.register_forward_hook(replace_output)


def memoize_baseline_runs(reference):
    """Make `reference` compute each forward pass without a hook only once, and return it. Its weights must be fixed."""
    run_with_cache = reference.run_with_cache
    run_baseline = cache(run_with_cache)

    def run_or_reuse(ids, hook=None):
        if hook is not None:
            return run_with_cache(ids, hook)
        logits, activations = run_baseline(tuple(ids))
        reference.activations = {key: value.clone() for key, value in activations.items()}
        return logits.clone(), reference.activations

    reference.run_with_cache = run_or_reuse
    return reference


def build_patch_hook(source, targets):
    """Return a hook that replaces the activations at `targets` by those in `source`, an activation dict or a number.

    A target is a tuple (site, layer, unit index, token indices), in which None selects all units or all tokens.
    """

    def patch_activation(site, layer, value):
        value = value.clone()
        for _, _, unit, positions in (target for target in targets if target[:2] == (site, layer)):
            index = (slice(None) if positions is None else positions, slice(None) if unit is None else unit)
            value[index] = source[site, layer][index] if isinstance(source, dict) else source
        return value

    return patch_activation


def get_token_indices(pair, position):
    """Return the token indices of the named `position` in `pair`. The last prompt token includes the answer tokens."""
    all_indices = range(len(pair.clean))
    if position == "other":
        named = {index for name in (*pair.positions, "end") for index in all_indices[get_token_indices(pair, name)]}
        return [index for index in all_indices if index not in named]
    span = len(pair.clean) - 1 if position == "end" else pair.positions[position]
    start, stop = span if isinstance(span, tuple) else (span, span + 1)
    return slice(start, None if stop == len(pair.clean) else stop)


def to_patch_target(component, pair=None, site=None):
    """Convert `component` to a target for `build_patch_hook`. `site` overrides the component's site."""
    site = site or {"input": "resid"}.get(component.site, component.site)
    unit = None if site in ("resid", "attn", "mlp", "logits") else component.index
    return site, component.layer, unit, component.position and get_token_indices(pair, component.position)
