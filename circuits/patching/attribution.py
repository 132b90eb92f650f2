"""Attribution patching: gradient estimates of the noising effect of every member of a level.

1. Resolve the scope: the level's members in the requested layers and positions.
2. Estimate each member's effect with EAP-IG, or with integrated gradients along the masks for links.
3. Replace the `check` largest estimates with exact patching results.
4. Divide by the clean-to-corrupt gap, if the task has corrupt prompts.
"""

from collections.abc import Iterable
from typing import Any, cast

import numpy as np
from jaxtyping import Float

from ..components import Component, Level, parse_member
from ..config.validation import check_count, check_flag
from ..engine import (
    AblationArgument,
    ActivationSource,
    HookSite,
    Intervention,
    MemberMasks,
    Replacement,
    Scope,
    TaskRunner,
    build_full_masks,
    enforce_full_precision,
    get_residual_stream_sites,
    get_task_runner,
    resolve_ablation,
)
from ..model_dimensions import ModelDimensions
from ..prompts.task import Task
from ..results.gap_validation import check_gap_on_first_batch
from ..results.provenance import Provenance
from ..sites import get_level_properties
from .component_selection import Layers, check_dictionaries, derive_positions, resolve_scope
from .effects import Effects
from .gradients import compute_edge_gradients, compute_link_gradients, compute_node_gradients
from .positions import ByPosition
from .sweep import check_effect_count, measure_component_effects

DEFAULT_STEPS = 5
MAX_STEPS = 1000


@enforce_full_precision
def attribute(
    model: Any,
    task: Task,
    level: Level = "edge",
    *,
    steps: int | None = None,
    mib: bool = False,
    by_position: ByPosition = False,
    check: int = 0,
    layers: Layers = None,
    dictionaries: Any = None,
    ablation: AblationArgument = None,
    seed: int = 0,
) -> Effects:
    """Estimate the noising effect of every member of `level` with EAP-IG.

    Each estimate is (clean − corrupt output) · (the mean gradient at the input that reads it). The gradients are taken
    with the embeddings interpolated from corrupt to clean by k / `steps`, for k = 1…`steps`. For links, the gradient is
    instead integrated along their masks, from all links ablated to none. First-order estimates can be inaccurate where
    attention saturates, so verify the largest with `check`.

    Embeddings interpolated towards a mean or zero are out of distribution. If `ablation` is not `"corrupt"`, the
    gradient is therefore computed on the clean run only.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs and the metric.
        level: `"head"`, `"node"`, `"edge"`, `"link"`, `"neuron"`, `"expert"` or `"feature"`.
        steps: The number of interpolation steps, at most 1,000. One step is plain EAP. The default is 5, or 1 if
            the ablation allows no interpolation.
        mib: Whether to use k = 0…`steps` − 1, as MIB's code does.
        by_position: As in `patch`. By default, links connect tokens if token indices align across the prompts, and
            otherwise named or derived positions. `"tokens"` forces the former, and True the latter.
        check: The number of largest estimates to replace with exact patching results. `Effects.estimates` retains the
            replaced estimates.
        layers: A layer index or an iterable of them. The default is all layers. Edges do not support it.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. The level `"feature"` requires it.
        ablation: The replacement value, as in `patch`. It takes the role of the corrupt run above.
        seed: The seed for the bootstrap intervals, and for resample ablation.

    Returns:
        Each member's estimated effect, as a fraction of the clean-to-corrupt gap. Positive means "supports the task".
        For an unpaired task, an effect is in the metric's units.

    Raises:
        ValueError: If an argument is invalid for the model or task, the gap is zero, or `steps` is 1 with KL.

    Example:
        >>> effects = circuits.attribute(model, task, "edge", check=3)
        >>> sorted(map(str, effects.top(3).index))
        ['a0.h1->a1.h2<v>', 'a1.h2->logits', 'input->a0.h1<v>']
    """
    level_properties = get_level_properties(level)
    interpolates_embeddings = not level_properties.has_key_positions
    is_single_step = interpolates_embeddings and resolve_ablation(task, ablation) != "corrupt"
    if steps is None:
        steps = 1 if is_single_step else DEFAULT_STEPS
    check_count("steps", steps, maximum=MAX_STEPS)
    check_count("check", check, 0)
    check_flag("mib", mib)
    if mib and not interpolates_embeddings:
        raise ValueError(
            "mib is True, but MIB has no links, whose steps interpolate masks and not embeddings. Omit mib."
        )
    if is_single_step and (steps > 1 or mib):
        raise ValueError(
            f"steps={steps} and mib={mib} interpolate towards the corrupt prompt, which needs corrupt ablation. Omit "
            "both, and verify the largest estimates with check."
        )
    check_dictionaries(level, dictionaries, task)
    ModelDimensions.from_model(model)  # rejects an unsupported model type

    task, by_position = derive_positions(model, task, level, by_position, is_search=False)
    runner = get_task_runner(model, task, ablation=ablation, dictionaries=dictionaries, seed=seed)
    if steps == 1 and task.metric == "kl" and interpolates_embeddings and not (mib or is_single_step):
        raise ValueError("KL has no gradient at the clean run, so steps=1 (plain EAP) would return zeros. Use steps=5.")
    scope, positions = resolve_scope(runner, level, layers, by_position, is_search=False)
    if positions or not level_properties.has_edge_members:
        check_effect_count(scope.count_members(runner.dimensions), len(task))
    check_gap_on_first_batch(runner, _get_recorded_sites(runner, scope))

    changes = estimate_effects(runner, scope, steps, mib)
    method = _get_method_name(level, steps, mib)
    provenance = Provenance.from_runner(runner, "noise", runner.ablation, seed, method=method, steps=steps)
    names = scope.list_member_names(runner.dimensions)
    estimates = changes.mean(1, dtype=float)
    is_exact = np.zeros(len(names), bool)
    if check:
        top_indices = np.sort(np.argsort(-np.abs(estimates))[:check])
        changes[top_indices] = measure_noising_effects(runner, scope, [parse_member(names[i]) for i in top_indices])
        is_exact[top_indices] = True
    return Effects.from_metric_changes(
        runner, level, names, changes, provenance, exact=is_exact, estimates=estimates, positions=positions
    )


def estimate_effects(
    runner: TaskRunner, scope: Scope, steps: int = DEFAULT_STEPS, mib: bool = False
) -> Float[np.ndarray, "member pair"]:
    """Estimate the noising effect of each member of `scope`, in member order and in the metric's units.

    `steps` and `mib` apply only to corrupt ablation, and `steps` also to links.
    """
    level_properties = get_level_properties(scope.level)
    if level_properties.has_key_positions:
        return compute_link_gradients(runner, scope, steps)
    corrupt_weights = [1 - step / steps for step in (range(steps) if mib else range(1, steps + 1))]
    if runner.ablation != "corrupt":
        corrupt_weights = [0.0]
        if runner.task.metric == "kl":
            raise ValueError(
                f"KL has no gradient at the clean run, where attribution under {runner.ablation} ablation takes it. "
                "Use another metric, or exact patching."
            )
    if level_properties.has_edge_members:
        return compute_edge_gradients(runner, scope.positions, corrupt_weights)
    nodes = cast(list[Component], scope.list_members(runner.dimensions))
    changes = compute_node_gradients(runner, nodes, ActivationSource.CLEAN, runner.ablation_source, corrupt_weights)
    return np.negative(changes, out=changes)


def measure_noising_effects(runner: TaskRunner, scope: Scope, members: list[Any]) -> Float[np.ndarray, "member pair"]:
    """Measure the exact decrease in the metric when each of `members` is ablated individually."""
    level_properties = get_level_properties(scope.level)
    if not (level_properties.has_edge_members or level_properties.has_key_positions):
        return measure_component_effects(runner, members, ActivationSource.CLEAN, runner.ablation_source)
    masks = MemberMasks(runner.dimensions, scope, members, runner.get_position_groups(members))

    def build_intervention(member_indices: Iterable[int]) -> Intervention:
        keep_mask = ~masks.build_keep_mask([[index] for index in member_indices])
        return masks.build_intervention(keep_mask, runner.ablation_source, masks.position_groups.table)

    clean, _ = runner.get_baseline_metrics()
    return clean - runner.evaluate_variants(range(len(members)), build_intervention, block_size=masks.block_size)


def _get_method_name(level: Level, steps: int, mib: bool) -> str:
    """Return the name of the attribution method, as stored in the provenance."""
    if mib:
        return "EAP-IG with MIB's steps"
    if get_level_properties(level).has_key_positions:
        return "integrated gradients"
    return "EAP" if steps == 1 else "EAP-IG"


def _get_recorded_sites(runner: TaskRunner, scope: Scope) -> set[HookSite]:
    """Return the hook sites that must be recorded to patch every member of `scope`."""
    dimensions = runner.dimensions
    if get_level_properties(scope.level).has_edge_members:
        return get_residual_stream_sites(dimensions)
    masks = build_full_masks(dimensions, scope.list_hook_sites(dimensions))
    return Replacement(masks, runner.ablation_source).required_sites
