"""Activation patching, path patching, attribution patching, interventions and read-outs."""
