"""Compare Gemma 4, attention/state-space hybrids and Falcon with the reference model."""

from functools import cache

import family_checks
import numpy as np
import pytest
import tiny
import torch
import transformers
from family_checks import TOLERANCES
from heterogeneous_models import COMMON_SIZES, HETEROGENEOUS_CONFIGS, build_heterogeneous_model
from reference_model import ReferenceModel, memoize_baseline_runs

import circuits
from circuits.model_dimensions import ModelDimensions
from circuits.models.bridges import build_bridge

pytestmark = pytest.mark.slow
TASK = tiny.build_task(2, lengths=(7, 9))
SUBMODULE_ALIASES = {
    "mamba": "linear_attn",
    "conv": "linear_attn",
    "feed_forward": "mlp",
    "shared_mlp": "mlp",
    "out_proj": "o_proj",
    "w2": "down_proj",
    "output_linear": "down_proj",
    "pre_ff_layernorm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "final_layernorm": "norm",
    "embedding_norm": "norm",
}
requires_transformer_lens_4 = pytest.mark.skipif(
    tiny.HAS_HOOKED_TRANSFORMER, reason="TransformerLens 3.9's bridge lacks this Falcon variant"
)


class SummedModules(torch.nn.Module):
    """Combines Granite's `routed_experts` and `shared_mlp` into the single MLP that `ReferenceModel` hooks."""

    def __init__(self, routed_experts, shared_mlp):
        super().__init__()
        self.routed = routed_experts
        self.shared = shared_mlp
        self.experts = routed_experts.experts

    def forward(self, x):
        return self.routed(x) + self.shared(x)


def build_reference_model(module):
    """Alias the submodules of `module` to the names that `ReferenceModel` expects, and return its reference model."""
    decoder = getattr(module.model, "language_model", module.model)
    for block in decoder.layers:
        if getattr(block, "has_experts", False):
            block.shared_mlp = SummedModules(block.block_sparse_moe, block.shared_mlp)
            block.has_experts = False
        if getattr(block, "enable_moe_block", False):
            vars(block.mlp)["experts"] = block.experts
    for parent in decoder.modules():
        children = parent.named_children()
        vars(parent).update({SUBMODULE_ALIASES[name]: child for name, child in children if name in SUBMODULE_ALIASES})
    return memoize_baseline_runs(ReferenceModel(module))


@cache
def build_test_case(family):
    """Return the tiny model of `family`, its reference model, and `TASK` oriented for it."""
    model = build_bridge(build_heterogeneous_model(family), family)
    return model, build_reference_model(build_heterogeneous_model(family)), tiny.orient_pairs(model, TASK)


def assert_each_layer_matches(model, reference, task, site, layers=None):
    """Compare the effect of head 1 at `site` with `reference`, in each of `layers`."""
    effects = circuits.patch(model, task, site, layers=layers)
    for member, actual in zip(effects.members, effects.per_prompt, strict=True):
        if member.index == 1:
            expected = family_checks.compute_reference_effects(reference, task, member, site)
            np.testing.assert_allclose(actual, expected, **TOLERANCES)
            assert np.abs(expected).max() > 1e-4


@pytest.mark.parametrize("family", [family for family in HETEROGENEOUS_CONFIGS if family != "nemotron-h"])
def test_fast_backend_path_and_sublayer_effects_match_reference(family):
    model, reference, task = build_test_case(family)
    mlp_site = "expert" if ModelDimensions.from_model(model).n_experts else "mlp"
    family_checks.assert_uses_fast_path(model, reference, task)
    family_checks.assert_path_effects_match(model, reference, task[:1])
    family_checks.assert_sweep_matches(model, reference, task[:1], "attn")
    family_checks.assert_sweep_matches(model, reference, task[:1], mlp_site)


@pytest.mark.parametrize("site", ["q", "k", "v"])
@pytest.mark.parametrize("family", ["gemma4-shared", "gemma4-dense"])
def test_gemma4_qkv_effects_match_reference_in_each_layer(family, site, backend):
    model, reference, task = build_test_case(family)
    is_restricted = backend == "hooks" and family == "gemma4-shared" and site != "q"
    assert_each_layer_matches(model, reference, task[:1], site, [0, 1] if is_restricted else None)
    if is_restricted:
        with pytest.raises(ValueError, match="Layer . shares its keys and values"):
            circuits.patch(model, task, site, layers=2)


def test_gemma4_neurons_residuals_and_links_match_reference_with_mixed_mlp_widths():
    model, reference, task = build_test_case("gemma4-shared")
    assert [ModelDimensions.from_model(model).count_components("neuron", layer) for layer in (3, 4)] == [20, 40]
    family_checks.assert_sweep_matches(model, reference, task, "neuron", layers=[3, 5])
    family_checks.assert_sweep_matches(model, reference, task, "resid")
    family_checks.assert_link_circuit_matches(model, reference, task)
    estimates = circuits.attribute(model, task, "neuron")
    assert len(estimates) == 160
    assert estimates.plot().to_json()


@pytest.mark.parametrize(("family", "cause"), [("gemma4-shared", "token embedding"), ("gemma4-dense", "layer_scalar")])
def test_gemma4_edges_and_logit_attribution_raise_descriptive_error(family, cause, backend):
    model, _, task = build_test_case(family)
    for function in (circuits.attribute, circuits.logit_attribution):
        with pytest.raises(ValueError, match=cause):
            function(model, task)


@pytest.mark.parametrize("family", ["granite-h", "lfm2"])
def test_hybrid_edges_neurons_and_hook_backend_match_reference(family):
    model, reference, task = build_test_case(family)
    family_checks.assert_edge_circuits_match(model, reference, task)
    family_checks.assert_neuron_effects_match(model, reference, task[:1])
    steering_edits = {"a0": lambda value, _: value + torch.linspace(-1, 1, 24)}
    expected = circuits.intervene(model, task, steering_edits).scores
    with circuits.settings(hooks=True):
        family_checks.assert_path_effects_match(model, reference, task[:1])
        np.testing.assert_allclose(circuits.intervene(model, task, steering_edits).scores, expected, **TOLERANCES)


def test_nemotron_h_supports_only_residual_patching():
    model = circuits.load_model(build_heterogeneous_model("nemotron-h"))
    for function in (circuits.patch, circuits.attribute, circuits.logit_attribution):
        with pytest.raises(ValueError, match="one opaque mixer"):
            function(model, TASK)
    assert circuits.patch(model, TASK, "resid")["r1"] == pytest.approx(1, abs=1e-3)


def convert_falcon_to_gpt_neox(falcon):
    """Return a GPT-NeoX model equivalent to `falcon`, whose attention `ReferenceModel` cannot hook.

    Each shared key and value head is repeated for every query head in its group.
    """
    config = transformers.GPTNeoXConfig(**COMMON_SIZES, num_hidden_layers=3, intermediate_size=37, rotary_pct=1.0)
    neox = transformers.GPTNeoXForCausalLM(config).eval()
    state_dict = {name: torch.zeros_like(weight) for name, weight in neox.state_dict().items()}
    decoder = falcon.transformer
    group_size = 4 // decoder.h[0].self_attention.num_kv_heads
    modules = {"embed_in": decoder.word_embeddings, "final_layer_norm": decoder.ln_f}
    for layer, block in enumerate(decoder.h):
        attention_norm, mlp_norm = (
            getattr(block, name, None) or block.input_layernorm for name in ("ln_attn", "ln_mlp")
        )
        modules[f"layers.{layer}.input_layernorm"] = attention_norm
        modules[f"layers.{layer}.post_attention_layernorm"] = mlp_norm
        modules[f"layers.{layer}.mlp"] = block.mlp
        modules[f"layers.{layer}.attention.dense"] = block.self_attention.dense
        grouped_weight = block.self_attention.query_key_value.weight.view(-1, group_size + 2, 6, 24)
        q, k, v = grouped_weight.split([group_size, 1, 1], 1)
        fused_weight = torch.stack([q, k.expand_as(q), v.expand_as(q)], 2)
        state_dict[f"gpt_neox.layers.{layer}.attention.query_key_value.weight"] = fused_weight.reshape(72, 24)
    for prefix, module in modules.items():
        state_dict |= module.state_dict(prefix=f"gpt_neox.{prefix}.")
    neox.load_state_dict(state_dict)
    neox.get_output_embeddings().load_state_dict(falcon.lm_head.state_dict())
    return neox


def build_falcon(**settings):
    config = transformers.FalconConfig(**COMMON_SIZES, **settings)
    return tiny.randomise_weights(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), 0)


@pytest.mark.parametrize(
    "settings",
    [{}, pytest.param({"new_decoder_architecture": True, "num_kv_heads": 2}, marks=requires_transformer_lens_4)],
)
def test_falcon_edges_and_neurons_match_reference(settings):
    falcon = build_falcon(num_hidden_layers=3, ffn_hidden_size=37, **settings)
    model = circuits.load_model(falcon)
    reference = ReferenceModel(convert_falcon_to_gpt_neox(falcon))
    task = tiny.orient_pairs(model, TASK)[:1]
    family_checks.assert_uses_fast_path(model, reference, task)
    family_checks.assert_edge_circuits_match(model, reference, task)
    family_checks.assert_neuron_effects_match(model, reference, task)


@requires_transformer_lens_4
def test_alibi_falcon_supports_edges_on_hook_backend():
    falcon = build_falcon(num_hidden_layers=2, alibi=True, parallel_attn=False, multi_query=False, bias=True)
    model = circuits.load_model(falcon)
    summary = circuits.summarize(model, TASK)
    result = circuits.evaluate(model, TASK, ModelDimensions.from_model(model).edges)
    np.testing.assert_allclose([result.circuit, result.empty], [summary.clean, summary.corrupt], **TOLERANCES)


def test_alibi_falcon_matches_default_attention_or_is_rejected(tmp_path):
    config = transformers.FalconConfig(**COMMON_SIZES, num_hidden_layers=2, alibi=True)
    module = tiny.randomise_weights(transformers.FalconForCausalLM(config), 0)
    module.save_pretrained(tmp_path)
    ids = torch.tensor([TASK[0].clean])
    try:
        actual = circuits.load_model(tmp_path)(ids)
    except ValueError as error:
        assert "ALiBi twice" in str(error)
    else:
        torch.testing.assert_close(actual, module(ids).logits, **TOLERANCES)
