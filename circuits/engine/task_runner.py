"""Runs interventions on the prompt pairs of a task. It is the engine's interface for methods that use pairs.

1. Validate the intervention, and collect the hook sites that it reads.
2. Split the pairs into batches whose clean and corrupt activations fit the memory budget.
3. For each batch, record those activations unless they are cached.
4. Run the intervention's variants on the batch with a `BatchExecutor`.
5. Return one metric value per variant and pair, or the gradient of a loss with respect to the masks.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from .. import config
from ..components import Component
from ..metrics.model_output import ModelOutput
from ..model_dimensions import ModelDimensions
from ..models.fingerprint import ModelFingerprint
from ..prompts.clusters import Clusters
from ..prompts.encoding import Side, encode_task
from ..prompts.position_inference import derive_used_positions
from ..prompts.task import Task
from ..runtime import distributed
from ..runtime.cuda_graphs import GraphCache, StepFn
from .ablations import AblationArgument, CorpusMeans, resolve_ablation
from .execution.batch import MeasureFn, PairBatch
from .execution.batching import BatchCache
from .execution.executor import BatchExecutor, LossFn, check_gradient
from .execution.metric_reader import MetricReader
from .execution.recorded_runs import ActivationRecorder
from .forward_plan import ActivationCache, HookSite
from .interventions import (
    ActivationSource,
    Intervention,
    Replacement,
    SingleStagePatch,
    build_all_node_masks,
    build_node_masks,
    get_residual_stream_sites,
    list_hook_sites,
)
from .job import Chunk, Job
from .member_masks import MAX_BLOCK_SIZE
from .model_runtime import ModelRuntime
from .position_groups import PositionGroups, PositionGroupTable, build_position_groups
from .validation import TaskValidator, check_finite

MASK_COPIES = 6  # tensors of the size of a mask that one backward pass allocates


class TaskRunner:
    """Holds a task's tokens and base runs, so that many interventions reuse them.

    A runner assumes that the model does not change. Obtain one from `get_task_runner`, which verifies that and
    documents the parameters, and use it within one public call only. `runtime` is an earlier task's `ModelRuntime` for
    the same model, which is reused if its validation covers these prompts.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: Any,
        task: Task,
        without: Sequence[Component] = (),
        ablation: AblationArgument = None,
        source_model: Any = None,
        fingerprint: ModelFingerprint | None = None,
        dictionaries: Any = None,
        runtime: ModelRuntime | None = None,
        seed: int = 0,
    ) -> None:
        ModelDimensions.from_model(model)  # raises a clear error if `model` is not a model
        self.model = model
        self.task = task
        self.encoded_pairs = encode_task(model, task)
        self.sides = self.encoded_pairs[0].sides
        self.ablation = resolve_ablation(task, ablation)
        self.ablation_source = ActivationSource(self.ablation)
        self.corpus_means = ablation if isinstance(ablation, CorpusMeans) else None
        self._seed = seed
        self.result_cache: dict[object, Any] = {}  # values that methods have computed for this model and task
        examples = [
            max(pair.clean, pair.corrupt, key=len) + max(pair.continuations, key=len) for pair in self.encoded_pairs
        ]
        if runtime is None or not runtime.is_validated_for(examples):
            runtime = ModelRuntime(model, examples, fingerprint, dictionaries)
        source_runtime = None if source_model is None else ModelRuntime(source_model, examples, None, dictionaries)
        self.runtime = runtime
        self.dimensions = runtime.dimensions
        build_runner = partial(TaskRunner, model, fingerprint=runtime.fingerprint)
        self.validator = TaskValidator(runtime, task, self.encoded_pairs, build_runner)

        self._runtimes = [runtime] if source_runtime is None else [runtime, source_runtime]
        self._position_groups: dict[tuple[tuple[str, ...], bool], PositionGroups] = {}  # the latest request only
        if self.corpus_means is not None:
            self.corpus_means.check_model(self.dimensions)
        self.metric_reader = None
        if not (metric := task.resolved_metric).reads_logits:
            metric_pairs = encode_task(model, derive_used_positions(model, task, metric.positions))
            self.metric_reader = MetricReader(runtime, task, metric_pairs)
        knockout = self._build_knockout(without)
        self._batches = BatchCache(runtime, self.encoded_pairs, task.pairs, self.metric_reader)
        self._recorder = ActivationRecorder(self._batches, knockout, source_runtime, self.corpus_means, seed)
        self._local_baselines: dict[int, Float[Tensor, " side"]] = {}  # for the pairs that this process has run
        self._baselines: Float[np.ndarray, "side pair"] | None = None

    def __len__(self) -> int:
        return len(self.encoded_pairs)

    @cached_property
    def clusters(self) -> Clusters:
        """The clusters of dependent pairs, which the bootstrap resamples as units."""
        prompts = [(pair.clean, pair.corrupt) for pair in self.encoded_pairs]
        clusters = Clusters.from_prompts(prompts, [pair.template for pair in self.encoded_pairs])
        return clusters.with_labels([pair.labels for pair in self.task])

    @property
    def gap(self) -> float:
        """The mean clean metric value minus the mean corrupt metric value. An unpaired task raises ValueError."""
        self.task.require_pairs("This call")
        clean, corrupt = self.get_baseline_metrics()
        return float(clean.mean() - corrupt.mean())

    @property
    def effect_scale(self) -> float:
        """The divisor that converts a metric change to an effect: `gap`, or 1 for an unpaired task."""
        return self.gap if self.task.is_paired else 1.0

    def build_runner(self, task: Task) -> TaskRunner:
        """Build an uncached runner for `task`, such as a subset, with this runner's runtime and ablation."""
        ablation = self.corpus_means or self.ablation
        return TaskRunner(self.model, task, ablation=ablation, runtime=self.runtime, seed=self._seed)

    def check_metric_is_downstream(self, hook_sites: Iterable[HookSite]) -> None:
        """Raise ValueError if the task has an internal metric that is not downstream of any of `hook_sites`."""
        reader = self.metric_reader
        if reader is not None and not any(map(reader.depends_on, hook_sites)):
            raise ValueError(
                f"The metric, the {reader.metric.name}, is upstream of or parallel to every patched component, so all "
                f"effects would be 0. Patch components that run before it: it is in layer {reader.hook_site.layer}."
            )

    @cached_property
    def min_microbatch_size(self) -> int:
        """The approximate number of cases below which kernel launches dominate a pass's time. It is 0 on a CPU."""
        token_count = sum(
            (pair.length - pair.common_prefix_length) * len(pair.continuations) for pair in self.encoded_pairs
        )
        return self.runtime.min_pass_tokens * len(self) // token_count

    def compute_metric(self, output: ModelOutput) -> Float[Tensor, " case"]:
        """Compute the task's metric for each case of `output`."""
        return output.compute_metric(self.task.metric)

    def get_position_groups(self, members: Iterable[Any]) -> PositionGroups:
        """Return the position groups for the positions of `members`, which are components or edges."""
        members = list(members)
        names = (name for member in members for name in (member.position, getattr(member, "key", None)))
        positions = tuple(name for name in dict.fromkeys(names) if name is not None)
        is_link_level = any(getattr(member, "site", None) == "link" for member in members)
        key = positions, is_link_level
        if key not in self._position_groups:
            self._position_groups = {key: build_position_groups(*key, self.task, self.encoded_pairs)}
        return self._position_groups[key]

    def build_per_pair_group_table(
        self, pair_indices: Sequence[int], position_groups: PositionGroups | None = None
    ) -> Int[Tensor, "pair pos"]:
        """Build a position-group table in which each of `pair_indices` has a separate copy of `position_groups`."""
        offsets = torch.zeros(len(self), 1, dtype=torch.long)
        offsets[list(pair_indices), 0] = torch.arange(len(pair_indices))
        if position_groups is None or position_groups.table is None:
            return offsets.expand(-1, max(pair.length for pair in self.encoded_pairs))
        return offsets * position_groups.count + position_groups.table

    def get_baseline_metrics(self, hook_sites: Collection[HookSite] = ()) -> Float[np.ndarray, "side pair"]:
        """Return the clean and corrupt metric values. The corrupt values of an unpaired task are NaN.

        The first call runs the prompts and also records `hook_sites`.
        """
        if self._baselines is None:
            self._baselines = self._compute_baselines(hook_sites, first_batch_only=False)
            self._batches.is_reused = True
        return self._baselines.copy()

    def get_first_batch_metrics(self, hook_sites: Collection[HookSite]) -> Float[np.ndarray, "side selected"]:
        """Return the clean and corrupt metric values of the first batch, or of all pairs if they are already computed.

        If the first batch is run, its activations at `hook_sites` stay cached.
        """
        if self._baselines is None:
            return self._compute_baselines(hook_sites, first_batch_only=True)
        return self.get_baseline_metrics()

    def run_intervention(
        self, intervention: Intervention, measure: MeasureFn | None = None
    ) -> Float[np.ndarray, "variant pair ..."]:
        """Evaluate `measure`, by default the task's metric, for each variant of `intervention` on each pair."""
        variant_count = intervention.variant_count
        return self.evaluate_variants(range(variant_count), lambda _: intervention, measure, block_size=variant_count)

    @torch.inference_mode(False)
    @torch.no_grad()
    def evaluate_variants[Variant](
        self,
        variants: Sequence[Variant],
        build_intervention: Callable[[Sequence[Variant]], Intervention],
        measure: MeasureFn | None = None,
        label: str = "Patching",
        block_size: int = MAX_BLOCK_SIZE,
        low_precision: bool = False,
    ) -> Float[np.ndarray, "variant pair ..."]:
        """Evaluate `measure` for each of `variants` on each pair, building masks for one block of variants at a time.

        Args:
            variants: One description per variant, of any type, such as the component to patch.
            build_intervention: Converts a slice of `variants` to an intervention with that many variants.
            measure: The function to evaluate on the model's output. By default it is the task's metric, and each
                pass stops at an internal one.
            label: The progress bar's label.
            block_size: The maximum length of a slice.
            low_precision: Whether to use bfloat16 within `allow_low_precision()`. Such values may guide a search, and
                must not be reported.
        """
        if not len(variants):
            return np.empty((0, len(self)))
        reads_only_metric = measure is None
        measure = measure or self.compute_metric
        blocks = [variants[start : start + block_size] for start in range(0, len(variants), block_size)]
        single_intervention = build_intervention(blocks[0]) if len(blocks) == 1 else None

        def get_intervention(block: Sequence[Variant]) -> Intervention:
            return single_intervention or build_intervention(block)

        blocks_with_progress = config.create_progress_bar("Preparing", len(blocks), blocks)
        hook_sites = self._prepare_interventions(map(get_intervention, blocks_with_progress))
        job = self._create_job(lambda: (measure, map(get_intervention, blocks), low_precision), label)

        def evaluate_block(batch: PairBatch, block: Sequence[Variant]) -> Float[Tensor, "variant pair ..."]:
            values = self._create_executor(batch, low_precision, reads_only_metric).evaluate_intervention(
                get_intervention(block), measure, lambda case_count: job.advance_progress(case_count / len(variants))
            )
            return values.expand(len(block), *values.shape[1:]).cpu()

        def evaluate_batch(chunk: Chunk) -> Float[Tensor, "pair variant ..."]:
            batch = self._record_batch_with_baselines(chunk, hook_sites)
            block_values = [
                job.load_or_compute_result((chunk, block_index), partial(evaluate_block, batch, block))
                for block_index, block in enumerate(blocks)
            ]
            return torch.cat(block_values).transpose(0, 1)

        values = job.map_rows(len(self), partial(self._batches.split_pairs, hook_sites), evaluate_batch).transpose(0, 1)
        self._batches.is_reused = True
        return check_finite(values.to(torch.double, memory_format=torch.contiguous_format).numpy())

    @torch.inference_mode(False)
    def run_with_autograd(self, intervention: Intervention, measure: MeasureFn) -> Float[Tensor, "variant pair ..."]:
        """Evaluate `measure` as `run_intervention` does, but keep the autograd graph, and do not shard the pairs."""
        hook_sites = self._prepare_interventions([intervention], requires_grad=True)
        pair_order: list[int] = []
        batch_values = []
        for chunk in self._batches.split_pairs(hook_sites, list(range(len(self)))):
            executor = self._create_executor(self._record_batch_with_baselines(chunk, hook_sites), low_precision=False)
            batch_values.append(executor.evaluate_intervention(intervention, measure, lambda _: None).cpu())
            pair_order += chunk
        self._batches.is_reused = True
        return torch.cat(batch_values, 1)[:, torch.tensor(pair_order).argsort()]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def compute_pair_gradients(
        self,
        build_intervention: Callable[[Tensor, PositionGroupTable], Intervention],
        column_count: int,
        position_groups: PositionGroups,
        member_entries: Int[Tensor, "2 member"],
    ) -> Float[np.ndarray, "member pair"]:
        """Compute each pair's gradient of the metric with respect to a zero mask, summed over variants.

        Args:
            build_intervention: Converts a `[1, position_group, column]` mask and its group table to an intervention.
            column_count: The size of the mask's last axis.
            position_groups: The position groups of the members.
            member_entries: For each member, its position's index in `position_groups.by_position`, and its column.
        """
        template = build_intervention(torch.zeros(1, 1, column_count), None)
        hook_sites = self._prepare_interventions([template], requires_grad=True)
        job = self._create_job(lambda: (template, position_groups, member_entries), "Attributing")
        # The mask and its gradient are large, so they are reduced on the device.
        device, group_count = self.runtime.device, position_groups.count
        membership = torch.from_numpy(position_groups.build_membership_matrix()).to(device, torch.get_default_dtype())
        position_indices, column_indices = member_entries.to(device)

        def differentiate_pairs(batch: PairBatch, pair_indices: list[int]) -> Float[Tensor, "pair member"]:
            # Each pair has separate position groups, so one backward pass gives a separate gradient per pair.
            mask = torch.zeros(1, len(pair_indices) * group_count, column_count, device=device, requires_grad=True)
            intervention = build_intervention(mask, self.build_per_pair_group_table(pair_indices, position_groups))
            gradient = self._create_executor(batch, low_precision=True, reads_only_metric=True).compute_gradient(
                intervention, mask, pair_indices, lambda output, _: self.compute_metric(output)
            )
            job.advance_progress(len(pair_indices))
            position_gradients = membership @ gradient.view(len(pair_indices), group_count, column_count)
            return position_gradients[:, position_indices, column_indices]

        def differentiate_batch(chunk: Chunk) -> Float[Tensor, "pair member"]:
            batch = self._record_batch_with_baselines(chunk, hook_sites)
            max_pair_count = max(self._batches.budget.size // (4 * MASK_COPIES * column_count * group_count), 1)
            index_chunks = batch.task_indices.split(max_pair_count)
            return torch.cat([differentiate_pairs(batch, indices.tolist()) for indices in index_chunks])

        gradients = job.map_rows(len(self), partial(self._batches.split_pairs, hook_sites), differentiate_batch)
        self._batches.is_reused = True
        return check_gradient(gradients).numpy().T

    @torch.inference_mode(False)
    def compute_gradient(
        self,
        intervention: Intervention,
        leaf: Tensor,
        pair_indices: Sequence[int],
        pool: Sequence[int],
        compute_loss: LossFn,
    ) -> Tensor:
        """Compute the gradient of `compute_loss` with respect to `leaf`, summed over variants and `pair_indices`.

        The masks of `intervention` must be functions of `leaf`. `pool` is a superset of `pair_indices` whose base runs
        are recorded together, for later calls to reuse. With an internal metric, `compute_loss` cannot read logits.
        """
        hook_sites = self._prepare_interventions([intervention], requires_grad=True)
        job = self._create_job(lambda: (compute_loss, leaf, intervention, pair_indices))
        split_pairs = partial(self._batches.split_pairs, hook_sites)

        def split_pairs_for_cache_reuse(local_indices: Chunk) -> list[Chunk]:
            """Split pair indices into chunks that maximise the reuse of cached base runs.

            The chunks come from all pairs if they can stay cached, else from `pool` if it fits one batch, else from
            `pair_indices`.
            """
            if self._batches.can_cache_all_batches(hook_sites):
                chunks = split_pairs(distributed.get_local_shard(range(len(self))))
                return [chunk for chunk in chunks if not set(chunk).isdisjoint(local_indices)]
            chunks = split_pairs(distributed.get_local_shard(pool))
            if len(chunks) == 1:
                return chunks
            return split_pairs([index for index in local_indices if index in pair_indices])

        def differentiate_batch(chunk: Chunk) -> Tensor:
            executor = self._create_executor(
                self._record_batch(chunk, hook_sites), low_precision=True, reads_only_metric=True
            )
            return executor.compute_gradient(intervention, leaf, pair_indices, compute_loss)

        return job.sum_chunks(pair_indices, split_pairs_for_cache_reuse, differentiate_batch)

    def split_into_pools(self, pair_indices: Iterable[int]) -> list[list[int]]:
        """Partition `pair_indices` into groups whose base runs consecutive `compute_gradient` calls can reuse."""
        return self._batches.split_into_pools(pair_indices)

    def can_cache_base_runs(self, intervention: Intervention) -> bool:
        """Return whether all base runs stay cached between `compute_gradient` calls at `intervention`'s sites."""
        return self._batches.can_cache_all_batches(self._prepare_interventions([intervention], requires_grad=True))

    def build_step_runner(self, intervention: Intervention) -> Callable[[Hashable, StepFn], None]:
        """Build a function `(key, step)` that runs an optimisation step, as a CUDA graph where possible.

        The step may call `compute_gradient` at `intervention`'s sites, and must meet the conditions of `GraphCache`.
        """
        is_builtin_metric = not self.task.resolved_metric.is_function
        is_capturable = self.runtime.is_capturable and is_builtin_metric and distributed.get_world_size() == 1
        if not (is_capturable and self.can_cache_base_runs(intervention)):
            return lambda key, step: step()
        graphs = GraphCache(self.runtime.device)
        budget = self._batches.budget
        initial_size = budget.size
        # An out-of-memory error lowers the budget, which can evict base runs that a captured graph reads.
        return lambda key, step: graphs.run_step(key, step) if budget.size == initial_size else step()

    def require_additive(self) -> None:
        """Raise if the model's residual stream is not the sum of its node outputs."""
        self.validator.check_additivity()

    def iterate_activations(
        self,
        hook_sites: Collection[HookSite],
        *,
        all_continuations: bool = False,
        patches: Mapping[Side, tuple[SingleStagePatch, ...]] | None = None,
    ) -> Iterator[tuple[list[int], Side, HookSite, Tensor]]:
        """Yield `(pair_indices, side, hook_site, activations)` for each batch, side and hook site.

        `activations` is `[pair, pos, ...]`. With `all_continuations`, it has one row per continuation of each pair.
        If `patches` is set, only the sides in its keys are yielded, each run with its single-variant patches.
        """
        # Some families allow reading attention patterns but not editing them.
        self.runtime.check_sites({hook_site.site for hook_site in hook_sites} - {"scores", "pattern"})
        interventions = [
            Intervention(ActivationSource(side), side_patches) for side, side_patches in (patches or {}).items()
        ]
        base_sites = self._prepare_interventions(interventions) if patches else hook_sites

        @torch.inference_mode(False)
        def record_chunk(chunk: Chunk) -> tuple[Int[Tensor, " pair"], dict[Side, ActivationCache]]:
            batch = self._record_batch(chunk, base_sites)
            first_rows = (batch.sequence_counts.cumsum(0) - batch.sequence_counts).to(self.runtime.device)
            if patches:
                record = partial(self._recorder.record_patched_run, batch, hook_sites)
                return first_rows, {side: record(side, side_patches) for side, side_patches in patches.items()}
            return first_rows, {side: batch.recordings[ActivationSource(side)].activations for side in self.sides}

        job = self._create_job(tuple, "Recording")
        split_pairs = partial(self._batches.split_pairs, {*hook_sites, *base_sites})
        for chunk, (first_rows, caches) in job.iterate_chunks(range(len(self)), split_pairs, record_chunk):
            rows = slice(None) if all_continuations else first_rows
            for side in list(caches):
                cache = caches.pop(side)
                yield from ((chunk, side, hook_site, cache[hook_site][rows]) for hook_site in hook_sites)

    def _prepare_interventions(
        self, interventions: Iterable[Intervention], requires_grad: bool = False
    ) -> set[HookSite]:
        """Validate `interventions`, compute their mean activations, and return the hook sites to record."""
        self.validator.check_metric()
        hook_sites: set[HookSite] = set()
        sites_by_source = defaultdict[ActivationSource, set[HookSite]](set)
        for intervention in chain([Intervention(ActivationSource.CLEAN, self._recorder.knockouts)], interventions):
            self.validator.check_intervention(intervention)
            hook_sites |= intervention.required_sites
            for patch in intervention.first_stage_patches:
                sites_by_source[patch.source_run].update(patch.masks)
            if intervention.edges is not None:
                hook_sites |= get_residual_stream_sites(self.dimensions)
                sites_by_source[intervention.edges.source_run].update(build_all_node_masks(self.dimensions))
        for runtime in self._runtimes:
            runtime.check_sites({hook_site.site for hook_site in hook_sites})
        if requires_grad:
            self.validator.check_gradients()
        if corpus_mean_sites := sites_by_source[ActivationSource.CORPUS_MEAN]:
            if self.corpus_means is None:
                self.validator.check_token_means()
            self._recorder.token_means.compute_means(corpus_mean_sites)
        if mean_sites := sites_by_source[ActivationSource.MEAN]:
            self.validator.check_means()
            self._recorder.means.compute_means(mean_sites)
        return hook_sites.union(list_hook_sites(self.dimensions, self.runtime.backend.capabilities.resume_sites))

    def _create_job(self, get_cache_key: Callable[[], Any], label: str | None = None) -> Job:
        """Create a `Job` whose digest covers the tokens, the metric, the knockout and `get_cache_key()`."""
        self.validator.check_distributed_metric()

        def get_full_cache_key() -> Any:
            sources = self.corpus_means and self.corpus_means.compute_digest(), self._seed
            return self.encoded_pairs, self.task.metric, self._recorder.knockouts, sources, get_cache_key()

        return Job(self._batches.budget, self._runtimes, get_full_cache_key, label)

    def _create_executor(self, batch: PairBatch, low_precision: bool, reads_only_metric: bool = False) -> BatchExecutor:
        """Create an executor for `batch`. `low_precision` takes effect only within `allow_low_precision()`."""
        backend = self.runtime.get_low_precision_backend() if low_precision else self.runtime.backend
        stops_at_metric = reads_only_metric and self.metric_reader is not None
        return BatchExecutor(self._recorder, batch, self._batches.budget, backend, stops_at_metric)

    def _build_knockout(self, components: Sequence[Component]) -> Replacement | None:
        """Build the patch that ablates `components` in all runs, or return None if `components` is empty."""
        self.dimensions.check_members(components)
        if not components:
            return None
        position_groups = self.get_position_groups(components)
        masks = build_node_masks(self.dimensions, [components], position_groups)
        source_run = ActivationSource.INTACT_CORRUPT if self.ablation == "corrupt" else self.ablation_source
        return Replacement(masks, source_run, position_groups.table)

    def _record_batch(self, chunk: Chunk, hook_sites: Collection[HookSite]) -> PairBatch:
        """Return the batch of the pairs in `chunk`, with its clean and corrupt runs recorded at `hook_sites`."""
        batch = self._batches.get_batch(chunk)
        self._recorder.record_base_runs(batch, hook_sites)
        return batch

    @torch.no_grad()
    def _record_batch_with_baselines(self, chunk: Chunk, hook_sites: Collection[HookSite]) -> PairBatch:
        """Call `_record_batch`, and store the pairs' baseline metric values before the batch can be evicted."""
        batch = self._record_batch(chunk, hook_sites)
        if not self._local_baselines.keys() >= set(chunk):
            outputs = [batch.build_output(batch.recordings[ActivationSource(side)].readout) for side in self.sides]
            metric_values = torch.stack([self.compute_metric(output) for output in outputs], 1)
            self._local_baselines.update(zip(chunk, check_finite(metric_values.double().cpu()), strict=True))
        return batch

    @torch.inference_mode(False)
    def _compute_baselines(
        self, hook_sites: Collection[HookSite], first_batch_only: bool
    ) -> Float[np.ndarray, "side selected"]:
        """Compute the clean and corrupt metric values of all pairs, or of each process's first batch."""
        hook_sites = {*self._prepare_interventions([]), *hook_sites}
        resume_sites = self.runtime.backend.capabilities.resume_sites
        self.runtime.check_sites({hook_site.site for hook_site in hook_sites}.difference(resume_sites))

        def split_pairs(pair_indices: Chunk) -> list[Chunk]:
            chunks = self._batches.split_pairs(hook_sites, pair_indices)
            return chunks[:1] if first_batch_only else chunks

        def evaluate_batch(chunk: Chunk) -> Float[Tensor, "pair 3"]:
            """Return rows of (1, clean, corrupt). The 1 distinguishes them from the zero rows of skipped pairs."""
            if not self._local_baselines.keys() >= set(chunk):
                self._record_batch_with_baselines(chunk, hook_sites)
            metric_values = torch.stack([self._local_baselines[index] for index in chunk])
            metric_values = torch.nn.functional.pad(metric_values, (0, 2 - len(self.sides)), value=torch.nan)
            return torch.nn.functional.pad(metric_values, (1, 0), value=1.0)

        job = self._create_job(lambda: "baseline metrics", "Running the prompts")
        rows = job.map_rows(len(self), split_pairs, evaluate_batch)
        return rows[rows[:, 0] > 0, 1:].T.contiguous().numpy()
