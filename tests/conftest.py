import os
import signal
from functools import cache
from pathlib import Path

import hypothesis
import planted
import pytest
import tiny
import torch
import workloads
from reference_model import ReferenceModel

import circuits
from circuits import config, studies
from circuits.models import fingerprint

# The shape checks wrap every function. Without these entries, the wrappers would count as user code.
config._INTERNAL_PACKAGES += ("shape_checks",)
fingerprint.LIBRARY_PACKAGES += ("shape_checks",)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")
# A process that a shell starts in the background ignores SIGINT, which the tests of interrupts send.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpt2", "pretrained"} & set(item.fixturenames):
            item.add_marker(pytest.mark.pretrained)


@pytest.fixture(scope="session")
def gpt2(pretrained):
    return pretrained("gpt2")


@pytest.fixture(scope="session")
def get_model_and_reference():
    """Return a function that builds a family's tiny model and reference model once. Tests must not modify them."""
    return cache(
        lambda family="gpt2": (tiny.build_model(family), ReferenceModel(tiny.build_hugging_face_model(family)))
    )


@pytest.fixture(params=["fast", "hooks"])
def backend(request):
    with circuits.settings(hooks=request.param == "hooks"):
        yield request.param


@pytest.fixture(scope="session")
def public_data():
    directory = os.environ.get("CIRCUITS_PUBLIC_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("CIRCUITS_PUBLIC_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def workload_outputs():
    """The outputs of every workload in one CPU process, with default settings."""
    return workloads.run_all_workloads()


@pytest.fixture(scope="session")
def results():
    """One instance of each result type, computed on tiny models."""
    model = planted.build_model()
    task = planted.build_task(24)
    task_with_positions = task.replace(
        pairs=[circuits.PromptPair(p.clean, p.corrupt, p.answer, p.wrong, positions={"first": 0}) for p in task]
    )
    heads = circuits.patch(model, task)
    edges = circuits.attribute(model, task, check=2)
    sparse = circuits.add_gates(model, gate="weight", bias=1.0)
    text_model = tiny.attach_word_tokenizer(tiny.build_model())
    maps = studies.vocabulary_maps(text_model, {"next": [(i, i + 1) for i in range(3, 15)]})
    graph = circuits.explain_prediction(text_model, "w3 w4 w5 w6", max_nodes=48)
    return {
        "attribution_graph": graph,
        "graph_verification": graph.verify(),
        "importance": studies.importance(model, planted.build_examples(32, 2), method="ablation"),
        "vocabulary_maps": maps,
        "roles": maps.roles,
        "depth": maps.chart("role"),
        "attention_profile": studies.attention_profile(text_model, ("w3", "w4 w5"), filler="w9", count=2),
        "saliency": studies.saliency(text_model, tiny.build_questions(text_model), max_tokens=2),
        "summary": circuits.summarize(model, task),
        "activations": circuits.activations(model, task[:2]),
        "heads": heads,
        "means": (means := circuits.compute_means(model, task)),
        "unpaired_heads": circuits.patch(model, circuits.Task.from_texts([p.clean for p in task]), ablation=means),
        "by_position": circuits.patch(model, task_with_positions, "mlp", by_position=True),
        "paths": circuits.patch_paths(model, task, "logits", senders=[["0.1", "1.2"], "m0"]),
        "edges": edges,
        "faithfulness": circuits.evaluate(model, task, planted.HEADS),
        "curve": circuits.explained_effect(model, task, heads),
        "typed_circuit": circuits.Circuit(["0.1@end", "m0"], level="node"),
        "head_circuit": circuits.find_circuit(model, task.replace(published={"mover": ["0.1"]}), method="gradient"),
        "edge_circuit": circuits.find_circuit(model, task, "edge", method="gradient"),
        "trace": circuits.trace_paths(model, task),
        "mib": circuits.mib_scores(model, task, edges),
        "patterns": circuits.attention_patterns(model, task, ["0.1"]),
        "sparsity": circuits.sparsity(sparse, torch.tensor([[1, 2, 3, 4]])),
        "comparison": circuits.compare({"dense": model, "sparse": sparse}, task, splits=2),
        "paper_comparison": circuits.compare({"dense": model, "sparse": sparse}, task, method="patching"),
        "intervened": circuits.intervene(model, task, {"a0.h1": "corrupt"}),
        "generated": circuits.generate_text(text_model, ["w3 w4", "w5"], [{"m0": "zero"}, {"a1.h2": "zero"}]),
        "steered": circuits.intervene(
            model, task, {scale: {"a0.h1": lambda x, _, scale=scale: scale * x} for scale in (0, 0.5, 1)}
        ),
        "logit_lens": circuits.logit_lens(model, task),
        "logit_attribution": circuits.logit_attribution(model, task),
        "attention_between": circuits.attention_between(model, task, "end", 0),
        "top_tokens": circuits.top_tokens(model, task, "a1.h2"),
        "attention_explanation": circuits.explain_attention(model, task, "a1.h2", "end", 0, versus=1, check=1),
        "head_tables": circuits.compute_head_tables(text_model, "a1.h2", ["w3", "w4"]),
        "composition": circuits.compute_composition(model, "a1.h2"),
        "head_comparison": circuits.compare_heads({"dense": model, "sparse": sparse}, task),
        "scan": circuits.scan_text(text_model, ["w3 w4 w5 w6", "w7 w8 w9 w3 w4"], "a1.h2", k=3),
        "links": circuits.attribute(model, task, "link"),
        "neurons": circuits.attribute(model, task, "neuron"),
        "completeness": circuits.completeness(model, task, planted.HEADS, subsets=2),
        "flow": circuits.find_circuit(model, task, by_position=True, method="gradient").labelled({"0.1": "mover"}),
        "link_comparison": circuits.compare({"dense": model, "sparse": sparse}, task[:8], level="link"),
        "shuffled": circuits.shuffled_search(model, task, method="gradient"),
        "ranking": circuits.learn_ranking(model, task),
        "error_circuit": circuits.find_circuit(model, task, method="gradient", max_error=0.1),
    }


@pytest.fixture(scope="session")
def tiny_model(get_model_and_reference):
    """The tiny GPT-2 model. Tests must not modify it."""
    return get_model_and_reference()[0]
