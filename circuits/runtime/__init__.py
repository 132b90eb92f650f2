"""Provides device transfers, CUDA graphs, multi-process collectives and checkpoints, independently of any model."""
