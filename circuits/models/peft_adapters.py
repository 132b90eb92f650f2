"""Load a PEFT adapter onto an unbridged Hugging Face model, and merge it into the weights."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .huggingface import extract_text_model
from .introspection import is_quantised

ADAPTER_CONFIG = "adapter_config.json"
_KEY_PREFIX = "base_model.model."  # PEFT prepends this to the base model's parameter names


def read_base_name(directory: Path) -> tuple[str, str | None]:
    """Return the base model name and revision (or None) from the adapter config in `directory`."""
    try:
        config = json.loads((directory / ADAPTER_CONFIG).read_bytes())
        name = config["base_model_name_or_path"]
    except ValueError, KeyError, TypeError:
        name = None
    if not name or not isinstance(name, str) or Path(name).resolve() == directory.resolve():
        raise ValueError(
            f"{directory / ADAPTER_CONFIG} names no base model. Pass one with load_model(directory, base=...)."
        )
    return name, None if Path(name).exists() else config.get("revision")


def load_adapter(base_model: Any, directory: Path) -> Any:
    """Load the adapter in `directory` onto the unbridged `base_model` in place, and return the `PeftModel`."""
    try:
        import peft
    except ImportError:
        raise ValueError(f"{directory} contains an adapter, which requires PEFT. Run: pip install peft") from None
    try:
        with torch.random.fork_rng(devices=[]):  # layer initialisation consumes the global random state
            adapter_weights = peft.utils.load_peft_weights(str(directory), device="cpu")
            base_model = _match_base_model_to_adapter(base_model, adapter_weights)
            model = peft.PeftModel.from_pretrained(base_model, str(directory))
            # Only `load_adapter` returns the keys that did not match, after PEFT has renamed those of older versions.
            loading_report = model.load_adapter(str(directory), model.active_adapter)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # PEFT raises many exception types
        raise ValueError(f"The adapter in {directory} is damaged, or is for another base model ({error}).") from error
    if mismatched_keys := [*loading_report.missing_keys, *loading_report.unexpected_keys]:
        raise ValueError(
            f"The adapter in {directory} does not match its base model at the key {min(mismatched_keys)}. "
            "Pass the model that it was trained on as base=."
        )
    return model.eval()


def merge_adapter(module: Any) -> Any:
    """Merge the adapter of a `PeftModel` `module` in place and return its base model, or return `module` unchanged.

    On a quantised model the adapter is not merged, because requantisation would lose the weight update.
    """
    if not hasattr(module, "get_base_model"):
        return module
    peft_config = module.active_peft_config
    if peft_config.is_prompt_learning:
        raise ValueError(
            f"{peft_config.peft_type.value} adds virtual tokens and changes no weights, so it is not supported. "
            "Use a mergeable adapter, such as a LoRA."
        )
    if is_quantised(module):
        return module.get_base_model()
    if module.get_model_status().enabled is False:
        return module.unload()
    _untie_adapted_weights(module.get_base_model())
    _add_missing_biases(module)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*tie_word_embeddings")
            return module.merge_and_unload()
    except (NotImplementedError, ValueError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"PEFT cannot merge this {peft_config.peft_type.value} adapter into the weights ({error}). "
            "Use an adapter that merge_and_unload supports."
        ) from error


def check_embeddings(module: Any) -> None:
    """Raise a `ValueError` if an adapter added tokens to `module` but did not set both of their embedding rows."""
    for name, table in (("input", module.get_input_embeddings()), ("output", module.get_output_embeddings())):
        if table.weight.is_floating_point() and not table.weight.is_meta and table.weight[:, 0].isnan().any():
            raise ValueError(
                f"The adapter adds tokens, but stores no {name} embeddings for them. "
                "Save it again with save_pretrained(directory, save_embedding_layers=True)."
            )


def _match_base_model_to_adapter(base_model: Any, adapter_weights: Mapping[str, Tensor]) -> Any:
    """Extract the text model of `base_model` and resize its vocabulary, if `adapter_weights` require either."""
    text_prefixes = (f"{_KEY_PREFIX}model.layers.", f"{_KEY_PREFIX}model.embed_tokens.")
    is_multimodal = hasattr(base_model.base_model, "language_model")
    if is_multimodal and any(key.startswith(text_prefixes) for key in adapter_weights):
        base_model = extract_text_model(base_model)
    tables = base_model.get_input_embeddings(), base_model.get_output_embeddings()
    table_prefixes = tuple(f"{_KEY_PREFIX}{name}." for name, module in base_model.named_modules() if module in tables)
    row_count = len(tables[0].weight)
    stored_row_counts = {
        len(weight)
        for key, weight in adapter_weights.items()
        if key.startswith(table_prefixes) and key.endswith(".weight") and "lora_" not in key
    }
    if stored_row_counts - {row_count}:
        base_model.resize_token_embeddings(max(stored_row_counts), mean_resizing=False)
        for table in (base_model.get_input_embeddings(), base_model.get_output_embeddings()):
            table.weight.data[row_count:] = torch.nan  # `check_embeddings` reports rows that the adapter does not set
    return base_model


def _untie_adapted_weights(model: Any) -> None:
    """Untie the embedding and unembedding of `model` if either has an adapter, because merging writes in place."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    if not any(hasattr(layer, "base_layer") for layer in layers):
        return
    embedding, unembedding = (getattr(layer, "base_layer", layer) for layer in layers)
    if embedding.weight.data_ptr() == unembedding.weight.data_ptr():
        for module in unembedding.modules():
            if module._parameters.get("weight") is not None:
                module.weight = nn.Parameter(module.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


def _add_missing_biases(module: Any) -> None:
    """Add a zero bias to each base layer in `module` that lacks one, so that PEFT can merge `lora_bias` into it."""
    for layer in module.modules():
        base_layer = layer.base_layer if any(vars(layer).get("lora_bias", {}).values()) else None
        if isinstance(base_layer, nn.Linear) and base_layer.bias is None:
            base_layer.bias = nn.Parameter(base_layer.weight.new_zeros(base_layer.out_features))
