"""The token mappings that each head implements, inferred from its weights (Elhelo and Geva, arXiv 2412.11965).

1. Compute each head's salient mappings and relation scores, with `head_mappings`.
2. Classify each head's salient mappings with the describer.
3. For each relation, ablate the heads that implement it on few-shot prompts, and compare with random sets of heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from random import Random
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..components import parse_member
from ..config.validation import check_flag
from ..engine import SequenceRunner, ValueMaps, check_free_memory, enforce_full_precision
from ..model_dimensions import ModelDimensions
from ..patching.roles import Roles, head_roles
from ..prompts.pairs import PromptPair
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from ..results.base import Result
from ..results.provenance import Provenance
from .audit import read_audit_file, write_audit_file
from .depth import DepthChart
from .head_mappings import compute_head_mappings, find_salient_tokens
from .mapping_classifier import Describer, Mappings, classify_mappings
from .masking import Masking, ablate_heads
from .relations import tokenize_relations
from .stratified_splits import get_dataset_name
lazy from ..plots.importance import plot_head_ablations

RELATION_THRESHOLD = 0.15  # the minimum score of a head that implements a relation
SHOT_COUNT = 3
MAX_VALIDATION_PROMPTS = 32  # per relation


@dataclass(frozen=True, repr=False, eq=False)
class VocabularyMaps(Result):
    """The input-to-output token mappings of each head's OV circuit, computed from the weights alone.

    They do not show whether the head ever attends to those input tokens.

    Attributes:
        mappings: By head, its salient source tokens, each with its top output tokens.
        descriptions: By head, the describer's name for the pattern of those mappings, or `""`.
        relations: The number of single-token pairs of each relation.
        scores: The fraction of each relation's pairs whose target is in the head's top 10 logits (top 1 for copying).
        suppression: The same fraction for the bottom logits.
        maskings: By relation, the ablation of the heads that implement it and of random sets of heads.
        roles: The result of `head_roles`.
        n_layers: The model's layer count.
        provenance: The settings and environment of the run.

    Example:
        >>> maps = circuits.studies.vocabulary_maps(text_model, {"copy": [(i, i) for i in range(3, 15)]}, check=False)
        >>> maps.relations, maps.scores.shape
        ({'copy': 12}, (12, 1))
    """

    mappings: dict[str, Mappings]
    descriptions: dict[str, str]
    relations: dict[str, int]
    scores: Float[np.ndarray, "head relation"]
    suppression: Float[np.ndarray, "head relation"]
    maskings: dict[str, Masking]
    roles: Roles
    n_layers: int
    provenance: Provenance
    TERMS = ("head", "interval")

    def salient(self, head: Any) -> pd.DataFrame:
        """Return the 30 source tokens that `head` amplifies most, each with its top 5 output tokens.

        Args:
            head: A head's name, such as `"a9.h6"`.

        Raises:
            ValueError: If the model has no such head.

        Example:
            >>> circuits.studies.vocabulary_maps(text_model, {}).salient("a1.h2").shape
            (30, 5)
        """
        name = str(parse_member(head))
        if name not in self.mappings:
            raise ValueError(f"The model has no {name}: its last head is {list(self.mappings)[-1]}.")
        sources, targets = zip(*self.mappings[name], strict=True)
        frame = pd.DataFrame(targets, pd.Index(sources, name="source"))
        return frame.rename(columns=lambda index: f"output {index + 1}")

    def categories(self, by: str = "description") -> dict[str, str]:
        """Return one label per head: its description, role or highest-scoring relation, as selected by `by`."""
        if by == "description":
            return {head: description or "none" for head, description in self.descriptions.items()}
        if by == "role":
            return self.roles.categories()
        if by != "relation":
            raise ValueError(f'by is {by!r}, but it must be "description", "role" or "relation".')
        names = ["none", *self.relations, *(f"suppresses {name}" for name in self.relations)]
        none_scores = np.full((len(self.scores), 1), RELATION_THRESHOLD - 1e-6)
        best_indices = np.hstack([none_scores, self.scores, self.suppression]).argmax(1)
        return {head: names[index] for head, index in zip(self.mappings, best_indices, strict=True)}

    def chart(self, by: str = "description") -> DepthChart:
        """Count the heads with each label of `categories(by)` in four bins of layers.

        Args:
            by: The source of a head's category: its `"description"`, its `"role"`, or its highest-scoring `"relation"`.

        Raises:
            ValueError: If `by` has another value.

        Example:
            >>> circuits.studies.vocabulary_maps(text_model, {}).chart("role").title
            'Heads by role'
        """
        categories = self.categories(by)
        return DepthChart(f"Heads by {by}", self.provenance.model, self.n_layers, categories, self.provenance.versions)

    def write_audit(self, path: str | PathLike[str]) -> None:
        """Write each head's mappings to `path`, with an empty column `pattern` for an annotator's yes or no.

        The file omits `descriptions`, so that the annotation is blind.

        Args:
            path: A new .csv or .tsv file.

        Raises:
            ValueError: If `path` exists or has another suffix.

        Example:
            >>> import pandas as pd
            >>> circuits.studies.vocabulary_maps(text_model, {}).write_audit("unannotated.csv")
            >>> list(pd.read_csv("unannotated.csv").columns)
            ['head', 'pattern', 'mappings']
        """
        write_audit_file(path, self.mappings)

    def read_audit(self, path: str | PathLike[str]) -> dict[str, str]:
        """Compare the annotations in the audit file at `path` with `descriptions`.

        Args:
            path: A file from `write_audit`, with yes or no in the column `pattern` for at least one head.

        Returns:
            For each annotated head, who reported a pattern: `"both"`, `"neither"`, only the annotator (`"missed"`),
            or only the describer (`"invented"`).

        Raises:
            ValueError: If no head is annotated, an annotation is invalid or duplicated, or the mappings differ.

        Example:
            >>> import pandas as pd
            >>> maps = circuits.studies.vocabulary_maps(text_model, {}, describer=lambda mappings: None)
            >>> pd.DataFrame({"head": ["a0.h1"], "pattern": ["yes"]}).to_csv("annotated.csv")
            >>> maps.read_audit("annotated.csv")
            {'a0.h1': 'missed'}
        """
        return read_audit_file(path, self.mappings, self.descriptions)

    def to_frame(self) -> pd.DataFrame:
        """Return each head's description, role, relation scores and suppression scores."""
        frame = pd.DataFrame(self.scores, pd.Index(list(self.mappings), name="component"), list(self.relations))
        frame[[f"suppresses {name}" for name in self.relations]] = self.suppression
        text_columns = {"description": list(self.descriptions.values()), "role": self.roles.to_frame()["role"]}
        return pd.concat([pd.DataFrame(text_columns, frame.index), frame], axis=1)

    def checks(self) -> pd.DataFrame:
        """Return summary statistics, with one row per relation.

        Returns:
            The counts of `pairs` and of implementing `heads`, and the `best` head with its `score`. If those heads
            were ablated, also the log-probability changes, in the same columns as `Importance.checks`.

        Example:
            >>> relations = {"copy": [(i, i) for i in range(3, 15)]}
            >>> list(circuits.studies.vocabulary_maps(text_model, relations, check=False).checks().columns)
            ['pairs', 'heads', 'best', 'score']
        """
        heads = list(self.mappings)
        rows = []
        for (name, pair_count), scores in zip(self.relations.items(), self.scores.T, strict=True):
            row = {
                "pairs": pair_count,
                "heads": int((scores >= RELATION_THRESHOLD).sum()),
                "best": heads[scores.argmax()] if scores.any() else "",
                "score": scores.max(),
            }
            if name in self.maskings:
                row |= self.maskings[name].compute_statistics(self.provenance.seed)
            rows.append(row)
        return pd.DataFrame(rows, pd.Index(list(self.relations), name="relation"))

    def to_preview_frame(self) -> pd.DataFrame:
        """Return `checks()`, or `to_frame()` if there are no relations."""
        return self.checks() if self.relations else self.to_frame()

    def plot(self) -> Figure:
        """Plot the heads' descriptions by depth."""
        return self.chart().plot()

    def figures(self) -> list[Figure]:
        """Return the depth charts by description, relation and role, and the figure of any ablations."""
        figures = [self.chart(by).plot() for by in ("description", "relation", "role")]
        if self.maskings:
            figures.append(plot_head_ablations(self.maskings, self.provenance, "each relation's heads"))
        return figures

    def findings(self) -> list[str]:
        """Return the counts of heads with a pattern and with a relation, followed by the provenance."""
        pattern_count = sum(map(bool, self.descriptions.values()))
        implementing_count = int((self.scores >= RELATION_THRESHOLD).any(1).sum())
        return [
            f"Of {len(self.mappings)} heads, {pattern_count} show a pattern in their salient mappings, and "
            f"{implementing_count} implement at least one of {len(self.relations)} relations.",
            f"{self.provenance}.",
        ]


@enforce_full_precision
def vocabulary_maps(
    model: Any, relations: Any = None, *, describer: Describer | None = None, check: bool = True, seed: int = 0
) -> VocabularyMaps:
    """Infer each head's token mappings from its OV weights, and score the head on each of `relations`.

    The weights show what a head would write if it attended to a token, and not that it attends to that token.

    Args:
        model: The model to analyze.
        relations: A file, a directory, a list of files, a table, or `{name: [(source, target), ...]}`. The default is
            twelve model-labelled relations. Only single-token pairs are used, and a relation needs 10 of them.
        describer: A function from `[(source, targets)]` to the name of their pattern, or None. The default applies
            spelling rules, which detect no semantic pattern.
        check: Whether to ablate each relation's heads on few-shot prompts, and compare with random sets of heads.
        seed: The seed of those prompts and sets, and of `head_roles`.

    Returns:
        A `VocabularyMaps`.

    Raises:
        ValueError: If `describer` is not callable, or `relations` is malformed or has too few single-token pairs.

    Example:
        >>> maps = circuits.studies.vocabulary_maps(text_model, {"next": [(i, i + 1) for i in range(3, 15)]})
        >>> list(maps.to_frame().columns)
        ['description', 'role', 'next', 'suppresses next']
    """
    dimensions = ModelDimensions.from_model(model)
    tokenizer = Tokenizer(model)
    describer = describer or partial(classify_mappings, is_text=getattr(model, "tokenizer", None) is not None)
    if not callable(describer):
        raise ValueError(f"describer is {describer!r}, but it must be a function from mappings to a name or None.")
    token_relations, notes = tokenize_relations(model, relations)
    check_flag("check", check)
    heads = dimensions.list_components("head")
    vocabulary = tokenizer.get_non_special_ids(model.cfg.d_vocab)
    pair_counts = {name: len(pairs) for name, pairs in token_relations.items()}
    total_pair_count = sum(pair_counts.values())
    check_free_memory(32 * len(heads) * total_pair_count, f"Scoring all heads on {total_pair_count:,} word pairs")

    runner = SequenceRunner.from_model(model, [vocabulary[: min(4, model.cfg.n_ctx)]], ["resid", "attn", "mlp"])
    value_maps = ValueMaps(runner)
    salient_ids = find_salient_tokens(runner, value_maps, vocabulary)
    output_ids, (scores, suppression) = compute_head_mappings(runner, value_maps, heads, salient_ids, token_relations)
    mappings: dict[str, Mappings] = {}
    for head, source_ids, target_ids in zip(heads, salient_ids.tolist(), output_ids.tolist(), strict=True):
        targets = [tuple(tokenizer.decode_tokens(token_ids)) for token_ids in target_ids]
        mappings[str(head)] = tuple(zip(tokenizer.decode_tokens(source_ids), targets, strict=True))
    descriptions = {head: _format_description(describer(head_mappings)) for head, head_mappings in mappings.items()}

    maskings = {}
    for (name, pairs), relation_scores in zip(token_relations.items(), scores.T, strict=True):
        ranking = np.argsort(-relation_scores, kind="stable")
        implementing_heads = [heads[index] for index in ranking if relation_scores[index] >= RELATION_THRESHOLD]
        if check and implementing_heads:
            task = _build_few_shot_task(model, name, pairs, seed)
            maskings[name] = ablate_heads(model, task, implementing_heads, seed)
    dataset_name = get_dataset_name(relations, "built-in relations (model-labelled)")
    provenance = Provenance.from_sequences(
        runner, dataset_name, [vocabulary[:1]], "weights", "relation score", seed, notes
    )
    return VocabularyMaps(
        mappings=mappings,
        descriptions=descriptions,
        relations=pair_counts,
        scores=scores,
        suppression=suppression,
        maskings=maskings,
        roles=head_roles(model, seed=seed),
        n_layers=dimensions.n_layers,
        provenance=replace(provenance, n_pairs=len(vocabulary), unit="tokens"),
    )


def _format_description(output: Any) -> str:
    """Convert a describer's `output`, which may be a name, a boolean or None, to a string."""
    return "a pattern" if output is True else str(output or "")


def _build_few_shot_task(model: Any, name: str, pairs: Sequence[tuple[int, int]], seed: int) -> Task:
    """Build a task from the token ids in `pairs`, with prompts such as ` cat: cats, dog: dogs, box: boxes, city:`."""
    rng = Random(seed)
    tokenizer = Tokenizer(model)
    has_tokenizer = getattr(model, "tokenizer", None) is not None
    colon, comma = (tokenizer.encode_answer("a", separator) if has_tokenizer else () for separator in ":,")
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    shot_count = min(SHOT_COUNT, (model.cfg.n_ctx - 2 - len(colon)) // (2 + len(colon) + len(comma)))
    prompt_pairs = []
    for source, target in rng.sample(pairs, min(MAX_VALIDATION_PROMPTS, len(pairs))):
        candidates = [pair for pair in pairs if source not in pair and target not in pair]
        token_ids = list(bos)
        for shot_source, shot_target in rng.sample(candidates, min(shot_count, len(candidates))):
            token_ids += [shot_source, *colon, shot_target, *comma]
        token_ids += [source, *colon]
        prompt_pairs.append(PromptPair(token_ids, token_ids, target))
    return Task(prompt_pairs, name=name, metric="logprob")
