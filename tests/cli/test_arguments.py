"""Tests the argument parser."""

import subprocess
import sys


def test_help_imports_no_numerical_library():
    script = "import sys; from circuits.cli import build_parser; build_parser().format_help(); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    module_names = set(process.stdout.split())
    assert "circuits.cli" in module_names
    assert not {"torch", "numpy", "pandas", "plotly"} & module_names
