"""Tests that the package follows the layout and the conventions in docs/architecture.md."""

import ast
import re

import numpy as np
import pytest
import tiny
from repository_paths import ROOT

import circuits
from circuits.models import families
from circuits.results.statistics import compute_ratio_interval

PACKAGE = ROOT / "circuits"
SOURCE_PATHS = sorted(PACKAGE.rglob("*.py"))
DOCUMENT = (ROOT / "docs" / "architecture.md").read_text()


def get_section(heading):
    return DOCUMENT.partition(f"## {heading}\n")[2].partition("\n## ")[0]


def test_layer_table_lists_exactly_top_level_modules():
    rows = [line.split("|")[1] for line in get_section("Layers").splitlines() if line.startswith("| `")]
    documented = {name for row in rows for name in re.findall(r"`([\w./]+)`", row)}
    modules = {path.name for path in PACKAGE.glob("[!_]*.py")}
    packages = {f"{path.parent.name}/" for path in PACKAGE.glob("*/__init__.py")}
    assert documented == (modules | packages) - {"tasks/"}  # a link to the built-in tasks, which are not a layer


def test_referenced_files_exist():
    paths = re.findall(r"`([\w/]+\.py)`", DOCUMENT)
    assert paths
    assert [path for path in paths if not (PACKAGE / path).exists() and not (ROOT / path).exists()] == []


def test_axis_list_equals_annotated_axis_names():
    source = "".join(path.read_text() for path in SOURCE_PATHS)
    shapes = re.findall(r'\[(?:Tensor|np\.ndarray), "([^"]*)"\]', source)
    annotated = {axis for shape in shapes for axis in re.findall(r"[a-z][a-z_]*", shape)}
    assert annotated == set(re.findall(r"`(\w+)`", get_section("Axes")))


def test_shape_annotations_are_checked_under_pytest():
    with pytest.raises(AssertionError, match=r" is float64 \(3,\), which does not"):
        compute_ratio_interval(np.ones((1, 4)), np.ones(3), 0, None)


def test_function_level_relative_imports_are_limited_to_plots():
    """The CLI's `main` is exempt, because it defers imports so that `--help` loads no numerical library."""
    for path in set(SOURCE_PATHS) - {PACKAGE / "cli" / "__init__.py"}:
        functions = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.FunctionDef))
        imports = [node for function in functions for node in ast.walk(function) if isinstance(node, ast.ImportFrom)]
        assert all(node.module.startswith("plots.") for node in imports if node.level), path


def test_family_table_entry_enables_fast_backend(monkeypatch):
    model = tiny.build_model("llama")
    task = tiny.build_task(3)
    monkeypatch.delitem(families.FAMILIES, "LlamaForCausalLM")
    expected = circuits.patch(model, task)
    monkeypatch.setitem(families.FAMILIES, "LlamaForCausalLM", families.FamilySpec("rms"))
    circuits.clear_cache()
    actual = circuits.patch(model, task)
    assert expected.provenance.engine.startswith("hooks")
    assert actual.provenance.engine == "fast"
    np.testing.assert_allclose(actual.per_prompt, expected.per_prompt, atol=1e-4, rtol=1e-4)
