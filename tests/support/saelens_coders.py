"""Builds random SAELens autoencoders and transcoders for the tiny models, and runs SAELens as their reference."""

import tiny
import torch
from sae_lens import (
    JumpReLUSAE,
    JumpReLUSAEConfig,
    SAETransformerBridge,
    SkipTranscoder,
    SkipTranscoderConfig,
    StandardSAE,
    StandardSAEConfig,
    TopKSAE,
    TopKSAEConfig,
    Transcoder,
    TranscoderConfig,
)
from sae_lens.saes.sae import SAEMetadata

import circuits

FEATURE_COUNT = 30
TASK = tiny.build_task(2)
_ARCHITECTURES = {
    "standard": (StandardSAE, StandardSAEConfig, {}),
    "top_k": (TopKSAE, TopKSAEConfig, {"k": 9}),
    "jump_relu": (JumpReLUSAE, JumpReLUSAEConfig, {}),
}


class CoordinateCoder:
    """A minimal dictionary for the planted model, whose features are the first 24 coordinates of the residual."""

    def encode(self, x):
        return x[:, :24]

    def decode(self, features):
        return torch.nn.functional.pad(features, (0, 16))


def build_sae(hook_name, width=24, architecture="standard", normalize_activations="none", **metadata):
    """Return a random autoencoder whose metadata holds `hook_name` and `metadata`."""
    coder_class, config_class, settings = _ARCHITECTURES[architecture]
    config = config_class(
        d_in=width,
        d_sae=FEATURE_COUNT,
        reshape_activations="hook_z" if hook_name.endswith("hook_z") else "none",
        normalize_activations=normalize_activations,
        metadata=SAEMetadata(hook_name=hook_name, **metadata),
        **settings,
    )
    return tiny.randomise_weights(coder_class(config), 1)


def build_transcoder(
    input_hook="blocks.1.mlp.hook_in", output_hook="blocks.1.hook_mlp_out", has_skip=False, **processing
):
    """Return a random transcoder whose metadata holds both hook names and the weight `processing` flags."""
    coder_class, config_class = (SkipTranscoder, SkipTranscoderConfig) if has_skip else (Transcoder, TranscoderConfig)
    metadata = SAEMetadata(hook_name=input_hook, hook_name_out=output_hook, model_from_pretrained_kwargs=processing)
    config = config_class(24, FEATURE_COUNT, d_out=24, apply_b_dec_to_input=False, metadata=metadata)
    return tiny.randomise_weights(coder_class(config), 1)


def list_dictionary_components(host):
    """Return the names of all features at `host`, and that of its reconstruction error."""
    return [*(f"{host}.f{index}" for index in range(FEATURE_COUNT)), f"{host}.error"]


@torch.no_grad()
def compute_logit_differences(run, task=TASK):
    """Return the logit difference of each clean prompt in `task`. `run(ids)` returns the logits."""
    logits = [run(torch.tensor([pair.clean]))[0, -1] for pair in task]
    return [float(row[pair.answer[0][0]] - row[pair.wrong[0][0]]) for row, pair in zip(logits, task, strict=True)]


def run_saelens(model, coder, task=TASK, **settings):
    """Return the logit differences with SAELens splicing `coder` into `model`, whose class this function changes."""
    model.__class__ = SAETransformerBridge
    vars(model).update(_acts_to_saes={}, _transcoder_output_hooks={})
    return compute_logit_differences(lambda ids: model.run_with_saes(ids, saes=[coder], **settings), task)


def run_without_error(model, host, coder, task=TASK):
    """Return the logit differences with the reconstruction error of `coder` at `host` ablated to zero."""
    return circuits.intervene(model, task, {f"{host}.error": "zero"}, dictionaries={host: coder}).scores
