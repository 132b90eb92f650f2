"""Provides the circuit searches `find_circuit` and `learn_ranking`.

`find_circuit` runs these steps:

1. Split the task into training (ranking), validation (sizing) and held-out test pairs.
2. Rank the members on the training pairs (`ranking_methods`).
3. Prune the ranking to a locally minimal circuit on the validation pairs (`pruning`).
4. Measure faithfulness and controls on the held-out pairs (`search_circuits`).
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..components import Level, check_level
from ..config.notes import record_notes
from ..config.validation import check_count
from ..engine import (
    AblationArgument,
    Scope,
    TaskRunner,
    allow_low_precision,
    enable_search_caching,
    enforce_full_precision,
    get_task_runner,
    resolve_ablation,
)
from ..metrics.validation import check_metric
from ..model_dimensions import ModelDimensions
from ..patching.component_selection import Layers, check_dictionaries, derive_positions, resolve_scope
from ..patching.positions import ByPosition
from ..patching.sweep import check_effect_count
from ..prompts.encoding import encode_task
from ..prompts.overlap import compute_pair_digest, find_unseen_indices
from ..prompts.position_inference import apply_position_rules, get_position_rules
from ..prompts.task import Task
from ..results.gap_validation import check_significant_gap
from ..results.provenance import Provenance
from ..runtime.stopping import get_stop_reason, run_until_stopped
from .circuit import Circuit
from .criteria import DEFAULT_TARGET, Criterion, check_criterion
from .edge_ranking import interleave_low_ranked_edges
from .evidence import get_published_roles
from .ranking import Ranking
from .ranking_methods import METHODS, compute_initial_attributions, rank_members_by_error
from .scoring import CircuitScorer
from .search_circuits import build_circuits
from .search_control import CheckpointPath, bind_checkpoint, check_checkpoint_support, control_search, warn_unfinished
from .selection import CircuitSearch, check_ablation_gap

MAX_STABILITY = 100
RANKING_SIZING_FRACTIONS = (0.55, 0.45)  # if `held_out` is a separate task


@enforce_full_precision
def find_circuit(
    model: Any,
    task: Task,
    level: Level = "head",
    *,
    target: float = DEFAULT_TARGET,
    held_out: Task | bool | None = None,
    seed: int = 0,
    method: str = "mask",
    max_size: int | None = None,
    stability: int = 0,
    max_error: float | None = None,
    by_position: ByPosition = False,
    layers: Layers = None,
    dictionaries: Any = None,
    ablation: AblationArgument = None,
    timeout: float | None = None,
    checkpoint: CheckpointPath = None,
) -> Circuit:
    """Find a locally minimal circuit for `task`, and evaluate it on held-out pairs.

    No single member can be removed without violating the criterion, but a smaller circuit may exist. The result is
    one of several sufficient circuits. It tends to omit members with a negative effect: see `evidence.opposing`.

    Args:
        model: A TransformerLens model.
        task: The pairs, which are split into training, validation and test sets.
        level: `"head"`, `"node"`, `"edge"`, `"link"`, `"neuron"`, `"expert"` or `"feature"`.
        target: The explained effect must lie in [target, 2 − target], with margins for sampling error. Errors of
            opposite sign on different prompts cancel in this mean.
        held_out: A separate task to evaluate on, or False to use all pairs in every step, which is in-sample. By
            default `task.split()` selects the held-out pairs.
        seed: The seed of the split, mask learning, the random circuits and the bootstrap.
        method: The ranking: `"mask"` for mask learning, or the baselines `"gradient"` (EAP-IG) and `"acdc"`.
        max_size: The maximum member count: by default unlimited for heads and nodes, and otherwise 1,000.
        stability: The number of seeds to search with, to measure how often each member is selected.
        max_error: The maximum per-prompt error, as a fraction of the gap. It replaces `target` as the criterion.
        by_position: If True, each member is retained at one named position, or at all `other` tokens. Positions are
            derived by `name_positions` if `task` names none. A list selects positions by name.
        layers: The layers to search; others are not ablated. For neurons in a model of three or more layers, the
            default is all layers except the first.
        dictionaries: The dictionaries for `level="feature"`. Sites without a dictionary are not ablated.
        ablation: The replacement of the other members, as in `patch`. The default is the corrupt activations, or the
            corpus mean for a task without corrupt prompts.
        timeout: The time limit in seconds. The first interrupt also ends the search. The call can exceed the limit,
            because the initial attribution, circuit size selection and one held-out evaluation always complete.
        checkpoint: A checkpoint directory. Repeating the call resumes from it, with the same final result.

    Returns:
        The circuit, with `faithfulness` and `evidence`. If no circuit meets the criterion, the closest is returned
        with a warning, and `evidence.reached` is False. On timeout or interrupt, it is the smallest accepted circuit so
        far, with `is_finished` False, an exact `faithfulness` and no `evidence`.

    Raises:
        ValueError: An argument is invalid, `held_out` overlaps `task`, the pairs are too few to split, or the
            clean-to-corrupt gap is not significant.

    Example:
        >>> circuit = circuits.find_circuit(model, task, method="gradient")
        >>> circuit.names, circuit.faithfulness.sample
        (('a0.h1', 'a1.h2'), 'held-out')
    """
    ModelDimensions.from_model(model)  # validates `model`
    check_checkpoint_support(model, checkpoint)
    with control_search(timeout, checkpoint):
        (circuit,) = find_circuits(
            model,
            task,
            level,
            [Criterion(target, max_error)],
            held_out=held_out,
            seed=seed,
            method=method,
            max_size=max_size,
            stability=stability,
            by_position=by_position,
            layers=layers,
            dictionaries=dictionaries,
            ablation=ablation,
        )
    if not circuit.is_finished:
        warn_unfinished(
            "The search is unfinished, so the circuit may have removable members, and has no controls.", checkpoint
        )
    return circuit


@enforce_full_precision
def find_circuits(
    model: Any,
    task: Task,
    level: Level,
    criteria: Sequence[Criterion],
    *,
    held_out: Task | bool | None,
    seed: int,
    method: str,
    stability: int,
    by_position: ByPosition,
    layers: Layers,
    max_size: int | None = None,
    dictionaries: Any = None,
    ablation: AblationArgument = None,
) -> list[Circuit]:
    """Run `find_circuit` for each of `criteria`, reusing base runs, attributions and connectivity estimates."""
    check_count("stability", stability, 0, maximum=MAX_STABILITY)
    check_dictionaries(level, dictionaries, task)
    if max_size is not None:
        check_count("max_size", max_size)
    ModelDimensions.from_model(model)  # validates `model`
    with enable_search_caching(model):
        _check_search_arguments(model, task, level, criteria, method)
        record_notes(task.notes)
        task, by_position = derive_positions(model, task, level, by_position, is_search=True)
        splits = [_split_task(model, task, held_out, seed + offset) for offset in range(max(stability, 1))]
        evaluation_task = splits[0][2]
        get_runner = partial(get_task_runner, model, ablation=ablation, dictionaries=dictionaries, seed=seed)
        runner = get_runner(task)
        scope = _resolve_search_scope(runner, level, layers, by_position)
        rules = get_position_rules(task, runner.encoded_pairs)
        del runner  # allows the cache to evict it
        if scope.positions and isinstance(held_out, Task):
            evaluation_task = apply_position_rules(model, evaluation_task, rules, scope.positions)
            resolve_scope(get_runner(evaluation_task), level, scope.layers, scope.positions)  # validates the positions
            if rules.is_derived:  # include the slots of the held-out templates
                rules = evaluation_task.position_rules or rules
        bind_checkpoint(model, task, scope, dictionaries)
        search = CircuitSearch(
            get_runner, task, scope, method, max_size, held_out is False, resolve_ablation(task, ablation)
        )
        with allow_low_precision(method == "mask"):
            results_by_criterion = list(zip(*search.run_splits(criteria, splits, seed), strict=True))
            scorer = CircuitScorer(get_runner(evaluation_task), scope)
            sample = "in-sample" if search.is_in_sample else "held-out"
            circuit_rules = rules if rules.applies_to(scope.positions) else None
            return build_circuits(scorer, results_by_criterion, circuit_rules, method, sample, seed)


@enforce_full_precision
def learn_ranking(
    model: Any,
    task: Task,
    level: Level = "head",
    *,
    seed: int = 0,
    by_position: ByPosition = False,
    layers: Layers = None,
    dictionaries: Any = None,
    ablation: AblationArgument = None,
    timeout: float | None = None,
    checkpoint: CheckpointPath = None,
) -> Ranking:
    """Learn a ranking of the members of `level` whose top-k circuits minimise the per-prompt error for all k.

    All pairs of `task` are used for training. Evaluate the ranking on other pairs, with `explained_effect` or
    `mib_scores`. Members with negative effects can rank high, since errors in both directions count.

    Args:
        model: A TransformerLens model.
        task: The training pairs.
        level: The level of the members, as in `find_circuit`.
        seed: The seed of mask learning.
        by_position: Whether to rank each member at each position, as in `find_circuit`.
        layers: The layers to rank, as in `find_circuit`.
        dictionaries: The dictionaries for `level="feature"`.
        ablation: The replacement of the other members, as in `find_circuit`.
        timeout: The time limit in seconds. The first interrupt also ends training. The initial attribution always
            completes.
        checkpoint: A checkpoint directory. Repeating the call resumes from it, with the same final result.

    Returns:
        All members of the scope, by descending importance. On timeout or interrupt, the current ranking is returned,
        with `is_finished` set to False.

    Raises:
        ValueError: An argument is invalid, or the clean-to-corrupt gap is not significant.

    Example:
        >>> sorted(circuits.learn_ranking(model, task[:8]).names[:2])
        ['a0.h1', 'a1.h2']
    """
    ModelDimensions.from_model(model)  # validates `model`
    check_checkpoint_support(model, checkpoint)
    task, by_position = derive_positions(model, task, level, by_position, is_search=True)
    check_dictionaries(level, dictionaries, task)
    with control_search(timeout, checkpoint), enable_search_caching(model), allow_low_precision():
        runner = get_task_runner(model, task, ablation=ablation, dictionaries=dictionaries, seed=seed)
        scope = _resolve_search_scope(runner, level, layers, by_position)
        bind_checkpoint(model, task, scope, dictionaries)
        scorer = CircuitScorer(runner, scope)
        if runner.ablation == "corrupt":
            check_significant_gap(runner)
        else:
            check_ablation_gap(scorer)
        order = rank_members_by_error(scorer, compute_initial_attributions(runner, scope), seed)
        if scorer.level_properties.has_edge_members:
            balanced_order = run_until_stopped(partial(interleave_low_ranked_edges, scorer, order))
            order = order if balanced_order is None else balanced_order
        stop_reason = get_stop_reason()
    if stop_reason is not None:
        warn_unfinished(
            "Learning is unfinished, so circuits from this ranking may be larger than necessary.", checkpoint
        )
    ranked_names = tuple(scorer.names[index] for index in order)
    digests = tuple(map(compute_pair_digest, runner.encoded_pairs))
    provenance = Provenance.from_runner(runner, "noise", runner.ablation, seed)
    provenance = provenance.with_scope(runner.dimensions, scope, scope.positions)
    return Ranking(level, ranked_names, digests, runner.dimensions, provenance, scope.layers, stop_reason)


def _resolve_search_scope(runner: TaskRunner, level: Level, layers: Layers, by_position: ByPosition) -> Scope:
    """Return the scope of a search. With positions, check that its attribution table fits in memory."""
    scope = resolve_scope(runner, level, layers, by_position)[0]
    if scope.positions:
        check_effect_count(scope.count_members(runner.dimensions), len(runner))
    return scope


def _check_search_arguments(model: Any, task: Task, level: Level, criteria: Sequence[Criterion], method: str) -> None:
    """Raise `ValueError` for an invalid argument before the first forward pass."""
    check_level(level)
    for criterion in criteria:
        check_criterion(criterion)
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Use {', '.join(METHODS)}.")
    encode_task(model, task)
    check_metric(task)
    if method == "acdc":  # ACDC ranks by the KL divergence
        task.require_logit_metric('method="acdc"')
    get_published_roles(model, task)


def _split_task(model: Any, task: Task, held_out: Task | bool | None, seed: int) -> tuple[Task, ...]:
    """Return the training, validation and test tasks that `held_out` specifies for `task`."""
    if held_out is False:
        return task, task, task
    if held_out is None or held_out is True:
        return task.split(seed=seed)
    if not isinstance(held_out, Task):
        raise ValueError(f"held_out is {held_out!r}, but it must be a Task to evaluate on, or False.")
    if held_out.is_paired != task.is_paired:
        raise ValueError("Only one of held_out and task has corrupt prompts. Give them to both, or to neither.")
    held_out_digests = list(map(compute_pair_digest, encode_task(model, held_out)))
    task_digests = list(map(compute_pair_digest, encode_task(model, task)))
    if overlap_count := len(held_out_digests) - len(find_unseen_indices(held_out_digests, task_digests)):
        raise ValueError(f"held_out shares {overlap_count} pairs with task. Pass disjoint pairs, or omit held_out.")
    if held_out.metric != task.metric:
        raise ValueError(
            f"held_out has another metric than task: {held_out.metric!r} and {task.metric!r}. "
            "Use the same metric, or omit held_out."
        )
    templates = {pair.template for pair in held_out}
    has_new_templates = None not in templates and templates.isdisjoint(pair.template for pair in task)
    ranking_task, sizing_task = task.split(RANKING_SIZING_FRACTIONS, seed=seed)
    return ranking_task, sizing_task, held_out.replace(held_out_templates=has_new_templates)
