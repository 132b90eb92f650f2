"""Decomposes the residual stream into edges, for edge patching and edge attribution within one forward pass."""
