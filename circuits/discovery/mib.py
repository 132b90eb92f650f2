"""Reads and writes graph files of the MIB benchmark (Mueller et al., arXiv 2504.13151), and computes CPR and CMD."""

import json
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.integrate import trapezoid
lazy from plotly.graph_objects import Figure

from ..components import Edge, parse_member
from ..config.notes import record_notes
from ..engine import Scope, TaskRunner, enforce_full_precision, get_task_runner
from ..io.storage import write_file_atomically
from ..io.text import read_text
from ..model_dimensions import ModelDimensions
from ..patching.effects import Effects
from ..prompts.overlap import compute_pair_digest, find_unseen_indices
from ..prompts.task import Task
from ..results.base import Result
from ..results.provenance import Provenance
from .circuit import Circuit
from .curves import Curve, compute_curve
from .ranking import Ranking
from .scoring import CircuitScorer
lazy from ..plots.circuit import plot_mib_graph
lazy from ..plots.curves import plot_mib_scores

EDGE_FRACTIONS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
MAX_HEAD_COUNT = 20_000  # in a graph file; bounds the memory of its edge table


@dataclass(frozen=True, repr=False, eq=False)
class Graph(Result):
    """The contents of a MIB graph file.

    Attributes:
        shape: The dimensions of the model.
        names: The edge names, in file order.
        scores: Each edge's score. Its sign convention and unit depend on the program that wrote the file.
        circuit: The edges that are marked `in_graph`, except those whose source or reader node is not.

    Example:
        >>> circuits.write_graph("graph.json", model, ["a1.h2->logits"])
        >>> circuits.read_graph("graph.json").circuit.names
        ('a1.h2->logits',)
    """

    shape: ModelDimensions
    names: tuple[str, ...]
    scores: Float[np.ndarray, " edge"]
    circuit: Circuit
    TERMS = ("circuit", "edge")

    def to_frame(self) -> pd.DataFrame:
        """Return one row per edge, with its score and whether it is in `circuit`."""
        index = pd.Index(self.names, name="component")
        return pd.DataFrame({"score": self.scores, "in_graph": index.isin(self.circuit.names)}, index=index)

    def to_preview_frame(self) -> pd.DataFrame:
        return self.to_frame().iloc[np.argsort(-np.abs(self.scores))[:10]]

    def plot(self) -> Figure:
        """Plot the edges as a graph."""
        return plot_mib_graph(self)

    def findings(self) -> list[str]:
        """Return a sentence that states the edge count and the size of `circuit`."""
        return [f"A MIB graph with scores for {len(self.names):,} edges, {len(self.circuit):,} of them in its circuit."]


EdgeScoreSource = Effects | Ranking | Graph


@dataclass(frozen=True, repr=False, eq=False)
class MIBScores(Result):
    """The explained effect f at each of `EDGE_FRACTIONS`, and the MIB benchmark's area metrics CPR and CMD.

    Attributes:
        signed: The curve with edges ranked by descending score.
        magnitude: The curve with edges ranked by descending absolute score.

    Example:
        >>> scores = circuits.mib_scores(model, task[12:], circuits.attribute(model, task[:12]))
        >>> scores.signed.sample, len(scores.to_frame())
        ('held-out', 10)
    """

    signed: Curve
    magnitude: Curve
    PER_PAIR: ClassVar = ("signed", "magnitude")
    TERMS = ("circuit", "edge", "explained effect", "interval")

    @property
    def provenance(self) -> Provenance:
        """The provenance of both curves."""
        return self.signed.provenance

    @property
    def cpr(self) -> float:
        """The integrated circuit performance ratio: the area under f for `signed`. Higher is better."""
        return float(trapezoid(self.to_frame()["signed"], EDGE_FRACTIONS))

    @property
    def cmd(self) -> float:
        """The integrated circuit-model distance: the area under |1 − f| for `magnitude`. Lower is better."""
        return float(trapezoid(np.abs(1 - self.to_frame()["magnitude"]), EDGE_FRACTIONS))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per edge fraction, with the edge count and the explained effect on both curves."""
        sizes = _compute_circuit_sizes(int(self.signed.sizes[-1]))
        curves = {"signed": self.signed, "magnitude": self.magnitude}
        columns = {name: curve.explained[np.searchsorted(curve.sizes, sizes)] for name, curve in curves.items()}
        frame = pd.DataFrame({"edges": sizes, **columns}, index=pd.Index(EDGE_FRACTIONS, name="share"))
        return frame.rename_axis(columns=self.provenance.method)

    def plot(self) -> Figure:
        """Plot both curves against the edge fraction."""
        return plot_mib_scores(self)

    def findings(self) -> list[str]:
        """Return sentences that state CPR, CMD, the scope and the setup."""
        summary = f"CPR {self.cpr:.3f}, CMD {self.cmd:.3f}, on {len(self.signed.full)} {self.signed.sample} pairs."
        return [" ".join([summary, *self.provenance.describe_scope()]), f"{self.provenance.describe_setup()}."]


@enforce_full_precision
def mib_scores(
    model: Any, task: Task, ranking: EdgeScoreSource, *, flip_sign: bool = False, seed: int = 0
) -> MIBScores:
    """Compute MIB's CPR and CMD for the edge scores in `ranking`, on all pairs of `task`.

    The result is labelled in-sample if any pair also produced `ranking`. A graph file records no pairs, so overlap
    with it cannot be detected.

    Args:
        model: A TransformerLens model.
        task: The pairs to evaluate.
        ranking: Edge `Effects`, an edge `Ranking` or a `Graph`, without positions. Missing edges score 0.
        flip_sign: Whether to negate the scores. CPR assumes that edges that increase the metric score positive.
        seed: The bootstrap seed.

    Returns:
        Both curves, with `cpr` (higher is better) and `cmd` (lower is better).

    Raises:
        ValueError: `ranking` does not score this model's edges, its scores are constant, or those of the edges into
            the logits have a negative sum, which indicates the opposite sign convention.

    Example:
        >>> scores = circuits.mib_scores(model, task[12:], circuits.attribute(model, task[:12]))
        >>> round(scores.cpr, 1), round(scores.cmd, 1)
        (1.0, 0.0)
    """
    scores_by_name = get_edge_scores(ranking)
    runner = get_task_runner(model, task)
    task.require_pairs("mib_scores")
    task.require_logit_metric("mib_scores")
    _check_graph_config(ranking.shape, runner.dimensions, "The ranking")
    names = Scope("edge").list_member_names(runner.dimensions)
    scores = np.array([scores_by_name.get(name, 0.0) for name in names]) * (-1 if flip_sign else 1)
    # The effects of the edges into the logits sum to the total effect, which determines the sign convention.
    if (total_score := scores[-len(runner.dimensions.source_indices) :].sum()) < 0:
        raise ValueError(
            f"The scores of the edges into the logits sum to {total_score:.3g}, but CPR requires positive scores for "
            f"edges that increase the metric. Pass flip_sign={not flip_sign}."
        )
    if not np.ptp(scores):
        raise ValueError(f"Every edge scores {scores[0]:g}, so the scores define no ranking. Pass distinct scores.")
    scorer = CircuitScorer(runner, Scope("edge"))
    sample = "given" if isinstance(ranking, Graph) else _classify_sample(runner, ranking)
    orders = (np.argsort(-values, kind="stable") for values in (scores, np.abs(scores)))
    curves = [compute_curve(scorer, order, sample, seed, _compute_circuit_sizes(len(names))) for order in orders]
    provenance = curves[0].provenance.add_transfer_note("ranking", getattr(ranking, "provenance", None))
    return MIBScores(*(replace(curve, provenance=provenance) for curve in curves))


def _classify_sample(runner: TaskRunner, ranking: Effects | Ranking) -> str:
    """Return `"in-sample"` and record a note if a pair of `runner` produced `ranking`, and otherwise `"held-out"`."""
    digests = list(map(compute_pair_digest, runner.encoded_pairs))
    overlap_count = len(runner) - len(find_unseen_indices(digests, ranking.pairs))
    if not overlap_count:
        return "held-out"
    note = (
        f"{overlap_count} of the {len(runner)} scored pairs also produced the ranking, so CPR and CMD are "
        "in-sample. For held-out scores, rank on one half of task.split((1, 1)) and evaluate on the other."
    )
    record_notes([note])
    return "in-sample"


def check_edge_ranking(ranking: Any) -> None:
    """Raise `ValueError` unless `ranking` scores edges without positions."""
    is_edge_effects = isinstance(ranking, Effects) and ranking.site == "edge" and not ranking.positions
    is_edge_ranking = isinstance(ranking, Ranking) and ranking.level == "edge" and "@" not in ranking.names[0]
    if not (is_edge_effects or is_edge_ranking or isinstance(ranking, Graph)):
        raise ValueError(
            "A MIB graph needs a score for each edge, without positions: use read_graph, or attribute or "
            'learn_ranking with level="edge".'
        )


def get_edge_scores(ranking: Any) -> dict[str, float]:
    """Return the score of each edge in `ranking`, by name."""
    check_edge_ranking(ranking)
    scores = ranking.scores if isinstance(ranking, Graph) else ranking.values
    return dict(zip(ranking.names, scores.tolist(), strict=True))


def read_graph(path: str | PathLike[str], model: Any = None) -> Graph:
    """Read the MIB graph JSON at `path`.

    Args:
        path: The file to read.
        model: A model whose dimensions the graph must match. Without it, the head and MLP widths are assumed.

    Returns:
        The edge scores and the circuit. A missing score is 0.

    Raises:
        ValueError: The file is malformed, scores only nodes, has an unknown edge, or does not match `model`.

    Example:
        >>> circuits.write_graph("graph.json", model, ["a1.h2->logits"])
        >>> len(circuits.read_graph("graph.json", model).circuit)
        1
    """
    text = read_text(path)
    filename = Path(path).name
    try:
        document = json.loads(text)
        config = document["cfg"]
        edges = document["edges"]
        layer_count, head_count, d_model = (int(config[key]) for key in ("n_layers", "n_heads", "d_model"))
        is_parallel = bool(config["parallel_attn_mlp"])
        dimensions = ModelDimensions(layer_count, head_count, d_model, d_model // head_count, 4 * d_model, is_parallel)
        scores = np.array([edge.get("score") or 0.0 for edge in edges.values()], dtype=float)
        nodes = document.get("nodes", {})
        excluded_nodes = {name for name, node in nodes.items() if not node.get("in_graph", True)}
        has_node_scores = any(node.get(key) for node in nodes.values() for key in ("score", "neurons_scores"))
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
        raise ValueError(
            f"{filename} is not a MIB graph with cfg, nodes and edges ({type(error).__name__}: {error})."
        ) from None
    if has_node_scores and not scores.any():
        raise ValueError(
            f"{filename} has scores on nodes or neurons and none on edges, but only edge rankings are supported. "
            'Score the edges, or pass the nodes to evaluate as Circuit(names, level="node").'
        )
    if not np.isfinite(scores).all():
        edge_name = list(edges)[np.isfinite(scores).argmin()]
        raise ValueError(f"{filename} has no finite score for {edge_name}. Replace its score with a finite number.")
    if model is not None:
        model_dimensions = ModelDimensions.from_model(model)
        _check_graph_config(dimensions, model_dimensions, filename)
        dimensions = model_dimensions
    if layer_count * head_count > MAX_HEAD_COUNT:
        raise ValueError(
            f"{filename} has {layer_count} layers of {head_count} heads, but the limit is {MAX_HEAD_COUNT:,} heads."
        )
    try:
        members = [parse_member(name) for name in edges]
        if invalid_members := [member for member in members if not isinstance(member, Edge) or member.position]:
            raise ValueError(f"{invalid_members[0]} is not an edge without a position.")
        dimensions.check_members(members)
    except ValueError as error:
        raise ValueError(f"{filename} has an unknown edge. {error}") from None
    marked_edges: list[Any] = [
        member for member, edge in zip(members, edges.values(), strict=True) if edge.get("in_graph")
    ]
    retained = [edge for edge in marked_edges if excluded_nodes.isdisjoint((str(edge.source), str(edge.reader.node)))]
    return Graph(dimensions, tuple(map(str, members)), scores, Circuit(retained, "edge"))


def write_graph(
    path: str | PathLike[str], model: Any, circuit: Any = None, scores: EdgeScoreSource | None = None
) -> None:
    """Write a MIB graph JSON for `model` to `path`, atomically.

    Args:
        path: The file to create or replace.
        model: The model whose edges the graph lists.
        circuit: The edges to mark `in_graph`. A value for `scores` is also accepted in this position.
        scores: Edge `Effects`, an edge `Ranking` or a `Graph`. By default the circuit's edges score 1 and others 0.

    Raises:
        ValueError: An edge does not exist in `model`, or has a position.

    Example:
        >>> circuits.write_graph("graph.json", model, scores=circuits.attribute(model, task))
        >>> len(circuits.read_graph("graph.json").names)
        110
    """
    dimensions = ModelDimensions.from_model(model)
    if isinstance(circuit, EdgeScoreSource) and scores is None:
        scores = circuit
        circuit = getattr(scores, "circuit", None)
    write_file_atomically(path, serialize_graph(dimensions, circuit, scores))


def serialize_graph(dimensions: ModelDimensions, circuit: Any, scores: EdgeScoreSource | None) -> bytes:
    """Return the MIB graph JSON for `circuit` and `scores`, as `write_graph` describes."""
    circuit = Circuit(() if circuit is None else circuit, "edge")
    dimensions.check_members(circuit)
    edge_names = Scope("edge").list_member_names(dimensions)
    circuit_names = set(circuit.names)
    scores_by_name = dict.fromkeys(circuit_names, 1.0) if scores is None else get_edge_scores(scores)
    if unknown_names := (circuit_names | scores_by_name.keys()) - set(edge_names):
        raise ValueError(f"{min(unknown_names)} is not an edge of this model's MIB graph, which has no positions.")
    circuit_nodes = {*circuit.nodes.names, "input", "logits"}
    nodes = {str(node): {"in_graph": str(node) in circuit_nodes} for node in (*dimensions.source_indices, "logits")}
    edges = {name: {"score": scores_by_name.get(name, 0.0), "in_graph": name in circuit_names} for name in edge_names}
    return json.dumps({"cfg": _build_graph_config(dimensions), "nodes": nodes, "edges": edges}).encode()


def _compute_circuit_sizes(edge_count: int) -> list[int]:
    return [int(fraction * edge_count) for fraction in EDGE_FRACTIONS]


def _build_graph_config(dimensions: ModelDimensions) -> dict[str, Any]:
    return {
        "n_layers": dimensions.n_layers,
        "n_heads": dimensions.n_heads,
        "parallel_attn_mlp": dimensions.parallel,
        "d_model": dimensions.d_model,
    }


def _check_graph_config(graph_dimensions: ModelDimensions, model_dimensions: ModelDimensions, graph_name: str) -> None:
    """Raise `ValueError` if `graph_dimensions` and `model_dimensions` differ in a field of MIB's `cfg`."""
    graph_config = _build_graph_config(graph_dimensions)
    model_config = _build_graph_config(model_dimensions)
    if graph_config != model_config:
        raise ValueError(
            f"{graph_name} is for a model with {graph_config}, but model has {model_config}. "
            "Pass the model that produced the scores."
        )
