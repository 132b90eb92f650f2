"""The command line's `--columns`, `--data` and `--audit` options."""

import pandas as pd
import planted
import pytest
import tiny

import circuits
from circuits.cli import main


def test_columns_option_maps_custom_column_names(tmp_path, capsys):
    planted.build_huggingface_model().save_pretrained(tmp_path / "model")
    columns = {
        "clean_ids": "clean_prefix",
        "corrupt_ids": "patch_prefix",
        "answer_ids": "clean_idx",
        "wrong_ids": "corrupted_idx",
    }
    rows = [(list(pair.clean), list(pair.corrupt), pair.answer, pair.wrong) for pair in planted.build_task(8)]
    pd.DataFrame(rows, columns=list(columns.values())).to_csv(tmp_path / "a.csv")
    command = ["summarize", str(tmp_path / "model"), str(tmp_path / "a.csv")]
    assert main(command) == 2
    error_output = capsys.readouterr().err
    assert "columns=" in error_output
    assert "--columns" in error_output
    assert main([*command, "--columns", *map("=".join, columns.items())]) == 0
    assert "accuracy 100%" in capsys.readouterr().out


@pytest.mark.parametrize("study_name", ["importance", "vocabulary-maps", "attention_profile", "saliency"])
def test_study_command_reads_data_file_and_saves_result(tmp_path, monkeypatch, study_name):
    model = tiny.attach_word_tokenizer(tiny.build_model())
    monkeypatch.setattr(circuits, "load_model", lambda *_, **__: model)
    data_path = tmp_path / "data.csv"
    audit_path = tmp_path / "a.csv"
    output_directory = tmp_path / "out"
    rows, options = {
        "importance": (
            [{"prompt": f"w{index} w{index % 2 + 3}", "answer": "w5", "function": index % 2} for index in range(3, 33)],
            ["--method", "ablation"],
        ),
        "vocabulary-maps": (
            [{"source": f"w{index}", "target": f"w{index}"} for index in range(3, 33)],
            ["--audit", str(audit_path)],
        ),
        "attention_profile": ([{"instruction": "w3", "question": "w4 w5"}], ["--filler", "w9", "--count", "3"]),
        "saliency": ([{"prompt": "w3 w4", "answer": "w5"}], ["--target", "logprob", "--max-tokens", "2"]),
    }[study_name]
    pd.DataFrame(rows).to_csv(data_path, index=False)
    command = ["study", study_name, "tiny", "--data", str(data_path), *options, "--out", str(output_directory)]
    assert main(command) == 0
    assert circuits.load(output_directory / f"{study_name.replace('-', '_')}.safetensors").provenance.task == "data"
    if "--audit" in options:
        pd.read_csv(audit_path).assign(pattern="yes").to_csv(audit_path)
        assert main(command) == 0
        assert circuits.load(output_directory / "audit_by_depth.safetensors").to_frame().sum().sum() == 12
