"""Starts a server of this process's own, for a notebook or a test."""

import atexit
import datetime
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ._programs import find_program

_DEFAULTS = {
    "listen": "127.0.0.1:0",
    "metrics_listen": "127.0.0.1:0",
    "store": "memory",
    "log_level": "warn",
}
_READY_POLL_INTERVAL = 0.002
_LINES_KEPT = 50


class Server:
    """A running server. Get one from `serve`.

    Attributes:
        address: For a Client.
        http_address: Of the Open Inference Protocol over HTTP, or None if that is off.
        metrics_address: Of Prometheus's /metrics, or None if that is off.
    """

    address: str
    http_address: str | None
    metrics_address: str | None

    def __init__(self, command: list[str]) -> None:
        self._owner = os.getpid()
        # Settings meant for a real server must not reach this one. The password has no flag.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("TENSOROPS_") or name == "TENSOROPS_REDIS_PASSWORD"
        }
        # In a session of its own, it outlives the Ctrl-C that interrupts a notebook's cell.
        self._process = subprocess.Popen(
            [*command, f"--parent-pid={self._owner}"],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self._last_lines: deque[str] = deque(maxlen=_LINES_KEPT)
        self._relay = threading.Thread(target=self._relay_log, name="tensorops-log", daemon=True)
        self._relay.start()
        atexit.register(self.close)

    def close(self) -> None:
        """Stops the server, once it has finished its calls and closed its store."""
        if os.getpid() == self._owner:
            atexit.unregister(self.close)
            self._process.send_signal(signal.SIGINT)
            self._process.wait()
            self._relay.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorops.Server {self.address}>"

    def _await_addresses(self, file: Path) -> None:
        while not file.exists():
            if (status := self._process.poll()) is not None:
                self._relay.join()
                log = "".join(self._last_lines).strip()
                raise RuntimeError(f"tensorops-server ended with {status}: {log}")
            time.sleep(_READY_POLL_INTERVAL)
        addresses = dict(line.split(" ", 1) for line in file.read_text().splitlines())
        self.address = addresses["grpc"]
        self.http_address = addresses.get("http")
        self.metrics_address = None if addresses["metrics"] == "off" else addresses["metrics"]

    def _relay_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as log:
            for line in log:
                self._last_lines.append(text := line.decode(errors="replace"))
                print(text, end="", file=sys.stderr)


def serve(*, http: bool = False, **flags: Any) -> Server:
    """Starts a server in memory, on free loopback ports, and waits until it is ready.

    It stops at `close`, at the end of a `with` block, or when this process ends in any way. Its
    warnings go to sys.stderr. If it cannot start, RuntimeError has its message.

    Args:
        http: Also serves HTTP, at `http_address`.
        flags: Those of tensorops-server, as in `store="dir:maps"` or `max_map_bytes="2GiB"`. A list
            repeats a flag, and None leaves it out.
    """
    if (program := find_program("tensorops-server")) is None:
        raise FileNotFoundError(
            "this is the pure package, and tensorops-server is not on the PATH; on Linux, install "
            "the wheel from the repository's root"
        )
    if http:
        flags.setdefault("http_listen", "127.0.0.1:0")
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "addresses")
        server = Server([program, *_words(_DEFAULTS | flags | {"address_file": file})])
        try:
            server._await_addresses(file)
        except BaseException:
            server.close()
            raise
    return server


def _words(flags: Mapping[str, Any]) -> Iterator[str]:
    for name, values in flags.items():
        for value in values if isinstance(values, list | tuple) else [values]:
            if isinstance(value, datetime.timedelta):
                value = value.total_seconds()
            if value is not None:
                text = str(value).lower() if isinstance(value, bool) else value
                yield f"--{name.replace('_', '-')}={text}"
