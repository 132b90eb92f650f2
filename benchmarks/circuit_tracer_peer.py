"""circuit-tracer's side of attribution_graph.py. It needs a separate environment, and writes its graph to a file."""

import json
import sys
import time
from pathlib import Path

import torch
from circuit_tracer.attribution.attribute import attribute
from circuit_tracer.replacement_model.replacement_model_transformerlens import TransformerLensReplacementModel
from circuit_tracer.transcoder.cross_layer_transcoder import CrossLayerTranscoder
from circuit_tracer.transcoder.single_layer_transcoder import SingleLayerTranscoder, TranscoderSet
from safetensors.torch import load_file, save_file
from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained.weight_conversions import convert_gpt2_weights
from transformers import AutoTokenizer, GPT2LMHeadModel

HOOKS = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}


def build_transcoders(weights, is_cross_layer):
    layer_count, feature_count, d_model = weights["W_enc"].shape
    if is_cross_layer:
        transcoder = CrossLayerTranscoder(
            layer_count, feature_count, d_model, lazy_decoder=False, dtype=torch.float32, **HOOKS
        )
        transcoder.load_state_dict(weights)
        return transcoder
    transcoders = {}
    for layer in range(layer_count):
        transcoders[layer] = SingleLayerTranscoder(d_model, feature_count, torch.relu, layer, dtype=torch.float32)
        state = {name: weights[name][layer] for name in ("W_enc", "b_enc", "b_dec")}
        transcoders[layer].load_state_dict(state | {"W_dec": weights[f"W_dec.{layer}"][:, 0]})
    return TranscoderSet(transcoders, **HOOKS)


def build_model(model_name, transcoders):
    hf_model = GPT2LMHeadModel.from_pretrained(model_name)
    sizes = hf_model.config
    config = HookedTransformerConfig(
        n_layers=sizes.n_layer,
        d_model=sizes.n_embd,
        n_ctx=sizes.n_positions,
        d_head=sizes.n_embd // sizes.n_head,
        d_vocab=sizes.vocab_size,
        act_fn="gelu_new",
        init_weights=False,
    )
    model = TransformerLensReplacementModel.from_config(config, transcoders)
    model.tokenizer = AutoTokenizer.from_pretrained("gpt2")
    state = {
        name.replace(".mlp.", ".mlp.old_mlp.").replace("unembed.", "unembed.old_unembed."): weight
        for name, weight in convert_gpt2_weights(hf_model, config).items()
    }
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    return model


directory = Path(sys.argv[1])
request = json.loads((directory / "request.json").read_text())
model = build_model(
    request["model"], build_transcoders(load_file(directory / "transcoders.safetensors"), request["cross_layer"])
)
start, cpu_start = time.perf_counter(), time.process_time()
graph = attribute(
    request["token_ids"],
    model,
    attribution_targets=torch.tensor([request["target_id"]]),
    max_feature_nodes=request["max_nodes"],
    batch_size=request["batch_size"],
)
output = {
    "seconds": torch.tensor([time.perf_counter() - start, time.process_time() - cpu_start]),
    "features": graph.active_features.cpu()[graph.selected_features].contiguous(),
    "adjacency": graph.adjacency_matrix,
}
save_file(output, directory / "graph.safetensors")
