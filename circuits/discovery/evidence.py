"""Measures and describes the controls that a circuit search reports with its circuit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ..components import Component, Edge, Member, parse_members
from ..engine import Scope
from ..model_dimensions import ModelDimensions
from ..patching.attribution import measure_noising_effects
from ..prompts.task import Task
from ..results.provenance import get_model_name
from ..sites import get_level_properties
from .curves import Curve, build_size_grid, compute_curve
from .faithfulness import Faithfulness
from .scoring import CircuitScorer, Indices

RANDOM_CIRCUIT_COUNT = 20
CURVE_SIZES = (1, 3, 5, 10, 15, 20, 30, 40, 50, 75, 100, 150, 200, 300, 400, 700, 1000, 2000)
MAX_OPPOSING_COUNT = 5
OPPOSING_CANDIDATE_COUNT = 8
MIN_OPPOSING_EFFECT = 0.02  # in magnitude
METHOD_DESCRIPTIONS = {"mask": "mask learning", "gradient": "EAP-IG attribution", "acdc": "ACDC"}
LOCAL_MINIMALITY_NOTE = " It is locally minimal: no single member can be removed, but a smaller circuit may exist."


@dataclass(frozen=True, eq=False)
class Evidence:
    """The controls and diagnostics of a circuit search, available as `circuit.evidence`.

    Effects are fractions of the gap between the full model and the empty circuit. All fields except `sizing`,
    `opposing` and `stability` are measured on the same pairs as the circuit's faithfulness.

    Attributes:
        method: The ranking method: `"mask"`, `"gradient"` or `"acdc"`.
        target: The required explained effect.
        band: The acceptance interval: [target, 2 − target] or [0, max_error], narrowed for sampling error.
        sizing: The explained effect on the validation (sizing) pairs, or the per-prompt error if `max_error` is set.
        reached: Whether `sizing` meets the criterion.
        curve: The faithfulness curve of the member ranking, before pruning.
        random: The explained effects of random circuits of the same size.
        removal: The effect that the full model loses when the circuit is ablated.
        costs: Each member's removal effect (the decrease in explained effect without it), with its 95% bounds.
        opposing: The excluded members with the most negative noising effects.
        roles: The role of each node in the task's published circuit.
        published: The faithfulness of the published circuit's heads.
        stability: The fraction of seeds that select each member. It is empty unless `stability` is above 1.
        behaviour: Each head's type on random text, from `head_roles`.
        max_error: The bound on the per-prompt error. If set, it replaces `target` as the criterion.
        paths: For heads or nodes, the strongest edges and their EAP-IG estimates.
        positions: With positions, the text at each position in one example prompt.
        reads: With positions, the position that each head attends to most.
        cost_ranges: The minimum and maximum of each removal effect over the templates.
        answer: With positions, the answer to the example prompt of `positions`.
        mlp_effects: With positions, the estimated noising effects of the unablated MLPs that the flow diagram shows.
    """

    method: str
    target: float
    band: tuple[float, float]
    sizing: float
    reached: bool
    curve: Curve
    random: Float[np.ndarray, " circuit"]
    removal: float
    costs: dict[Member, tuple[float, float, float]]
    opposing: dict[Member, float]
    roles: dict[Member, str]
    published: Faithfulness | None
    stability: dict[Member, float]
    behaviour: dict[Member, str] = field(default_factory=dict)
    max_error: float | None = None
    paths: dict[Edge, float] = field(default_factory=dict)
    positions: dict[str, str] = field(default_factory=dict)
    reads: dict[Component, str] = field(default_factory=dict)
    cost_ranges: dict[Member, tuple[float, float]] = field(default_factory=dict)
    answer: str = ""
    mlp_effects: dict[Component, float] = field(default_factory=dict)

    def describe_selection(self) -> str:
        """Return sentences that state `method`, and whether `sizing` meets the criterion."""
        if self.max_error is not None:
            status = "within" if self.reached else "so THE ERROR WAS NOT REACHED: the bound is"
            result = f"its per-prompt error is {self.sizing:.3f}, {status} max_error={self.max_error:g}"
        else:
            status = "within" if self.reached else "so THE TARGET WAS NOT REACHED: the acceptance interval is"
            result = (
                f"it explains {self.sizing:.3f}, {status} {self.band[0]:.3f} to {self.band[1]:.3f} "
                f"(target={self.target:g}, with margins for sampling error)"
            )
        method = METHOD_DESCRIPTIONS.get(self.method, self.method)
        note = LOCAL_MINIMALITY_NOTE if self.reached else ""
        return f"The circuit was found by {method}. On the validation pairs {result}.{note}"

    def describe_controls(self, level: str) -> str:
        """Return sentences on the random-circuit baseline and the circuit-ablation control, for a `level` circuit."""
        constraint = " that connect the input to the logits" if get_level_properties(level).has_edge_members else ""
        if self.curve.provenance.metric_definition:  # an internal metric's controls are drawn from its upstream edges
            constraint = ""
        return (
            f"{len(self.random)} random circuits of this size{constraint} explain {self.random.mean():.3f} on average, "
            f"and {self.random.max():.3f} at most. Ablating the circuit in the full model removes {self.removal:.3f} "
            "of the effect."
        )

    def describe_opposing_members(self) -> str:
        """Return a sentence that lists the excluded members with negative effects, from `opposing`."""
        members = ", ".join(f"{member} ({effect:+.3f})" for member, effect in self.opposing.items())
        return f"Excluded members with a negative effect: {members or f'none below {-MIN_OPPOSING_EFFECT}'}."


def get_published_roles(model: Any, task: Task) -> dict[Member, str]:
    """Return each node's role in `task.published`, or `{}` if that circuit is for a model other than `model`."""
    is_other_model = task.published_on and get_model_name(model) not in task.published_on
    if is_other_model or not task.resolved_metric.reads_logits:  # a published circuit explains the output
        return {}
    roles = {member: role for role, names in task.published.items() for member in parse_members(names)}
    try:
        ModelDimensions.from_model(model).check_members(roles)
    except ValueError as error:
        raise ValueError(f"The task's published circuit is for another model. {error} Use published={{}}.") from None
    return roles


def measure_controls(
    scorer: CircuitScorer,
    members: Indices,
    order: Indices,
    attributions: Float[np.ndarray, " member"],
    sample: str,
    seed: int,
) -> dict[str, Any]:
    """Run the control experiments for the circuit `members`, and return the results as `Evidence` fields.

    The keys are `curve`, `random`, `removal`, `roles` and `published`.

    Args:
        scorer: The scorer on the evaluation pairs.
        members: The member indices of the circuit.
        order: The ranking from which the circuit was pruned.
        attributions: Each member's mean attribution on the training pairs.
        sample: `"held-out"` or `"in-sample"`.
        seed: The seed of the random circuits and of the bootstrap.
    """
    runner = scorer.runner
    if scorer.level_properties.has_node_members:
        sizes = build_size_grid(len(order), 24, 1.3)
    else:
        sizes = [size for size in CURVE_SIZES if size <= len(order)]
    curve = compute_curve(scorer, order, sample, seed, sizes)

    rng = np.random.default_rng(seed)
    random_circuits = [_sample_random_circuit(scorer, members, attributions, rng) for _ in range(RANDOM_CIRCUIT_COUNT)]
    random_effects = scorer.compute_explained_effect(scorer.evaluate_subsets(random_circuits))
    complement_effect = scorer.compute_explained_effect(scorer.evaluate_subsets([members], complement=True)[0])

    roles = get_published_roles(runner.model, runner.task)
    published = None
    if heads := [member for member in roles if getattr(member, "site", None) == "head"]:
        head_scorer = CircuitScorer(runner, Scope("head"), heads)
        published = Faithfulness.from_subset(head_scorer, range(len(heads)), "given", seed)
    removal = float(1 - complement_effect)
    return {"curve": curve, "random": random_effects, "removal": removal, "roles": roles, "published": published}


def _sample_random_circuit(
    scorer: CircuitScorer, members: Indices, attributions: Float[np.ndarray, " member"], rng: np.random.Generator
) -> Indices:
    """Sample a circuit of `len(members)` members, excluding candidates without an effect, such as inactive features."""
    if not scorer.level_properties.has_edge_members or scorer.runner.metric_reader is not None:
        population = np.union1d(np.flatnonzero(attributions), members)
        return rng.choice(population, len(members), replace=False)
    edge_indices = sample_connected_edges(scorer.runner.dimensions, len(members), rng)
    if position_count := len(scorer.scope.positions):
        return edge_indices * position_count + rng.permutation(members % position_count)
    return edge_indices


def sample_connected_edges(
    dimensions: ModelDimensions, size: int, rng: np.random.Generator
) -> Int[np.ndarray, " edge"]:
    """Sample the indices of `size` edges, each on a path from the input to the logits.

    Independent samples almost never form such a path, so their explained effect would always be 0. Instead, each
    random walk starts at a node of the circuit and follows random edges backwards until it reaches the circuit again.
    """
    is_available = dimensions.valid_edge_mask.copy()
    is_in_circuit = np.zeros(len(dimensions.source_indices) + 1, bool)  # the last element is the logits
    is_in_circuit[[0, -1]] = True
    is_start_node = is_in_circuit
    for remaining_count in range(size, 0, -1):
        candidates = is_available & is_start_node[dimensions.reader_node_indices, None]
        if remaining_count == 1 and (candidates & is_in_circuit[:-1]).any():  # the last edge must end its walk
            candidates &= is_in_circuit[:-1]
        reader = rng.choice(np.flatnonzero(candidates.any(1)))
        source = rng.choice(np.flatnonzero(candidates[reader]))
        is_available[reader, source] = False
        is_start_node = is_in_circuit if is_in_circuit[source] else np.arange(len(is_in_circuit)) == source
        is_in_circuit[source] = True
    return np.flatnonzero(~is_available[dimensions.valid_edge_mask])


def find_opposing_members(
    scorer: CircuitScorer, members: Indices, attributions: Float[np.ndarray, " member"]
) -> dict[Member, float]:
    """Return the most negative exact noising effects outside `members`, among candidates ranked by `attributions`."""
    order = np.argsort(attributions * np.sign(scorer.gaps.mean()))
    candidates = [scorer.members[index] for index in order[~np.isin(order, members)][:OPPOSING_CANDIDATE_COUNT]]
    gap = scorer.runner.gap if scorer.ablation == "corrupt" else scorer.gaps.mean()
    effects = measure_noising_effects(scorer.runner, scorer.scope, candidates).mean(1) / gap
    return {
        candidates[index]: float(effects[index])
        for index in np.argsort(effects)[:MAX_OPPOSING_COUNT]
        if effects[index] < -MIN_OPPOSING_EFFECT
    }
