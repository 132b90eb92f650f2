"""Head roles on GPT-2's published heads, and their use in a circuit's table."""

import planted
import pytest

import circuits
from circuits.patching import roles


@pytest.mark.slow
def test_gpt2_head_roles_match_published_roles(gpt2):
    result = circuits.head_roles(gpt2, ["9.9", "9.6", "10.0", "4.11", "5.5", "3.0", "10.7", "8.4"])
    assert all("copying" in result[head] for head in ("9.9", "9.6", "10.0"))
    copying_scores = result.to_frame()["copying"]
    assert copying_scores.iloc[:3].min() > 5 * copying_scores.iloc[3:].max()
    expected = {"4.11": "previous token", "5.5": "induction", "3.0": "duplicate token", "8.4": "first-token sink"}
    assert {head: result[head] for head in expected} == expected
    assert "copy suppression" in result["10.7"]


def test_head_roles_appear_in_circuit_table_but_not_in_figure(monkeypatch):
    monkeypatch.setitem(roles.ROLE_THRESHOLDS, "first-token sink", 0.5)
    circuit = circuits.find_circuit(planted.build_model(), planted.build_task(24), method="gradient")
    assert circuit.to_frame()["habit on random text"].str.contains("first-token sink").all()
    figure_json = circuit.plot().to_json()
    assert "a0.h1" in figure_json
    assert "first-token sink" not in figure_json
