"""Resolves the `layers`, `by_position` and `dictionaries` arguments of a call to the components that it covers."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..components import Level, Member, get_position_names
from ..engine import Scope, TaskRunner
from ..model_dimensions import ModelDimensions
from ..prompts.encoding import encode_task
from ..prompts.position_inference import derive_used_positions, name_positions, resolve_circuit_positions
from ..prompts.task import Task
from ..results.scoped_names import collect_scopes, merge_position_rules
from ..sites import get_level_properties
from .positions import (
    ByPosition,
    do_token_indices_align,
    get_token_positions,
    is_token_mode,
    read_position_names,
    resolve_positions,
)

MAX_LAYERS = 10_000  # the maximum number of values that are consumed from a `layers` iterable
Layers = int | Iterable[int] | None


def read_layers(layers: int | Iterable[int]) -> list[Any]:
    """Return `layers` as a list. Raise ValueError if it yields more than `MAX_LAYERS` values."""
    values = list(islice(layers, MAX_LAYERS + 1)) if isinstance(layers, Iterable) else [layers]
    if len(values) > MAX_LAYERS:
        raise ValueError(f"layers has more than {MAX_LAYERS:,} values, but it must list the model's layers.")
    return values


def resolve_layers(
    dimensions: ModelDimensions, layers: Layers, allow_final_residual: bool = False
) -> tuple[int, ...] | None:
    """Validate `layers`, and return distinct non-negative layer indices, or None for all layers.

    If `allow_final_residual` is True, the index `n_layers` is valid, and denotes the final residual.
    """
    if layers is None:
        return None
    indices = read_layers(layers)
    layer_count = dimensions.n_layers
    stop = layer_count + allow_final_residual
    if not indices or not all(
        isinstance(index, int | np.integer) and -layer_count <= index < stop for index in indices
    ):
        raise ValueError(f"layers is {layers!r}, but it must contain integers from 0 to {stop - 1}.")
    return tuple(dict.fromkeys(index + layer_count if index < 0 else index for index in map(int, indices)))


def check_dictionaries(site_or_level: str, dictionaries: Any, task: Task | None = None) -> None:
    """Raise ValueError unless `dictionaries` is passed exactly if `site_or_level` or the metric of `task` needs it."""
    needs_dictionaries = site_or_level == "feature" or (
        isinstance(task, Task) and task.resolved_metric.needs_dictionaries
    )
    if needs_dictionaries and dictionaries is None:
        raise ValueError('Features need dictionaries, as in dictionaries={"r8": sae}.')
    if not needs_dictionaries and dictionaries is not None:
        raise ValueError(
            f'dictionaries are given, but the site or level is {site_or_level!r}. Use "feature", or omit dictionaries.'
        )


def apply_member_positions(model: Any, task: Task, members: Sequence[Member]) -> Task:
    """Return `task` with the positions of `members` resolved to the same tokens as in `evaluate`."""
    rules = merge_position_rules(collect_scopes(members))
    return resolve_circuit_positions(model, task, rules, get_position_names(members))


def derive_positions(
    model: Any, task: Task, level: Level, by_position: ByPosition, *, is_search: bool
) -> tuple[Task, ByPosition]:
    """Return `task` with token-derived positions if `level` or `by_position` needs them, and `by_position` parsed.

    Call it on the entire task, before any split. `by_position=True` derives positions only for a search or for links,
    since a sweep then covers every token. Links also derive them by default, unless token indices align across prompts.
    """
    requires_positions = get_level_properties(level).has_key_positions
    if by_position is False or by_position is None:
        if not requires_positions:
            return task, False
        derived_task = name_positions(model, task)
        return task if do_token_indices_align(encode_task(model, derived_task)) else derived_task, False
    if by_position is True and (is_search or requires_positions):
        return name_positions(model, task), True
    return derive_listed_positions(model, task, by_position)


def derive_listed_positions(model: Any, task: Task, by_position: ByPosition | None) -> tuple[Task, ByPosition]:
    """Return `task` with derived positions if `by_position` has a derived name, and a re-iterable `by_position`."""
    if by_position is None or isinstance(by_position, bool):
        return task, bool(by_position)
    if is_token_mode(by_position):
        return task, by_position
    names = read_position_names(by_position)
    return derive_used_positions(model, task, names), names


def resolve_scope(
    runner: TaskRunner, level: Level, layers: Layers, by_position: ByPosition, *, is_search: bool = True
) -> tuple[Scope, dict[str, str]]:
    """Return the scope for `level`, `layers` and `by_position`, and the axis label of each of its positions.

    The runner's task must come from `derive_positions`. By default, links connect tokens if token indices align across
    prompts, and otherwise named positions.

    If `is_search` is True, neurons exclude the first MLP of a model with over two layers. That MLP extends the token
    embedding, so ablating it removes the token identities from every later layer, and its neurons would outrank those
    that compute the task. With an internal metric, a search excludes the layers that cannot change it.
    """
    properties = get_level_properties(level)
    dimensions = runner.dimensions
    if layers is not None and not properties.supports_layers:
        raise ValueError("layers cannot limit edges, because an edge spans layers. Omit layers.")
    has_default_layers = layers is None
    if properties.excludes_first_mlp and layers is None and is_search and dimensions.n_layers > 2:
        layers = range(1, dimensions.n_layers)
    if properties.has_key_positions and (by_position is False or by_position is None):
        by_position = "tokens" if do_token_indices_align(runner.encoded_pairs) else True
    if properties.has_key_positions and is_token_mode(by_position):
        positions = get_token_positions(runner)
    else:
        positions = resolve_positions(runner, by_position)
    layer_indices = resolve_layers(dimensions, layers, allow_final_residual=properties.needs_dictionaries)
    scope = Scope(level, layer_indices, tuple(positions))
    hook_sites = scope.list_hook_sites(dimensions)  # raises if the model has no members of `level`
    if not properties.has_edge_members:
        runner.check_metric_is_downstream(hook_sites)
        if is_search and has_default_layers and (reader := runner.metric_reader) is not None:
            upstream_layers = dict.fromkeys(hook_site.layer for hook_site in filter(reader.depends_on, hook_sites))
            scope = Scope(level, tuple(upstream_layers), scope.positions)
    return scope, positions
