"""Explain one head's attention from one token to another on a single prompt, for both widgets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..attention_analysis.explain import explain_attention
from ..attention_analysis.explanation import AttentionExplanation, SideTerms, rank_writers
from ..config.validation import check_count
from ..prompts.task import Task
from ..prompts.tokenization import Tokenizer
from .synced_widget import format_error

NO_VERSUS = -1  # the value of `versus` that explains the score itself, instead of a difference of two scores
LISTED_TERM_COUNT = 5  # per side
VERSUS_OPTION_COUNT = 4


@dataclass(frozen=True)
class Link:
    """The attention of `head` from the token `query` to the token `key`. The indices include BOS.

    Attributes:
        versus: The token whose score is subtracted, `NO_VERSUS`, or None for the most attended token except `key`.
    """

    head: str
    query: int
    key: int
    versus: int | None


@dataclass(frozen=True)
class LinkExplanation:
    """The result of `explain_attention` for one link, and its JSON `view`.

    If the model or the link has no explanation, `result` is None and `view["error"]` is the reason.
    """

    view: dict[str, Any]
    result: AttentionExplanation | None = None

    def get_result(self) -> AttentionExplanation:
        """Return `result`. Raise a `ValueError` with the reason if it is None."""
        if self.result is None:
            raise ValueError(self.view["error"])
        return self.result


def explain_link(
    model: Any, token_ids: Sequence[int], link: Link, attention: Sequence[float], seed: int
) -> LinkExplanation:
    """Explain `link` on the prompt `token_ids`. `attention` is the head's attention from the query to each token."""
    if (last_index := max(link.key, link.versus or 0)) > link.query:
        error = f"Token {last_index} comes after the query, token {link.query}. Select an earlier key or versus."
        return LinkExplanation({"error": error})
    # Ties are resolved in favour of the nearest token, which is inside any sliding window.
    other_keys = [index for index in range(link.query, -1, -1) if index != link.key]
    options = sorted(other_keys, key=lambda index: -attention[index])[:VERSUS_OPTION_COUNT]
    versus = next(iter(options), NO_VERSUS) if link.versus is None else link.versus
    tokenizer = Tokenizer(model)
    bos_count = int(token_ids[0] == tokenizer.bos_id)
    query_name, key_name, versus_name = (
        "bos" if index < bos_count else index - bos_count for index in (link.query, link.key, versus)
    )
    task = Task.from_texts([list(token_ids)], answers=[0], name="one prompt")  # the answer is not read
    try:
        result = explain_attention(
            model, task, link.head, query_name, key_name, versus=None if versus == NO_VERSUS else versus_name, seed=seed
        )
    except ValueError as error:
        return LinkExplanation({"error": format_error(error)})
    view = vars(link) | {
        "versus": versus,
        "versus_options": list(dict.fromkeys([*options, versus, NO_VERSUS])),
        "score": result.score,
        "attention": float(result.attention_weights[0]),
        "sides": {"query": _build_side_view(result.query_side), "key": _build_side_view(result.key_side)},
        "notes": result.notes,
    }
    return LinkExplanation(view, result)


def check_token_index(name: str, index: Any) -> Any:
    """Return `index`, a value of the trait `name`. Raise `ValueError` unless it is None or a valid token index."""
    if index is None:
        return None
    check_count(name, index, NO_VERSUS if name == "versus" else 0)
    return int(index)


def _build_side_view(side: SideTerms) -> dict[str, Any]:
    """Return the largest terms of `side` with their measured ablation effects, and the controls' largest effect."""
    score_changes = side.score_changes[:, 0].tolist()
    measured = dict(zip(side.ablated_names, score_changes, strict=True))
    top_indices = rank_writers(side.terms)[:LISTED_TERM_COUNT]
    control_changes = np.abs(score_changes[side.leading_count :]).tolist()
    return {
        "terms": [[side.names[row], float(side.terms[row, 0]), measured.get(side.names[row])] for row in top_indices],
        "other": float(np.delete(side.terms, top_indices, 0).sum()),
        "control_count": len(control_changes),
        "max_control_change": max(control_changes, default=0.0),
    }
