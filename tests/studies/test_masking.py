"""Zero ablation of head sets, compared with the reference implementation."""

import pytest
import tiny
from reference_model import build_patch_hook

from circuits.components import parse_members
from circuits.studies.masking import ablate_heads


def test_logprob_changes_match_reference(get_model_and_reference, backend):
    model, reference = get_model_and_reference("llama")
    task = tiny.build_task(4, answer_lengths=(1, 3), metric="logprob")
    result = ablate_heads(model, task, parse_members(["0.1", "2.3"]), 0)

    def compute_answer_logprob(pair, heads):
        (answer,) = pair.answers
        positions = slice(len(pair.clean) - 1, None)
        hook = build_patch_hook(0.0, [("head", layer, head, positions) for layer, head in heads])
        logits, _ = reference.run_with_cache(pair.clean + answer[:-1], hook)
        return float(logits[positions].log_softmax(-1)[range(len(answer)), answer].sum())

    for pair, actual in zip(task, result.selected, strict=True):
        expected = compute_answer_logprob(pair, [(0, 1), (2, 3)]) - compute_answer_logprob(pair, [])
        assert actual == pytest.approx(expected, abs=1e-4)
