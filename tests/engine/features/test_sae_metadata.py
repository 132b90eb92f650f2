"""Tests that the settings in SAELens metadata are applied or rejected, against SAELens."""

import pytest
import tiny
from assertions import assert_close
from saelens_coders import TASK, build_sae, build_transcoder, run_saelens, run_without_error

import circuits
lazy from circuits.models import weight_processing

TOLERANCE = 3e-4
CENTRED_WEIGHTS = {"center_writing_weights": True}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")


def build_processed_model(family):
    model = tiny.build_model(family)
    model.enable_compatibility_mode(disable_warnings=True)
    return model


@pytest.mark.parametrize("excluded_tokens", [True, [1, 7]])
def test_excluded_tokens_bypass_dictionary(backend, excluded_tokens):
    model = tiny.attach_word_tokenizer(tiny.build_model())
    task = circuits.Task([circuits.PromptPair([1, 5, 7, 9], [1, 6, 7, 9], [[3]], [[4]])])
    coder = build_sae("blocks.1.hook_resid_pre", exclude_special_tokens=excluded_tokens)
    actual = run_without_error(model, "r1", coder, task)
    features = circuits.activations(model, task, "feature", dictionaries={"r1": coder}).clean[0, 0]
    assert not features[0].any()
    assert features[1].any()
    assert_close(actual, run_saelens(model, coder, task, exclude_special_tokens=excluded_tokens), TOLERANCE)


@pytest.mark.parametrize("output_hook", ["blocks.1.hook_mlp_out", "blocks.1.mlp.hook_out"])
def test_reconstruction_includes_skip_connection(get_model_and_reference, backend, output_hook):
    model, _ = get_model_and_reference("gemma2")
    coder = build_transcoder(output_hook=output_hook, has_skip=True)
    actual = run_without_error(model, "m1", coder)
    assert_close(actual, run_saelens(tiny.build_model("gemma2"), coder), TOLERANCE)


@pytest.mark.transformer_lens
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_transcoder_receives_unfolded_input_in_compatibility_mode(family):
    model = build_processed_model(family)
    coder = build_transcoder(fold_ln=False)
    assert_close(run_without_error(model, "m1", coder), run_saelens(tiny.build_model(family), coder), TOLERANCE)
    weight_processing._unprocessed_norms.clear()  # simulates a bridge that TransformerLens created
    with pytest.raises(ValueError, match="trained without fold_ln"):
        run_without_error(model, "m1", coder)


@pytest.mark.transformer_lens
@pytest.mark.parametrize("host", ["z1", "m1"])
def test_dictionary_for_processed_weights_runs_on_unprocessed_model(get_model_and_reference, host):
    processing = dict.fromkeys(("fold_ln", "fold_value_biases", "center_writing_weights"), True)
    if host == "z1":
        coder = build_sae("blocks.1.attn.hook_z", model_from_pretrained_kwargs=processing)
    else:
        coder = build_transcoder(**processing)
    expected = run_saelens(build_processed_model("gpt2"), coder)
    for model in (get_model_and_reference()[0], build_processed_model("gpt2")):
        assert_close(run_without_error(model, host, coder), expected, TOLERANCE)


def test_centred_dictionary_receives_centred_residual(get_model_and_reference):
    model, reference = get_model_and_reference()
    coder = build_sae("blocks.1.hook_resid_pre", model_from_pretrained_kwargs=CENTRED_WEIGHTS)
    resid = reference.run_with_cache(TASK[0].clean)[1]["resid", 1]
    expected = coder.encode(resid - resid.mean(-1, keepdim=True)).detach()
    for dictionary in (coder, circuits.Dictionary(build_sae("blocks.1.hook_resid_pre"), centred=True)):
        actual = circuits.activations(model, TASK, "feature", dictionaries={"r1": dictionary}).clean[0, 0, : len(resid)]
        assert actual.dtype == expected.dtype
        assert_close(actual, expected, 2e-4)


def test_centring_is_ignored_under_rms_norm(get_model_and_reference):
    model, _ = get_model_and_reference("llama")
    coder = build_sae("blocks.1.hook_resid_pre", model_from_pretrained_kwargs=CENTRED_WEIGHTS)
    assert_close(run_without_error(model, "r1", coder), run_saelens(tiny.build_model("llama"), coder), TOLERANCE)


@pytest.mark.parametrize(
    ("host", "build_coder", "message"),
    [
        ("r1", lambda: build_sae("transformer.h.1"), "Use the key r2"),
        ("a1", lambda: build_sae("blocks.1.attn.hook_z"), "Use the key z1"),
        ("r0", lambda: build_sae("hook_embed"), "not a supported activation"),
        ("r1", lambda: build_sae("encoder.stage1"), "not a supported activation"),
        ("z1", lambda: build_sae("blocks.1.attn.hook_z", 6, hook_head_index=2), "head 2 of"),
        ("m1", lambda: build_transcoder(input_hook="blocks.0.mlp.hook_in"), "must read that MLP's input"),
    ],
)
def test_dictionary_for_different_activation_is_rejected(get_model_and_reference, host, build_coder, message):
    model, _ = get_model_and_reference()
    with pytest.raises(ValueError, match=message):
        run_without_error(model, host, build_coder())


@pytest.mark.transformer_lens
@pytest.mark.parametrize(
    ("host", "hook_name", "setting"),
    [("r1", "hook_resid_pre", "center_writing_weights"), ("z1", "attn.hook_z", "fold_value_biases")],
)
def test_irreversible_weight_processing_is_rejected(host, hook_name, setting):
    with pytest.raises(ValueError, match=f"trained without {setting}"):
        run_without_error(build_processed_model("gpt2"), host, build_sae(f"blocks.1.{hook_name}"))
