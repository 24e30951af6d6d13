"""Loads or exports a file by running the tensorops command, where there is no native module."""

import os
import re
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from grpc import StatusCode

from .._errors import DeadlineExceededError, Error, error_from_status
from .._programs import find_program
from ._connection import Limits
from ._options import ChannelSettings

_CODES = {code.value[0]: code for code in StatusCode}


@contextmanager
def started(
    arguments: list[str], settings: ChannelSettings, limits: Limits
) -> Iterator[Callable[[TextIO | None], None]]:
    """Gives a function that shows the command's output until it ends, and raises its failure."""
    if (program := find_program("tensorops")) is None:
        raise FileNotFoundError(
            "files are read and written by the tensorops command, which is not on the PATH. "
            f"Install it, or run elsewhere: tensorops {shlex.join(arguments)}. Or read the file "
            f"yourself, and give its contents to load_{arguments[0]}"
        )

    def finish(log: TextIO | None) -> None:
        message = _relay(process, log)
        if process.returncode and time.monotonic() >= limits.deadline:
            raise DeadlineExceededError(
                "the deadline passed before the command ended", StatusCode.DEADLINE_EXCEEDED
            )
        if process.returncode and (kind := re.fullmatch(r"\[(\d+) (\w*)\] (.*)", message, re.S)):
            raise error_from_status(_CODES[int(kind[1])], kind[3], kind[2] or None)
        if process.returncode:
            raise Error(message or f"{program} ended with {process.returncode}", StatusCode.UNKNOWN)

    with (
        tempfile.TemporaryDirectory() as secrets,
        subprocess.Popen(
            [program, *arguments],
            env=_environment(settings, limits.timeout, Path(secrets)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as process,
    ):
        left = min(limits.deadline - time.monotonic(), threading.TIMEOUT_MAX)
        watchdog = threading.Timer(left, process.kill)
        watchdog.start()
        try:
            yield finish
        finally:
            watchdog.cancel()
            process.kill()


def _relay(process: "subprocess.Popen[str]", log: TextIO | None) -> str:
    """Copies the command's output to `log` until it ends, and gives its error message."""
    message = ""
    for line in process.stdout or ():
        if message or line.startswith("tensorops: "):
            message += line
        elif log:
            print(line, end="", file=log, flush=True)
    process.wait()
    return message.removeprefix("tensorops: ").strip()


def _environment(settings: ChannelSettings, timeout: float | None, folder: Path) -> dict[str, str]:
    """The connection's settings for the command. Other users could read them on a command line."""
    variables = {
        "ADDRESS": ",".join(settings.addresses),
        "TIMEOUT": f"{timeout or 1e9:f}s",
        "ERROR_CODES": "1",
        "TOKEN": settings.token,
        "ALLOW_PLAINTEXT_TOKENS": "1" if settings.allow_plaintext_tokens else None,
    }
    if tls := settings.tls:
        variables |= {"TLS": "1", "SERVER_NAME": tls.server_name}
        pems = {
            "CA_CERT": tls.root_certificates,
            "CLIENT_CERT": tls.certificate_chain,
            "CLIENT_KEY": tls.private_key,
        }
        for name, pem in pems.items():
            if pem:
                (folder / name).write_bytes(pem)
                variables[name] = str(folder / name)
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TENSOROPS_")}
    return inherited | {f"TENSOROPS_{name}": value for name, value in variables.items() if value}
