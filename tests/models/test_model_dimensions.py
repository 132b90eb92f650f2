"""Test `ModelDimensions`: equality, compatibility with saved results, and errors for missing components."""

from dataclasses import replace

import pytest
import tiny
from model_fixtures import build_two_layer_model

import circuits
from circuits import Component
from circuits.model_dimensions import ModelDimensions
from circuits.models.bridges import build_bridge

DENSE_DIMENSIONS = ModelDimensions(n_layers=2, n_heads=4, d_model=24, d_head=6, d_mlp=37, parallel=False)
OPTIONAL_FIELD_VALUES = {
    "linear_layers": (0,),
    "expert_layers": (1,),
    "n_experts": 5,
    "head_sizes": (6, 12),
    "mlp_widths": (37, 74),
    "has_layer_embeddings": True,
    "has_opaque_layers": True,
}


@pytest.mark.parametrize(("name", "value"), OPTIONAL_FIELD_VALUES.items())
def test_optional_field_affects_equality_compatibility_and_repr(name, value):
    modified = replace(DENSE_DIMENSIONS, **{name: value})
    assert modified != DENSE_DIMENSIONS
    assert not modified.is_compatible_with(DENSE_DIMENSIONS)
    assert f"{name}={value}" in repr(modified)
    assert name not in repr(DENSE_DIMENSIONS)


def test_compatibility_ignores_only_unrecorded_fields():
    stored = replace(DENSE_DIMENSIONS, unrecorded_fields=("expert_layers", "n_experts"))
    mixture = replace(DENSE_DIMENSIONS, expert_layers=(1,), n_experts=5)
    assert stored != mixture
    assert stored.is_compatible_with(mixture)
    assert mixture.is_compatible_with(stored)
    assert not stored.is_compatible_with(replace(mixture, linear_layers=(0,)))
    assert not stored.is_compatible_with(replace(mixture, n_heads=3))


def test_dictionary_sizes_affect_equality_but_not_compatibility():
    with_features = replace(DENSE_DIMENSIONS, features={Component("resid", 1): 16})
    assert len({with_features, DENSE_DIMENSIONS, replace(DENSE_DIMENSIONS)}) == 2
    assert with_features.is_compatible_with(DENSE_DIMENSIONS)


def test_source_model_and_effects_with_different_expert_count_are_rejected():
    model = tiny.build_model("mixtral")
    config = tiny.CONFIGS["mixtral"]()
    config.num_local_experts = 4
    other_model = build_bridge(tiny.randomise_weights(type(model.original_model)(config), 0), "four-experts")
    task = tiny.build_task(2)
    with pytest.raises(ValueError, match="n_experts=4.*n_experts=5"):
        circuits.patch(model, task, source=other_model)
    with pytest.raises(ValueError, match="n_experts=4.*n_experts=5"):
        circuits.explained_effect(model, task, circuits.patch(other_model, task), held_out=False)


@pytest.mark.parametrize("family", ["mixtral", "glm4_moe"])
def test_mixture_of_experts_rejects_neuron_site(family):
    model = build_bridge(build_two_layer_model(family), family)
    for function in (circuits.patch, circuits.activations):
        with pytest.raises(ValueError, match="mixture of experts"):
            function(model, tiny.build_task(3), "neuron")


def test_unbridged_model_is_rejected_with_class_name():
    with pytest.raises(ValueError, match="GPT2LMHeadModel.*load_model"):
        circuits.patch(tiny.build_hugging_face_model("gpt2"), tiny.build_task())
