"""Tests that a circuit is evaluated with the corpus means of its source, or is rejected."""

import pytest
import tiny

import circuits
from circuits import Circuit, evaluate

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def inputs():
    """A model, an unpaired task, and the means of two corpora with equal names and token counts."""
    model = tiny.build_model()
    task = circuits.Task.from_texts([pair.clean for pair in tiny.build_task(8)])
    return model, task, *(circuits.compute_means(model, [[1, token_id, 7, 8]]) for token_id in (5, 6))


def test_names_from_a_result_with_corpus_means_require_ablation(inputs, tmp_path):
    model, task, means, _ = inputs
    effects = circuits.patch(model, task, ablation=means)
    names = effects.top(3).index
    effects.save(tmp_path / "effects.json")
    Circuit(names).save(tmp_path / "circuit.json")
    curve = circuits.explained_effect(model, task, effects, ablation=means, held_out=False, sizes=[3])
    for circuit in (
        names,
        circuits.load(tmp_path / "effects.json").top(3).index,
        circuits.load(tmp_path / "circuit.json"),
        Circuit(names).nodes,
        Circuit(names) | [str(names[0])],
        list(Circuit(names, ablation=means)),
        curve.order[:3],
    ):
        with pytest.raises(ValueError, match="Pass those means as ablation"):
            evaluate(model, task, circuit)
        assert evaluate(model, task, circuit, ablation=means).explained == pytest.approx(curve.explained[-1], abs=1e-3)


def test_explicit_corpus_mean_selects_the_means_of_the_task(inputs):
    model, task, means, _ = inputs
    actual = evaluate(model, task, Circuit(["a1.h2"], ablation=means), ablation="corpus_mean")
    assert actual.explained == pytest.approx(evaluate(model, task, ["a1.h2"]).explained)
    assert not actual.provenance.corpus


def test_set_operations_retain_equal_means_and_reject_different_ones(inputs, tmp_path):
    _, _, means, other_means = inputs
    means.save(tmp_path / "means.json")
    circuit = Circuit(["a1.h2"], ablation=means)
    assert (Circuit(circuit.names) | circuit).means is means
    assert (circuit | Circuit(["a0.h0"], ablation=circuits.load(tmp_path / "means.json"))).means is means
    for ablation in (other_means, "corpus_mean"):
        other = Circuit(["a1.h2"], ablation=ablation)
        assert circuit != other
        with pytest.raises(ValueError, match="different corpus means"):
            circuit | other
        with pytest.raises(ValueError, match="different corpus means"):
            Circuit([*circuit, *other])
        assert Circuit([*circuit, *other], ablation=means) == circuit
