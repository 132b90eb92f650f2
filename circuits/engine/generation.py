"""Generates tokens autoregressively, with a key-value cache where the backend has one."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..nn.sequence_batch import SequenceBatch
from .backends.protocol import Backend
from .forward_plan import ForwardPlan

TokenSelector = Callable[[Float[Tensor, "row vocab"], Int[Tensor, "row pos"]], Int[Tensor, " row"]]
"""Selects each row's next token, from the logits and the preceding token ids."""


@torch.no_grad()
def generate_tokens(
    backend: Backend,
    prompts: Sequence[Sequence[int]],
    new_token_count: int,
    select_tokens: TokenSelector,
    device: torch.device,
) -> Int[Tensor, "row step"]:
    """Generate `new_token_count` tokens after each of `prompts`, and return their ids on the CPU."""
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    row_indices = torch.arange(len(prompts))
    ids = pad_sequence([torch.tensor([*prompt, *[0] * new_token_count]) for prompt in prompts], batch_first=True)
    plan = ForwardPlan(base_cache=backend.allocate_kv_cache(ids.to(device)), output_tokens_only=True)
    active_start = torch.zeros_like(lengths)
    for _ in range(new_token_count):
        logits = backend.run(SequenceBatch(ids, active_start, lengths - 1, lengths, device), plan).logits
        context_ids = ids[:, : int(lengths.max())].to(logits.device)
        ids[row_indices, lengths] = select_tokens(logits, context_ids).cpu()
        active_start = backend.get_start_index(lengths)
        lengths = lengths + 1
    return ids[row_indices[:, None], lengths[:, None] - new_token_count + torch.arange(new_token_count)]
