"""Provides `compute_head_tables`: one head's QK and OV circuits over a list of words."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
lazy from plotly.graph_objects import Figure

from ..config.validation import check_flag
from ..engine import SequenceRunner, WeightCircuits, enforce_full_precision
from ..prompts.tokenization import Tokenizer
from ..results.base import Result
from ..results.provenance import Provenance
from .arguments import parse_head
lazy from ..plots.head_weights import plot_head_tables

MAX_WORDS = 2000
ROTARY_NOTE = "The head has rotary positions, so its QK circuit is that of a query and a key at the same position."


@dataclass(frozen=True, repr=False, eq=False)
class HeadTables(Result):
    """One head's QK and OV circuits over given words, computed from the weights.

    Attributes:
        head: The head's name.
        words: The text of each token that the head attends to.
        targets: The text of each query token and output token.
        scores: The values of `qk`.
        logits: The values of `ov`.
        provenance: The model and settings of the call.

    Example:
        >>> circuits.compute_head_tables(text_model, "a1.h2", ["w3", "w4"], targets=["w5"]).qk.shape
        (1, 2)
    """

    head: str
    words: tuple[str, ...]
    targets: tuple[str, ...]
    scores: Float[np.ndarray, "query key"]
    logits: Float[np.ndarray, "key query"]
    provenance: Provenance
    TERMS: ClassVar = (
        "head",
        ("QK table", "The head's pre-softmax score from a query token to a key token, from the weights alone."),
        ("OV table", "The logit that the head adds to an output token if it attends to a source token."),
    )

    @property
    def qk(self) -> pd.DataFrame:
        """The pre-softmax score from each target (row) to each word (column). Compare entries within a row."""
        return pd.DataFrame(self.scores, pd.Index(self.targets, name="query"), pd.Index(self.words, name="key"))

    @property
    def ov(self) -> pd.DataFrame:
        """The logit that attending to each word (row) adds to each target (column), before the final norm's scale."""
        return pd.DataFrame(self.logits, pd.Index(self.words, name="source"), pd.Index(self.targets, name="output"))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per word and target, with the entries of both tables."""
        index = pd.MultiIndex.from_product([self.words, self.targets], names=["word", "target"])
        return pd.DataFrame({"qk": self.scores.T.flatten(), "ov": self.logits.flatten()}, index)

    def plot(self) -> Figure:
        """Plot both tables as heat maps."""
        return plot_head_tables(self)

    def findings(self) -> list[str]:
        sentence = f"QK and OV tables of {self.head}, over {len(self.words)} words and {len(self.targets)} targets."
        if len(self.words) == len(self.targets) > 1:
            qk_count, ov_count = (
                int((table.argmax(1) == np.arange(len(table))).sum()) for table in (self.scores, self.logits)
            )
            sentence += (
                f" A row's largest entry is on the diagonal in {qk_count} QK rows and {ov_count} OV rows. "
                "By chance, it would be in 1."
            )
        return [sentence, f"{self.provenance}."]


@enforce_full_precision
def compute_head_tables(
    model: Any,
    head: Any,
    words: Iterable[str | int],
    *,
    targets: Iterable[str | int] | None = None,
    key_through: Any = None,
    first_mlp: bool = True,
) -> HeadTables:
    """Compute which of `words` the head attends to from each target (QK), and which targets it then promotes (OV).

    The tables use each token's context-free representation, without biases or positions. They depend only on the
    weights. Use `explain_attention` to analyze the head on specific prompts.

    Args:
        model: A TransformerLens model.
        head: One head name.
        words: The tokens that are attended to: token ids, or single-token words. A word gets a leading space.
        targets: The query tokens of the QK table, and the output tokens of the OV table. The default is `words`.
        key_through: An earlier head. The key then reads that head's output on each word, as an induction head reads
            a previous-token head. The OV table is unchanged.
        first_mlp: Whether a token's representation after layer 0 is its embedding plus the first MLP's output on it.
            Otherwise it is the embedding alone.

    Returns:
        The data frames `.qk` and `.ov`.

    Raises:
        ValueError: If a word is not one token, a list is empty or has more than 2,000 entries, `key_through` does not
            precede `head`, or the model's attention weights cannot be read.

    Example:
        >>> tables = circuits.compute_head_tables(text_model, "a1.h2", ["w3", "w4", "w5"])
        >>> tables.ov.index.tolist()
        ['w3', 'w4', 'w5']
    """
    component = parse_head(model, head)
    check_flag("first_mlp", first_mlp)
    earlier_head = None if key_through is None else parse_head(model, key_through, "key_through")
    if earlier_head is not None and earlier_head.layer >= component.layer:
        raise ValueError(f"key_through is {earlier_head}, but it must be in an earlier layer than {component}.")
    word_ids = _encode_words(model, words, "words")
    target_ids = word_ids if targets is None else _encode_words(model, targets, "targets")
    runner = SequenceRunner.from_model(model, [word_ids[:1] * min(4, model.cfg.n_ctx)], ["resid", "attn", "mlp"])
    circuits = WeightCircuits(runner, component)
    scores, logits = circuits.compute_tables(word_ids, target_ids, earlier_head, first_mlp)
    provenance = Provenance.from_sequences(
        runner,
        "single tokens",
        [[token_id] for token_id in word_ids],
        "weights",
        "QK and OV tables",
        0,
        (ROTARY_NOTE,) if circuits.has_rotary else (),
        key_through=earlier_head and str(earlier_head),
        first_mlp=first_mlp,
    )
    word_texts, target_texts = (tuple(Tokenizer(model).decode_tokens(ids)) for ids in (word_ids, target_ids))
    return HeadTables(
        str(component), word_texts, target_texts, scores.numpy(), logits.numpy(), replace(provenance, unit="words")
    )


def _encode_words(model: Any, words: Any, parameter_name: str) -> list[int]:
    """Return the token id of each of `words`, or raise ValueError if one is not a single token of `model`."""
    if hasattr(words, "tolist"):
        words = words.tolist()
    if isinstance(words, str) or not isinstance(words, Iterable):
        raise ValueError(f'{parameter_name} is {words!r}, but it must be a list, such as ["Paris", "Rome"].')
    entries = list(islice(words, MAX_WORDS + 1))
    if not 0 < len(entries) <= MAX_WORDS:
        problem = "too long" if entries else "empty"
        raise ValueError(f"{parameter_name} is {problem}, but it must have from 1 to {MAX_WORDS:,} entries.")
    tokenizer = Tokenizer(model)
    token_ids: list[int] = []
    for word in entries:
        if isinstance(word, str):
            encoded = tokenizer.encode_answer("a", word)
            if len(encoded) != 1:
                raise ValueError(
                    f"{parameter_name} contains {word!r}, which has {len(encoded)} tokens "
                    f"({tokenizer.format_tokens(encoded)}). Remove it, or pass the id of one token."
                )
            token_ids += encoded
        elif isinstance(word, Integral) and not isinstance(word, bool) and 0 <= int(word) < model.cfg.d_vocab:
            token_ids.append(int(word))
        else:
            raise ValueError(
                f"{parameter_name} contains {word!r}, but each entry must be a word or a token id from 0 to "
                f"{model.cfg.d_vocab - 1}."
            )
    return token_ids
