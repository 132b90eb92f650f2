"""The measurements of a scan at one token, and their rendering as a table row, a text excerpt and HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

EXCERPT_TOKEN_COUNT = 12  # the number of preceding context tokens in an excerpt
_ELLIPSIS = " … "
_CELL_STYLE = "text-align:left;white-space:pre-wrap;unicode-bidi:isolate"


@dataclass(frozen=True)
class AttentionSource:
    """The key token whose attention-weighted value has the largest norm in a head's output at one query position.

    Attributes:
        position: The key's index in the example's `token_ids`.
        token: The key's decoded token.
        is_bos: Whether the key is the BOS token at the start of the window.
        attention: The attention weight on the key.
        logit: The head's direct contribution to the logit of that token, minus the mean over the vocabulary.
        logprob_change: The log-probability of that token as the next token, ablated minus unablated, in nats.
        fractions: For each key, the norm of its term as a fraction of the sum of these norms.
    """

    position: int
    token: str
    is_bos: bool
    attention: float
    logit: float
    logprob_change: float
    fractions: tuple[float, ...]


@dataclass(frozen=True)
class ScanExample:
    """One token of a corpus, with the component's activation, output and ablation effect at it.

    Attributes:
        document: The index of the document in the corpus.
        offset: The index in that document of `token_ids[0]`. If BOS was prepended, it is decremented by 1.
        token_ids: The window up to the token, followed by the next token.
        token_texts: The text of each of `token_ids`. Their concatenation is the window's text.
        token: The decoded token.
        next_token: The decoded next token.
        activations: The scalar activation at each of `token_ids` except the last.
        loss: The unablated model's loss on the next token, in nats.
        loss_change: That loss with the component ablated at the token, minus `loss`.
        promoted: The tokens with the largest positive direct logit contributions, each with its contribution.
        suppressed: The tokens with the largest negative direct logit contributions.
        source: For a head, the key token with the largest contribution to its output.
    """

    document: int
    offset: int
    token_ids: tuple[int, ...]
    token_texts: tuple[str, ...]
    token: str
    next_token: str
    activations: tuple[float, ...]
    loss: float
    loss_change: float
    promoted: tuple[tuple[str, float], ...]
    suppressed: tuple[tuple[str, float], ...]
    source: AttentionSource | None = None

    @property
    def position(self) -> int:
        """The index of the token in `token_ids`."""
        return len(self.token_ids) - 2

    def to_row(self) -> dict[str, Any]:
        """Return the example as one row of `TextScan.examples`."""
        row: dict[str, Any] = {
            "document": self.document,
            "document_position": self.offset + self.position,
            "position": self.position,
            "token": self.token,
            "next_token": self.next_token,
            "activation": self.activations[-1],
            "promoted": self.promoted[0][0] if self.promoted else "",
            "suppressed": self.suppressed[0][0] if self.suppressed else "",
            "loss": self.loss,
            "loss_change": self.loss_change,
        }
        if self.source is not None:
            source_fields = ("position", "token", "attention", "logit", "logprob_change")
            row |= {f"source_{name}": getattr(self.source, name) for name in source_fields}
        return row | {"text": self.format_excerpt()}

    def compute_highlights(self, max_activation: float) -> list[float]:
        """Return a value from -1 to 1 for each of `token_ids`, which is 0 for the next token.

        For a head, the value is the key's entry in `source.fractions`. Otherwise it is the activation divided by
        `max_activation`, or 0 for the window's first token.
        """
        if self.source is not None:
            return [*self.source.fractions, 0]
        return [0, *(max(min(value / max_activation, 1), -1) for value in self.activations[1:]), 0]

    def format_excerpt(self) -> str:
        """Return the text around the token, which is enclosed in `[[` and `]]`, on one line."""
        texts = [*self.token_texts[:-2], f"[[{self.token_texts[-2]}]]", self.token_texts[-1]]
        excerpt = "".join(_ELLIPSIS if index is None else texts[index] for index in self._list_excerpt_indices())
        return excerpt.replace("\n", "↵").strip()

    def render_excerpt(self, max_activation: float) -> str:
        """Return the text around the token as HTML, with each token shaded by `compute_highlights`."""
        highlights = self.compute_highlights(max_activation)

        def render_token(index: int) -> str:
            color = "0,114,178" if highlights[index] > 0 else "213,94,0"
            styles = [f"background:rgba({color},{0.55 * abs(highlights[index]):.2f})"] * (abs(highlights[index]) > 0.01)
            styles += ["outline:1.5px solid;font-weight:bold;white-space:pre"] * (index == self.position)
            styles += ["opacity:0.6"] * (index > self.position)
            text = _escape_text(self.token_texts[index])
            return f'<span style="{";".join(styles)}">{text}</span>' if styles else text

        return "".join(_ELLIPSIS if index is None else render_token(index) for index in self._list_excerpt_indices())

    def _list_excerpt_indices(self) -> list[int | None]:
        """Return the indices of the trailing tokens and those around `source.position`, with None for each gap."""
        indices = set(range(max(self.position - EXCERPT_TOKEN_COUNT, 0), len(self.token_ids)))
        if self.source is not None:
            indices.update(range(max(self.source.position - 1, 0), self.source.position + 2))
        excerpt_indices: list[int | None] = []
        for index in sorted(indices):
            excerpt_indices += [None, index] if index and index - 1 not in indices else [index]
        return excerpt_indices


def render_examples(lines: Sequence[str], examples: Sequence[ScanExample], footer: str) -> str:
    """Render `lines`, a table of `examples` in descending order of activation, and `footer` as HTML for Jupyter."""
    max_activation = abs(examples[0].activations[-1])
    rows = []
    for example in examples:
        cells = {"text": example.render_excerpt(max_activation), "activation": f"{example.activations[-1]:.2f}"}
        if example.source is not None:
            cells["reads"] = _render_tokens([(example.source.token, example.source.attention)], ".2f")
        cells["promotes"] = _render_tokens(example.promoted, "+.1f")
        cells["suppresses"] = _render_tokens(example.suppressed, "+.1f")
        cells["loss change"] = f"{example.loss_change:+.3f}"
        rows.append(cells)
    header = "".join(f'<th style="text-align:left">{name}</th>' for name in ("", *rows[0]))
    body = "".join(
        f"<tr><th>{index}</th>{''.join(f'<td style="{_CELL_STYLE}">{cell}</td>' for cell in cells.values())}</tr>"
        for index, cells in enumerate(rows)
    )
    paragraphs = "".join(f"<p>{_escape_text(line)}</p>" for line in lines)
    table = f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{paragraphs}{table}<p>{_escape_text(footer)}</p></div>'


def _render_tokens(entries: Sequence[tuple[str, float]], number_format: str) -> str:
    """Render each token of `entries` with its value, on a separate line."""
    return "<br>".join(
        f'<span style="white-space:pre"><bdi>{_escape_text(token)}</bdi> <small>{value:{number_format}}</small></span>'
        for token, value in entries
    )


def _escape_text(text: str) -> str:
    """Escape HTML and newlines in `text`, and wrap each dollar sign in an element to disable math rendering."""
    return escape(text).replace("$", "<span>$</span>").replace("\n", "↵")
