"""Test the explorer's state and view data from Python, without a browser."""

import json

import numpy as np
import planted
import pytest
import tiny

import circuits
from circuits.discovery.connectivity import PATH_INTEGRATION_STEPS
from circuits.explorer.pair_state import PairState
from circuits.model_dimensions import ModelDimensions


@pytest.fixture(scope="module")
def planted_model():
    """The planted model, with a tokenizer over the letters a to h. Tests must not modify it."""
    return tiny.attach_word_tokenizer(planted.build_model(), list("abcdefgh"), bos=None)


@pytest.fixture
def explorer(planted_model):
    return circuits.explore(planted_model, planted.build_task(4), planted.HEADS)


def get_model_view(explorer):
    return explorer.view["models"][0]


def test_view_matches_public_api_results(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = tiny.orient_pairs(model, tiny.build_task(6))
    explorer = circuits.explore(model, task, ["0.1", "2.0"])
    explorer.head = (1, 2)
    explorer.prompt = 3
    view = get_model_view(explorer)
    single_pair = task[3:4]

    for row in view["attention_rows"]:
        _, activations = reference.run_with_cache(getattr(task[3], row["side"]))
        np.testing.assert_allclose(row["attention"], activations["pattern", 1][-1, 2], atol=1e-4)

    token_effects = circuits.patch(model, single_pair, layers=1, direction="noise", by_position="tokens")
    gap_ratio = (token_effects.clean - token_effects.corrupt)[0] / circuits.summarize(model, task).gap
    np.testing.assert_allclose(view["token_effects"], token_effects.values.reshape(4, -1)[2] * gap_ratio, atol=1e-3)
    links = circuits.attribute(model, single_pair, "link", layers=1, check=10**4).to_frame()
    is_displayed = (links["head"] == 2) & (links["position"] == str(len(task[3].clean) - 1))
    np.testing.assert_allclose(view["link_effects"], links[is_displayed]["effect"] * gap_ratio, atol=1e-3)

    effect_and_interval = circuits.patch(model, task).to_frame().loc["a1.h2"].iloc[:3].astype(float)
    np.testing.assert_allclose(view["effect"], effect_and_interval, atol=1e-4)
    promoted_tokens = [token for token, _ in view["direct_logits"]["promotes"]]
    assert promoted_tokens == list(circuits.top_tokens(model, single_pair, "1.2").names[:5])

    edge_frame = circuits.attribute(model, task, steps=PATH_INTEGRATION_STEPS).to_frame()
    incoming_effects = edge_frame.filter(like="->a1.h2", axis=0)["effect"]
    expected = incoming_effects[incoming_effects.abs().nlargest(4).index]
    np.testing.assert_allclose([effect for *_, effect in view["upstream"]], expected, atol=1e-5)
    explorer.exact_edges_node = "a1.h2"
    source, site, exact_effect = get_model_view(explorer)["upstream"][0]
    remaining_edges = circuits.Circuit(ModelDimensions.from_model(model).edges) - [f"{source}->a1.h2<{site}>"]
    assert exact_effect == pytest.approx(1 - circuits.evaluate(model, task, remaining_edges).explained, abs=1e-4)

    faithfulness = circuits.evaluate(model, task, explorer.circuit)
    assert explorer.view["pair_order"] == list(np.argsort(-np.abs(faithfulness.circuit - faithfulness.full)))
    assert view["faithfulness"]["explained"] == pytest.approx(faithfulness.explained, abs=1e-5)
    json.dumps(explorer.view, allow_nan=False)


def test_custom_prompt_displays_model_and_circuit_predictions(planted_model):
    explorer = circuits.explore(planted_model, planted.build_task(16))

    def get_top_predictions():
        return [tokens[0] for tokens in get_model_view(explorer)["predictions"].values()]

    explorer.custom_prompts = ["c a b", "f a b"]
    assert [token for token, _ in get_top_predictions()] == ["c", "c"]
    explorer.circuit = ["0.1"]
    assert [token for token, _ in get_top_predictions()] == ["c", "f"]

    explorer.custom_prompts = ["d a b", ""]  # without a corrupt prompt, the excluded head is mean-ablated
    (model_token, model_probability), (_, circuit_probability) = get_top_predictions()
    assert model_token == "d"
    assert model_probability > 0.9
    assert circuit_probability < 0.6
    assert len(get_model_view(explorer)["attention_rows"]) == 1

    with pytest.raises(ValueError, match="context is 6"):
        explorer.custom_prompts = ["a " * 9, ""]
    assert "Shorten" in explorer.view["error"]


def test_labels_appear_in_graph_view_and_circuit_plot(explorer):
    explorer.labels = {"0.1": "mover"}
    assert "0.1 mover" in [caption for _, caption, *_ in get_model_view(explorer)["graph"]["boxes"]]
    assert "mover" in explorer.circuit.plot().to_json()


@pytest.mark.parametrize("scope", [{"layers": [1]}, {"ablation": "mean"}, {"layers": [1], "ablation": "zero"}], ids=str)
def test_circuit_layers_and_ablation_are_preserved(scope):
    model = planted.build_model()
    task = planted.build_task(32)
    circuit = circuits.Circuit(["1.2", "1.3"], **scope)
    expected = circuits.evaluate(model, task, circuit)
    reassigned_explorer = circuits.explore(model, task, ["0.0"])
    reassigned_explorer.circuit = circuit
    for explorer in (reassigned_explorer, circuits.explore(model, task, circuit)):
        assert explorer.circuit == circuit
        np.testing.assert_allclose(explorer.faithfulness["planted"].circuit, expected.circuit, atol=1e-4)
        assert get_model_view(explorer)["faithfulness"]["explained"] == pytest.approx(expected.explained, abs=1e-4)
    if "layers" in scope:
        top_token, _ = get_model_view(reassigned_explorer)["predictions"]["circuit"][0]
        assert top_token == str(task[reassigned_explorer.prompt].answer)
        with pytest.raises(ValueError, match=r"a0.h1 is outside the circuit's layers \[1\]"):
            reassigned_explorer.members = ["0.1"]


def test_circuit_assignment_merges_labels(explorer):
    explorer.labels = {"1.0": "opponent", "0.1": "old"}
    explorer.circuit = circuits.Circuit(["0.1", "1.2"]).labelled({"0.1": "mover", "m0": "detokenizer"})
    assert explorer.circuit.labels == {"a1.h0": "opponent", "a0.h1": "mover", "m0": "detokenizer"}


@pytest.mark.slow
def test_initial_ioi_circuit_is_small_and_faithful(gpt2):
    (faithfulness,) = circuits.explore(gpt2, circuits.tasks.ioi(gpt2, 16)).faithfulness.values()
    assert faithfulness.explained == pytest.approx(1, abs=0.1)
    assert faithfulness.size <= 24


def test_circuit_is_shared_across_multiple_models():
    model = planted.build_model()
    task = planted.build_task(12)
    explorer = circuits.explore({"dense": model, "opposed": planted.build_model(opposition=0.5)}, task)
    assert explorer.circuit == circuits.Circuit(planted.HEADS)
    assert len(explorer.view["models"]) == 2
    explorer.circuit -= ["0.1"]
    assert all(abs(result.explained) < 0.05 for result in explorer.faithfulness.values())
    with pytest.raises(ValueError, match="same numbers of layers"):
        circuits.explore({"a": model, "b": tiny.build_model()}, task)
    with pytest.raises(ValueError, match="has no a7.h0"):
        explorer.head = "7.0"


def test_view_reports_reason_for_unsupported_edges():
    explorer = circuits.explore(tiny.build_model("deepseek-v3"), tiny.build_task())
    assert "does not expose" in get_model_view(explorer)["edge_error"]


@pytest.mark.parametrize("uses_hook", [False, True])
def test_modified_model_is_remeasured(uses_hook):
    model = planted.build_model()
    output_scale = 1.0
    if uses_hook:
        model.add_hook("blocks.1.attn.hook_z", lambda z, hook: z * output_scale)
    explorer = circuits.explore(model, planted.build_task(8))
    original_metric = explorer.effects["planted"].clean
    output_scale = 0.5
    if not uses_hook:
        model.blocks[1].attn.o.original_component.weight.data /= 2
    explorer.head = "1.0"
    np.testing.assert_allclose(explorer.effects["planted"].clean, original_metric / 2, atol=0.1)


def test_interrupt_is_displayed_and_next_update_succeeds(explorer, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PairState, "compute_token_effects", raise_interrupt)
        explorer.head = "1.0"
    assert "KeyboardInterrupt" in explorer.view["error"]
    explorer.head = "1.1"
    assert "error" not in explorer.view
    assert explorer.view["selection"]["node"] == "a1.h1"


def test_explorer_rejects_corpus_means_and_resampling(explorer, planted_model):
    for ablation in (circuits.compute_means(planted_model, planted.build_task(8)), "corpus_mean", "resample"):
        with pytest.raises(ValueError, match="explorer supports only"):
            explorer.circuit = circuits.Circuit(["a0.h1"], ablation=ablation)
    with pytest.raises(ValueError, match="explorer supports only"):
        explorer.ablation = "resample"
    assert explorer.ablation == "corrupt"


def test_mlp_and_logits_list_their_own_effects_and_edges(tiny_model):
    task = tiny.orient_pairs(tiny_model, tiny.build_task(6))
    explorer = circuits.explore(tiny_model, task, ["0.1"])
    edge_effects = circuits.attribute(tiny_model, task, steps=PATH_INTEGRATION_STEPS, check=0).to_frame()["effect"]
    for node, field, pattern in [
        ("logits", "upstream", "->logits$"),
        ("m1", "upstream", "->m1$"),
        ("m1", "downstream", "^m1->"),
        ("input", "downstream", "^input->"),
    ]:
        explorer.node = node
        expected = edge_effects.filter(regex=pattern).sort_values(key=abs, ascending=False).head(4)
        np.testing.assert_allclose([effect for *_, effect in get_model_view(explorer)[field]], expected, atol=1e-5)
    explorer.node = "m1"
    expected = circuits.patch(tiny_model, task, "mlp").to_frame().loc["m1", ["effect", "low", "high"]].astype(float)
    np.testing.assert_allclose(get_model_view(explorer)["effect"], expected, atol=1e-4)
    assert explorer.head is None
    for name in ("m1.n3", "m1@end", "a0.h1->m1"):
        with pytest.raises(ValueError, match="must be a head, an MLP"):
            explorer.node = name


@pytest.mark.filterwarnings("ignore:.*tokens")
@pytest.mark.parametrize(("has_answers", "ablation"), [(False, None), (False, "zero"), (True, "corpus")])
def test_unpaired_view_matches_public_api_results(tiny_model, has_answers, ablation):
    pairs = tiny.build_task(6)
    answers = [pair.answer for pair in pairs] if has_answers else None
    task = circuits.Task.from_texts([pair.clean for pair in pairs], answers=answers)
    if ablation == "corpus":
        ablation = circuits.compute_means(tiny_model, tiny.build_task(8, seed=1))
    explorer = circuits.explore(tiny_model, task, ablation=ablation)
    explorer.circuit = ["0.1", "2.0"]
    explorer.head, explorer.prompt = "1.2", 3
    view = get_model_view(explorer)

    expected = circuits.patch(tiny_model, task, ablation=ablation).to_frame().loc["a1.h2", ["effect", "low", "high"]]
    np.testing.assert_allclose(view["effect"], expected.astype(float), atol=1e-5)
    assert explorer.view["units"]["task"] == f"nats of {task.metric}"
    pair_ablation = ablation or circuits.compute_means(tiny_model, task)  # the means of all texts
    token_effects = circuits.patch(tiny_model, task[3:4], layers=1, by_position="tokens", ablation=pair_ablation)
    np.testing.assert_allclose(view["token_effects"], token_effects.values.reshape(4, -1)[2], atol=1e-5)
    faithfulness = circuits.evaluate(tiny_model, task, explorer.circuit)
    assert view["faithfulness"]["explained"] == pytest.approx(faithfulness.explained, abs=1e-3)
    assert view["metric_values"]["circuit"] == pytest.approx(faithfulness.circuit[3], abs=1e-4)
    assert bool(view["predictions"]) == has_answers
    assert len(view["attention_rows"]) == 1


@pytest.mark.filterwarnings("ignore:.*tokens")
def test_unpaired_predictions_use_the_means_of_all_texts(planted_model):
    task = circuits.Task.from_texts(["a b c", "d b c", "e f c", "g a a"], answers=list("adeg"))
    explorer = circuits.explore(planted_model, task, ["1.2"])
    explorer.prompt = 1
    expected = np.exp(circuits.evaluate(planted_model, task, explorer.circuit).circuit[1])
    assert dict(get_model_view(explorer)["predictions"]["circuit"])["d"] == pytest.approx(expected, abs=1e-4)
    explorer.custom_prompts = ["d b c", ""]
    assert dict(get_model_view(explorer)["predictions"]["circuit"])["d"] == pytest.approx(expected, abs=1e-4)
    other_means = circuits.compute_means(planted_model, "a b c")
    with pytest.raises(ValueError, match="other means"):
        explorer.circuit = circuits.Circuit(["1.2"], ablation=other_means)
    with pytest.raises(ValueError, match="means are of one model"):
        circuits.explore({"a": planted_model, "b": planted_model}, task, ablation=other_means)
    with pytest.raises(ValueError, match="task is unpaired"):
        explorer.custom_prompts = ["d b c", "a b c"]
    with pytest.raises(ValueError, match="ablation is given"):
        circuits.explore(planted_model, planted.build_task(4), ablation="zero")


def test_internal_metric_omits_predictions_and_downstream_edges(tiny_model):
    task = tiny.build_task(6, metric=circuits.AttentionMetric("a1.h2", "end", 0))
    explorer = circuits.explore(tiny_model, task)
    explorer.head = "0.1"
    view = get_model_view(explorer)
    assert view["effect"][0] == pytest.approx(circuits.patch(tiny_model, task)["a0.h1"], abs=1e-4)
    assert not view["predictions"]
    assert {reader for _, reader, *_ in view["graph"]["lines"]} <= {"a0.h0", "a0.h1", "a0.h2", "a0.h3", "m0", "a1.h2"}
    explorer.head = "1.2"
    attention = get_model_view(explorer)["attention_rows"][0]["attention"]
    assert view["metric_values"]["model"] == pytest.approx(attention[0], abs=1e-5)


@pytest.mark.parametrize("key", [0, 2])
def test_explanation_is_of_the_selected_tokens_with_bos(get_model_and_reference, key):
    model = tiny.attach_word_tokenizer(tiny.build_model())
    explorer = circuits.explore(
        model, circuits.Task([circuits.PromptPair("w3 w4 w5 w6", "w3 w7 w5 w6", "w8", "w9")]), []
    )
    explorer.head, explorer.query, explorer.key = "1.2", 3, key
    _, activations = get_model_and_reference()[1].run_with_cache([1, 3, 4, 5, 6])
    attention = np.asarray(activations["pattern", 1][3, 2])
    versus = max({0, 1, 2, 3} - {key}, key=attention.__getitem__)
    view = get_model_view(explorer)["explanation"]
    assert (view["versus"], view["attention"]) == (versus, pytest.approx(attention[key], abs=1e-5))
    assert view["score"] == pytest.approx(np.log(attention[key] / attention[versus]), abs=1e-4)
    for side in view["sides"].values():
        assert sum(term for _, term, _ in side["terms"]) + side["other"] == pytest.approx(view["score"], abs=1e-4)
    assert explorer.explanation["tiny-gpt2"].score == view["score"]

    explorer.key = 4
    assert "after the query" in get_model_view(explorer)["explanation"]["error"]
    explorer.query = 4
    assert explorer.key is None and not explorer.explanation
