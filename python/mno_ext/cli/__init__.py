"""The `mno` command: argument parsing and printing."""

import sys
import warnings
from collections.abc import Sequence

import torch

from mno_ext.cli.parser import build_parser
from mno_ext.training import DivergenceError

_INTERRUPTED = 130  # the shell's status for SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = build_parser().parse_args(argv)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            return arguments.run(arguments) or 0
        except (ValueError, DivergenceError) as error:
            _say(f"error: {error}")
        except OSError as error:
            _say(
                f"error: {error.filename}: {error.strerror}"
                if error.filename
                else f"error: {error}"
            )
        except (MemoryError, torch.OutOfMemoryError):
            _say("error: out of memory")
        except KeyboardInterrupt:
            _say("interrupted")
            return _INTERRUPTED
    return 1


def _say(message: str) -> None:
    print(f"mno: {message}", file=sys.stderr)
