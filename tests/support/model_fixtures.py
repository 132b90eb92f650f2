"""Build, save and adapt the Hugging Face models that several loading and validation tests use."""

import numpy as np
import peft
import safetensors.torch
import tiny
import torch
import transformers

TEST_IDS = torch.tensor([[3, 9, 27, 5, 8]])
MULTI_HEAD_SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 64,
    "max_position_embeddings": 40,
    "pad_token_id": 0,
}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 0,
    "moe_intermediate_size": 16,
}
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_TWO_LAYER_CONFIGS = {
    "gemma3": lambda: transformers.Gemma3TextConfig(**MULTI_HEAD_SIZES, head_dim=8),
    "olmo3": lambda: transformers.Olmo3Config(**MULTI_HEAD_SIZES, eos_token_id=2),
    "granite": lambda: transformers.GraniteConfig(**MULTI_HEAD_SIZES, residual_multiplier=0.7),
    "mixtral": lambda: transformers.MixtralConfig(**MULTI_HEAD_SIZES, num_local_experts=4),
    "glm4_moe": lambda: transformers.Glm4MoeConfig(**MULTI_HEAD_SIZES, **_ROUTED_EXPERTS, head_dim=8),
    "deepseek": lambda: transformers.DeepseekV3Config(**MULTI_HEAD_SIZES, **_ROUTED_EXPERTS, **_LATENT),
    "llama": lambda: transformers.LlamaConfig(**MULTI_HEAD_SIZES | {"hidden_size": 64, "intermediate_size": 128}),
}


def build_two_layer_model(family):
    """Return a random two-layer Hugging Face model of `family`, with widths that are powers of two."""
    module = transformers.AutoModelForCausalLM.from_config(_TWO_LAYER_CONFIGS[family](), attn_implementation="eager")
    return tiny.randomise_weights(module, 0)


def save_tiny_llama(directory, transform_weights=lambda weights: weights):
    """Save the tiny Llama to `directory`, with `transform_weights` applied to its state dict. Return `directory`."""
    tiny.build_hugging_face_model("llama").save_pretrained(directory)
    path = directory / "model.safetensors"
    weights = transform_weights(safetensors.torch.load_file(path))
    safetensors.torch.save_file({key: weight.clone() for key, weight in weights.items()}, path)
    return directory


def add_random_adapter(base_model, scale=0.3, **settings):
    """Return a `PeftModel` with the LoRA `settings`, whose trainable parameters have random offsets of std `scale`."""
    model = peft.get_peft_model(base_model, peft.LoraConfig(**{"r": 2, "target_modules": ["v_proj"], **settings}))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += scale * torch.randn(weight.shape, generator=generator).to(weight)
    return model.eval()


@torch.no_grad()
def compute_logit_difference(model, ids, answer_id, wrong_id):
    """Return the last-position logit difference on `ids`, by calling a bridge or Hugging Face `model` directly."""
    output = model(torch.tensor([ids]))
    logits = getattr(output, "logits", output)[0, -1].float()
    return float(logits[answer_id] - logits[wrong_id])


def compute_clean_logit_differences(model, task):
    """Return `compute_logit_difference` for the clean prompt of each pair in `task`."""
    return np.array(
        [compute_logit_difference(model, pair.clean, pair.answers[0][0], pair.wrong_answers[0][0]) for pair in task]
    )
