"""Writes edge rankings in the directory layout of MIB's circuit localisation track."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from ..config.validation import check_choice
from ..io.storage import write_file_atomically
from .mib import EdgeScoreSource, check_edge_ranking, serialize_graph

TASK_MODELS = {
    "ioi": ("gpt2", "qwen2.5", "gemma2", "llama3", "interpbench"),
    "mcqa": ("qwen2.5", "gemma2", "llama3"),
    "arithmetic-addition": ("llama3",),
    "arithmetic-subtraction": ("llama3",),
    "arc-easy": ("gemma2", "llama3"),
    "arc-challenge": ("llama3",),
}
"""The models on which MIB scores each task. Its evaluation skips every other combination."""
MODEL_SIZES = {"gpt2": (12, 12), "qwen2.5": (24, 14), "gemma2": (26, 8), "llama3": (32, 32), "interpbench": None}
"""The layer count and head count of each MIB model. None disables the check."""


def write_submission(folder: str | PathLike[str], rankings: Mapping[str, EdgeScoreSource]) -> list[Path]:
    """Write `folder/TASK_MODEL/importances.json` for each of `rankings`.

    All rankings are validated before any file is written. The output has not been tested on MIB's leaderboard.

    Args:
        folder: The output directory.
        rankings: Edge `Effects`, `Ranking` or `Graph` values, keyed by MIB's task and model, such as `"ioi_gpt2"`.

    Returns:
        The paths of the written files.

    Raises:
        ValueError: MIB does not score a key's combination, two keys are equivalent, or a ranking does not score the
            edges of a model with that layer and head count.

    Example:
        >>> paths = circuits.write_submission("entry", {"ioi_interpbench": circuits.attribute(model, task)})
        >>> paths[0].as_posix()
        'entry/ioi_interpbench/importances.json'
    """
    if not isinstance(rankings, Mapping) or not rankings:
        raise ValueError('rankings must be a non-empty dict keyed by task and model, as in {"ioi_gpt2": ranking}.')
    contents = {}
    for key, ranking in rankings.items():
        task_name, model_name = _parse_submission_key(key)
        path = Path(folder).expanduser() / f"{task_name}_{model_name}" / "importances.json"
        if path in contents:
            raise ValueError(f"Two rankings are for {path.parent.name}. Pass one for each task and model.")
        check_edge_ranking(ranking)
        dimensions = ranking.shape
        if MODEL_SIZES[model_name] not in (None, (dimensions.n_layers, dimensions.n_heads)):
            raise ValueError(
                f"{key} ranks a model of {dimensions.n_layers} layers and {dimensions.n_heads} heads, but MIB's "
                f"{model_name} has {MODEL_SIZES[model_name]}. Rank that model's edges, or change the key."
            )
        contents[path] = serialize_graph(dimensions, None, ranking)
    for path, content in contents.items():
        write_file_atomically(path, content)
    return list(contents)


def _parse_submission_key(key: str) -> tuple[str, str]:
    """Return MIB's task name and model name from `key`, which must be a combination that MIB scores."""
    task_name, _, model_name = str(key).lower().rpartition("_")
    task_name = task_name.replace("_", "-")
    check_choice(f"The task in {key!r}", task_name, tuple(TASK_MODELS))
    check_choice(f"The model in {key!r}", model_name, tuple(MODEL_SIZES))
    if model_name not in TASK_MODELS[task_name]:
        valid_keys = ", ".join(f"{task_name}_{name}" for name in TASK_MODELS[task_name])
        raise ValueError(
            f"rankings has the key {key!r}, but MIB does not score {task_name} on {model_name}, and would skip it. "
            f"Use one of {valid_keys}."
        )
    return task_name, model_name
