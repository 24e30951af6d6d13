"""The current build on what a release stored. scripts/check-upgrade runs this."""

import json
import os
import random
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

RELEASED, CURRENT = (Path(os.environ[f"{name}_PROGRAMS"]) for name in ("RELEASED", "CURRENT"))
IDENTITY = ("name", "id", "key_type", "value_type", "created")
TYPES = {
    "numbers": ["--key-type", "int64", "--value-type", "float32[2]"],
    "strings": ["--key-type", "string", "--value-type", "string"],
    "untyped": [],
}
MIRRORS = ["--redis-mirror=numbers", "--redis-mirror=loaded"]
PIPELINE = """
    inputs { key: "id" value { dtype: DT_INT64 shape: [-1] } }
    steps { name: "a" bind { key: "keys" value: "id" } batch_lookup { map_name: "MAP" } }
    outputs { key: "y" value { reference: "a.values" } }
"""


def wait_until(process, condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert process.poll() is None, f"{process.args} ended"
        assert time.monotonic() < deadline, f"{process.args} took too long"
        time.sleep(0.02)


@contextmanager
def server(programs, store, *flags, crash=False):
    """Gives its address. It ends with SIGKILL if it is to crash, and must otherwise end well."""
    with tempfile.TemporaryDirectory() as directory:
        address, ready = f"unix:{directory}/socket", Path(directory, "ready")
        command = [programs / "tensorops-server", "--store", store, "--listen", address]
        command += ["--address-file", ready, "--metrics-listen", "off", "--drain-delay", "0"]
        with subprocess.Popen([*command, *flags]) as process:
            try:
                wait_until(process, ready.exists)
                yield address
                if not crash:
                    process.terminate()
                    assert process.wait(60) == 0
            finally:
                process.kill()


@dataclass
class Command:
    """The `tensorops` of one build, on one server. Calling it runs `tensorops map`."""

    programs: Path
    address: str

    def __call__(self, *arguments, stdin=None):
        return self.run("map", *arguments, stdin=stdin)

    def run(self, *arguments, stdin=None):
        command = [self.programs / "tensorops", "-a", self.address, *arguments]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        return result.stdout

    def read(self, *arguments, **options):
        return json.loads(self(*arguments, "--format", "json", **options))


@dataclass
class Table:
    kind: str
    # By the key's JSON.
    rows: dict = field(default_factory=dict)


class Model:
    """What the maps should hold, kept in step with seeded changes."""

    def __init__(self):
        self.random = random.Random(1)
        self.tables = {}

    def draw_row(self, kind):
        number, fraction = self.random.randrange(-40, 40), self.random.randrange(999) / 4
        text = "é,\n" * self.random.randrange(9)
        if kind == "numbers":
            key, value = number << 56, [fraction, -fraction]
        elif kind == "strings":
            key, value = f"key {number}", text
        else:
            key = self.random.choice([number, [number, 1], f"key {number}"])
            value = self.random.choice([number, [[fraction], [0.5]], ["a", text]])
        return json.dumps(key), value

    def create(self, command, name, kind):
        command("create", name, *TYPES[kind])
        self.tables[name] = Table(kind)

    def insert(self, command, name):
        table = self.tables[name]
        rows = dict(self.draw_row(table.kind) for _ in range(2 if table.kind == "untyped" else 20))
        if table.kind == "untyped":
            for key, value in rows.items():
                command("insert", name, key, json.dumps(value))
        else:
            command("insert", name, f"[{','.join(rows)}]", json.dumps(list(rows.values())))
        table.rows |= rows

    def erase(self, command, name):
        rows = self.tables[name].rows
        key = self.random.choice(list(rows))
        command("erase", name, key)
        del rows[key]

    def change(self, command):
        """Makes each kind of change to each kind of map."""
        for kind in TYPES:
            spare = f"{kind}.spare"
            if kind not in self.tables:
                self.create(command, kind, kind)
            if spare in self.tables:
                command("delete", spare)
            self.insert(command, kind)
            command("copy", kind, spare)
            self.tables[spare] = Table(kind, dict(self.tables[kind].rows))
            self.insert(command, spare)
            self.erase(command, spare)
            command("swap", kind, spare)
            self.tables[kind], self.tables[spare] = self.tables[spare], self.tables[kind]
            self.insert(command, kind)
            self.erase(command, spare)

        rows = {str(key): [self.random.randrange(999) / 4, key] for key in range(5000)}
        text = "key,x,y\n" + "".join(f"{key},{x},{y}\n" for key, (x, y) in rows.items())
        command("load", "loaded", "-", "--replace", "--value-type", "float32[2]", stdin=text)
        self.tables["loaded"] = Table("numbers", rows)

    def check(self, command):
        """Gives each map's id, type and creation time, which the model cannot know."""
        listed = command.read("list")
        sizes = {name: len(table.rows) for name, table in self.tables.items()}
        assert {info["name"]: info["size"] for info in listed} == sizes
        for name, table in self.tables.items():
            if table.kind == "untyped":
                values = [command.read("lookup", name, key) for key in table.rows]
            else:
                keys = f"[{','.join(table.rows)}]"
                values = command.read("lookup", name, "-", "--input-format", "json", stdin=keys)
            assert values == list(table.rows.values()), name
        return [{key: info[key] for key in IDENTITY} for info in listed]


@pytest.fixture
def redis(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    log = tmp_path / "redis.log"
    log.touch()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    command += ["--appendonly", "yes", "--appendfsync", "always"]
    with subprocess.Popen([*command, "--dir", tmp_path, "--logfile", log]) as process:
        try:
            wait_until(process, lambda: "Ready to accept" in log.read_text())
            yield f"redis://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(params=["dir", "redis"])
def store(request, tmp_path):
    return f"dir:{tmp_path}/maps" if request.param == "dir" else request.getfixturevalue("redis")


def skip_unless_released(flag):
    if flag not in subprocess.check_output([RELEASED / "tensorops-server", "--help"], text=True):
        pytest.skip(f"this release has no {flag}")


def upgrade(store, *, crash, old_flags=(), new_flags=()):
    """The release writes, and then the current build reads, writes, restarts and reads."""
    model, listed = Model(), []
    for programs, flags in [(RELEASED, old_flags), (CURRENT, new_flags), (CURRENT, new_flags)]:
        with server(programs, store, *flags, crash=crash) as address:
            command = Command(programs, address)
            assert model.check(command) == listed
            model.change(command)
            listed = model.check(command)


@pytest.mark.parametrize("crash", [False, True], ids=["stopped", "killed"])
def test_maps_survive(store, crash):
    upgrade(store, crash=crash)


def test_maps_in_redis_can_be_mirrored(redis):
    upgrade(redis, crash=True, new_flags=MIRRORS)


def test_mirrored_maps_survive(redis):
    skip_unless_released("--redis-mirror")
    upgrade(redis, crash=True, old_flags=MIRRORS, new_flags=MIRRORS)


def test_published_versions_survive(store, tmp_path):
    skip_unless_released("--max-pipeline-versions")

    def publish(command, value):
        """Publishes a version that is bound to a new map, in which key 1 has this value."""
        name = f"m{value}"
        command("load", name, "-", stdin=f"key,x,y\n1,{value},0.5\n")
        (tmp_path / "pipeline.txtpb").write_text(PIPELINE.replace("MAP", name))
        command.run("pipeline", "publish", "p", tmp_path / "pipeline.txtpb")

    def answer(command, *options):
        printed = command.run("pipeline", "run", "p", "id=[1]", "--format", "json", *options)
        return json.loads(printed)["y"][0][0]

    with server(RELEASED, store, crash=True) as address:
        for value in (1.5, 2.5):
            publish(Command(RELEASED, address), value)
    with server(CURRENT, store) as address:
        command = Command(CURRENT, address)
        assert (answer(command, "--version", "1"), answer(command)) == (1.5, 2.5)
        publish(command, 3.5)
        assert answer(command) == 3.5
        for value in (2.5, 1.5):
            command.run("pipeline", "rollback", "p")
            assert answer(command) == value


def test_exports_load(tmp_path):
    model = Model()
    with server(RELEASED, "memory") as address:
        command = Command(RELEASED, address)
        model.change(command)
        for name in model.tables:
            command("export", name, "--output", tmp_path / f"{name}.pb")
    with server(CURRENT, "memory") as address:
        command = Command(CURRENT, address)
        for name in model.tables:
            command("load", name, tmp_path / f"{name}.pb")
        model.check(command)
