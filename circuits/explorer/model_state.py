"""Precompute and cache the explorer's measurements for one model on one task, to keep interaction latency low."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from ..components import Component, Edge
from ..config.notes import collect_notes
from ..discovery.circuit import Circuit
from ..discovery.connectivity import estimate_edge_effects, select_strongest_paths
from ..discovery.faithfulness import Faithfulness
from ..discovery.scoring import CircuitScorer
from ..engine import (
    AblationArgument,
    CorpusMeans,
    DirectPath,
    HookSite,
    PackedIndex,
    Scope,
    SequenceRunner,
    TaskRunner,
    UnsupportedOperationError,
    compute_fingerprint,
    get_task_runner,
    list_hook_sites,
)
from ..patching.attribution import measure_noising_effects
from ..patching.effects import Effects
from ..patching.means import compute_means
from ..patching.roles import HeadRoleScorer
from ..patching.sweep import get_base_and_source_runs, measure_component_effects, patch
from ..prompts.pairs import PromptPair
from ..prompts.position_inference import derive_used_positions
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer, encode_prompt, strip_trailing_space
from .pair_state import PairState, TopTokens, compute_probabilities, decode_top_tokens

EXACT_HEAD_COUNT = 10  # the approximate number of heads that are patched exactly at start-up
LISTED_EDGE_COUNT = 4  # the number of incoming edges, and of outgoing edges, that are listed for a node


class ModelState:
    """The cached measurements of `model` on `task`.

    Effects are fractions of the task's gap. For an unpaired task they are in the metric's units, under `ablation`.

    Attributes:
        heads: All attention heads, in the order of `screened_effects`.
        screened_effects: The effect of each head: exact for the largest, and estimated for the others.
        effect_scale: The divisor that converts a change in the metric to an effect.
        path_scale: The divisor that converts an effect to a fraction of a gap. For an unpaired task, that gap is
            between the full model and the empty circuit.
        notes: The caveats and warnings of the measurements.
        edge_error: The reason why the model has no edge effects, or "" if it has them.
    """

    def __init__(self, model: Any, task: Task, ablation: AblationArgument, seed: int) -> None:
        self.model = model
        self.task = task
        self.ablation = ablation
        self.seed = seed
        self.edge_error = ""
        self._runner = get_task_runner(model, task, ablation=ablation, seed=seed)
        try:  # runs first, because the later measurements reuse its cached baseline activations
            edge_effects = estimate_edge_effects(self._runner)
        except UnsupportedOperationError as error:
            edge_effects = np.zeros(0)
            self.edge_error = str(error).partition(". ")[0]
        self.screened_effects = self._screen_heads()
        self.heads = self._runner.dimensions.list_components("head")
        self._default_scorer = CircuitScorer(self._runner, Scope("head"))
        self.effect_scale = self._runner.effect_scale
        with collect_notes() as gap_notes:
            self.path_scale = 1.0 if task.is_paired else float(self._default_scorer.gaps.mean())
        self.notes = list(dict.fromkeys([*self.screened_effects.collect_notes(), *gap_notes]))
        self._edge_effects = edge_effects / self.effect_scale
        self._exact_node_effects: dict[Component, Float[np.ndarray, " pair"]] = {
            head: self.screened_effects.per_prompt[row]
            for row, head in enumerate(self.heads)
            if self.screened_effects.exact[row]
        }
        # The keys are `(circuit.layers, circuit.ablation)`.
        self._scorers: dict[tuple[Any, str], CircuitScorer] = {(None, self._runner.ablation): self._default_scorer}
        self._state_key = self._compute_state_key()

    def is_stale(self) -> bool:
        """Return whether the model or the metric has changed since this state was computed."""
        return self._compute_state_key() != self._state_key

    @cached_property
    def exact_effects(self) -> Effects:
        """The exact effect of every head."""
        return patch(self.model, self.task, ablation=self.ablation, seed=self.seed)

    @cached_property
    def direct_path(self) -> DirectPath | None:
        """The map from the residual stream to the logits, which all pairs share, or None if it is unsupported."""
        try:
            return DirectPath(self._runner.runtime)
        except ValueError:
            return None

    def select_initial_heads(self) -> list[Component]:
        """Return a small set of heads whose explained effect is near 1 on this task.

        1. Bisect for the shortest prefix of the effect ranking whose explained effect is at least 0.9.
        2. Add candidates that are one head shorter, or that include up to two heads with negative effects.
        3. Select by the explained effect's distance from [0.9, 1.1], and break ties by per-prompt error.
        """
        scorer = self._default_scorer
        effects = self.screened_effects.values / self.path_scale
        ranking = np.argsort(-effects, kind="stable")

        @cache
        def evaluate_prefix(prefix_size: int) -> np.ndarray:
            return scorer.evaluate_subsets([ranking[:prefix_size]])

        def is_sufficient(prefix_size: int) -> bool:
            return scorer.compute_explained_effect(evaluate_prefix(prefix_size))[0] >= 0.9

        initial_bound = min(3 * EXACT_HEAD_COUNT, len(ranking))
        size = bisect_left(range(initial_bound), True, key=is_sufficient)
        if size == initial_bound:
            size = bisect_left(range(len(ranking)), True, lo=initial_bound, key=is_sufficient)

        negative_indices = [index for index in ranking[:size:-1][:2] if effects[index] < -0.1]
        prefix_sizes = (size, max(size - 1, 1))
        mixed_candidates = [
            [*ranking[: size + extra_count], *negative_indices[:negative_count]]
            for negative_count in range(1, len(negative_indices) + 1)
            for extra_count in (0, 3)
        ]
        candidates: list[Any] = [*(ranking[:prefix_size] for prefix_size in prefix_sizes), *mixed_candidates]
        metric_values = np.concatenate([*map(evaluate_prefix, prefix_sizes), scorer.evaluate_subsets(mixed_candidates)])
        distances = np.maximum(np.abs(scorer.compute_explained_effect(metric_values) - 1) - 0.1, 0)
        errors = scorer.compute_prompt_error(metric_values).round(2)
        best_candidate = candidates[np.lexsort((errors, distances))[0]]
        return [self.heads[index] for index in best_candidate]

    def evaluate_circuit(self, circuit: Circuit) -> Faithfulness:
        """Return the in-sample faithfulness of `circuit`."""
        return Faithfulness.from_subset(*self._get_scorer_and_subset(circuit), "in-sample", self.seed)

    def compute_node_effect(self, node: Component) -> tuple[float, float, float]:
        """Return the exact effect of the head or MLP `node`, and the lower and upper bounds of its 95% interval."""
        screened = self.screened_effects
        if node not in self._exact_node_effects:
            runs = get_base_and_source_runs("denoise" if self.task.is_paired else "noise", self._runner.ablation)
            changes = measure_component_effects(self._runner, [node], *runs)
            self._exact_node_effects[node] = changes[0] / self.effect_scale
        pair_effects = self._exact_node_effects[node]
        pair_gaps = screened.provenance.get_effect_gaps(screened.clean, screened.corrupt) / self.effect_scale
        low, high = screened.provenance.compute_interval(pair_effects[None], pair_gaps)[:, 0]
        return float(pair_effects.mean()), float(low), float(high)

    def classify_head(self, head: Component) -> str:
        """Return the type of `head` on random text, such as induction, or `""` if it has no type or scoring fails."""
        try:
            return self._role_scorer.score_heads([head])[head]
        except ValueError:
            return ""

    def select_paths(self, nodes: Sequence[Any]) -> dict[Edge, float]:
        """Return the strongest edges that connect `nodes`, with their estimated noising effects."""
        if self.edge_error:
            return {}
        fractions = self._edge_effects / self.path_scale
        paths = select_strongest_paths(self._runner.dimensions, fractions, set(nodes), through_mlps=True)
        return {edge: fraction * self.path_scale for edge, fraction in paths.items() if self._is_upstream(fraction)}

    def find_adjacent_edges(self, node: Component, is_exact: bool) -> list[dict[Edge, float]]:
        """Return the incoming and the outgoing edges of `node` with the largest absolute estimates.

        The values are exact noising effects if `is_exact`, and otherwise the estimates.
        """
        if self.edge_error:
            return [{}, {}]
        dimensions = self._runner.dimensions
        sources = list(dimensions.source_indices)
        readers = list(dimensions.reader_indices)
        node_index = dimensions.source_indices.get(node, len(sources))  # the logits follow the sources
        is_upstream = self._is_upstream(self._edge_effects)
        is_incoming = is_upstream & (dimensions.reader_node_indices[self._edge_endpoints[:, 0]] == node_index)
        is_outgoing = is_upstream & (self._edge_endpoints[:, 1] == node_index)
        edge_groups = []
        for edge_indices in map(np.flatnonzero, (is_incoming, is_outgoing)):
            ranking = np.argsort(-np.abs(self._edge_effects[edge_indices]), kind="stable")
            top_indices = edge_indices[ranking[:LISTED_EDGE_COUNT]]
            edges = [Edge(sources[source], readers[reader]) for reader, source in self._edge_endpoints[top_indices]]
            effects = self._edge_effects[top_indices]
            if is_exact and edges:
                effects = measure_noising_effects(self._runner, Scope("edge"), edges).mean(1) / self.effect_scale
            edge_groups.append(dict(zip(edges, effects.tolist(), strict=True)))
        return edge_groups

    def build_pair_state(self, pair_index: int) -> PairState:
        """Return the `PairState` of the task's pair at `pair_index`."""
        return PairState(self._build_runner(self._positioned_task[pair_index : pair_index + 1]), self.effect_scale)

    def build_custom_pair_state(self, clean: str, corrupt: str) -> PairState:
        """Return the `PairState` of the user's prompts `clean` and `corrupt`. `corrupt` may be empty.

        The metric is the log-probability of the model's top prediction on `clean`, so effects are in nats.
        """
        clean = strip_trailing_space(clean)
        corrupt = strip_trailing_space(corrupt)
        ids = encode_prompt(self.task.create_tokenizer(self.model), clean, self.task.bos, self.task.chat).ids
        if len(ids) > self.model.cfg.n_ctx:
            raise ValueError(
                f"The prompt has {len(ids)} tokens, but the model's context is {self.model.cfg.n_ctx}. Shorten it."
            )
        predicted_id = int(SequenceRunner.from_model(self.model, [ids]).run_forward([ids], {}).logits.argmax())
        pair = PromptPair(clean, (corrupt or clean) if self.task.is_paired else None, predicted_id)
        task = self.task.replace(pairs=[pair], metric="logprob", align_end=True, fitted_lengths=None)
        return PairState(self._build_runner(task), 1.0 if corrupt or not self.task.is_paired else None)

    def predict_tokens_with_task_means(self, circuit: Circuit, pair_index: int) -> TopTokens:
        """Return the prediction of `circuit` on the pair at `pair_index`, under mean ablation over the full task."""
        scorer, subset = self._get_scorer_and_subset(circuit)
        probabilities = scorer.evaluate_subsets([subset], compute_probabilities)[0, pair_index]
        return decode_top_tokens(Tokenizer(self.model), torch.from_numpy(probabilities))

    @torch.no_grad()
    def predict_tokens_with_corrupt_means(self, circuit: Circuit, ids: Sequence[int]) -> TopTokens:
        """Return the top tokens of `circuit` on `ids`, with non-member heads set to their corrupt-prompt means.

        The first token is not ablated, and the last token has a separate mean.
        """

        def ablate_to_mean(layer: int, z: Float[Tensor, "token head d_head"], tokens: PackedIndex) -> Tensor:
            member_flags = [Component("head", layer, index) in circuit for index in range(z.shape[1])]
            is_member = torch.tensor(member_flags, device=z.device)
            interior_mean, last_mean = self._corrupt_means[HookSite("head", layer)].to(z)
            means = torch.where((tokens.pos == len(ids) - 1)[:, None, None], last_mean, interior_mean)
            return torch.where(is_member[:, None] | (tokens.pos == 0)[:, None, None], z, means)

        hooks = {
            hook_site: [partial(ablate_to_mean, hook_site.layer)]
            for hook_site in self._corrupt_means
            if circuit.layers is None or hook_site.layer in circuit.layers
        }
        logits = SequenceRunner.from_model(self.model, [ids], ["head"]).run_forward([ids], hooks).logits
        return decode_top_tokens(Tokenizer(self.model), logits[0].softmax(-1))

    def _get_scorer_and_subset(self, circuit: Circuit) -> tuple[CircuitScorer, list[int]]:
        """Return the cached scorer for the layers and ablation of `circuit`, and the member indices of its heads."""
        if (key := (circuit.layers, circuit.ablation)) not in self._scorers:
            runner = self._runner
            if circuit.ablation != runner.ablation:
                runner = get_task_runner(self.model, self.task, ablation=circuit.ablation)
            self._scorers[key] = CircuitScorer(runner, Scope("head", circuit.layers), ablation=circuit.ablation)
        scorer = self._scorers[key]
        return scorer, [scorer.members.index(head) for head in circuit]

    def _screen_heads(self) -> Effects:
        try:
            return patch(self.model, self.task, ablation=self.ablation, top=EXACT_HEAD_COUNT, seed=self.seed)
        except UnsupportedOperationError:  # screening requires gradients
            return self.exact_effects

    def _is_upstream(self, edge_effects: Any) -> Any:
        """Return whether each edge can affect the metric. One after an internal metric has an effect of exactly 0."""
        return (edge_effects != 0) | (self._runner.metric_reader is None)

    def _build_runner(self, task: Task) -> TaskRunner:
        """Build a runner for the single pair in `task`."""
        runtime = self._runner.runtime
        return TaskRunner(
            self.model, task, ablation=self._pair_ablation, fingerprint=runtime.fingerprint, runtime=runtime
        )

    @cached_property
    def _pair_ablation(self) -> AblationArgument:
        """`ablation`, with any means precomputed. A single pair's runner would average only over its own tokens."""
        if isinstance(self.ablation, CorpusMeans) or self.ablation != "corpus_mean":
            return self.ablation
        sites = {node.site for node in self._runner.dimensions.source_indices} - {"input"}
        return compute_means(self.model, self.task, sites=sorted(sites))

    @cached_property
    def _positioned_task(self) -> Task:
        """`task` with the positions of its metric, which cannot be derived from a single pair."""
        metric = self.task.resolved_metric
        return self.task if metric.reads_logits else derive_used_positions(self.model, self.task, metric.positions)

    @cached_property
    def _role_scorer(self) -> HeadRoleScorer:
        return HeadRoleScorer(self.model, self.seed)

    @cached_property
    def _edge_endpoints(self) -> np.ndarray:
        """The `(reader, source)` indices of each edge, in the order of `_edge_effects`."""
        return np.argwhere(self._runner.dimensions.valid_edge_mask)

    @cached_property
    def _corrupt_means(self) -> dict[HookSite, Float[Tensor, "2 head d_head"]]:
        """Each layer's mean head outputs on the corrupt prompts: over the interior tokens, and at the last token."""
        sequence_runner = SequenceRunner(self._runner.runtime)
        hook_sites = list_hook_sites(self._runner.dimensions, ["head"])
        prompts = [pair.corrupt for pair in self._runner.encoded_pairs]
        # A prompt of one or two tokens has no interior token, so its last token is used.
        interior_spans = [range(min(1, len(ids) - 1), max(len(ids) - 1, min(2, len(ids)))) for ids in prompts]
        last_spans = [range(len(ids) - 1, len(ids)) for ids in prompts]
        means = [
            sequence_runner.compute_span_means(prompts, hook_sites, spans).mean(0)
            for spans in (interior_spans, last_spans)
        ]
        return dict(zip(hook_sites, torch.stack(means, 1), strict=True))

    def _compute_state_key(self) -> object:
        """Return the model's fingerprint, plus the metric values of one pair if user code could change the results."""
        fingerprint = compute_fingerprint(self.model)
        if fingerprint.is_complete and not self.task.resolved_metric.is_function:
            return fingerprint
        metric_values = TaskRunner(
            self.model, self._positioned_task[:1], fingerprint=fingerprint
        ).get_baseline_metrics()
        return fingerprint, metric_values[: len(self._runner.sides)].round(5).tolist()
