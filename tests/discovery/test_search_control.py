"""Tests `timeout`, interrupts and `checkpoint` in `find_circuit`, `learn_ranking` and `compare`."""

import signal
from functools import partial

import planted
import pytest
import tiny
from search_stops import assert_results_identical, count_chunks, use_fake_clock

import circuits
from circuits.discovery import mask_learner, mask_learning, pruning
from circuits.discovery.faithfulness import Faithfulness
from circuits.discovery.minibatches import draw_minibatches

pytest_plugins = ["fake_gpu"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(is unfinished|AT CHANCE)")


@pytest.fixture(autouse=True)
def short_learning_schedule(monkeypatch):
    def draw_fewer_minibatches(pairs, pools, row_count, step_count, rng):
        return draw_minibatches(pairs, pools, row_count, 4, rng)

    monkeypatch.setattr(mask_learner, "draw_minibatches", draw_fewer_minibatches)


@pytest.fixture
def find_planted_circuit(planted_model, planted_task):
    return partial(circuits.find_circuit, planted_model, planted_task)


def call_before(monkeypatch, owner, name, action):
    """Make each call of `owner.name` call `action` first."""
    function = getattr(owner, name)

    def call_both(*args):
        action()
        return function(*args)

    monkeypatch.setattr(owner, name, call_both)


def send_interrupt():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


def resume_until_finished(search, timeout, checkpoint):
    """Call `search` with `timeout` and `checkpoint` until its result is finished, and return all results."""
    results = []
    with use_fake_clock():
        while not (results and results[-1].is_finished):
            assert len(results) < 20
            results.append(search(timeout=timeout, checkpoint=checkpoint))
    return results


@pytest.mark.parametrize(("level", "method"), [("head", "mask"), ("head", "acdc"), ("edge", "mask")])
def test_timed_out_search_has_exact_faithfulness_and_stop_reason(planted_model, planted_task, tmp_path, level, method):
    with use_fake_clock(), pytest.warns(UserWarning, match="is unfinished.*Pass checkpoint="):
        circuit = circuits.find_circuit(planted_model, planted_task, level, method=method, timeout=3, stability=2)
    expected = circuits.evaluate(planted_model, planted_task.split()[2], circuit)
    assert circuit.faithfulness.sample == "held-out"
    assert circuit.faithfulness.circuit == pytest.approx(expected.circuit, abs=1e-4)
    assert expected.explained > 0.9
    circuit.save(tmp_path / "circuit.json")
    for result in (circuit, circuits.load(tmp_path / "circuit.json")):
        assert (result.is_finished, result.stop_reason, result.evidence) == (False, "timeout", None)
        assert repr(result).startswith("UNFINISHED: the search was stopped by its timeout.")
        assert "minimal" not in repr(result)


def test_search_aborted_during_pruning_returns_smallest_accepted_circuit(find_planted_circuit, monkeypatch):
    find_accepted_prefix = pruning._find_accepted_prefix
    # The prefix has all 8 heads, so that pruning takes several evaluations.
    monkeypatch.setattr(pruning, "_find_accepted_prefix", lambda *args: find_accepted_prefix(*args[:-1], [8]))
    circuits_by_timeout = []
    for timeout in (1, 5, 11):
        with use_fake_clock():
            circuits_by_timeout.append(find_planted_circuit(method="gradient", timeout=timeout))
    first_size, second_size, third_size = map(len, circuits_by_timeout)
    assert 8 == first_size > second_size > third_size
    assert all(not circuit.is_finished and circuit.faithfulness.explained > 0.9 for circuit in circuits_by_timeout)


@pytest.mark.parametrize("call", ["find_circuit", "learn_ranking", "compare"])
def test_resumed_calls_give_result_of_uninterrupted_call(planted_model, tmp_path, call):
    task = planted.build_task(24)
    if call == "compare":
        search = partial(circuits.compare, {"a": planted.build_model(doubled=True), "b": planted_model}, task, splits=2)
    else:
        search = partial(getattr(circuits, call), planted_model, task, "edge" if call == "learn_ranking" else "head")
    circuits.clear_cache()
    expected, chunk_count = count_chunks(search)
    *unfinished_results, actual = resume_until_finished(search, chunk_count // 3, tmp_path)
    assert len(unfinished_results) >= 2
    assert all("UNFINISHED" in repr(result) and "same checkpoint" in repr(result) for result in unfinished_results)
    assert_results_identical(actual, expected)


def test_each_resumed_call_makes_progress_after_its_timeout(planted_model, tmp_path):
    search = partial(circuits.learn_ranking, planted_model, planted.build_task(8))
    assert len(resume_until_finished(search, 1e-9, tmp_path)) >= 4  # one step per call


def test_aborted_comparison_has_sizes_only_for_complete_measurements(planted_model, tmp_path):
    models = {"a": planted.build_model(doubled=True), "b": planted_model}
    tasks = [planted.build_task(16), planted.build_task(16, seed=1).replace(name="second")]
    compare = partial(circuits.compare, models, tasks, splits=2)
    finished, chunk_count = count_chunks(compare)
    for timeout, expected_count in ((1, 0), (0.72 * chunk_count, 3)):
        with use_fake_clock(), pytest.warns(UserWarning, match=f"{expected_count} of 4 measurements"):
            compare(timeout=timeout).save(tmp_path / "comparison.json")
        comparison = circuits.load(tmp_path / "comparison.json")
        frame = comparison.to_frame()
        sizes = frame["size"].dropna()
        assert sizes.tolist() == finished.to_frame()["size"][sizes.index].tolist()
        assert (len(sizes), frame["multiplier"].count()) == (expected_count, expected_count // 3)
        assert comparison.stop_reason == "timeout"
        assert "was not measured completely" in repr(comparison)
        assert comparison.figures()


@pytest.mark.parametrize("interrupt", [send_interrupt, raise_interrupt])
def test_first_interrupt_stops_search_and_second_propagates(find_planted_circuit, monkeypatch, interrupt):
    call_before(monkeypatch, mask_learning, "_run_training_step", interrupt)
    circuit = find_planted_circuit()
    assert (circuit.stop_reason, circuit.faithfulness.explained > 0.9) == ("interrupt", True)
    call_before(monkeypatch, Faithfulness, "from_subset", interrupt)
    with pytest.raises(KeyboardInterrupt):
        find_planted_circuit()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_shuffled_search_never_reports_unfinished_circuit(planted_model, planted_task, monkeypatch):
    with pytest.raises(ValueError, match="Omit timeout"):
        circuits.shuffled_search(planted_model, planted_task, timeout=1)
    monkeypatch.setattr("circuits.discovery.validation._shuffle_answers", lambda task, seed: task)
    call_before(monkeypatch, mask_learning, "_run_training_step", send_interrupt)
    with pytest.raises(KeyboardInterrupt):
        circuits.shuffled_search(planted_model, planted_task)


def test_checkpoint_is_ignored_if_metric_function_differs_only_in_code(tiny_model, tmp_path):
    task = tiny.orient_pairs(tiny_model, tiny.build_task(24, metric=lambda logits, _: logits[:, 0, 5]))

    def get_full_metric(scale):
        scaled_task = task.replace(metric=lambda logits, _: scale * logits[:, 0, 5])
        settings = {"method": "gradient", "held_out": False, "checkpoint": tmp_path}
        return circuits.find_circuit(tiny_model, scaled_task, **settings).faithfulness.full

    expected = 2 * get_full_metric(1)
    assert get_full_metric(2) == pytest.approx(expected)


def test_checkpoint_rejects_model_with_user_hook(planted_task, tmp_path):
    model = planted.build_model()
    model.blocks[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="cannot identify this model"):
        circuits.find_circuit(model, planted_task, checkpoint=tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("timeout", value) for value in (0, -1, float("nan"), True, "60")),
        ("checkpoint", True),
        ("checkpoint", __file__),
    ],
)
def test_invalid_timeout_or_checkpoint_is_rejected(find_planted_circuit, name, value):
    with pytest.raises(ValueError, match=f"{name} is .*, but it must be"):
        find_planted_circuit(**{name: value})


@pytest.mark.slow
def test_timeout_stops_between_replayed_steps(fake_gpu, monkeypatch):
    monkeypatch.setattr(mask_learner, "draw_minibatches", draw_minibatches)
    with use_fake_clock():
        ranking = circuits.learn_ranking(fake_gpu.move_model(planted.build_model()), planted.build_task(8), timeout=6)
    assert not ranking.is_finished
    (graph,) = fake_gpu.graphs
    assert 0 < graph.replay_count < 6


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_checkpoint_adds_no_note_on_unpaired_task_with_metric_function(tiny_model, tmp_path):
    texts = [pair.clean for pair in tiny.build_task(8)]
    task = circuits.Task.from_texts(texts, metric=lambda logits, _: logits[:, 0, 5])
    search = partial(circuits.learn_ranking, tiny_model, task, ablation=circuits.compute_means(tiny_model, texts))
    assert search(checkpoint=tmp_path).provenance.notes == search().provenance.notes
