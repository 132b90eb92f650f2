"""Tests mined counterfactual pairs against a direct computation on the model."""

import pytest
import tiny
import torch
from sparse_training import TOKEN_IDS, create_decoders

from circuits.sparse.distillation import Distiller
from circuits.sparse.mining import build_pair_ids, mine_pairs
from circuits.sparse.training_config import TrainingConfig


def test_mined_pair_targets_maximize_kl_per_token_category(dense_model):
    distiller = Distiller(create_decoders(dense_model)[0], TOKEN_IDS)
    config = TrainingConfig(steps=18, batch_size=8, mined_pairs=2)
    pairs = mine_pairs(distiller, TOKEN_IDS, torch.arange(1, 48, 2), config, "")
    clean_ids, corrupt_ids = build_pair_ids(TOKEN_IDS, pairs)
    assert len(pairs) == 12
    assert (pairs[:, 0] % 2 == 1).all()
    assert ((clean_ids != corrupt_ids).sum(1) == 1).all()
    clean_logprobs, corrupt_logprobs = (dense_model(ids).log_softmax(-1) for ids in (clean_ids, corrupt_ids))
    kl_terms = (clean_logprobs.exp() - corrupt_logprobs.exp()) * (clean_logprobs - corrupt_logprobs)
    for index, (_, position, replacement, target, category) in enumerate(pairs.tolist()):
        selection_ids = set(clean_ids[index, :position].tolist())
        kl_by_query = {}
        for query in range(position + (2 if category == 0 else 1), 12):
            copying_ids = {*clean_ids[index, position : query + 1].tolist(), replacement} - selection_ids
            association_ids = set(range(tiny.VOCAB_SIZE)) - selection_ids - copying_ids
            token_ids = (selection_ids, copying_ids, association_ids)[category] - {0}
            kl_by_query[query] = kl_terms[index, query, sorted(token_ids)].sum().item()
        assert kl_by_query[target] == pytest.approx(max(kl_by_query.values()), rel=1e-4)
