"""Compares circuit sizes between models on one task, or between tasks on one model."""
