"""Build tiny random models and random tasks. All model dimensions differ, so that a transposed axis fails."""

import random
from importlib.metadata import version

import pytest
import tokenizers
import torch
import transformer_lens
import transformers

from circuits import PromptPair, Task, studies, summarize
from circuits.models.bridges import build_bridge

VOCAB_SIZE = 53
CONTEXT_LENGTH = 40
_COMMON_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT_LENGTH,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DENSE = {**_COMMON_SIZES, "intermediate_size": 37}
_GROUPED_QUERY = {**_DENSE, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**_COMMON_SIZES, n_inner=37),
    "pythia": lambda: transformers.GPTNeoXConfig(**_DENSE, rotary_pct=0.7),
    "llama": lambda: transformers.LlamaConfig(**_GROUPED_QUERY),
    "mistral": lambda: transformers.MistralConfig(**_GROUPED_QUERY, sliding_window=5),
    "qwen2": lambda: transformers.Qwen2Config(**_GROUPED_QUERY),
    "qwen3": lambda: transformers.Qwen3Config(**_GROUPED_QUERY, head_dim=10),
    "olmo": lambda: transformers.OlmoConfig(**_GROUPED_QUERY, clip_qkv=1.5),
    "olmo2": lambda: transformers.Olmo2Config(**_GROUPED_QUERY),
    "gemma2": lambda: transformers.Gemma2Config(
        **_GROUPED_QUERY,
        head_dim=10,
        sliding_window=5,
        query_pre_attn_scalar=7,
        attn_logit_softcapping=3.0,
        final_logit_softcapping=4.0,
    ),
    "gptj": lambda: transformers.GPTJConfig(**_COMMON_SIZES, n_inner=37, rotary_dim=4),
    "opt": lambda: transformers.OPTConfig(**_COMMON_SIZES, ffn_dim=37, word_embed_proj_dim=24),
    "bloom": lambda: transformers.BloomConfig(**_COMMON_SIZES),
}
HOOKS_ONLY_FAMILIES = ("gptj", "opt", "bloom")
# Most tests run on these families. tests/models/test_families.py also runs on those that are added below.
CORE_FAMILIES = tuple(name for name in CONFIGS if name not in HOOKS_ONLY_FAMILIES)
_SLIDING_WINDOW = {
    **_GROUPED_QUERY,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_GEMMA3 = {**_SLIDING_WINDOW, "head_dim": 10, "query_pre_attn_scalar": 7}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 4}
# Grouped matrix multiplication requires sizes that are multiples of 4.
_ROUTED_EXPERTS = {**_GROUPED_QUERY, "num_experts_per_tok": 2, "intermediate_size": 20}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED_EXPERTS = {
    **_ROUTED_EXPERTS,
    **_HYBRID,
    "num_experts": 5,
    "moe_intermediate_size": 12,
    "shared_expert_intermediate_size": 7,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 2.0],
    "long_factor": [3.0, 5.0],
    "partial_rotary_factor": 0.7,
}
CONFIGS |= {
    "olmo3": lambda: transformers.Olmo3Config(**_SLIDING_WINDOW),
    "gemma3": lambda: transformers.Gemma3TextConfig(**_GEMMA3),
    "gemma3-multimodal": lambda: transformers.Gemma3Config(
        text_config=_GEMMA3, vision_config={**_VISION, "image_size": 8}, mm_tokens_per_image=4
    ),
    "phi3": lambda: transformers.Phi3Config(**_GROUPED_QUERY, sliding_window=5),
    "phi4-mini": lambda: transformers.Phi3Config(
        **_GROUPED_QUERY, original_max_position_embeddings=20, rope_parameters={**_LONG_ROPE, "rope_theta": 1e4}
    ),
    "smollm3": lambda: transformers.SmolLM3Config(**_GROUPED_QUERY, no_rope_layers=[1, 0, 1]),
    "granite": lambda: transformers.GraniteConfig(
        **_GROUPED_QUERY,
        embedding_multiplier=3.0,
        residual_multiplier=0.6,
        logits_scaling=2.0,
        attention_multiplier=0.3,
    ),
    "mixtral": lambda: transformers.MixtralConfig(**_ROUTED_EXPERTS, num_local_experts=5, sliding_window=5),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(
        **_ROUTED_EXPERTS, num_experts=5, moe_intermediate_size=12, mlp_only_layers=[1]
    ),
    "olmoe": lambda: transformers.OlmoeConfig(**_ROUTED_EXPERTS, num_experts=5),
    "gpt-oss": lambda: transformers.GptOssConfig(**_ROUTED_EXPERTS, num_local_experts=5, head_dim=10, sliding_window=5),
    "qwen3.5": lambda: transformers.Qwen3_5TextConfig(**_GROUPED_QUERY, **_HYBRID),
    "qwen3.5-multimodal": lambda: transformers.Qwen3_5Config(
        text_config={**_GROUPED_QUERY, **_HYBRID},
        vision_config={"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 24},
    ),
    "qwen3.5-moe": lambda: transformers.Qwen3_5MoeTextConfig(**_SHARED_EXPERTS),
    "qwen3-next": lambda: transformers.Qwen3NextConfig(**_SHARED_EXPERTS),
    "deepseek-v3": lambda: transformers.DeepseekV3Config(
        **_ROUTED_EXPERTS | {"num_key_value_heads": 4, "moe_intermediate_size": 12, "first_k_dense_replace": 1},
        **{"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "kv_lora_rank": 9, "q_lora_rank": 13},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 7},
    ),
}
HAS_HOOKED_TRANSFORMER = version("transformer-lens").startswith("3.")
requires_hooked_transformer = pytest.mark.skipif(
    not HAS_HOOKED_TRANSFORMER, reason="TransformerLens 4 has no HookedTransformer"
)
UNEQUAL_LENGTH_TASK = Task([PromptPair([5, 6, 7, 8, 9, 10], [5, 6, 20, 9, 10], 3, 4)], align_end=True)
# For each direction: the source-prompt index that is aligned with each base-prompt token of UNEQUAL_LENGTH_TASK.
ALIGNED_POSITIONS = {"noise": [0, 1, 2, 2, 3, 4], "denoise": [0, 1, 3, 4, 5]}


def randomise_weights(module, seed):
    """Overwrite all parameters of `module` with noise large enough that every norm and bias affects the logits."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            is_gain = weight.ndim == 1 and name.endswith(("weight", ".w"))
            weight.copy_(1 + 0.2 * noise if is_gain else 0.25 * noise)
    return module.eval()


def build_hugging_face_model(family, seed=0):
    """Return a random Hugging Face model of `family`, with eager attention."""
    is_multimodal = "multimodal" in family
    model_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    return randomise_weights(model_class.from_config(CONFIGS[family](), attn_implementation="eager"), seed)


def build_model(family="gpt2", seed=0):
    """Return a bridge around `build_hugging_face_model(family, seed)`, without a tokenizer."""
    return build_bridge(build_hugging_face_model(family, seed), f"tiny-{family}")


def build_toy_model(kind="bridge", seed=0, **settings):
    """Return a random bridge or `HookedTransformer` (`kind="hooked"`) from a TransformerLens config with `settings`."""
    sizes = {"d_model": 24, "d_head": 6, "d_mlp": 37, "n_heads": 4, "n_layers": 3}
    settings = {**sizes, "n_ctx": CONTEXT_LENGTH, "d_vocab": VOCAB_SIZE, "act_fn": "gelu", **settings}
    if kind == "hooked":
        config = transformer_lens.HookedTransformerConfig(**settings)
        return randomise_weights(transformer_lens.HookedTransformer(config), seed)
    from transformer_lens.config import TransformerBridgeConfig
    from transformer_lens.model_bridge import TransformerBridge

    return randomise_weights(TransformerBridge.boot_native(TransformerBridgeConfig(**settings)), seed)


def build_task(pair_count=5, seed=0, lengths=(4, 11), answer_lengths=(1, 1), **settings):
    """Return a random task. `lengths` and `answer_lengths` are inclusive ranges of token counts.

    The prompts first differ at token 0 in pair 0, at the last token in pair 1, and at a random token in other pairs.
    """
    rng = random.Random(seed)
    pairs = []
    for pair_index in range(pair_count):
        clean = [rng.randrange(3, VOCAB_SIZE) for _ in range(rng.randint(*lengths))]
        first_difference = {0: 0, 1: len(clean) - 1}.get(pair_index, rng.randrange(len(clean)))
        corrupt = list(clean)
        for index in range(first_difference, len(clean)):
            if index == first_difference or rng.random() >= 0.5:
                corrupt[index] = 3 + (clean[index] + 7) % 50
        answer, wrong = (
            [[first_id, *rng.sample(range(3, VOCAB_SIZE), rng.randint(*answer_lengths) - 1)]]
            for first_id in rng.sample(range(3, VOCAB_SIZE), 2)
        )
        positions = {"word": rng.randrange(len(clean)), "span": (1, 3)}
        pairs.append(PromptPair(clean, corrupt, answer, wrong, positions=positions))
    return Task(pairs, **settings)


def orient_pairs(model, task):
    """Return `task` with prompts swapped so that `model` scores each clean prompt higher, which maximises the gap."""
    summary = summarize(model, task)
    pairs = (
        pair if is_oriented else PromptPair(pair.corrupt, pair.clean, pair.answer, pair.wrong, positions=pair.positions)
        for pair, is_oriented in zip(task, summary.clean > summary.corrupt, strict=True)
    )
    return task.replace(pairs=pairs)


def attach_word_tokenizer(model, words=None, bos="<s>"):
    """Assign a whitespace tokenizer over `words` to `model`. By default, id 1 is `bos` and id 7 is "w7"."""
    words = words or [bos if index == 1 else f"w{index}" for index in range(model.cfg.d_vocab)]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, words[0]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    model.tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=bos)
    return model


@torch.no_grad()
def build_questions(model, question_count=60):
    """Return random questions. At odd indices, the reference answer is the first word that `model` predicts."""
    rng = random.Random(0)
    device = next(model.parameters()).device
    questions = []
    while len(questions) < question_count:
        ids = rng.sample(range(3, VOCAB_SIZE), rng.randint(3, 5))
        predicted_id = int(model(torch.tensor([[1, *ids]], device=device))[0, -1].argmax())
        if predicted_id != 1:
            answer = f"w{predicted_id}" if len(questions) % 2 else "never"
            questions.append(studies.Question(" ".join(f"w{token_id}" for token_id in ids), answer, f"w{ids[1]}"))
    return questions
