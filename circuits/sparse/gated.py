"""Builds a sparse model, which is a TransformerLens model with attention gates and an optional merged adapter."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import config
from ..engine import (
    ModelRuntime,
    compute_fingerprint,
    copy_model,
    enforce_full_precision,
    get_revision,
    has_processed_weights,
)
from ..model_dimensions import ModelDimensions
from ..models.bridges import compute_test_logits
from ..models.conversion import build_network
from ..models.introspection import FastPathUnavailableError, get_architecture, list_modules
from ..models.validation import compute_relative_error
from ..nn.attention_gate import GATE_KINDS, RAMP_WIDTH, AttentionGate, get_attention_gate
from .adapters import GATE_TENSOR_NAMES, Adapter, get_projections, merge_adapter

SAMPLED_LOGPROB_COUNT = 32  # per position of the test input


@dataclass(frozen=True)
class SparseModelMetadata:
    """The base model and the training record of a sparse model, stored as its `sparse_card` attribute.

    `io.migrations.SPARSE_METADATA_FIELDS` maps the keys in a saved model to these field names.
    """

    base_model_name: str
    base_digest: str
    gate: str | None
    recipe: dict[str, Any] = field(default_factory=dict)  # the fields of its `TrainingConfig`
    held_out: dict[str, float] = field(default_factory=dict)  # the evaluation of the selected checkpoint
    history: list[dict[str, float]] = field(default_factory=list)
    rehearsed: dict[str, list[str]] = field(default_factory=dict)  # each task's templates, or digests of its pairs
    revision: str | None = None
    previous_recipes: list[dict[str, Any]] = field(default_factory=list)  # of the runs that produced `start`
    training_window_checksums: str = field(default="", repr=False)  # base64 of one CRC-32 per window
    base_logits: list[list[float]] = field(default_factory=list, repr=False)  # sampled log-probabilities
    base_is_half_precision: bool = False  # the precision in which `base_logits` were computed
    ramp_width: float = RAMP_WIDTH
    notes: list[str] = field(default_factory=list)  # the warnings from training


def get_sparse_metadata(model: Any) -> SparseModelMetadata | None:
    """Return the metadata of `model`, or None if it is not a sparse model."""
    return vars(model).get("sparse_card")


@enforce_full_precision
def add_gates(model: Any, *, gate: str = "score", bias: float = 0.0) -> Any:
    """Return a copy of `model` with gated attention, for weights that were trained with that gate elsewhere.

    No weight is trained, so the gates usually increase the loss of any other model. The gated attention pattern is
    not renormalized. The defaults are the gate of Draye et al. (arXiv 2512.05865).

    Args:
        model: A dense model with unprocessed weights. It is not modified.
        gate: `"score"` opens an edge if its attention score plus `bias` is positive. `"weight"` and `"ramp"` use the
            log of its attention weight instead of the score, and `"ramp"` opens continuously.
        bias: The bias of each head's gate. A higher value opens more edges, and `float("inf")` opens all.

    Returns:
        A TransformerLens model whose `hook_pattern` holds the gated pattern.

    Raises:
        ValueError: `gate` is unknown, or `model` is already sparse, has processed weights or lacks a required hook.

    Example:
        >>> gated = circuits.add_gates(model, gate="weight", bias=1.0)
        >>> round(circuits.sparsity(gated, torch.tensor([[1, 2, 3, 4]])).density, 2)
        0.34
    """
    if gate not in GATE_KINDS:
        raise ValueError(f'gate is {gate!r}, but it must be "score", "weight" or "ramp".')
    check_dense_model(model, gate)
    dimensions = ModelDimensions.from_model(model)
    adapter = {
        f"{layer}.{name}": torch.full((dimensions.n_heads,), float(value))
        for layer in dimensions.get_layers_with_site("head")
        for name, value in zip(GATE_TENSOR_NAMES, (bias, 0.0), strict=True)
    }
    return apply_adapter_and_gates(copy_model(model), create_metadata(model, gate), adapter)


def has_attention_score_hook(model: Any) -> bool:
    """Return whether `model` has a hook before its softmax. A bridge built from a TransformerLens config has none."""
    return get_architecture(model) != "TransformerLensNative"


def check_dense_model(model: Any, gate: str | None) -> None:
    """Raise ValueError unless `model` is a dense, unprocessed model with the hooks that `gate` requires."""
    ModelDimensions.from_model(model)  # raises for an object that is not a model
    if gate == "score" and not has_attention_score_hook(model):
        raise ValueError('model does not expose its attention scores, which gate="score" reads. Use gate="weight".')
    if get_sparse_metadata(model) is not None or any(get_attention_gate(block) for block in model.blocks):
        raise ValueError("model is already sparse. Pass its dense base model.")
    if has_processed_weights(model):
        raise ValueError(
            "The model's weights are processed. Folding value biases assumes that attention sums to 1, which is false "
            "with a gate. Load the model with circuits.load_model, or with from_pretrained_no_processing."
        )
    if gate:
        with config.settings(hooks=True):  # a model that ignores its pattern hook would silently remain dense
            ModelRuntime(model, [[0, 0]]).check_sites(["pattern"])


def create_metadata(model: Any, gate: str | None) -> SparseModelMetadata:
    """Return the metadata of an untrained sparse model with the base `model`."""
    return SparseModelMetadata(
        base_model_name=getattr(model.cfg, "model_name", "custom"),
        base_digest=compute_weights_digest(model),
        gate=gate,
        revision=get_revision(model),
        base_logits=_sample_test_logprobs(model).tolist(),
        base_is_half_precision=_is_half_precision(model),
    )


def is_base_model(metadata: SparseModelMetadata, model: Any) -> bool:
    """Return whether `model`, in any precision, is the base model that `metadata` records.

    The weight sign digest detects fine-tuning, and the sampled log-probabilities detect other modifications.
    """
    # Metadata that was saved before the model's family had a fast path holds the digest of all weight matrices.
    if metadata.base_digest not in (compute_weights_digest(model), _compute_sign_digest(_list_weight_matrices(model))):
        return False
    if not metadata.base_logits:  # absent in format version 1
        return True
    tolerance = 0.3 if metadata.base_is_half_precision or _is_half_precision(model) else 0.01
    return compute_relative_error(_sample_test_logprobs(model), torch.tensor(metadata.base_logits)) <= tolerance


def apply_adapter_and_gates(
    model: Any, metadata: SparseModelMetadata, adapter: Adapter, name: str | None = None
) -> Any:
    """Merge `adapter` into `model` in place, attach the gates that `metadata` specifies, and return `model`."""
    if any(key.rpartition(".")[2] not in GATE_TENSOR_NAMES for key in adapter):
        merge_adapter(build_network(model), adapter)
    if metadata.gate is not None:
        for layer in ModelDimensions.from_model(model).get_layers_with_site("head"):
            block = model.blocks[layer]
            device = next(block.parameters()).device
            bias, first_token_bias = (adapter[f"{layer}.{key}"].to(device, copy=True) for key in GATE_TENSOR_NAMES)
            gate = AttentionGate(metadata.gate, bias, first_token_bias, metadata.ramp_width)
            gate.attach(block.attn, has_scores=has_attention_score_hook(model))
    for module in list_modules(model):
        module.training = False
    model.cfg.model_name = name or f"{metadata.base_model_name}-sparse"
    fingerprint = compute_fingerprint(model, portable=True)
    vars(model).update(sparse_card=metadata, sparse_adapter=adapter, sparse_fingerprint=fingerprint)
    return model


@torch.no_grad()
def compute_weights_digest(model: Any) -> str:
    """Return a digest of the weights of `model` that is independent of their layout, device and precision.

    Saved models and checkpoints store this digest, so its definition must not change.
    """
    try:
        network = build_network(model)
        linears = get_projections(network).values()
        ids = torch.arange(min(model.cfg.d_vocab, 64), device=network.unembed.weight.device)
        weights = [network.embed(ids), network.unembed.weight, *(linear.matrix for linear in linears)]
        weights += [linear.bias for linear in linears if linear.bias is not None]
    except FastPathUnavailableError:
        weights = _list_weight_matrices(model)
    return _compute_sign_digest(weights)


def _sample_test_logprobs(model: Any) -> torch.Tensor:
    """Return the log-probabilities of evenly spaced token ids on a fixed test input."""
    logprobs = compute_test_logits(model).log_softmax(-1).float().cpu()
    return logprobs[:, torch.linspace(0, logprobs.shape[1] - 1, SAMPLED_LOGPROB_COUNT).long()]


def _is_half_precision(model: Any) -> bool:
    return next(model.parameters()).itemsize < 4


def _list_weight_matrices(model: Any) -> list[torch.Tensor]:
    return [weight for weight in model.parameters() if weight.ndim == 2]


def _compute_sign_digest(weights: list[torch.Tensor]) -> str:
    """Hash the sign bits of sampled rows of `weights`. Casting preserves signs, and fine-tuning flips thousands."""
    hasher = hashlib.sha256()
    for weight in weights:
        stride = max(len(weight) // 64, 1)
        hasher.update(weight[::stride].signbit().cpu().numpy().tobytes())
    return hasher.hexdigest()
