import pytest
from attribution_graphs import TARGET_ID, TOKEN_IDS

import circuits


@pytest.fixture(scope="session")
def graph(tiny_model):
    """A graph of the tiny GPT-2 model that has a remainder."""
    return circuits.explain_prediction(tiny_model, TOKEN_IDS, TARGET_ID, max_nodes=200)
