"""The benchmarks whose callers are C++ programs, which print their own figures."""

import subprocess
import tempfile
from pathlib import Path

from measure import case
from options import BUILD, ROOT, arguments, is_wanted, rounds, seconds
from redis_nodes import redis_node
from servers import running, tensorops_server


def run(program: Path, *words: object) -> str:
    output = subprocess.check_output([program, *map(str, words)], text=True)
    print(f"\n{output.expandtabs(11)}")
    return output


@case("client", "server_bench")
def server() -> None:
    """Imports, restarts, replacements, refresh and overload. --quick does not shorten them."""
    parts = ("durable-1m", "durable-10m", "replace", "refresh", "overload")
    for part in filter(is_wanted, parts):
        run(BUILD / "bin/server_bench", part.removesuffix("-1m"))


@case("client", "redis-tools", "redis_bench")
def redis_reads() -> None:
    """BatchLookup on a Redis cluster, beside direct pipelined reads of the same 1M rows."""
    subprocess.run(["redis-server", "--version"], check=True)
    run(BUILD / "bin/redis_bench", rounds(5), seconds(1))


@case("client", "redis-tools", "gnuplot-nox", "tensorops_echo_server", "tensorops_wire_bench")
def wire() -> None:
    """Bucketize beside a bare gRPC echo, and BatchLookup beside Redis. Draws build/wire.svg."""
    programs = BUILD / "tests/bench/wire"
    with (
        tensorops_server() as ours,
        redis_node() as redis,
        tempfile.NamedTemporaryFile("w+") as file,
        running(
            [programs / "tensorops_echo_server"], Path(file.name).read_text, stdout=file
        ) as echo,
    ):
        print(f"Redis {redis.info('server')['redis_version']}")
        echo_address = Path(file.name).read_text().split()[1]
        servers = ours.address, ours.pid, echo_address, echo.pid, redis.port, redis.process.pid
        results = run(programs / "tensorops_wire_bench", rounds(5), seconds(0.4), *servers)
    (programs / "results.tsv").write_text(results)
    if not arguments.quick:
        plot = ["gnuplot", "-c", str(ROOT / "tests/bench/wire/plot.gp"), f"{programs}/results.tsv"]
        (BUILD / "wire.svg").write_bytes(subprocess.check_output(plot))
