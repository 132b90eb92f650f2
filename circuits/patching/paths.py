"""Path patching: the effect of a sender through specified receivers only.

1. Run the base prompts with the sender patched, and with every other head frozen at its unpatched output.
2. Record the receivers' inputs in that run.
3. Run the base prompts again with only those inputs patched, and measure the change in the metric.

If a receiver is `logits`, step 1 already determines the metric, so steps 2 and 3 are skipped.
"""

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from ..components import Component, Direction, convert_to_name_list, parse_components
from ..config.validation import check_flag
from ..engine import (
    AblationArgument,
    ActivationSource,
    HookSite,
    Intervention,
    PathReplacement,
    PositionGroupTable,
    Replacement,
    TaskRunner,
    build_full_masks,
    build_node_masks,
    enforce_full_precision,
    get_hook_site,
    list_hook_sites,
    list_token_mixing_sites,
    resolve_ablation,
)
from ..model_dimensions import ModelDimensions
from ..prompts.task import Task
from ..results.gap_validation import check_gap_on_first_batch
from ..results.provenance import Provenance
from ..sites import MLP_UNIT_SITES, READER_SITES, SOURCE_SITES, get_site_properties
from .component_selection import apply_member_positions, check_dictionaries, derive_listed_positions
from .effects import Effects
from .positions import ByPosition, resolve_positions
from .sweep import build_sweep_runner, compute_signed_changes, get_base_and_source_runs, resolve_direction

Path = tuple[Collection[Component], Collection[Component]]
"""A set of senders that are patched together, and their receivers."""


@enforce_full_precision
def patch_paths(
    model: Any,
    task: Task,
    receivers: Any,
    *,
    senders: Any = None,
    direction: Direction = "noise",
    through_mlps: bool = True,
    without: Any = (),
    ablation: AblationArgument = None,
    by_position: ByPosition = False,
    dictionaries: Any = None,
    seed: int = 0,
) -> Effects:
    """Measure the effect of each sender through `receivers`, excluding paths through intermediate heads.

    The sender is patched while every other head is frozen at its unpatched output. The resulting inputs of the
    receivers are then patched into an otherwise unmodified run.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs and the metric.
        receivers: One or more inputs, such as `"a8.h6<v>"`, `"m3"`, `"m3.n7"` or `"logits"`.
        senders: Heads, MLPs, neurons, experts or `"input"`. A nested list or set is patched jointly, and a dict labels
            such sets. The default is each head upstream of the last receiver.
        direction: `"noise"` or `"denoise"`, as in `patch`.
        through_mlps: Whether intermediate MLPs recompute. If False, they are frozen too.
        without: Components to ablate in every run, including the runs that determine the gap.
        ablation: The sender's replacement value when noising, as in `patch`.
        by_position: The positions at which each sender is patched separately, as in `patch`.
        dictionaries: The dictionary of a feature that the metric reads, as in `patch`.
        seed: The seed for the bootstrap intervals, and for resample ablation.

    Returns:
        One effect per sender or sender set, as a fraction of the clean-to-corrupt gap. Positive means "supports the
        task". For an unpaired task, an effect is in the metric's units.

    Raises:
        ValueError: If a name is invalid, a sender is not upstream of any receiver, no receiver is upstream of an
            internal metric, or the gap is zero.

    Example:
        >>> effects = circuits.patch_paths(model, task, "a1.h2<v>")
        >>> str(effects.top(1).index[0])
        'a0.h1'
    """
    dimensions = ModelDimensions.from_model(model)
    check_flag("through_mlps", through_mlps)
    receiver_components = _parse_receivers(dimensions, receivers)
    sender_sets = _parse_sender_sets(dimensions, receiver_components, senders)
    check_dictionaries("path", dictionaries, task)
    ablation_name = resolve_ablation(task, ablation)
    direction = resolve_direction(direction, ablation_name, "noise", task)

    task = apply_member_positions(model, task, [*receiver_components, *_flatten_sender_sets(sender_sets)])
    task, by_position = derive_listed_positions(model, task, by_position)
    runner, ablated_names = build_sweep_runner(model, task, without, ablation, None, dictionaries, seed)
    positions = resolve_positions(runner, by_position)
    if positions:
        sender_sets = _expand_sender_sets(sender_sets, positions)
    runner.get_position_groups([*receiver_components, *_flatten_sender_sets(sender_sets)])  # validates the positions
    if (reader := runner.metric_reader) is not None and reader.component.site == "neuron":
        # An MLP receiver is patched at its output, which follows the neuron.
        receiver_components = [
            reader.component.at(receiver.position) if receiver.at(None) == reader.component.node else receiver
            for receiver in receiver_components
        ]
    receiver_sites = {get_hook_site(receiver) for receiver in receiver_components if receiver.site != "logits"}
    if any(receiver.site == "logits" for receiver in receiver_components) and runner.metric_reader is not None:
        raise ValueError(
            f"The metric, the {task.metric_name}, is upstream of the receiver logits. Name the inputs through which "
            'the senders reach the metric, such as "a5.h5<q>".'
        )
    runner.check_metric_is_downstream(receiver_sites)
    check_gap_on_first_batch(runner, receiver_sites)

    paths = [(sender_set, receiver_components) for sender_set in sender_sets.values()]
    base_run, source_run = get_base_and_source_runs(direction, ablation_name)
    changes = measure_path_effects(runner, paths, base_run, source_run, through_mlps)
    settings = {"receivers": " ".join(map(str, receiver_components)), "mlps": "recompute" if through_mlps else "frozen"}
    provenance = Provenance.from_runner(runner, direction, ablation_name, seed, without=ablated_names, **settings)
    return Effects.from_metric_changes(runner, "path", list(sender_sets), changes, provenance, positions=positions)


def measure_path_effects(
    runner: TaskRunner,
    paths: Sequence[Path],
    base_run: ActivationSource,
    source_run: ActivationSource,
    through_mlps: bool,
) -> Float[np.ndarray, "path pair"]:
    """Measure the signed metric change for each of `paths`. Either all paths end at the logits, or none does."""
    dimensions = runner.dimensions
    frozen_sites = list_token_mixing_sites(dimensions)
    if not through_mlps:
        # An MLP that contains a sender is frozen at its neurons or experts, so the sender still changes its output.
        unit_sites = {
            get_hook_site(sender)
            for senders, _ in paths
            for sender in senders
            if get_site_properties(sender.site).is_inside_mlp
        }
        sender_layers = {hook_site.layer for hook_site in unit_sites}
        mlp_sites = [site for site in list_hook_sites(dimensions, ["mlp"]) if site.layer not in sender_layers]
        frozen_sites += [*unit_sites, *mlp_sites]
    freeze_patch = Replacement(build_full_masks(dimensions, frozen_sites), base_run)

    def build_masks(variants: Sequence[Collection[Component]]) -> tuple[dict[HookSite, Tensor], PositionGroupTable]:
        position_groups = runner.get_position_groups(component for variant in variants for component in variant)
        return build_node_masks(dimensions, variants, position_groups), position_groups.table

    def build_intervention(path_block: Sequence[Path]) -> Intervention:
        senders, receivers = zip(*path_block, strict=True)
        sender_masks, sender_table = build_masks(senders)
        sender_run = Intervention(base_run, (freeze_patch, Replacement(sender_masks, source_run, sender_table)))
        if any(receiver.site == "logits" for receiver in receivers[0]):
            return sender_run  # patching the logits' input overrides every other receiver
        receiver_masks, receiver_table = build_masks(receivers)
        return Intervention(base_run, (PathReplacement(receiver_masks, sender_run, receiver_table),))

    metric_values = runner.evaluate_variants(paths, build_intervention, label="Patching paths")
    return compute_signed_changes(runner, base_run, metric_values)


def _parse_receivers(dimensions: ModelDimensions, names: Any) -> list[Component]:
    """Parse `names` as receivers, and validate them against `dimensions`."""
    receivers = parse_components(names, (*READER_SITES, *MLP_UNIT_SITES), "a receiver")
    if not receivers:
        raise ValueError('There are no receivers. Name at least one, such as "logits" or "a8.h6<v>".')
    dimensions.check_members(receivers)
    dimensions.check_nodes(receivers)
    for receiver in receivers:
        if receiver.site == "logits" and receiver.position not in (None, "end"):
            raise ValueError(f"{receiver}: the logits are read where the answer is predicted. Omit the position.")
    return receivers


def _parse_sender_sets(
    dimensions: ModelDimensions, receivers: Sequence[Component], senders: Any
) -> dict[str, list[Component]]:
    """Parse `senders` as a mapping from row name to sender set. None selects each head upstream of `receivers`."""
    upstream_count = max(map(dimensions.count_upstream_sources, receivers))
    if senders is None:
        upstream_sources = list(dimensions.source_indices)[:upstream_count]
        senders = [source for source in upstream_sources if source.site in ("head", "attn")] or ["input"]
    items = (
        senders.items() if isinstance(senders, Mapping) else [(None, names) for names in convert_to_name_list(senders)]
    )
    sender_sets = {}
    for label, names in items:
        sender_set = parse_components(names, (*SOURCE_SITES, *MLP_UNIT_SITES), "a sender")
        sender_set.sort(key=attrgetter("sort_key"))
        dimensions.check_members(sender_set)
        dimensions.check_nodes(sender_set)
        if not any(dimensions.source_indices[sender.node] < upstream_count for sender in sender_set):
            raise ValueError(f"The sender {names!r} does not run before any receiver, so no path connects them.")
        sender_sets["+".join(map(str, sender_set)) if label is None else str(label)] = sender_set
    if not sender_sets:
        raise ValueError("There are no senders. Name at least one, or pass senders=None for every upstream head.")
    return sender_sets


def _flatten_sender_sets(sender_sets: Mapping[str, list[Component]]) -> list[Component]:
    return [sender for sender_set in sender_sets.values() for sender in sender_set]


def _expand_sender_sets(
    sender_sets: Mapping[str, list[Component]], positions: Collection[str]
) -> dict[str, list[Component]]:
    """Return a copy of each of `sender_sets` at each of `positions`."""
    for sender in _flatten_sender_sets(sender_sets):
        if sender.position:
            raise ValueError(f"The sender {sender} has a position already. Omit that position, or omit by_position.")
    return {
        f"{name}@{position}": [sender.at(position) for sender in sender_set]
        for name, sender_set in sender_sets.items()
        for position in positions
    }
