"""Tests device placement and synchronisation on a simulated GPU, and agreement with the CPU on a real one."""

import numpy as np
import planted
import pytest
import tiny
import torch
from workloads import assert_outputs_close, run_searches, run_studies, run_sweeps, run_training

import circuits
from circuits.model_dimensions import ModelDimensions
from circuits.runtime import cuda_graphs

pytest_plugins = ["fake_gpu"]
pytestmark = pytest.mark.filterwarnings("ignore:.*AT CHANCE")


def build_text_model():
    return tiny.attach_word_tokenizer(tiny.build_model("llama"))


@pytest.mark.slow
@pytest.mark.parametrize(("backend_name", "is_sharded"), [("fast", False), ("fast", True), ("hooks", False)])
def test_workloads_on_fake_gpu_match_cpu(workload_outputs, fake_gpu, backend_name, is_sharded):
    model = fake_gpu.move_model(build_text_model(), is_sharded=is_sharded)
    with circuits.settings(hooks=backend_name == "hooks"):
        assert circuits.summarize(model, tiny.build_task()).provenance.engine.startswith(backend_name)
        assert_outputs_close(run_sweeps(model) | run_studies(model), workload_outputs, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_schedule", "edge_method"), [(False, "gradient"), (True, "mask")])
def test_searches_on_fake_gpu_recover_planted_circuit(fake_gpu, gpu_schedule, edge_method):
    model = fake_gpu.move_model(planted.build_model())
    task = planted.build_task(24)
    with circuits.settings(gpu_schedule=gpu_schedule):
        assert set(circuits.find_circuit(model, task).names) == planted.HEADS
        assert set(circuits.find_circuit(model, task, "edge", method=edge_method).names) == planted.EDGES
    assert bool(fake_gpu.graphs) == gpu_schedule


@pytest.mark.slow
def test_sync_count_is_independent_of_variant_count(fake_gpu):
    model = fake_gpu.move_model(tiny.build_model("llama"))
    task = tiny.build_task()
    sync_counts = []
    with circuits.settings(batch_size=5):  # a small batch size gives many forward passes
        circuits.patch(model, task, "neuron", layers=2)  # validates the backend and caches the base runs
        for layers in (0, [0, 1, 2]):
            initial_count = fake_gpu.sync_count
            circuits.patch(model, task, "neuron", layers=layers)
            sync_counts.append(fake_gpu.sync_count - initial_count)
    assert 0 < sync_counts[0] == sync_counts[1] < 10


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gpt-oss", "qwen3.5"])
def test_attribution_on_fake_gpu_matches_cpu_across_families(fake_gpu, family):
    gpu_model = fake_gpu.move_model(tiny.build_model(family))
    gpu_model.original_model.config._experts_implementation = "eager"  # the default needs real CUDA kernels
    actual, expected = (
        circuits.attribute(model, tiny.build_task(2), steps=1, check=1).per_prompt
        for model in (gpu_model, tiny.build_model(family))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4, equal_nan=False)


def test_edge_attribution_does_not_transfer_mask_per_forward_pass(fake_gpu):
    model = fake_gpu.move_model(tiny.build_model("llama"))
    task = tiny.build_task(6)

    def measure_transferred_bytes(batch_size):
        initial_bytes = fake_gpu.transferred_bytes
        with circuits.settings(batch_size=batch_size):
            circuits.attribute(model, task)
        return fake_gpu.transferred_bytes - initial_bytes

    measure_transferred_bytes(6)  # validates the backend and caches the base runs
    bytes_for_5_passes = measure_transferred_bytes(6)
    bytes_for_30_passes = measure_transferred_bytes(1)
    mask_bytes = 4 * len(task) * ModelDimensions.from_model(model).valid_edge_mask.size
    assert bytes_for_30_passes - bytes_for_5_passes < 4 * mask_bytes


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
class TestCUDA:
    """Each test computes its CPU reference itself, so that it depends only on the libraries that it uses."""

    @pytest.fixture(autouse=True, params=[False, True], ids=["CPU schedule", "GPU schedule"])
    def schedule_setting(self, request):
        with circuits.settings(gpu_schedule=request.param):
            yield

    @pytest.mark.parametrize("run_workload", [run_sweeps, run_studies])
    def test_gpu_workload_matches_cpu(self, backend, run_workload):
        actual, expected = (run_workload(build_text_model().to(device)) for device in ("cuda", "cpu"))
        assert_outputs_close(actual, expected, 1e-3)

    def test_gpu_searches_match_cpu(self, backend):
        actual, expected = (run_searches(planted.build_model().to(device)) for device in ("cuda", "cpu"))
        assert_outputs_close(actual, expected, 1e-3)
        circuit = circuits.find_circuit(planted.build_model().to("cuda"), planted.build_task(24), "edge")
        assert set(circuit.names) == planted.EDGES

    @pytest.mark.parametrize("level", ["head", "edge", "neuron", "link"])
    @pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gemma3", "olmo2"])
    @circuits.settings(gpu_schedule=True)
    def test_cuda_graph_ranking_matches_eager_ranking(self, monkeypatch, family, level):
        model = tiny.build_model(family).to("cuda")
        task = tiny.orient_pairs(model, tiny.build_task(24, answer_lengths=(1, 2)))
        capture_graph = cuda_graphs.capture_graph
        captured_graphs = []

        def capture_and_record(*args):
            captured_graphs.append(capture_graph(*args))
            return captured_graphs[-1]

        monkeypatch.setattr(cuda_graphs, "capture_graph", capture_and_record)
        actual = circuits.learn_ranking(model, task, level)
        monkeypatch.setattr(cuda_graphs.GraphCache, "run_step", lambda self, key, step: step())
        expected = circuits.learn_ranking(model, task, level)
        assert captured_graphs
        assert actual.names == expected.names

    @pytest.mark.parametrize("family", ["gemma3", "gpt-oss", "qwen3-next"])
    def test_sweeps_match_cpu_across_families(self, family):
        actual, expected = (run_sweeps(tiny.build_model(family).to(device)) for device in ("cuda", "cpu"))
        assert_outputs_close(actual, expected, 1e-3)

    def test_tf32_and_autocast_do_not_change_results(self, monkeypatch):
        expected = run_sweeps(build_text_model())
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
        with torch.autocast("cuda"):
            assert_outputs_close(run_sweeps(build_text_model().to("cuda")), expected, 1e-4)

    def test_training_losses_are_finite(self):
        assert np.isfinite(run_training(build_text_model().to("cuda"))["sampled text"]).all()

    @pytest.mark.parametrize("device", ["cuda", "auto"])
    def test_bfloat16_error_is_within_noise_floor(self, gpt2, device):
        task = circuits.tasks.ioi(gpt2, 16)
        actual = circuits.patch(circuits.load_model("gpt2", device=device, dtype="bfloat16"), task)
        expected = circuits.patch(gpt2, task)
        assert np.abs(actual.values - expected.values).max() < 3 * actual.provenance.noise_floor
