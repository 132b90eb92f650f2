"""Analyses attention heads: weight matrices, attention score decomposition and cross-model similarity."""
