"""Ops, lookups, models, writes and loads through every interface, by their distance from a floor.

The floor is the kernel's time, by the server's profile, plus a bare socket's for the same bytes.
"""

import asyncio
import itertools
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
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
from certificates import make_certificate
from measure import Array, Figures, alternate, case, print_figures, wait_for_idle_threads
from options import arguments, is_wanted, size
from servers import LOOPBACK, SHARED_MEMORY, tensorops_server

from cases import interfaces, op_works, op_writes
from cases.bare_socket import bare_socket
from cases.interfaces import Timer, packed, timing
from cases.op_works import KERNEL, Model, Work
from cases.op_writes import MAP, TABLE, Write

PYTHON, PEER, SOCKET = "Python", "TensorFlow", "socket"


def in_arrow(array: Array) -> Any:
    column = pa.array(array.ravel())
    return column if array.ndim == 1 else pa.FixedSizeListArray.from_arrays(column, array.shape[1])


def is_same(given: Any, expected: Array, tolerance: float = 0) -> bool:
    if isinstance(given, bytes):
        if expected.dtype.hasobject or len(given) != expected.nbytes:
            return given == packed(expected)
        given = np.frombuffer(given, expected.dtype).reshape(expected.shape)
    array = np.asarray(given)
    if expected.dtype.hasobject:
        items = (x.encode() if isinstance(x, str) else x for x in array.ravel().tolist())
        return list(items) == expected.ravel().tolist()
    return array.shape == expected.shape and np.allclose(array, expected, tolerance, tolerance)


def measure(
    title: str, timers: Mapping[str, Timer], is_right: Callable[[str, Any], bool]
) -> Figures:
    """The Python call's milliseconds and ratios, and then the others as multiples of the floor."""

    def one_round(name: str) -> float:
        wait_for_idle_threads()
        seconds, output = timers[name]()
        if name != SOCKET and not is_right(name, output):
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

    def python_timers(
        self, call: Any, prepare: Callable[[tensorops.Client], object] = lambda _: None
    ) -> dict[str, Timer]:
        """`call` takes a client of either kind. `prepare` comes before each, off the clock."""

        async def awaited() -> tuple[float, Any]:
            clock, elapsed = asyncio.get_running_loop().time, list[float]()
            while sum(elapsed) < interfaces.SECONDS or len(elapsed) < interfaces.LEAST_CALLS:
                prepare(self.client)
                start, output = clock(), await call(self.looped)
                elapsed.append(clock() - start)
            return float(np.median(elapsed)), output

        return {
            PYTHON: timing(partial(call, self.client), partial(prepare, self.client)),
            "asyncio": lambda: self.runner.run(awaited()),
            "TLS": timing(partial(call, self.secure), partial(prepare, self.secure)),
        }

    def publish(self, work: Work | Model) -> str:
        pipeline, name = tensorops.Pipeline(), next(self._names)
        inputs = {
            key: pipeline.input(key, array.dtype, [-1, *array.shape[1:]])
            for key, array in work.inputs.items()
        }
        for i, result in enumerate(work.add_steps(pipeline, inputs)):
            pipeline.output(f"y{i or ''}", result)
        for client in (self.client, self.secure):
            client.publish_pipeline(name, pipeline)
        return name

    def time_work(self, title: str, work: Work | Model) -> Figures:
        name, inputs = self.publish(work), work.inputs
        tensors = list(map(tf.constant, inputs.values()))
        expected = np.asarray(tf.nest.flatten(work.peer(*tensors))[0])

        def kernel() -> tuple[float, Array]:
            runs = [self.client.run_pipeline(name, inputs, profile=True) for _ in range(3)]
            steps = ([x for step, x in run.profile if step.startswith(KERNEL)] for run in runs)
            return min(map(sum, steps)), runs[-1].outputs["y"]

        def picking(timer: Timer, pick: Any = work.first_result) -> Timer:
            def run() -> tuple[float, Any]:
                seconds, reply = timer()
                return seconds, pick(reply)

            return run

        outputs = self.client.run_pipeline(name, inputs).outputs
        sizes = (sum(len(packed(array)) for array in each.values()) for each in (inputs, outputs))
        with (
            bare_socket(*sizes) as socket,
            closing(HTTPConnection(self.server.http_address)) as http,
        ):
            calls = self.python_timers(work.caller(name, inputs))
            peer = timing(partial(tf.function(work.peer), *tensors))
            timers = {route: picking(timer) for route, timer in calls.items()} | {
                "Shared memory": timing(
                    lambda: self.sharing.run_pipeline(name, inputs).outputs["y"]
                ),
                "C++": interfaces.by_cpp(self.server, "run", name, inputs, self.folder),
                "HTTP": interfaces.by_http(http, name, inputs),
                "tritonclient": interfaces.by_tritonclient(self.triton, name, inputs),
                "The command": interfaces.run_by_command(
                    self.server, name, inputs, self.folder, expected.dtype.hasobject
                ),
                PEER: picking(peer, lambda results: tf.nest.flatten(results)[0]),
                SOCKET: timing(partial(socket.run, None)),
                KERNEL: kernel,
            }
            if any(array.dtype.hasobject for array in inputs.values()):
                columns = {key: in_arrow(array) for key, array in inputs.items()}
                call = partial(work.caller(name, columns), self.client)
                timers["Python, from Arrow"] = picking(timing(call))
            return measure(title, timers, lambda _, y: is_same(y, expected, work.tolerance))

    def time_write(self, title: str, write: Write, keys: Array, values: Array) -> Figures:
        """To a map in memory. NumPy's scatter stands in for its kernel."""

        def spoil(client: tensorops.Client) -> str:
            """Stores other rows, so that a call that stores nothing is noticed. Gives the map."""
            options: dict[str, Any] = {"replace": True, "allow_spec_change": True}
            if not write.is_table:
                return client.load_map(MAP, keys, -values, **options).name
            return client.load_table(TABLE, {"id": keys, "v": -values}, key="id", **options).maps[
                "v"
            ]

        def is_stored(route: str, _: object) -> bool:
            if route in (PEER, KERNEL):
                return True
            client = self.secure if route == "TLS" else self.client
            stored = client.open_map(name).batch_lookup(keys).values
            spoil(client)
            return is_same(stored, values)

        name, _ = spoil(self.client), spoil(self.secure)
        tensors = tf.constant(keys), tf.constant(values)
        table = tf.lookup.experimental.MutableHashTable(tensors[0].dtype, tf.float32, values[0])
        scatter = partial(values.copy().__setitem__, np.argsort(keys), values)
        with bare_socket(len(packed(keys)) + values.nbytes, 1) as socket:
            timers = self.python_timers(write.call) | {
                "The command": interfaces.by_command(self.server, *write.command),
                PEER: timing(lambda: (write.read(), table.insert(*tensors))),
                SOCKET: timing(partial(socket.run, None)),
                KERNEL: timing(lambda: (write.read(), scatter())),
            }
            if write.cpp:
                entries = {"keys": keys, "values": values}
                timers["C++"] = interfaces.by_cpp(self.server, write.cpp, MAP, entries, self.folder)
            return measure(title, timers, is_stored)

    def time_erase(self, title: str, keys: Array, values: Array) -> Figures:
        """Of every row of a map in memory. NumPy's scatter stands in for its kernel."""

        def fill(client: tensorops.Client) -> None:
            client.load_map(MAP, keys, values, replace=True, allow_spec_change=True)

        def is_erased(route: str, _: object) -> bool:
            client = self.secure if route == "TLS" else self.client
            return route in (PEER, KERNEL) or client.get_map(MAP).size == 0

        tensors = tf.constant(keys), tf.constant(values)
        table = tf.lookup.experimental.MutableHashTable(tensors[0].dtype, tf.float32, values[0])
        command: list[str | Path] = [
            "map",
            "erase",
            MAP,
            interfaces.saved(keys, self.folder / "keys"),
        ]
        changes, entries = (
            {MAP: tensorops.Change(erase_keys=keys)},
            {"keys": keys, "values": values},
        )
        with bare_socket(len(packed(keys)), 1) as socket:
            timers = self.python_timers(lambda client: client.apply_changes(changes), fill) | {
                "C++": interfaces.by_cpp(self.server, "erase", MAP, entries, self.folder),
                "The command": interfaces.by_command(
                    self.server, *command, prepare=partial(fill, self.client)
                ),
                PEER: timing(partial(table.remove, tensors[0]), partial(table.insert, *tensors)),
                SOCKET: timing(partial(socket.run, None)),
                KERNEL: timing(partial(values.copy().__setitem__, np.argsort(keys), values)),
            }
            return measure(title, timers, is_erased)

    def time_all(self, rows: int, rng: np.random.Generator) -> Iterator[tuple[str, Figures]]:
        for work in op_works.works(rows, rng):
            if is_wanted(title := f"{work.name}: {rows}"):
                yield title, self.time_work(title, work)
        ids, values = rng.permutation(rows), rng.standard_normal((rows, 64), np.float32)
        for kind, keys in {"ids": ids, "words": op_works.WORDS[ids]}.items():
            for write in op_writes.writes(keys, values, self.folder):
                if is_wanted(title := f"{write.name}, {kind}: {rows}"):
                    yield title, self.time_write(title, write, keys, values)
            if is_wanted(title := f"Erase, {kind}: {rows}"):
                yield title, self.time_erase(title, keys, values)


@case("tensorflow", "converters", "tritonclient", "pyarrow", "openssl", "cpp_caller")
def ops() -> None:
    """Ops, lookups, models, writes and loads by every interface, beside TensorFlow and a floor."""
    rng = np.random.default_rng(arguments.seed)
    drawn = int(np.exp(rng.uniform(np.log(1_000), np.log(40_000))))
    with ExitStack() as stack:
        bench = Bench(stack)
        for rows in size((80_000, drawn, 256), (100,)):
            figures = sorted(bench.time_all(rows, rng), key=lambda row: -row[1][PYTHON])
            if figures:
                print_figures("Work: rows", dict(figures))
    print("\nThe columns after the floor are multiples of it.")
