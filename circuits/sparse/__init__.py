"""Adds attention gates to a model, trains it for sparsity, measures its density, and saves it."""
