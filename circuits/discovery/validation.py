"""Validates a circuit by the completeness test, and a search by a control with shuffled answers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import parse_members
from ..config.validation import check_count
from ..engine import AblationArgument, enforce_full_precision, resolve_ablation
from ..metrics.circuit_statistics import compute_explained_effect
from ..model_dimensions import ModelDimensions
from ..patching.summary import Summary, summarize
from ..prompts.position_inference import resolve_circuit_positions
from ..prompts.selection import argsort_pairs
from ..prompts.task import Task
from ..results.base import Result
from ..results.gap_validation import ZeroGapError
from ..results.provenance import Provenance
from ..runtime.stopping import propagate_interrupts
from .circuit import Circuit
from .evaluate import build_circuit, build_circuit_scorer
from .scoring import CircuitScorer
from .search import find_circuit
lazy from ..plots.readouts import plot_completeness

GREEDY_STEP_COUNT = 10
GREEDY_CANDIDATE_COUNT = 10  # sampled per step
MAX_SUBSETS = 10_000


@dataclass(frozen=True, repr=False, eq=False)
class Completeness(Result):
    """The metric values after ablating the same subsets of members in a circuit and in the full model.

    Attributes:
        kinds: The origin of each subset: `"none"`, `"random"`, `"greedy"` or a group's name.
        subsets: The member names of each subset.
        circuit: The metric values of the circuit without each subset.
        model: The metric values of the full model without each subset.
        full: The metric values of the full model.
        empty: The metric values of the empty circuit.
        provenance: The model, task, scope and settings of the evaluation.

    Example:
        >>> circuits.completeness(model, task, ["a0.h1", "a1.h2"], subsets=1).kinds
        ('none', 'random', 'greedy')
    """

    kinds: tuple[str, ...]
    subsets: tuple[tuple[str, ...], ...]
    circuit: Float[np.ndarray, "subset pair"]
    model: Float[np.ndarray, "subset pair"]
    full: Float[np.ndarray, " pair"]
    empty: Float[np.ndarray, " pair"]
    provenance: Provenance
    PER_PAIR: ClassVar = ("circuit", "model", "full", "empty")
    TERMS = ("circuit", "explained effect")

    @property
    def worst(self) -> float:
        """The maximum absolute difference between model and circuit, as a fraction of the gap. Lower is better."""
        return float(self.to_frame()["difference"].abs().max())

    def to_frame(self) -> pd.DataFrame:
        """Return one row per subset, with both explained effects and `difference`, the model's minus the circuit's."""
        circuit_effects = compute_explained_effect(self.circuit, self.full, self.empty)
        model_effects = compute_explained_effect(self.model, self.full, self.empty)
        low, high = self.provenance.compute_interval(self.model - self.circuit, self.full - self.empty)
        columns = {
            "kind": self.kinds,
            "size": list(map(len, self.subsets)),
            "circuit": circuit_effects,
            "model": model_effects,
            "difference": model_effects - circuit_effects,
            "low": low,
            "high": high,
            "removed": list(map(" ".join, self.subsets)),
        }
        return pd.DataFrame(columns).rename_axis(index="subset")

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the 10 rows with the largest |difference|, rounded so that rounding error does not break ties."""
        frame = self.to_frame().drop(columns="removed")
        return frame.iloc[np.argsort(-frame["difference"].abs().round(5).to_numpy(), kind="stable")[:10]]

    def plot(self) -> Figure:
        """Plot the explained effects of the circuit and the model for each subset."""
        return plot_completeness(self)

    def sentence(self) -> str:
        """Return a sentence that states the maximum model-circuit difference, and the size and kind of its subset."""
        row = self.to_preview_frame().iloc[0]
        return (
            f"Over {len(self.subsets)} subsets, the model and the circuit differ by at most {self.worst:.3f} of the "
            f"effect, without a subset of {row['size']} ({row['kind']}). A complete circuit would give 0 for each."
        )

    def findings(self) -> list[str]:
        """Return sentences that state the maximum difference, the scope and the setup."""
        return [" ".join([self.sentence(), *self.provenance.describe_scope()]), f"{self.provenance.describe_setup()}."]


@enforce_full_precision
def completeness(
    model: Any,
    task: Task,
    circuit: Any,
    *,
    subsets: int = 20,
    groups: Mapping[str, Any] | None = None,
    ablation: AblationArgument = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Completeness:
    """Ablate the same subsets of `circuit` in the circuit and in the full model (Wang et al., arXiv 2211.00593).

    If the model then scores higher, it has backup components that the circuit lacks. Only a sample of the subsets is
    tested, so the result is a lower bound on the incompleteness.

    Args:
        model: A TransformerLens model.
        task: The pairs. A greedy search for one subset uses half, and all subsets are evaluated on the other half.
        circuit: A `Circuit`, a list of names, or a dict of names by role.
        subsets: The number of random subsets.
        groups: Additional subsets by name. If `circuit` is a dict, the default is its roles.
        ablation: As in `evaluate`. The default is the circuit's ablation.
        dictionaries: The dictionaries of a feature circuit.
        seed: The seed of the split, the subsets and the bootstrap.

    Returns:
        The metric values for each subset. `worst` is the maximum difference, as a fraction of the gap.

    Raises:
        ValueError: `circuit` is empty, a group is not a subset of it, or `subsets` is out of range.

    Example:
        >>> round(circuits.completeness(model, task, ["a0.h1", "a1.h2"], subsets=2).worst, 2)
        0.05
    """
    check_count("subsets", subsets, 0, maximum=MAX_SUBSETS)
    ModelDimensions.from_model(model)  # validates `model`
    resolve_ablation(task, ablation)  # validates `ablation`
    groups = groups or (circuit if isinstance(circuit, Mapping) else {})
    circuit = build_circuit(circuit, None, ablation)
    members = list(circuit)
    if not members or not all(circuit >= set(parse_members(group)) for group in groups.values()):
        raise ValueError("The circuit must have members, and each value of groups must be a subset of them.")
    task = resolve_circuit_positions(model, task, circuit.position_rules, circuit.scope.positions)
    search_task, evaluation_task = task.split((1, 1), seed=seed)

    rng = np.random.default_rng(seed)
    kinds = ("none", *groups, *["random"] * subsets, "greedy")
    removed_subsets: list[list[int]] = [[]]
    removed_subsets += [list(map(members.index, parse_members(group))) for group in groups.values()]
    removed_subsets += [np.flatnonzero(rng.random(len(members)) < 0.5).tolist() for _ in range(subsets)]
    removed_subsets.append(
        _search_subset_greedily(build_circuit_scorer(model, search_task, circuit, dictionaries, seed), rng)
    )
    names = tuple(tuple(str(members[index]) for index in subset) for subset in removed_subsets)

    scorer = build_circuit_scorer(model, evaluation_task, circuit, dictionaries, seed)
    provenance = Provenance.from_circuit_evaluation(
        scorer.runner, scorer.scope, circuit.scope.positions, scorer.ablation, "given", seed
    )
    provenance = provenance.add_transfer_note("circuit", circuit.provenance)
    circuit_values, model_values = _evaluate_removals(scorer, removed_subsets)
    return Completeness(kinds, names, circuit_values, model_values, scorer.full_metric, scorer.empty_metric, provenance)


def _evaluate_removals(scorer: CircuitScorer, subsets: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the metric values of the circuit, and of the full model, with each of `subsets` ablated."""
    all_indices = np.arange(len(scorer.members))
    circuit_values = scorer.evaluate_subsets([np.delete(all_indices, subset) for subset in subsets])
    return circuit_values, scorer.evaluate_subsets(subsets, complement=True)


def _search_subset_greedily(scorer: CircuitScorer, rng: np.random.Generator) -> list[int]:
    """Return the member subset, found by greedy search, whose ablation maximises the model-circuit difference."""
    all_indices = np.arange(len(scorer.members))
    subset: list[int] = []
    history = []
    for _ in range(min(GREEDY_STEP_COUNT, len(all_indices))):
        candidates = rng.permutation(np.delete(all_indices, subset))[:GREEDY_CANDIDATE_COUNT].tolist()
        circuit_values, model_values = _evaluate_removals(scorer, [[*subset, index] for index in candidates])
        differences = np.abs((model_values - circuit_values).mean(1))
        subset = [*subset, candidates[differences.argmax()]]
        history.append((differences.max(), subset))
    return max(history)[1]


@dataclass(frozen=True, repr=False, eq=False)
class ShuffledSearch(Result):
    """The result of `find_circuit` on a task with shuffled answers.

    Attributes:
        summary: The summary of the shuffled task.
        circuit: The circuit, or None if the search rejected the task because it has no significant gap.
        refusal: The reason for that rejection, or an empty string.

    Example:
        >>> circuits.shuffled_search(model, task, method="gradient").circuit is None
        True
    """

    summary: Summary
    circuit: Circuit | None
    refusal: str
    TERMS = ("circuit", "effect", "explained effect")

    @property
    def failed(self) -> bool:
        """Whether no circuit meets the criterion on both the validation and held-out pairs, as the control expects."""
        if self.circuit is None:
            return True
        evidence = self.circuit.evidence
        faithfulness = self.circuit.faithfulness
        if evidence is None or faithfulness is None or not evidence.reached:
            return True
        if evidence.max_error is not None:
            return faithfulness.error > evidence.max_error
        return abs(faithfulness.explained - 1) > 1 - evidence.target

    def to_frame(self) -> pd.DataFrame:
        """Return one row with `failed`, the gap, the accuracy, and any circuit's size and explained effect."""
        row = {"failed": self.failed, "gap": self.summary.gap, "accuracy": self.summary.accuracy}
        if self.circuit is not None and self.circuit.faithfulness is not None:
            row |= {"size": len(self.circuit), "explained": self.circuit.faithfulness.explained}
        return pd.DataFrame(row, pd.Index(["shuffled"], name="answers"))

    def plot(self) -> Figure:
        """Plot `circuit`, or `summary` if there is no circuit."""
        return self.summary.plot() if self.circuit is None else self.circuit.figures()[0]

    def findings(self) -> list[str]:
        """Return sentences that state whether the search failed, its result and the setup."""
        conclusion = "With shuffled answers the search fails, as expected."
        if not self.failed:
            conclusion = (
                "With shuffled answers THE SEARCH STILL SUCCEEDS, so the gap does not depend on the assignment of "
                "answers to prompts. Balance the answers."
            )
        detail = self.refusal if self.circuit is None else self.circuit.findings()[0]
        return [conclusion, detail, f"{self.summary.provenance}."]


@enforce_full_precision
def shuffled_search(model: Any, task: Task, level: Any = "head", *, seed: int = 0, **settings: Any) -> ShuffledSearch:
    """Run `find_circuit` on `task` with the answers permuted among its pairs, as a negative control.

    The search is expected to fail. That does not validate the members of a circuit found on the original task.

    Args:
        model: A TransformerLens model.
        task: The pairs, which must not all have the same answers.
        level: The level of the search.
        seed: The seed of the permutation and of the search.
        **settings: Further arguments of `find_circuit`, except `timeout`. A `held_out` task is shuffled too.

    Returns:
        The result, whose `failed` is expected to be True.

    Raises:
        ValueError: All pairs have the same answers, or an argument of `find_circuit` is invalid.

    Example:
        >>> circuits.shuffled_search(model, task, method="gradient").failed
        True
    """
    if isinstance(task, Task):
        task.require_pairs("shuffled_search")
        task.require_logit_metric("shuffled_search")
    if not isinstance(task, Task) or len({(pair.answers, pair.wrong_answers) for pair in task}) < 2:
        raise ValueError("task must be a Task whose pairs have different answers. Otherwise shuffling has no effect.")
    if (timeout := settings.get("timeout")) is not None:
        raise ValueError(f"timeout is {timeout!r}, but an unfinished search is not a valid control. Omit timeout.")
    if isinstance(settings.get("held_out"), Task):
        settings["held_out"] = _shuffle_answers(settings["held_out"], seed)
    shuffled_task = _shuffle_answers(task, seed)
    with warnings.catch_warnings(), propagate_interrupts():
        warnings.simplefilter("ignore")  # they report the failure that this control expects
        summary = summarize(model, shuffled_task)
        try:
            return ShuffledSearch(summary, find_circuit(model, shuffled_task, level, seed=seed, **settings), "")
        except ZeroGapError as error:
            first_sentence = str(error).partition(". ")[0]
            return ShuffledSearch(summary, None, f"{first_sentence}.")


def _shuffle_answers(task: Task, seed: int) -> Task:
    """Return `task` with its answers permuted among the pairs. The permutation does not depend on the pair order."""
    order = argsort_pairs(task.pairs)
    source_indices = dict(zip(order, np.random.default_rng(seed).permutation(order).tolist(), strict=True))
    sources = (task[source_indices[index]] for index in range(len(task)))
    pairs = [pair.replace(answer=source.answer, wrong=source.wrong) for pair, source in zip(task, sources, strict=True)]
    return task.replace(pairs=pairs, name=f"{task.name}, shuffled", published={})
