"""Times a head sweep for a layer-5 attention weight of GPT-2, beside a plain Hugging Face hook loop.

The metric is induction head 5.5's attention from the repeated name to the token after its first mention. The loop
runs all pairs as one batch per head. It is timed on a sample of heads, since each of its passes costs the same, and
scaled to all 144 heads and to the 60 heads below layer 5. Target: 15 times faster than the loop over all heads.

    python benchmarks/attention_metric.py [PAIR_COUNT]
"""

import sys

import numpy as np
import torch
from timing import print_hardware, print_header, print_row, rename_task, time_call
from transformers import AutoModelForCausalLM

import circuits
from circuits import tasks
from circuits.prompts.encoding import encode_task

LAYER, HEAD = 5, 5
METRIC = circuits.AttentionMetric((LAYER, HEAD), "S2", "S1+1")
SAMPLED_HEADS = [(0, 1), (2, 2), (3, 0), (4, 11)]
TARGET_SPEEDUP = 15


class HookLoop:
    """Patches one head per forward pass, with PyTorch hooks on the Hugging Face model."""

    def __init__(self, encoded_pairs, device):
        self.model = AutoModelForCausalLM.from_pretrained("gpt2", attn_implementation="eager").to(device).eval()
        self.clean_ids, self.corrupt_ids = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(pair.get_prompt(side)) for pair in encoded_pairs], True).to(
                device
            )
            for side in ("clean", "corrupt")
        )
        self.queries, self.keys = ([pair.positions[name].start for pair in encoded_pairs] for name in METRIC.positions)
        self.projections = [block.attn.c_proj for block in self.model.transformer.h]
        self.corrupt_z = []
        handles = [
            projection.register_forward_pre_hook(lambda _, inputs: self.corrupt_z.append(inputs[0]))
            for projection in self.projections
        ]
        self.read_attention(self.corrupt_ids)
        for handle in handles:
            handle.remove()
        self.clean_values = self.read_attention(self.clean_ids)

    @torch.no_grad()
    def read_attention(self, ids):
        pattern = self.model(ids, output_attentions=True, use_cache=False).attentions[LAYER]
        return pattern[range(len(ids)), HEAD, self.queries, self.keys].cpu().numpy()

    def measure_change(self, layer, head):
        columns = slice(64 * head, 64 * (head + 1))

        def patch_head(_, inputs):
            z = inputs[0].clone()
            z[..., columns] = self.corrupt_z[layer][..., columns]
            return (z,)

        with self.projections[layer].register_forward_pre_hook(patch_head):
            return (self.clean_values - self.read_attention(self.clean_ids)).mean()


def main(pair_count=16):
    model = circuits.load_model("gpt2")
    device = next(model.parameters()).device
    print_hardware(device)
    task = tasks.ioi(model, pair_count, corruption="abc", metric=METRIC)
    circuits.summarize(model, task)  # validates the backend, which happens once per model
    duration, effects = time_call(lambda: circuits.patch(model, rename_task(task), direction="noise"), timeout=6.0)

    loop = HookLoop(encode_task(model, task), device)
    sample_duration, expected = time_call(lambda: [loop.measure_change(*head) for head in SAMPLED_HEADS])
    actual = effects.to_frame()["change"].iloc[[effects.index(head) for head in SAMPLED_HEADS]]
    print(f"The largest difference from the loop is {np.abs(actual - expected).max():.1e}.\n")

    print_header(f"Sweep of {pair_count} pairs", "Seconds", "Ratio")
    print_row("`patch`, with its clean and corrupt runs", f"{duration:.2f}", "1")
    for label, head_count in (("all 144 heads", 144), (f"the {12 * LAYER} heads below layer {LAYER}", 12 * LAYER)):
        loop_duration = sample_duration / len(SAMPLED_HEADS) * (head_count + 2)
        print_row(f"Hook loop over {label}", f"{loop_duration:.1f}", f"{loop_duration / duration:.1f}")
    print(f"\nThe target for all heads is {TARGET_SPEEDUP}.\n\n{effects.top(4)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
