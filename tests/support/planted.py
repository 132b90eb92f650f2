"""A two-layer model whose circuit is known by construction, and its task: repeat the first token.

Head 0.1 copies the token at position 0 to every position, and head 1.2 copies that to the logits. Head 1.0 duplicates
head 1.2 with a small negative gain. All other weights are low-amplitude noise.
"""

import random

import torch
import transformers

from circuits import PromptPair, Task
from circuits.models.bridges import build_bridge

VOCAB_SIZE = 8
HEADS = {"a0.h1", "a1.h2"}
EDGES = {"input->a0.h1<v>", "a0.h1->a1.h2<v>", "a1.h2->logits"}
NEGATIVE_HEAD = "a1.h0"

D_MODEL = 40
D_HEAD = 10
# Subspaces of the residual stream.
TOKEN_SUBSPACE = slice(0, 8)
COPY_SUBSPACE = slice(8, 16)
ANSWER_SUBSPACE = slice(16, 24)
FIRST_POSITION_DIMENSION = 24


def build_model(opposition=0.05, doubled=False):
    """Return `build_huggingface_model(opposition, doubled)` as a TransformerLens model."""
    return build_bridge(build_huggingface_model(opposition, doubled), "planted")


def build_huggingface_model(opposition=0.05, doubled=False):
    """Build the model as a `GPT2LMHeadModel`.

    Args:
        opposition: The magnitude of the gain of `NEGATIVE_HEAD`.
        doubled: Whether heads 0.3 and 1.1 duplicate heads 0.1 and 1.2, each with a gain of 0.5.
    """
    sizes = {"vocab_size": VOCAB_SIZE, "n_embd": D_MODEL, "n_layer": 2, "n_head": 4, "n_inner": 7, "n_positions": 6}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    config.tie_word_embeddings = False
    config.layer_norm_epsilon = 1e4  # epsilon dominates the variance, so each norm is approximately linear
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        is_norm_scale = "ln_" in name and "weight" in name
        weight.copy_(torch.randn(weight.shape, generator=generator) * 0.005 + 100 * is_norm_scale)

    identity = torch.eye(VOCAB_SIZE)
    model.transformer.wte.weight[:, TOKEN_SUBSPACE] += identity
    model.transformer.wpe.weight[0, FIRST_POSITION_DIMENSION] += 1
    model.lm_head.weight[:, ANSWER_SUBSPACE] += 5 * identity
    gain = 0.5 if doubled else 1
    _add_copying_head(model, 0, 1, TOKEN_SUBSPACE, COPY_SUBSPACE, gain)
    _add_copying_head(model, 1, 2, COPY_SUBSPACE, ANSWER_SUBSPACE, gain)
    _add_copying_head(model, 1, 0, COPY_SUBSPACE, ANSWER_SUBSPACE, -opposition)
    if doubled:
        _add_copying_head(model, 0, 3, TOKEN_SUBSPACE, COPY_SUBSPACE, gain)
        _add_copying_head(model, 1, 1, COPY_SUBSPACE, ANSWER_SUBSPACE, gain)
    return model


def _add_copying_head(model, layer, head, input_subspace, output_subspace, gain):
    """Make `head` attend to position 0, and copy `input_subspace` to `output_subspace` with the factor `gain`."""
    attention = model.transformer.h[layer].attn
    identity = torch.eye(VOCAB_SIZE)
    query_offset = D_HEAD * head
    key_offset = D_MODEL + query_offset
    value_offset = 2 * D_MODEL + query_offset
    attention.c_attn.bias[query_offset] += 6
    attention.c_attn.weight[FIRST_POSITION_DIMENSION, key_offset] += 6
    attention.c_attn.weight[input_subspace, value_offset : value_offset + VOCAB_SIZE] += identity
    attention.c_proj.weight[query_offset : query_offset + VOCAB_SIZE, output_subspace] += gain * identity


def build_task(n=48, seed=0):
    """Build a task of `n` pairs whose prompts differ only in the first token, which is the answer."""
    rng = random.Random(seed)
    pairs = []
    for _ in range(n):
        answer, wrong = rng.sample(range(VOCAB_SIZE), 2)
        suffix = rng.choices(range(VOCAB_SIZE), k=rng.randint(3, 5))
        template = len(suffix) * 10 + suffix[0] % 3
        pairs.append(PromptPair([answer, *suffix], [wrong, *suffix], answer, wrong, template=template))
    return Task(pairs, name="repeat")


def build_examples(n=240, kinds=4):
    """Build `n` examples for `studies.importance`, with `kinds` functions.

    The first token is both the function and the answer. Three distractors from the same range follow it.
    """
    rng = random.Random(0)
    examples = []
    for index in range(n):
        function = index % kinds
        prompt = [function, *rng.choices(range(kinds), k=3), rng.randrange(VOCAB_SIZE)]
        examples.append((prompt, function, function))
    return examples
