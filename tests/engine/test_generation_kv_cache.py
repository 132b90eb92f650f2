"""Tests incremental generation against full forward passes."""

import pytest
import torch

from circuits.engine import ModelRuntime
from circuits.engine.generation import generate_tokens


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_greedy_generation_matches_full_forward_pass(get_model_and_reference, backend, family):
    model = get_model_and_reference(family)[0]
    prompts = [[4, 5, 6], [7, 8, 9, 10, 11]]
    runtime = ModelRuntime(model, prompts)
    generated = generate_tokens(runtime.backend, prompts, 6, lambda logits, _: logits.argmax(-1), runtime.device)
    for prompt, continuation in zip(prompts, generated.tolist(), strict=True):
        logits = model(torch.tensor([prompt + continuation]))[0, len(prompt) - 1 : -1]
        assert logits.argmax(-1).tolist() == continuation
