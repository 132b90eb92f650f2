"""Exports a plotly figure through matplotlib, laid out for a printed width. It needs no browser.

1. `panels` splits the figure into subplots.
2. `traces` draws the data of each subplot, which determines its axis limits.
3. `ticks` selects the tick labels, and `page` arranges the subplots with margins for the measured text.
4. `annotations` places each remaining label where it overlaps no other, and `legend` adds the legend and color bars.
"""
