"""Pads the answer token ids of a sequence of pairs into the tensors that metrics index."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..prompts.encoding import EncodedPair


@dataclass(frozen=True)
class AnswerTable:
    """The answer token ids of each pair, padded to one shape, with correct answers before wrong answers.

    Attributes:
        ids: The token ids of each answer.
        output_indices: For each token, the index of the output position that predicts it.
        token_mask: True at answer tokens, and False at padding.
        correct_mask: True at correct answers.
        wrong_mask: True at wrong answers.
        output_counts: The number of output positions of each pair.
    """

    ids: Int[Tensor, "pair answer token"]
    output_indices: Int[Tensor, "pair answer token"]
    token_mask: Bool[Tensor, "pair answer token"]
    correct_mask: Bool[Tensor, "pair answer"]
    wrong_mask: Bool[Tensor, "pair answer"]
    output_counts: Int[Tensor, " pair"]

    @classmethod
    def from_pairs(cls, pairs: Sequence[EncodedPair], device: torch.device) -> AnswerTable:
        """Build the table of `pairs` on `device`, with `output_indices` relative to each pair's first output."""
        if not pairs[0].answers:
            return cls._from_pairs_without_answers(pairs, device)
        max_answer_count = max(len(pair.answers + pair.wrong) for pair in pairs)
        max_answer_length = max(len(answer) for pair in pairs for answer in pair.answers + pair.wrong)
        shape = (len(pairs), max_answer_count, max_answer_length)
        ids = np.zeros(shape, dtype=np.int64)
        output_indices = np.zeros(shape, dtype=np.int64)
        token_mask = np.zeros(shape, dtype=bool)
        for pair_index, pair in enumerate(pairs):
            index_by_prefix = _index_answer_prefixes(pair)
            for answer_index, answer in enumerate(pair.answers + pair.wrong):
                entries = (pair_index, answer_index, slice(len(answer)))
                ids[entries] = answer
                token_mask[entries] = True
                output_indices[entries] = [index_by_prefix[answer[:length]] for length in range(len(answer))]
        correct_counts = np.array([len(pair.answers) for pair in pairs])
        correct_mask = np.arange(max_answer_count) < correct_counts[:, None]
        wrong_mask = token_mask[..., 0] & ~correct_mask
        output_counts = np.array([sum(len(continuation) + 1 for continuation in pair.continuations) for pair in pairs])
        arrays = (ids, output_indices, token_mask, correct_mask, wrong_mask, output_counts)
        return cls(*(torch.from_numpy(array).to(device) for array in arrays))

    @classmethod
    def _from_pairs_without_answers(cls, pairs: Sequence[EncodedPair], device: torch.device) -> AnswerTable:
        """Build a table for `pairs` without answers, using each scored text's next tokens or a placeholder answer."""
        scores_text = pairs[0].scores_text
        targets = [torch.tensor(pair.clean[1:] if scores_text else (0,)) for pair in pairs]
        ids = pad_sequence(targets, batch_first=True)[:, None]
        token_counts = torch.tensor(list(map(len, targets)))
        token_mask = torch.arange(ids.shape[2]) < token_counts[:, None, None]
        output_indices = torch.arange(ids.shape[2]) * token_mask
        correct_mask = torch.full((len(pairs), 1), scores_text)
        output_counts = token_counts + scores_text  # a text's last token is an output position with no target
        tensors = (ids, output_indices, token_mask, correct_mask, torch.zeros_like(correct_mask), output_counts)
        return cls(*(tensor.to(device) for tensor in tensors))

    def select_pairs(self, pair_indices: Int[Tensor, " row"]) -> AnswerTable:
        """Return the rows at `pair_indices`, with `output_indices` offset into their concatenated outputs."""
        pair_indices = pair_indices.to(self.ids.device, non_blocking=True)
        table = AnswerTable(*(getattr(self, field.name)[pair_indices] for field in fields(self)))
        offsets = table.output_counts.cumsum(0) - table.output_counts
        return replace(table, output_indices=table.output_indices + offsets[:, None, None])


def _index_answer_prefixes(pair: EncodedPair) -> dict[tuple[int, ...], int]:
    """Map each answer prefix of `pair` to the index of the first output position that predicts the next token."""
    prefixes = [continuation[:length] for continuation in pair.continuations for length in range(len(continuation) + 1)]
    return {prefix: index for index, prefix in reversed(list(enumerate(prefixes)))}
