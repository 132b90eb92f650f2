"""`Comparison.shared` attributes a member to one model only if its effects differ significantly."""

from dataclasses import replace

import planted

import circuits
from circuits.models.bridges import build_bridge


def build_weighted_model(fraction):
    """Build a planted model in which heads 1.2 and 1.1 write `fraction` and `1 - fraction` of the answer."""
    hf_model = planted.build_huggingface_model(doubled=True)
    output_projection = hf_model.transformer.h[1].attn.c_proj.weight
    output_projection[20:30] *= 2 * fraction
    output_projection[10:20] *= 2 * (1 - fraction)
    return build_bridge(hf_model, f"fraction {fraction}")


def test_exclusive_member_requires_significant_effect_difference():
    models = {"a": build_weighted_model(0.7), "b": build_weighted_model(0.98)}
    comparison = circuits.compare(models, planted.build_task(24), method="patching", splits=2)
    assert comparison.shared()["a1.h1"] == "only a"
    assert comparison.shared()["a1.h2"] == "all"
    (panel,) = comparison.panels
    equal_effects_panel = replace(panel, effects=dict.fromkeys("ab", panel.effects["a"]))
    assert replace(comparison, panels=(equal_effects_panel,)).shared()["a1.h1"] == "no difference found"
    assert replace(comparison, panels=(replace(panel, effects={}),)).shared()["a1.h1"] == "not tested"


def test_member_below_circuit_threshold_is_labelled_stronger_not_exclusive():
    models = {"a": build_weighted_model(0.85), "b": build_weighted_model(0.915)}
    comparison = circuits.compare(models, planted.build_task(24), method="patching", splits=2)
    assert "a1.h1" not in comparison.panels[0].circuit("b")
    assert comparison.shared()["a1.h1"] == "stronger in a"
