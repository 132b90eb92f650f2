"""Defines tasks and their prompt pairs, tokenization, alignment, splits and file formats. No module runs a model."""
