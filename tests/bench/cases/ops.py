"""Ops, lookups and writes through every interface, sorted by the distance from a floor.

The floor is the kernel's time, by the server's profile, plus a bare socket's for the same bytes.
"""

import asyncio
import itertools
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
import tensorops
import tritonclient.grpc as triton
from measure import Array, Figures, alternate, case, print_figures, wait_for_idle_threads
from options import arguments, is_wanted, size
from servers import LOOPBACK, SHARED_MEMORY, tensorops_server
from test_transport import make_certificate

from cases import interfaces, op_works
from cases.bare_socket import bare_socket
from cases.interfaces import Timer, packed, timing
from cases.op_works import Work

PYTHON, PEER, SOCKET, KERNEL = "Python", "TensorFlow", "socket", "kernel"


def in_arrow(operand: Array | list[Array]) -> Any:
    return list(map(in_arrow, operand)) if isinstance(operand, list) else pa.array(operand)


def is_same(given: Any, expected: Array) -> bool:
    if isinstance(given, bytes):
        return given == packed(expected)
    array = np.asarray(given)
    if expected.dtype.hasobject:
        items = (x.encode() if isinstance(x, str) else x for x in array.ravel().tolist())
        return list(items) == expected.ravel().tolist()
    return array.shape == expected.shape and np.allclose(array, expected, rtol=1e-6, atol=1e-6)


def measure(title: str, timers: Mapping[str, Timer], expected: Array | None) -> Figures:
    """The Python call's milliseconds and ratios, and then the others as multiples of the floor."""

    def one_round(name: str) -> float:
        wait_for_idle_threads()
        seconds, output = timers[name]()
        if expected is not None and name != SOCKET and not is_same(output, expected):
            sys.exit(f"{title}: {name} gave another answer")
        return seconds

    sides = [partial(one_round, name) for name in timers]
    # Buffers and shared memory grow to size in the first calls.
    for side in sides:
        side()
    times = dict(zip(timers, np.array(alternate(sides, 3)), strict=True))
    floor, peer = times.pop(SOCKET) + times.pop(KERNEL), times.pop(PEER)
    figures = {
        "Python, ms": times[PYTHON] * 1e3,
        "Times TensorFlow's speed": peer / times[PYTHON],
        "Floor, ms": floor * 1e3,
    } | {name: seconds / floor for name, seconds in times.items()}
    return {column: float(np.median(values)) for column, values in figures.items()}


class Bench:
    """A plain server and one with TLS, and a caller of each kind."""

    def __init__(self, stack: ExitStack) -> None:
        enter = stack.enter_context
        self.folder, self.runner = (
            Path(enter(tempfile.TemporaryDirectory())),
            enter(asyncio.Runner()),
        )
        certificate, key = make_certificate(self.folder, "localhost")
        self.server = enter(tensorops_server("--http-listen", f"{LOOPBACK}:0"))
        secure = enter(tensorops_server("--tls-cert", certificate, "--tls-key", key))
        address = f"localhost:{self.server.port}"
        tls = tensorops.Tls(root_certificates=certificate.read_bytes())
        self.client = enter(tensorops.Client(address))
        self.secure = enter(tensorops.Client(f"localhost:{secure.port}", tls=tls))
        self.sharing = enter(tensorops.Client(address, shared_memory=SHARED_MEMORY))
        self.looped = tensorops.AsyncClient(address)
        self.triton = enter(triton.InferenceServerClient(address))
        self._names = (f"work{i}" for i in itertools.count())
        for client in (self.client, self.secure):
            op_works.load_maps(client)

    def python_timers(self, call: Any) -> dict[str, Timer]:
        """`call` takes a client of either kind."""

        async def awaited() -> tuple[float, Any]:
            clock, elapsed = asyncio.get_running_loop().time, list[float]()
            while sum(elapsed) < interfaces.SECONDS or len(elapsed) < interfaces.LEAST_CALLS:
                start, output = clock(), await call(self.looped)
                elapsed.append(clock() - start)
            return float(np.median(elapsed)), output

        return {
            PYTHON: timing(partial(call, self.client)),
            "asyncio": lambda: self.runner.run(awaited()),
            "TLS": timing(partial(call, self.secure)),
        }

    def publish(self, work: Work, result: str) -> str:
        pipeline, inputs = tensorops.Pipeline(), iter(work.inputs.items())

        def bind(operand: Array | list[Array]) -> Any:
            if isinstance(operand, list):
                return list(map(bind, operand))
            return pipeline.input(next(inputs)[0], operand.dtype, [-1, *operand.shape[1:]])

        operands = {name: bind(operand) for name, operand in work.operands.items()}
        pipeline.output(
            "y", pipeline.op(work.op, name=KERNEL, **operands, **work.constants)[result]
        )
        self.client.publish_pipeline(name := next(self._names), pipeline)
        return name

    def time_op(self, title: str, work: Work) -> Figures:
        result, inputs = "values" if work.op == "batch_lookup" else "output", work.inputs
        name, tensors = self.publish(work, result), list(map(tf.constant, inputs.values()))
        expected = np.asarray(work.peer(*tensors))

        def kernel() -> tuple[float, Array]:
            runs = [self.client.run_pipeline(name, inputs, profile=True) for _ in range(3)]
            return min(dict(run.profile)[KERNEL] for run in runs), runs[-1].outputs["y"]

        def picking(timer: Timer) -> tuple[float, Array]:
            seconds, fields = timer()
            return seconds, fields[result]

        calls = self.python_timers(lambda c: c.op(work.op, **work.operands, **work.constants))
        sent = sum(len(packed(array)) for array in inputs.values())
        with (
            bare_socket(sent, len(packed(expected))) as socket,
            closing(HTTPConnection(self.server.http_address)) as http,
        ):
            timers: dict[str, Timer] = {route: partial(picking, x) for route, x in calls.items()}
            timers |= {
                "Shared memory": timing(
                    lambda: self.sharing.run_pipeline(name, inputs).outputs["y"]
                ),
                "C++": interfaces.by_cpp(self.server, name, inputs, self.folder),
                "HTTP": interfaces.by_http(http, name, inputs),
                "tritonclient": interfaces.by_tritonclient(self.triton, name, inputs),
                "The command": interfaces.by_command(
                    self.server, name, inputs, self.folder, expected.dtype.hasobject
                ),
                PEER: timing(partial(tf.function(work.peer), *tensors)),
                SOCKET: timing(partial(socket.run, None)),
                KERNEL: kernel,
            }
            if any(array.dtype.hasobject for array in inputs.values()):
                columns = {name: in_arrow(operand) for name, operand in work.operands.items()}
                call = partial(self.client.op, work.op, **columns, **work.constants)
                timers["Python, from Arrow"] = partial(picking, timing(call))
            return measure(title, timers, expected)

    def time_write(self, title: str, write: Any, keys: Array, values: Array) -> Figures:
        """To a map in memory. `write` takes a client. NumPy stands in for its kernel."""
        for client in (self.client, self.secure):
            client.load_map("written", keys, -values, replace=True)
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, values[0])
        tensors = tf.constant(keys), tf.constant(values)
        with bare_socket(keys.nbytes + values.nbytes, 1) as socket:
            timers = self.python_timers(write) | {
                PEER: timing(partial(table.insert, *tensors)),
                SOCKET: timing(partial(socket.run, None)),
                KERNEL: timing(partial(values.copy().__setitem__, keys, values)),
            }
            figures = measure(title, timers, None)
        for client in (self.client, self.secure):
            if not is_same(client.open_map("written").batch_lookup(keys).values, values):
                sys.exit(f"{title} stored other rows")
        return figures

    def time_all(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[str, Figures]]:
        for work in op_works.works(rows, rng):
            if is_wanted(title := f"{work.name}: {rows}"):
                yield title, self.time_op(title, work)
        keys, values = rng.permutation(rows), rng.standard_normal((rows, 64), np.float32)
        changes = {"written": (keys, values)}
        writes = {
            "Write": lambda client: client.apply_changes(changes),
            "Import": lambda client: client.load_map("written", keys, values, replace=True),
        }
        for name, write in writes.items():
            if is_wanted(title := f"{name}, 64 floats: {rows}"):
                yield title, self.time_write(title, write, keys, values)


@case("tensorflow", "tritonclient", "pyarrow", "openssl", "pipeline_caller")
def ops() -> None:
    """Ops, lookups and writes by every interface, beside TensorFlow and a floor."""
    rng = np.random.default_rng(arguments.seed)
    drawn = int(np.exp(rng.uniform(np.log(1_000), np.log(40_000))))
    with ExitStack() as stack:
        bench = Bench(stack)
        for rows in size((80_000, drawn, 256), (100,)):
            figures = sorted(bench.time_all(rows, rng), key=lambda row: -row[1][PYTHON])
            if figures:
                print_figures("Work: rows", dict(figures))
    print("\nThe columns after the floor are multiples of it.")
