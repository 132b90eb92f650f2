"""Tests each subcommand through `main`."""

import planted
import pytest
import tiny

import circuits
from circuits.cli import main


@pytest.mark.parametrize(("level", "expected_members"), [("head", planted.HEADS), ("edge", planted.EDGES)])
def test_discover_saves_planted_circuit_and_report(input_paths, tmp_path, capsys, level, expected_members):
    options = ["--level", level, "--method", "gradient", "--target", "0.85", "--out", str(tmp_path)]
    assert main(["discover", *input_paths, *options]) == 0
    assert "held-out pairs" in capsys.readouterr().out
    assert set(circuits.load(tmp_path / "circuit.safetensors").names) == expected_members
    assert set(circuits.load(tmp_path / "circuit_per_prompt.safetensors").names) == expected_members
    assert set(circuits.load(tmp_path / "heads.safetensors").top(2).index) == planted.HEADS
    report = (tmp_path / "report.html").read_text()
    assert report.count('class="plotly-graph-div"') == 6
    assert "<script src" not in report
    assert "<link" not in report.split("<script>")[0]


@pytest.mark.parametrize(
    ("options", "expected_top"),
    [
        (["--site", "v", "--direction", "noise", "--layers", "0"], "a0.h1"),
        (["--by-position", "-1", "--layers", "1", "--top", "1"], "a1.h2@-1"),
        (["--receivers", "a1.h2<v>", "--freeze-mlps"], "a0.h1"),
        (["--ablation", "zero", "--without", "1.0", "--layers", "1"], "a1.h2"),
    ],
)
def test_patch_ranks_planted_head_first(input_paths, tmp_path, options, expected_top):
    assert main(["patch", *input_paths, *options, "--out", str(tmp_path)]) == 0
    assert circuits.load(tmp_path / "effects.safetensors").top(1).index[0] == expected_top


@pytest.mark.slow
def test_compare_reports_size_ratio_of_1_for_open_gates(input_paths, tmp_path):
    model_path, task_path = input_paths
    gated_path = tmp_path / "gated"
    output_directory = tmp_path / "output"
    circuits.save_model(circuits.add_gates(circuits.load_model(model_path), bias=float("inf")), gated_path)
    options = ["--tasks", task_path, "--splits", "2", "--out", str(output_directory)]
    assert main(["compare", model_path, str(gated_path), *options]) == 0
    assert circuits.load(output_directory / "comparison.safetensors").to_frame()["multiplier"].iloc[1] == 1


@pytest.mark.slow
def test_sparsify_saves_loadable_model_and_records_start_setting(tmp_path, capsys):
    model_path = tmp_path / "model"
    tiny.build_hugging_face_model("gpt2").save_pretrained(model_path)
    tiny.attach_word_tokenizer(tiny.build_model()).tokenizer.save_pretrained(model_path)
    text_path = tmp_path / "corpus.txt"
    text_path.write_text(" ".join(f"w{3 + index * index % 47}" for index in range(160)))
    output_directory = tmp_path / "output"
    arguments = [
        *("sparsify", str(model_path), "--text", str(text_path), "--out", str(output_directory)),
        *("--steps", "2", "--context", "12", "--batch-size", "2", "--max-loss-increase", "3"),
    ]
    assert main(arguments) == 0
    assert "of edges open" in capsys.readouterr().out
    assert not list(output_directory.glob("progress*"))
    assert circuits.load_model(output_directory).sparse_card.recipe["steps"] == 2
    assert main([*arguments, "--start", str(output_directory)]) == 2
    assert "another start" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "file_content", "message"),
    [
        (["discover", "./no/such/model", "ioi"], "", "Could not load the model"),
        (["discover", "MODEL", "iou"], "", "no task or file 'iou'"),
        (["discover", "MODEL", "FILE"], "clean,corrupt,answer\n", "is empty"),
        (["discover", "MODEL", "ioi", "-n", "0"], "", "empty task"),
        (
            ["patch", "MODEL", "FILE"],
            f'clean_ids,corrupt_ids,answer_ids,wrong_ids\n"{[1] * 9}","{[2] * 9}",1,2',
            "context is 6",
        ),
        (["discover", "MODEL", "TASK", "-n", "5"], "", "--in-sample"),
        (["patch", "MODEL", "TASK", "--senders", "0.1"], "", "--senders needs --receivers"),
        (["patch", "MODEL", "TASK", "--out", "FILE"], "", "which is a file"),
        (["patch", "MODEL", "TASK", "--device", "tpu"], "", "device is 'tpu'"),
        (["compare", "MODEL", "--tasks", "TASK"], "", "two or more"),
    ],
)
def test_invalid_input_prints_single_error_line(input_paths, tmp_path, capsys, arguments, file_content, message):
    file_path = tmp_path / "task.csv"
    file_path.write_text(file_content)
    placeholders = {"MODEL": input_paths[0], "TASK": input_paths[1], "FILE": str(file_path)}
    assert main([placeholders.get(argument, argument) for argument in arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("circuits: error: ")
    assert message in line
