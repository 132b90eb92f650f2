"""Small workloads that cover every kind of call, for tests on other devices, process counts and memory limits."""

import os
import sys
from unittest import mock

import numpy as np
import planted
import tiny
import torch

import circuits
from circuits import studies
from circuits.engine.execution.batch import PairBatch
from circuits.model_dimensions import ModelDimensions

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--standalone",
    "--local-addr=127.0.0.1",
]
IDS = torch.randint(3, tiny.VOCAB_SIZE, (24, 8), generator=torch.Generator().manual_seed(0))


def run_sweeps(model):
    dimensions = ModelDimensions.from_model(model)
    task = tiny.orient_pairs(model, tiny.build_task(7, answer_lengths=(1, 2)))
    summary = circuits.summarize(model, task)
    largest_gap_index = int((summary.clean - summary.corrupt).argmax())
    heads = circuits.patch(model, task)
    edges = circuits.attribute(model, task, steps=2, check=2)
    return {
        "heads": heads.per_prompt,
        "one pair": circuits.patch(model, task.select([largest_gap_index])).per_prompt,
        "mean": circuits.patch(model, task, "v", ablation="mean", by_position=["end"], without="1.1").per_prompt,
        "top": circuits.patch(model, task, "expert" if dimensions.n_experts else "neuron", top=2).values,
        "paths": circuits.patch_paths(model, task, "a1.h1<k>").per_prompt,
        "edges": edges.per_prompt,
        "circuit": circuits.evaluate(model, task, edges.top(40).index).to_frame().to_numpy(),
        "intervened": circuits.intervene(model, task, {"r1@word": lambda x, y: 2 * x - y, "m1": "zero"}).scores.numpy(),
        "lens": circuits.logit_lens(model, task).per_prompt,
        "direct": circuits.logit_attribution(model, tiny.build_task(3)).per_prompt,
        "tokens": circuits.top_tokens(model, task, "a1.h1").per_prompt,
        "attention": circuits.attention_between(model, task, "end", "span").per_prompt,
        "activations": circuits.activations(model, task).clean.numpy(),
    }


def run_searches(model):
    """Search for a head circuit. `model` must be the planted model."""
    circuit = circuits.find_circuit(model, planted.build_task(24))
    assert set(circuit.names) == planted.HEADS
    return {"search": circuit.faithfulness.circuit, "curve": circuit.evidence.curve.scores[:3]}


def run_studies(model):
    examples = [([3 + kind, *ids[:4]], ids[4], "ab"[kind]) for kind in (0, 1) for ids in IDS[kind::2].tolist()]
    maps = studies.vocabulary_maps(model, {"same": [(i, i) for i in range(3, 20)]})
    profile = studies.attention_profile(model, [("w3 w4", "w5 w6"), ("w7", "w8 w9 w3")], filler="w9", count=3)
    saliency = studies.saliency(model, tiny.build_questions(model), target="logit", max_tokens=2)
    return {
        "importance": studies.importance(model, examples, method="ablation").scores,
        "maps": np.hstack([maps.scores, maps.roles.scores]),
        "profile": profile.statistics[..., :-3],
        "saliency": saliency.runs[0].to_answer,
    }


def run_training(model):
    sparse = circuits.sparsify(
        model, IDS, steps=3, rank=2, batch_size=4, max_loss_increase=9, rehearse=tiny.build_task(8)
    )
    sparsity = circuits.sparsity(sparse, tokens=64, context=8)
    return {
        "sparse": np.array([check["loss_increase"] for check in sparse.sparse_card.history]),
        "sampled text": sparsity.losses,
    }


def run_all_workloads():
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    return run_sweeps(model) | run_searches(planted.build_model()) | run_studies(model) | run_training(model)


def assert_outputs_close(actual, expected, tolerance=1e-5):
    """Compare each array in `actual` with the array of that name in `expected`, which may hold more."""
    assert actual
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], atol=tolerance, rtol=tolerance, err_msg=name)


def record_local_pair_indices(model):
    """Return the indices of the pairs that this process runs in one sweep."""
    with mock.patch.object(PairBatch, "__init__", autospec=True, side_effect=PairBatch.__init__) as constructor:
        circuits.patch(model, tiny.build_task(6))
    return [index for call in constructor.call_args_list for index in call.args[2]]


def list_mismatch_rejections(model, rank):
    """Make calls whose arguments depend on `rank`, and return whether each error names that cause."""
    hooked_model = tiny.build_model()
    hooked_model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z * rank)
    rejections = []
    for call in (
        lambda: circuits.patch(model, tiny.build_task(6), layers=rank),
        lambda: circuits.patch(hooked_model, tiny.build_task(6)),
        lambda: circuits.patch(model, tiny.build_task(6, metric=lambda logits, _: logits[:, 0, 5 + rank])),
        lambda: circuits.sparsity(tiny.build_model(seed=rank), IDS),
    ):
        try:
            call()
        except ValueError as error:
            rejections.append("different models, prompts or settings" in str(error))
    return rejections


def save_process_outputs(output_directory):
    rank = int(os.environ["RANK"])
    model = tiny.build_model()
    with circuits.settings(distributed=False):
        undistributed_effects = circuits.patch(model, tiny.build_task(6, seed=rank)).values
    np.savez(
        f"{output_directory}/{rank}.npz",
        pair_indices=record_local_pair_indices(model),
        rejections=list_mismatch_rejections(model, rank),
        undistributed_effects=undistributed_effects,
        **run_training(tiny.attach_word_tokenizer(tiny.build_model("llama"))),
    )
