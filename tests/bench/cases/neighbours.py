"""What large calls do to the latency of small ones."""

import os
import sys
import time
from contextlib import ExitStack
from functools import partial
from multiprocessing.synchronize import Event
from typing import Any

import numpy as np
import tensorops
from measure import Figures, Ratio, case, compare, paced
from options import seconds, size
from servers import SPAWN, tensorops_server

ROWS, WIDTH, HEAVY_CALLERS = size(250_000, 1_000), 64, 3


def look_up_all(address: str, wanted: Event, calls: Any, policy: int) -> None:
    os.sched_setscheduler(0, policy, os.sched_param(0))
    keys = np.random.default_rng(0).permutation(ROWS)
    with tensorops.Client(address) as client:
        rows = client.open_map("rows")
        while wanted.wait():
            rows.batch_lookup(keys)
            with calls.get_lock():
                calls.value += 1


def compare_beside(title: str, policy: int) -> None:
    table = np.arange(ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH)
    wanted, calls, keys = SPAWN.Event(), SPAWN.Value("i"), np.arange(16)

    def one_round(is_busy: bool) -> Figures:
        (wanted.set if is_busy else wanted.clear)()
        time.sleep(0.5)
        before, length, elapsed = calls.value, seconds(2), []
        for _ in paced(float("inf"), length):
            start = time.perf_counter()
            values = rows.batch_lookup(keys).values
            elapsed.append(time.perf_counter() - start)
            if not np.array_equal(values, table[keys]):
                sys.exit("A lookup gave other rows")
        figures = dict(
            zip(
                ("p90, ms", "Median", "p99"),
                np.percentile(elapsed, [90, 50, 99]) * 1e3,
                strict=True,
            )
        )
        return figures | {"Large calls a second": (calls.value - before) / length}

    with ExitStack() as stack:
        server = stack.enter_context(tensorops_server())
        client = stack.enter_context(tensorops.Client(server.address))
        client.load_map("rows", np.arange(ROWS), table)
        rows = client.open_map("rows")
        for _ in range(HEAVY_CALLERS):
            caller = SPAWN.Process(target=look_up_all, args=(server.address, wanted, calls, policy))
            caller.start()
            stack.callback(caller.join)
            stack.callback(caller.kill)
        sides = {"quiet": partial(one_round, False), "busy": partial(one_round, True)}
        compare(title, sides, [Ratio("busy", "quiet", "at most 10")], rounds=3)


@case("client")
def neighbours() -> None:
    """A lookup of 16 keys, alone and beside three processes that look up 64 MB in each call."""
    # Callers on other machines would not take the server's processors.
    compare_beside("Large callers at idle priority", os.SCHED_IDLE)
    compare_beside("Large callers at normal priority", os.SCHED_OTHER)
