"""Build a TransformerLens bridge around an in-memory model, and copy an existing TransformerLens model."""

import copy
from importlib.metadata import version
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
lazy from transformer_lens.model_bridge import TransformerBridge
lazy from transformer_lens.model_bridge.sources import build_bridge_from_module
lazy from transformer_lens.model_bridge.sources.tl_legacy import TL_LEGACY_MODEL_NAMES

from ..nn.sequence_batch import SequenceBatch
from .huggingface import explain_load_errors, extract_text_model
from .introspection import build_unbridged_model, get_hugging_face_config, list_modules, unwrap_component
from .tokenizer_loading import attach_tokenizer
from .validation import compute_model_logits, compute_relative_error, get_tolerance, record_fused_digests
from .weight_processing import save_mlp_norms

TEST_TOKEN_COUNT = 8
TEXT_ONLY_MODEL_TYPES = ("qwen3_5", "qwen3_5_moe")  # multimodal model types of which only the text model is bridged


def load_legacy_bridge(
    name: str, dtype: torch.dtype, placement: dict[str, Any], revision: str | None, tokenizer: Any
) -> Any:
    """Load a model that TransformerLens publishes, such as gelu-2l. Return None for any other `name`."""
    if not hasattr(TransformerBridge, "boot_tl_legacy") or name not in TL_LEGACY_MODEL_NAMES:
        return None
    with explain_load_errors(name, revision), torch.random.fork_rng(devices=[]):
        model = TransformerBridge.boot_transformers(name, dtype=dtype, revision=revision, **placement)
    if tokenizer is not None:
        model.tokenizer = None
        attach_tokenizer(model, tokenizer)
    return model.eval()


def check_device(device: torch.device) -> None:
    """Raise a `ValueError` if `device` is an MPS device."""
    if device.type == "mps":
        raise ValueError('Apple\'s MPS is not supported, because no result has been validated on it. Use device="cpu".')


def get_revision(model: Any) -> str | None:
    """Return the Hub commit hash or revision that `model` was loaded from, or None if it is unknown."""
    return vars(model).get("loaded_revision") or getattr(get_hugging_face_config(model), "_commit_hash", None)


def build_bridge(module: Any, name: str, tokenizer: Any = None) -> Any:
    """Wrap the in-memory Hugging Face model `module` in a `TransformerBridge`, in eval mode.

    Args:
        module: The model to wrap. The bridge replaces its submodules in place.
        name: The model name that results record.
        tokenizer: A Hugging Face tokenizer, which is copied, or None.

    Raises:
        ValueError: If the installed TransformerLens cannot wrap the architecture.
    """
    if module.config.model_type in TEXT_ONLY_MODEL_TYPES:
        module = extract_text_model(module)
    module.set_attn_implementation("eager")
    if module.config.model_type == "granitemoehybrid":
        # TransformerLens interprets None as "rope", but transformers interprets it as "nope".
        module.config.position_embedding_type = module.config.position_embedding_type or "nope"
    architecture = type(module).__name__
    try:
        with torch.random.fork_rng(devices=[]):  # module initialisation consumes the global random state
            model = build_bridge_from_module(module, architecture, hf_config=module.config, model_name=name)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, AttributeError, RuntimeError, ValueError) as error:
        raise ValueError(
            f"TransformerLens {version('transformer-lens')} cannot wrap this {architecture} ({error}). "
            "Upgrade transformer-lens, or use another model."
        ) from error
    model.cfg.n_devices = len({weight.device for weight in module.parameters()})
    if tokenizer is not None:
        attach_tokenizer(model, tokenizer)
    record_fused_digests(model)
    save_mlp_norms(model)
    return model.eval()


@torch.no_grad()
def copy_model(model: Any) -> Any:
    """Return a deep copy of `model`. Raise a `ValueError` if the logits of the copy differ from the original's."""
    model_copy = copy.deepcopy(model) if get_hugging_face_config(model) is None else _rebuild_bridge(model)
    expected = compute_test_logits(model)
    error = compute_relative_error(compute_test_logits(model_copy), expected)
    if not error <= get_tolerance(next(model.parameters()).dtype) / 10:
        raise ValueError(
            f"A copy of this model is not equivalent to the original: their logits differ by {error:.1e}. "
            "Remove any hooks, or load the model again with circuits.load_model."
        )
    return model_copy


def compute_test_logits(model: Any) -> Float[Tensor, "output vocab"]:
    """Return the logits of `model` on the fixed test input of `build_test_ids`, for equivalence checks."""
    ids = build_test_ids(model.cfg.d_vocab, model.cfg.n_ctx)
    return compute_model_logits(model, SequenceBatch.from_token_ids(ids, next(model.parameters()).device))


def build_test_ids(vocab_size: int, context_length: int | None) -> Int[Tensor, "1 pos"]:
    """Return one sequence of at most `context_length` token ids, evenly spaced in `range(vocab_size)`."""
    token_count = min(TEST_TOKEN_COUNT, context_length or TEST_TOKEN_COUNT)
    return torch.linspace(0, vocab_size - 1, token_count).long()[None]


def _rebuild_bridge(model: Any) -> Any:
    """Copy the Hugging Face model inside `model`, and build a new bridge around the copy.

    `copy.deepcopy` of a bridge would retain closures that reference the original modules.
    """
    model_copy = build_bridge(copy.deepcopy(build_unbridged_model(model)), model.cfg.model_name, model.tokenizer)
    vars(model_copy)["loaded_revision"] = get_revision(model)
    # A bridge stores separate q, k and v copies of a fused projection, and the user may have modified them.
    for block, block_copy in zip(model.blocks, model_copy.blocks, strict=True):
        if hasattr(getattr(block, "attn", None), "split_qkv_matrix"):
            for name in "qkv":
                state_dict = unwrap_component(getattr(block.attn, name)).state_dict()
                unwrap_component(getattr(block_copy.attn, name)).load_state_dict(state_dict)
    for module in list_modules(model_copy):
        module.training = False
    return model_copy
