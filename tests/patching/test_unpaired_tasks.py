"""Tests the metrics and ablations of tasks without corrupt prompts against the reference model."""

import numpy as np
import planted
import pytest
import tiny
import torch
from assertions import assert_close
from invariance_cases import Autoencoder
from reference_measurements import (
    build_ablation_hook,
    build_text_task,
    compute_text_logprob,
    compute_token_means,
    list_targets,
)

import circuits
from circuits import Circuit, PromptPair, Task
from circuits.engine.execution.resampling import SourceSampler
from circuits.metrics import model_output
from circuits.prompts.encoding import encode_task

TASK = build_text_task(3)
CORPUS = [pair.clean for pair in build_text_task(5, seed=1)]
pytestmark = pytest.mark.filterwarnings("ignore:The means are over|The gap between|The clean prompts score")


def measure_logprobs(reference, build_hook=lambda ids: None):
    texts = [pair.clean for pair in TASK]
    return np.array(
        [float(compute_text_logprob(reference.run_with_cache(ids, build_hook(ids))[0], ids)) for ids in texts]
    )


def build_hook_factory(model, reference, ablation, targets):
    """Return a function from a text of `TASK` to the reference hook that applies `ablation` at `targets`."""
    if ablation == "resample":
        pairs = encode_task(model, TASK)
        sources = {pair.clean: SourceSampler(pairs, 0).sample_source(pair, len(pair.clean)) for pair in pairs}
        return lambda ids: build_ablation_hook(reference.run_with_cache(sources[ids])[1], targets)
    if ablation == "zero":
        return lambda ids: build_ablation_hook(None, targets)
    means = compute_token_means(reference, CORPUS if ablation == "corpus" else [pair.clean for pair in TASK])
    return lambda ids: build_ablation_hook(means, targets, first_index=1)


def resolve_ablation(model, ablation):
    return circuits.compute_means(model, CORPUS) if ablation == "corpus" else ablation


@pytest.mark.parametrize(
    ("family", "site", "ablation"),
    [
        ("gpt2", "head", None),
        ("llama", "v", "corpus"),
        ("gemma2", "mlp", "zero"),
        ("pythia", "resid", "mean"),
        ("llama", "pattern", "resample"),
        ("gpt2", "mlp", "resample"),
    ],
)
def test_effect_equals_loss_increase(get_model_and_reference, family, site, ablation):
    model, reference = get_model_and_reference(family)
    intact = measure_logprobs(reference)
    factories = (build_hook_factory(model, reference, ablation, [target]) for target in list_targets(site))
    expected = np.array([intact - measure_logprobs(reference, factory) for factory in factories])
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            effects = circuits.patch(model, TASK, site, ablation=resolve_ablation(model, ablation))
        assert_close(effects.clean, intact)
        assert_close(effects.per_prompt, expected)


@pytest.mark.parametrize("ablation", ["corpus", "resample", "zero"])
def test_circuits_match_reference(get_model_and_reference, backend, monkeypatch, ablation):
    model, reference = get_model_and_reference("llama")
    monkeypatch.setattr(model_output, "MAX_LOGITS_PER_CHUNK", 5 * tiny.VOCAB_SIZE)
    targets = [target for target in list_targets("head") if target[1:] != (1, 2)]
    factory = build_hook_factory(model, reference, ablation, targets)
    argument = resolve_ablation(model, ablation)
    faithfulness = circuits.evaluate(model, TASK, ["a1.h2"], ablation=argument)
    assert_close(faithfulness.circuit, measure_logprobs(reference, factory))
    ids = TASK[0].clean
    full, ablated = (reference.run_with_cache(ids, hook)[0][:-1].log_softmax(-1) for hook in (None, factory(ids)))
    assert_close(faithfulness.divergences[0], float((full.exp() * (full - ablated)).sum(-1).mean()))

    edges = [edge for edge in faithfulness.provenance.scope.shape.edges if str(edge.source) != "m0"]
    factory = build_hook_factory(model, reference, ablation, [("mlp", 0, None)])
    edge_faithfulness = circuits.evaluate(model, TASK, Circuit(edges, "edge", ablation=argument))
    assert_close(edge_faithfulness.circuit, measure_logprobs(reference, factory))


@pytest.mark.parametrize("ablation", ["corpus", "resample"])
def test_attribution_matches_autograd(get_model_and_reference, backend, ablation):
    model, reference = get_model_and_reference()
    factory = build_hook_factory(model, reference, ablation, [("mlp", 1, None)])
    expected = []
    for ids in (pair.clean for pair in TASK):
        weight = torch.zeros((), requires_grad=True)
        ablate = factory(ids)
        logits, _ = reference.run_with_cache(
            ids, lambda *args, f=ablate, w=weight: args[2].lerp(f(*args), w) if args[0] == "mlp" else None
        )
        expected.append(-float(torch.autograd.grad(compute_text_logprob(logits, ids), weight)[0]))
    argument = resolve_ablation(model, ablation)
    nodes, edges = (circuits.attribute(model, TASK, level, ablation=argument) for level in ("node", "edge"))
    assert_close(nodes.per_prompt[nodes.index("m1")], np.array(expected))
    assert_close(edges.per_prompt[[name.startswith("m1->") for name in edges.names]].sum(0), np.array(expected))


def test_path_patching_and_knockouts_do_not_ablate_first_token(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    means = circuits.compute_means(model, CORPUS)
    knocked_out, ablated = (
        measure_logprobs(reference, build_hook_factory(model, reference, "corpus", targets))
        for targets in ([("head", 0, 1)], [("head", 0, 1), ("head", 2, 0)])
    )
    effects = circuits.patch_paths(model, TASK, "logits", senders="a2.h0", without="a0.h1", ablation=means)
    assert_close(effects.per_prompt[0], knocked_out - ablated)


def test_effect_does_not_depend_on_a_corrupt_prompt(tiny_model):
    paired_task = tiny.build_task(answer_lengths=(1, 3))
    task = paired_task.replace(pairs=[pair.replace(corrupt=None) for pair in paired_task])
    unpaired, paired = (circuits.patch(tiny_model, item, ablation="zero") for item in (task, paired_task))
    assert_close(unpaired.values, paired.to_frame()["change"].to_numpy())
    assert np.isnan(unpaired.corrupt).all()
    assert_close(unpaired.select([0, 2]).values, unpaired.per_prompt[:, [0, 2]].mean(1))


def test_result_states_the_default_ablation(tiny_model, tmp_path):
    with pytest.warns(UserWarning, match="means are over only"):
        circuits.patch(tiny_model, build_text_task(4)).save(tmp_path / "effects.json")
    effects = circuits.load(tmp_path / "effects.json")
    assert effects.provenance.ablation == "corpus_mean"
    for phrase in ("corpus means", "tokens of the task", "(nats)", "4 texts"):
        assert phrase in repr(effects)
    frame = effects.to_frame()
    assert ((frame["low"] <= frame["effect"]) & (frame["effect"] <= frame["high"])).all()
    with pytest.raises(ValueError, match="other means"):
        effects.select([0, 1])


@pytest.mark.parametrize("seed", range(4))
def test_resampling_permutes_the_other_texts(tiny_model, seed):
    pairs = encode_task(tiny_model, build_text_task(6, seed))
    sampler = SourceSampler(pairs, seed)
    sources = [sampler.sample_source(pair, 100) for pair in pairs]
    first_texts = [next(other for other in pairs if ids[: len(other.clean)] == other.clean) for ids in sources]
    assert sorted(pair.clean for pair in first_texts) == sorted(pair.clean for pair in pairs)
    assert all(str(pair.clean)[1:-1] not in str(ids) for pair, ids in zip(pairs, sources, strict=True))
    assert sources == [SourceSampler(pairs[::-1], seed).sample_source(pair, 100) for pair in pairs]
    assert sources != [SourceSampler(pairs, seed + 1).sample_source(pair, 100) for pair in pairs]


def test_means_are_serializable_and_include_features(get_model_and_reference, tmp_path):
    model, reference = get_model_and_reference()
    dictionary = Autoencoder()
    circuits.compute_means(model, CORPUS, dictionaries={"r1": dictionary}).save(tmp_path / "means.safetensors")
    means = circuits.load(tmp_path / "means.safetensors")
    residuals = torch.cat([reference.run_with_cache(ids)[1]["resid", 1][1:] for ids in CORPUS])
    assert means.token_count == len(residuals)
    assert_close(means.get_mean("resid.feature", 1), dictionary.encode(residuals).mean(0))
    faithfulness = circuits.evaluate(
        model, TASK, Circuit(["r1.error"], ablation=means), dictionaries={"r1": dictionary}
    )

    def replace_features(site, layer, value):
        delta = (
            dictionary.decode(dictionary.encode(residuals).mean(0) - dictionary.encode(value)) if site == "resid" else 0
        )
        return torch.cat([value[:1], (value + delta)[1:]]) if (site, layer) == ("resid", 1) else None

    assert_close(faithfulness.circuit, measure_logprobs(reference, lambda ids: replace_features))


def test_circuit_preserves_corpus_means_through_union_and_serialization(tiny_model, tmp_path):
    means = circuits.compute_means(tiny_model, CORPUS, sites="head")
    Circuit(Circuit(["a0.h1"], ablation=means) | ["a1.h2"]).save(tmp_path / "circuit.json")
    actual = circuits.evaluate(tiny_model, TASK, circuits.load(tmp_path / "circuit.json"))
    assert_close(actual.circuit, circuits.evaluate(tiny_model, TASK, ["a0.h1", "a1.h2"], ablation=means).circuit)
    with pytest.raises(ValueError, match="which they do not store"):
        circuits.explained_effect(tiny_model, TASK, circuits.patch(tiny_model, TASK, ablation=means))


def test_means_from_different_model_add_note_or_raise(tiny_model):
    means = circuits.compute_means(tiny.build_model(seed=1), CORPUS, sites="head")
    assert any("another model" in note for note in circuits.patch(tiny_model, TASK, ablation=means).provenance.notes)
    with pytest.raises(ValueError, match="no site 'mlp'"):
        circuits.patch(tiny_model, TASK, "mlp", ablation=means)
    with pytest.raises(ValueError, match="The means are of a model with"):
        circuits.patch(planted.build_model(), planted.build_task(4), ablation=means)


def test_summary_omits_missing_columns(get_model_and_reference):
    model, reference = get_model_and_reference()
    summary = circuits.summarize(model, TASK)
    assert summary.to_frame().columns.tolist() == ["clean", "clean_score"]
    assert summary.predicted[0] == str(int(reference.run_with_cache(TASK[0].clean)[0][-1].argmax()))
    assert "nan" not in repr(summary)


def test_metric_function_without_answers_reads_the_last_token(get_model_and_reference):
    model, reference = get_model_and_reference()
    summary = circuits.summarize(model, TASK.replace(metric=lambda logits, pairs: logits[:, 0, 7] - logits[:, 0, 8]))
    logits = np.array([reference.run_with_cache(pair.clean)[0][-1].numpy() for pair in TASK])
    assert_close(summary.clean, logits[:, 7] - logits[:, 8])


def test_answer_positions_select_the_predicting_tokens(get_model_and_reference, backend):
    model, reference = get_model_and_reference()
    task = Task.from_texts([[5, 6, 7], [8, 9, 10, 11]], answers=[[[12, 13, 14]], 15])
    effects = circuits.patch(model, task, "mlp", ablation="zero", by_position=["answer", "answer+1"], layers=1)

    def compute_logprob(token_indices):
        def ablate(site, layer, value):
            return (
                value.index_fill(0, torch.tensor(token_indices, dtype=int), 0) if (site, layer) == ("mlp", 1) else None
            )

        return float(
            reference.run_with_cache((5, 6, 7, 12, 13), ablate)[0].log_softmax(-1)[[2, 3, 4], [12, 13, 14]].sum()
        )

    expected = [compute_logprob([]) - compute_logprob(indices) for indices in ([2, 3, 4], [3])]
    assert_close(effects.per_prompt[:, 0], np.array(expected))
    assert effects.per_prompt[1, 1] == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: circuits.patch(model, TASK, direction="denoise"), "has no corrupt prompts"),
        (lambda model: circuits.patch_paths(model, TASK, "logits", direction="denoise"), "has no corrupt prompts"),
        (lambda model: circuits.patch(model, TASK, ablation="corrupt"), "has no corrupt prompts"),
        (lambda model: circuits.evaluate(model, TASK, ["a0.h0"], ablation="corrupt"), "has no corrupt prompts"),
        (lambda model: circuits.patch(model, Task.from_texts([[5, 6], [5] * 41])), "In text 1: The text has 41 tokens"),
        (lambda model: circuits.patch(model, Task.from_texts([[5]])), "no next token"),
        (lambda model: circuits.patch(model, TASK.replace(metric="logprob")), "needs answers"),
        (lambda model: circuits.patch(model, tiny.build_task(metric="text_logprob")), "not comparable"),
        (lambda model: circuits.patch(model, TASK[:1], ablation="resample"), "1 distinct text"),
        (lambda model: circuits.patch(model, TASK, "pattern"), "no corpus mean"),
        (lambda model: circuits.patch(model, Task([PromptPair([5, 6], None, 7)], metric="logprob")), "it has 2"),
        (lambda model: circuits.attribute(model, TASK, steps=5), "needs corrupt ablation"),
        (lambda model: circuits.attribute(model, TASK.replace(metric="kl")), "KL has no gradient"),
        (lambda model: circuits.compute_means(model, []), "text is empty"),
    ],
)
def test_invalid_use_is_rejected(tiny_model, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny_model)


@pytest.mark.parametrize(
    "metric", ["logit_diff", circuits.AttentionMetric("a1.h2", "end", 0)], ids=["unpaired", "internal"]
)
@pytest.mark.parametrize("name", ["trace_paths", "shuffled_search", "rehearse"])
def test_functions_requiring_paired_task_or_logit_metric_reject_other_tasks(tiny_model, name, metric):
    task = tiny.build_task(metric=metric)
    if metric == "logit_diff":
        task = task.replace(pairs=[pair.replace(corrupt=None) for pair in task])
    with pytest.raises(ValueError, match=f"{name} needs a (corrupt prompt|metric of the logits)"):
        if name == "rehearse":
            circuits.sparsify(tiny_model, torch.randint(3, 50, (12, 8)), steps=1, rank=2, rehearse=task)
        else:
            getattr(circuits, name)(tiny_model, task)
