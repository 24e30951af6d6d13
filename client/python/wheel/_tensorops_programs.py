"""The Linux wheel's two commands. Importing the package would slow their start."""

import os
import signal
import sys


def _become(name: str) -> None:
    program = os.path.join(os.path.dirname(__file__), "tensorops", "_bundled", "bin", name)
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])


def command() -> None:
    _become("tensorops")


def server() -> None:
    _become("tensorops-server")
