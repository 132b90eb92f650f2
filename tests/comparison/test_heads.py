"""`compare_heads` on copies, on permuted heads, and against the reference model."""

import numpy as np
import planted
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_model import ReferenceModel

import circuits
from circuits import Task, compare_heads
from circuits.engine.heads import head_similarity
from circuits.models.bridges import build_bridge

pytest_plugins = ["fake_gpu"]
pytestmark = pytest.mark.filterwarnings("ignore:The gap between")
TASK = tiny.build_task(6, lengths=(5, 6))


@torch.no_grad()
def permute_heads(source, layer, order):
    """Return the GPT-2 model `source` with its head `order[i]` of `layer` moved to index i, which changes no logit."""
    attention = source.transformer.h[layer].attn
    columns = torch.arange(source.config.n_embd).view(4, -1)[list(order)].flatten()
    for parameter in (attention.c_attn.weight, attention.c_attn.bias):
        parameter.copy_(parameter.unflatten(-1, (3, -1))[..., columns].flatten(-2))
    attention.c_proj.weight.copy_(attention.c_proj.weight[columns])
    return build_bridge(source, "permuted")


def build_fine_tune(family):
    source = tiny.build_hugging_face_model(family)
    with torch.no_grad():
        for weight, noise in zip(
            source.parameters(), tiny.build_hugging_face_model(family, 1).parameters(), strict=True
        ):
            weight.lerp_(noise, 0.1)
    return source


def test_two_copies_have_no_difference_and_no_moved_head():
    """The doubled model has pairs of nearly identical heads, each of which must still match itself."""
    models = {label: planted.build_model(doubled=True) for label in ("first", "second")}
    comparison = compare_heads(models, planted.build_task(12))
    frame = comparison.to_frame()
    np.testing.assert_allclose(frame[["difference", "low", "high", "attention_distance"]], 0, atol=1e-6)
    np.testing.assert_allclose(frame[["output_cosine", "output_ratio", "similarity"]], 1, atol=1e-5)
    assert frame["match"].tolist() == frame.index.tolist() and not comparison.moved
    assert comparison.findings()[0].startswith("0 of 8 heads")


@settings(max_examples=3)
@given(st.integers(0, 2), st.permutations(range(4)))
def test_permuted_heads_are_matched_with_their_new_index(tiny_model, layer, order):
    permuted = permute_heads(tiny.build_hugging_face_model("gpt2"), layer, order)
    comparison = compare_heads({"base": tiny_model, "permuted": permuted}, TASK)
    expected = {f"a{layer}.h{old}": f"a{layer}.h{new}" for new, old in enumerate(order) if new != old}
    frame = comparison.to_frame()
    assert comparison.moved == expected
    np.testing.assert_allclose(frame["match_similarity"], 1, atol=1e-4)
    np.testing.assert_allclose(frame["match_effect"], frame["base"], atol=1e-3)


def test_zeroed_head_is_not_reported_as_moved(tiny_model):
    source = tiny.build_hugging_face_model("gpt2")
    with torch.no_grad():
        attention = source.transformer.h[2].attn
        attention.c_proj.weight[:6] = 0
        attention.c_attn.weight[:, :6] *= -20
    comparison = compare_heads({"base": tiny_model, "silenced": build_bridge(source, "silenced")}, TASK)
    row = comparison.to_frame().loc["a2.h0"]
    assert row["match_similarity"] > row["similarity"] + 0.1 and not comparison.moved


def test_moved_circuit_head_has_significant_difference():
    permuted = permute_heads(planted.build_huggingface_model(), 1, [0, 1, 3, 2])
    comparison = compare_heads({"base": planted.build_model(), "permuted": permuted}, planted.build_task(12))
    frame = comparison.top(2).sort_index()
    np.testing.assert_allclose(frame["difference"], [-1.05, 1.05], atol=0.05)
    assert frame.loc["a1.h2", "high"] < -0.9 and comparison.moved == {"a1.h2": "a1.h3", "a1.h3": "a1.h2"}
    assert len(comparison.plot().data[2].x) == 2


@pytest.mark.parametrize(("family", "backend"), [("gpt2", "hooks"), ("gemma2", "fast")], indirect=["backend"])
def test_attention_and_outputs_equal_reference(get_model_and_reference, backend, family, monkeypatch):
    monkeypatch.setattr(head_similarity, "TOKEN_BLOCK_SIZE", 4)
    model, reference = get_model_and_reference(family)
    models = {"base": model, "tuned": build_bridge(build_fine_tune(family), "tuned")}
    comparison = compare_heads(models, TASK)
    patterns, outputs = [], []
    for source in (reference, ReferenceModel(build_fine_tune(family))):
        runs = [source.run_with_cache(pair.clean)[1] for pair in TASK]
        patterns.append([run["pattern", 1][1:, 2] for run in runs])
        head_outputs = [source.compute_source_outputs(run)["a1.h2"][1:] for run in runs]
        outputs.append([output - torch.cat(head_outputs).mean(0) for output in head_outputs])
    distances = [(first - second).abs().sum(1).mean() / 2 for first, second in zip(*patterns, strict=True)]
    cosines = [
        torch.cosine_similarity(first.flatten(), second.flatten(), 0) for first, second in zip(*outputs, strict=True)
    ]
    base_norm, tuned_norm = (sum(output.square().sum(1).mean().sqrt() for output in rows) for rows in outputs)
    row = comparison.to_frame().loc["a1.h2"]
    actual = row[["attention_distance", "output_cosine", "output_ratio"]].astype(float)
    np.testing.assert_allclose(actual, [np.mean(distances), np.mean(cosines), tuned_norm / base_norm], atol=1e-4)
    assert row["difference"] == pytest.approx(
        circuits.patch(models["tuned"], TASK, layers=1)["a1.h2"] - circuits.patch(model, TASK, layers=1)["a1.h2"],
        abs=1e-3,
    )


def test_interval_equals_paired_bootstrap_of_both_ratios(tiny_model):
    task = tiny.orient_pairs(tiny_model, tiny.build_task(80, lengths=(5, 5)))
    comparison = compare_heads({"base": tiny_model, "tuned": build_bridge(build_fine_tune("gpt2"), "tuned")}, task)
    indices = np.random.default_rng(1).integers(80, size=(4000, 80))
    resampled = []
    for effects in comparison.effects.values():
        gaps = effects.clean - effects.corrupt
        resampled.append(effects.per_prompt[:, indices].mean(2) * gaps.mean() / gaps[indices].mean(1))
    frame = comparison.to_frame()
    low, high = np.quantile(resampled[1] - resampled[0], [0.025, 0.975], axis=1)
    np.testing.assert_allclose(frame["high"] - frame["low"], high - low, rtol=0.15)
    assert (high - low < 3.92 * np.hypot(*np.std(resampled, 2))).all()  # the unpaired interval is wider


def test_closed_gates_count_as_attention_to_first_token_and_give_zero_output(tiny_model):
    task = Task.from_texts([pair.clean for pair in TASK])
    models = {"dense": tiny_model, "closed": circuits.add_gates(tiny_model, bias=-1e4)}
    frame = compare_heads(models, task, ablation="zero").to_frame()
    patterns = [
        circuits.attention_patterns(tiny_model, TASK, "a1.h2", pair=index).patterns["clean"] for index in range(6)
    ]
    expected = np.mean([1 - pattern[0, 1:, 0].mean() for pattern in patterns])
    assert frame.loc["a1.h2", "attention_distance"] == pytest.approx(expected, abs=1e-5)
    np.testing.assert_allclose(frame[["closed", "output_cosine", "output_ratio"]], 0, atol=1e-5)
    np.testing.assert_allclose(
        frame["difference"], -circuits.patch(tiny_model, task, ablation="zero").values, atol=1e-5
    )
    assert frame["low"].notna().all()


def test_each_model_is_ablated_with_its_own_means():
    models, task = (
        {"single": planted.build_model(), "doubled": planted.build_model(doubled=True)},
        planted.build_task(4),
    )
    windows = torch.randint(planted.VOCAB_SIZE, (4, 6), generator=torch.Generator().manual_seed(0))
    means = {label: circuits.compute_means(model, windows) for label, model in models.items()}
    expected = circuits.patch(models["doubled"], task, ablation=means["doubled"]).values
    np.testing.assert_allclose(compare_heads(models, task, ablation=means).to_frame()["doubled"], expected, atol=1e-6)
    with pytest.raises(ValueError, match="belong to one model"):
        compare_heads(models, task, ablation=means["single"])


def test_family_whose_pattern_hook_follows_its_head_output_is_compared():
    model = tiny.build_model("gptj")
    frame = compare_heads({"first": model, "second": model}, TASK[:1]).to_frame()
    np.testing.assert_allclose(frame["similarity"], 1, atol=1e-5)


def test_models_can_differ_in_device_and_dtype(fake_gpu):
    models = {"device": fake_gpu.move_model(planted.build_model()), "half": planted.build_model().to(torch.bfloat16)}
    row = compare_heads(models, planted.build_task(8)).to_frame().loc["a1.h2"]
    assert abs(row["difference"]) < 0.05 and row["similarity"] > 0.99


def test_incomparable_arguments_are_rejected(tiny_model):
    words = [f"w{index}" for index in range(tiny.VOCAB_SIZE)]
    first, second = (tiny.attach_word_tokenizer(tiny.build_model(), order, None) for order in (words, words[::-1]))
    closed = circuits.add_gates(planted.build_model(), bias=-1e4)
    for models, task, message in [
        ({"only": tiny_model}, TASK, "exactly two models"),
        ([tiny_model, tiny_model], TASK, "exactly two models"),
        ({"low": tiny_model, "high": tiny_model}, TASK, "label 'low' is the name of a column"),
        ({"a": tiny_model, "b": planted.build_model()}, planted.build_task(4), "same heads and d_model"),
        ({"a": first, "b": second}, Task.from_texts(["w3 w4"]), "tokenise the prompt or its answers differently"),
        ({"a": tiny_model, "b": tiny_model}, Task([circuits.PromptPair([3], [4], 5, 6)]), "has 1 token"),
        ({"a": planted.build_model(), "b": closed}, planted.build_task(4), "In b: .* same mean metric"),
    ]:
        with pytest.raises(ValueError, match=message):
            compare_heads(models, task)
