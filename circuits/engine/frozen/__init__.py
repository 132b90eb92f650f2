"""The frozen model: one prompt's forward pass with fixed attention patterns and norm scales, which is affine."""
