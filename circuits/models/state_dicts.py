"""Load a Hugging Face model from a single state dict file with Hugging Face or TransformerLens key names."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
lazy from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config

from .huggingface import STALE_BUFFERS

STATE_DICT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")  # keys under which training checkpoints nest the state dict
GPT2_VOCAB_SIZE = 50_257
PADDED_VOCAB_SIZE = 50_304
StateDict = dict[str, Tensor]


def load_state_dict_model(path: Path, base: str | None) -> Any:
    """Build a float32 Hugging Face model from the weights at `path` and the config of `base` (default: GPT-2 small).

    Raises:
        ValueError: If the file or the config cannot be read, or if the keys or shapes do not match the config.
    """
    weights = _read_state_dict(path)
    try:
        config = GPT2Config() if base is None else AutoConfig.from_pretrained(base, trust_remote_code=False)
    except OSError, ValueError:
        raise ValueError(f"base is {base!r}, but it must name a model whose config matches {path.name}.") from None
    if "embed.W_E" in weights:
        weights = _convert_lens_state_dict(weights, config, path.name)
    weights = {key: _remove_vocab_padding(key, tensor, config.vocab_size) for key, tensor in weights.items()}
    config.tie_word_embeddings = config.tie_word_embeddings and "lm_head.weight" not in weights

    with torch.random.fork_rng(devices=[]):
        module = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if "lm_head.bias" in weights and module.lm_head.bias is None:
        module.lm_head.bias = torch.nn.Parameter(torch.zeros(config.vocab_size))
    prefix = f"{module.base_model_prefix}."
    if not any(key.startswith(prefix) for key in weights):
        weights = {prefix + key: tensor for key, tensor in weights.items()}

    tied_keys = ("lm_head.weight",) if config.tie_word_embeddings else ()
    try:
        loading_report = module.load_state_dict(weights, strict=False)
        mismatches = [key for key in loading_report.missing_keys if key not in tied_keys]
        mismatches += [key for key in loading_report.unexpected_keys if not key.endswith(STALE_BUFFERS)]
    except RuntimeError as error:
        mismatches = [str(error).splitlines()[1].strip()]
    if mismatches:
        raise ValueError(
            f"The weights in {path.name} do not match {base or 'GPT-2 small'}: see {mismatches[0]}. "
            "Pass the model that they were trained from as base=."
        )
    return module.eval()


def _read_state_dict(path: Path) -> StateDict:
    """Read the tensors at `path` without executing pickled code, and strip `torch.compile` and DDP key prefixes."""
    try:
        content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError, IndexError:
        raise ValueError(
            f"{path} is damaged, or contains pickled objects, which are never executed. "
            "Save only the model's state_dict()."
        ) from None
    for key in WRAPPER_KEYS:
        if isinstance(content, Mapping) and isinstance(content.get(key), Mapping):
            content = content[key]
    if not isinstance(content, Mapping) or not all(isinstance(tensor, Tensor) for tensor in content.values()):
        raise ValueError(f"{path} is not a mapping from names to tensors. Save the model's state_dict().")
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", key): tensor for key, tensor in content.items()}


def _remove_vocab_padding(key: str, tensor: Tensor, vocab_size: int) -> Tensor:
    """Remove the rows of `tensor` that pad GPT-2's vocabulary. They are not tokens, but would enter the softmax."""
    has_vocab_axis = key.endswith(("wte.weight", "lm_head.weight", "lm_head.bias"))
    is_padded = has_vocab_axis and vocab_size == GPT2_VOCAB_SIZE and len(tensor) == PADDED_VOCAB_SIZE
    return tensor[:vocab_size] if is_padded else tensor


def _convert_lens_state_dict(weights: StateDict, config: Any, filename: str) -> StateDict:
    """Convert `weights` from TransformerLens to GPT-2 key names, and set the sizes in `config` from their shapes.

    A folded layer norm has no stored parameters, so it receives unit gains and zero biases. Unrecognised keys are
    passed through, so that loading reports them.
    """
    if config.model_type != "gpt2" or "pos_embed.W_pos" not in weights:
        raise ValueError(f"{filename} is a TransformerLens state dict, which is supported only for GPT-2 models.")
    remaining = {key: tensor for key, tensor in weights.items() if not key.endswith((".mask", ".IGNORE"))}
    try:
        config.n_head, config.n_embd, _ = remaining["blocks.0.attn.W_Q"].shape
        config.n_positions = len(remaining["pos_embed.W_pos"])
        config.n_inner = len(remaining["blocks.0.mlp.b_in"])
        row_count = len(remaining["embed.W_E"])
        config.vocab_size = GPT2_VOCAB_SIZE if row_count == PADDED_VOCAB_SIZE else row_count
        config.n_layer = sum(key.endswith(".attn.W_Q") for key in remaining)

        decoder_weights = {"wte.weight": remaining.pop("embed.W_E"), "wpe.weight": remaining.pop("pos_embed.W_pos")}
        norm_names = {"ln_f": "ln_final"}
        for layer in range(config.n_layer):
            block_weights = _pop_block_weights(remaining, f"blocks.{layer}")
            decoder_weights |= {f"h.{layer}.{key}": tensor for key, tensor in block_weights.items()}
            norm_names |= {f"h.{layer}.ln_{number}": f"blocks.{layer}.ln{number}" for number in (1, 2)}
        for gpt2_name, lens_name in norm_names.items():
            decoder_weights[f"{gpt2_name}.weight"] = remaining.pop(f"{lens_name}.w", torch.ones(config.n_embd))
            decoder_weights[f"{gpt2_name}.bias"] = remaining.pop(f"{lens_name}.b", torch.zeros(config.n_embd))
        head_weights = {"lm_head.weight": remaining.pop("unembed.W_U").T, "lm_head.bias": remaining.pop("unembed.b_U")}
    except KeyError as error:
        raise ValueError(
            f"{filename} is a TransformerLens state dict without the key {error}. Save the complete state_dict()."
        ) from None
    return {f"transformer.{key}": tensor for key, tensor in decoder_weights.items()} | head_weights | remaining


def _pop_block_weights(weights: StateDict, prefix: str) -> StateDict:
    """Remove the projections of the block `prefix` from `weights`, and return them under GPT-2 key names."""
    qkv_weights = [
        rearrange(weights.pop(f"{prefix}.attn.W_{site}"), "head d d_head -> d (head d_head)") for site in "QKV"
    ]
    return {
        "attn.c_attn.weight": torch.cat(qkv_weights, 1),
        "attn.c_attn.bias": torch.cat([weights.pop(f"{prefix}.attn.b_{site}").flatten() for site in "QKV"]),
        "attn.c_proj.weight": weights.pop(f"{prefix}.attn.W_O").flatten(0, 1),
        "attn.c_proj.bias": weights.pop(f"{prefix}.attn.b_O"),
        "mlp.c_fc.weight": weights.pop(f"{prefix}.mlp.W_in"),
        "mlp.c_fc.bias": weights.pop(f"{prefix}.mlp.b_in"),
        "mlp.c_proj.weight": weights.pop(f"{prefix}.mlp.W_out"),
        "mlp.c_proj.bias": weights.pop(f"{prefix}.mlp.b_out"),
    }
