"""The `circuits` command. Numerical libraries are imported only after the arguments are parsed."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

from .arguments import build_parser
lazy from ..runtime import distributed
lazy from ..runtime.stopping import propagate_interrupts
lazy from ..sparse.sparsify import BoundNotMet
lazy from ..sparse.training_config import TrainingConfig
lazy from .commands import COMMANDS
lazy from .output import OutputDirectory


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, which defaults to `sys.argv[1:]`, and return its exit status.

    The status is 0 on success, 1 if `sparsify` raises `BoundNotMet`, 2 for invalid input and 130 after an interrupt.
    """
    arguments = build_parser().parse_args(argv)
    if arguments.command == "sparsify" and arguments.max_loss_increase is None and arguments.target_density is None:
        arguments.max_loss_increase = TrainingConfig.max_loss_increase  # so that run.json records the default bound
    if isinstance(sys.stdout, io.TextIOWrapper):  # tokens can contain characters that the terminal cannot encode
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # PyTorch then uses transparent huge pages, which is faster
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO() if distributed.get_rank() else sys.stdout):
            warnings.showwarning = _print_warning
            try:
                with OutputDirectory(arguments) as output, propagate_interrupts():
                    COMMANDS[arguments.command](arguments, output)
            except BoundNotMet as error:
                print(f"circuits: {error}", file=sys.stderr)
                return 1
        return 0
    except (ValueError, OSError) as error:
        if os.environ.get("CIRCUITS_DEBUG"):
            raise
        print(f"circuits: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("circuits: interrupted", file=sys.stderr)
        return 130


def _print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"circuits: warning: {message}", file=sys.stderr)
