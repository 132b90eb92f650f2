"""Provide `explore`, which validates its arguments and creates the widget for a task or an attribution graph."""

from typing import Any, overload

from .. import config
from ..attribution_graph.graph import AttributionGraph
from ..config.validation import check_count
from ..engine import AblationArgument, CorpusMeans, enforce_full_precision, resolve_ablation
from ..model_dimensions import ModelDimensions
from ..prompts.encoding import encode_task
from ..prompts.task import Task
from ..results.provenance import get_labelled_models
from .graph_widget import GraphExplorer
from .widget import Explorer


@overload
def explore(
    models: Any, task: Task, circuit: Any = None, *, pairs: int = 32, ablation: AblationArgument = None, seed: int = 0
) -> Explorer: ...
@overload
def explore(models: Any, task: AttributionGraph, *, dictionaries: Any = None, seed: int = 0) -> GraphExplorer: ...
@enforce_full_precision
def explore(
    models: Any,
    task: Task | AttributionGraph,
    circuit: Any = None,
    *,
    pairs: int = 32,
    ablation: AblationArgument = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Explorer | GraphExplorer:
    """Create a Jupyter widget for inspecting and editing a head circuit on `task`, or for an attribution graph.

    Effects are fractions of the task's gap, or in the metric's units if the task is unpaired. They are exact for the
    strongest heads and the selected node, and gradient estimates for other heads and for edges. The displayed
    faithfulness is in-sample.

    Args:
        models: One model, or `{label: model}` to display side by side. All must have the same layers and heads.
        task: The prompts and the metric, or a result of `explain_prediction` on the one model.
        circuit: The initial head circuit, or head names. The default is a small set with an explained effect near 1.
        pairs: The number of pairs to use from the start of `task`. More pairs increase the latency of each click.
        ablation: For an unpaired task: `"mean"`, `"zero"` or the result of `compute_means`. The default is that of
            `circuit`, or else the mean over the tokens of the explored texts.
        dictionaries: For a graph that was loaded from a file, its transcoders.
        seed: The seed for confidence intervals, for random controls, and for the text that determines head types.

    Returns:
        An `Explorer` for a task, or a `GraphExplorer` for a graph. Jupyter renders it when it is the last expression
        of a cell.

    Raises:
        ValueError: If the models have different heads, if `pairs` is not a positive integer, if `task` cannot be
            tokenized for a model, if `circuit` contains anything other than heads, if the graph was built from another
            model, or if an argument does not apply to this kind of `task`.

    Example:
        >>> explorer = circuits.explore(model, task, pairs=12)
        >>> [str(head) for head in explorer.circuit]
        ['a0.h1', 'a1.h2']
    """
    labelled_models = get_labelled_models(models)
    check_count("pairs", pairs)
    check_count("seed", seed, 0)
    with config.settings(distributed=False, progress=False):
        if isinstance(task, AttributionGraph):
            if len(labelled_models) != 1 or circuit is not None or ablation is not None:
                raise ValueError("A graph takes one model, and no circuit or ablation. Call explore(model, graph).")
            if dictionaries is None:
                _, dictionaries = vars(task)["origin"] or (None, None)
            return GraphExplorer(next(iter(labelled_models.values())), task, dictionaries, seed)
        if dictionaries is not None:
            raise ValueError("dictionaries is given, but it applies only to an attribution graph. Omit it for a task.")
        _check_models(labelled_models, task)
        ablation = _resolve_task_ablation(task, circuit, ablation, len(labelled_models))
        return Explorer(labelled_models, task[:pairs], circuit, ablation, seed)


def _check_models(labelled_models: dict[str, Any], task: Task) -> None:
    """Raise a `ValueError` unless all models have the same heads and can run `task`."""
    models = labelled_models.values()
    if len({tuple(ModelDimensions.from_model(model).list_components("head")) for model in models}) != 1:
        raise ValueError("All models must have the same numbers of layers and heads. Explore them separately.")
    for model in models:
        encode_task(model, task)


def _resolve_task_ablation(task: Task, circuit: Any, ablation: AblationArgument, model_count: int) -> AblationArgument:
    """Return the ablation of the displayed effects: `"corrupt"` for pairs, and else means or an ablation's name."""
    if task.is_paired:
        if ablation is not None:
            raise ValueError(
                "ablation is given, but the explorer patches a paired task from its corrupt prompts. To change the "
                "ablation of the circuit, pass Circuit(names, ablation=...)."
            )
        return "corrupt"
    if ablation is None and getattr(circuit, "ablation", "corrupt") != "corrupt":
        ablation = circuit.means or circuit.ablation
    if isinstance(ablation, CorpusMeans):
        if model_count > 1:
            raise ValueError(f"The means are of one model, but there are {model_count}. Explore them separately.")
        return ablation
    if (name := resolve_ablation(task, ablation)) == "resample":
        raise ValueError(
            'The ablation is "resample", but the explorer supports only "mean", "zero" and the result of compute_means '
            "on an unpaired task. Pass one as ablation=, or use evaluate."
        )
    return name
