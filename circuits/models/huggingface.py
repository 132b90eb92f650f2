"""Load a Hugging Face model from the Hub or a directory, using only transformers.

This module avoids `TransformerBridge.boot_transformers`, which runs `pip install torchvision` for multimodal models,
imports remote code for some architectures, and replaces the tokenizer.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
lazy from huggingface_hub.errors import RevisionNotFoundError
lazy from transformer_lens.model_bridge.sources import transformers as transformers_source
lazy from transformer_lens.supported_models import MODEL_ALIASES
lazy from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

# Older checkpoints store these constant buffers, which current model classes do not load.
STALE_BUFFERS = ("attn.bias", "attention.bias", "masked_bias", "inv_freq")


def resolve_model_name(name: str) -> str:
    """Resolve `name` to an absolute directory path, or from a TransformerLens alias (gpt2-small) to its Hub name."""
    if (directory := Path(name).expanduser()).is_dir():
        return str(directory.resolve())
    return next((hub_name for hub_name, aliases in MODEL_ALIASES.items() if name in aliases), name)


def load_module(name: str, dtype: torch.dtype, placement: dict[str, Any], revision: str | None) -> Any:
    """Load the Hugging Face model `name` in `dtype`, on the `device` or `device_map` in `placement`.

    Raises:
        ValueError: If the model cannot be read, or if its checkpoint has missing or unexpected keys.
    """
    hub_options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    with explain_load_errors(name, revision), torch.random.fork_rng(devices=[]):
        config = AutoConfig.from_pretrained(name, **hub_options)
        if hasattr(config, "vision_config"):
            model_class = AutoModelForImageTextToText
        else:
            architecture = transformers_source.determine_architecture_from_hf_config(config)
            model_class = transformers_source.get_hf_model_class_for_architecture(architecture)
        module, loading_report = model_class.from_pretrained(
            name,
            dtype=dtype,
            device_map=placement.get("device_map") or placement["device"],
            attn_implementation=None if has_unreliable_eager_attention(config) else "eager",
            output_loading_info=True,
            **hub_options,
        )
    _check_loading_report(name, loading_report)
    _align_parameters(module)
    # transformers loads some modules in float32 regardless of `dtype`. A quantiser's dtypes must be preserved.
    return module if getattr(module, "hf_quantizer", None) else cast_parameters(module, dtype)


def _align_parameters(module: Any) -> None:
    """Copy each parameter of `module` whose address is not a multiple of its element size, which slows matmuls.

    Parameters are memory-mapped from the checkpoint, and in older ones, such as GPT-2's, the header is not padded.
    """
    for weight in module.parameters():
        if weight.is_cpu and weight.data_ptr() % weight.itemsize:
            weight.data = weight.data.clone()


def has_unreliable_eager_attention(config: Any) -> bool:
    """Return whether eager attention must be validated against the default implementation for `config`.

    Some versions of transformers apply Falcon's ALiBi bias twice in eager attention.
    """
    return config.model_type == "falcon" and config.alibi


def cast_parameters(module: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point parameters of `module` to `dtype` in place, and return `module`.

    As in `from_pretrained`, buffers are not cast, because rotary frequencies require float32.
    """
    for weight in module.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)
    return module


def extract_text_model(module: Any) -> Any:
    """Return a causal language model that references the decoder and the unembedding of the multimodal `module`."""
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(module.config.get_text_config())
    text_model.model = module.model.language_model
    text_model.lm_head = module.lm_head
    return text_model


@contextmanager
def explain_load_errors(name: str, revision: str | None) -> Iterator[None]:
    """Convert an exception from loading `name` at `revision` to a `ValueError` that states the cause and the fix."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (SafetensorError, RecursionError, json.JSONDecodeError, RuntimeError) as error:
        advice = "Its files are damaged, incomplete or inconsistent: copy or download them again."
        raise _build_load_error(name, advice, error) from error
    except (OSError, ValueError) as error:
        advice = "Pass a Hugging Face Hub name, such as gpt2, or a directory."
        if "trust_remote_code" in str(error):
            advice = "It requires remote code, which is never executed. Load it with transformers, and pass the model."
        elif Path(name).is_dir():
            advice = "Check that the directory contains a complete model, as written by save_pretrained."
        elif revision is not None or isinstance(error.__cause__, RevisionNotFoundError):
            advice = f"Check the name, and that its page on the Hugging Face Hub lists the revision {revision!r}."
        raise _build_load_error(name, advice, error) from error


def _check_loading_report(name: str, loading_report: dict[str, Any]) -> None:
    """Raise a `ValueError` if `loading_report` lists missing or unexpected keys.

    transformers initialises missing weights randomly, and only logs a warning.
    """
    missing_keys = sorted(loading_report["missing_keys"])
    unexpected_keys = sorted(key for key in loading_report["unexpected_keys"] if not key.endswith(STALE_BUFFERS))
    problems = []
    if missing_keys:
        problems.append(f"missing keys {_format_keys(missing_keys)}")
    if unexpected_keys:
        problems.append(f"unexpected keys {_format_keys(unexpected_keys)}")
    if problems:
        raise ValueError(
            f"The weights of {name} do not match its config: {'; '.join(problems)}. Save the model again "
            "with save_pretrained, without any wrapper such as torch.compile's."
        )


def _format_keys(keys: list[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")


def _build_load_error(name: str, advice: str, error: Exception) -> ValueError:
    reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return ValueError(f"Could not load the model {name!r}. {advice} ({reason})")
