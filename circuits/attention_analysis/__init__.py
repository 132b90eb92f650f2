"""Explains why a head attends where it does: the terms of its score, its QK and OV tables, and its composition."""
