"""Runs the image that scripts/check-image has mounted, as a container engine would.

The program is PID 1 of its own namespace, with the image's user and environment, no capabilities,
a read-only root, and a network that has only loopback.
"""

import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

from support import ROOT, attempt, await_from, output_of, running

IMAGE_ROOT = Path(os.environ["IMAGE_ROOT"])
CONFIG = json.loads(os.environ["IMAGE_CONFIG"])["config"]
ENVIRONMENT = dict(entry.split("=", 1) for entry in CONFIG["Env"])
UID, GID = CONFIG["User"].split(":")
AS_USER = f"setpriv --reuid {UID} --regid {GID} --clear-groups --bounding-set -all --".split()
NSENTER = shutil.which("nsenter")


@contextmanager
def private_network():
    """Gives the words that run a command in it."""
    script = "ip link set lo up; echo; exec sleep infinity"
    with running("unshare", "--net", "sh", "-ec", script, stdout=PIPE) as holder:
        assert holder.stdout.readline()
        yield [NSENTER, "--net", f"--target={holder.pid}"]


def new_volume(directory, path):
    """Like a fresh volume at `path`, it gets the owner and mode that the image has there."""
    status = (IMAGE_ROOT / path.lstrip("/")).stat()
    directory.mkdir(mode=status.st_mode)
    os.chown(directory, status.st_uid, status.st_gid)
    return directory


class Container:
    def __init__(self, process, pid, environment):
        self.process = process
        self.pid = pid
        self._environment = environment

    def attempt(self, *command, environment=None, **options):
        enter = [NSENTER, f"--target={self.pid}", "--mount", "--net", "--pid", "--root", "--wd"]
        environment = self._environment | (environment or {})
        return attempt(*enter, *AS_USER, *command, env=environment, **options)

    def run(self, *command, **options):
        return output_of(self.attempt(*command, **options))

    def await_success(self, command):
        await_from(self.process, lambda: self.attempt(*command).returncode == 0)

    def call_each_op(self, **options):
        self.run("bash", "-c", (ROOT / "tests/package/call-each-op").read_text(), **options)

    def terminate(self):
        os.kill(self.pid, signal.SIGTERM)


@contextmanager
def container(network, *arguments, mounts, environment=None, **options):
    """`mounts` maps paths in the container to directories."""
    environment = ENVIRONMENT | (environment or {})
    reader, writer = os.pipe()
    command = [*network, "bwrap", "--unshare-pid", "--as-pid-1", "--info-fd", str(writer)]
    command += ["--ro-bind", IMAGE_ROOT, "/", "--proc", "/proc", "--dev", "/dev"]
    for path, directory in mounts.items():
        (IMAGE_ROOT / path.lstrip("/")).mkdir(parents=True, exist_ok=True)
        command += ["--bind", directory, path]
    command += ["--chdir", CONFIG["WorkingDir"], *AS_USER, *CONFIG["Entrypoint"], *arguments]
    with running(*command, env=environment, pass_fds=[writer], **options) as process:
        os.close(writer)
        with open(reader) as report:
            pid = json.load(report)["child-pid"]
        try:
            yield Container(process, pid, environment)
        finally:
            if process.poll() is None:
                os.kill(pid, signal.SIGKILL)
                process.wait()
