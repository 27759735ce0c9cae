"""The `mno` command: argument parsing and printing."""

import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from mno_ext.cli.outputs import printable
from mno_ext.cli.parser import build_parser
from mno_ext.training import DivergenceError, Interrupted

_SIGNALLED = 128  # the shell's status for a signal is this plus its number


class _Terminated(KeyboardInterrupt):
    """The signal with this number arrived."""


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP end the block as Ctrl-C does, so that temporary files are removed."""

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the cleaning short
        raise _Terminated(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [each for each in signal.Signals if is_main and each.name in ("SIGTERM", "SIGHUP")]
    numbers = [each for each in numbers if signal.getsignal(each) == signal.SIG_DFL]  # not nohup's
    for number in numbers:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    arguments = build_parser().parse_args(argv)
    with warnings.catch_warnings(), _unwinding_on_signals():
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
        except RuntimeError as error:  # torch has no class for this on a CPU
            if not (asked := re.search(r"DefaultCPUAllocator.*allocate (\d+) bytes", str(error))):
                raise
            _say(f"error: out of memory, for an array of {int(asked[1]):,} bytes")
        except _Terminated as stop:
            _say(f"stopped by {signal.Signals(stop.args[0]).name}")
            return _SIGNALLED + stop.args[0]
        except Interrupted as stop:
            _say(f"{stop}; to continue, repeat the command with --resume")
            return _SIGNALLED + stop.signal
        except KeyboardInterrupt:
            _say("interrupted")
            return _SIGNALLED + signal.SIGINT
    return 1


def _say(message: str) -> None:
    print(f"mno: {printable(message)}", file=sys.stderr)
