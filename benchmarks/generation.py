"""Time greedy generation from 16 prompts under 8 edits, beside Hugging Face's `generate` with hooks in the same run.

    python benchmarks/generation.py [--model gpt2] [--tokens 24] [--device cpu]

Each side also generates the unedited replies, and no reply stops early. Our time includes tokenisation, and excludes
the one-off validation of a newly loaded model. Both hook loops have a key-value cache.
"""

import argparse
import os
from contextlib import nullcontext

os.environ["TQDM_DISABLE"] = "1"

import torch
import transformers
from timing import print_hardware, print_header, print_row, time_call

import circuits

EDIT_COUNT = 8
PROMPT_COUNT = 16
UNBATCHED_PROMPT_COUNT = 2  # the loop over single prompts is extrapolated from this many, under one edit


def generate_with_hook(hf_model, inputs, head, token_count):
    """Return the tokens that `hf_model` generates from `inputs` with the (layer, index) `head` zeroed, unless None."""
    blocks = getattr(hf_model.base_model, "h", None) or hf_model.base_model.layers

    def zero_head(_, args):
        z = args[0].clone()
        z.unflatten(-1, (hf_model.config.num_attention_heads, -1))[:, :, head[1]] = 0
        return (z,)

    hook = nullcontext()
    if head is not None:
        block = blocks[head[0]]
        projection = block.attn.c_proj if hasattr(block, "attn") else block.self_attn.o_proj
        hook = projection.register_forward_pre_hook(zero_head)
    with hook:
        output = hf_model.generate(**inputs, max_new_tokens=token_count, do_sample=False, eos_token_id=None)
    return output[:, -token_count:].tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2", help="GPT-2 or a model with Llama's module names")
    parser.add_argument("--tokens", type=int, default=24, help="tokens per reply")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    token_count = arguments.tokens
    model = circuits.load_model(arguments.model, device=arguments.device, dtype="float32")
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    hf_model.to(arguments.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    hf_model.generation_config.pad_token_id = tokenizer.pad_token_id

    prompts = [pair.clean for pair in circuits.tasks.ioi(model, PROMPT_COUNT)]
    heads = [(index * model.cfg.n_layers // EDIT_COUNT, index % model.cfg.n_heads) for index in range(EDIT_COUNT)]
    task = circuits.Task.from_texts([tokenizer.bos_token + prompt for prompt in prompts])

    def generate_variants():
        variants = [{head: "zero"} for head in heads]
        return circuits.generate_text(model, task, variants, max_new_tokens=token_count, stop_at_eos=False)

    def run_hook_loop(pairs, loop_heads):
        texts = [pair.clean for pair in pairs]
        inputs = tokenizer(texts, add_special_tokens=False, padding=True, return_tensors="pt").to(arguments.device)
        return [generate_with_hook(hf_model, inputs, head, token_count) for head in loop_heads]

    print_hardware(arguments.device)
    circuits.generate_text(model, [0] * 128, max_new_tokens=token_count)  # validates the model
    our_seconds, result = time_call(generate_variants)
    batched_seconds, expected = time_call(lambda: run_hook_loop(task, [None, *heads]))
    single_seconds, _ = time_call(lambda: [run_hook_loop([pair], heads[:1]) for pair in task[:UNBATCHED_PROMPT_COUNT]])
    single_seconds *= (EDIT_COUNT + 1) * PROMPT_COUNT / UNBATCHED_PROMPT_COUNT

    print_header("Method", "Seconds", "Ratio to ours")
    print_row("generate_text", f"{our_seconds:.2f}", "1")
    print_row("Hook loop, all prompts in one batch", f"{batched_seconds:.2f}", f"{batched_seconds / our_seconds:.1f}")
    print_row("Hook loop, one prompt at a time", f"{single_seconds:.0f}*", f"{single_seconds / our_seconds:.1f}")
    is_equal = (torch.tensor(result.run_token_ids) == torch.tensor(expected)).all(2)
    print(f"\n{int(is_equal.sum())} of {is_equal.numel()} replies equal the hook loop's, token for token.")
    print(f"* Extrapolated from {UNBATCHED_PROMPT_COUNT} replies.")


if __name__ == "__main__":
    main()
