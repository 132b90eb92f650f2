"""Tests the positions that `name_positions` derives, and circuit discovery at those positions."""

import numpy as np
import planted
import pytest

import circuits
from circuits import PromptPair, Task, tasks
from circuits.prompts.encoding import encode_task


def test_derived_positions_match_declared_ioi_positions(gpt2):
    task = tasks.ioi(gpt2, 24)
    unannotated_task = Task([PromptPair(pair.clean, pair.corrupt, pair.answer, pair.wrong) for pair in task])
    derived_task = circuits.name_positions(gpt2, unannotated_task)
    for declared_pair, derived_pair in zip(encode_task(gpt2, task), encode_task(gpt2, derived_task), strict=True):
        actual = [derived_pair.positions[name] for name in ("changed", "answer", "wrong")]
        expected = [declared_pair.positions[name] for name in ("S2", "IO", "S1")]
        assert actual == expected


def test_slots_cover_tokens_that_vary_within_template(tiny_model):
    pairs = [
        PromptPair([3, 4 + offset, 9, 10 + offset, 20, 21], [3, 4 + offset, 9, 10 + offset, 22, 21], 30, 31)
        for offset in range(3)
    ]
    positions = circuits.name_positions(tiny_model, Task(pairs))[0].positions
    assert positions == {"changed": (4, 5), "slot1": (1, 2), "slot2": (3, 4)}


@pytest.fixture(scope="module")
def planted_model():
    return planted.build_model()


@pytest.mark.slow
@pytest.mark.parametrize(("level", "method"), [("head", "mask"), ("node", "gradient"), ("edge", "gradient")])
def test_search_by_position_recovers_planted_circuit(planted_model, level, method):
    circuit = circuits.find_circuit(planted_model, planted.build_task(48), level, by_position=True, method=method)
    expected_edges = {"input->a0.h1<v>@changed", "a0.h1->a1.h2<v>@changed", "a1.h2->logits@end"}
    assert circuit == (expected_edges if level == "edge" else {"a0.h1@changed", "a1.h2@end"})
    faithfulness = circuits.evaluate(planted_model, planted.build_task(8, seed=1), circuit)
    assert faithfulness.explained == pytest.approx(1, abs=0.1)
    assert np.mean(circuit.evidence.random) < 0.5
