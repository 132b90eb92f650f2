"""The record of the model, data, method and software that produced a result."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import version
from itertools import takewhile
from typing import Any

import numpy as np
from jaxtyping import Float

from ..config import emit_warning
from ..io.migrations import migrate_note
from ..model_dimensions import ModelDimensions
from ..prompts.clusters import Clusters
from ..prompts.encoding import EncodedPair, describe_tokenization
from ..prompts.metric_types import parse_metric
from ..prompts.position_inference import get_position_rules
from ..prompts.position_rules import PositionRules
from ..prompts.tokenization import Tokenizer
from ..sites import get_level_properties
from .circuit_scope import CircuitScope
from .statistics import compute_ratio_interval, is_consistent_with_zero
from .terminology import describe_metric, describe_patching
lazy from ..engine import ModelRuntime, Scope, SequenceRunner, TaskRunner, assign_mean_cohorts

EXAMPLE_COUNT = 3
METRIC_UNITS = {
    **dict.fromkeys(("logit_diff", "logit_margin"), "logits"),
    **dict.fromkeys(("logprob", "kl", "text_logprob"), "nats"),
    "prob_diff": "probability",
}
_LAYER_INDEX = re.compile(r"^[a-z]+(\d+)")


@dataclass(frozen=True)
class Provenance:
    """The settings and environment that produced a result.

    Attributes:
        model: The model's name.
        task: The name of the task or dataset.
        n_pairs: The number of pairs, or of the items that `unit` names.
        bos: Whether all prompts start with the BOS token.
        metric: The metric's name.
        direction: `"noise"`, `"denoise"` or `"none"`. For a result on single prompts, the method's name.
        ablation: `"corrupt"`, `"mean"`, `"zero"`, `"corpus_mean"`, `"resample"` or `"none"`.
        seed: The seed of all sampling and resampling.
        engine: `"fast"`, or `"hooks"` with the reason.
        dtype: The model's floating-point type.
        example: The first pair's tokens and scored answers. It is empty if `select` changed the first pair.
        versions: The versions of this package and its main dependencies.
        settings: The call's other arguments, except false and empty ones.
        noise_floor: The approximate rounding error of a normalized effect, if known.
        notes: Warnings and caveats.
        unit: The plural noun for the items that `n_pairs` counts.
        clusters: The independent units of the pairs, for confidence intervals.
        revision: The model's revision on the Hugging Face Hub.
        weights: A digest of the model's weights.
        examples: The clean prompt, corrupt prompt, answers and wrong answers of the first pairs, as text.
        position_rules: The definitions of the task's position names.
        scope: The ablation scope, if the result evaluates or ranks circuits.
        mean_groups: Each pair's group index. Mean ablation averages within a group.
        base_scores: The metric values of the unpatched clean and corrupt runs, if the task is paired.
        is_paired: Whether the task has corrupt prompts. Otherwise effects are in the metric's units.
        corpus: The corpus of `compute_means`, if the ablation used its result.
        metric_definition: The serialized `AttentionMetric` or `ActivationMetric`, which `get_metric` restores.
        means_digest: The digest of the means over `corpus`.
    """

    model: str
    task: str
    n_pairs: int
    bos: bool
    metric: str
    direction: str
    ablation: str
    seed: int
    engine: str
    dtype: str
    example: str
    versions: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)
    noise_floor: float | None = None
    notes: tuple[str, ...] = ()
    unit: str = "pairs"
    clusters: Clusters | None = field(default=None, compare=False, repr=False)
    revision: str | None = None
    weights: str | None = None
    examples: tuple[tuple[str, str, str, str], ...] = ()
    position_rules: PositionRules | None = field(default=None, compare=False, repr=False)
    scope: CircuitScope | None = None
    mean_groups: tuple[int, ...] = field(default=(), compare=False, repr=False)
    base_scores: Float[np.ndarray, "side pair"] | None = field(default=None, compare=False, repr=False)
    is_paired: bool = True
    corpus: str = ""
    metric_definition: str = field(default="", repr=False)
    means_digest: str = field(default="", repr=False)

    @classmethod
    def from_runner(cls, runner: TaskRunner, direction: str, ablation: str, seed: int, **settings: Any) -> Provenance:
        """Build the provenance of a result on the pairs of `runner`.

        Unless `direction` is `"none"`, this emits a warning if the gap is not significant or is negative.
        """
        task = runner.task
        pairs = runner.encoded_pairs
        tokenizer = Tokenizer(runner.model)
        settings = {"chat": task.chat, **describe_tokenization(runner.model, task), **settings}
        has_metric = direction != "none"
        metric = task.resolved_metric
        has_gap = has_metric and task.is_paired
        has_noise_floor = has_gap and metric.reads_logits
        rounding_notes = () if has_noise_floor else list_logit_rounding_notes(runner.runtime)
        if ablation == "corrupt" and not task.is_paired:  # the placeholder of a call that ablates nothing
            ablation = "none"
        means = runner.corpus_means
        corpus = "" if means is None else f"{means.token_count:,} tokens of {means.corpus}"
        if ablation == "corpus_mean" or corpus:
            settings["means"] = corpus or f"{sum(len(pair.clean) - 1 for pair in pairs):,} tokens of the task"
        has_mean_groups = task.is_paired and runner.ablation not in ("corpus_mean", "resample")
        provenance = cls(
            task=task.name,
            n_pairs=len(task),
            bos=all(pair.bos for pair in pairs),
            metric=task.metric_name,
            direction=direction,
            ablation=ablation,
            seed=seed,
            example=_format_pair_tokens(tokenizer, pairs[0]),
            settings={name: value for name, value in settings.items() if value},
            noise_floor=_estimate_noise_floor(runner) if has_noise_floor else None,
            notes=(*rounding_notes, *runner.runtime.dictionary_notes, *task.notes),
            clusters=runner.clusters,
            examples=tuple(_decode_pair(tokenizer, pair) for pair in pairs[:EXAMPLE_COUNT]),
            position_rules=get_position_rules(task, pairs),
            mean_groups=tuple(assign_mean_cohorts(pairs)) if has_mean_groups else (0,) * len(pairs),
            base_scores=runner.get_baseline_metrics() if has_gap else None,
            unit="pairs" if task.is_paired else "texts",
            is_paired=task.is_paired,
            corpus=corpus,
            means_digest="" if means is None else means.compute_digest(),
            metric_definition="" if metric.reads_logits else metric.serialize(),
            **_get_model_fields(runner.runtime),
        )
        provenance = provenance.add_transfer_note("corpus mean", getattr(means, "provenance", None))
        for note in provenance._list_gap_notes():
            emit_warning(note)
        return provenance._prepend_metric_notes(provenance.notes)

    @classmethod
    def from_circuit_evaluation(
        cls,
        runner: TaskRunner,
        scope: Scope,
        positions: Sequence[str],
        ablation: str,
        sample: str,
        seed: int,
        **settings: Any,
    ) -> Provenance:
        """Build the provenance of a circuit evaluation in `scope`, with members at `positions`.

        Unless `sample` is `"in-sample"`, its intervals also resample the templates if those are a random sample.
        """
        provenance = cls.from_runner(runner, "noise", ablation, seed, **settings)
        provenance = provenance.with_scope(runner.dimensions, scope, positions)
        if sample == "in-sample":
            return provenance
        clusters = runner.clusters.with_template_resampling(runner.task.held_out_templates)
        notes = provenance.notes
        if runner.task.held_out_templates and not clusters.by_template:
            notes += ("Only one template is held out, so the interval excludes the variance between templates.",)
        return replace(provenance, clusters=clusters, notes=notes)

    @classmethod
    def from_sequences(
        cls,
        runner: SequenceRunner,
        dataset_name: str,
        sequences: Sequence[Sequence[int]],
        method: str,
        metric: str,
        seed: int,
        notes: tuple[str, ...] = (),
        **settings: Any,
    ) -> Provenance:
        """Build the provenance of a result on unpaired `sequences`. The `direction` field stores `method`."""
        tokenizer = Tokenizer(runner.model)
        return cls(
            task=dataset_name,
            n_pairs=len(sequences),
            bos=all(token_ids[0] == tokenizer.bos_id for token_ids in sequences),
            metric=metric,
            direction=method,
            ablation="none",
            seed=seed,
            example=tokenizer.format_tokens(sequences[0]),
            settings={name: value for name, value in settings.items() if value},
            notes=notes + list_logit_rounding_notes(runner.runtime),
            unit="prompts",
            **_get_model_fields(runner.runtime),
        )

    def select(self, pairs: Sequence[int]) -> Provenance:
        """Restrict the provenance to the pair indices `pairs`, and recompute `noise_floor` and related `notes`."""
        indices = list(pairs)
        # Only the first pairs have stored text, so the examples end at the first index beyond them.
        example_indices = takewhile(lambda index: index < len(self.examples), indices[:EXAMPLE_COUNT])
        subset = replace(
            self,
            n_pairs=len(indices),
            clusters=self.clusters and self.clusters.select(indices),
            example=self.example if indices[0] == 0 else "",
            examples=tuple(self.examples[index] for index in example_indices),
            mean_groups=self.mean_groups and tuple(self.mean_groups[index] for index in indices),
        )
        if self.base_scores is None or self.base_scores.shape[1] != self.n_pairs:
            return subset
        subset_values = self.base_scores[:, indices]
        gap, subset_gap = (abs(float(np.subtract(*values).mean())) for values in (self.base_scores, subset_values))
        noise_floor = None if self.noise_floor is None or not subset_gap else self.noise_floor * gap / subset_gap
        subset = replace(subset, base_scores=subset_values, noise_floor=noise_floor)
        stale_notes = {*self._list_gap_notes(), *self._list_rounding_notes()}
        return subset._prepend_metric_notes([note for note in self.notes if migrate_note(note) not in stale_notes])

    def with_scope(self, dimensions: ModelDimensions, scope: Scope, positions: Sequence[str]) -> Provenance:
        """Return a copy for a result on circuits in `scope`, whose members are at `positions`."""
        circuit_scope = CircuitScope.from_dimensions(
            dimensions, scope.level, scope.layers, self.ablation, positions, self.position_rules
        )
        return replace(self, scope=replace(circuit_scope, means_digest=self.means_digest))

    def build_sweep_scope(
        self, dimensions: ModelDimensions, level: str, names: Iterable[str], positions: Collection[str]
    ) -> CircuitScope:
        """Build the `CircuitScope` of a patching sweep over `names`, with their layers and this `ablation`."""
        supports_layers = get_level_properties(level).supports_layers
        layers = {int(_LAYER_INDEX.findall(name)[0]) for name in names} if supports_layers else None
        ablation = "corrupt" if self.ablation == "none" else self.ablation  # the default of a circuit
        scope = CircuitScope.from_dimensions(dimensions, level, layers, ablation, positions, self.position_rules)
        return replace(scope, means_digest=self.means_digest)

    def add_transfer_note(self, noun: str, origin: Provenance | None) -> Provenance:
        """Return a copy with a note if the evaluated circuit or ranking was computed on a different model.

        Args:
            noun: The type of the evaluated object, for the note.
            origin: The provenance of that object, if it has one.
        """
        if origin is None:
            return self
        # A weights digest also depends on the dtype, the library versions and the device, which sets its length.
        origin_setup, setup = ((item.dtype, item.versions, len(item.weights or "")) for item in (origin, self))
        can_compare_digests = origin.weights is not None and origin_setup == setup
        is_same_model = origin.weights == self.weights if can_compare_digests else origin.model == self.model
        if is_same_model:
            return self
        origin_name = origin.model if origin.model != self.model else f"{origin.model}, with other weights"
        note = f"The {noun} was found on another model ({origin_name}) than the one that is evaluated ({self.model})."
        return replace(self, notes=(*self.notes, note))

    def compute_interval(
        self, changes: Float[np.ndarray, "item pair"], gaps: Float[np.ndarray, " pair"]
    ) -> Float[np.ndarray, "bound item"]:
        """Compute the 95% interval of mean(`changes`) / mean(`gaps`), with this result's seed and clusters."""
        return compute_ratio_interval(changes, gaps, self.seed, self.clusters)

    def get_effect_gaps(
        self, clean: Float[np.ndarray, " pair"], corrupt: Float[np.ndarray, " pair"]
    ) -> Float[np.ndarray, " pair"]:
        """Return the per-pair denominators of an effect: `clean - corrupt`, or ones if the task is unpaired."""
        return clean - corrupt if self.is_paired else np.ones_like(clean)

    def get_metric(self) -> Any:
        """Return the metric, as a value for `Task(metric=...)`. For a function, only its name is stored."""
        return parse_metric(self.metric_definition) if self.metric_definition else self.metric

    @property
    def effect_unit(self) -> str:
        """The unit of an effect, for axis labels."""
        return "fraction of the gap" if self.is_paired else METRIC_UNITS.get(self.metric, self.metric)

    @property
    def depends_on_other_pairs(self) -> bool:
        """Whether the ablation values are computed from the task's other pairs, so selecting pairs changes effects."""
        return self.ablation in ("mean", "resample") or (self.ablation == "corpus_mean" and not self.corpus)

    @property
    def method(self) -> str:
        """A short label with the direction, ablation and metric, for tables and titles."""
        ablation = "" if self.ablation in ("corrupt", "none") else f" ({self.ablation.replace('_', '-')} ablation)"
        return f"{self.direction}{ablation}, {self.metric}"

    def describe_scope(self) -> list[str]:
        """Return a list with the description of `scope`, or an empty list if no scope is recorded."""
        return [] if self.scope is None else [self.scope.describe()]

    def describe_positions(self, positions: Collection[str]) -> list[str]:
        """Return a list with the definition of the position `other`, or an empty list if `positions` lacks it."""
        rules = self.position_rules
        return [rules.describe_remainder()] if rules is not None and rules.remainder_name in positions else []

    def describe_measurement(self) -> str:
        """Describe the scope, the intervention and the metric. Return `""` if the result patches no activations."""
        return " ".join([*self.describe_scope(), self._describe_method()])

    def describe_setup(self) -> str:
        """Return `str(self)` without the scope, for a headline that states the scope separately."""
        return self._format_summary(self._describe_method())

    def __str__(self) -> str:
        return self._format_summary(self.describe_measurement())

    def _describe_method(self) -> str:
        if self.scope is None:
            description = describe_patching(self.direction, self.ablation, self.metric)
        else:  # the scope's description already states the intervention
            description = describe_metric(self.metric)
        return description and f"{description.removesuffix('.')} ({self.method})."

    def _format_summary(self, method_text: str) -> str:
        """Format the model, data, method and settings. An empty `method_text` is replaced by the `method` label."""
        model = self.model if self.revision is None else f"{self.model} (revision {self.revision[:12]})"
        unit = self.unit.removesuffix("s") if self.n_pairs == 1 else self.unit
        data = f"{self.task} ({self.n_pairs} {unit}, {'with' if self.bos else 'without'} BOS)"
        method = f". {method_text.removesuffix('.')}" if method_text else f": {self.method}"
        settings = "".join(f", {name}={value}" for name, value in self.settings.items())
        return f"{model} on {data}{method}{settings}; seed {self.seed}, {self.dtype}, engine: {self.engine}"

    def _prepend_metric_notes(self, notes: Sequence[str]) -> Provenance:
        """Return a copy whose notes are the gap notes, the rounding notes, and then `notes`."""
        return replace(self, notes=(*self._list_gap_notes(), *self._list_rounding_notes(), *notes))

    # `select` identifies these notes by their text. Add any rewording to `io.migrations.migrate_note`.
    def _list_gap_notes(self) -> list[str]:
        if self.base_scores is None or self.clusters is None:
            return []
        clean_values, corrupt_values = self.base_scores
        means = f"({clean_values.mean():.4g} against {corrupt_values.mean():.4g})"
        if is_consistent_with_zero(clean_values - corrupt_values, self.clusters):
            return [
                f"The gap between the clean and the corrupt metric values {means} is not significantly different "
                "from 0 on these pairs, so normalized effects are mostly noise. The model may not perform this task, "
                "or the pairs may be too few."
            ]
        if clean_values.mean() < corrupt_values.mean():
            return [
                f"The clean prompts score worse than the corrupt ones {means}. The prompt columns or the answer "
                "columns may be swapped, or the model may do the opposite of the task."
            ]
        return []

    def _list_rounding_notes(self) -> list[str]:
        if self.noise_floor is None or self.noise_floor <= 1e-4 or self.dtype == "float64":
            return []
        wider_dtype = "float64" if self.dtype == "float32" else "float32"
        return [
            f"Rounding here changes normalized effects on the order of {self.noise_floor:.0e}. "
            f'For more digits, use dtype="{wider_dtype}".'
        ]


def get_model_name(model: Any) -> str:
    """Return the name in the TransformerLens config of `model`."""
    return str(model.cfg.model_name)


def get_labelled_models(models: Any) -> dict[str, Any]:
    """Validate `models`, a mapping or a single model, and return `{label: model}`. The default label is the name."""
    for model in models.values() if isinstance(models, Mapping) else [models]:
        ModelDimensions.from_model(model)  # raises ValueError for an unsupported type
    if isinstance(models, Mapping):
        return {str(label): model for label, model in models.items()}
    return {get_model_name(models): models}


@cache
def get_package_versions() -> dict[str, str]:
    """Return the installed versions of this package and its main dependencies. The dict is cached: do not modify it."""
    return {name: version(name) for name in ("lens-circuits", "transformer-lens", "transformers", "torch")}


def list_logit_rounding_notes(runtime: ModelRuntime) -> tuple[str, ...]:
    """Return a note on the logits' rounding error if `runtime` uses half precision, and otherwise no notes."""
    if runtime.dtype.itemsize >= 4:
        return ()
    error = runtime.logit_rounding_error
    return (f'Rounding here changes a logit by about {error:.0e}. For more digits, use dtype="float32".',)


def _format_pair_tokens(tokenizer: Tokenizer, pair: EncodedPair) -> str:
    """Format the tokens of the clean prompt and the answers of `pair` as one line."""
    text = tokenizer.format_tokens(pair.clean, pair.preamble_length)
    text += f" → {tokenizer.format_answers(pair.answers)}" if pair.answers else ""
    return f"{text} against {tokenizer.format_answers(pair.wrong)}" if pair.wrong else text


def _decode_pair(tokenizer: Tokenizer, pair: EncodedPair) -> tuple[str, str, str, str]:
    """Return the prompts, answers and wrong answers of `pair` as text, without BOS or a chat preamble."""
    start = pair.preamble_length or int(pair.bos)
    prefix = "… " if pair.preamble_length else ""
    clean, corrupt = (prefix + tokenizer.decode_text(token_ids[start:]) for token_ids in (pair.clean, pair.corrupt))
    corrupt = corrupt if pair.is_paired else ""
    return clean, corrupt, tokenizer.format_answers(pair.answers), tokenizer.format_answers(pair.wrong)


def _estimate_noise_floor(runner: TaskRunner) -> float | None:
    """Return two standard deviations of the rounding error of a logit difference, divided by the absolute gap."""
    rounding_error = runner.runtime.logit_rounding_error
    gap = abs(runner.gap)
    return None if rounding_error is None or not gap else 2 * 2**0.5 * rounding_error / gap


def _get_model_fields(runtime: ModelRuntime) -> dict[str, Any]:
    """Return the `Provenance` fields that describe the model and package versions of `runtime`."""
    return {
        "model": get_model_name(runtime.model),
        "engine": runtime.description,
        "dtype": str(runtime.dtype).removeprefix("torch."),
        "versions": dict(get_package_versions()),
        "revision": runtime.revision,
        "weights": runtime.fingerprint.weights + runtime.fingerprint.gates,
    }
