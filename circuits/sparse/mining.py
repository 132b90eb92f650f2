"""Mines counterfactual pairs from unlabeled text.

1. Select an uncommon token of a window. For half of the candidates, prefer a token that occurs earlier in the window.
2. Replace it with another uncommon token, sampled from the teacher's prediction at that position.
3. Measure the change of the teacher's prediction at each later position, as the symmetric KL.
4. Split that change into three categories of tokens: those before the replacement (selection), those from the
   replacement onward (copying), and those absent from the context (association).
5. For each category, select equally many candidates by the largest change. Its position is the pair's target.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ..engine.job import Chunk, Job
from ..engine.memory import SizeLimit
from ..nn.network import apply_soft_cap
from ..runtime.devices import copy_to_device
from .distillation import Distiller, VocabularySample, find_repeated_tokens
from .sampling import is_uncommon_token
from .training_config import TrainingConfig

PAIR_COLUMNS = ("window", "position", "replacement", "target", "category")
CATEGORY_COUNT = 3
USES_PER_PAIR = 3  # the mean number of training steps that use each pair
CANDIDATES_PER_PAIR = 4
CANDIDATES_PER_WINDOW = 4
PREFERENCE_LOGIT = 10.0  # added to the sampling logit of a preferred token or position


@torch.no_grad()
def mine_pairs(
    distiller: Distiller,
    windows: Int[Tensor, "window pos"],
    window_indices: Int[Tensor, " selected"],
    config: TrainingConfig,
    run_digest: str,
) -> Int[Tensor, "pair column"]:
    """Return a table of pairs with the columns `PAIR_COLUMNS`, mined from `windows[window_indices]`.

    Args:
        distiller: Runs the teacher.
        windows: The training text.
        window_indices: The indices of the eligible windows.
        config: Its `steps` and `mined_pairs` set the number of pairs.
        run_digest: Identifies the training run in saved progress and across processes.
    """
    pairs_per_category = -(-config.steps * config.mined_pairs // (USES_PER_PAIR * CATEGORY_COUNT))
    candidate_count = pairs_per_category * CATEGORY_COUNT * CANDIDATES_PER_PAIR
    batch_size = config.batch_size + 2 * config.mined_pairs  # the shape of a training step, to reuse its compiled graph
    batch_count = -(-candidate_count // (CANDIDATES_PER_WINDOW * batch_size))
    shuffled_indices = np.random.default_rng([config.seed, 2]).permutation(window_indices.numpy())
    batches = torch.from_numpy(np.resize(shuffled_indices, (batch_count, batch_size)))
    error_message = f"{distiller.device} ran out of memory while mining pairs. Lower batch_size or mined_pairs."

    def score_batch(chunk: Chunk) -> Tensor:
        seed = int(np.random.default_rng([config.seed, 3, chunk[0]]).integers(2**62))
        return _score_candidates(distiller, windows[batches[chunk[0]]], seed)[None]

    job = Job(SizeLimit(1, 1, error_message), [], lambda: (run_digest, "mining"), "Mining pairs")
    table = job.map_rows(batch_count, lambda indices: [[index] for index in indices], score_batch).flatten(0, 2)
    edits, targets, changes = table.split([2, CATEGORY_COUNT, CATEGORY_COUNT], 1)
    candidate_windows = batches.flatten().repeat_interleave(CANDIDATES_PER_WINDOW)
    candidates = torch.cat([candidate_windows[:, None], edits.long()], 1)
    pairs = []
    for category in range(CATEGORY_COUNT):
        top_indices = changes[:, category].argsort(descending=True, stable=True)[:pairs_per_category]
        categories = torch.full((len(top_indices), 1), category)
        pairs.append(torch.cat([candidates[top_indices], targets[top_indices, category, None].long(), categories], 1))
    return torch.cat(pairs)


def build_pair_ids(
    windows: Int[Tensor, "window pos"], pairs: Int[Tensor, "pair column"]
) -> tuple[Int[Tensor, "pair pos"], Int[Tensor, "pair pos"]]:
    """Return the clean and the corrupt token ids of `pairs`, which index `windows`."""
    clean_ids = windows[pairs[:, 0]]
    return clean_ids, clean_ids.scatter(1, pairs[:, 1:2], pairs[:, 2:3])


def _score_candidates(
    distiller: Distiller, clean_ids: Int[Tensor, "row pos"], seed: int
) -> Float[Tensor, "row candidate column"]:
    """Sample candidate token replacements in each row of `clean_ids`, and measure the teacher's symmetric KL.

    Returns:
        For each candidate: its position and token id, the position of the maximum KL for each token category
        (selection, copying, association), and those three maxima.
    """
    vocabulary_size = len(distiller.teacher.network.unembed.weight)
    generator = torch.Generator().manual_seed(seed)
    clean_hidden = distiller.run_teacher(clean_ids)
    positions = _sample_positions(clean_ids, vocabulary_size, generator)
    replacements = _sample_replacements(distiller, clean_ids, clean_hidden, positions, generator)
    vocabulary = distiller.sample_vocabulary(torch.cat([clean_ids, replacements], 1), seed)
    clean_logprobs = vocabulary.compute_logprobs(clean_hidden)
    device_ids = copy_to_device(clean_ids, distiller.device)
    candidates = []
    for index in range(CANDIDATES_PER_WINDOW):
        position = positions[:, index, None]
        replacement = replacements[:, index, None]
        corrupt_hidden = distiller.run_teacher(clean_ids.scatter(1, position, replacement))
        corrupt_logprobs = vocabulary.compute_logprobs(corrupt_hidden)
        kl_terms = (clean_logprobs.exp() - corrupt_logprobs.exp()) * (clean_logprobs - corrupt_logprobs)
        position, replacement = (copy_to_device(tensor, distiller.device) for tensor in (position, replacement))
        category_kls = _sum_kl_by_token_category(
            kl_terms, vocabulary, vocabulary_size, device_ids, position, replacement
        )
        changes, targets = category_kls.max(1)
        candidates.append(torch.cat([position, replacement, targets, changes], 1))
    return torch.stack(candidates, 1)


def _sample_positions(
    ids: Int[Tensor, "row pos"], vocabulary_size: int, generator: torch.Generator
) -> Int[Tensor, "row candidate"]:
    """Sample distinct interior positions of `ids` by Gumbel top-k, preferring uncommon tokens.

    The first half of the positions also prefers repeated tokens.
    """
    logits = is_uncommon_token(ids, vocabulary_size) * PREFERENCE_LOGIT
    gumbel_noise = -torch.empty(ids.shape).exponential_(generator=generator).log()
    noisy_logits = (logits + gumbel_noise).index_fill(1, torch.tensor([0, ids.shape[1] - 1]), -torch.inf)
    repeat_positions = (noisy_logits + logits * find_repeated_tokens(ids)).topk(CANDIDATES_PER_WINDOW // 2).indices
    other_positions = noisy_logits.scatter(1, repeat_positions, -torch.inf).topk(CANDIDATES_PER_WINDOW // 2).indices
    return torch.cat([repeat_positions, other_positions], 1)


def _sample_replacements(
    distiller: Distiller,
    clean_ids: Int[Tensor, "row pos"],
    clean_hidden: Float[Tensor, "row pos d_model"],
    positions: Int[Tensor, "row candidate"],
    generator: torch.Generator,
) -> Int[Tensor, "row candidate"]:
    """Sample a different token for each of `positions` from the teacher's prediction, preferring uncommon tokens."""
    network = distiller.teacher.network
    device = distiller.device
    vocabulary_size = len(network.unembed.weight)
    rows = torch.arange(len(clean_ids), device=device)[:, None]
    previous_hidden = clean_hidden[rows, copy_to_device(positions, device) - 1]
    logits = apply_soft_cap(network.unembed(previous_hidden.flatten(0, 1)).float(), network.logit_soft_cap)
    logits += PREFERENCE_LOGIT * is_uncommon_token(torch.arange(vocabulary_size, device=device), vocabulary_size)
    logits.scatter_(1, copy_to_device(clean_ids.gather(1, positions), device).view(-1, 1), -torch.inf)
    cumulative = logits.softmax(-1).cumsum(-1)
    uniform = copy_to_device(1 - torch.rand(len(logits), 1, generator=generator), device)
    return torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).view_as(positions).cpu()


def _sum_kl_by_token_category(
    kl_terms: Float[Tensor, "row pos selected"],
    vocabulary: VocabularySample,
    vocabulary_size: int,
    clean_ids: Int[Tensor, "row pos"],
    position: Int[Tensor, "row 1"],
    replacement: Int[Tensor, "row 1"],
) -> Float[Tensor, "row pos _"]:
    """Sum the symmetric-KL terms `kl_terms` over three disjoint sets of uncommon tokens, at each query position.

    The sets are the context tokens before `position` (selection), those from `position` onward (copying), and the
    tokens absent from the context (association). The sums are -1 at queries up to and including `position`. The
    selection sum is also -1 at `position + 1`.
    """
    length = clean_ids.shape[1]
    query_positions = torch.arange(length, device=clean_ids.device)
    # The replacement is an additional key, at the position of the token that it replaces.
    key_positions, order = torch.cat([query_positions.expand_as(clean_ids), position], 1).sort(dim=1, stable=True)
    key_ids = torch.cat([clean_ids, replacement], 1).gather(1, order)
    is_counted = ~find_repeated_tokens(key_ids) & is_uncommon_token(key_ids, vocabulary_size)
    is_causal = key_positions[:, None] <= query_positions[:, None]
    context_terms = kl_terms.gather(2, vocabulary.find_columns(key_ids)[:, None].expand(-1, length, -1))
    context_terms = context_terms * (is_counted[:, None] & is_causal)
    selection = (context_terms * (key_positions < position)[:, None]).sum(2)
    copying = context_terms.sum(2) - selection
    association = kl_terms @ is_uncommon_token(vocabulary.token_ids, vocabulary_size).float() - selection - copying
    distance = (query_positions - position)[..., None]
    # The token after a replacement usually completes its word or phrase, which requires no attention.
    min_distances = copy_to_device(torch.tensor([2, 1, 1]), clean_ids.device)
    return torch.stack([selection, copying, association], 2).masked_fill(distance < min_distances, -1.0)
