"""Patching sweeps by TransformerLens's functions, or by a hook loop where it has none."""

import time
from contextlib import suppress
from functools import partial

import torch
from transformer_lens import patching

from circuits.prompts.encoding import encode_task

SWEEP_FUNCTIONS = {
    "head": patching.get_act_patch_attn_head_out_all_pos,
    "v": patching.get_act_patch_attn_head_v_all_pos,
    "resid": patching.get_act_patch_resid_pre,  # by position
}


class TransformerLensPeer:
    """Denoising sweeps on a task whose prompts have equal lengths.

    Each component costs the same full forward passes, so the time of a sweep can be extrapolated from a sample.
    """

    def __init__(self, model, task):
        pairs = encode_task(model, task)
        device = next(model.parameters()).device
        self.model = model
        self.clean = torch.tensor([pair.clean for pair in pairs], device=device)
        self.corrupt = torch.tensor([pair.corrupt for pair in pairs], device=device)
        self.answers = torch.tensor([[pair.answers[0][0], pair.wrong[0][0]] for pair in pairs], device=device)

    def compute_logit_difference(self, logits):
        correct, wrong = logits[:, -1].gather(1, self.answers).T
        return (correct - wrong).mean()

    @torch.no_grad()
    def time_sweep(self, sweep, component_count, timeout):
        """Return the seconds for `component_count` components, and the effects of those that ran before `timeout`."""
        start = time.perf_counter()
        logits, cache = self.model.run_with_cache(self.clean)
        clean = self.compute_logit_difference(logits)
        corrupt = self.compute_logit_difference(self.model(self.corrupt))
        sweep_start = time.perf_counter()
        metric_values = []

        def record_metric(logits):
            metric_values.append(self.compute_logit_difference(logits))
            if time.perf_counter() - sweep_start > timeout:
                raise TimeoutError
            return metric_values[-1]

        with suppress(TimeoutError):
            sweep(cache, record_metric)
        effects = ((torch.stack(metric_values) - corrupt) / (clean - corrupt)).cpu().numpy()
        return sweep_start - start + (time.perf_counter() - sweep_start) * component_count / len(effects), effects

    def build_sweep(self, site):
        """Return a function of the clean cache and the metric that patches every component of `site`."""
        if site in SWEEP_FUNCTIONS:
            return partial(SWEEP_FUNCTIONS[site], self.model, self.corrupt)

        def patch_layers(cache, metric):
            for layer in range(self.model.cfg.n_layers):
                name = f"blocks.{layer}.hook_{site}_out"
                hook = partial(_copy_activation, cache[name], slice(None))
                metric(self.model.run_with_hooks(self.corrupt, fwd_hooks=[(name, hook)]))

        return patch_layers

    def build_path_sweep(self, receivers):
        """Return a sweep of paths from each earlier head into the queries of `receivers`, or else into the logits."""
        model = self.model
        head_hook_names = [f"blocks.{layer}.attn.hook_z" for layer in range(model.cfg.n_layers)]
        queries = [(f"blocks.{layer}.attn.hook_q", head) for layer, head in receivers]

        def patch_paths(clean_cache, metric):
            _, corrupt_cache = model.run_with_cache(self.corrupt, names_filter=head_hook_names)
            for layer in range(max((layer for layer, _ in receivers), default=model.cfg.n_layers)):
                for head in range(model.cfg.n_heads):
                    received = {}
                    sender = head_hook_names[layer]
                    hooks = [
                        (name, partial(_copy_activation, corrupt_cache[name], slice(None))) for name in head_hook_names
                    ]
                    hooks += [(sender, partial(_copy_activation, clean_cache[sender], head))]
                    hooks += [(name, partial(_record_activation, received, name)) for name, _ in queries]
                    logits = model.run_with_hooks(self.corrupt, fwd_hooks=hooks)
                    if receivers:
                        hooks = [(name, partial(_copy_activation, received[name], index)) for name, index in queries]
                        logits = model.run_with_hooks(self.corrupt, fwd_hooks=hooks)
                    metric(logits)

        return patch_paths


def _copy_activation(source, index, value, hook):
    value[:, :, index] = source[:, :, index]
    return value


def _record_activation(cache, name, value, hook):
    cache[name] = value.clone()
