"""Finds the tokens of a corpus at which a head, neuron or feature is most active.

1. Stream the corpus in blocks of windows. Run each window only as far as the component, and record its activation.
2. After each block, retain the `k` largest activations, `k` random tokens as a control, and the sum for the mean.
3. Rerun only the retained tokens to the logits, with and without ablation, in `scan_measurement`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ..components import Component, parse_components
from ..config import create_progress_bar, emit_warning
from ..config.validation import check_choice, check_count
from ..engine import CorpusMeans, PackedIndex, SequenceRunner, enforce_full_precision
from ..prompts.corpus import DATASET_PREFIX, is_path
from ..prompts.text_windows import TextWindow, iterate_window_blocks
from ..results.provenance import Provenance
from ..sites import SITE_PROPERTIES
from .scan_measurement import ComponentReader, ScannedToken
from .scan_result import TextScan

MAX_HITS = 1000
RANKING_BITS = 15  # activations that agree in this many bits are tied, so that rounding errors do not order them
SCANNED_SITES = ("head", "neuron", *(site for site, properties in SITE_PROPERTIES.items() if properties.is_feature))


@enforce_full_precision
def scan_text(
    model: Any,
    text: Any,
    component: Any,
    *,
    k: int = 20,
    ablation: str | CorpusMeans = "mean",
    context: int | None = None,
    tokens: int | None = None,
    dictionaries: Any = None,
    seed: int = 0,
) -> TextScan:
    """Find the `k` tokens of `text` at which `component` is most active, and ablate it at each of them.

    Tokens are ranked by the output norm for a head, and by the absolute activation for a neuron or feature. The first
    token of each window is skipped because its activations are outliers, and the last token of each document because
    it has no loss. The corpus is read once, in constant memory. Only the next-token loss is measured, which excludes
    effects on later positions, such as that of a previous-token head on an induction head.

    Args:
        model: A TransformerLens model.
        text: A string, a file, a directory, `"hf:name"`, a table or dataset with a `text` column, token ids, or an
            iterable of these. Each string, row, plain-text file and sequence of ids is a separate document.
        component: A head, neuron or feature, with no position.
        k: The number of top-activating tokens (hits), at most 1,000, and of random control tokens.
        ablation: `"mean"` for the mean over the scanned tokens, `"zero"`, or the result of `compute_means`.
        context: The maximum length of the windows into which each document is split. The default is 64 for text, and
            the model's context length for token ids.
        tokens: The maximum number of tokens to read. None reads the entire corpus.
        dictionaries: A mapping from host site to dictionary, as in `{"r8": sae}`. A feature requires it.
        seed: The seed for the control tokens and the bootstrap intervals.

    Returns:
        The hits in descending order of activation, with the component's input and output at each.

    Raises:
        ValueError: If `text` is empty, `component` is not one head, neuron or feature of `model`, another argument is
            invalid, or the component is zero at every token.

    Example:
        >>> scan = circuits.scan_text(text_model, ["w3 w4 w5 w6", "w7 w8 w9 w3 w4"], "a1.h2", k=3)
        >>> len(scan.examples), bool((scan.examples.source_position <= scan.examples.position).all())
        (3, True)
    """
    component = _parse_scanned_component(component)
    check_count("k", k, maximum=MAX_HITS)
    check_count("seed", seed, 0)
    if not isinstance(ablation, CorpusMeans):
        check_choice("ablation", ablation, ("mean", "corpus_mean", "zero"))
    blocks = iterate_window_blocks(model, text, context, tokens)
    first_block = next(blocks)
    scanner = _CorpusScanner(_build_reader(model, first_block, component, dictionaries), k, seed)
    fixed_mean = scanner.reader.get_stored_mean(ablation) if isinstance(ablation, CorpusMeans) else None
    scanner.reader.check_measurable(first_block[0])

    with create_progress_bar("Scanning", None) as progress_bar:
        progress_bar.bar_format = "{desc}: {n:,} tokens in {elapsed}"
        for block in chain([first_block], blocks):
            if not scanner.reader.runner.runtime.is_validated_for(window.ids for window in block):
                scanner.reader = _build_reader(model, block, component, dictionaries)
            scanner.scan_block(block)
            progress_bar.update(scanner.token_count - progress_bar.n)
    scanner.check_hit_count()

    ablation_value = scanner.compute_mean() if fixed_mean is None else fixed_mean
    if ablation == "zero":
        ablation_value = torch.zeros_like(ablation_value)
    hits, controls = scanner.hits.tokens, scanner.controls.tokens
    examples = scanner.reader.measure_examples([*hits, *controls], ablation_value)
    runner = scanner.reader.runner
    provenance = Provenance.from_sequences(
        runner,
        _get_corpus_name(text),
        [hit.prompt for hit in hits],
        "scan",
        "next-token loss",
        seed,
        runner.runtime.dictionary_notes,
        context=context,
        tokens=tokens,
        means="precomputed" if fixed_mean is not None else None,
    )
    provenance = provenance.add_transfer_note("corpus mean", getattr(ablation, "provenance", None))
    return TextScan(
        component=component,
        hits=examples[: len(hits)],
        control_samples=examples[len(hits) :],
        token_count=scanner.token_count,
        ablation_value=ablation_value.double().numpy(),
        provenance=replace(provenance, ablation="zero" if ablation == "zero" else "corpus_mean", unit="hits"),
    )


class _TopTokens:
    """Accumulates the `k` tokens with the highest positive priority. Ties are broken by corpus order.

    If `merges_duplicates` is True, tokens with identical prompts count once, at their first occurrence.
    """

    def __init__(self, k: int, *, merges_duplicates: bool) -> None:
        self._k = k
        self._merges_duplicates = merges_duplicates
        self._entries: list[tuple[float, ScannedToken]] = []

    @property
    def tokens(self) -> list[ScannedToken]:
        return [token for _, token in self._entries]

    def add_block(
        self,
        block: Sequence[TextWindow],
        priorities: Float[np.ndarray, "window pos"],
        activations: Float[np.ndarray, "window pos"],
    ) -> None:
        """Update the top `k` with the tokens of `block`. Blocks must be added in corpus order."""
        threshold = self._entries[-1][0] if len(self._entries) == self._k else 0
        rows, positions = np.nonzero(priorities > threshold)
        order = np.argsort(-priorities[rows, positions], kind="stable")
        known_prompts = {token.prompt for token in self.tokens}
        new_entries: list[tuple[float, ScannedToken]] = []
        for row, position in zip(rows[order].tolist(), positions[order].tolist(), strict=True):
            if self._merges_duplicates:
                if (prompt := block[row].ids[: position + 1]) in known_prompts:
                    continue
                known_prompts.add(prompt)
                eligible_rows = np.flatnonzero(priorities[:, position]).tolist()
                row = next(index for index in eligible_rows if block[index].ids[: position + 1] == prompt)
            token = ScannedToken(block[row], position, tuple(activations[row, : position + 1].tolist()))
            new_entries.append((priorities[row, position], token))
            if len(new_entries) == self._k:
                break
        self._entries = sorted([*self._entries, *new_entries], key=lambda entry: -entry[0])[: self._k]


class _CorpusScanner:
    """The running state of a scan. Its size is independent of the number of blocks, and equal in all processes."""

    def __init__(self, reader: ComponentReader, k: int, seed: int) -> None:
        self.reader = reader
        self.hits = _TopTokens(k, merges_duplicates=True)
        self.controls = _TopTokens(k, merges_duplicates=False)
        self.token_count = 0  # the number of candidate tokens scanned
        self._k = k
        self._generator = np.random.default_rng(seed)
        self._vector_sum = torch.zeros((), dtype=torch.float64)
        self._vector_count = 0

    def scan_block(self, block: Sequence[TextWindow]) -> None:
        """Run the windows of `block`, and update the top-activating tokens, the control tokens and the mean."""
        activations, vector_sums = self._record_activations([window.ids for window in block])
        if not np.isfinite(activations[:, 1:]).all():
            raise ValueError(f'{self.reader.component} is not finite on this text. Load the model in dtype="float32".')
        self._vector_sum = self._vector_sum + vector_sums.sum(0)
        self._vector_count += sum(len(window.ids) - 1 for window in block)

        positions = np.arange(activations.shape[1])
        stops = np.array([len(window.ids) - (window.next_id is None) for window in block])
        is_eligible = (positions > 0) & (positions < stops[:, None])
        eligible_count = int(is_eligible.sum())
        self.token_count += eligible_count
        mantissas, exponents = np.frexp(np.where(is_eligible, np.abs(activations), 0))
        magnitudes = np.ldexp(np.rint(mantissas * 2**RANKING_BITS), exponents - RANKING_BITS)
        self.hits.add_block(block, magnitudes, activations)
        # The tokens with the highest random priorities are a uniform sample without replacement.
        random_priorities = np.zeros_like(activations)
        random_priorities[is_eligible] = 1 - self._generator.random(eligible_count)
        self.controls.add_block(block, random_priorities, activations)

    def compute_mean(self) -> Float[Tensor, " d"]:
        """Return the component's mean over all tokens except the first of each window."""
        return self._vector_sum / self._vector_count

    def check_hit_count(self) -> None:
        """Raise ValueError if no token has a non-zero activation, and warn if fewer than `k` were found."""
        component = self.reader.component
        if not self.token_count:
            raise ValueError("No token of text has both a previous and a next token. Pass longer documents.")
        if not (hit_count := len(self.hits.tokens)):
            raise ValueError(
                f"{component} is zero at all {self.token_count:,} scanned tokens. Pass more or other text."
            )
        if hit_count < self._k:
            emit_warning(f"k is {self._k}, but {component} is nonzero at only {hit_count} distinct tokens of the text.")

    def _record_activations(
        self, sequences: Sequence[Sequence[int]]
    ) -> tuple[Float[np.ndarray, "window pos"], Float[Tensor, "window d"]]:
        """Return the zero-padded scalar activations, and each sequence's sum of vectors after its first token."""
        reader = self.reader
        max_length = max(map(len, sequences))

        def scan_chunk(chunk: list[int]) -> Tensor:
            rows = []

            def record_rows(activation: Tensor, tokens: PackedIndex) -> Tensor:
                scalars = tokens.pad(reader.compute_scalars(activation))
                vector_sums = tokens.pad(reader.select_vectors(activation))[:, 1:].sum(1)
                rows.append(torch.cat([F.pad(scalars, (0, max_length - scalars.shape[1])), vector_sums], 1))
                return activation

            hooks = {reader.hook_site: [record_rows]}
            reader.runner.run_to_hook_site(reader.hook_site, [sequences[index] for index in chunk], hooks)
            return rows[0]

        rows = reader.runner.map_sequences(
            sequences, scan_chunk, None, reader.component, hook_sites=[reader.hook_site]
        ).double()
        return rows[:, :max_length].numpy(), rows[:, max_length:]


def _parse_scanned_component(name: Any) -> Component:
    """Parse `name`, and raise ValueError unless it is one head, neuron or feature with no position."""
    components = parse_components(name, SCANNED_SITES, "scanned")
    if len(components) != 1:
        raise ValueError(f"component has {len(components)} names, but a scan takes one. Call scan_text for each.")
    if components[0].position is not None:
        raise ValueError(
            f"{components[0]} has a position, but a scan covers all tokens. Pass {components[0].at(None)}."
        )
    return components[0]


def _build_reader(model: Any, block: Iterable[TextWindow], component: Component, dictionaries: Any) -> ComponentReader:
    """Validate `model` on the windows of `block`, and return a reader of `component`."""
    runner = SequenceRunner.from_model(model, (window.ids for window in block), dictionaries=dictionaries)
    return ComponentReader(runner, component)


def _get_corpus_name(text: Any) -> str:
    """Return the name of the file, directory or Hub dataset that `text` identifies, and otherwise `"text"`."""
    if isinstance(text, str) and text.startswith(DATASET_PREFIX):
        return text
    return Path(text).name if is_path(text) else "text"
