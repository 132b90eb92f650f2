"""Caches each thread's most recent `TaskRunner`, so that consecutive calls share tokens and recorded activations.

The cache key covers the model's fingerprint and memory addresses, the settings, the tokenizer, the task, the
ablation and the knockout. A call whose inputs cannot be fingerprinted bypasses the cache.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from .. import config
from ..components import Component
from ..config.memoization import memoize
from ..model_dimensions import ModelDimensions
from ..models.fingerprint import compute_fingerprint
from ..prompts.task import Task
from .ablations import AblationArgument, CorpusMeans, resolve_ablation
from .task_runner import TaskRunner


class _CacheEntry(NamedTuple):
    model_key: object
    task_key: object
    runner: TaskRunner


_entries_by_thread: weakref.WeakKeyDictionary[threading.Thread, _CacheEntry] = weakref.WeakKeyDictionary()


def get_task_runner(
    model: Any,
    task: Task,
    *,
    without: Sequence[Component] = (),
    ablation: AblationArgument = None,
    source_model: Any = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> TaskRunner:
    """Return a runner for `model` and `task`, reusing the previous call's if its inputs and settings are unchanged.

    Args:
        model: The model to run.
        task: The prompt pairs and the metric.
        without: Components to knock out in all runs.
        ablation: The runner's `ablation`, which also replaces the components in `without`.
        source_model: A second model, from which patches can read through `ActivationSource.SOURCE_MODEL`.
        dictionaries: Sparse dictionaries to splice into the model.
        seed: The seed of resample ablation. It applies only if `ablation` is that, or precomputed means.
    """
    ablation_name = resolve_ablation(task, ablation)
    seed = seed if ablation_name == "resample" or isinstance(ablation, CorpusMeans) else 0
    ModelDimensions.from_model(model)  # raises a clear error if `model` is not a model
    thread = threading.current_thread()
    fingerprint = compute_fingerprint(model)
    # Metric functions, dictionaries and user code in a model can read state that no cache key covers.
    is_cacheable = fingerprint.is_complete and isinstance(task, Task) and not task.resolved_metric.is_function
    if not is_cacheable or source_model is not None or dictionaries is not None:
        _entries_by_thread.pop(thread, None)
        return TaskRunner(model, task, without, ablation, source_model, fingerprint, dictionaries, seed=seed)

    means_key = (id(ablation), ablation.compute_digest()) if isinstance(ablation, CorpusMeans) else None
    knockout_key = tuple(without), ablation_name, seed, means_key
    model_key = fingerprint, _get_address_key(model), config.get_settings()
    task_key = _get_tokenizer_key(model), task, _snapshot_task_state(task), knockout_key
    entry = _entries_by_thread.pop(thread, None)
    if entry is None or (entry.model_key, entry.task_key) != (model_key, task_key):
        runtime = entry.runner.runtime if entry is not None and entry.model_key == model_key else None
        del entry  # frees the old activations before new ones are allocated
        # The cache must not keep the model alive, and is cleared when the model is garbage-collected.
        proxy = weakref.proxy(model, lambda _: clear_cache())
        runner = TaskRunner(proxy, task, without, ablation, fingerprint=fingerprint, runtime=runtime, seed=seed)
        entry = _CacheEntry(model_key, task_key, runner)
    _entries_by_thread[thread] = entry
    return entry.runner


def clear_cache() -> None:
    """Free the clean and corrupt activations that are cached from each thread's most recent call.

    Call it only to release memory. The cache detects changes to the model, the task and the settings, so results do
    not depend on it.

    Example:
        >>> before = circuits.patch(model, task)
        >>> circuits.clear_cache()
        >>> np.allclose(circuits.patch(model, task).values, before.values, atol=1e-6)
        True
    """
    _entries_by_thread.clear()


def _get_address_key(model: Any) -> object:
    """Return a cache key of the memory addresses of `model` and its weights, to which the fast backend holds views."""
    return id(model), memoize(model.blocks, "location", lambda: [weight.data_ptr() for weight in model.parameters()])


def _get_tokenizer_key(model: Any) -> object:
    """Return the attributes of `model.tokenizer` that affect how a task is encoded."""
    tokenizer: Any = getattr(model, "tokenizer", None)
    if tokenizer is None:
        return None
    add_prefix_space = getattr(tokenizer, "add_prefix_space", None)
    return id(tokenizer), len(tokenizer), tokenizer.bos_token, add_prefix_space, repr(tokenizer.chat_template)


def _snapshot_task_state(task: Task) -> object:
    """Return a copy of the attributes of `task` that are mutable or that `Task.__eq__` ignores, as a cache key."""
    pair_mappings = [
        tuple(map(dict, (pair.positions, pair.labels, pair.corrupt_positions, pair.character_spans))) for pair in task
    ]
    published = dict(task.published), tuple(task.published_on)
    settings = task.fitted_lengths, task.held_out_templates, task.position_rules, repr(task.chat_template_kwargs)
    return pair_mappings, published, tuple(task.origins), task.notes, settings
