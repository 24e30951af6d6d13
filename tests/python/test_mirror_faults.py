"""Three mirroring servers on a Redis Cluster, through faults, with every reply held to a model.

Each writer numbers its attempts, and every reply shows whose attempt it has. The reply must be just
what that attempt left, and no older than one acknowledged by the same server, or by any server more
than the staleness ago. TENSOROPS_FAULT_ROUNDS=10 gives a longer run.
"""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import tensorops
from harness import scrape, server_process, wait_until
from redis_nodes import redis_cluster

ROUNDS = int(os.environ.get("TENSOROPS_FAULT_ROUNDS", "1"))
STALENESS = 0.5
KEYS = np.arange(100)
SPEC = tensorops.MapSpec(tensorops.TensorSpec(np.int64, ()), tensorops.TensorSpec(np.int64, ()))
CATALOG = "tensorops:{catalog}"


class Server:
    def __init__(self, stack, *flags):
        self._stack, self._flags = stack, flags
        self.start()

    def start(self):
        address, self.process = self._stack.enter_context(server_process(*self._flags))
        self.client = self._stack.enter_context(
            tensorops.Client(address, max_attempts=1, timeout=120)
        )


def lookups(*names):
    """An absent row is -1."""
    pipeline = tensorops.Pipeline()
    keys = pipeline.input("keys", np.int64, [-1])
    for name in names:
        found = pipeline.open_map(name).batch_lookup(keys, default_value=np.int64(-1))
        pipeline.output(name, found.values)
    return pipeline


def read_pair(client, pipeline, names):
    result = client.run_pipeline(pipeline, {"keys": KEYS})
    return np.stack([result.outputs[name] for name in names]), result


def uniform(rows):
    assert rows.min() == rows.max(), rows
    return int(rows.min())


class Subject:
    """Some maps and their one writer. `read` checks a reply, and gives its attempt's number."""

    # Whether it stays whole if Redis loses writes, as those in the log do and imports do not.
    logged = True

    def __init__(self):
        self.attempted = 0
        self.turn = threading.Lock()
        # When, by which server, and which attempt.
        self.acknowledged = [(0, None, 0)]

    def check(self, server):
        start = time.monotonic()
        due = next(
            number
            for when, by, number in reversed(self.acknowledged)
            if when < start - (0 if by is server else STALENESS)
        )
        seen = self.read(server.client)
        assert due <= seen <= self.attempted, type(self).__name__


class Changes(Subject):
    """Random erases and inserts in two maps at once. Key 0 has the attempt's number."""

    def __init__(self, client, witness, name):
        super().__init__()
        self._names, self._witness = (f"{name}.left", f"{name}.right"), witness
        self._pipeline = lookups(*self._names)
        self._states = {0: (0, np.zeros((2, len(KEYS)), np.int64))}
        self._last = 0
        for each in self._names:
            client.load_map(each, KEYS, np.zeros_like(KEYS))

    def write(self, client, number):
        last, self._last = self._last, None
        position, rows = self._states[self.read(self._witness) if last is None else last]
        draw, rows, changes = np.random.default_rng(number), rows.copy(), {}
        for name, table in zip(self._names, rows, strict=True):
            erased, keys = draw.integers(1, len(KEYS), (2, 4))
            keys = np.append(keys, 0)
            table[erased] = -1
            table[keys] = number
            changes[name] = tensorops.Change(keys, table[keys], erase_keys=erased)
        self._states[number] = position + 1, rows
        client.apply_changes(changes, position=position + 1, expected_position=position)
        self._last = number

    def read(self, client):
        rows, result = read_pair(client, self._pipeline, self._names)
        position, expected = self._states[rows[0, 0]]
        assert np.array_equal(rows, expected)
        assert [result.positions.get(name, 0) for name in self._names] == [position] * 2
        return rows[0, 0]


class Inserts(Subject):
    def __init__(self, client):
        super().__init__()
        client.load_map("counter", [0], [0])

    def write(self, client, number):
        client.open_map("counter").batch_insert([0], [number])

    def read(self, client):
        return uniform(client.open_map("counter").batch_lookup([0]).values)


class Swaps(Subject):
    logged = False
    _names = ("users", "items")

    def __init__(self, client):
        super().__init__()
        for name in self._names:
            client.load_map(name, KEYS, np.zeros_like(KEYS))

    def write(self, client, number):
        for name in self._names:
            client.load_map(f"{name}.next", KEYS, np.full_like(KEYS, number), replace=True)
        client.swap_maps([(f"{name}.next", name) for name in self._names])

    def read(self, client):
        return uniform(read_pair(client, lookups(*self._names), self._names)[0])


class Publishes(Subject):
    logged = False
    _names = ("first", "second")

    def __init__(self, client):
        super().__init__()
        self.write(client, 0)

    def write(self, client, number):
        maps = {}
        for name in self._names:
            with client.stage_map(SPEC) as stream:
                stream.write(KEYS, np.full_like(KEYS, number))
            maps[name] = stream.info.map_id
        client.publish_pipeline("rank", lookups(*self._names), maps=maps, version=number + 1)
        client.prune_pipeline("rank")

    def read(self, client):
        rows, result = read_pair(client, "rank", self._names)
        assert uniform(rows) == result.version - 1
        return uniform(rows)


class Fleet:
    def __init__(self, stack):
        self.cluster = stack.enter_context(redis_cluster())
        store = "--store", f"redis://{self.cluster.nodes[0].address}", "--redis-allow-volatile"
        mirror = "--redis-mirror", "*", "--redis-max-staleness", str(STALENESS)
        self.witness = Server(stack, *store).client
        self.subjects = [kind(self.witness) for kind in (Inserts, Swaps, Publishes)]
        self.subjects += [Changes(self.witness, self.witness, name) for name in "ab"]
        self.servers = [Server(stack, *store, *mirror) for _ in range(3)]
        self.counts = Counter()
        self.done = threading.Event()
        self.workers = []
        self._may_lose_writes = False

    def write(self, subject, draw):
        while not self.done.wait(0.05 if subject.logged else 0.6):
            server = draw.choice(self.servers)
            with subject.turn, suppress(tensorops.UnavailableError):
                subject.attempted += 1
                safe = not self._may_lose_writes
                try:
                    subject.write(server.client, subject.attempted)
                except tensorops.PositionMismatchError:
                    continue
                except tensorops.Error as error:
                    self.counts[f"writes {error.code.name}"] += 1
                    raise
                self.counts["writes"] += 1
                if safe and not self._may_lose_writes:
                    subject.acknowledged.append((time.monotonic(), server, subject.attempted))
                subject.check(server)

    def read(self, server, draw):
        while not self.done.wait(0.005):
            try:
                draw.choice(self.subjects).check(server)
                self.counts["replies"] += 1
            except tensorops.UnavailableError:
                self.counts["unavailable"] += 1

    def await_writes(self):
        """Until each writer has succeeded again. It raises what a worker has found."""

        def has_advanced(subject, count):
            for worker in self.workers:
                if worker.done():
                    worker.result()
            return len(subject.acknowledged) > count

        for subject, count in [(each, len(each.acknowledged)) for each in self.subjects]:
            wait_until(lambda s=subject, c=count: has_advanced(s, c))

    @contextmanager
    def losing_writes(self):
        with ExitStack() as paused:
            for subject in self.subjects:
                if not subject.logged:
                    paused.enter_context(subject.turn)
            self._may_lose_writes = True
            yield
            self._may_lose_writes = False

    def kill_server(self, draw):
        server = draw.choice(self.servers)
        server.process.kill()
        server.start()

    def kill_primary(self, draw):
        primary, replica = draw.choice(list(self.cluster.pairs().items()))
        primary.kill()
        self.cluster.fail_over(primary, replica)

    def lose_the_end_of_the_log(self, _):
        primary = self.cluster.primary_of(CATALOG)
        replica = self.cluster.pairs()[primary]
        reloads = [scrape(server.process)["mirror_reloads_total"] for server in self.servers]
        with self.losing_writes():
            replica.process.send_signal(signal.SIGSTOP)
            primary.ask("CLIENT", "KILL", "TYPE", "replica")
            enough = self.counts["writes"] + 10
            wait_until(lambda: self.counts["writes"] > enough)
            time.sleep(STALENESS)
            primary.kill()
            replica.process.send_signal(signal.SIGCONT)
            self.cluster.fail_over(primary, replica)
        for server, before in zip(self.servers, reloads, strict=True):
            wait_until(lambda s=server, b=before: scrape(s.process)["mirror_reloads_total"] > b)

    def reshard(self, draw):
        primaries = list(self.cluster.pairs())
        shards = draw.choice(primaries).ask("KEYS", "*:logged").split()
        for key in (CATALOG, *draw.sample(shards, 3)):
            source = self.cluster.primary_of(key)
            self.cluster.move_slot(key, draw.choice([n for n in primaries if n is not source]))
            self.cluster.await_calm()

    def expect_mirrors_equal_to_redis(self):
        def fallbacks(server):
            series = scrape(server.process)
            return sum(count for name, count in series.items() if "mirror_fallbacks" in name)

        def agrees(server):
            before = fallbacks(server)
            same = all(s.read(server.client) == s.read(self.witness) for s in self.subjects)
            return same and fallbacks(server) == before

        for server in self.servers:
            self.counts["fallbacks"] += int(fallbacks(server))
            wait_until(lambda s=server: agrees(s))


def test_every_reply_is_right_through_kills_failovers_and_reshards():
    draw, seeds = random.Random(1), map(random.Random, itertools.count())
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        fleet = Fleet(stack)
        fleet.workers += [pool.submit(fleet.write, each, next(seeds)) for each in fleet.subjects]
        fleet.workers += [pool.submit(fleet.read, each, next(seeds)) for each in fleet.servers]
        faults = [fleet.kill_server, fleet.kill_primary, fleet.reshard]
        faults += [fleet.lose_the_end_of_the_log]
        try:
            for _ in range(ROUNDS):
                for fault in draw.sample(faults, len(faults)):
                    fleet.await_writes()
                    fault(draw)
            fleet.await_writes()
        finally:
            fleet.done.set()
        for worker in fleet.workers:
            worker.result()
        fleet.expect_mirrors_equal_to_redis()
    print(dict(fleet.counts))
