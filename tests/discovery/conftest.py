"""Models and tasks for the discovery tests. Tests must not modify them."""

import planted
import pytest


@pytest.fixture(scope="session")
def planted_model():
    return planted.build_model()


@pytest.fixture(scope="session")
def planted_task():
    return planted.build_task()


@pytest.fixture(scope="session")
def tiny_model(get_model_and_reference):
    return get_model_and_reference()[0]
