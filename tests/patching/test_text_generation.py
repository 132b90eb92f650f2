"""Tests of `generate_text` against Hugging Face's `generate` with hooks, and against the reference implementation."""

from collections import Counter

import pytest
import tiny
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from invariance_cases import Autoencoder
from reference_edits import VECTOR, compute_reference_means, generate_greedily
from reference_model import ReferenceModel
from text_models import CHAT_MODEL_NAME

import circuits
from circuits import CopyFrom, PromptPair, Task

pytest_plugins = ["fake_gpu"]
PROMPTS = [[4, 5, 6], [7, 8, 9, 10, 11, 12, 13], [14], [20, 21, 22]]
VARIANTS = {
    "head": {"a1.h2": "zero"},
    "steering": {"r2@answer": lambda x, _: x + 3 * VECTOR},
    "neuron": {"m0.n3": lambda x, _: 5 - x},
}
PAIRED_VARIANTS = {
    "corrupt": {"a0.h1": "corrupt", "m1@answer": "corrupt"},
    "other": {"r1": lambda x, other: 3 * other - 2 * x, "r2@answer+1": "zero"},
    "grouped heads": {"a0.h1<v>": lambda x, _: -6 * x, "a1.h2<v>@span": "corrupt", "a1.h0<k>": "zero"},
    "pattern": {"a0.h1<pattern>": lambda x, _: -6 * x, "a1.h0<pattern>": "corrupt"},
    "copy": {"r1@answer": CopyFrom(1), "r1@1": CopyFrom("end"), "a2.h1<v>@0": CopyFrom(2)},
    "links": {"a0.h1@answer<-span": lambda x, other: other - 20 * x, "a1.h3@end<-0": "zero", "a1.h2@end<-2": "corrupt"},
}


def generate_with_hooks(hf_model, reference, prompt, label):
    """Return the tokens of Hugging Face's cached `generate`, with PyTorch hooks for the entry `label` of `VARIANTS`."""

    def edit_input(_, args):
        x = args[0].clone()
        if label == "head":
            x.unflatten(-1, (4, -1))[..., 2, :] = 0
        elif label == "steering":
            x[:, -1] += 3 * VECTOR
        elif label == "neuron":
            x[..., 3] = 5 - x[..., 3]
        return (x, *args[1:])

    mlp = reference.blocks[0].mlp
    modules = {"head": reference.get_output_projection(1), "steering": reference.blocks[2]}
    module = modules.get(label) or getattr(mlp, "down_proj", None) or mlp.c_proj
    name = next(name for name, candidate in reference.hf_model.named_modules() if candidate is module)
    ids = torch.tensor([prompt])
    with hf_model.get_submodule(name).register_forward_pre_hook(edit_input):
        output = hf_model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, do_sample=False)
    return tuple(output[0, len(prompt) :].tolist())


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])  # the sliding window of gemma2 is 5 tokens
def test_greedy_generation_matches_hugging_face_generate_with_hooks(get_model_and_reference, family):
    model, reference = get_model_and_reference(family)
    hf_model = tiny.build_hugging_face_model(family)
    baseline, *expected = (
        tuple(generate_with_hooks(hf_model, reference, prompt, label) for prompt in PROMPTS)
        for label in (None, *VARIANTS)
    )
    assert len({baseline, *expected}) == 4
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            result = circuits.generate_text(model, PROMPTS, VARIANTS, max_new_tokens=9)
        assert result.provenance.engine.startswith("hooks" if uses_hooks else "fast")
        assert result.baseline_token_ids == baseline
        assert result.token_ids == tuple(expected)


def test_paired_edits_match_reference(get_model_and_reference):
    model, reference = get_model_and_reference("mistral")
    task = tiny.build_task(3, lengths=(4, 7))
    expected = tuple(
        tuple(generate_greedily(reference, pair, edits, 5) for pair in task) for edits in PAIRED_VARIANTS.values()
    )
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            result = circuits.generate_text(model, task, PAIRED_VARIANTS, max_new_tokens=5, stop_at_eos=False)
        assert result.token_ids == expected
        assert result.baseline_token_ids not in expected


def test_edge_edits_match_reference(get_model_and_reference):
    model, reference = get_model_and_reference("mistral")
    task = tiny.build_task(1, lengths=(4, 4))
    edits = {"a0.h1->a2.h1<v>": lambda x, _: -40 * x, "m0->a1.h0<k>": "corrupt", "m2->logits@answer+2": "zero"}
    expected = generate_greedily(reference, task[0], edits, 4)
    for uses_hooks in (False, True):
        with circuits.settings(hooks=uses_hooks):
            result = circuits.generate_text(model, task, edits, max_new_tokens=4, stop_at_eos=False)
        assert result.token_ids == (expected,) != result.baseline_token_ids


def test_corpus_means_match_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("mistral")
    corpus = torch.randint(3, tiny.VOCAB_SIZE, (4, 6), generator=torch.Generator().manual_seed(0))
    names = ("m0", "a1.h2@answer")
    for edit, sequences in ((circuits.compute_means(model, corpus), corpus.tolist()), ("mean", PROMPTS[:2])):
        edits = dict.fromkeys(names, edit)
        result = circuits.generate_text(model, PROMPTS[:2], edits, max_new_tokens=4, stop_at_eos=False)
        means = compute_reference_means(reference, sequences)
        edits = dict.fromkeys(names, "corpus_mean")
        expected = tuple(generate_greedily(reference, pair, edits, 4, means) for pair in Task.from_texts(PROMPTS[:2]))
        assert result.token_ids == expected != result.baseline_token_ids
    assert "tokens of the prompts" in repr(result)


def test_resampled_final_residual_predicts_from_other_prompt(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    prompts = [[4, 5, 6], [7, 8, 9, 10, 11, 12, 13]]
    result = circuits.generate_text(model, prompts, {"r3": "resample"}, max_new_tokens=4, stop_at_eos=False)
    assert result.token_ids[0] == tuple(reference.run_with_cache(prompts[1])[0][2:6].argmax(-1).tolist())


def test_corrupt_final_residual_at_aligned_tokens_generates_from_corrupt_prompt(get_model_and_reference, backend):
    model, _ = get_model_and_reference("llama")
    task = tiny.UNEQUAL_LENGTH_TASK
    result = circuits.generate_text(model, task, ["r3"], max_new_tokens=6)
    expected = circuits.generate_text(model, task[0].corrupt, max_new_tokens=6)
    assert result.token_ids == expected.token_ids != result.baseline_token_ids


@pytest.mark.parametrize("family", ["qwen3.5", "phi4-mini"])
def test_linear_attention_and_length_dependent_rotary_match_reference(family):
    model = tiny.build_model(family)
    reference = ReferenceModel(tiny.build_hugging_face_model(family))
    task = Task.from_texts([list(range(3, 21))])  # phi4-mini rescales its rotary positions above 20 tokens
    edits = {"m1@answer": lambda x, _: -x}
    result = circuits.generate_text(model, task, edits, max_new_tokens=6, stop_at_eos=False)
    assert result.token_ids == (generate_greedily(reference, task[0], edits, 6),)


def test_feature_edit_equals_edit_of_its_site(tiny_model):
    dictionary = Autoencoder()
    variants = [{"r1.f2": lambda x, _: x + 9}, {"r1": lambda x, _: x + 9 * dictionary.weight[:, 2]}]
    result = circuits.generate_text(tiny_model, PROMPTS, variants, max_new_tokens=5, dictionaries={"r1": dictionary})
    assert result.token_ids[0] == result.token_ids[1] != result.baseline_token_ids


@pytest.mark.slow
def test_edits_on_fake_gpu_match_cpu(get_model_and_reference, fake_gpu):
    task = tiny.build_task(2, lengths=(4, 6))
    variants = [PAIRED_VARIANTS[label] for label in ("pattern", "copy", "links")]
    variants.append({"a0.h1->a1.h0<k>": "corrupt", "m0": "corpus_mean", "a2.h0": "resample"})
    actual, expected = (
        (
            circuits.generate_text(model, task, variants, max_new_tokens=3, temperature=1, top_p=0.9).run_token_ids,
            circuits.logit_attribution(model, tiny.build_task(2, answer_lengths=(2, 2)), edits=variants[1]).per_prompt,
            circuits.attention_between(model, task, "end", 1, scores=True, edits=variants[2]).per_prompt,
        )
        for model in (fake_gpu.move_model(tiny.build_model("llama")), get_model_and_reference("llama")[0])
    )
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1:], expected[1:], atol=1e-4, rtol=1e-4)


def test_chat_model_matches_hugging_face_generate_until_end_of_turn(pretrained):
    model = pretrained(CHAT_MODEL_NAME)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    result = circuits.generate_text(model, messages, max_new_tokens=12)
    hf_model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL_NAME, dtype=torch.float32)
    inputs = model.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = hf_model.generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert result.token_ids == (tuple(expected.tolist()),)
    assert result.texts == ("The capital of France is Paris.",)


def test_generation_terminates_at_each_end_of_sequence_id(backend):
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    complete = circuits.generate_text(model, PROMPTS, {"m0": "zero"}, max_new_tokens=8, stop_at_eos=False)
    stop_ids = [complete.token_ids[0][2], complete.token_ids[1][4]]
    model.original_model.generation_config.eos_token_id = stop_ids
    result = circuits.generate_text(model, PROMPTS, {"m0": "zero"}, max_new_tokens=8)
    for ids, text, complete_ids in zip(result.token_ids, result.texts, complete.token_ids, strict=True):
        length = next((index for index, token_id in enumerate(complete_ids) if token_id in stop_ids), 8)
        assert ids == complete_ids[: length + 1]
        assert text.split() == model.tokenizer.convert_ids_to_tokens(list(complete_ids[:length]))
    assert result.to_frame()["finished"].tolist() == [ids[-1] in stop_ids for ids in result.token_ids]
    assert len(set(map(len, result.token_ids))) > 1


def test_chat_prompt_equals_its_rendered_tokens():
    model = tiny.attach_word_tokenizer(tiny.build_model("llama"))
    model.tokenizer.chat_template = (
        "{% for message in messages %}{{ 'w40' if message.role == 'user' else 'w41' }} {{ message.content }} w42 "
        "{% endfor %}{% if add_generation_prompt %}w41{% endif %}"
    )
    edits = {"m0@answer": "zero"}
    expected = circuits.generate_text(model, [40, 5, 6, 42, 41], edits, max_new_tokens=4)
    for result in (
        circuits.generate_text(model, "w5 w6", edits, max_new_tokens=4, chat=True),
        circuits.generate_text(model, [{"role": "user", "content": "w5 w6"}], edits, max_new_tokens=4),
    ):
        assert result.run_token_ids == expected.run_token_ids
        assert result.prompts == ("w5 w6",)


def test_answer_position_covers_generated_tokens_if_prompt_contains_its_answer(tiny_model):
    task = Task([PromptPair([4, 5, 6, 7], [4, 9, 6, 7], 6, 8)])
    for variants in ([], [{"m1@changed": "zero"}]):  # `changed` also derives the answer's occurrence in the prompt
        variants += [{"m0@answer": "zero"}, {"m0@end": "zero"}]
        result = circuits.generate_text(tiny_model, task, variants, max_new_tokens=5)
        assert result.token_ids[-2] == result.token_ids[-1] != result.baseline_token_ids
        assert not result.collect_notes()


@settings(max_examples=6)
@given(order=st.permutations(range(4)), batch_size=st.integers(2, 9), seed=st.integers(0, 2**32))
def test_sampling_is_independent_of_batching_order_and_other_variants(tiny_model, order, batch_size, seed):
    arguments = {"max_new_tokens": 4, "temperature": 1.5, "seed": seed}
    expected = circuits.generate_text(tiny_model, PROMPTS, VARIANTS, **arguments)
    with circuits.settings(batch_size=batch_size, memory=200_000):
        actual = circuits.generate_text(tiny_model, [PROMPTS[i] for i in order[:3]], VARIANTS["steering"], **arguments)
    assert actual.token_ids == tuple(expected.token_ids[1][index] for index in order[:3])
    assert actual.baseline_token_ids == tuple(expected.baseline_token_ids[index] for index in order[:3])


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (3, 1.0), (None, 0.5)])
def test_sampled_tokens_follow_truncated_softmax(get_model_and_reference, top_k, top_p):
    model, reference = get_model_and_reference()
    arguments = {"max_new_tokens": 1, "temperature": 0.7, "top_k": top_k, "top_p": top_p}
    counts = Counter(circuits.generate_text(model, [PROMPTS[0]] * 1000, **arguments).token_ids)
    probabilities, token_ids = (reference.run_with_cache(PROMPTS[0])[0][-1] / 0.7).softmax(-1).sort(descending=True)
    is_allowed = (probabilities.cumsum(0) - probabilities < top_p) & (torch.arange(len(token_ids)) < (top_k or 99))
    expected = probabilities * is_allowed / probabilities[is_allowed].sum()
    actual = torch.tensor([counts[token_id,] / 1000 for token_id in token_ids.tolist()])
    assert ((actual - expected).abs() <= 5 * (expected / 1000).sqrt()).all()


def test_seed_changes_samples(tiny_model):
    first, second = (circuits.generate_text(tiny_model, PROMPTS, temperature=1, seed=seed) for seed in (0, 1))
    assert first.token_ids != second.token_ids


def test_result_renders_and_serializes_baseline_and_edited_completions(tiny_model, tmp_path):
    result = circuits.generate_text(tiny_model, PROMPTS, VARIANTS, max_new_tokens=4)
    result.save(tmp_path / "replies.json")
    loaded = circuits.load(tmp_path / "replies.json")
    assert (loaded.texts, loaded.token_ids) == (result.texts, result.token_ids)
    row = loaded.to_frame().loc["steering", 1]
    assert (row["baseline"], row["text"]) == (result.baseline_texts[1], result.texts[1][1])
    assert row["text"] in repr(loaded) and row["baseline"] in repr(loaded)
    drawn_tokens = [label.text for label in loaded.plot(1).layout.annotations if label.bgcolor]
    assert drawn_tokens == [str(token_id) for run in result.run_token_ids for token_id in run[1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": []}, "empty"),
        ({"prompts": [""]}, "empty or blank"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_new_tokens": 10**12}, "context is 40"),
        ({"temperature": -1}, "at least 0"),
        ({"top_k": 5}, "temperature is 0"),
        ({"temperature": 1, "top_p": 0}, "greater than 0"),
        ({"edits": {"m0": "corrupt"}}, "corrupt prompt"),
        ({"edits": {"m0": lambda x, other: x - other}}, "no corrupt prompts"),
        ({"prompts": [4, 5], "edits": {"m0": "resample"}}, "1 distinct text"),
        ({"edits": {"m0@answer+4": "zero"}}, "covers no token"),
        ({"edits": {"m0@end": CopyFrom("answer+1")}}, "tokens of the prompt"),
        ({"edits": {"m0": lambda x, _: x / 0}}, "NaN"),
    ],
)
def test_generate_text_rejects_invalid_arguments(tiny_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        circuits.generate_text(tiny_model, **{"prompts": PROMPTS, "max_new_tokens": 4, **arguments})
