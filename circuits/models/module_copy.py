"""Copy a Hugging Face or PEFT model, and bridge it with a check that its logits do not change."""

import copy
from typing import Any

import torch
from torch import nn

from .bridges import build_bridge, build_test_ids, compute_test_logits
from .huggingface import cast_parameters, has_unreliable_eager_attention
from .introspection import is_quantised
from .peft_adapters import check_embeddings, merge_adapter
from .validation import compute_relative_error, get_tolerance


def is_hugging_face_model(model: Any) -> bool:
    """Return whether `model` is a torch module with a Hugging Face config."""
    return isinstance(model, nn.Module) and hasattr(getattr(model, "config", None), "model_type")


def copy_module(module: Any, dtype: torch.dtype | None, device: str | None) -> Any:
    """Return a deep copy of `module` in eval mode, converted to `dtype` and `device` unless they are None.

    The copy is required because a bridge modifies the module that it wraps.
    """
    module = getattr(module, "_orig_mod", module)  # unwraps the result of torch.compile
    if is_quantised(module) and (dtype is not None or device is not None):
        raise ValueError("load_model cannot cast or move a quantised model. Omit dtype and device.")
    if module.get_output_embeddings() is None:
        raise ValueError(f"A {type(module).__name__} outputs no logits. Load it with AutoModelForCausalLM.")
    module = copy.deepcopy(module).eval()
    if dtype is not None:
        cast_parameters(module, dtype)
    return module if device is None else module.to(device)


@torch.no_grad()
def build_checked_bridge(module: Any, name: str, tokenizer: Any) -> Any:
    """Merge any adapter into `module` and bridge it. Raise a `ValueError` if either step changes its logits."""
    base_model = module.get_base_model() if hasattr(module, "get_base_model") else module
    config = base_model.config.get_text_config()
    weight = next(module.parameters())
    ids = build_test_ids(config.vocab_size, getattr(config, "max_position_embeddings", None)).to(weight.device)
    expected = module(input_ids=ids, use_cache=False).logits[0].float()
    tolerance = max(get_tolerance(weight.dtype), 0.005)

    merged_module = merge_adapter(module)
    if merged_module is not module:
        check_embeddings(merged_module)
        error = compute_relative_error(merged_module(input_ids=ids, use_cache=False).logits[0].float(), expected)
        if not error <= tolerance:
            raise ValueError(
                f"Merging the adapter into the weights changes the logits by {error:.1e}. "
                "Use an adapter for which PEFT's merge_and_unload is exact, such as a standard LoRA in float32."
            )

    model = build_bridge(merged_module, name, tokenizer)
    error = compute_relative_error(compute_test_logits(model).to(expected), expected)
    if error <= tolerance:
        return model
    if has_unreliable_eager_attention(base_model.config):
        raise ValueError(
            "The installed transformers applies Falcon's ALiBi twice in eager attention, which TransformerLens needs: "
            f"the logits differ from those of the default attention by {error:.1e}. Use a Falcon with alibi=False."
        )
    raise ValueError(
        f"Wrapping this {type(base_model).__name__} in a TransformerLens bridge changes its logits by {error:.1e}. "
        "Remove any user-defined hooks or code, or load it without quantisation."
    )
