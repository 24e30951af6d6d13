"""`python -m tensorops` is the tensorops command."""

import os
import signal
import sys

from ._programs import find_program

# A tool that imports every module, such as pydoc, must not be replaced by the command.
if __name__ == "__main__":
    if (program := find_program("tensorops")) is None:
        sys.exit("tensorops: the command is not on the PATH; it comes with the Linux wheel")
    # Python ignores these, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
