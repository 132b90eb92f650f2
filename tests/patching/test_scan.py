"""Tests corpus scans against the reference implementation, their streaming, and their input validation."""

import random
import tracemalloc
from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch
from heterogeneous_models import build_heterogeneous_model
from hypothesis import given, settings
from hypothesis import strategies as st
from invariance_cases import Autoencoder, TokenDetector
from result_equality import assert_leaves_close, flatten_result

import circuits
from circuits.components import parse_member
from circuits.models.bridges import build_bridge
from circuits.nn.mlp import MLP
from circuits.prompts import text_windows

pytest_plugins = ["fake_gpu"]
_rng = random.Random(0)
DOCUMENTS = [_rng.sample(range(3, tiny.VOCAB_SIZE), length) for length in (9, 4, 9, 12, 6, 4)]
DICTIONARY = Autoencoder()


def scan_documents(model, name, documents=DOCUMENTS, **arguments):
    dictionaries = {"r1": DICTIONARY} if ".f" in name else None
    return circuits.scan_text(model, documents, name, **{"k": 4, "dictionaries": dictionaries} | arguments)


def assert_sweep_matches_loss_changes(model, task, name, frame):
    """Assert that zero ablation of `name` at the last token of each prompt of `task` gives `frame.loss_change`."""
    site = parse_member(name).site.rpartition(".")[2]
    dictionaries = {"r1": DICTIONARY} if site == "feature" else None
    effects = circuits.patch(
        model, task, site, ablation="zero", by_position=["end"], layers=1, dictionaries=dictionaries
    )
    np.testing.assert_allclose(effects.per_prompt[effects.names.index(f"{name}@end")], frame.loss_change, atol=1e-4)


def compute_head_outputs(reference, component, vectors, activations):
    """Return the residual output of each of `vectors` as the head's z, with a post-norm's scale from `activations`."""
    projection = reference.get_output_projection(component.layer).forward
    z = torch.zeros(len(vectors), reference.n_heads, vectors.shape[1])
    z[:, component.index] = vectors
    outputs = projection(z.flatten(1)) - projection(0 * z.flatten(1))
    block = reference.blocks[component.layer]
    if not hasattr(block, "post_feedforward_layernorm"):
        return outputs
    norm = block.post_attention_layernorm  # Gemma 2's RMSNorm
    mean_squares = projection(activations.flatten(-2)).square().mean(-1, keepdim=True)
    return outputs * (1 + norm.weight) / (mean_squares + norm.eps).sqrt()


def compute_reference_values(reference, component, ids):
    """Return the component's vector and scalar activation at each of `ids`."""
    _, activations = reference.run_with_cache(ids)
    if component.site == "head":
        z = activations["head", component.layer]
        vectors = z[:, component.index]
        return vectors, compute_head_outputs(reference, component, vectors, z).norm(dim=1)
    units = activations["neuron", 1] if component.site == "neuron" else DICTIONARY.encode(activations["resid", 1])
    return units[:, component.index, None], units[:, component.index]


def compute_ablated_logprobs(reference, component, ids, position, value):
    """Run all of `ids` with the component set to `value` at `position`, and return the prediction there."""

    def ablate_component(site, layer, activation):
        if (site, layer) != (component.site.partition(".")[0], component.layer):
            return None
        activation = activation.clone()
        if site == "resid":
            change = value - DICTIONARY.encode(activation)[position, component.index]
            activation[position] += change * DICTIONARY.weight[:, component.index]
        else:
            activation[position, component.index] = value
        return activation

    return reference.run_with_cache(ids, ablate_component)[0][position].log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "name", "ablation"),
    [
        ("gpt2", "a1.h2", "mean"),
        ("mistral", "a1.h3", "zero"),
        ("gemma2", "a1.h1", "mean"),
        ("llama", "m1.n5", "mean"),
        ("gpt2", "r1.f2", "mean"),
    ],
)
def test_scan_matches_reference(get_model_and_reference, backend, family, name, ablation):
    model, reference = get_model_and_reference(family)
    component = parse_member(name)
    scan = scan_documents(model, name, ablation=ablation)
    assert scan.provenance.engine.startswith(backend)
    vectors, scalars = zip(*(compute_reference_values(reference, component, ids) for ids in DOCUMENTS), strict=True)
    value = torch.cat([rows[1:] for rows in vectors]).mean(0) * (ablation == "mean")
    candidates = [(index, position) for index, ids in enumerate(DOCUMENTS) for position in range(1, len(ids) - 1)]
    candidates.sort(key=lambda token: -abs(scalars[token[0]][token[1]]))
    assert list(zip(scan.examples.document, scan.examples.position, strict=True)) == candidates[:4]
    assert scan.token_count == len(candidates)
    np.testing.assert_allclose(scan.ablation_value, value, atol=1e-4)

    for row in (*scan.examples.itertuples(), *scan.controls.itertuples()):
        ids, position = DOCUMENTS[row.document], row.position
        logits, activations = reference.run_with_cache(ids)
        intact = logits[position].log_softmax(-1)
        changes = compute_ablated_logprobs(reference, component, ids, position, value) - intact
        expected = [scalars[row.document][position], -intact[ids[position + 1]], -changes[ids[position + 1]]]
        np.testing.assert_allclose([row.activation, row.loss, row.loss_change], expected, atol=1e-4)
        assert (row.token, row.next_token) == (str(ids[position]), str(ids[position + 1]))
        if component.site == "head":
            pattern = activations["pattern", 1][position, component.index]
            terms = pattern[:, None] * activations["v", 1][:, component.index]
            outputs = compute_head_outputs(reference, component, terms, activations["head", 1][position])
            source = int(outputs.norm(dim=1).argmax())
            assert (row.source_position, row.source_token) == (source, str(ids[source]))
            actual = [row.source_attention, row.source_logprob_change]
            np.testing.assert_allclose(actual, [pattern[source], changes[ids[source]]], atol=1e-4)


@pytest.mark.parametrize(("family", "name"), [("gemma2", "a1.h1"), ("gpt2", "m1.n5"), ("gpt2", "r1.f2")])
def test_task_reproduces_loss_change_and_direct_logits(get_model_and_reference, family, name):
    model, _ = get_model_and_reference(family)
    dictionaries = {"r1": DICTIONARY} if ".f" in name else None
    scan = scan_documents(model, name, ablation="zero")
    for control, frame in ((False, scan.examples), (True, scan.controls)):
        assert_sweep_matches_loss_changes(model, scan.to_task(control=control), name, frame)
    hit = scan.hits[0]
    expected = circuits.top_tokens(model, scan.to_task()[:1], name, k=tiny.VOCAB_SIZE, dictionaries=dictionaries)
    names, logits = zip(*hit.promoted, *hit.suppressed[::-1], strict=True)
    assert names == (*expected.names[:3], *expected.names[-3:])
    np.testing.assert_allclose(logits, [expected[name] for name in names], atol=1e-4)
    assert hit.source is None or hit.source.logit == pytest.approx(expected[hit.source.token], abs=1e-4)


def test_task_defines_source_position_unless_source_is_bos():
    model = tiny.attach_word_tokenizer(tiny.build_model())
    scan = scan_documents(model, "a1.h2", [" ".join(f"w{i}" for i in ids) for ids in DOCUMENTS], k=20, context=6)
    task = scan.to_task(answer="source")
    has_source = scan.examples.source_position.to_numpy() > 0
    assert [bool(pair.positions) for pair in task] == has_source.tolist() and not has_source.all()
    assert model.tokenizer.convert_ids_to_tokens([pair.answer for pair in task]) == list(scan.examples.source_token)
    for row in scan.examples.itertuples():
        assert row.token == f"w{DOCUMENTS[row.document][row.document_position]}"
    attention = circuits.attention_between(model, task.select(has_source), "end", "source")
    expected = scan.examples.source_attention[has_source]
    np.testing.assert_allclose(attention.per_prompt[attention.names.index("a1.h2")], expected, atol=1e-4)
    assert "m0@source" in circuits.patch(model, task.select(has_source), "mlp", by_position=True).names
    with pytest.raises(ValueError, match="source"):
        circuits.patch(model, task, "mlp", by_position=["source"])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3.5", "gpt-oss", "gemma4-shared"])
def test_kv_cache_ablation_equals_sweep_across_architectures(family):
    model = (
        tiny.build_model(family) if family in tiny.CONFIGS else build_bridge(build_heterogeneous_model(family), family)
    )
    name = "a1.h1"
    scan = scan_documents(model, name, ablation="zero")
    assert scan.provenance.engine == "fast"
    assert scan.examples.loss_change.abs().max() > 1e-2
    assert_sweep_matches_loss_changes(model, scan.to_task(), name, scan.examples)


def test_stored_means_equal_scan_mean_on_same_text(tiny_model):
    means = circuits.compute_means(tiny_model, DOCUMENTS)
    expected = scan_documents(tiny_model, "a1.h2")
    actual = scan_documents(tiny_model, "a1.h2", ablation=means)
    np.testing.assert_allclose(actual.examples.loss_change, expected.examples.loss_change, atol=1e-4)
    other = scan_documents(tiny_model, "a1.h2", DOCUMENTS[:2], ablation=means)
    np.testing.assert_allclose(other.ablation_value, expected.ablation_value, atol=1e-5)
    with pytest.raises(ValueError, match="The means are of a model"):
        scan_documents(planted.build_model(), "a1.h2", [[1, 2, 3]], ablation=means)


@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(3, 5), min_size=3, max_size=7), min_size=2, max_size=8), st.integers(1, 20))
@pytest.mark.filterwarnings("ignore:k is")
def test_block_and_batch_size_do_not_change_result(tiny_model, documents, block_tokens):
    """A vocabulary of three tokens gives many identical prompts, whose activations differ only by rounding."""
    expected = scan_documents(tiny_model, "a1.h2", documents)
    with pytest.MonkeyPatch.context() as monkeypatch, circuits.settings(batch_size=2):
        monkeypatch.setattr(text_windows, "BLOCK_TOKENS", block_tokens)
        actual = scan_documents(tiny_model, "a1.h2", iter(documents))
    assert_leaves_close(flatten_result(actual), flatten_result(expected))
    assert len({hit.token_ids[:-1] for hit in actual.hits}) == len(actual.hits)


def test_scanning_pass_stops_at_component(tiny_model, monkeypatch):
    scan_documents(tiny_model, "a1.h2")  # caches the backend's validation
    token_counts = []
    run_mlp = MLP.__call__
    monkeypatch.setattr(MLP, "__call__", lambda mlp, x, *hooks: token_counts.append(len(x)) or run_mlp(mlp, x, *hooks))
    totals = []
    for repeat_count in (20, 40):
        token_counts.clear()
        scan_documents(tiny_model, "a1.h2", [[3, 4, 5]] * repeat_count, k=1)
        totals.append(sum(token_counts))
    assert totals[1] - totals[0] == 20 * 3  # only the MLP of layer 0 runs on the added tokens


@pytest.mark.slow
def test_peak_memory_is_independent_of_corpus_size(tiny_model, monkeypatch):
    monkeypatch.setattr(text_windows, "BLOCK_TOKENS", 4000)
    peaks = []
    for document_count in (200, 200, 2000):  # the first scan fills the library's caches
        rng = np.random.default_rng(0)
        tracemalloc.start()
        scan_documents(tiny_model, "m0.n1", (rng.integers(3, 50, 40) for _ in range(document_count)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_first_token_outlier_is_excluded_from_top_activations_and_mean():
    model = tiny.build_model()
    expected = scan_documents(model, "m2.n5")
    model.add_hook("blocks.2.mlp.hook_post", lambda x, hook: x + 1000 * (torch.arange(x.shape[1]) == 0)[:, None])
    actual = scan_documents(model, "m2.n5")
    assert actual.hits[0].activations[0] > 900
    assert actual.examples.position.equals(expected.examples.position)
    np.testing.assert_allclose(actual.ablation_value, expected.ablation_value, atol=1e-5)


def test_rare_feature_returns_fewer_than_k_tokens_in_corpus_order(get_model_and_reference):
    model, _ = get_model_and_reference("llama")
    arguments = {"dictionaries": {"r0": TokenDetector([7, 8])}, "documents": [[7, 3, 7, 4], [5, 7, 6, 7]]}
    with pytest.warns(UserWarning, match="nonzero at only 2 distinct tokens"):
        scan = scan_documents(model, "r0.f0", **arguments)
    assert scan.examples[["document", "position"]].to_numpy().tolist() == [[0, 2], [1, 1]]
    assert "only 2 distinct" in repr(scan) and "nan" not in repr(scan)
    with pytest.raises(ValueError, match="r0.f1 is zero at all 4 scanned tokens"):
        scan_documents(model, "r0.f1", **arguments)


def test_seed_changes_only_control_tokens(tiny_model):
    first, second = (scan_documents(tiny_model, "m1.n5", seed=seed) for seed in (0, 1))
    columns = ["document", "position"]
    assert first.examples[columns].equals(second.examples[columns])
    assert not first.controls[columns].equals(second.controls[columns])
    with pytest.warns(UserWarning, match="k is 100"):
        everything = scan_documents(tiny_model, "m1.n5", k=100)
    assert len(everything.controls[columns].drop_duplicates()) == everything.token_count


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_sharded"), [("a1.h2", True), ("m1.n5", False)])
def test_scan_on_fake_gpu_matches_cpu(tiny_model, fake_gpu, backend, name, is_sharded):
    model = fake_gpu.move_model(tiny.build_model(), is_sharded=is_sharded and backend == "fast")
    actual, expected = (scan_documents(item, name, DOCUMENTS[:3], k=2) for item in (model, tiny_model))
    assert_leaves_close(flatten_result(actual), flatten_result(expected), ["weights"])


def test_half_precision_approximates_float32(tiny_model):
    actual = scan_documents(tiny.build_model().to(torch.bfloat16), "a1.h2", k=1)
    expected = scan_documents(tiny_model, "a1.h2", k=1)
    columns = ["position", "activation", "loss_change"]
    np.testing.assert_allclose(actual.examples[columns], expected.examples[columns], rtol=0.05, atol=0.05)
    assert "Rounding here" in repr(actual)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "m1"}, "m1 cannot be scanned"),
        ({"name": "a1.h2@end"}, "has a position"),
        ({"name": "a9.h0"}, "has no a9.h0"),
        ({"name": "r1.f2", "dictionaries": None}, "dictionar"),
        ({"k": 0}, "k is 0"),
        ({"k": 1001}, "at most 1,000"),
        ({"seed": -1}, "seed is -1"),
        ({"ablation": "corrupt"}, "ablation is 'corrupt'"),
        ({"documents": []}, "text is empty"),
        ({"documents": [[3, 4]]}, "both a previous and a next token"),
        ({"documents": "text"}, "no tokenizer"),
    ],
)
def test_invalid_argument_is_rejected(tiny_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        scan_documents(tiny_model, **{"name": "a1.h2"} | arguments)


def test_markup_in_text_is_escaped_in_html_and_figure():
    markup = "<b>$x$"
    model = tiny.attach_word_tokenizer(tiny.build_model(), ["w0", "<s>", *(f"{markup}{i}" for i in range(2, 53))])
    scan = scan_documents(model, "a1.h2", " ".join(f"{markup}{i}" for i in DOCUMENTS[3]))
    scan = replace(scan, provenance=replace(scan.provenance, task=markup))
    html = scan._repr_html_()
    assert f"&lt;b&gt;<span>$</span>x<span>$</span>{scan.hits[0].token_ids[-2]}" in html
    labels = [annotation.text for annotation in scan.plot().layout.annotations]
    assert f"&lt;b&gt;&#36;x&#36;{scan.hits[0].token_ids[-2]}" in labels
    for output in (html, *labels, scan.plot().layout.title.subtitle.text):
        assert "<b>" not in output and "$x$" not in output


def test_excerpt_includes_source_token_outside_trailing_context(tiny_model):
    hit = scan_documents(tiny_model, "a1.h2").hits[0]
    hit = replace(
        hit,
        token_ids=tuple(range(20)),
        token_texts=tuple("abcdefghijklmnopqrs\n"),
        source=replace(hit.source, position=2),
    )
    assert hit.format_excerpt() == "… bcd … ghijklmnopqr[[s]]↵"


def test_gpt2_head_scans_match_published_behaviour_on_wikitext(gpt2, public_data):
    path = public_data / "wikitext2_valid.txt"
    scan = circuits.scan_text(gpt2, path, "4.11", k=4, tokens=400)
    assert (scan.examples.source_position == scan.examples.position - 1).all()
    assert scan.provenance.task == "wikitext2_valid.txt"
    # The placeholder for rare words would be the source of most hits.
    scan = circuits.scan_text(gpt2, path.read_text().replace(" <unk>", ""), "10.7", k=16, tokens=2000)
    assert (scan.examples.source_logprob_change > 0).all() and (scan.examples.source_logit < 0).all()
    hits, controls = (scan.summary.loc[name, "source_logprob_change"] for name in ("hits", "controls"))
    assert hits["mean"] > 0.5 and hits["low"] > controls["high"]


def test_scan_adds_note_if_means_are_from_different_model():
    model = tiny.build_model()
    for means_model, expected_count in ((model, 0), (tiny.build_model(seed=1), 1)):
        scan = scan_documents(model, "a1.h2", ablation=circuits.compute_means(means_model, DOCUMENTS))
        assert sum("another model" in note for note in scan.provenance.notes) == expected_count
