"""Converts an intervention on a batch of pairs into forward passes, and runs them."""
