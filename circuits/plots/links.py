"""Plots the largest link effects as arrows between the tokens of the prompt."""

from typing import Any

import plotly.graph_objects as go

from ..components import parse_member
from ..results.display import format_interval
from .flow_drawing import FlowRow, draw_flow, select_fitting_rows
from .theme import escape_text, format_token_labels
lazy from ..patching.effects import Effects

MAX_LINKS = 14
MIN_RELATIVE_EFFECT = 0.01  # as a fraction of the largest absolute effect


def plot_link_effects(effects: Effects, title: str, subtitle: str) -> go.Figure:
    """Plot the links of `effects` with the largest absolute effects, by layer from bottom to top."""
    frame = effects.top(MAX_LINKS)
    max_magnitude = frame["effect"].abs().max()
    frame = frame[frame["effect"].abs() >= MIN_RELATIVE_EFFECT * max_magnitude]
    links: list[Any] = list(map(parse_member, frame.index))
    indices = select_fitting_rows([{link.key, link.position} for link in links], MAX_LINKS)
    rows = []
    for index in sorted(indices, key=lambda index: links[index].sort_key):
        link = links[index]
        effect, low, high = frame.iloc[index][["effect", "low", "high"]]
        strength = (abs(effect) / (max_magnitude or 1)) ** 0.5
        hover_text = f"{escape_text(link)}<br>effect {effect:+.4f}<br>{format_interval(low, high, '+.4f')}"
        caption = f"{effect:+.2f}" if abs(effect) >= 0.01 else f"{effect:+.1g}"
        kind = "negative" if effect < 0 else "positive"
        rows.append(
            FlowRow([str(link.node)], link.position, link.key, caption.replace("-", "−"), strength, kind, hover_text)
        )
    labels = {}
    for name, label in effects.positions.items():
        token = "" if label == name else format_token_labels([label.removeprefix(f"{name} ")])[0].strip(" ")
        labels[name] = (token, name)
    labels |= {name: ("", name) for row in rows for name in (row.key, row.query) if name and name not in labels}
    scope = "largest" if indices == list(range(len(indices))) else "largest that fit"
    subtitle += f" Of {len(effects):,} links, the {len(rows)} {scope} are drawn."
    marks = {
        "Arrow": "one head's attention, from the key token to the query token, with its effect",
        "Box without an arrow": "attention of a token to itself",
        "Orange": "a negative effect",
    }
    if all(row.key != row.query for row in rows):
        del marks["Box without an arrow"]
    return draw_flow(rows, [], labels, title, subtitle, marks)
