"""Selects the backend for a model, and validates it against the model's reference forward pass.

1. Convert the model to a `Network`, and compare the fast backend's logits with those of the Hugging Face model.
2. If the conversion or the comparison fails, use the hook backend, and compare the bridge with the Hugging Face model.
3. Estimate the rounding error of a logit, from which results derive their noise floor.
4. Cache the outcome under the model's fingerprint. It stays valid for sequences up to the validated length.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from .. import config
from ..components import Component
from ..model_dimensions import ModelDimensions
from ..models.bridges import check_device, get_revision
from ..models.conversion import build_attention_output, build_network
from ..models.fingerprint import ModelFingerprint, compute_fingerprint, has_user_code_in_bridge
from ..models.introspection import (
    FastPathUnavailableError,
    UnsupportedOperationError,
    disable_hooks,
    get_model_lock,
    has_processed_weights,
    list_modules,
)
from ..models.validation import (
    ArithmeticContext,
    Logits,
    compute_hugging_face_logits,
    compute_model_logits,
    compute_relative_error,
    get_tolerance,
    has_ignored_adapter,
)
from ..nn.attention import Attention, HeadOutputProjection
from ..nn.attention_gate import get_attention_gate
from ..nn.low_precision import LOW_PRECISION_CACHE, LowPrecisionCache
from ..nn.mlp import MLP
from ..nn.sequence_batch import SequenceBatch
from ..nn.upcasting import HALF_DTYPES, Float32Arithmetic
from ..runtime.devices import get_min_pass_tokens, uses_gpu_schedule
from .backends.fast import FastBackend
from .backends.hooks import HookBackend
from .backends.protocol import Backend
from .batch_independence import check_hook_independence, compute_perturbed_logits
from .edges.reachability import Reachability
from .features.binding import bind_dictionaries
from .features.dictionary import BoundDictionary
from .features.spliced_backend import SplicedBackend
from .forward_plan import ForwardPlan

VALIDATED_POSITION_COUNT = 8  # the logits are compared at this many final positions of each example
MAX_ROUNDING_ERROR = 0.02  # the largest relative error that can be attributed to amplified rounding, as in Pythia
MAX_HALF_ROUNDING_ERROR = 0.3  # the same limit for a validation in half precision
MAX_LOW_PRECISION_ERROR = 0.03  # the largest relative error in log-probabilities at which learning uses bfloat16


@dataclass(frozen=True)
class _ValidationRecord:
    """The result of a successful backend validation."""

    max_length: int  # the length of the longest example
    logit_rounding_error: float | None


_validation_cache: dict[tuple[ModelFingerprint, type], _ValidationRecord] = {}


class ModelRuntime:
    """A model together with its validated backend.

    Args:
        model: A TransformerLens model.
        examples: Token sequences. The backend is validated on the shortest and the longest.
        fingerprint: The fingerprint of `model`, if it is already computed.
        dictionaries: The user's `dictionaries` argument, or None.

    Attributes:
        description: "fast", or "hooks" and the reason for the fallback. Results store it as `provenance.engine`.
        logit_rounding_error: The estimated standard deviation of a logit's rounding error, or None if not measured.
        mask_device: The device on which learned masks are stored.
    """

    def __init__(
        self,
        model: Any,
        examples: Iterable[Sequence[int]],
        fingerprint: ModelFingerprint | None = None,
        dictionaries: Any = None,
    ) -> None:
        self.model = model
        self.dimensions = ModelDimensions.from_model(model)
        _check_model_supported(model)
        self.fingerprint = fingerprint or compute_fingerprint(model)
        weight = next(model.parameters())
        self.device = weight.device
        self.dtype = weight.dtype
        self.revision = get_revision(model)
        self.tolerance = get_tolerance(self.dtype)
        self.mask_device = self.device if uses_gpu_schedule(self.device) else torch.device("cpu")
        self.min_pass_tokens = get_min_pass_tokens(self.device, self.dimensions.d_model, self.dtype)

        by_length = sorted(map(tuple, examples), key=lambda ids: (len(ids), ids))
        sequences = list(dict.fromkeys((by_length[0], by_length[-1])))
        output_start = [max(len(ids) - VALIDATED_POSITION_COUNT, 0) for ids in sequences]
        self.examples = SequenceBatch.from_sequences(sequences, self.device, output_start)
        self._shortest_example = SequenceBatch.from_token_ids(torch.tensor([sequences[0]]), self.device)

        self.backend: Backend
        with torch.no_grad(), get_model_lock(model):
            try:
                self.backend = self._build_fast_backend()
                self.description = "fast"
                record = self._validate_backend_with_cache(self._validate_fast_backend)
            except FastPathUnavailableError as reason:
                self.backend = HookBackend(model)
                self.description = f"hooks ({reason})"
                record = self._validate_backend_with_cache(self._validate_hook_backend)
        self.logit_rounding_error = record.logit_rounding_error

        self.dictionaries: dict[Component, BoundDictionary] = {}
        if dictionaries is not None:
            self.dictionaries, self.dimensions = bind_dictionaries(dictionaries, self.dimensions, weight, model)
            self.backend = SplicedBackend(self.backend, model, self.dictionaries)

    def is_validated_for(self, examples: Iterable[Sequence[int]]) -> bool:
        """Return whether no token sequence in `examples` is longer than the validated length."""
        return max(map(len, examples)) <= self.examples.ids.shape[1]

    def check_sites(self, sites: Iterable[str]) -> None:
        """Raise `UnsupportedOperationError` if the backend cannot apply hook functions at one of `sites`."""
        self.backend.check_sites(set(sites), self._shortest_example)

    def check_gradients(self) -> None:
        """Raise `UnsupportedOperationError` if no gradient flows through the model."""
        self.backend.check_gradients(self._shortest_example)

    @cached_property
    def output_projections(self) -> dict[int, HeadOutputProjection]:
        """The map from head outputs to the residual stream, for each layer that has heads."""
        try:
            layers = self.dimensions.get_layers_with_site("head")
            return {layer: build_attention_output(self.model, layer) for layer in layers}
        except (FastPathUnavailableError, AttributeError, KeyError) as reason:
            raise UnsupportedOperationError(
                f'This model\'s attention output cannot be decomposed by head ({reason}). Use level="head".'
            ) from None

    @cached_property
    def dictionary_notes(self) -> tuple[str, ...]:
        """A note for each dictionary that reconstructs the examples poorly."""
        return self.backend.list_reconstruction_notes(self.examples) if isinstance(self.backend, SplicedBackend) else ()

    @cached_property
    def reachability(self) -> Reachability:
        couples_heads = any(projection.couples_heads for projection in self.output_projections.values())
        return Reachability(self.dimensions, couples_heads)

    @cached_property
    def is_capturable(self) -> bool:
        """Whether a forward pass uses one CUDA device and never synchronises, so that a CUDA graph can capture it.

        Hooks, dictionaries, experts and linear attention run third-party code, which guarantees neither.
        """
        if not uses_gpu_schedule(self.device) or not isinstance(self.backend, FastBackend):
            return False
        blocks = self.backend.network.blocks
        is_dense = all(type(block.attention) is Attention and isinstance(block.mlp, MLP | None) for block in blocks)
        return is_dense and all(weight.device == self.device for weight in self.model.parameters())

    def get_low_precision_backend(self) -> Backend:
        """Return the bfloat16 backend inside `allow_low_precision`, if it is usable, and otherwise `self.backend`."""
        if (cache := LOW_PRECISION_CACHE.get()) is None:
            return self.backend
        if self not in cache.backends:
            cache.backends[self] = self._build_low_precision_backend(cache)
        return cache.backends[self]

    @torch.no_grad()
    def _build_low_precision_backend(self, cache: LowPrecisionCache) -> Backend:
        backend = self.backend.to_bfloat16(cache)
        if backend is None:
            return self.backend
        actual = _compute_logits(backend, self.examples).log_softmax(-1)
        expected = _compute_logits(self.backend, self.examples).log_softmax(-1)
        return backend if compute_relative_error(actual, expected) < MAX_LOW_PRECISION_ERROR else self.backend

    def _build_fast_backend(self) -> FastBackend:
        if config.get_settings().hooks:
            raise FastPathUnavailableError("asked for in settings")
        network = build_network(self.model, self.examples.ids.shape[1])
        if self.fingerprint.user_code_reason:
            raise FastPathUnavailableError(self.fingerprint.user_code_reason)
        return FastBackend(network)

    def _validate_backend_with_cache(self, validate: Callable[[], float | None]) -> _ValidationRecord:
        """Call `validate`, unless this fingerprint and backend type were validated on examples at least as long."""
        length = self.examples.ids.shape[1]
        if not self.fingerprint.is_complete:
            return _ValidationRecord(length, validate())
        key = self.fingerprint, type(self.backend)
        if key not in _validation_cache or _validation_cache[key].max_length < length:
            _validation_cache[key] = _ValidationRecord(length, validate())
        return _validation_cache[key]

    @cached_property
    def _validates_in_float32(self) -> bool:
        """Whether this half-precision model is validated in float32 arithmetic, where rounding masks no error.

        That is impossible if non-PyTorch kernels may run, or if the fast backend rounds merged LoRA weights.
        """
        if self.dtype not in HALF_DTYPES or not self.fingerprint.is_complete or self.dimensions.linear_layers:
            return False
        return not any("lora_A" in module._modules for module in list_modules(self.model))

    @property
    def _arithmetic_context(self) -> ArithmeticContext:
        return Float32Arithmetic if self._validates_in_float32 else nullcontext

    def _validate_fast_backend(self) -> float:
        """Compare the fast backend with the reference logits, and return the rounding error of a logit.

        The reference is the Hugging Face model, if there is one. Only the bridge has attention gates, so a gated
        model is compared twice: without gates against Hugging Face, and with gates against the bridge.
        """
        # A network caches its RoPE tables in the precision of its first pass, so float32 needs a separate network.
        backend = self._build_fast_backend() if self._validates_in_float32 else self.backend
        expected = compute_hugging_face_logits(self.model, self.examples, self._arithmetic_context)
        if expected is not None:
            actual = self._check_logits(FastBackend(backend.get_network().replace_gates(lambda _: None)), expected)
        if expected is None or any(map(get_attention_gate, self.model.blocks)):
            expected = compute_model_logits(self.model, self.examples, self._arithmetic_context)
            actual = self._check_logits(backend, expected)
        if self._validates_in_float32:
            expected = _compute_logits(self.backend, self.examples)
        elif self.dtype in HALF_DTYPES or compute_relative_error(actual, expected) > self.tolerance / 20:
            expected = compute_perturbed_logits(backend, self.examples)
        return float((actual - expected).std(-1).mean())

    def _check_logits(self, backend: Backend, expected: Logits) -> Logits:
        """Return the logits of `backend`. Raise `FastPathUnavailableError` if they differ from `expected`."""
        with self._arithmetic_context():
            actual = _compute_logits(backend, self.examples)
        error = compute_relative_error(actual, expected)
        if not self._is_rounding_error(error, backend, self.examples):
            raise FastPathUnavailableError(f"the fast path's logits differ from the model's by {error:.1e}")
        return actual

    def _is_rounding_error(self, error: float, backend: Backend, batch: SequenceBatch) -> bool:
        """Return whether the relative `error` is within tolerance, or within 3 times the measured rounding error."""
        dtype = torch.float32 if self._validates_in_float32 else self.dtype
        if error <= get_tolerance(dtype):
            return True
        max_error = MAX_HALF_ROUNDING_ERROR if dtype in HALF_DTYPES else MAX_ROUNDING_ERROR
        if not error <= max_error:  # also true for NaN
            return False
        with self._arithmetic_context():
            logits = _compute_logits(backend, batch)
            return error <= 3 * compute_relative_error(logits, compute_perturbed_logits(backend, batch))

    def _validate_hook_backend(self) -> float | None:
        """Raise `ValueError` if the bridge differs from its Hugging Face model.

        Returns:
            The rounding error of a logit for a half-precision model, and otherwise None.
        """
        fallback_note = f"The fast path is unavailable: the model runs through {self.description}."
        if has_ignored_adapter(self.model):
            raise ValueError(
                "TransformerLens ignores the LoRA on this model's fused attention projection. "
                f"{fallback_note} Merge the adapter with merge_and_unload before you create the bridge."
            )
        example = self._shortest_example
        if self.fingerprint.user_code_reason:
            check_hook_independence(self.backend, example, self.dtype)
        with disable_hooks(self.model):
            expected = compute_hugging_face_logits(self.model, self.examples, self._arithmetic_context)
            error = 0.0
            if expected is not None:
                actual = compute_model_logits(self.model, self.examples, self._arithmetic_context)
                error = compute_relative_error(actual, expected)
            is_equivalent = error <= MAX_ROUNDING_ERROR or self._is_rounding_error(error, self.backend, example)
        # User code inside the bridge changes its output deliberately.
        if not is_equivalent and not has_user_code_in_bridge(self.model):
            raise ValueError(
                "TransformerLens's bridge does not compute what this Hugging Face model does: their logits differ by "
                f"{error:.1e}. {fallback_note} Revert any setting, hook or code of the model that the bridge ignores."
            )
        if self.dtype.itemsize >= 4:
            return None
        logit_changes = _compute_logits(self.backend, example) - compute_perturbed_logits(self.backend, example)
        return float(logit_changes.std(-1).mean())


def _compute_logits(backend: Backend, batch: SequenceBatch) -> Logits:
    return backend.run(batch, ForwardPlan()).logits


def _check_model_supported(model: Any) -> None:
    """Raise `ValueError` for an unsupported device, a non-causal model, or a gated model with processed weights."""
    check_device(next(model.parameters()).device)
    if model.cfg.attention_dir != "causal" or hasattr(model, "encoder_blocks"):
        raise ValueError(f"{model.cfg.model_name} is not a causal decoder, and only those are supported.")
    if any(map(get_attention_gate, model.blocks)) and has_processed_weights(model):
        raise ValueError(
            "The sparse model's weights were processed, which changes the output of a gated model. "
            "Reload it, and do not call enable_compatibility_mode or process_weights on it."
        )
