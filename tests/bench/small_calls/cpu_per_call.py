"""Prints the CPU time of a small call in two builds. scripts/bench-small-calls runs this.

Each row varies one part and keeps the other end of the call the same. The builds alternate within
every round, so that a change in the machine's speed reaches both.
"""

import argparse
import json
import resource
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from servers import Server, tensorops_server


@dataclass(frozen=True)
class Build:
    command: Path
    caller: Path
    server: Server


def call(caller: Path, server: Server, seconds: float, mode: str) -> tuple[float, float]:
    """The CPU seconds of one call, in the caller and in the server."""
    before = server.cpu_seconds()
    calls, cpu = subprocess.check_output([caller, server.address, str(seconds), mode]).split()
    return float(cpu) / int(calls), (server.cpu_seconds() - before) / int(calls)


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def load(command: Path, server: Server, seconds: float, callers: int) -> tuple[float, float]:
    """The CPU seconds of one call, in the load tester, with its start-up, and in the server."""
    with tempfile.TemporaryDirectory() as directory:
        report = Path(directory, "report.json")
        options = f"-a {server.address} -c {callers} -d {seconds}s --warmup 0s --json".split()
        own, served = children_cpu_seconds(), server.cpu_seconds()
        subprocess.run(
            [command, "load", "bucketize", *options, report], check=True, stdout=subprocess.DEVNULL
        )
        own, served = children_cpu_seconds() - own, server.cpu_seconds() - served
        calls = json.loads(report.read_text())["steps"][0]["calls"]
    return own / calls, served / calls


def compare(baseline: Build, current: Build, rounds: int, seconds: float) -> None:
    fixed = baseline
    rows: dict[str, Callable[[Build], float]] = {
        "Server, one caller": lambda b: call(fixed.caller, b.server, seconds, "tuned")[1],
        "Server, 16 callers": lambda b: load(fixed.command, b.server, seconds, 16)[1],
        "C++ client, tuned": lambda b: call(b.caller, fixed.server, seconds, "tuned")[0],
        "C++ client, untuned": lambda b: call(b.caller, fixed.server, seconds, "untuned")[0],
        "Load tester, one caller": lambda b: load(b.command, fixed.server, seconds, 1)[0],
        "Load tester, 16 callers": lambda b: load(b.command, fixed.server, seconds, 16)[0],
    }
    print(f"CPU microseconds for a Bucketize of 64 floats; medians of {rounds} rounds")
    print(f"{'':<26}{'baseline':>9}{'current':>9}{'ratio':>7}  range of ratios")
    for name, measure in rows.items():
        pairs = [(measure(baseline) * 1e6, measure(current) * 1e6) for _ in range(rounds)]
        old, new = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratios = [after / before for before, after in pairs]
        print(
            f"{name:<26}{old:>9.1f}{new:>9.1f}{statistics.median(ratios):>7.2f}"
            f"  {min(ratios):.2f} to {max(ratios):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--baseline", "--current"):
        parser.add_argument(name, type=Path, nargs=2, metavar=("BIN", "CALLER"), required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    arguments = parser.parse_args()
    (old_bin, old_caller), (new_bin, new_caller) = arguments.baseline, arguments.current
    with (
        tensorops_server(old_bin / "tensorops-server") as old_server,
        tensorops_server(new_bin / "tensorops-server") as new_server,
    ):
        baseline = Build(old_bin / "tensorops", old_caller, old_server)
        current = Build(new_bin / "tensorops", new_caller, new_server)
        compare(baseline, current, arguments.rounds, arguments.seconds)


if __name__ == "__main__":
    main()
