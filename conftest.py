"""The environment in which the examples in docstrings run."""

from functools import cache

import numpy as np
import planted
import pytest
import tiny
import torch

import circuits


def get_priority(item):
    """Return the sort key that runs browser tests first, then slow and other pretrained tests, then all others.

    The first xdist worker starts with these, so it alone starts JupyterLab and loads the models. The other worker
    steals from the end of its queue, so the run ends on short tests and neither worker idles.
    """
    markers = {marker.name for marker in item.iter_markers()}
    return "browser" not in markers, "pretrained" not in markers, not markers >= {"pretrained", "slow"}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem) and any("gpt2" in example.source for example in item.dtest.examples):
            item.add_marker(pytest.mark.pretrained)
    yield
    items.sort(key=get_priority)


@pytest.fixture(scope="session")
def example_globals():
    return {
        "circuits": circuits,
        "np": np,
        "tasks": circuits.tasks,
        "torch": torch,
        "model": planted.build_model(),
        "task": planted.build_task(24),
        "text_model": tiny.attach_word_tokenizer(tiny.build_model()),
    }


@pytest.fixture(scope="session")
def pretrained():
    """Return a function that loads a pretrained model once. Tests must not modify the model."""
    return cache(lambda name: circuits.load_model(name, device="cpu"))


@pytest.fixture(autouse=True)
def example_environment(request):
    """Give each docstring example its globals and an empty working directory."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    request.node.dtest.globs.update(request.getfixturevalue("example_globals"))
    if request.node.get_closest_marker("pretrained"):
        request.node.dtest.globs["gpt2"] = request.getfixturevalue("pretrained")("gpt2")
