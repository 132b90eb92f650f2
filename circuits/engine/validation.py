"""Rejects interventions that would run without an error but give a meaningless result."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import config
from ..config.notes import collect_notes, record_notes
from ..metrics.validation import check_answer_ids, check_metric
from ..models.additivity import check_additive_architecture
from ..models.introspection import UnsupportedOperationError, get_text_config
from ..models.validation import compute_relative_error
from ..nn.functional import upcast
from ..prompts.encoding import EncodedPair
from ..prompts.pairs import PromptPair
from ..prompts.task import Task
from ..runtime import distributed
from .batch_independence import check_metric_independence
from .execution.batch import record_activation
from .execution.mean_groups import MeanGroups
from .forward_plan import ForwardPlan, HookSite
from .interventions import (
    ActivationSource,
    EdgeReplacement,
    Intervention,
    NodePatch,
    Replacement,
    build_all_node_masks,
    get_residual_stream_sites,
)
from .model_runtime import ModelRuntime

MIN_MEAN_TOKENS = 200  # a mean over fewer tokens of the task itself gets a warning
EDGE_METRIC_SITES = ("pattern", "head", "neuron", "mlp")  # the activations that a pass over edges computes
NOT_ADDITIVE_MESSAGE = (
    "This model's node outputs do not add up to its residual stream, so edges and direct effects are undefined. "
    'Remove hooks that change the residual stream, or use level="head" or level="node".'
)


class TaskValidator:
    """Runs each validation check once per model and task, and replays its warnings for each later result.

    Args:
        runtime: The model and its backend.
        task: The task.
        encoded_pairs: The tokenised pairs of `task`.
        build_runner: Builds a `TaskRunner` for the same model on another task, for checks that run a few pairs.
    """

    def __init__(
        self,
        runtime: ModelRuntime,
        task: Task,
        encoded_pairs: Sequence[EncodedPair],
        build_runner: Callable[[Task], Any],
    ) -> None:
        self._runtime = runtime
        self._task = task
        self._encoded_pairs = encoded_pairs
        self._build_runner = build_runner
        self._warnings_by_check: dict[str, list[str]] = {}

    def check_metric(self) -> None:
        """Check that the metric is valid for the task, and that a pair's value does not depend on other rows."""
        model, task, device = self._runtime.model, self._task, self._runtime.device
        self._run_check_once("metric", check_metric, task)
        self._run_check_once(
            "independence", check_metric_independence, task, self._encoded_pairs, model.cfg.d_vocab, device
        )
        self._run_check_once(
            "answer ids", check_answer_ids, model, task, lambda sample: self._evaluate_sample(sample)[0]
        )

    def check_distributed_metric(self) -> None:
        """Check that a custom metric, which has no content digest, returns the same values in all processes."""

        def compare_ranks() -> None:
            metric_values = torch.from_numpy(self._evaluate_sample(self._task[:1])[: 1 + self._task.is_paired])
            distributed.check_tensor_matches_across_ranks(metric_values, self._runtime.tolerance)

        if self._task.resolved_metric.is_function and distributed.get_world_size() > 1:
            self._run_check_once("distributed metric", compare_ranks)

    def check_intervention(self, intervention: Intervention) -> None:
        """Check that the model supports the link and edge operations in `intervention`."""
        edge_sources = [] if intervention.edges is None else [intervention.edges.source_run]
        sources = {*(patch.source_run for patch in intervention.first_stage_patches), *edge_sources}
        if any(source.side == "corrupt" for source in (intervention.base_run, *sources)):
            self._task.require_pairs("This call")
        if ActivationSource.RESAMPLE in sources:
            self._run_check_once("resampling", check_resampling, self._encoded_pairs)
        for patch in intervention.first_stage_patches:
            if patch.source_run is ActivationSource.CORPUS_MEAN and any(site == "pattern" for site, _ in patch.masks):
                raise ValueError(
                    'An attention pattern has no corpus mean, since its width depends on the position. Use "resample" '
                    "as the ablation."
                )
            if any(hook_site.site == "link" for hook_site in patch.masks):
                if patch.source_run in (ActivationSource.MEAN, ActivationSource.CORPUS_MEAN):
                    raise ValueError('Links have no mean ablation. Use ablation="corrupt", "resample" or "zero".')
                self._run_check_once("links", check_links, self._runtime)
        if intervention.edges is not None:
            component = self._task.resolved_metric.component
            if component is not None and component.site not in EDGE_METRIC_SITES:
                raise UnsupportedOperationError(
                    f"No edge ends at {component.at(None)}, which the metric reads, so edges cannot be patched. Use "
                    'level="node", or a metric of a head, an MLP or a neuron.'
                )
            self._run_check_once("edges", self._check_edges)

    def check_additivity(self) -> None:
        """Check that the residual stream equals the sum of the node outputs."""
        self._run_check_once("architecture", check_additive_architecture, self._runtime.model)
        if self._runtime.output_projections and not self._runtime.backend.capabilities.has_exact_edges:
            self._run_check_once("layer sums", check_layer_sums, self._runtime)

    def check_gradients(self) -> None:
        """Check that gradients flow through the model."""
        self._run_check_once("gradients", self._runtime.check_gradients)

    def check_means(self) -> None:
        """Check that the task has enough distinct pairs for mean ablation."""
        self._run_check_once("means", check_mean_groups, self._encoded_pairs)

    def check_token_means(self) -> None:
        """Check that the task's prompts have enough tokens to compute corpus means from them."""
        self._run_check_once("token means", check_token_count, self._encoded_pairs)

    def _run_check_once(self, name: str, check: Callable[..., None], *args: Any) -> None:
        """Call `check(*args)` unless the check `name` has already passed, and record its warnings in either case."""
        if name not in self._warnings_by_check:
            with collect_notes() as messages:
                check(*args)
            self._warnings_by_check[name] = messages
        record_notes(self._warnings_by_check[name])

    def _evaluate_sample(self, sample: Task) -> np.ndarray:
        """Return the `[side, pair]` baseline metric values of `sample`, computed without sharding."""
        with config.settings(distributed=False):
            return self._build_runner(sample).get_baseline_metrics()

    def _check_edges(self) -> None:
        """Check on one pair that an all-zero edge mask equals the clean run, and an all-one mask full ablation."""
        self.check_additivity()
        if self._runtime.backend.capabilities.has_exact_edges:
            return
        sample = self._task[:1]
        if not (sample.is_paired and sample.resolved_metric.reads_logits):  # any two prompts serve as test inputs
            ids = self._encoded_pairs[0].clean
            other_ids = [(token_id + 1) % self._runtime.model.cfg.d_vocab for token_id in ids]
            sample = Task([PromptPair(ids, other_ids, 0)], metric="logprob")
        runner = self._build_runner(sample)
        runner.validator._warnings_by_check["edges"] = []  # prevents infinite recursion
        dimensions = self._runtime.dimensions

        def compute_logits(*patches: NodePatch, edges: EdgeReplacement | None = None) -> Tensor:
            intervention = Intervention(ActivationSource.CLEAN, patches, edges)
            return torch.from_numpy(runner.run_intervention(intervention, lambda output: output.answer_logits[:, 0]))

        all_edges = torch.from_numpy(dimensions.valid_edge_mask)[None]
        edge_mask = torch.stack([torch.zeros_like(all_edges), all_edges])
        actual = compute_logits(edges=EdgeReplacement(edge_mask, ActivationSource.CORRUPT))
        full_ablation = Replacement(build_all_node_masks(dimensions), ActivationSource.CORRUPT)
        expected = torch.cat([compute_logits(), compute_logits(full_ablation)])
        if not compute_relative_error(actual, expected) <= self._runtime.tolerance:
            raise UnsupportedOperationError(NOT_ADDITIVE_MESSAGE)


def check_finite(metric_values: Any) -> Any:
    """Return `metric_values`, or raise `ValueError` if any is NaN or infinite."""
    if not np.isfinite(np.asarray(metric_values)).all():
        raise ValueError(
            "The metric is NaN or infinite on some prompts. Check the metric, or load the model in float32."
        )
    return metric_values


def check_mean_groups(encoded_pairs: Sequence[EncodedPair]) -> None:
    """Raise `ValueError` if a mean for ablation covers one distinct pair. Warn if most pairs' means cover two."""
    pair_counts = np.array(MeanGroups.from_pairs(encoded_pairs).count_averaged_pairs())
    if pair_counts.min() == 1:
        raise ValueError(
            'Mean ablation averages over pairs, but the task has 1 distinct pair. Add pairs, or use ablation="corrupt".'
        )
    two_pair_mean_count = int((pair_counts == 2).sum())
    if 2 * two_pair_mean_count > len(encoded_pairs):
        config.emit_warning(
            f"{two_pair_mean_count} of {len(encoded_pairs)} pairs are averaged with only one other, so for them mean "
            "ablation is close to corrupt ablation. Use more pairs for each template."
        )


def check_token_count(encoded_pairs: Sequence[EncodedPair]) -> None:
    """Raise `ValueError` if `encoded_pairs` have too few tokens for mean ablation. Warn below `MIN_MEAN_TOKENS`."""
    token_count = sum(len(prompt) - 1 for prompt in {pair.clean for pair in encoded_pairs})
    advice = "Pass ablation=circuits.compute_means(model, corpus) (--means FILE), or add texts."
    if token_count < 2:
        raise ValueError(f"Mean ablation averages over the task's tokens, but it has {token_count + 1}. {advice}")
    if token_count < MIN_MEAN_TOKENS:
        config.emit_warning(
            f"The means are over only {token_count} tokens of the task itself, so they retain information that "
            f"ablation should remove. {advice}"
        )


def check_resampling(encoded_pairs: Sequence[EncodedPair]) -> None:
    """Raise `ValueError` if `encoded_pairs` have only one distinct clean prompt."""
    if len({pair.clean for pair in encoded_pairs}) < 2:
        raise ValueError(
            "Resample ablation reads the task's other texts, but the task has 1 distinct text. Add texts, or pass "
            "ablation=circuits.compute_means(model, corpus)."
        )


@torch.no_grad()
def check_layer_sums(runtime: ModelRuntime) -> None:
    """Check that each layer adds exactly its projected head outputs and its MLP output to the residual stream.

    The check is per layer, because in half precision the rounding error of the logits would hide a mismatch.
    """
    dimensions = runtime.dimensions
    get_activation = record_example_activations(runtime, get_residual_stream_sites(dimensions))
    epsilon = torch.finfo(runtime.dtype).eps
    for layer in range(dimensions.n_layers):
        layer_input = upcast(get_activation("resid", layer))
        layer_output = upcast(get_activation("resid", layer + 1))
        if layer in runtime.output_projections:
            node_sum = upcast(runtime.output_projections[layer].project_sum(get_activation("head", layer)))
        else:
            node_sum = upcast(get_activation("attn", layer))
        if dimensions.d_mlp:
            node_sum = node_sum + get_activation("mlp", layer)
        tolerance = epsilon * (layer_input.norm() + layer_output.norm()) + max(2 * epsilon, 1e-4) * node_sum.norm()
        if not (layer_output - layer_input - node_sum).norm() <= tolerance:
            raise UnsupportedOperationError(NOT_ADDITIVE_MESSAGE)


@torch.no_grad()
def check_links(runtime: ModelRuntime) -> None:
    """Check that a head's output equals the sum of its links, each an attention weight times a value vector."""
    layer = runtime.dimensions.get_layers_with_site("head")[0]
    sites = ("pattern", "v", "head")
    get_activation = record_example_activations(runtime, [HookSite(site, layer) for site in sites])
    pattern, v, z = (runtime.examples.active_tokens.pad(upcast(get_activation(site, layer))) for site in sites)
    error = (torch.einsum("rqhk,rkhd->rqhd", pattern, v) - z).norm()
    if getattr(get_text_config(runtime.model), "clip_qkv", None) or not error <= runtime.tolerance * z.norm():
        raise UnsupportedOperationError(
            'This model gates or clips its attention values, so it has no links. Use level="head".'
        )


def record_example_activations(runtime: ModelRuntime, hook_sites: Collection[HookSite]) -> Callable[[str, int], Tensor]:
    """Run `runtime.examples`, and return a function from (site, layer) in `hook_sites` to the packed activation."""
    sequences = runtime.examples
    cache: dict[HookSite, Tensor] = {}
    hooks = {hook_site: [partial(record_activation, cache, hook_site, sequences, None)] for hook_site in hook_sites}
    runtime.backend.run(sequences, ForwardPlan(hooks))
    tokens = sequences.active_tokens
    return lambda site, layer: cache[HookSite(site, layer)][tokens.row, tokens.pos]
