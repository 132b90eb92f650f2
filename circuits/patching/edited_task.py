"""Binds parsed edits to a task's runner, for `intervene` and the read-outs."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

from jaxtyping import Int
from torch import Tensor

from ..components import Edge
from ..engine import ActivationSource, HookSite, SingleStagePatch, TaskRunner, get_hook_site, get_task_runner
from ..metrics.model_output import ModelOutput
from ..prompts.encoding import EncodedPair, Side
from ..prompts.task import Task
from ..results.provenance import Provenance
from .component_selection import apply_member_positions
from .edits import ParsedEdits, Variant, parse_edits
from .intervention_builder import InterventionBuilder

_TASK_DEPENDENT_ABLATIONS = ("resample", "corpus_mean", "mean")  # they read the task's other pairs


class EditedTask:
    """A task's `runner`, and the `edits` to apply to its prompts. The constructor validates `edits`."""

    def __init__(self, runner: TaskRunner, edits: ParsedEdits) -> None:
        self.runner = runner
        self.edits = edits
        self.builder = InterventionBuilder(runner.runtime, runner.task, runner.encoded_pairs)
        self.builder.check_members(edits.members)

    @classmethod
    def from_model(cls, model: Any, task: Task, edits: ParsedEdits, dictionaries: Any, seed: int) -> EditedTask:
        """Bind `edits` to a runner of `task` that has the positions and the ablation that they need."""
        task = apply_member_positions(model, task, edits.positioned_members)
        ablation: Any = edits.means or _find_task_dependent_ablation(edits)
        return cls(get_task_runner(model, task, ablation=ablation, dictionaries=dictionaries, seed=seed), edits)

    @classmethod
    def for_readout(cls, model: Any, task: Task, edits: Any, dictionaries: Any, seed: int = 0) -> EditedTask:
        """Parse and bind the `edits` argument of a read-out: None, or a single set of edits."""
        parsed = ParsedEdits() if edits is None else parse_edits(edits, task)
        if parsed.labels:
            raise ValueError("edits has variants, but this call takes one dict of edits. Call it once per variant.")
        return cls.from_model(model, task, parsed, dictionaries, seed)

    @cached_property
    def patches(self) -> dict[Side, tuple[SingleStagePatch, ...]]:
        """The patches to apply to each side. On the corrupt side, `"corrupt"` edits read the clean run."""
        variants = self.wrap_functions(self.edits.variants)
        return {
            side: tuple(self.builder.build_intervention(ActivationSource(side), variants).first_stage_patches)
            for side in self.runner.sides
        }

    def iterate_activations(
        self, hook_sites: Collection[HookSite], *, clean_only: bool = False, all_continuations: bool = False
    ) -> Iterator[tuple[list[int], Side, HookSite, Tensor]]:
        """Yield the items of `TaskRunner.iterate_activations` under a read-out's edits.

        If `all_continuations` is False, each pair's row is its prompt followed by its first answer.
        """
        sides = self.runner.sides[:1] if clean_only else self.runner.sides
        patches = {side: self.patches[side] for side in sides} if self.edits.variants else None
        items = self.runner.iterate_activations(hook_sites, all_continuations=True, patches=patches)
        for pair_indices, side, hook_site, activations in items:
            if side not in sides:
                continue
            if not all_continuations and len(activations) > len(pair_indices):
                pairs = [self.runner.encoded_pairs[index] for index in pair_indices]
                rows = [find_continuation(pair, pair.answers[0][:-1]) for pair in pairs]
                activations = activations[list(map(sum, zip(list_row_offsets(pairs), rows, strict=True)))]
            yield pair_indices, side, hook_site, activations

    def build_provenance(self, seed: int) -> Provenance:
        """Build a read-out's provenance, whose settings describe the edits."""
        ablation = _find_task_dependent_ablation(self.edits) or "corrupt"
        if ablation == "corpus_mean" and self.edits.means is not None and "mean" in self.edits.edit_kinds:
            ablation = "mean"
        return Provenance.from_runner(self.runner, "none", ablation, seed, edits="".join(self.edits.descriptions))

    def list_read_sites(self) -> set[HookSite]:
        """Return the hook sites at which the edits read recorded activations."""
        hook_sites: set[HookSite] = set()
        for member in self.edits.members:
            hook_site = get_hook_site(member.source if isinstance(member, Edge) else member)
            sites = ("pattern", "v") if hook_site.site == "link" else (hook_site.site,)
            hook_sites.update(HookSite(site, hook_site.layer) for site in sites)
        return hook_sites

    def wrap_functions(self, variants: Sequence[Variant]) -> list[Variant]:
        """Replace each function in `variants` with a validated `EditFunction`."""
        key_counts = [pair.length for pair in self.runner.encoded_pairs]
        return self.builder.wrap_functions(variants, self._record_samples, key_counts)

    def _record_samples(self, hook_sites: Collection[HookSite]) -> dict[HookSite, Tensor]:
        first_clean_batch = islice(self.runner.iterate_activations(hook_sites), len(hook_sites))
        return {hook_site: values[0, 0].clone() for _, _, hook_site, values in first_clean_batch}


def get_next_token_indices(runner: TaskRunner, output: ModelOutput) -> Int[Tensor, " case"]:
    """Return the index into `output.readout` of each case's last prompt token."""
    answers = output.answers
    return answers.output_indices[:, 0, 0] if runner.encoded_pairs[0].answers else answers.output_counts.cumsum(0) - 1


def find_continuation(pair: EncodedPair, prefix: tuple[int, ...]) -> int:
    """Return the index of the first continuation of `pair` that starts with the answer tokens `prefix`."""
    return next(index for index, ids in enumerate(pair.continuations) if ids[: len(prefix)] == prefix)


def list_row_offsets(pairs: Sequence[EncodedPair]) -> list[int]:
    """Return the first row of each of `pairs`, in activations that have one row per continuation."""
    return list(accumulate((len(pair.continuations) for pair in pairs[:-1]), initial=0))


def _find_task_dependent_ablation(edits: ParsedEdits) -> str | None:
    return next((ablation for ablation in _TASK_DEPENDENT_ABLATIONS if ablation in edits.edit_kinds), None)
