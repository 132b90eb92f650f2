"""Build tiny random models whose layers differ in type or size: Gemma 4, and attention/state-space hybrids."""

import tiny
import transformers

COMMON_SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": 24,
    "num_attention_heads": 4,
    "max_position_embeddings": tiny.CONTEXT_LENGTH,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_GROUPED_QUERY = COMMON_SIZES | {"num_key_value_heads": 2, "intermediate_size": 20}
_HYBRID = _GROUPED_QUERY | {"num_hidden_layers": 3}
_MAMBA = {"mamba_n_heads": 6, "mamba_d_state": 4, "mamba_chunk_size": 4}
_GRANITE = {
    **_HYBRID,
    **_MAMBA,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 12,
    "residual_multiplier": 0.6,
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "attention_multiplier": 0.3,
}
_GEMMA = _GROUPED_QUERY | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 4.0}
_GEMMA_SHARED_KV = _GEMMA | {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
    "hidden_size_per_layer_input": 7,
}
_GEMMA_DENSE = _GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 12}
HETEROGENEOUS_CONFIGS = {
    "gemma4-shared": lambda: transformers.Gemma4TextConfig(**_GEMMA_SHARED_KV),
    "gemma4-dense": lambda: transformers.Gemma4TextConfig(**_GEMMA_DENSE),
    "gemma4-moe": lambda: transformers.Gemma4TextConfig(**_GEMMA_DENSE, **_GEMMA_EXPERTS),
    "gemma4-multimodal": lambda: transformers.Gemma4Config(text_config=_GEMMA_SHARED_KV),
    "jamba": lambda: transformers.JambaConfig(
        **_HYBRID, attn_layer_period=3, attn_layer_offset=1, expert_layer_offset=0, num_experts=5, mamba_d_state=4
    ),
    "bamba": lambda: transformers.BambaConfig(**_HYBRID, **_MAMBA, attn_layer_indices=[1]),
    "granite-h": lambda: transformers.GraniteMoeHybridConfig(**_GRANITE, num_local_experts=0, num_experts_per_tok=0),
    "granite-h-moe": lambda: transformers.GraniteMoeHybridConfig(
        **_GRANITE, num_local_experts=5, position_embedding_type="rope"
    ),
    "lfm2": lambda: transformers.Lfm2Config(
        **_HYBRID, layer_types=["conv", "full_attention", "conv"], block_multiple_of=4
    ),
    "nemotron-h": lambda: transformers.NemotronHConfig(
        **_GROUPED_QUERY,
        layers_block_type=["mamba", "attention", "mlp"],
        head_dim=10,
        n_groups=2,
        chunk_size=4,
        mamba_num_heads=6,
        mamba_head_dim=8,
        ssm_state_size=4,
    ),
}


def build_heterogeneous_model(family):
    """Return a random Hugging Face model of `family`, with a distinct `layer_scalar` in each layer that has one."""
    config = HETEROGENEOUS_CONFIGS[family]()
    module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for index, buffer in enumerate(buffer for name, buffer in module.named_buffers() if "layer_scalar" in name):
        buffer.fill_(0.9 - 0.1 * index)
    return tiny.randomise_weights(module, 0)
