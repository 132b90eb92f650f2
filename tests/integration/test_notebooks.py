"""Run each notebook in a Jupyter kernel, with the values that its comments suggest "for a quick look"."""

import re

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from repository_paths import ROOT

from circuits.studies.relations import BUILT_IN_RELATIONS

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]
# Source replacements that shorten a notebook further. test_pretrained.py searches all layers of GPT-2.
REPLACEMENTS = {
    "dense_against_sparse": {"tokens=8 * PAIRS": "tokens=64, context=8"},
    "from_where_to_what": {"task[:32]": "task[:8]"},
    "four_studies": {"attention_profile(model)": "attention_profile(model, count=8)"},
    "ioi_by_path_patching": {
        "for head in movers])": 'for head in movers], senders=[f"a8.h{head}" for head in range(12)])',
        "task, values)": 'task, values, senders=[f"a5.h{head}" for head in range(12)])',
        '"a6.h9<k>"])': '"a6.h9<k>"], senders=[f"a4.h{head}" for head in range(12)])',
    },
    "quick_start": {"by_position=True": "by_position=True, layers=range(9, 12)"},
}
# Smaller step counts and data sets, which are patched into the package while a notebook runs.
PATCHED_CONSTANTS = {
    "dense_against_sparse": {"circuits.discovery.ranking_methods.HEAD_STEPS": 8},
    "four_studies": {
        "circuits.studies.function_probe.MIN_STEPS": 16,
        "circuits.studies.relations.BUILT_IN_RELATIONS": {
            name: dict(list(pairs.items())[:14]) for name, pairs in BUILT_IN_RELATIONS.items()
        },
    },
}
SETUP_CELL = """
import os, unittest.mock
unittest.mock.patch.stopall()
for target, value in {constants!r}.items():
    unittest.mock.patch(target, value).start()
os.chdir({directory!r})
get_ipython().reset(new_session=False)
"""


@pytest.fixture(scope="module")
def kernel_manager():
    """One kernel for all notebooks, because importing the libraries takes as long as running a notebook."""
    manager = AsyncKernelManager()
    yield manager
    if manager.has_kernel:
        run_sync(manager.shutdown_kernel)(now=True)


def execute_notebook(notebook, kernel_manager):
    client = NotebookClient(notebook, kernel_manager, timeout=300, store_widget_state=False)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_at_reduced_size(path, kernel_manager, tmp_path, request):
    notebook = nbformat.read(path, as_version=4)
    if any("CIRCUITS_PUBLIC_DATA" in cell.source for cell in notebook.cells):
        request.getfixturevalue("public_data")  # skips the test if the directory is absent
    for cell in notebook.cells:
        cell.source = re.sub(r"(?m)^(\w+) = .*  # (\S+) for a quick look", r"\1 = \2", cell.source)
        assert not re.search(r"circuits\.(engine|patching|discovery|sparse|plots)|\._", cell.source), "private names"
        for old, new in REPLACEMENTS.get(path.stem, {}).items():
            cell.source = cell.source.replace(old, new)
    # The setup cell clears the variables and imported names of the previous notebook.
    setup = SETUP_CELL.format(constants=PATCHED_CONSTANTS.get(path.stem, {}), directory=str(tmp_path))
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    execute_notebook(notebook, kernel_manager)
    outputs = [output for cell in notebook.cells if cell.cell_type == "code" for output in cell.outputs]
    assert any(output.output_type == "execute_result" for output in outputs)
    assert not re.search(r"\bnan\b", "".join(output.get("data", {}).get("text/plain", "") for output in outputs))
