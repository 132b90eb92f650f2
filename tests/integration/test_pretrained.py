"""Pretrained models, against published values and the reference implementation."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import published_values
import pytest
import tiny
import torch
import transformers
from reference_model import ReferenceModel

import circuits
from circuits import PromptPair, Task, tasks
from circuits.prompts import splits
from circuits.prompts.encoding import encode_task

PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("site", published_values.SITES)
def test_effects_match_transformer_lens_demo(gpt2, site):
    expected = published_values.SITES[site]
    effects = circuits.patch(gpt2, published_values.DEMO, site, layers={int(name.split(".")[0]) for name in expected})
    assert effects.clean == pytest.approx(published_values.LOGIT_DIFFS, abs=1e-3)
    assert {name: effects[name] for name in expected} == pytest.approx(expected, abs=1e-3)
    assert effects.provenance.engine == "fast"


@pytest.mark.parametrize(("receivers", "expected"), published_values.PATHS)
def test_path_effects_match_reference_values(gpt2, receivers, expected):
    effects = circuits.patch_paths(gpt2, published_values.DEMO, receivers, senders=list(expected))
    assert {name: effects[name] for name in expected} == pytest.approx(expected, abs=1e-3)


def test_pythia_noise_floor_matches_float64_difference(pretrained):
    """Pythia's attention scores are so large that Hugging Face's float32 logits have an error of 2e-3."""
    model = pretrained(PYTHIA)
    float64_model = circuits.load_model(PYTHIA, device="cpu", dtype="float64")
    effects, exact = (circuits.patch(m, tasks.ioi(model, 4)) for m in (model, float64_model))
    error_ratio = np.abs(effects.values - exact.values).max() / effects.provenance.noise_floor
    assert 0.1 < error_ratio < 10  # the noise floor is an order of magnitude
    assert 'dtype="float64"' in repr(effects)


@torch.no_grad()
def compute_denoised_logit_diffs(hf_model, reference, pair, heads):
    """Run the corrupt prompt of `pair` in one batch row per element of `heads`, with that head's clean output."""
    clean_activations = reference.run_with_cache(pair.clean)[1]
    module_names = {module: name for name, module in reference.hf_model.named_modules()}

    def patch_rows(layer, _, args):
        z = args[0].unflatten(2, (reference.n_heads, -1)).clone()
        for row, head in enumerate(heads):
            if head.layer == layer:
                z[row, :, head.index] = clean_activations["head", layer][:, head.index]
        return z.flatten(2)

    with ExitStack() as hooks:
        for layer in range(reference.n_layers):
            projection = hf_model.get_submodule(module_names[reference.get_output_projection(layer)])
            hooks.enter_context(projection.register_forward_pre_hook(partial(patch_rows, layer)))
        logits = hf_model(torch.tensor([pair.corrupt] * len(heads)), use_cache=False, logits_to_keep=1).logits[:, -1]
    ((answer,),), ((wrong,),) = pair.answers, pair.wrong_answers
    return (logits[:, answer] - logits[:, wrong]).numpy()


@pytest.mark.parametrize(("name", "step"), [("gpt2", 1), (PYTHIA, 4), (SMOL, 27)])
@pytest.mark.slow
def test_head_effects_match_transformer_lens_hooks_on_mixed_length_prompts(pretrained, name, step):
    dtype = torch.float64 if name == PYTHIA else torch.float32
    model = circuits.load_model(name, device="cpu", dtype=dtype) if name == PYTHIA else pretrained(name)
    task = tasks.ioi(model, 2, seed=3)
    ids = [PromptPair(p.clean, p.corrupt, p.answers, p.wrong) for p in encode_task(model, task)]
    assert len(ids[0].clean) != len(ids[1].clean)
    reference = ReferenceModel(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype))
    effects = circuits.patch(model, task)
    assert effects.provenance.engine == "fast"
    heads = effects.members[::step]
    clean, corrupt = reference.compute_baselines(ids)
    # The eager implementation computes the softmax in float32, which is too imprecise for Pythia.
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    patched = np.stack([compute_denoised_logit_diffs(hf_model, reference, pair, heads) for pair in ids], 1)
    expected = (patched - corrupt).mean(1) / (clean - corrupt).mean()
    np.testing.assert_allclose([effects[head] for head in heads], expected, rtol=0, atol=1e-4)


def load_processed_bridge():
    model = circuits.load_model("gpt2", device="cpu")
    model.enable_compatibility_mode()
    return model


def load_hooked_transformer(method):
    from transformer_lens import HookedTransformer

    return getattr(HookedTransformer, method)("gpt2", device="cpu")


@pytest.mark.pretrained
@pytest.mark.transformer_lens
@pytest.mark.parametrize(
    ("load", "processed"),
    [
        (load_processed_bridge, True),
        pytest.param(lambda: load_hooked_transformer("from_pretrained"), True, marks=tiny.requires_hooked_transformer),
        pytest.param(
            lambda: load_hooked_transformer("from_pretrained_no_processing"),
            False,
            marks=tiny.requires_hooked_transformer,
        ),
    ],
)
def test_processed_and_hooked_transformer_models_reproduce_published_effects(load, processed):
    model = load()
    effects = circuits.patch(model, published_values.DEMO, layers=[5, 10])
    assert effects.provenance.engine == "fast"
    assert [effects["5.5"], effects["10.7"]] == pytest.approx([0.3435, -0.4799], abs=1e-3)
    assert circuits.attribute(model, published_values.DEMO, steps=1)["a9.h9->logits"] == pytest.approx(0.8395, abs=1e-3)
    if processed:
        with pytest.raises(ValueError, match="weights are processed"):
            circuits.add_gates(model)
    else:
        open_gates = circuits.add_gates(model, bias=np.inf)
        assert circuits.patch(open_gates, published_values.DEMO, layers=5)["5.5"] == pytest.approx(0.3435, abs=1e-3)


@pytest.mark.slow
def test_trace_recovers_ioi_stages_in_order(gpt2):
    trace = circuits.trace_paths(gpt2, tasks.ioi(gpt2, 8))
    stage = {str(head): index for index, heads in enumerate(trace.stages) for head in heads}
    assert [stage[name] for name in ("a9.h9", "a9.h6", "a10.h7", "a8.h6", "a8.h10", "a5.h5")] == [0, 0, 0, 1, 1, 2]
    assert {"a9.h9->logits", "a8.h6->a9.h9<q>", "a5.h5->a8.h6<v>"} <= set(map(str, trace.edges))
    assert any(edge.source.site == "input" for edge in trace.edges)


@pytest.fixture
def split_by_index(monkeypatch):
    """Split pairs by their index in the task, which gives the partitions on which these tests' bounds were set.

    A circuit's held-out score varies with the held-out templates by more than those bounds allow.
    """
    monkeypatch.setattr(splits, "argsort_pairs", lambda pairs: list(range(len(pairs))))


@pytest.mark.slow
def test_ioi_head_circuit_is_small_and_faithful(gpt2, split_by_index):
    circuit = circuits.find_circuit(gpt2, tasks.ioi(gpt2))
    assert len(circuit) <= 14 and 0.85 <= circuit.faithfulness.explained <= 1.15
    assert circuit.evidence.random.max() < 0.3
    assert "a10.h7" in circuit or "a10.h7" in map(str, circuit.evidence.opposing)


@pytest.mark.slow
def test_ioi_search_by_position_recovers_known_head_positions(gpt2, split_by_index):
    circuit = circuits.find_circuit(gpt2, tasks.ioi(gpt2), by_position=True)
    assert len(circuit) <= 16 and 0.85 <= circuit.faithfulness.explained <= 1.15
    assert {"a9.h9@end", "a8.h6@end", "a8.h10@end", "a5.h5@S2"} <= set(map(str, circuit))


@pytest.mark.slow
def test_greater_than_baselines_match_eap_ig_notebook(gpt2, public_data):
    """The expected values are from the EAP-IG notebook (Hanna et al.)."""
    summary = circuits.summarize(gpt2, Task.from_file(public_data / "eap_greater_than.csv"))
    assert (summary.clean.mean(), summary.corrupt.mean()) == pytest.approx((0.81432, -0.45657), abs=1e-3)


def test_ids_from_different_tokenizer_are_rejected(gpt2, public_data):
    task = Task.from_file(public_data / "eap_ioi_llama.csv")
    with pytest.raises(ValueError, match="line .* another tokenizer"):
        circuits.patch(gpt2, task)
    in_range = task.select(i for i, pair in enumerate(task) if max(pair.answer, pair.wrong) < 50257)
    with pytest.raises(ValueError, match="decodes to .* another tokenizer"):
        circuits.patch(gpt2, in_range.aligned(gpt2))


@pytest.mark.parametrize("name", ["gpt2", PYTHIA, SMOL])
@pytest.mark.parametrize(
    "build", [tasks.ioi, tasks.ioi_long, tasks.greater_than, tasks.docstring, tasks.copy, tasks.facts]
)
@pytest.mark.slow
def test_built_in_tasks_encode_with_each_tokenizer(pretrained, name, build):
    model = pretrained(name)
    task = build(model, 128)
    assert len(set(task)) == 128 and task == build(model, 128) != build(model, 128, seed=1)
    encoded = encode_task(model, task)
    assert all(pair.clean != pair.corrupt and pair.bos for pair in encoded)
    assert build is not tasks.ioi_long or min(len(pair.clean) for pair in encoded) >= 40
    if name != PYTHIA or build in (tasks.copy, tasks.greater_than):
        assert circuits.summarize(model, task[:4]).gap > 0


@pytest.mark.parametrize("corruption", ["third", "swap", "abc"])
def test_ioi_corruption_changes_only_expected_positions(gpt2, corruption):
    task = tasks.ioi(gpt2, 80, corruption=corruption)
    assert len({pair.template for pair in task}) >= 15
    orders = set()
    for pair in encode_task(gpt2, task):
        io, s1, after, s2, end = (pair.positions[name][0] for name in ("IO", "S1", "S1+1", "S2", "end"))
        assert (pair.clean[io],) == pair.answers[0] and (pair.clean[s1],) == (pair.clean[s2],) == pair.wrong[0]
        assert (after, end) == (s1 + 1, len(pair.clean) - 1)
        differing = {i for i, (a, b) in enumerate(zip(pair.clean, pair.corrupt, strict=True)) if a != b}
        assert differing == ({io, s1, s2} if corruption == "abc" else {s2})
        assert (pair.corrupt[s2] == pair.clean[io]) == (corruption == "swap")
        orders.add(io < s1)
    assert orders == {True, False}


def test_greater_than_metric_supports_single_digit_tokens(pretrained):
    model = pretrained(SMOL)
    task = tasks.greater_than(model, 1)
    (pair,) = encode_task(model, task)
    summary = circuits.summarize(model, task)
    digits = [model.tokenizer.convert_tokens_to_ids(str(d)) for d in range(10)]
    probs = model(torch.tensor([[*pair.clean, d] for d in digits])).detach().softmax(-1)
    years = (probs[0, -2, digits][:, None] * probs[:, -1, digits]).flatten()
    start_year = len(pair.wrong) - 1
    assert summary.clean[0] == pytest.approx(
        float(years[start_year + 1 :].sum() - years[: start_year + 1].sum()), abs=1e-4
    )


def test_from_template_drops_multi_token_words_and_names_positions(gpt2):
    words = {"A B": ["cat", "dog", "horse", "aardvark", "bird"], "place": ["barn", "garden"]}
    task = tasks.from_template(
        gpt2,
        "A {A} is in the {place}. I saw the",
        "A {B} is in the {place}. I saw the",
        "{A}",
        "{B}",
        words=words,
        n=24,
    )
    assert len(task) == 24 and not any("aardvark" in pair.clean for pair in task)
    assert task[0].positions == {"A": 1, "place": 5, "end": 9}
    assert circuits.summarize(gpt2, task).can_do
    with pytest.raises(ValueError, match="Only 24 different pairs"):
        tasks.from_template(gpt2, "A {A} in the {place}", "A {B} in the {place}", "{A}", words=words, n=25)
