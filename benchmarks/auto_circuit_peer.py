"""auto-circuit's side of edges.py. It needs a separate environment, and prints one line of JSON."""

import json
import sys
from pathlib import Path

import torch
from auto_circuit.data import load_datasets_from_json
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune import run_circuits
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import PatchType
from auto_circuit.utils.graph_utils import patchable_model
from timing import time_call

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
model = load_tl_model("gpt2", device)
loader, _ = load_datasets_from_json(
    model, Path(sys.argv[1]), device, batch_size=16, train_test_size=(16, 0), tail_divergence=True, shuffle=False
)
model = patchable_model(model, True, "last_seq", separate_qkv=True, kv_caches=(loader.kv_cache,), device=device)


def attribute_edges(**settings):
    return mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", **settings)


def time_scoring(circuit_count):
    return time_call(lambda: run_circuits(model, loader, [100] * circuit_count, scores, PatchType.TREE_PATCH))[0]


one_step_seconds, scores = time_call(lambda: attribute_edges(mask_val=0.0), 2)
# auto-circuit runs one more step than `integrated_grad_samples`.
five_step_seconds, _ = time_call(lambda: attribute_edges(integrated_grad_samples=4), 1)
# Each further circuit reuses the corrupt run, so the difference is the cost once that is cached.
print(json.dumps([one_step_seconds, five_step_seconds, (time_scoring(3) - time_scoring(1)) / 2]))
