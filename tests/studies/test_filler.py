"""Attention profiles and activation statistics with filler tokens."""

import numpy as np
import pytest
import tiny
from torch.distributions import Categorical, kl_divergence

from circuits import studies
from circuits.prompts.tokenization import Tokenizer, encode_prompt_with_span

CHAT_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("family", ["gpt2", "pythia", "qwen3"])
def test_profiles_and_statistics_match_reference(get_model_and_reference, backend, family):
    model = tiny.attach_word_tokenizer(tiny.build_model(family))
    _, reference = get_model_and_reference(family)
    result = studies.attention_profile(model, ("w3 w4", "w5 w6 w7"), heads=["0.2", "1.1"], filler="w9", count=4)
    frame = result.to_frame()
    filled_ids = [1, 3, 4, 9, 9, 9, 9, 5, 6, 7]
    reference_runs = [
        reference.run_with_cache([1, 3, 4, 5, 6, 7]),
        reference.run_with_cache(filled_ids),
        reference.run_with_cache(filled_ids, reference.build_attention_knockout_hook(range(3, 7))),
    ]
    baseline_logits, _ = reference_runs[0]
    for (condition, profiles), (logits, activations) in zip(result.profiles.items(), reference_runs, strict=True):
        patterns = (activations["pattern", 0][:, 2], activations["pattern", 1][:, 1])
        for profile, pattern in zip(profiles, patterns, strict=True):
            expected_profile = [pattern[key + 1 :, key].mean() for key in range(len(pattern) - 1)]
            np.testing.assert_allclose(profile, expected_profile, atol=1e-5)
        magnitudes = activations["neuron", 0][-3:].abs()
        gini = ((magnitudes[:, None] - magnitudes[..., None]).abs().mean((1, 2)) / (2 * magnitudes.mean(1))).mean()
        kl = kl_divergence(Categorical(logits=baseline_logits[-1]), Categorical(logits=logits[-1]))
        expected_statistics = [kl, magnitudes.sum(1).mean(), magnitudes.norm(dim=1).mean(), gini]
        np.testing.assert_allclose(frame.loc[condition, ["KL", "L1", "L2", "Gini"]], expected_statistics, atol=1e-4)
        assert result.get_aligned_profile(condition).shape == (2, 5)
    assert (frame["largest change"].max() < 1e-5) == (family == "pythia")


@pytest.mark.slow
def test_filler_does_not_change_parallel_first_mlp_of_pythia(pretrained):
    frame = studies.attention_profile(pretrained("EleutherAI/pythia-70m")).to_frame()
    assert frame["largest change"].max() < 1e-5 < frame.loc["filler", "KL"]


@pytest.mark.slow
def test_filler_and_key_spans_are_located_inside_chat_template(pretrained):
    model = pretrained(CHAT_MODEL_NAME)
    result = studies.attention_profile(model, ("Be brief.", "What is 2 + 2?"), count=3, chat=True)
    assert "user\nBe brief.\n///What is 2 + 2?<|im_end|>" in "".join(result.tokens)
    assert result.tokens[slice(*result.filler)] == ("/",) * 3
    tokenizer = Tokenizer(model)
    token_ids, key_span = encode_prompt_with_span(tokenizer, "  Who is the user Bob?", (18, 21), chat=True)
    assert tokenizer.decode_tokens(token_ids[key_span.start : key_span.stop]) == [" Bob"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"filler": "w3 w4"}, "one token"), ({"count": 39}, "minus count is 1"), ({"heads": "9.9"}, "has no a9.h9")],
)
def test_invalid_filler_count_or_head_is_rejected(arguments, message):
    model = tiny.attach_word_tokenizer(tiny.build_model())
    with pytest.raises(ValueError, match=message):
        studies.attention_profile(model, ("w3", "w4"), **{"filler": "w9", "count": 2, **arguments})
