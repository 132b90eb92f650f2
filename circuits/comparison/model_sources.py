"""Resolves the `models` argument of `compare`, whose values can be loaded on demand."""

from collections.abc import Mapping
from functools import partial
from os import PathLike
from typing import Any

from ..loading import load_model
from ..results.provenance import get_model_name


def to_labelled_models(models: Any) -> dict[str, Any]:
    """Convert `models`, which is a dict, a single model or a list of names or paths, to a dict by label."""
    if isinstance(models, list | tuple) and all(isinstance(name, str | PathLike) for name in models):
        models = {str(name): name for name in models}
    elif hasattr(models, "cfg"):
        models = {get_model_name(models): models}
    if not (isinstance(models, Mapping) and models and all(isinstance(label, str) and label for label in models)):
        raise ValueError('compare needs two or more models by label, as in {"GPT-2": dense, "Sparse GPT-2": sparse}.')
    return dict(models)


def resolve_model(source: Any) -> Any:
    """Return the model for `source`: a model, a name, a directory or a `functools.partial` of `load_model`."""
    if isinstance(source, str | PathLike):
        return load_model(source)
    return source() if isinstance(source, partial) else source
