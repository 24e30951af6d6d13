"""The memory and disk of a durable map with a time to live."""

import contextlib
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import options
import tensorops
from measure import case, paced, print_header, print_row
from servers import tensorops_server

WIDTH = 64
CALL_ROWS = 1_000
RATE = 50_000


def disk_bytes(directory: Path) -> int:
    total = 0
    for file in directory.rglob("*"):
        # A checkpoint may remove it meanwhile.
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


@case("client")
def expiry() -> None:
    """The memory and disk of a map that takes 50,000 rows a second, which live for 5 s."""
    rows = np.random.default_rng(0).random((CALL_ROWS, WIDTH), np.float32)
    spec = tensorops.MapSpec(tensorops.TensorSpec(np.int64), tensorops.TensorSpec("f4", [WIDTH]))
    period, key = options.seconds(20), 0
    with (
        tempfile.TemporaryDirectory() as data,
        tensorops_server("--store", f"dir:{data}") as server,
        tensorops.Client(server.address) as client,
    ):
        client.empty_tensor_map("recent", spec, time_to_live=timedelta(seconds=5))
        table = client.open_map("recent")
        print(f"\nThe most of each figure in each {period:g} s:")
        print_header("Inserted", "Rows", "Memory, MB", "Disk, MB", "Lookup, ms")
        for _ in range(options.rounds(6)):
            samples = []
            for call in paced(RATE / CALL_ROWS, period):
                table.batch_insert(np.arange(key, key + CALL_ROWS), rows)
                key += CALL_ROWS
                start = time.perf_counter()
                table.batch_lookup([key - 1])
                lookup = time.perf_counter() - start
                if call % 5 == 0:
                    megabytes = server.resident_bytes() / 1e6, disk_bytes(Path(data)) / 1e6
                    samples.append((table.info().size, *megabytes, lookup * 1e3))
            print_row(key, *np.max(samples, axis=0))
