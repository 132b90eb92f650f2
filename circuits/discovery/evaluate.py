"""Measures the faithfulness of a circuit that the caller supplies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..components import Edge, parse_member
from ..engine import AblationArgument, Scope, enforce_full_precision, get_task_runner, resolve_ablation
from ..model_dimensions import ModelDimensions
from ..patching.component_selection import Layers, check_dictionaries, resolve_layers
from ..prompts.position_inference import resolve_circuit_positions
from ..prompts.task import Task
from ..sites import get_level_properties
from .circuit import Circuit
from .faithfulness import Faithfulness
from .scoring import CircuitScorer


@enforce_full_precision
def evaluate(
    model: Any,
    task: Task,
    circuit: Any,
    *,
    ablation: AblationArgument = None,
    layers: Layers = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Faithfulness:
    """Measure the faithfulness of `circuit`: run the clean prompts with all other members of its level ablated.

    The result shows sufficiency within the scope only. For example, a head circuit ablates no MLP.

    Args:
        model: A TransformerLens model.
        task: The pairs to evaluate.
        circuit: A `Circuit` or a list of names. A member with a position, such as `a9.h9@end`, is retained only there.
        ablation: The replacement of the other members, as in `patch`. The default is the circuit's ablation. On an
            unpaired task, `"corpus_mean"` replaces a circuit's `"corrupt"`.
        layers: The layers in which members are ablated, by default the circuit's. Other layers are not ablated.
        dictionaries: The dictionaries of a feature circuit, or of a feature that the metric reads.
        seed: The seed of the bootstrap and of resample ablation.

    Returns:
        The explained effect and per-prompt error, as fractions of the gap from the empty circuit to the full model.

    Raises:
        ValueError: A member or position does not exist, the metric is upstream of the scope, the gap is zero, or
            `ablation` is omitted and the circuit's names came from a result that used `compute_means`.

    Example:
        >>> round(circuits.evaluate(model, task, ["a0.h1", "a1.h2"]).explained, 2)
        1.05
    """
    ModelDimensions.from_model(model)  # validates `model`
    resolve_ablation(task, ablation)  # rejects corrupt ablation of an unpaired task
    circuit = build_circuit(circuit, layers, ablation)
    if dictionaries is not None and not len(circuit) and not task.resolved_metric.needs_dictionaries:
        circuit = replace(circuit, level="feature")
    task = resolve_circuit_positions(model, task, circuit.position_rules, circuit.scope.positions)
    scorer = build_circuit_scorer(model, task, circuit, dictionaries, seed)
    faithfulness = Faithfulness.from_subset(scorer, range(len(circuit)), "given", seed)
    return replace(faithfulness, provenance=faithfulness.provenance.add_transfer_note("circuit", circuit.provenance))


def build_circuit(names: Any, layers: Layers, ablation: AblationArgument) -> Circuit:
    """Return `names` as a `Circuit`. `layers` and `ablation` override its scope unless they are None."""
    overrides: dict[str, Any] = {"layers": layers, "ablation": ablation}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    if ablation is not None:
        overrides |= {"means": None, "means_digest": ""}
    return replace(names, **overrides) if isinstance(names, Circuit) else Circuit(names, **overrides)


def build_circuit_scorer(model: Any, task: Task, circuit: Circuit, dictionaries: Any, seed: int = 0) -> CircuitScorer:
    """Return a scorer for the members and scope of `circuit`. `task` must come from `resolve_circuit_positions`."""
    check_dictionaries(circuit.level, dictionaries, task)
    if circuit.means_digest and circuit.means is None:
        raise ValueError(
            "The circuit's members come from a result whose ablation was a result of compute_means, which names do not "
            'store. Pass those means as ablation, or ablation="corpus_mean" for the means of the task itself.'
        )
    if circuit.hosts and isinstance(dictionaries, Mapping):
        by_host = {str(parse_member(host)): dictionary for host, dictionary in dictionaries.items()}
        if missing_hosts := [host for host in circuit.hosts if host not in by_host]:
            raise ValueError(f"The circuit was found with a dictionary for {missing_hosts[0]}. Add it to dictionaries.")
        dictionaries = {host: by_host[host] for host in circuit.hosts}
    ablation = circuit.means or (None if circuit.ablation == "corrupt" else circuit.ablation)
    runner = get_task_runner(model, task, ablation=ablation, dictionaries=dictionaries, seed=seed)
    dimensions = runner.dimensions
    dimensions.check_members(circuit)
    dimensions.check_nodes(member for member in circuit if not isinstance(member, Edge))
    properties = get_level_properties(circuit.level)
    if circuit.layers is not None and not properties.supports_layers:
        raise ValueError(f"layers is {circuit.layers}, but layers cannot limit edges, which span layers. Omit it.")
    layers = resolve_layers(dimensions, circuit.layers, properties.needs_dictionaries)
    scope = Scope(circuit.level, layers)
    if not properties.has_edge_members:
        runner.check_metric_is_downstream(scope.list_hook_sites(dimensions))
    return CircuitScorer(runner, scope, list(circuit))
