"""The `mno` command: argument parsing and printing."""

import signal
import sys
import warnings
from collections.abc import Sequence

import torch

from mno_ext.cli.outputs import printable
from mno_ext.cli.parser import build_parser
from mno_ext.training import DivergenceError, Interrupted

_SIGNALLED = 128  # the shell's status for a signal is this plus its number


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
        except Interrupted as stop:
            _say(f"{stop}; to continue, repeat the command with --resume")
            return _SIGNALLED + stop.signal
        except KeyboardInterrupt:
            _say("interrupted")
            return _SIGNALLED + signal.SIGINT
    return 1


def _say(message: str) -> None:
    print(f"mno: {printable(message)}", file=sys.stderr)
