"""Renders results as Plotly figures."""
