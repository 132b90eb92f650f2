"""A head sweep as a batched hook loop on a plain Hugging Face model, which is the fastest peer on a GPU."""

import time
from functools import partial

import torch
from timing import synchronize

SEQUENCE_COUNTS = (1024, 4096)  # in one forward pass; the fastest is reported


def list_output_projections(model):
    return [module for name, module in model.named_modules() if name.endswith(("attn.c_proj", "self_attn.o_proj"))]


class BatchedSweep:
    """A denoising sweep over all heads. Each batch holds one copy of the corrupt prompts for each of many heads."""

    def __init__(self, model, clean, corrupt, answers):
        self.model = model
        self.clean = clean
        self.corrupt = corrupt
        self.answers = answers
        self.projections = list_output_projections(model)
        self.head_count = model.config.num_attention_heads

    def run_with_hooks(self, ids, hooks):
        """Return the mean logit difference of each copy of the prompts in `ids`."""
        handles = [module.register_forward_pre_hook(hook) for module, hook in hooks]
        logits = self.model(ids, logits_to_keep=1, use_cache=False).logits[:, 0]
        for handle in handles:
            handle.remove()
        right, wrong = logits.gather(1, self.answers.repeat(len(ids) // len(self.answers), 1)).float().T
        return (right - wrong).view(-1, len(self.answers)).mean(1)

    def patch_heads(self, clean_outputs, heads):
        """Patch one head in each copy of the corrupt prompts. `heads` is a range of indices over all layers."""

        def replace_heads(layer, module, args):
            outputs = args[0].view(len(heads), *self.corrupt.shape, self.head_count, -1)
            first, stop = max(heads.start, layer * self.head_count), min(heads.stop, (layer + 1) * self.head_count)
            copies = torch.arange(first - heads.start, stop - heads.start, device=outputs.device)
            indices = (copies + heads.start) % self.head_count
            outputs[copies, :, :, indices] = clean_outputs[layer].view(outputs.shape[1:])[:, :, indices].movedim(2, 0)
            return outputs.view_as(args[0])

        layers = range(heads.start // self.head_count, (heads.stop - 1) // self.head_count + 1)
        hooks = [(self.projections[layer], partial(replace_heads, layer)) for layer in layers]
        return self.run_with_hooks(self.corrupt.repeat(len(heads), 1), hooks)

    @torch.no_grad()
    def time_sweep(self, sequence_count, timeout):
        """Return the sweep's seconds and effects. After `timeout` seconds, the time is extrapolated."""
        start = time.perf_counter()
        clean_outputs = []
        hooks = [(module, lambda _, args: clean_outputs.append(args[0])) for module in self.projections]
        clean, corrupt = self.run_with_hooks(self.clean, hooks), self.run_with_hooks(self.corrupt, [])
        synchronize()
        sweep_start = time.perf_counter()
        total = len(self.projections) * self.head_count
        copy_count = max(sequence_count // len(self.corrupt), 1)
        scores = []
        for first in range(0, total, copy_count):
            scores.append(self.patch_heads(clean_outputs, range(first, min(first + copy_count, total))))
            synchronize()
            if time.perf_counter() - sweep_start > timeout:
                break
        effects = ((torch.cat(scores) - corrupt) / (clean - corrupt)).cpu().numpy()
        return sweep_start - start + (time.perf_counter() - sweep_start) * total / len(effects), effects

    def time_fastest(self, timeout=0.7):
        """Return the fastest of two runs at each batch size."""
        runs = [self.time_sweep(count, timeout) for count in SEQUENCE_COUNTS for _ in range(2)]
        return min(runs, key=lambda run: run[0])
