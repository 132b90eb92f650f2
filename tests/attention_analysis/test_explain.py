"""`explain_attention` against finite differences of the Hugging Face model with frozen norms."""

from contextlib import ExitStack
from itertools import product

import numpy as np
import pytest
import tiny
import torch
from heterogeneous_models import build_heterogeneous_model
from hypothesis import given, settings
from hypothesis import strategies as st
from invariance_cases import Autoencoder
from reference_model import build_patch_hook, to_patch_target

import circuits
from circuits import PromptPair, Task, explain_attention, tasks
from circuits.attention_analysis import explain
from circuits.components import parse_member
from circuits.models.bridges import build_bridge

pytest_plugins = ["fake_gpu"]

# The key is token 3 or 4 from the end and `versus` is token 2 from the end, so both are inside a window of 5.
TASK = Task(
    PromptPair(ids, [*ids[:-1], 3], 4, 5, positions={"key": len(ids) - offset, "span": (len(ids) - 4, len(ids) - 2)})
    for ids, offset in (([9, 8, 7, 30, 21, 6], 3), ([11, 40, 5, 17, 33, 12, 25, 50], 4), ([7, 19, 44, 8, 13, 28], 4))
)
PAIRS = TASK.pairs


def get_head_layer(family):
    return 1 if family == "qwen3.5" else 2


def compute_reference_scores(reference, layer, head, hook=lambda pair: None, site="scores"):
    """Return each pair's score from the last token to `key`, minus that to the preceding token, in the plain model."""
    rows = [reference.run_with_cache(pair.clean, hook(pair))[1][site, layer][-1, head] for pair in PAIRS]
    return np.array(
        [row[pair.positions["key"]] - (site == "scores") * row[-2] for row, pair in zip(rows, PAIRS, strict=True)]
    )


def build_frozen_norm_hook():
    """Return a forward hook that records a norm's first call, and linearises later calls at that scale."""
    first_call = []

    def apply_frozen_norm(norm, inputs, output):
        if not first_call:
            first_call.extend([inputs[0], output])
        base_input, base_output = first_call
        difference = inputs[0] - base_input
        if isinstance(norm, torch.nn.LayerNorm):
            gain = norm.weight
            base_input, difference = (x - x.mean(-1, keepdim=True) for x in (base_input, difference))
        else:
            gain = norm.forward(torch.full_like(base_input, 100))
        eps = getattr(norm, "eps", None) or norm.variance_epsilon
        return base_output + gain * difference * (base_input.square().mean(-1, keepdim=True) + eps).rsqrt()

    return apply_frozen_norm


def compute_reference_pair_terms(reference, pair, layer, head, get_outputs):
    """Return the writer names and the table of pair terms, by removing each writer from the frozen model's input."""
    norm_names = ("ln_1", "input_layernorm", "self_attn.q_norm", "self_attn.k_norm")
    with ExitStack() as stack:
        for name, module in reference.blocks[layer].named_modules():
            if name in norm_names:
                stack.enter_context(module.register_forward_hook(build_frozen_norm_hook()))
        base = reference.run_with_cache(pair.clean)[1]
        outputs = get_outputs(base)
        runs = [
            reference.run_with_cache(
                pair.clean, lambda *args, y=y: args[2] - y if args[:2] == ("resid", layer) else None
            )[1]
            for y in outputs.values()
        ]
    vectors = {}
    for site in "qk":
        writer_vectors = torch.stack([(base[site, layer] - run[site, layer])[:, head] for run in runs])
        vectors[site] = torch.cat([writer_vectors, (base[site, layer][:, head] - writer_vectors.sum(0))[None]])
    # The ratio of the score to q·k is the attention scale, times the factor of any soft cap.
    factors = base["scores", layer][-1, head] / (base["k", layer][:, head] @ base["q", layer][-1, head])
    keys = vectors["k"] * factors[:, None]
    return [*outputs, "bias"], (vectors["q"][:, -1] @ (keys[:, pair.positions["key"]] - keys[:, -2]).T).numpy()


def assert_terms_match_reference(explanation, reference, layer, get_outputs):
    names, tables = zip(
        *(compute_reference_pair_terms(reference, pair, layer, 3, get_outputs) for pair in PAIRS), strict=True
    )
    expected = np.mean(tables, 0)
    assert list(explanation.query_terms.index) == list(explanation.pair_terms.columns) == names[0]
    np.testing.assert_allclose(explanation.scores, compute_reference_scores(reference, layer, 3), atol=1e-4)
    np.testing.assert_allclose(explanation.pair_terms, expected, atol=1e-4)
    np.testing.assert_allclose(explanation.query_terms, expected.sum(1), atol=1e-4)
    np.testing.assert_allclose(explanation.key_terms, expected.sum(0), atol=1e-4)


def get_upstream_outputs(reference, activations, layer):
    outputs = reference.compute_source_outputs(activations)
    return {name: output for name, output in outputs.items() if name == "input" or parse_member(name).layer < layer}


@pytest.mark.parametrize(
    "family", ["gpt2", "pythia", "qwen2", "qwen3", "olmo2", "gemma2", "granite", "gpt-oss", "qwen3.5"]
)
def test_terms_equal_finite_differences_of_frozen_model(get_model_and_reference, family):
    model, reference = get_model_and_reference(family)
    layer = get_head_layer(family)
    explanation = explain_attention(model, TASK, (layer, 3), "end", "key", versus=-2, check=0)
    assert_terms_match_reference(explanation, reference, layer, lambda run: get_upstream_outputs(reference, run, layer))
    assert any("soft-caps" in note for note in explanation.notes) == (family == "gemma2")
    with circuits.settings(hooks=True):
        hooked = explain_attention(model, TASK, (layer, 3), "end", "key", versus=-2, check=0)
    np.testing.assert_allclose(hooked.pair_terms, explanation.pair_terms, atol=1e-4)


@pytest.mark.parametrize(("family", "level"), [("gpt2", "neuron"), ("gemma2", "node")])
def test_ablations_equal_zeroing_in_reference_model(get_model_and_reference, backend, family, level):
    model, reference = get_model_and_reference(family)
    layer = get_head_layer(family)
    explanation = explain_attention(model, TASK, (layer, 3), "end", "key", versus=-2, level=level, check=1)
    ablations = explanation.ablations
    assert ablations["kind"].tolist() == ["leading", "random"] * 2
    assert ablations.index[2] == ("key", explanation.key_terms.drop("bias").abs().idxmax())
    for (side, name), row in ablations.iterrows():

        def build_hook(pair, side=side, name=name):
            tokens = [-1] if side == "query" else [pair.positions["key"], -2]
            site, writer_layer, unit, _ = to_patch_target(parse_member(name))
            return build_patch_hook(0, [(site, writer_layer, unit, tokens)])

        for site, column in (("scores", "score_change"), ("pattern", "attention_change")):
            ablated = compute_reference_scores(reference, layer, 3, build_hook, site)
            expected = compute_reference_scores(reference, layer, 3, site=site) - ablated
            assert row[column] == pytest.approx(expected.mean(), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_neuron_terms_equal_finite_differences(get_model_and_reference, family):
    model, reference = get_model_and_reference(family)
    nodes, neurons = (
        explain_attention(model, TASK, "a1.h3", "end", "key", versus=-2, level=level, check=0)
        for level in ("node", "neuron")
    )
    is_neuron = neurons.key_terms.index.str.startswith("m0.n")
    assert is_neuron.sum() == 37 and neurons.key_terms.sum() == pytest.approx(nodes.score, abs=1e-4)
    if family == "gemma2":  # its MLP has a post-norm and no bias
        assert neurons.key_terms[is_neuron].sum() == pytest.approx(nodes.key_terms["m0"], abs=1e-4)
        return
    weight = reference.blocks[0].mlp.c_proj.weight

    def get_outputs(activations):
        return {f"m0.n{index}": activations["neuron", 0][:, index, None] * weight[index] for index in (0, 20)}

    tables = [compute_reference_pair_terms(reference, pair, 1, 3, get_outputs)[1][:2, :2] for pair in PAIRS]
    names = ["m0.n0", "m0.n20"]
    np.testing.assert_allclose(neurons.pair_terms.loc[names, names], np.mean(tables, 0), atol=1e-5)


def test_pair_table_merges_small_neurons_and_keeps_sums(tiny_model, monkeypatch):
    full = explain_attention(tiny_model, TASK, "a2.h3", "end", "key", level="neuron", check=0)
    monkeypatch.setattr(explain, "MAX_TABLE_WRITERS", 5)
    table = explain_attention(tiny_model, TASK, "a2.h3", "end", "key", level="neuron", check=0).pair_terms
    assert set(table.columns) == {*full.key_terms.drop("bias").abs().nlargest(5).index, "bias", "other"}
    np.testing.assert_allclose(table.iloc[:6, :6], full.pair_terms.loc[table.index[:6], table.columns[:6]], atol=1e-5)
    assert table.to_numpy().sum() == pytest.approx(full.score, abs=1e-4)


@pytest.mark.parametrize(
    ("host", "other_writers"),
    [
        ("r1", ["a1.h0", "a1.h1", "a1.h2", "a1.h3", "m1"]),
        ("r2", []),
        ("mid1", ["m1"]),
        ("m0", ["input", *(f"a{layer}.h{head}" for layer, head in product((0, 1), range(4))), "m1"]),
        ("a1", ["input", "a0.h0", "a0.h1", "a0.h2", "a0.h3", "m0", "m1"]),
        ("z1", ["input", "a0.h0", "a0.h1", "a0.h2", "a0.h3", "m0", "m1"]),
    ],
)
def test_feature_terms_replace_term_of_host_component(get_model_and_reference, host, other_writers):
    model, reference = get_model_and_reference("gpt2")
    coder, layer = Autoencoder(threshold=-0.5), int(host[-1])
    explanation = explain_attention(model, TASK, "a2.h3", "end", "key", versus=-2, dictionaries={host: coder}, check=1)
    feature_names = [f"{host}.f{index}" for index in range(6)]
    assert set(explanation.key_terms.index) == {*feature_names, f"{host}.error", *other_writers, "bias"}
    np.testing.assert_allclose(explanation.scores, compute_reference_scores(reference, 2, 3), atol=1e-4)
    site = {"r": "resid", "mid": "mlp_in", "m": "mlp", "a": "attn", "z": "head"}[host[:-1]]

    def get_outputs(activations):
        features = coder.encode(activations[site, layer].flatten(1))
        directions = (
            coder.weight.T @ reference.get_output_projection(layer).weight if site == "head" else coder.weight.T
        )
        return {name: features[:, index, None] * directions[index] for index, name in enumerate(feature_names[:2])}

    tables = [compute_reference_pair_terms(reference, pair, 2, 3, get_outputs)[1] for pair in PAIRS]
    np.testing.assert_allclose(explanation.key_terms[feature_names[:2]], np.mean(tables, 0).sum(0)[:2], atol=1e-4)


def test_transcoder_terms_sum_to_its_mlp_in_inference_mode(get_model_and_reference, backend):
    model = get_model_and_reference("gemma2")[0]
    dictionaries = {"m0": circuits.Dictionary(Autoencoder(), reads="mlp_in", centred=True)}
    with torch.inference_mode():
        features = explain_attention(model, TASK, "a2.h3", "end", "key", dictionaries=dictionaries, check=1)
    expected = explain_attention(model, TASK, "a2.h3", "end", "key", check=0).key_terms["m0"]
    assert features.key_terms.filter(like="m0.").sum() == pytest.approx(expected, abs=1e-4)


def test_ablating_feature_of_head_input_equals_reference(get_model_and_reference):
    model, reference = get_model_and_reference("llama")
    coder = Autoencoder(threshold=-0.5)
    explanation = explain_attention(model, TASK, "a2.h3", "end", "key", versus=-2, dictionaries={"r2": coder}, check=7)

    def remove_feature(site, layer, resid):
        if (site, layer) != ("resid", 2):
            return None
        return torch.cat([resid[:-1], resid[-1:] - coder.encode(resid[-1:])[:, index, None] * coder.weight[:, index]])

    index = int(explanation.query_terms.filter(like=".f").abs().argmax())
    expected = explanation.score - compute_reference_scores(reference, 2, 3, lambda _: remove_feature).mean()
    assert explanation.ablations.loc[("query", f"r2.f{index}"), "score_change"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("gate", ["score", "ramp"])
def test_gated_model_has_exact_terms_and_gated_attention(get_model_and_reference, backend, gate):
    model = circuits.add_gates(get_model_and_reference("qwen3")[0], gate=gate, bias=1.5 if gate == "ramp" else 0.0)
    explanation = explain_attention(model, TASK, "a2.h3", "end", "key", check=0)
    names = [f"blocks.2.attn.{name}" for name in ("hook_attn_scores", "hook_pattern")]
    for index, pair in enumerate(PAIRS):
        cache = model.run_with_cache(torch.tensor([pair.clean]), names_filter=names)[1]
        score, weight = (float(cache[name][0, 3, -1, pair.positions["key"]]) for name in names)
        assert explanation.query_side.terms[:, index].sum() == pytest.approx(score, abs=1e-4)
        assert explanation.attention_weights[index] == pytest.approx(weight, abs=1e-5)


def test_terms_include_layer_scales():
    model = build_bridge(build_heterogeneous_model("gemma4-dense"), "gemma4")
    explanation = explain_attention(model, TASK, "a2.h1", "end", "key", versus=-2, level="neuron", check=1)
    source = build_heterogeneous_model("gemma4-dense")
    for pair, score in zip(PAIRS, explanation.scores, strict=True):
        pattern = source(torch.tensor([pair.clean]), output_attentions=True).attentions[2][0, 1, -1].detach()
        assert score == pytest.approx(float((pattern[pair.positions["key"]] / pattern[-2]).log()), abs=1e-4)


@settings(max_examples=10)
@given(st.data())
def test_terms_of_random_spans_sum_to_mean_reference_score(get_model_and_reference, data):
    model, reference = get_model_and_reference("qwen3")
    ids = data.draw(st.lists(st.integers(3, tiny.VOCAB_SIZE - 1), min_size=2, max_size=9))
    key_start, key_end, query_start, query_end = sorted(data.draw(st.integers(0, len(ids) - 1)) for _ in range(4))
    layer, head = data.draw(st.integers(0, 2)), data.draw(st.integers(0, 3))
    positions = {"keys": (key_start, key_end + 1), "queries": (query_start, query_end + 1)}
    task = Task.from_texts([ids], positions=[positions])
    explanation = explain_attention(model, task, (layer, head), "queries", "keys", check=0)
    scores = reference.run_with_cache(ids)[1]["scores", layer]
    expected = float(scores[query_start : query_end + 1, head, key_start : key_end + 1].mean())
    sums = [
        terms.to_numpy().sum() for terms in (explanation.query_terms, explanation.key_terms, explanation.pair_terms)
    ]
    np.testing.assert_allclose(sums, expected, atol=1e-4)


def test_single_text_accepts_token_indices_that_exclude_bos():
    model = tiny.attach_word_tokenizer(tiny.build_model())
    explanation = explain_attention(model, Task.from_texts(["w5 w6 w7 w8"]), "a1.h0", 2, "bos", versus=0)
    scores = model.run_with_cache(torch.tensor([[1, 5, 6, 7, 8]]))[1]["blocks.1.attn.hook_attn_scores"][0, 0, 3]
    assert explanation.score == pytest.approx(float(scores[0] - scores[1]), abs=1e-4)
    assert "nan" not in " ".join(explanation.headline()) and len(explanation.figures()) == 2


def test_half_precision_and_device_give_float32_terms(get_model_and_reference, fake_gpu):
    def compute_results(model):
        explanation = explain_attention(model, TASK, "a2.h3", "end", "span", level="neuron", check=1)
        return np.concatenate([explanation.key_terms, explanation.ablations["score_change"]])

    expected = compute_results(tiny.build_model("qwen3"))
    np.testing.assert_allclose(
        compute_results(fake_gpu.move_model(tiny.build_model("qwen3"), is_sharded=True)), expected, atol=1e-4
    )
    np.testing.assert_allclose(
        compute_results(tiny.build_model("qwen3").to(torch.bfloat16))[:-4], expected[:-4], atol=0.03
    )


def build_steered_model(build_model=tiny.build_model):
    model = build_model()
    model.add_hook("blocks.1.hook_resid_pre", lambda resid, hook: resid + 0.1 * resid.roll(1, -1))
    return model


@pytest.mark.parametrize(
    ("build_model", "cause"),
    [
        (lambda: tiny.build_model("olmo"), "clips queries and keys at clip_qkv=1.5"),
        (lambda: tiny.build_model("bloom"), "cannot be read, because .*Bloom"),
        (lambda: build_bridge(build_heterogeneous_model("gemma4-shared"), "gemma4"), "per-layer token embedding"),
        (build_steered_model, "A hook or replaced code changes the residual stream"),
        (lambda: build_steered_model(tiny.build_toy_model), "do not expose the attention scores"),
    ],
    ids=["clip", "alibi", "layer embeddings", "hook", "no score hook"],
)
def test_model_without_exact_decomposition_is_rejected_with_cause(build_model, cause):
    with pytest.raises(ValueError, match=cause):
        explain_attention(build_model(), TASK, "a2.h3", "end", "key")


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("gpt2", {"head": "m0"}, "m0 cannot be the argument head"),
        ("gpt2", {"head": ["a0.h0", "a1.h0"]}, "must be one head"),
        ("gpt2", {"head": "a3.h0"}, "The model has no a3.h0"),
        ("gpt2", {"query": "span", "key": "end"}, "'end' comes after the query 'span'"),
        ("gpt2", {"query": -2, "versus": "end"}, "comes after the query"),
        ("gpt2", {"key": "subject"}, "no position 'subject'"),
        ("gpt2", {"key": 7}, "no position '7'"),
        ("gpt2", {"key": "answer+1"}, "answer\\+1"),
        ("gpt2", {"versus": "key"}, "are the same tokens"),
        ("gpt2", {"level": "edge"}, "level is 'edge'"),
        ("gpt2", {"level": "feature"}, "No dictionary is upstream"),
        ("gpt2", {"dictionaries": {"m2": Autoencoder()}}, "No dictionary is upstream"),
        ("gpt2", {"check": -1}, "check is -1"),
        ("gpt2", {"seed": -1}, "seed is -1"),
        ("gpt-oss", {"level": "neuron"}, "mixture of experts"),
        ("gemma2", {"key": 0}, "outside the sliding window"),
        ("gemma2", {"head": "a1.h0", "query": "span", "key": 0}, "soft cap"),
    ],
)
def test_invalid_argument_is_rejected(get_model_and_reference, family, arguments, message):
    arguments = {"head": "a2.h3", "query": "end", "key": "key"} | arguments
    with pytest.raises(ValueError, match=message):
        explain_attention(get_model_and_reference(family)[0], TASK, **arguments)


def test_previous_token_head_has_largest_key_term_of_induction_head(gpt2):
    explanation = explain_attention(gpt2, tasks.copy(gpt2, 8), "5.5", "end", "source", versus="match", check=1)
    assert explanation.key_terms.idxmax() == "a4.h11"
    leading, control = explanation.ablations.loc["key"].itertuples()
    assert leading.Index == "a4.h11" and leading.low > 1 > abs(control.score_change)
