"""Size-limited reading of files as bytes or text, and discovery of the data files in a directory."""

import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from os import PathLike
from pathlib import Path

from .storage import LOCK_FILE, check_file

MAX_BYTES = 256 * 2**20
_IGNORED_FILE_NAME = re.compile(
    r"(\.|~\$|__).*"  # hidden files, Excel's lock files, __MACOSX
    r"|(readme|licen[cs]e|copying|notice|changelog|citation)([-_.][a-z]{2})?\.(md|txt)"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow",  # written by Hugging Face's datasets
    re.IGNORECASE,
)
_OUTPUT_MARKERS = ("run.json", LOCK_FILE)  # files that identify the output directory of a run


def get_suffix(path: str | PathLike[str]) -> str:
    """Return the lowercase suffix of `path`, ignoring a trailing `.gz`."""
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def read_bytes(path: str | PathLike[str]) -> bytes:
    """Return the content of `path`, decompressed if its suffix is `.gz`. Raise ValueError beyond `MAX_BYTES`."""
    path = Path(path).expanduser()
    check_file(path)
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} cannot be decompressed ({error}). Copy or download it again.") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Use a sample.")
    return content


def read_text(path: str | PathLike[str]) -> str:
    """Decode `path` as UTF-8 or Excel's UTF-16. Convert line endings to LF if they are all CRLF or all CR."""
    content = read_bytes(path)
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise ValueError(f'{path} is not UTF-8 text. Save it as UTF-8 (in Excel: "CSV UTF-8").') from None
    if "\n" not in text:
        return text.replace("\r", "\n")
    return text.replace("\r\n", "\n") if text.count("\r\n") == text.count("\n") else text


def find_data_files(paths: Iterable[str | PathLike[str]], suffixes: Collection[str]) -> list[Path]:
    """Return `paths` with each directory expanded recursively to its data files that have one of `suffixes`."""
    files = []
    for path in (Path(name).expanduser() for name in paths):
        if not path.is_dir():
            files.append(path)
            continue
        matching_files = [file for file in _walk_directory(path, set()) if get_suffix(file) in suffixes]
        if not matching_files:
            raise ValueError(
                f"The directory {path} contains no file that ends in {', '.join(suffixes)}, apart from any README or "
                "license."
            )
        files += matching_files
    return files


def _walk_directory(directory: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the data files under `directory`, skipping output directories. `visited` breaks symlink cycles."""
    visited.add(directory.resolve())
    for path in sorted(path for path in directory.iterdir() if not _IGNORED_FILE_NAME.fullmatch(path.name)):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited and not _is_output_directory(path):
            yield from _walk_directory(path, visited)


def _is_output_directory(directory: Path) -> bool:
    return any((directory / marker).exists() for marker in _OUTPUT_MARKERS)
