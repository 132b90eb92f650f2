"""Evaluates circuits and searches for them: faithfulness, curves, rankings and pruning."""
