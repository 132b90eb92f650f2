"""Directories of the repository that tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SAVED_DIRECTORY = ROOT / "tests" / "saved"
SUPPORT_DIRECTORY = ROOT / "tests" / "support"
