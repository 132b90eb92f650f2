"""Binds sparse autoencoders and transcoders to a model's sites, and splices them into its forward pass."""
