"""Models that are shared by the tests of sparse training. Tests must not modify them."""

import pytest
from sparse_training import MINED_PAIR_SETTINGS, SHORT_RUN_SETTINGS, TOKEN_IDS

import circuits


@pytest.fixture(scope="session")
def dense_model(get_model_and_reference):
    """A tiny GPT-2 with random weights."""
    return get_model_and_reference()[0]


@pytest.fixture(scope="session")
def sparse_model(dense_model):
    """`dense_model` after training with `SHORT_RUN_SETTINGS`."""
    return circuits.sparsify(dense_model, TOKEN_IDS, **SHORT_RUN_SETTINGS)


@pytest.fixture(scope="session")
def mined_pair_model(dense_model):
    """`dense_model` after training with `MINED_PAIR_SETTINGS`."""
    return circuits.sparsify(dense_model, TOKEN_IDS, **MINED_PAIR_SETTINGS)
