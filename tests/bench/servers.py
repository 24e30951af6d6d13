"""Starts servers on loopback, reads what they use, and drives ours with the load tester."""

import ctypes
import json
import mmap
import multiprocessing
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from options import BUILD, CORES

LOOPBACK = "127.0.0.1"
SHARED_MEMORY = "/tensorops-bench"
# A forked child would share this process's gRPC and framework threads.
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Server:
    address: str
    pid: int
    metrics_address: str = ""
    http_address: str = ""

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])

    def cpu_seconds(self) -> float:
        """User and system time of all its threads. /proc would round it to 10 ms."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)) != 0:
            raise RuntimeError(f"the server at {self.address} has exited")
        return time.clock_gettime(clock.value)

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE

    def pipeline_calls(self) -> tuple[float, float]:
        """The seconds that its pipelines have taken, from decoding to encoding, and their calls."""
        with closing(HTTPConnection(self.metrics_address)) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
        seconds, calls = (
            sum(map(float, re.findall(rf"\ntensorops_pipeline_seconds_{part}\S* (\S+)", page)))
            for part in ("sum", "count")
        )
        return seconds, calls


def free_port() -> int:
    """For a server that cannot choose its own."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(
    command: list[str | Path], is_ready: Callable[[], object], **settings: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Waits until `is_ready()`. The program is asked to stop, so that it ends its own children."""
    with subprocess.Popen(command, **settings) as process:
        try:
            deadline = time.monotonic() + 300
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.01)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(20)
            finally:
                process.kill()


@contextmanager
def tensorops_server(*flags: str | Path, build: Path = BUILD) -> Iterator[Server]:
    """In memory, unless `flags` name a store."""
    common = f"--listen {LOOPBACK}:0 --metrics-listen {LOOPBACK}:0 --store memory --drain-delay 0"
    common += f" --threads {CORES} --shared-memory-prefix {SHARED_MEMORY} --log-level warn"
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "addresses")
        program = build / "bin/tensorops-server"
        with running([program, *common.split(), *flags, "--address-file", file], file.exists) as it:
            addresses = dict(line.split() for line in file.read_text().splitlines())
            yield Server(addresses["grpc"], it.pid, addresses["metrics"], addresses.get("http", ""))


@contextmanager
def python_server(serve: Callable[..., None], *arguments: object) -> Iterator[Server]:
    """Runs `serve(report_port, *arguments)` in a process of its own."""
    receiver, sender = SPAWN.Pipe(duplex=False)
    process = SPAWN.Process(target=serve, args=(sender.send, *arguments))
    process.start()
    sender.close()
    try:
        yield Server(f"{LOOPBACK}:{receiver.recv()}", process.pid or 0)
    finally:
        process.kill()
        process.join()


def load_test(
    server: Server,
    scenario: dict[str, Any] | str,
    callers: int,
    seconds: float,
    *,
    warm_up: bool = True,
    http: str = "",
    build: Path = BUILD,
) -> Any:
    """The report's one step, from `tensorops load`. An error or a wrong answer raises."""
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(scenario, file)
        file.flush()
        command = [str(build / "bin/tensorops"), "-a", server.address, "load"]
        command += [scenario if isinstance(scenario, str) else file.name, "--json", "-"]
        command += [
            "-c",
            str(callers),
            "-d",
            f"{seconds}s",
            "--warmup",
            f"{warm_up * seconds / 4}s",
        ]
        command += ["--http", http] if http else []
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"the load test failed: {done.stderr}{done.stdout[:2000]}")
    return json.loads(done.stdout)["steps"][0]
