"""Tests of links, edges, `CopyFrom` and unpaired tasks in `intervene`, against the reference implementation."""

import numpy as np
import pytest
import tiny
import torch
from patching_checks import TOLERANCE, assert_nonzero_and_close
from reference_edits import VECTOR, compute_reference_means, run_with_edits

import circuits
from circuits import CopyFrom, Task
from circuits.model_dimensions import ModelDimensions

NODE_VARIANTS = [
    {"a2.h1@end": CopyFrom("word"), "m2@end": CopyFrom(0)},
    {"r1@span": lambda x, _: x + VECTOR, "r1@0": CopyFrom("end"), "r1@end": CopyFrom(1), "a2.h0<v>": CopyFrom(2)},
    {"r1@answer+1": "zero", "m0@answer": "corrupt"},
    {"a1.h2@end<-span": "zero", "a1.h2@end<-0": "corrupt", "a1.h2<pattern>": "corrupt", "a0.h1": "zero"},
    {"a2.h1@end": lambda x, _: -x, "a2.h1@end<-word": lambda x, other: 3 * other - x, "a2.h1<v>@span": "corrupt"},
]
EDGE_EDITS = {
    "a0.h1->a1.h2<v>": "corrupt",
    "a0.h1->m1@span": "corrupt",
    "input->a2.h0<k>@word": "zero",
    "m0->a2.h3<q>@end": CopyFrom(1),
    "a1.h2->logits": lambda x, other: 2 * other - x + VECTOR,
    "a0.h1": lambda x, _: 2 * x,
}


def adapt_to_direction(edits, direction):
    """Replace zero ablations in `edits` with functions if `direction` is denoising, which rejects them."""
    is_denoising = direction == "denoise"
    return {name: (lambda x, _: 0 * x) if is_denoising and edit == "zero" else edit for name, edit in edits.items()}


def compute_reference_metrics(reference, task, edits, direction="noise", means=None):
    def run_edited(pair, *ids):
        return run_with_edits(reference, pair, *(ids if direction == "noise" else ids[::-1]), edits, means)[0]

    return reference.compute_metric_values(task, run_edited)


@pytest.mark.parametrize(("family", "direction"), [("gpt2", "denoise"), ("gemma2", "noise")])
def test_copies_links_and_answer_positions_match_reference(get_model_and_reference, family, direction):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(3, answer_lengths=(1, 2))
    expected = np.array([compute_reference_metrics(reference, task, edits, direction) for edits in NODE_VARIANTS])
    variants = [adapt_to_direction(edits, direction) for edits in NODE_VARIANTS]
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            result = circuits.intervene(model, task, variants, direction=direction)
        np.testing.assert_allclose(result.scores, expected, **TOLERANCE)
        assert (np.abs(result.per_prompt).max(1) > 0.001).all()


@pytest.mark.parametrize(("family", "direction"), [("gpt2", "denoise"), ("gemma2", "noise")])
def test_edge_edits_with_node_edit_match_reference(get_model_and_reference, family, direction):
    model, reference = get_model_and_reference(family)
    task = tiny.build_task(2)
    expected = compute_reference_metrics(reference, task, EDGE_EDITS, direction)
    variants = [{"m2": "corrupt"}, adapt_to_direction(EDGE_EDITS, direction)]
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            result = circuits.intervene(model, task, variants, direction=direction)
        np.testing.assert_allclose(result.scores[1], expected, **TOLERANCE)


@pytest.mark.parametrize(
    ("family", "ablation"), [("pythia", "mean"), ("olmo2", "corrupt"), ("qwen3.5", "zero"), ("granite", "corpus_mean")]
)
def test_ablating_random_edges_equals_evaluating_their_complement(family, ablation):
    model = tiny.build_model(family)
    task = tiny.build_task(5, lengths=(5, 6))
    edges = np.random.default_rng(0).permutation(np.array(ModelDimensions.from_model(model).edges))
    expected = circuits.evaluate(model, task, list(edges[25:]), ablation=ablation).circuit
    result = circuits.intervene(model, task, dict.fromkeys(edges[:25], ablation))
    assert_nonzero_and_close(result.scores.numpy() - result.clean, expected - result.clean)


def test_span_is_copied_token_by_token(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = tiny.build_task(2, lengths=(6, 8))
    task = task.replace(pairs=[pair.replace(positions={"first": (0, 2), "second": (3, 5)}) for pair in task])
    edits = {"r1@second": CopyFrom("first")}
    assert_nonzero_and_close(
        circuits.intervene(model, task, edits).scores.numpy(), compute_reference_metrics(reference, task, edits)
    )


def test_edits_on_unpaired_task_match_reference_in_nats(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = Task.from_texts([[4, 5, 6, 7], [8, 9, 10, 11, 12, 13]])
    corpus = torch.randint(3, tiny.VOCAB_SIZE, (3, 6), generator=torch.Generator().manual_seed(0))
    means = circuits.compute_means(model, corpus)
    reference_means = compute_reference_means(reference, corpus.tolist())
    other_edits = {"a1.h0@3<-1": "zero", "r2@2": CopyFrom(1), "m1.n3": lambda x, _: x + 2}

    def run_text(pair, edits):
        return run_with_edits(reference, pair, pair.clean, None, edits, reference_means)[0].log_softmax(-1)

    def compute_mean_logprobs(edits):
        return np.array([run_text(pair, edits)[range(len(pair.clean) - 1), pair.clean[1:]].mean() for pair in task])

    names = ("a0.h1", "a0.h2->m1")
    result = circuits.intervene(model, task, dict.fromkeys(names, means) | other_edits, shown=1)
    expected = compute_mean_logprobs({}) - compute_mean_logprobs(dict.fromkeys(names, "corpus_mean") | other_edits)
    assert_nonzero_and_close(result.per_prompt, expected)
    assert result.effect == pytest.approx(expected.mean(), abs=1e-4)
    assert result.top[0][0][0] == str(int(run_text(task[1], {})[-1].argmax()))
    assert "nats" in repr(result) and "nan" not in result.findings()[0]
    assert result.select([1]).effect == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.parametrize("ablation", [None, "resample"])
def test_single_ablation_on_unpaired_task_matches_patch(tiny_model, ablation):
    task = Task.from_texts([pair.clean for pair in tiny.build_task(6)])
    expected = circuits.patch(tiny_model, task, "mlp", ablation=ablation, layers=1, seed=3)
    result = circuits.intervene(tiny_model, task, {"m1": ablation} if ablation else ["m1"], seed=3)
    assert_nonzero_and_close(result.per_prompt, expected.per_prompt[0])
    with pytest.raises(ValueError, match="task.select"):
        result.select([0, 1])


def test_edge_edit_changes_internal_metric_only_through_its_reader(tiny_model, backend):
    task = tiny.build_task(3, metric=circuits.AttentionMetric("a1.h2", "end", 0))
    variants = [{"m0->a1.h2<q>": "zero"}, {"m0->a1.h1<q>": "zero"}]
    expected = circuits.attention_between(tiny_model, task, "end", 0, edits=variants[0])
    result = circuits.intervene(tiny_model, task, variants)
    assert_nonzero_and_close(result.scores[0].numpy(), expected.per_prompt[expected.names.index("a1.h2")])
    assert abs(result.effect[0]) > 0.01 > 100 * abs(result.effect[1])
    with pytest.raises(ValueError, match="upstream"):
        circuits.intervene(tiny_model, task, ["m0->m2"])


def test_gradient_flows_through_edge_link_and_copy(tiny_model, backend):
    task = tiny.build_task(2)

    def compute_total_metric(scale):
        edits = {"m0->a1.h1<v>": lambda x, _: scale * x, "a2.h0@end<-0": lambda x, _: scale * x, "r2@0": CopyFrom(2)}
        return circuits.intervene(tiny_model, task, edits).scores.sum()

    scale = torch.tensor(1.5, requires_grad=True)
    compute_total_metric(scale).backward()
    finite_difference = float(compute_total_metric(1.52) - compute_total_metric(1.48)) / 0.04
    assert float(scale.grad) == pytest.approx(finite_difference, rel=0.02)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"m1->m0": "zero"}, "no edge"),
        ({"m0->m1": "zero", "m0->m1@end": "corrupt"}, "overlap"),
        ({"a0.h0@end<-span": "zero", "a0.h0@end<-1": "corrupt"}, "overlap"),
        ({"a0.h0@end<-0": "mean"}, "no mean"),
        ({"a0.h0@0<-end": "zero"}, "cannot attend"),
        ({"a0.h0<pattern>": CopyFrom(0)}, "different keys"),
        ({"r1@end": CopyFrom("nowhere")}, "no position"),
        ({"r1@end": CopyFrom("span")}, "same length"),
        ({"logits": "zero"}, "cannot be edited"),
    ],
)
def test_intervene_rejects_undefined_edits(tiny_model, edits, message):
    with pytest.raises(ValueError, match=message):
        circuits.intervene(tiny_model, tiny.build_task(), edits)


@pytest.mark.parametrize(
    ("edit", "direction"), [("corrupt", "noise"), (lambda x, other: other, "noise"), (lambda x, _: x, "denoise")]
)
def test_unpaired_task_rejects_reading_corrupt_run(tiny_model, edit, direction):
    with pytest.raises(ValueError, match="no corrupt prompts"):
        circuits.intervene(tiny_model, Task.from_texts([[4, 5, 6]]), {"m0": edit}, direction=direction)
