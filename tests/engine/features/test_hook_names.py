"""Tests that a dictionary receives the activation that its hook name denotes, against PyTorch hooks."""

import pytest
import tiny
import torch
from assertions import assert_close
from saelens_coders import build_sae, build_transcoder, compute_logit_differences, run_without_error

TOLERANCE = 3e-4
pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning:sae_lens"), pytest.mark.transformer_lens]


def run_with_spliced_module(hf_model, module_path, coder, at_input=False):
    """Return the logit differences with the output, or input, of a submodule replaced by its reconstruction."""

    def replace_output(_, __, output):
        return (coder(output[0]), *output[1:]) if isinstance(output, tuple) else coder(output)

    module = hf_model.get_submodule(module_path)
    if at_input:
        module.register_forward_pre_hook(lambda _, args: coder(args[0]))
    else:
        module.register_forward_hook(replace_output)
    return compute_logit_differences(lambda ids: hf_model(ids).logits)


@pytest.mark.parametrize(
    ("family", "host", "hook_name", "module_name"),
    [
        ("gemma2", "m1", "blocks.1.mlp.hook_out", "mlp"),
        ("gemma2", "a1", "blocks.1.attn.hook_out", "self_attn"),
        ("gemma2", "m1", "blocks.1.hook_mlp_out", "post_feedforward_layernorm"),
        ("gemma2", "r2", "model.layers.1", ""),
        ("gemma2", "a1", "model.layers.1.post_attention_layernorm", "post_attention_layernorm"),
        ("olmo2", "m1", "model.layers.1.mlp", "mlp"),
        ("granite", "a1", "blocks.1.attn.hook_out", "self_attn"),
    ],
)
def test_sae_reconstructs_named_module_output(get_model_and_reference, backend, family, host, hook_name, module_name):
    model, _ = get_model_and_reference(family)
    coder = build_sae(hook_name)
    module_path = f"model.layers.1.{module_name}".rstrip(".")
    expected = run_with_spliced_module(tiny.build_hugging_face_model(family), module_path, coder)
    assert_close(run_without_error(model, host, coder), expected, TOLERANCE)


def test_hook_z_sae_reconstructs_output_projection_input(get_model_and_reference, backend):
    model, _ = get_model_and_reference("gemma2")
    coder = build_sae("blocks.1.attn.hook_z", width=40)
    actual = run_without_error(model, "z1", coder)
    assert coder.hook_z_reshaping_mode
    coder.turn_off_forward_pass_hook_z_reshaping()
    hf_model = tiny.build_hugging_face_model("gemma2")
    expected = run_with_spliced_module(hf_model, "model.layers.1.self_attn.o_proj", coder, at_input=True)
    assert_close(actual, expected, TOLERANCE)


def test_resid_mid_sae_replaces_residual_stream(get_model_and_reference, backend):
    model, _ = get_model_and_reference("llama")
    hf_model = tiny.build_hugging_face_model("llama")
    coder = build_sae("blocks.1.hook_resid_mid")
    block_inputs = []

    def replace_attention_output(_, __, output):
        return coder(block_inputs[-1] + output[0]) - block_inputs[-1], output[1]

    block = hf_model.model.layers[1]
    block.register_forward_pre_hook(lambda _, args: block_inputs.append(args[0]))
    block.self_attn.register_forward_hook(replace_attention_output)
    expected = compute_logit_differences(lambda ids: hf_model(ids).logits)
    assert_close(run_without_error(model, "mid1", coder), expected, TOLERANCE)


@pytest.mark.parametrize("input_hook", ["mlp.hook_in", "hook_resid_mid", "ln2.hook_normalized"])
def test_transcoder_receives_named_input(get_model_and_reference, backend, input_hook):
    model, reference = get_model_and_reference()
    task = tiny.build_task(3)
    coder = build_transcoder(f"blocks.1.{input_hook}")

    def replace_mlp_output(site, layer, _):
        if (site, layer) != ("mlp", 1):
            return None
        resid_mid = reference.activations["mlp_in", 1]
        inputs = {
            "mlp.hook_in": reference.blocks[1].ln_2.forward(resid_mid),
            "hook_resid_mid": resid_mid,
            "ln2.hook_normalized": torch.nn.functional.layer_norm(resid_mid, (24,)),
        }
        return coder(inputs[input_hook]).detach()

    expected, _ = reference.compute_baselines(task, replace_mlp_output)
    assert_close(run_without_error(model, "m1", coder, task), expected, 2e-4)
