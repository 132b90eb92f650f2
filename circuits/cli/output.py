"""Manages the `--out` directory, so that a run neither mixes with another run nor overwrites a user's file.

1. Lock the directory, and compare the settings and file digests in its `run.json` with the current ones.
2. Store checkpoints in a subdirectory whose name is a digest of the settings, from which the same command resumes.
3. Write all results to a staging directory, and only then move them into the output directory.
"""

import hashlib
import json
import shutil
from argparse import Namespace
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..components import convert_to_name_list
from ..io.migrations import OPTIONAL_RUN_SETTINGS, migrate_run_record
from ..io.storage import FORMAT_VERSION, compute_digest, lock_directory, write_file_atomically
from ..io.text import find_data_files
from ..prompts.corpus import TEXT_FILE_SUFFIXES
from ..results.base import Result
from ..results.provenance import get_package_versions
from ..results.report import write_report
from ..runtime import distributed
from ..runtime.checkpoint import enable_checkpointing
from ..sparse.serialization import SPARSE_MODEL_FILENAME, save_model

RECORD_FILENAME = "run.json"
REPORT_FILENAME = "report.html"
RESULT_STEMS = {
    "discover": ("summary", "heads", "circuit", "circuit_per_prompt"),
    "patch": ("effects",),
    "summarize": ("summary",),
    "trace": ("trace",),
    "compare": ("comparison",),
    "sparsify": ("sparsity",),
}
"""The file stems of each command's results. A study uses its name, and `audit_by_depth` for an audit."""
_ADDED_ARGUMENTS = ("ablation", "means", "attention", "neuron")
_UNRECORDED_ARGUMENTS = ("out", "overwrite", "device", "default_pairs", "audit", "compile")
_INPUT_ARGUMENTS = ("means", "task", "tasks", "rehearse", "text", "data", "audit")

Section = tuple[str, Result]
"""A heading and a result."""


class OutputDirectory:
    """A context manager that locks and validates `arguments.out` on entry. Without `--out`, it saves nothing."""

    def __init__(self, arguments: Namespace) -> None:
        self.path: Path | None = None if arguments.out is None else arguments.out.expanduser()
        self._overwrite = arguments.overwrite
        self._is_training = arguments.command == "sparsify"
        self._settings = _serialize_settings(arguments)
        self._input_paths = _list_input_paths(arguments)
        stems = RESULT_STEMS.get(arguments.command) or (arguments.study, "audit_by_depth")
        self._filenames = [
            REPORT_FILENAME,
            *(f"{stem}.{suffix}" for stem in stems for suffix in ("safetensors", "csv")),
        ]
        if self._is_training:
            self._filenames.append(SPARSE_MODEL_FILENAME)
        self._previous_digests: dict[str, str | None] = {}  # by file name; None if the previous run stored no digest
        self._exit_stack = ExitStack()

    def __enter__(self) -> OutputDirectory:
        """Lock and validate the directory, and enable checkpointing in it."""
        if self.path is None:
            return self
        with ExitStack() as stack:
            if distributed.get_rank() == 0:
                if self.path.exists() and not self.path.is_dir():
                    raise ValueError(f"--out is {self.path}, which is a file. It must be a directory.")
                stack.enter_context(lock_directory(self.path))
                self._check_previous_run(self.path)
                self._check_existing_files(self.path)
            if any(self.checkpoint_directory.glob("*.safetensors")):
                print(f"Resuming from the checkpoints in {self.checkpoint_directory}.")
            if not self._is_training:  # training manages its checkpoints itself
                stack.enter_context(enable_checkpointing(self.checkpoint_directory))
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *exception_info: Any) -> None:
        if self.path is not None and exception_info[0] is None and distributed.get_rank() == 0:
            shutil.rmtree(self.checkpoint_directory, ignore_errors=True)
        self._exit_stack.__exit__(*exception_info)

    @property
    def checkpoint_directory(self) -> Path:
        """The checkpoint subdirectory, named by a digest of the settings.

        For `sparsify`, the digest excludes the package versions and the loss and KL bounds.
        """
        assert self.path is not None
        if self._is_training:
            settings = self._settings | {"max_loss_increase": None, "max_divergence": None}
        else:
            settings = self._settings | {"versions": get_package_versions()}
        settings = {name: value for name, value in settings.items() if value or name not in OPTIONAL_RUN_SETTINGS}
        return self.path / f"progress-{compute_digest(settings, {})[:12]}"

    def save_results(self, title: str, sections: Mapping[str, Section], model: Any = None) -> None:
        """Save `sections` under their file stems, with a report named `title` and the sparse `model`, if any.

        No existing file is replaced until all new files are written.
        """
        if self.path is None or distributed.get_rank():
            return
        staging_directory = self.checkpoint_directory / "staged"
        shutil.rmtree(staging_directory, ignore_errors=True)
        for stem, (_, result) in sections.items():
            result.save(staging_directory / f"{stem}.safetensors")
            result.to_csv(staging_directory / f"{stem}.csv")
        write_report(staging_directory / REPORT_FILENAME, title, dict(sections.values()))
        if model is not None:
            save_model(model, staging_directory)
        digests = {path.name: _hash_file(path) for path in sorted(staging_directory.iterdir())}
        record = {"version": FORMAT_VERSION, "settings": self._settings, "files": list(digests), "digests": digests}
        write_file_atomically(staging_directory / RECORD_FILENAME, json.dumps(record, indent=1).encode())
        try:
            self._check_existing_files(self.path)  # a file may have been created during the run
        except ValueError as error:
            raise ValueError(f"{error} This run's results are in {staging_directory}.") from None
        for filename in self._previous_digests.keys() - digests.keys():
            stale_path = self.path / filename
            if self._is_unmodified_result(stale_path) and not self._is_input_file(stale_path):
                stale_path.unlink()
        for filename in (RECORD_FILENAME, *digests):
            (staging_directory / filename).replace(self.path / filename)
        print(f"\nSaved in {self.path}. Open {self.path / REPORT_FILENAME}.")

    def _check_previous_run(self, directory: Path) -> None:
        """Load the file digests from `run.json` in `directory`, and raise `ValueError` if its settings differ."""
        record_path = directory / RECORD_FILENAME
        advice = "Choose another directory, or pass --overwrite."
        if self._is_input_file(record_path):
            raise ValueError(
                f"{record_path} is an input of this run, which would replace it. Choose another directory."
            )
        try:
            record = migrate_run_record(json.loads(record_path.read_bytes()), SPARSE_MODEL_FILENAME)
            previous_settings = record["settings"]
            self._previous_digests = {Path(name).name: record["digests"].get(name) for name in record["files"]}
        except FileNotFoundError:
            return
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            if self._overwrite:
                return
            raise ValueError(f"{record_path} is damaged or was not written by this command. {advice}") from None
        for name, value in self._settings.items():
            if previous_settings.get(name, value) != value and not self._overwrite:
                raise ValueError(f"{directory} holds a run with another {name} ({previous_settings[name]}). {advice}")

    def _check_existing_files(self, directory: Path) -> None:
        """Raise `ValueError` if a result would replace an input, a subdirectory or a user's file in `directory`."""
        for filename in self._filenames:
            path = directory / filename
            if not path.exists():
                continue
            if self._is_input_file(path) or path.is_dir():
                conflict = "a directory" if path.is_dir() else "an input of this run"
                raise ValueError(f"{path} is {conflict}, and a result would replace it. Choose another directory.")
            if not self._is_unmodified_result(path) and not self._overwrite:
                is_recorded = filename in self._previous_digests
                conflict = "was changed after the last run" if is_recorded else "is not from this command"
                raise ValueError(f"{path} exists and {conflict}. Choose another directory, or pass --overwrite.")

    def _is_unmodified_result(self, path: Path) -> bool:
        """Return whether the previous run wrote `path`, and the file still matches its recorded digest, if any."""
        if path.name not in self._previous_digests or not path.is_file():
            return False
        return self._previous_digests[path.name] in (None, _hash_file(path))

    def _is_input_file(self, path: Path) -> bool:
        return path.exists() and any(path.samefile(input_path) for input_path in self._input_paths)


def _serialize_settings(arguments: Namespace) -> dict[str, Any]:
    """Return `arguments` as JSON values, with each data directory expanded and each file identified by its digest."""
    settings = {name: value for name, value in vars(arguments).items() if name not in _UNRECORDED_ARGUMENTS}
    # Unset `_ADDED_ARGUMENTS` are serialized as in earlier releases, so that runs from those releases can resume.
    settings = {name: value for name, value in settings.items() if value is not None or name not in _ADDED_ARGUMENTS}
    if arguments.command == "patch":
        settings.setdefault("ablation", "corrupt")
    if settings.get("means"):
        local_paths = [name for name in settings["means"] if Path(name).expanduser().exists()]
        settings["means"] = [*settings["means"], *map(str, find_data_files(local_paths, TEXT_FILE_SUFFIXES))]
    for name in ("data", "text"):
        if settings.get(name):
            settings[name] = [
                str(path) for path in find_data_files(convert_to_name_list(settings[name]), TEXT_FILE_SUFFIXES)
            ]
    if settings.get("start"):
        settings["start"] = str(Path(arguments.start) / SPARSE_MODEL_FILENAME)
    return json.loads(json.dumps({name: _replace_paths_with_digests(value) for name, value in settings.items()}))


def _list_input_paths(arguments: Namespace) -> list[Path]:
    """Return the existing files that `arguments` name as inputs."""
    names = (name for key in _INPUT_ARGUMENTS for name in convert_to_name_list(vars(arguments).get(key) or ()))
    return find_data_files([name for name in names if Path(name).expanduser().exists()], TEXT_FILE_SUFFIXES)


def _replace_paths_with_digests(value: Any) -> Any:
    """Replace each file path in `value` by the file's name and content digest."""
    if isinstance(value, list | tuple):
        return list(map(_replace_paths_with_digests, value))
    # A longer string could exceed the file system's limit on name length.
    if isinstance(value, str) and len(value) < 250 and (path := Path(value).expanduser()).is_file():
        return f"{path.name}, sha256 {_hash_file(path)}"
    return value


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
