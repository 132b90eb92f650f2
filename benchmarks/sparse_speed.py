"""Measure the trainer's tokens per second and peak GPU memory, at context 64. Compilation and warm-up are not timed.

python benchmarks/sparse_speed.py gpt2 --batch-size 256 --compile
python benchmarks/sparse_speed.py olmo-7b llama-7b --batch-size 32    # random bfloat16 weights of those shapes
"""

import argparse
import gc

import torch
import transformers
from timing import print_header, print_row, time_call

import circuits
from circuits.engine import ModelRuntime, distributed
from circuits.models.bridges import build_bridge
from circuits.sparse.training import Trainer
from circuits.sparse.training_config import TrainingConfig

SIZES = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
SHAPES = {
    "olmo-7b": transformers.Olmo2Config(vocab_size=100352, **SIZES),
    "llama-7b": transformers.LlamaConfig(vocab_size=32000, **SIZES),
}
WARM_UP_STEPS = 3


def load_model(name):
    if name not in SHAPES:
        return circuits.load_model(name)
    with distributed.get_default_device():
        return build_bridge(
            transformers.AutoModelForCausalLM.from_config(SHAPES[name], dtype=torch.bfloat16).eval(), name
        )


def measure_tokens_per_second(model, config, compiled):
    """Train on log-uniform token ids, which give a batch about as many distinct ids as real text has."""
    window_count = config.batch_size * (config.steps + WARM_UP_STEPS)
    windows = (model.cfg.d_vocab ** torch.rand(window_count, config.context)).long() - 1
    trainer = Trainer(ModelRuntime(model, windows[:1].tolist()), windows, windows[:1], [], config, "", compiled)
    for _ in range(WARM_UP_STEPS):
        trainer.run_step()
    duration, _ = time_call(lambda: [trainer.run_step() for _ in range(config.steps - WARM_UP_STEPS)], max_repeats=1)
    return (config.steps - WARM_UP_STEPS) * config.batch_size * config.context / duration


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rank", type=int, default=64)
    parser.add_argument("--steps", type=int, default=20, help="that are timed")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    config = TrainingConfig(rank=arguments.rank, batch_size=arguments.batch_size, steps=arguments.steps + WARM_UP_STEPS)
    print_header("Model", "Tokens per second", "Peak GPU memory (GiB)")
    for name in arguments.models:
        rate, peak = measure_tokens_per_second(load_model(name), config, arguments.compile), ""
        if torch.cuda.is_available():
            peak = f"{torch.cuda.max_memory_allocated() / 2**30:.1f}"
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        print_row(name, f"{rate:,.0f}", peak)


if __name__ == "__main__":
    main()
