"""The installed package, its docstrings, and the links and examples in its documentation."""

import filecmp
import inspect
import os
import re
import shutil
import subprocess
import sys
from annotationlib import Format
from functools import partial
from pathlib import Path

import pytest
from repository_paths import ROOT

import circuits

DATA_SUFFIXES = {".html", ".js", ".css", ".typed", ".safetensors"}
MAX_DATA_FILE_BYTES = 10**7
MARKDOWN_PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC_OBJECTS = {
    prefix + name: value
    for prefix, package in (("", circuits), ("studies.", circuits.studies))
    for name in package.__all__
    if not inspect.ismodule(value := getattr(package, name))
}


def list_modules(directory):
    return {path.relative_to(directory) for path in directory.rglob("*.py")}


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of a Markdown page."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
def test_wheel_is_complete_and_coexists_with_user_tasks_module(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("circuits", "tasks"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run(pip, check=True)
    (tmp_path / "tasks.py").write_text("raise ImportError")
    script = "from circuits import results, tasks; print(tasks.__file__, results.__file__)"
    environment = {**os.environ, "PYTHONPATH": str(site)}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, check=True
    )
    assert process.stdout.decode().count(str(site)) == 2 and not (site / "tasks").exists()
    data_files = [path for path in (ROOT / "circuits").rglob("*") if path.suffix in DATA_SUFFIXES]
    assert {path.suffix for path in data_files} == DATA_SUFFIXES
    for path in data_files:
        assert filecmp.cmp(path, site / path.relative_to(ROOT), shallow=False), path
        assert path.stat().st_size <= MAX_DATA_FILE_BYTES, path
    assert list_modules(site / "circuits") == list_modules(source / "circuits") | {
        Path("tasks", path) for path in list_modules(source / "tasks")
    }


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_name_is_in_api_reference(name):
    assert re.search(rf"`(studies\.)?{name.removeprefix('studies.')}\b", (ROOT / "docs" / "api.md").read_text())


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_name_has_non_inherited_docstring(name):
    docstring = inspect.getdoc(PUBLIC_OBJECTS[name], inherit_class_doc=False, fallback_to_class_doc=False)
    assert docstring and not docstring.startswith(f"{name.rpartition('.')[2]}(")  # a dataclass's generated docstring


@pytest.mark.parametrize("name", [name for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)])
def test_public_function_documents_parameters_and_example(name):
    function = PUBLIC_OBJECTS[name]
    docstring = inspect.getdoc(function)
    signature = inspect.signature(function, annotation_format=Format.STRING)
    assert signature.return_annotation == "None" or re.search("Returns:|Yields:", docstring)
    for parameter in signature.parameters:
        assert re.search(rf"(?m)^    \**{parameter}:", docstring.partition("Args:")[2]), parameter
    assert "Example:" in docstring and ">>> " in docstring and "+SKIP" not in docstring


@pytest.mark.parametrize("page", MARKDOWN_PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([\w./-]*)(?:#([\w-]+))?[)"]', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


@pytest.mark.slow
@pytest.mark.pretrained
def test_readme_example_finds_both_circuits(tmp_path, monkeypatch):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL))
    monkeypatch.chdir(tmp_path)
    # Searching the last three layers is faster. test_pretrained.py searches all layers, on 128 pairs.
    monkeypatch.setattr(circuits, "find_circuit", partial(circuits.find_circuit, layers=range(9, 12)))
    namespace = {}
    exec(code.replace("n=128", "n=16"), namespace)
    assert namespace["circuit"].faithfulness.explained > 0.5
    assert any(member.position == "end" for member in namespace["circuit"])
    assert "a9.h9" in namespace["strict"]
    assert (tmp_path / "circuit.pdf").read_bytes().startswith(b"%PDF")
