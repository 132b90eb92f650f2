"""Estimates the memory of recordings and forward passes, and holds the budget that bounds them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from .. import config
from ..config.memoization import enable_memoization
from ..models.introspection import UnsupportedOperationError
from ..runtime import devices
from ..sites import get_site_properties
from .forward_plan import HookSite
from .model_runtime import ModelRuntime

CPU = torch.device("cpu")
DEFAULT_CPU_BUDGET = 512 * 2**20  # bytes
SEARCH_BUDGET = 2 * 2**30  # bytes
MIN_BUDGET = 1024  # bytes
MAX_CPU_PASS_TOKENS = 1536  # a larger pass exceeds the CPU cache, and is slower per token
EdgeKind = Literal["replacement", "gradient"] | None


@dataclass
class SizeLimit:
    """The maximum size of a chunk, in any unit. Each out-of-memory error halves it, down to `min_size`."""

    size: int
    min_size: int
    error_message: str  # raised if memory is exhausted at `min_size`

    def halve_size(self, initial_size: int, error: torch.OutOfMemoryError) -> None:
        """Halve `size`. At `min_size`, restore `initial_size` for later jobs and raise `ValueError` from `error`."""
        if self.size <= self.min_size:
            self.size = initial_size
            raise ValueError(self.error_message) from error
        self.size = -(-self.size // 2)


class MemoryBudget(SizeLimit):
    """A model's working memory in bytes. It bounds the recorded activations and, separately, each forward pass."""

    def __init__(self, runtime: ModelRuntime) -> None:
        is_cuda = runtime.device.type == "cuda"
        default_size = devices.get_free_bytes(runtime.device) // 4 if is_cuda else DEFAULT_CPU_BUDGET
        error_message = (
            f"{runtime.device} ran out of memory even with one prompt at a time. Use shorter prompts, "
            'dtype="bfloat16", or device="auto" to shard the model across several GPUs.'
        )
        super().__init__(config.get_settings().memory or default_size, MIN_BUDGET, error_message)
        self._runtime = runtime
        self._dimensions = runtime.dimensions
        self._capabilities = runtime.backend.capabilities
        self._element_bytes = runtime.dtype.itemsize
        self._logit_bytes = 4 * runtime.model.cfg.d_vocab  # one position's logits in float32

    def clamp_batch_size(self, size: int) -> int:
        """Limit `size` to the `batch_size` setting and the backend's maximum. The result is at least 1."""
        user_limit = config.get_settings().batch_size or size
        backend_limit = self._capabilities.max_batch_size or size
        return max(min(size, user_limit, backend_limit), 1)

    def estimate_recording_bytes(self, hook_sites: Collection[HookSite], length: int) -> int:
        """Estimate the bytes of one sequence's clean and corrupt activations at `hook_sites`, and of its logits."""
        token_elements = sum(self._dimensions.estimate_activation_width(*hook_site, length) for hook_site in hook_sites)
        return 2 * length * token_elements * self._element_bytes + 3 * self._logit_bytes

    def estimate_forward_bytes(
        self,
        token_count: Any,
        output_count: Any,
        length: int,
        requires_grad: bool = False,
        edited_sites: Collection[HookSite] = (),
        edge_kind: EdgeKind = None,
    ) -> Any:
        """Estimate the peak bytes of a forward pass.

        Args:
            token_count: The number of active tokens, as an integer or a tensor with one entry per case.
            output_count: The number of positions whose logits are read, in the same form.
            length: The padded sequence length.
            requires_grad: Whether all layers' activations are saved for a backward pass.
            edited_sites: The hook sites that are patched.
            edge_kind: The kind of edge operation, if there is one.
        """
        dimensions, capabilities = self._dimensions, self._capabilities
        d_mlp = max(dimensions.mlp_widths, default=dimensions.d_mlp)
        resident_layers = dimensions.n_layers if requires_grad else 2
        token_elements = resident_layers * (8 * dimensions.d_model + 2 * d_mlp + 3 * dimensions.n_heads * length)
        large_widths = [
            dimensions.estimate_activation_width(*hook_site, length)
            for hook_site in edited_sites
            if hook_site.site == "expert" or get_site_properties(hook_site.site).is_feature
        ]
        token_elements += 4 * max(large_widths, default=0) + (2 * sum(large_widths) if requires_grad else 0)
        if edge_kind is not None:
            # For edge gradients, the head inputs can be views of one residual, which the backward pass does not save.
            shares_inputs = edge_kind == "gradient" and not capabilities.stores_edge_inputs
            resident_inputs = 3 if shares_inputs else resident_layers
            token_elements += resident_inputs * 6 * dimensions.n_heads * dimensions.d_model
            token_elements += (2 if requires_grad else 1) * len(dimensions.source_indices) * dimensions.d_model

        token_bytes = token_elements * self._element_bytes
        if capabilities.unembeds_all_tokens:
            token_bytes += 2 * self._logit_bytes
        edits_shared_heads = any(get_site_properties(site).is_shared_by_query_heads for site, _ in edited_sites)
        if edge_kind is not None or edits_shared_heads:
            token_bytes *= capabilities.kv_replica_count
        if self._runtime.device.type == "cpu":
            token_bytes = max(token_bytes, self.size // MAX_CPU_PASS_TOKENS)
        kv_bytes = 2 * length * dimensions.d_model * self._element_bytes * resident_layers
        return token_count * token_bytes + output_count * (2 * self._logit_bytes + kv_bytes)

    def estimate_generation_bytes(self, prompt_length: int, new_token_count: int) -> int:
        """Estimate the peak bytes of generating `new_token_count` tokens after one prompt of `prompt_length` tokens."""
        dimensions = self._dimensions
        length = prompt_length + new_token_count
        kv_bytes = 2 * dimensions.n_layers * length * dimensions.n_heads * dimensions.d_head * self._element_bytes
        last_pass_tokens = length - int(self._runtime.backend.get_start_index(torch.tensor(length - 1)))
        return kv_bytes + self.estimate_forward_bytes(max(prompt_length, last_pass_tokens), 1, length)


@contextmanager
def enable_search_caching(model: Any) -> Iterator[None]:
    """Enable the caches that a circuit search needs, because it runs `model` on the same pairs many times.

    The model is fingerprinted once, and each pair is tokenised once. On a CPU with enough free memory and no `memory`
    setting, the budget is raised to `SEARCH_BUDGET`, so that all base runs can stay cached.
    """
    is_cpu = next(model.parameters()).device.type == "cpu"
    uses_default_budget = is_cpu and not config.get_settings().memory
    can_raise_budget = uses_default_budget and devices.get_free_bytes(CPU) >= 3 * SEARCH_BUDGET
    with enable_memoization(), config.settings(memory=SEARCH_BUDGET if can_raise_budget else None):
        yield


def check_free_memory(
    required_bytes: int,
    description: str,
    device: torch.device = CPU,
    remedy: str = "Use fewer layers, positions or pairs, shorter prompts, or a device with more memory.",
) -> None:
    """Raise `UnsupportedOperationError` if `required_bytes` exceeds the free memory on `device`.

    The message starts with `description`, which names the operation, and ends with `remedy`. Requests up to
    `DEFAULT_CPU_BUDGET` are not checked.
    """
    if required_bytes > DEFAULT_CPU_BUDGET and required_bytes > (free_bytes := devices.get_free_bytes(device)):
        raise UnsupportedOperationError(
            f"{description} needs about {required_bytes / 2**30:.1f} GB, and {free_bytes / 2**30:.1f} GB are free. "
            + remedy
        )
