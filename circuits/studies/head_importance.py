"""Measures each attention head's importance for each cognitive function (Ma et al., arXiv 2512.10978).

1. Split the labelled examples into a training and a held-out set, by group.
2. Score each head for each function, by zero ablation or by a probe's attributions. Repeat with shuffled labels.
3. Select the heads before the elbow of each function's sorted scores.
4. Ablate those heads on held-out examples, and compare the change with that of random sets of heads.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
lazy from plotly.graph_objects import Figure
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.metrics import balanced_accuracy_score
lazy from sklearn.pipeline import make_pipeline

from ..components import convert_to_name_list
from ..config import emit_warning
from ..config.validation import check_choice, check_flag
from ..engine import (
    ActivationSource,
    HookSite,
    SequenceRunner,
    check_free_memory,
    enforce_full_precision,
    get_task_runner,
)
from ..model_dimensions import ModelDimensions
from ..patching.sweep import measure_component_effects
from ..prompts.encoding import encode_task
from ..prompts.pairs import PromptPair
from ..prompts.task import Task
from ..results.base import Result
from ..results.provenance import Provenance
from .examples import MIN_EXAMPLES, Example, normalize_label, read_examples
from .function_data import function_examples
from .function_probe import train_function_probe
from .masking import RANDOM_SET_COUNT, Masking, ablate_heads
from .stratified_splits import create_stratified_splits, get_dataset_name
lazy from ..plots.importance import plot_head_ablations, plot_importance

MAX_RANKING_EXAMPLES = 32  # per function, for method="ablation"
MAX_VALIDATION_EXAMPLES = 64  # per function, for the ablation of its top heads
MAX_FUNCTIONS = 1000
_METHOD_LABELS = {"ablation": ("zero ablation", "logprob"), "probe": ("probe", "gradient × activation")}
_ACCURACY_LABELS = {"probe": "probe", "shuffled": "shuffled labels", "words": "bag of tokens", "chance": "chance"}


@dataclass(frozen=True, repr=False, eq=False)
class Importance(Result):
    """The importance of each head for each cognitive function, such as retrieval, with control experiments.

    Attributes:
        method: `"ablation"` or `"probe"`.
        functions: The normalized function labels.
        heads: The head names.
        scores: Each head's importance. Higher is more important. For ablation, the unit is nats.
        shuffled: The scores for randomly permuted labels. This is a null baseline, which also has an elbow.
        accuracy: The balanced held-out accuracy of the `probe`, of the probe on `shuffled` labels, of a bag-of-tokens
            classifier (`words`), and of `chance`. The first two require `method="probe"`.
        maskings: By function, the held-out ablation of its top heads and of random sets of heads.
        provenance: The settings and environment of the run.

    Example:
        >>> examples = [([i % 2, i // 2, 2], i % 2, "ab"[i % 2]) for i in range(16)]
        >>> result = circuits.studies.importance(model, examples)
        >>> result.functions, result.scores.shape
        (('a', 'b'), (2, 8))
    """

    method: str
    functions: tuple[str, ...]
    heads: tuple[str, ...]
    scores: Float[np.ndarray, "function head"]
    shuffled: Float[np.ndarray, "function head"]
    accuracy: dict[str, float]
    maskings: dict[str, Masking]
    provenance: Provenance
    TERMS = ("head", "interval")

    def top(self, function: str) -> tuple[str, ...]:
        """Return the heads before the elbow of the scores for `function`, in descending order of importance.

        Args:
            function: A label in `functions`. Case and word separators are ignored.

        Raises:
            ValueError: If `function` is not in `functions`.

        Example:
            >>> examples = [([i % 2, i // 2, 2], i % 2, "ab"[i % 2]) for i in range(16)]
            >>> circuits.studies.importance(model, examples).top("a")
            ('a1.h2',)
        """
        label = normalize_label(function)
        if label not in self.maskings:
            raise ValueError(f"There is no function {function!r}. Use one of {', '.join(self.functions)}.")
        return self.maskings[label].heads

    def to_frame(self) -> pd.DataFrame:
        """Return `scores`, with one row per head and one column per function."""
        frame = pd.DataFrame(self.scores.T, pd.Index(self.heads, name="component"), list(self.functions))
        return frame.rename_axis(columns=self.provenance.method)

    def checks(self) -> pd.DataFrame:
        """Return the controls, with one row per function.

        Returns:
            The head count before the `elbow` and the `shuffled elbow`; the top three heads (`leaders`); the held-out
            change in log-probability when the top heads are ablated (`masked`, with the 95% interval `low` to `high`);
            and the mean (`random`) and minimum (`worst`) of that change over random sets. Negative is harmful.

        Example:
            >>> examples = [([i % 2, i // 2, 2], i % 2, "ab"[i % 2]) for i in range(16)]
            >>> checks = circuits.studies.importance(model, examples).checks()
            >>> (checks["masked"] < checks["worst"]).tolist()
            [True, True]
        """
        rows = [
            {
                "elbow": len(masking.heads),
                "shuffled elbow": find_elbow(shuffled_scores),
                "leaders": " ".join(masking.heads[:3]),
                **masking.compute_statistics(self.provenance.seed),
            }
            for masking, shuffled_scores in zip(self.maskings.values(), self.shuffled, strict=True)
        ]
        return pd.DataFrame(rows, pd.Index(self.functions, name="function"))

    def to_preview_frame(self) -> pd.DataFrame:
        """Return the `checks()` table, which printed output and reports show instead of `scores`."""
        return self.checks()

    def plot(self) -> Figure:
        """Plot each function's sorted scores and their elbow."""
        return plot_importance(self)

    def figures(self) -> list[Figure]:
        """Return the figures of the sorted scores and of the held-out ablations."""
        return [self.plot(), plot_head_ablations(self.maskings, self.provenance, "each function's top heads")]

    def findings(self) -> list[str]:
        """Return the accuracies and the outcome of the held-out ablations, followed by the provenance."""
        accuracies = ", ".join(f"{_ACCURACY_LABELS[name]} {value:.0%}" for name, value in self.accuracy.items())
        checks = self.checks()
        confirmed_count = int((checks["masked"] < checks["worst"].clip(upper=0)).sum())
        return [
            f"Held-out accuracy: {accuracies}. Ablating the top heads lowers the log-probability more than all "
            f"{RANDOM_SET_COUNT} random sets do for {confirmed_count} of {len(checks)} functions.",
            f"{self.provenance}.",
        ]


def find_elbow(scores: Float[np.ndarray, " head"]) -> int:
    """Return the elbow index of `scores`: where the descending curve, clipped at 0, is furthest below its chord.

    The result is at least 1.
    """
    curve = np.sort(scores.clip(min=0))[::-1]
    chord = np.linspace(curve[0], curve[-1], len(curve))
    return max(int((chord - curve).argmax()), 1)


@enforce_full_precision
def importance(
    model: Any,
    data: Any = None,
    *,
    method: str = "ablation",
    functions: Iterable[str] | None = None,
    chat: bool = False,
    seed: int = 0,
) -> Importance:
    """Rank the heads for each cognitive function, and validate the top heads by ablation on held-out examples.

    The study does not test whether the model answers the examples correctly.

    Args:
        model: The model to analyze.
        data: A table or CogQA file, a data frame, or a list of `Example`. The default is `function_examples()`.
        method: `"ablation"` scores a head by the decrease in the answer's log-probability, in nats, when its output is
            zero at the positions that predict the answer. `"probe"`, the paper's method, scores how much a classifier
            of the function relies on the head. The model itself need not use such a head.
        functions: The labels to analyze. The default is all labels in `data`.
        chat: Whether to apply the model's chat template.
        seed: The seed of the default data, the split, the probe and the controls.

    Returns:
        An `Importance`.

    Raises:
        ValueError: If `data` is malformed, has fewer than 2 or more than 1,000 functions, or has a function with fewer
            than 8 examples or too few distinct prompts for a held-out set.

    Example:
        >>> examples = [([i % 2, i // 2, 2], i % 2, "ab"[i % 2]) for i in range(16)]
        >>> scores = circuits.studies.importance(model, examples).to_frame()
        >>> scores["b"].idxmax()
        'a1.h2'
    """
    check_choice("method", method, tuple(_METHOD_LABELS))
    check_flag("chat", chat)
    dimensions = ModelDimensions.from_model(model)
    heads = dimensions.list_components("head")
    rng = np.random.default_rng(seed)
    all_examples = function_examples(seed) if data is None else read_examples(data)
    examples, function_names = _select_examples(all_examples, functions)
    labels = np.array([function_names.index(example.function) for example in examples])
    dataset_name = get_dataset_name(data, "templates (model-labelled)")
    task = _build_task(examples, dataset_name, chat, is_from_file=isinstance(data, str | PathLike))
    pairs = encode_task(model, task)
    sequences = [pair.clean + pair.answers[0][:-1] for pair in pairs]
    split_keys = [(pair.clean, example.group) for pair, example in zip(pairs, examples, strict=True)]
    (train_indices, held_out_indices), notes = create_stratified_splits(
        labels, split_keys, (3, 1), seed, function_names
    )
    runner = SequenceRunner.from_model(model, sequences, ["head"])
    accuracy = {
        "words": _compute_bag_of_tokens_accuracy(sequences, labels, train_indices, held_out_indices),
        "chance": 1 / len(function_names),
    }

    if method == "probe":
        byte_count = 12 * len(task) * len(heads) * dimensions.d_head
        check_free_memory(byte_count, f"Storing all head outputs of {len(task):,} examples")
        spans = [range(len(pair.clean) - 1, len(sequence)) for pair, sequence in zip(pairs, sequences, strict=True)]
        hook_sites = [HookSite("head", layer) for layer in dimensions.get_layers_with_site("head")]
        head_outputs = runner.compute_span_means(sequences, hook_sites, spans)
        shuffled_labels = labels.copy()
        for indices in (train_indices, held_out_indices):
            shuffled_labels[indices] = rng.permutation(labels[indices])
        probe_scores, probe_accuracy = {}, {}
        for name, targets in {"probe": labels, "shuffled": shuffled_labels}.items():
            output = train_function_probe(head_outputs, targets, train_indices, held_out_indices, seed)
            probe_accuracy[name] = float(balanced_accuracy_score(targets[held_out_indices], output.predictions))
            probe_scores[name] = np.abs(_compute_class_means(output.attributions, targets[held_out_indices]))
        scores, shuffled_scores = probe_scores.values()
        accuracy = probe_accuracy | accuracy
    else:
        ranking_indices = np.concatenate(_sample_indices_per_class(train_indices, labels, MAX_RANKING_EXAMPLES, rng))
        ranking_runner = get_task_runner(model, task.select(ranking_indices))
        components = [head.at("end") for head in heads]
        effects = measure_component_effects(ranking_runner, components, ActivationSource.CLEAN, ActivationSource.ZERO).T
        scores = _compute_class_means(effects, labels[ranking_indices])
        shuffled_scores = _compute_class_means(effects, rng.permutation(labels[ranking_indices]))

    maskings = {}
    validation_indices = _sample_indices_per_class(held_out_indices, labels, MAX_VALIDATION_EXAMPLES, rng)
    for function, function_scores, indices in zip(function_names, scores, validation_indices, strict=True):
        top_indices = np.argsort(-function_scores, kind="stable")[: find_elbow(function_scores)]
        maskings[function] = ablate_heads(model, task.select(indices), [heads[index] for index in top_indices], seed)
    notes += _warn_if_probe_at_chance(accuracy, np.bincount(labels[held_out_indices]))
    provenance = Provenance.from_sequences(
        runner, task.name, sequences, *_METHOD_LABELS[method], seed, notes, chat=chat
    )
    head_names = tuple(map(str, heads))
    return Importance(method, function_names, head_names, scores, shuffled_scores, accuracy, maskings, provenance)


def _select_examples(examples: list[Example], functions: Iterable[str] | None) -> tuple[list[Example], tuple[str, ...]]:
    """Return the `examples` whose label is in `functions`, and those labels in normalized form. None selects all."""
    counts = Counter(example.function for example in examples)
    requested_labels = list(counts) if functions is None else convert_to_name_list(functions)
    labels = tuple(dict.fromkeys(map(normalize_label, requested_labels)))
    if len(labels) > MAX_FUNCTIONS:
        raise ValueError(
            f"There are {len(labels):,} functions, and the limit is {MAX_FUNCTIONS:,}. Check the column function, "
            "or select a subset with functions=."
        )
    if rare_labels := [label for label in labels if counts[label] < MIN_EXAMPLES]:
        eligible_labels = ", ".join(label for label in counts if counts[label] >= MIN_EXAMPLES)
        raise ValueError(
            f"The function {rare_labels[0]!r} has {counts[rare_labels[0]]} examples, and at least {MIN_EXAMPLES} are "
            f"required. Add examples, or select from {eligible_labels or 'other labels'} with functions=."
        )
    if len(labels) < 2:
        raise ValueError(f"There are examples of {len(labels)} function, and at least 2 functions are required.")
    return [example for example in examples if example.function in labels], labels


def _build_task(examples: Sequence[Example], name: str, chat: bool, is_from_file: bool) -> Task:
    """Build a log-probability task from `examples`, with each prompt on both sides of its pair."""
    pairs = []
    for example in examples:
        try:
            pairs.append(PromptPair(example.prompt, example.prompt, example.answer))
        except ValueError as error:
            raise ValueError(f"In {example.origin}: {error}") from None
    origins = [example.origin for example in examples] if is_from_file else ()
    return Task(pairs, name=name, metric="logprob", chat=chat, origins=origins)


def _sample_indices_per_class(
    indices: np.ndarray, labels: Int[np.ndarray, " example"], max_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Sample at most `max_count` of `indices` for each class in `labels`, without replacement."""
    class_masks = [labels[indices] == label for label in range(int(labels.max()) + 1)]
    class_indices = [indices[mask] for mask in class_masks]
    return [rng.permutation(candidates)[:max_count] for candidates in class_indices]


def _compute_class_means(values: Float[np.ndarray, "example head"], labels: Int[np.ndarray, " example"]) -> np.ndarray:
    return np.stack([values[labels == label].mean(0) for label in range(labels.max() + 1)])


def _compute_bag_of_tokens_accuracy(
    sequences: Sequence[Sequence[int]], labels: np.ndarray, train_indices: np.ndarray, test_indices: np.ndarray
) -> float:
    """Return the balanced test accuracy of logistic regression on the TF-IDF features of `sequences`."""
    classifier = make_pipeline(
        TfidfVectorizer(analyzer=list), LogisticRegression(alpha=0.1, class_weight="balanced", max_iter=1000)
    )
    classifier.fit([sequences[index] for index in train_indices], labels[train_indices])
    predictions = classifier.predict([sequences[index] for index in test_indices])
    return float(balanced_accuracy_score(labels[test_indices], predictions))


def _warn_if_probe_at_chance(accuracy: dict[str, float], class_counts: Int[np.ndarray, " function"]) -> tuple[str, ...]:
    """Emit and return a note if the probe's `accuracy` is at most 1.96 standard errors above chance."""
    chance = accuracy["chance"]
    threshold = chance + 1.96 * chance * np.sqrt((chance * (1 - chance) / class_counts).sum())
    if accuracy.get("probe", np.inf) > threshold:
        return ()
    note = (
        'The probe is AT CHANCE on held-out examples, so its scores are noise. Add examples, or use method="ablation".'
    )
    emit_warning(note)
    return (note,)
