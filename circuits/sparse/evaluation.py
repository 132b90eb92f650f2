"""Evaluates a model's loss, attention density and KL from a reference model on windows of text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from ..engine import ModelRuntime
from ..engine.backends.protocol import Backend
from ..engine.forward_plan import ForwardPlan, HookSite
from ..engine.job import Chunk, Job, split_indices_evenly
from ..engine.memory import MemoryBudget, SizeLimit
from ..metrics.circuit_statistics import compute_kl_divergence
from ..nn.sequence_batch import PackedIndex, SequenceBatch

CPU_TOKENS_PER_PASS = 256
GPU_TOKENS_PER_PASS = 2048


@dataclass(frozen=True)
class WindowMetrics:
    """The metrics of `evaluate_windows`. Losses and KLs are means over a window's tokens, in nats.

    Without a reference model, `reference_losses` and `divergences` are 0. A head is active at a query if it has an
    open edge from that query. The first query is excluded, since it attends only to itself.
    """

    losses: Float[np.ndarray, " window"]
    densities: Float[np.ndarray, "layer head"]  # the fraction of causal edges that are open; NaN in headless layers
    reference_losses: Float[np.ndarray, " window"]
    divergences: Float[np.ndarray, " window"]  # KL(reference || model)
    active_heads_by_token: Int[np.ndarray, "window query"]
    active_heads_by_window: Int[np.ndarray, " window"]
    active_window_counts: Float[np.ndarray, "layer head"]  # NaN in headless layers


@torch.no_grad()
def evaluate_windows(
    runtime: ModelRuntime,
    backend: Backend,
    reference_backend: Backend | None,
    windows: Int[Tensor, "window pos"],
    get_cache_key: Callable[[], Any],
) -> WindowMetrics:
    """Compute the loss, the attention density and the KL from a reference model on `windows`.

    Args:
        runtime: Supplies the model's dimensions, device and fingerprint.
        backend: Runs the model of `runtime`, or a student of it.
        reference_backend: Runs the reference model, if there is one.
        windows: The token ids.
        get_cache_key: Returns a value that identifies both backends, in addition to the fingerprint of `runtime`.
    """
    dimensions = runtime.dimensions
    device = runtime.device
    window_count, length = windows.shape
    attention_layers = dimensions.get_layers_with_site("head")
    tokens_per_pass = CPU_TOKENS_PER_PASS if device.type == "cpu" else GPU_TOKENS_PER_PASS
    max_batch_size = MemoryBudget(runtime).clamp_batch_size(tokens_per_pass // length)
    limit = SizeLimit(max_batch_size, 1, f"{device} ran out of memory even with one window per pass. Lower context.")

    def evaluate_chunk(chunk: Chunk) -> Float[Tensor, "window column"]:
        """Return one row of statistics for each window in `chunk`.

        The columns are the model's loss, the reference loss, the KL divergence, the active head count per query, the
        open edge count per head, and an activity flag per head.
        """
        sequences = SequenceBatch.from_token_ids(windows[chunk], device)
        next_ids = windows[chunk].roll(-1, 1).flatten().to(device)
        layer_edge_counts: list[Tensor] = []

        def count_open_edges(
            pattern: Float[Tensor, "token head key"], _: PackedIndex
        ) -> Float[Tensor, "token head key"]:
            layer_edge_counts.append((pattern > 0).sum(2).view(len(chunk), length, -1))
            return pattern

        plan = ForwardPlan({HookSite("pattern", layer): [count_open_edges] for layer in attention_layers})
        logprobs = backend.run(sequences, plan).logits.float().log_softmax(-1)
        token_metrics = logprobs.new_zeros(3, len(logprobs))
        token_metrics[0] = F.nll_loss(logprobs, next_ids, reduction="none")
        if reference_backend is not None:
            reference_logprobs = reference_backend.run(sequences, ForwardPlan()).logits.float().log_softmax(-1)
            token_metrics[1] = F.nll_loss(reference_logprobs, next_ids, reduction="none")
            token_metrics[2] = compute_kl_divergence(reference_logprobs, logprobs)
        # The last token of a window has no next-token label.
        window_means = token_metrics.view(3, len(chunk), length)[..., :-1].mean(2).T
        edge_counts = torch.cat(layer_edge_counts, 2)
        is_active = edge_counts[:, 1:] > 0
        return torch.cat([window_means, is_active.sum(2), edge_counts.sum(1), is_active.any(1)], 1)

    job = Job(limit, [runtime], lambda: (windows, get_cache_key()), "Scoring text")
    table = job.map_rows(window_count, lambda indices: split_indices_evenly(limit.size, indices), evaluate_chunk)
    window_means, active_counts, head_columns = np.split(table.double().numpy(), [3, 2 + length], axis=1)
    edge_counts, is_active = np.split(head_columns, 2, axis=1)
    causal_edge_count = length * (length + 1) / 2
    densities, active_window_counts = np.full((2, dimensions.n_layers, dimensions.n_heads), np.nan)
    densities[attention_layers] = edge_counts.mean(0).reshape(-1, dimensions.n_heads) / causal_edge_count
    active_window_counts[attention_layers] = is_active.sum(0).reshape(-1, dimensions.n_heads)
    return WindowMetrics(
        losses=window_means[:, 0],
        densities=densities,
        reference_losses=window_means[:, 1],
        divergences=window_means[:, 2],
        active_heads_by_token=active_counts.astype(int),
        active_heads_by_window=is_active.sum(1).astype(int),
        active_window_counts=active_window_counts,
    )
