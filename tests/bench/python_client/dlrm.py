"""Times one DLRM-shaped call as a pipeline, as single RPCs, and as a tf.function in this process.

The contenders take turns in short rounds, so that a noisy moment falls on all of them. Each round
has new batches, and every result is checked.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import dlrm_contenders as ways
import dlrm_model as shape
import grpc
import numpy as np
import tensorflow as tf
import tensorops
from dlrm_contenders import Contender
from dlrm_model import Model, make_batches, make_model
from servers import Server, tensorops_server

CALLS_A_ROUND = 30
WARM_UP_CALLS = 5
TARGETS = {ways.UNPOOLED: "at least 4", ways.TF_BY_KEY: "over 1", ways.TF_BY_ROW: "over 1"}


@dataclass
class Samples:
    """Seconds, for each call."""

    elapsed: list[float] = field(default_factory=list)
    caller_cpu: list[float] = field(default_factory=list)
    server_cpu: list[float] = field(default_factory=list)


def measure(
    model: Model, contenders: list[Contender], server: Server, rounds: int
) -> dict[Contender, Samples]:
    samples = {contender: Samples() for contender in contenders}
    calls = WARM_UP_CALLS + CALLS_A_ROUND
    all_batches = make_batches(model, rounds * calls, np.random.default_rng(1))
    for first in range(0, len(all_batches), calls):
        batches = all_batches[first : first + calls]
        answers = [model.features(batch) for batch in batches]
        for contender, taken in samples.items():
            for call, (batch, answer) in enumerate(zip(batches, answers, strict=True)):
                prepared = contender.prepare(batch)
                server_cpu, caller_cpu = server.cpu_seconds(), time.process_time()
                start = time.perf_counter()
                features = contender.run(prepared)
                elapsed = time.perf_counter() - start
                if call >= WARM_UP_CALLS:
                    taken.elapsed.append(elapsed)
                    taken.caller_cpu.append(time.process_time() - caller_cpu)
                    taken.server_cpu.append(server.cpu_seconds() - server_cpu)
                if not all(np.array_equal(*pair) for pair in zip(features, answer, strict=True)):
                    raise SystemExit(f"{contender.name} gave another answer")
    return samples


def report(samples: dict[Contender, Samples]) -> None:
    print(
        f"\n{shape.CANDIDATES} candidates; {shape.DENSE_COLUMNS} dense columns of "
        f"{shape.BOUNDARIES} boundaries; {shape.TABLES} tables of {shape.ROWS:,} rows of "
        f"{shape.WIDTH} floats; {shape.KEYS_A_BAG} Zipf({shape.ZIPF_EXPONENT}) keys a bag, summed"
    )
    print(f"  {'ms a call':52}  median     p90  caller CPU  server CPU")
    best: dict[str, float] = {}
    for contender, taken in samples.items():
        median, p90 = np.percentile(taken.elapsed, [50, 90]) * 1e3
        caller, server = (
            statistics.mean(cpu) * 1e3 for cpu in (taken.caller_cpu, taken.server_cpu)
        )
        print(f"  {contender.name:52} {median:7.2f} {p90:7.2f} {caller:11.2f} {server:11.2f}")
        best[contender.family] = min(median, best.get(contender.family, median))
    if ours := best.pop(ways.PIPELINE, None):
        for family, median in best.items():
            target = f" (target: {TARGETS[family]})" if family in TARGETS else ""
            print(f"  the pipeline is {median / ours:.2f} times as fast as {family}{target}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the tensorops-server binary")
    parser.add_argument("--rounds", type=int, default=7, help=f"of {CALLS_A_ROUND} calls each")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of contenders' names")
    arguments = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, TensorFlow {tf.__version__}, grpcio {grpc.__version__}")
    model = make_model(np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as directory, asyncio.Runner() as loop:
        ways.make_pipeline(model).save(Path(directory, f"{ways.PIPELINE_NAME}.json"))
        with (
            tensorops_server(arguments.server, "--pipelines", directory) as server,
            tensorops.Client(server.address) as client,
        ):
            for name, table in model.tables.items():
                client.load_map(name, np.arange(len(table)), table)
            looped = tensorops.AsyncClient(server.address)
            contenders = [
                *ways.pipelines(model, client),
                *ways.single_rpcs(model, client, looped, loop),
                *ways.tensorflow(model),
            ]
            chosen = [c for c in contenders if any(part in c.name for part in arguments.only)]
            report(measure(model, chosen, server, arguments.rounds))
            loop.run(looped.close())


if __name__ == "__main__":
    main()
