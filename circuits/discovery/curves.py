"""Computes the explained effect and per-prompt error of the top-k circuits of a ranking, as a function of k."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
lazy from plotly.graph_objects import Figure

from ..components import LEVELS
from ..config import emit_warning
from ..config.validation import check_choice, check_flag
from ..engine import AblationArgument, Scope, enforce_full_precision, get_task_runner
from ..metrics.circuit_statistics import compute_explained_effect, compute_prompt_error
from ..model_dimensions import ModelDimensions
from ..patching.component_selection import check_dictionaries
from ..patching.effects import Effects
from ..prompts.overlap import compute_pair_digest, find_unseen_indices
from ..prompts.position_inference import apply_position_rules
from ..prompts.task import Task
from ..results.base import Result
from ..results.circuit_scope import CircuitScope
from ..results.provenance import Provenance
from ..results.scoped_names import attach_scope
from ..results.statistics import MIN_PAIRS
from .ranking import Ranking
from .scoring import CircuitScorer
lazy from ..plots.curves import plot_curve

MAX_EXHAUSTIVE_SIZE = 300  # up to this member count, every size is evaluated
SIZE_GROWTH_FACTOR = 1.25  # the ratio of consecutive sizes on a geometric grid
MAX_SIZE_COUNT = 100_000  # the maximum length of the `sizes` argument
EFFECT_THRESHOLD = 0.9  # the explained effect at which the default grid is refined
THRESHOLD_TOLERANCE = 1e-6  # for rounding error


@dataclass(frozen=True, repr=False, eq=False)
class Curve(Result):
    """The metric values of the circuits that retain the top `sizes[i]` members of a ranking.

    Attributes:
        level: The level of the members.
        sample: `"held-out"`, `"in-sample"`, or `"given"` if the ranking records no pairs.
        order: The ranked member names. It is empty if each prompt has a separate ranking.
        sizes: The evaluated circuit sizes, in ascending order.
        scores: The metric value for each size and pair.
        full: The metric values of the full model.
        empty: The metric values of the empty circuit.
        provenance: The model, task, scope and settings of the evaluation.

    Example:
        >>> curve = circuits.explained_effect(model, task, circuits.patch(model, task))
        >>> curve.sample, curve.explained[2:4].round(2).tolist()
        ('held-out', [1.05, 1.0])
    """

    level: str
    sample: str
    order: tuple[str, ...]
    sizes: Int[np.ndarray, " size"]
    scores: Float[np.ndarray, "size pair"]
    full: Float[np.ndarray, " pair"]
    empty: Float[np.ndarray, " pair"]
    provenance: Provenance
    PER_PAIR: ClassVar = ("scores", "full", "empty")
    TERMS = ("circuit", "explained effect", "error", "interval")

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", attach_scope(self.order, self.provenance.scope))

    @property
    def explained(self) -> Float[np.ndarray, " size"]:
        """The unclipped explained effect at each circuit size in `sizes`."""
        return compute_explained_effect(self.scores, self.full, self.empty)

    @property
    def errors(self) -> Float[np.ndarray, " size"]:
        """The per-prompt error at each circuit size in `sizes`."""
        return compute_prompt_error(self.scores, self.full, self.empty)

    @property
    def size_unit(self) -> str:
        """The plural noun for what `sizes` counts. In a ranking by position, a member counts once per position."""
        scope = self.provenance.scope
        has_positions = bool(scope and scope.positions) or any("@" in name for name in self.order[:1])
        return f"{self.level}–position combinations" if has_positions and self.level != "link" else f"{self.level}s"

    def size_at(self, value: float = 0.9) -> int | None:
        """Return the smallest evaluated circuit size whose explained effect is at least `value`.

        Args:
            value: The threshold, as a fraction of the gap.

        Returns:
            The size, or None if no size reaches `value`. If the next smaller size was not evaluated, a warning states
            that the result is an upper bound.

        Example:
            >>> circuits.explained_effect(model, task, circuits.patch(model, task)).size_at(0.9)
            2
        """
        size = self.find_first_size(value)
        if size and size - 1 not in self.sizes:
            emit_warning(f"Size {size - 1} was not scored, so {size} is an upper bound. Add smaller values to sizes.")
        return size

    def stable_size_at(self, value: float = 0.9) -> int | None:
        """Return the smallest evaluated circuit size from which the explained effect remains at least `value`.

        Args:
            value: The threshold, as a fraction of the gap.

        Returns:
            The circuit size, or None if the explained effect of the largest evaluated circuit is below `value`.

        Example:
            >>> circuits.explained_effect(model, task, circuits.patch(model, task)).stable_size_at(0.9)
            2
        """
        is_above = self.explained >= value - THRESHOLD_TOLERANCE
        indices = np.flatnonzero(np.logical_and.accumulate(is_above[::-1])[::-1])
        return int(self.sizes[indices[0]]) if len(indices) else None

    def size_at_error(self, value: float) -> int | None:
        """Return the smallest circuit size from which the per-prompt error remains at most `value`.

        Args:
            value: The bound, as a fraction of the gap.

        Returns:
            The circuit size, or None if the error of the largest evaluated circuit exceeds `value`. Between evaluated
            circuit sizes, the error is interpolated linearly in log size.

        Example:
            >>> circuits.explained_effect(model, task, circuits.patch(model, task)).size_at_error(0.02)
            3
        """
        size = interpolate_sizes_at_error(self.sizes, self.errors[None], value)[0]
        return None if np.isnan(size) else int(size)

    def find_first_size(self, value: float) -> int | None:
        """Return `size_at(value)` without the warning that the result is an upper bound."""
        indices = np.flatnonzero(self.explained >= value - THRESHOLD_TOLERANCE)
        return int(self.sizes[indices[0]]) if len(indices) else None

    def describe_upper_bound(self, value: float = EFFECT_THRESHOLD) -> list[str]:
        """Return a caveat if a circuit size below `find_first_size(value)` was not evaluated, else an empty list."""
        size = self.find_first_size(value)
        if size is None or (unscored_count := size - int((self.sizes < size).sum())) == 0:
            return []
        return [f"The size {size:,} is an upper bound, since {unscored_count:,} smaller sizes were not scored."]

    def to_frame(self) -> pd.DataFrame:
        """Return one row per circuit size, with the explained effect, its 95% interval and the per-prompt error."""
        low, high = self.provenance.compute_interval(self.scores - self.empty, self.full - self.empty)
        columns = {"explained": self.explained, "low": low, "high": high, "error": self.errors}
        frame = pd.DataFrame(columns, index=pd.Index(self.sizes, name="size"))
        return frame.rename_axis(columns=self.provenance.method)

    def plot(self) -> Figure:
        """Plot the explained effect against the circuit size."""
        return plot_curve(self)

    def findings(self) -> list[str]:
        """Return sentences that state the circuit size that reaches `EFFECT_THRESHOLD`, the scope and the setup."""
        first_size = self.find_first_size(EFFECT_THRESHOLD)
        stable_size = self.stable_size_at(EFFECT_THRESHOLD)
        result = f"never reaches {EFFECT_THRESHOLD}"
        if first_size is not None:
            stability = "but does not stay there" if stable_size is None else f"and stays there from {stable_size}"
            result = f"reaches {EFFECT_THRESHOLD} with {first_size} {self.size_unit}, {stability}"
        sample = f"{len(self.full)} {self.sample} {self.provenance.unit}"
        summary = f"On {sample} and {len(self.sizes)} sizes, the curve {result}."
        sentences = [summary, *self.describe_upper_bound(), *self.provenance.describe_scope()]
        return [" ".join(sentences), f"{self.provenance.describe_setup()}."]


def interpolate_sizes_at_error(
    sizes: Int[np.ndarray, " size"], errors: Float[np.ndarray, "curve size"], max_error: float
) -> Float[np.ndarray, " curve"]:
    """Compute `Curve.size_at_error` for each row of `errors`. It is NaN if the last error exceeds `max_error`."""
    remains_below = np.logical_and.accumulate(errors[:, ::-1] <= max_error, axis=1)[:, ::-1]
    right_indices = remains_below.argmax(1)
    left_indices = np.maximum(right_indices - 1, 0)
    rows = np.arange(len(errors))
    left_errors, right_errors = errors[rows, left_indices], errors[rows, right_indices]
    left_sizes, right_sizes = sizes[left_indices], sizes[right_indices]
    fractions = np.divide(
        left_errors - max_error, left_errors - right_errors, out=np.ones(len(errors)), where=left_errors > right_errors
    )
    crossings = np.maximum(left_sizes, 1) ** (1 - fractions) * right_sizes**fractions
    integer_sizes = np.clip(np.ceil(crossings - 1e-9), left_sizes + 1, right_sizes)
    return np.where(remains_below[:, -1], integer_sizes, np.nan)


@enforce_full_precision
def explained_effect(
    model: Any,
    task: Task,
    effects: Effects | Ranking,
    *,
    ranking: str = "task",
    ablation: AblationArgument = None,
    held_out: bool = True,
    sizes: Iterable[int] | None = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Curve:
    """Evaluate the circuits that retain the top k members of `effects`, for a range of circuit sizes k.

    The layers and positions are those of `effects`, and other layers are not ablated. A size on this curve is specific
    to the ranking: a smaller circuit may exist.

    Args:
        model: A TransformerLens model.
        task: The pairs to evaluate. Those that produced `effects` are excluded if enough others remain. Otherwise
            `Effects` are averaged on half of the pairs and evaluated on the other half, and a `Ranking` is in-sample.
        effects: A `Ranking`, or `Effects`, whose members are ranked by descending |mean effect|.
        ranking: `"task"` for one ranking, or `"prompt"` to rank and evaluate each pair separately, in-sample.
        ablation: As in `patch`. The default is the ablation of `effects`. Means from `compute_means` must be passed.
        held_out: If False, evaluate all pairs of `task`, including those that produced `effects`.
        sizes: The circuit sizes. By default all sizes if there are at most 300 members, else a geometric grid that is
            refined where the explained effect reaches 0.9.
        dictionaries: The dictionaries of a feature ranking.
        seed: The seed of the split and of the bootstrap.

    Returns:
        The curve, whose `sample` states whether it is held-out or in-sample.

    Raises:
        ValueError: `effects` does not rank a level's members or has other model dimensions, a size is out of range,
            or the gap is zero.

    Example:
        >>> circuits.explained_effect(model, task, circuits.patch(model, task)).size_at(0.9)
        2
    """
    scope = _get_scope(effects)
    level: Any = scope.level
    if ablation is None and effects.provenance.corpus:
        raise ValueError(
            f"The effects used the means over {effects.provenance.corpus}, which they do not store. Pass those means, "
            "or another value, as ablation."
        )
    resolved_ablation: Any = ablation or (None if scope.ablation == "corrupt" else scope.ablation)
    sizes = None if sizes is None else _parse_sizes(sizes, len(effects))
    check_choice("ranking", ranking, ("task",) if isinstance(effects, Ranking) else ("task", "prompt"))
    check_flag("held_out", held_out)
    check_dictionaries(level, dictionaries, task)
    ModelDimensions.from_model(model)  # validates `model`
    task = apply_position_rules(model, task, scope.position_rules, scope.positions)
    get_runner = partial(get_task_runner, model, ablation=resolved_ablation, dictionaries=dictionaries, seed=seed)
    runner = get_runner(task)
    if not effects.shape.is_compatible_with(runner.dimensions):
        raise ValueError(
            f"The effects are of a model with {effects.shape}, but model has {runner.dimensions}. "
            "Compute them on this model."
        )

    digests = list(map(compute_pair_digest, runner.encoded_pairs))
    unseen_indices = find_unseen_indices(digests, effects.pairs)
    has_overlap = len(unseen_indices) < len(digests)
    magnitudes = np.abs(effects.values)
    sample = "in-sample" if has_overlap else "held-out"
    if isinstance(effects, Effects) and ranking == "prompt":
        magnitudes = np.abs(_select_pair_effects(effects, digests))
        sample = "in-sample"
    elif held_out and has_overlap and len(unseen_indices) >= MIN_PAIRS:
        runner = get_runner(task.select(unseen_indices))
        sample = "held-out"
    elif held_out and has_overlap and isinstance(effects, Effects):
        runner = get_runner(task.split((1, 1), seed=seed)[1])
        ranking_indices = find_unseen_indices(effects.pairs, list(map(compute_pair_digest, runner.encoded_pairs)))
        magnitudes = np.abs(effects.per_prompt[:, ranking_indices].mean(1))
        sample = "held-out"

    order = np.argsort(-magnitudes, axis=0, kind="stable")
    scorer = CircuitScorer(runner, Scope(level, scope.layers, scope.positions), effects.members)
    curve = compute_curve(scorer, order, sample, seed, sizes)
    return replace(curve, provenance=curve.provenance.add_transfer_note("ranking", effects.provenance))


def compute_curve(
    scorer: CircuitScorer,
    order: Int[np.ndarray, "member *pair"],
    sample: str,
    seed: int,
    sizes: Iterable[int] | None = None,
) -> Curve:
    """Evaluate the top-k circuits of the member ranking `order` on the prompt pairs of `scorer`.

    Args:
        scorer: The scorer on the evaluation pairs.
        order: Member indices by descending rank, optionally with one column per pair.
        sample: The value of `Curve.sample`.
        seed: The bootstrap seed.
        sizes: The circuit sizes k. The default is a grid that is refined at `EFFECT_THRESHOLD`.
    """
    member_count = len(order)
    if sizes is None:
        initial_sizes = build_size_grid(member_count, MAX_EXHAUSTIVE_SIZE if member_count <= MAX_EXHAUSTIVE_SIZE else 8)
    else:
        initial_sizes = _parse_sizes(sizes, member_count)

    def evaluate_sizes(prefix_sizes: Sequence[int]) -> dict[int, np.ndarray]:
        if order.ndim == 1:
            metric_values = scorer.evaluate_subsets([order[:size] for size in prefix_sizes])
        else:
            metric_values = scorer.evaluate_pair_rankings(order, prefix_sizes)
        return dict(zip(prefix_sizes, metric_values, strict=True))

    empty = scorer.empty_metric
    values_by_size = dict.fromkeys(initial_sizes, empty) | evaluate_sizes([size for size in initial_sizes if size])
    if sizes is None:
        is_exhaustive = scorer.level_properties.has_node_members or member_count <= 4 * MAX_EXHAUSTIVE_SIZE
        _refine_grid(scorer, values_by_size, evaluate_sizes, is_exhaustive)

    names = tuple(map(scorer.names.__getitem__, order.tolist())) if order.ndim == 1 else ()
    ranking = "task" if names else "prompt"
    provenance = Provenance.from_circuit_evaluation(
        scorer.runner, scorer.scope, scorer.scope.positions, scorer.ablation, sample, seed, ranking=ranking
    )
    sorted_sizes = sorted(values_by_size)
    table = np.array([values_by_size[size] for size in sorted_sizes])
    return Curve(scorer.level, sample, names, np.array(sorted_sizes), table, scorer.full_metric, empty, provenance)


def build_size_grid(max_size: int, dense_limit: int, growth: float = SIZE_GROWTH_FACTOR) -> list[int]:
    """Return circuit sizes up to `max_size`: all integers to `dense_limit`, then a series with ratio `growth`."""
    sizes = list(range(min(dense_limit, max_size) + 1))
    while sizes[-1] < max_size:
        sizes.append(min(max(round(sizes[-1] * growth), sizes[-1] + 1), max_size))
    return sizes


def _refine_grid(
    scorer: CircuitScorer,
    values_by_size: dict[int, np.ndarray],
    evaluate_sizes: Callable[[Sequence[int]], dict[int, np.ndarray]],
    is_exhaustive: bool,
) -> None:
    """Evaluate more circuit sizes below the smallest one whose explained effect reaches `EFFECT_THRESHOLD`.

    The results are added to `values_by_size` in place. If `is_exhaustive` is True, all smaller circuit sizes are
    evaluated. Otherwise the grid interval that contains the threshold crossing is subdivided until its width is 1.
    """

    def reaches_threshold(size: int) -> bool:
        return scorer.compute_explained_effect(values_by_size[size]) >= EFFECT_THRESHOLD

    while first_size := min(filter(reaches_threshold, values_by_size), default=0):
        previous_size = max(size for size in values_by_size if size < first_size)
        subdivisions = np.linspace(previous_size, first_size, 5).round().astype(int).tolist()
        missing_sizes = sorted(set(range(first_size) if is_exhaustive else subdivisions) - values_by_size.keys())
        if not missing_sizes:
            return
        values_by_size |= evaluate_sizes(missing_sizes)


def _parse_sizes(sizes: Iterable[int], member_count: int) -> list[int]:
    """Return the distinct `sizes` in ascending order, without consuming more than `MAX_SIZE_COUNT` + 1 values."""
    values = list(islice(sizes, MAX_SIZE_COUNT + 1)) if isinstance(sizes, Iterable) else []
    if len(values) > MAX_SIZE_COUNT:
        raise ValueError(f"sizes has more than {MAX_SIZE_COUNT:,} values, which is the limit. Pass fewer values.")
    if not values or not all(isinstance(size, Real) and 0 <= float(size) <= member_count for size in values):
        raise ValueError(f"sizes must hold one or more integers from 0 to {member_count}, the member count.")
    return sorted(set(map(int, values)))


def _select_pair_effects(effects: Effects, digests: Sequence[str]) -> Float[np.ndarray, "member pair"]:
    """Return the columns of `effects.per_prompt` for the pairs with these `digests`."""
    columns = {digest: index for index, digest in enumerate(effects.pairs)}
    if not columns.keys() >= set(digests):
        raise ValueError('ranking="prompt" needs effects for every pair of task. Compute them on this task.')
    return effects.per_prompt[:, [columns[digest] for digest in digests]]


def _get_scope(effects: Effects | Ranking) -> CircuitScope:
    """Return the scope of circuits built from `effects`, which must rank the members of a level."""
    if isinstance(effects, Ranking):
        return effects.scope
    if not isinstance(effects, Effects) or effects.site not in (*LEVELS, "path"):
        raise ValueError(
            "A curve needs Effects of a level's members, such as heads or edges: use patch, attribute or learn_ranking."
        )
    if effects.site == "path" and not all(name.startswith("a") and "+" not in name for name in effects.names):
        raise ValueError("A curve of path effects needs single heads as senders. Omit senders in patch_paths.")
    level = "head" if effects.site == "path" else effects.site
    return effects.provenance.build_sweep_scope(effects.shape, level, effects.names, effects.positions)
