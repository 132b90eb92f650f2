"""Tests the plot of link effects on the tokens."""

import html

import pytest

from circuits.components import parse_member


@pytest.mark.parametrize("token_count", [12, 60])
def test_top_link_effects_are_drawn_as_arrows_from_key_to_query_position(get_token_results, token_count):
    effects = get_token_results(token_count)["links"]
    figure = effects.plot()
    labels = dict(zip(figure.layout.xaxis.tickvals, figure.layout.xaxis.ticktext, strict=True))
    key_x_by_y = {trace.y[0]: trace.x[0] for trace in figure.data}
    boxes = {html.unescape(box.hovertext.split("<br>")[0]): box for box in figure.layout.annotations if box.hovertext}
    assert set(effects.top(10).index) <= boxes.keys()
    for name, box in boxes.items():
        link = parse_member(name)
        assert box.text == str(link.node)
        for position, x in ((link.position, box.x), (link.key, key_x_by_y.get(box.y, box.x))):
            token = html.escape(effects.positions[position].removeprefix(position).strip(), quote=False)
            assert labels[x] == f"<b>{token.replace('$', '&#36;') or ' '}</b><br>{position}"
