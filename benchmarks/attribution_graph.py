"""Measure an attribution graph's time and memory on GPT-2, and compare its edges and time with circuit-tracer's.

python benchmarks/attribution_graph.py
python benchmarks/attribution_graph.py --ioi --max-nodes 256
python -m venv .venv-tracer
.venv-tracer/bin/pip install circuit-tracer "transformer-lens==2.18.*"
python benchmarks/attribution_graph.py --peer .venv-tracer/bin/python [--cross-layer] [--tiny]
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from timing import print_hardware, print_header, print_row, synchronize

import circuits
from circuits import tasks

PROMPT = "When Mary and John went to the old store, John gave a drink to"  # 16 tokens with BOS
TARGET = " Mary"
NAME_MOVERS = ["a9.h6", "a9.h9", "a10.h0"]  # from Wang et al. (2022)
ACTIVE_FEATURES = 32  # per token and layer


class LayerTranscoder:
    """One layer of the random transcoders."""

    def __init__(self, weights, layer):
        self.W_enc, self.b_enc, self.b_dec = (weights[name][layer] for name in ("W_enc", "b_enc", "b_dec"))
        self.W_dec = weights[f"W_dec.{layer}"][:, 0]

    def encode(self, x):
        return (x @ self.W_enc.T + self.b_enc).relu()

    def decode(self, features):
        return features @ self.W_dec + self.b_dec


def time_graph(model, **settings):
    """Return the graph of `PROMPT`, and the wall-clock and CPU seconds of the call."""
    start, cpu_start = time.perf_counter(), time.process_time()
    with circuits.settings(progress=False):
        graph = circuits.explain_prediction(model, PROMPT, TARGET, **settings)
    synchronize()
    return graph, np.array([time.perf_counter() - start, time.process_time() - cpu_start])


def measure_neuron_graph():
    graph, seconds = time_graph(circuits.load_model("gpt2", device="cpu"))
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_header("Tokens", "Nodes", "Edges", "Time (s)", "CPU time (s)", "Peak memory of the process (GB)")
    print_row(len(graph.tokens), len(graph.nodes), len(graph.edges), *seconds.round(1), f"{peak_gigabytes:.2f}")
    print(f"\nLeading heads: {', '.join(graph.head_shares.index[:6])}")


def rank_name_movers(max_nodes):
    """Print the ranks and the total share of `NAME_MOVERS` among the head shares of eight IOI prompts."""
    model = circuits.load_model("gpt2")
    print_header("Prompt", *NAME_MOVERS, "Their share", "Leading heads")
    for pair in tasks.ioi(model, 8):
        with circuits.settings(progress=False):
            shares = circuits.explain_prediction(model, pair.clean, pair.answer, max_nodes=max_nodes).head_shares
        ranks = shares.index.get_indexer(NAME_MOVERS) + 1
        print_row(pair.clean, *ranks, f"{shares[NAME_MOVERS].sum():.2f}", " ".join(shares.index[:6]))


@torch.no_grad()
def sample_transcoders(model, feature_count, is_cross_layer):
    """Return random ReLU transcoders in circuit-tracer's layout, with `ACTIVE_FEATURES` per token of `PROMPT`."""
    layer_count, d_model = model.cfg.n_layers, model.cfg.d_model
    _, cache = model.run_with_cache(PROMPT)
    inputs = torch.cat([cache[f"blocks.{layer}.mlp.hook_in"][:, 1:] for layer in range(layer_count)])
    encoders = torch.randn(layer_count, feature_count, d_model) / d_model**0.5
    top_values = (inputs @ encoders.mT).flatten(1).topk(ACTIVE_FEATURES * inputs.shape[1] + 1).values
    weights = {
        "W_enc": encoders,
        "b_enc": -top_values[:, -2:].mean(1, keepdim=True).repeat(1, feature_count),
        "b_dec": 0.1 * torch.randn(layer_count, d_model),
    }
    for layer in range(layer_count):
        output_count = layer_count - layer if is_cross_layer else 1
        weights[f"W_dec.{layer}"] = 0.3 * torch.randn(feature_count, output_count, d_model)
    return weights


def save_tiny_model(directory):
    config = transformers.GPT2Config(n_layer=3, n_head=4, n_embd=32, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    for weight in model.parameters():
        weight += 0.25 * torch.randn_like(weight)
    model.save_pretrained(directory)
    return str(directory)


def compare_edges(graph, peer_graph):
    """Return the number of shared features, and both libraries' weights of all edges among the shared nodes."""
    positions, layer_count = range(len(graph.tokens)), graph.nodes.loc["logit", "layer"]
    features = peer_graph["features"].tolist()
    names = [graph.format_node_name("feature", layer, unit, position) for layer, position, unit in features]
    names += [graph.format_node_name("error", layer, 0, index) for layer in range(layer_count) for index in positions]
    names += [*(graph.format_node_name("input", 0, 0, index) for index in positions), "logit"]
    indices = graph.nodes.index.get_indexer(names)
    is_shared = indices >= 0
    ours = graph.to_matrix().toarray()[np.ix_(indices[is_shared], indices[is_shared])]
    return is_shared[: len(features)].sum(), ours, peer_graph["adjacency"].numpy()[np.ix_(is_shared, is_shared)]


def compare_with_peer(arguments, directory):
    torch.manual_seed(0)
    model_name = save_tiny_model(directory / "model") if arguments.tiny else "gpt2"
    model = circuits.load_model(model_name, tokenizer="gpt2", device="cpu")
    weights = sample_transcoders(model, 256 if arguments.tiny else 2048, arguments.cross_layer)
    layers = range(model.cfg.n_layers)
    if arguments.cross_layer:
        decoders = [weights[f"W_dec.{layer}"] for layer in layers]
        dictionaries = circuits.CrossLayerTranscoder(
            weights["W_enc"], weights["b_enc"], decoders, weights["b_dec"], reads="mlp_in"
        )
    else:
        dictionaries = {f"m{layer}": circuits.Dictionary(LayerTranscoder(weights, layer), "mlp_in") for layer in layers}
    # circuit-tracer keeps all edges among its nodes, so the edge limit is lifted.
    graph, seconds = time_graph(model, dictionaries=dictionaries, max_nodes=arguments.max_nodes, max_edges=10**9)

    request = vars(arguments) | {"model": model_name, "token_ids": graph.token_ids, "target_id": graph.target_id}
    (directory / "request.json").write_text(json.dumps(request))
    save_file(weights, directory / "transcoders.safetensors")
    subprocess.run([arguments.peer, Path(__file__).with_name("circuit_tracer_peer.py"), directory], check=True)
    peer_graph = load_file(directory / "graph.safetensors")
    shared_count, ours, theirs = compare_edges(graph, peer_graph)
    print(
        f"Of {graph.active_unit_count:,} active features, we expand {(graph.nodes['kind'] == 'feature').sum():,} and "
        f"circuit-tracer {len(peer_graph['features']):,}, of which {shared_count:,} are shared. Over "
        f"{np.count_nonzero(theirs):,} edges with weights of up to {abs(theirs).max():.3g}, the largest difference is "
        f"{abs(ours - theirs).max():.1e}.\n"
    )
    print_header("Clock", "Ours (s)", f"circuit-tracer, batch size {arguments.batch_size} (s)", "Ratio")
    for label, our_seconds, peer_seconds in zip(("Wall", "CPU"), seconds, peer_graph["seconds"].tolist(), strict=True):
        print_row(label, f"{our_seconds:.2f}", f"{peer_seconds:.2f}", f"{peer_seconds / our_seconds:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", help="a Python interpreter that has circuit-tracer")
    parser.add_argument("--cross-layer", action="store_true", help="use a cross-layer transcoder")
    parser.add_argument("--ioi", action="store_true", help="rank the name movers on IOI prompts")
    parser.add_argument("--tiny", action="store_true", help="use a small random model in place of GPT-2")
    parser.add_argument("--max-nodes", type=int, default=1024, help="the number of features to expand")
    parser.add_argument("--batch-size", type=int, default=64, help="circuit-tracer's batch size")
    arguments = parser.parse_args()
    print_hardware()
    if arguments.ioi:
        rank_name_movers(arguments.max_nodes)
        return
    if arguments.peer is None:
        measure_neuron_graph()
        return
    with tempfile.TemporaryDirectory() as directory:
        compare_with_peer(arguments, Path(directory))


if __name__ == "__main__":
    main()
