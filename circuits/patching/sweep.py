"""Activation patching: the exact effect of replacing each component's activation, one component at a time.

1. Validate the arguments, and list the components at the site, once for each requested position.
2. Select the base run, which is patched, and the source run, which supplies the replacement values.
3. Evaluate one variant per component. With `top`, evaluate only those with the largest gradient estimates.
4. Divide each change in the metric by the gap between the mean clean and the mean corrupt metric, if the task
   has corrupt prompts.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from ..components import DIRECTIONS, SITES, Ablation, Component, Direction, Site, parse_components
from ..config import emit_warning
from ..config.validation import check_choice, check_count
from ..engine import (
    AblationArgument,
    ActivationSource,
    HookSite,
    Intervention,
    Replacement,
    TaskRunner,
    build_node_masks,
    check_free_memory,
    enforce_full_precision,
    get_hook_site,
    get_task_runner,
    has_processed_weights,
    resolve_ablation,
)
from ..loading import load_model
from ..model_dimensions import ModelDimensions, is_lens_model
from ..prompts.task import Task
from ..prompts.tokenization import check_model_compatibility
from ..results.gap_validation import check_gap_on_first_batch
from ..results.provenance import Provenance, get_model_name
from ..sites import DICTIONARY_SITES, DIRECT_OUTPUT_SITES, get_site_properties
from .component_selection import (
    Layers,
    apply_member_positions,
    check_dictionaries,
    derive_listed_positions,
    resolve_layers,
)
from .effects import Effects
from .gradients import compute_node_gradients
from .positions import ByPosition, expand_over_positions, resolve_positions

MAX_EFFECTS = 3_000_000
SCREENING_INTERPOLATION_WEIGHTS = (0.0, 0.5)
SCREENING_EXTRA_COUNT = 5  # components that are always measured in addition to the `top` largest estimates
SCREENING_MARGIN = 0.5  # a component is measured if its estimate exceeds this fraction of the `top`-th exact effect


@enforce_full_precision
def patch(
    model: Any,
    task: Task,
    site: Site = "head",
    *,
    direction: Direction | None = None,
    ablation: AblationArgument = None,
    by_position: ByPosition = False,
    without: Any = (),
    top: int | None = None,
    source: Any = None,
    layers: Layers = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> Effects:
    """Measure the effect of patching each component at `site`, one component at a time.

    Only information that differs between a pair's two prompts is detected. The effect of a component whose backups
    compensate for it is underestimated: ablate it with `without` to measure the backups.

    Args:
        model: A TransformerLens model.
        task: The prompt pairs and the metric.
        site: The activation to patch: `"head"`, `"q"`, `"k"`, `"v"`, `"pattern"`, `"attn"`, `"mlp"`, `"resid"`,
            `"neuron"`, `"expert"` or `"feature"`.
        direction: `"denoise"` patches clean values into the corrupt run, which tests sufficiency. `"noise"` ablates
            the component in the clean run, which tests necessity. The default is `"denoise"`, or `"noise"` with
            `source` or an `ablation` other than `"corrupt"`.
        ablation: The replacement value when noising: `"corrupt"`, `"mean"`, `"zero"`, `"resample"`, `"corpus_mean"`
            or the result of `compute_means`. The default is `"corrupt"`, or `"corpus_mean"` for an unpaired task.
        by_position: False patches all tokens together. True patches each named position separately, or each token if
            the task names no position. `"tokens"` forces tokens, and a list of names or indices selects positions.
        without: Components to ablate in every run, including the runs that determine the gap.
        top: If set, rank the components by gradient estimates, and measure only the largest exactly: `top + 5` at
            first, and then more, up to `2 * top`.
        source: A second model, or any argument of `load_model`, whose activations on the clean prompts are patched in.
        layers: A layer index or an iterable of them. The default is all layers.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. The site `"feature"` requires it,
            and so does the metric of a feature.
        seed: The seed for the bootstrap intervals, and for resample ablation.

    Returns:
        Each component's effect, as a fraction of the clean-to-corrupt gap. In both directions, a positive effect means
        that the component supports the task. For an unpaired task, an effect is in the metric's units.

    Raises:
        ValueError: If an argument is invalid for the model or task, the gap is zero, the metric is upstream of all
            the components, or the sweep has more than 3 million effects.

    Example:
        >>> effects = circuits.patch(model, task)
        >>> sorted(map(str, effects.top(2).index))
        ['a0.h1', 'a1.h2']
    """
    ModelDimensions.from_model(model)  # rejects an unsupported model type
    if site not in SITES:
        raise ValueError(f"There is no site {site!r}. Use one of {', '.join(SITES)}.")
    if not without:  # `without` can name features in a sweep of any site
        check_dictionaries(site, dictionaries, task)
    if top is not None:
        check_count("top", top)
    ablation_name = resolve_ablation(task, ablation)
    direction = resolve_direction(direction, ablation_name, "denoise" if source is None else "noise", task)
    if source is not None:
        source = _load_source_model(model, source, "corrupt" if ablation is None else ablation_name)

    task, by_position = derive_listed_positions(model, task, by_position)
    runner, ablated_names = build_sweep_runner(model, task, without, ablation, source, dictionaries, seed)
    dimensions = runner.dimensions
    positions = resolve_positions(runner, by_position)
    hook_sites = resolve_hook_sites(dimensions, site, layers)
    runner.check_metric_is_downstream(hook_sites)
    component_count = sum(dimensions.count_components(*hook_site) for hook_site in hook_sites)
    check_effect_count(component_count * max(len(positions), 1), len(task))
    components = [
        component for site_name, layer in hook_sites for component in dimensions.list_components(site_name, [layer])
    ]
    components = expand_over_positions(components, positions)

    base_run, source_run = get_base_and_source_runs(direction, ablation_name)
    if source is not None:
        source_run = ActivationSource.SOURCE_MODEL
    uses_only_clean_gradients = base_run is ActivationSource.CLEAN and source_run is not ActivationSource.CORRUPT
    if top is not None and task.metric == "kl" and uses_only_clean_gradients:
        raise ValueError(f"KL has no gradient at the clean run, so top={top} cannot rank the components. Omit top.")
    check_gap_on_first_batch(runner, hook_sites)

    screening_fields: dict[str, Any] = {}
    if top is None or top >= len(components):
        can_skip_inactive = site == "feature" and source is None and not without
        can_skip_inactive &= ablation_name not in ("corpus_mean", "resample")  # those read other tokens
        rows = _find_active_features(runner, components, hook_sites) if can_skip_inactive else slice(None)
        changes = np.zeros((len(components), len(task)))
        changes[rows] = measure_component_effects(runner, np.array(components)[rows].tolist(), base_run, source_run)
    else:
        changes, is_exact, estimates = _screen_components(runner, components, base_run, source_run, top)
        screening_fields = {"exact": is_exact, "estimates": estimates}

    source_name = None if source is None else get_model_name(source)
    if source is not None and not without:
        ablation_name = "corrupt"  # the placeholder of a call that ablates nothing
    provenance = Provenance.from_runner(
        runner, direction, ablation_name, seed, without=ablated_names, top=top, source=source_name
    )
    if get_site_properties(site).is_per_head:  # rows are named by head: a8.h6, and not a8.h6<v>
        components = [component.node.at(component.position) for component in components]
    return Effects.from_metric_changes(
        runner, site, components, changes, provenance, positions=positions, **screening_fields
    )


def resolve_hook_sites(dimensions: ModelDimensions, site: str, layers: Layers) -> list[HookSite]:
    """Return the hook sites of `site` in those `layers` that have it. `"feature"` expands to all dictionary sites."""
    is_feature_sweep = site == "feature"
    site_names = DICTIONARY_SITES if is_feature_sweep else (site,)
    allows_final_residual = is_feature_sweep or get_site_properties(site).is_residual_stream
    all_layers = range(dimensions.n_layers + is_feature_sweep)
    layer_indices = resolve_layers(dimensions, layers, allows_final_residual) or all_layers
    hook_sites = [
        HookSite(site_name, layer)
        for layer in layer_indices
        for site_name in site_names
        if dimensions.count_components(site_name, layer)
    ]
    if not hook_sites:
        reason = dimensions.explain_missing_site(site_names[0], layer_indices[0])
        raise ValueError(f"The model has no site {site!r} in the selected layers: {reason}")
    return hook_sites


def _find_active_features(
    runner: TaskRunner, components: Sequence[Component], hook_sites: Sequence[HookSite]
) -> list[int]:
    """Return the indices in `components` of all error terms, and of features that are nonzero on at least one token.

    The tokens include those of every answer. All other features have an effect of exactly 0.
    """
    is_active = {hook_site: np.zeros(runner.dimensions.count_components(*hook_site), bool) for hook_site in hook_sites}
    for _, _, hook_site, activation in runner.iterate_activations(hook_sites, all_continuations=True):
        is_feature = get_site_properties(hook_site.site).is_feature
        is_active[hook_site] |= activation.flatten(0, 1).any(0).cpu().numpy() if is_feature else True
    return [index for index, component in enumerate(components) if is_active[get_hook_site(component)][component.index]]


def check_effect_count(effect_count: int, pair_count: int) -> None:
    """Raise ValueError if `effect_count` exceeds `MAX_EFFECTS`, or the per-pair effects would exceed free memory.

    Above the limit, formatting the component names alone takes minutes.
    """
    if effect_count > MAX_EFFECTS:
        raise ValueError(
            f"The call would compute {effect_count:,} effects, and the limit is {MAX_EFFECTS:,}. Select layers with "
            "layers=, or positions, as in by_position=[-2, -1]."
        )
    check_free_memory(24 * effect_count * pair_count, f"Storing {effect_count:,} effects for each pair")


def resolve_direction(
    direction: Direction | None, ablation: Ablation, default: Direction, task: Task | None = None
) -> Direction:
    """Validate `direction` against `ablation` and `task`. None resolves to noising unless `ablation` is corrupt."""
    if direction is None:
        return default if ablation == "corrupt" else "noise"
    check_choice("direction", direction, DIRECTIONS)
    if direction == "denoise" and isinstance(task, Task) and not task.is_paired:
        raise ValueError(
            f'direction is "denoise", which patches the corrupt run, but the task {task.name!r} has no corrupt '
            'prompts. Use direction="noise", or a task of prompt pairs.'
        )
    if direction == "denoise" and ablation != "corrupt":
        raise ValueError(f'direction is "denoise", but {ablation} ablation edits the clean run. Use direction="noise".')
    return direction


def get_base_and_source_runs(direction: Direction, ablation: Ablation) -> tuple[ActivationSource, ActivationSource]:
    """Return the run that `direction` patches, and the run that supplies the replacement values."""
    if direction == "denoise":
        return ActivationSource.CORRUPT, ActivationSource.CLEAN
    return ActivationSource.CLEAN, ActivationSource(ablation)


def build_sweep_runner(
    model: Any,
    task: Task,
    without: Any,
    ablation: AblationArgument,
    source_model: Any = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> tuple[TaskRunner, str]:
    """Return a runner that ablates the components in `without` in every run, and their space-separated names."""
    components = parse_components(without, DIRECT_OUTPUT_SITES, "knocked out")
    task = apply_member_positions(model, task, components)
    runner = get_task_runner(
        model,
        task,
        without=components,
        ablation=ablation,
        source_model=source_model,
        dictionaries=dictionaries,
        seed=seed,
    )
    return runner, " ".join(map(str, components))


def measure_component_effects(
    runner: TaskRunner, components: Sequence[Component], base_run: ActivationSource, source_run: ActivationSource
) -> Float[np.ndarray, "component pair"]:
    """Measure the signed metric change when each of `components` alone is patched from `source_run` into `base_run`."""

    def build_intervention(component_indices: Sequence[int]) -> Intervention:
        position_groups = runner.get_position_groups(components[index] for index in component_indices)
        variants = [[components[index]] for index in component_indices]
        masks = build_node_masks(runner.dimensions, variants, position_groups)
        return Intervention(base_run, (Replacement(masks, source_run, position_groups.table),))

    # A mask's size grows with its number of distinct positions, so components are sorted by position.
    sort_keys = [(component.layer, component.position or "") for component in components]
    order = sorted(range(len(components)), key=sort_keys.__getitem__)
    metric_values = runner.evaluate_variants(order, build_intervention)[np.argsort(order)]
    return compute_signed_changes(runner, base_run, metric_values)


def compute_signed_changes(
    runner: TaskRunner, base_run: ActivationSource, metric_values: Float[np.ndarray, "variant pair"]
) -> Float[np.ndarray, "variant pair"]:
    """Return `clean - metric_values` if `base_run` is the clean run, and otherwise `metric_values - corrupt`."""
    clean, corrupt = runner.get_baseline_metrics()
    return clean - metric_values if base_run is ActivationSource.CLEAN else metric_values - corrupt


def _screen_components(
    runner: TaskRunner,
    components: Sequence[Component],
    base_run: ActivationSource,
    source_run: ActivationSource,
    top: int,
) -> tuple[Float[np.ndarray, "component pair"], Bool[np.ndarray, " component"], Float[np.ndarray, " component"]]:
    """Estimate the effects of `components` from gradients, and measure at least the `top` largest by patching.

    1. Measure the `top + SCREENING_EXTRA_COUNT` components with the largest absolute estimates.
    2. Measure those whose estimates exceed `SCREENING_MARGIN` times the `top`-th exact effect. Repeat until none
       remains, or `2 * top` components are exact.
    3. If an unmeasured estimate still exceeds the `top`-th exact effect, rescale the unmeasured estimates and warn.

    Returns:
        The signed metric changes, a mask of the exact rows, and the mean gradient estimates.
    """
    can_interpolate = source_run in (ActivationSource.CLEAN, ActivationSource.CORRUPT)
    interpolation_weights = SCREENING_INTERPOLATION_WEIGHTS if can_interpolate else (0.0,)
    changes = compute_node_gradients(runner, components, base_run, source_run, interpolation_weights).astype(float)
    if base_run is ActivationSource.CLEAN:  # noising a component that supports the task lowers the metric
        changes = -changes
    estimates = changes.mean(1)
    is_exact = np.zeros(len(components), bool)
    order = np.argsort(-np.abs(estimates), kind="stable")
    pending = order[: top + SCREENING_EXTRA_COUNT]
    while len(pending):
        pending = np.sort(pending)
        changes[pending] = measure_component_effects(runner, [components[i] for i in pending], base_run, source_run)
        is_exact[pending] = True
        threshold = np.sort(np.abs(changes[is_exact].mean(1)))[-top]
        candidates = order[~is_exact[order] & (np.abs(estimates[order]) > SCREENING_MARGIN * threshold)]
        pending = candidates[: max(2 * top - is_exact.sum(), 0)]
    if (overestimate_count := (np.abs(estimates[~is_exact]) > threshold).sum()) > 0:
        # Every exact row below `threshold` had a larger estimate than any unmeasured row, so the gradients
        # overestimate. Scaling by those rows' median exact-to-estimate ratio puts the unmeasured rows below it.
        magnitudes = np.abs(changes.mean(1))
        is_calibration_row = is_exact & (magnitudes <= threshold)
        scale = np.median(magnitudes[is_calibration_row] / np.abs(estimates[is_calibration_row]))
        changes[~is_exact] *= scale
        estimates[~is_exact] *= scale
        emit_warning(
            f"Gradients overestimate the effects on this task: {overestimate_count} components that were not measured "
            f"had estimates above the smallest of the top={top} exact effects. The estimates that were not measured "
            f"are scaled by {scale:.2g}, and larger effects may be among them. Increase top, or omit it."
        )
    return changes, is_exact, estimates


def _load_source_model(model: Any, source: Any, ablation: str) -> Any:
    """Load `source` with the device and dtype of `model`, and check that their activations are interchangeable."""
    if ablation != "corrupt":
        raise ValueError(
            f"source and ablation={ablation!r} both specify the replacement values. Give only one of them."
        )
    if not is_lens_model(source):
        if getattr(source, "is_quantized", False):  # a quantised model cannot be moved or cast
            source = load_model(source)
        else:
            weight = next(model.parameters())
            source = load_model(source, device=weight.device, dtype=weight.dtype)
    source_dimensions = ModelDimensions.from_model(source)
    model_dimensions = ModelDimensions.from_model(model)
    if source_dimensions != model_dimensions:
        raise ValueError(f"The source model has {source_dimensions}, but it must match the model's {model_dimensions}.")
    check_model_compatibility(model, source, "source")
    if has_processed_weights(model) != has_processed_weights(source):
        raise ValueError(
            "One model's weights are processed (folded or centred) and the other's are not, so the activations of "
            "source do not match those of model. Load both with the same processing, as with circuits.load_model."
        )
    return source
