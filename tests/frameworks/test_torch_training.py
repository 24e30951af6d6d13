"""examples/training, with each side killed: replies are the trainer's at their version and step."""

import copy
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import tensorops
import torch
import train
from grpc import StatusCode
from harness import ROOT, server_process


class Reader:
    """Ranks every movie, and compares the scores with a trainer that nothing disturbs."""

    def __init__(self, client):
        self.client = client
        self.trainer = train.Trainer()
        self.history = []
        self.random = np.random.default_rng(0)
        # The steps of the layers that have been seen with rows of a later step.
        self.followed = set()

    def model_at(self, step):
        while len(self.history) <= step:
            self.history.append(copy.deepcopy(self.trainer.model))
            self.trainer.train_step()
        return self.history[step]

    def position(self):
        user, movies = self.random.integers(train.ROWS["users"]), torch.arange(train.ROWS["movies"])
        result = self.client.run_pipeline("rank", {"users": [user], "movies": movies})
        (position,) = {result.positions.get(f"tables_{name}", 0) for name in train.ROWS}
        (steps,) = set(result.outputs["steps"].tolist())
        model = copy.deepcopy(self.model_at(position))
        model.layers = self.model_at(steps).layers
        expected = model(torch.full_like(movies, user), movies)["score"].detach()
        np.testing.assert_allclose(result.outputs["score"], expected, rtol=1e-4, atol=1e-5)
        if position > steps:
            self.followed.add(steps)
        return position

    def read_until(self, condition):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            try:
                if condition(position := self.position()):
                    return position
            except tensorops.Error as error:
                assert error.code in (StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND)
        raise AssertionError("the position never got there")


def step_of(checkpoint):
    trainer = train.Trainer()
    trainer.load(checkpoint)
    return trainer.step


def test_served_scores_are_the_trainers_after_either_side_is_killed(tmp_path):
    address, checkpoint = f"unix:{tmp_path}/socket", tmp_path / "checkpoint.pt"

    def serving(folder):
        return server_process("--store", f"dir:{tmp_path / folder}", listen=address)

    @contextmanager
    def training(steps):
        command = [sys.executable, ROOT / "examples/training/train.py", checkpoint]
        command += ["--address", address, "--checkpoint-every", "10", "--steps", str(steps)]
        command += ["--publish-every", "30"]
        with subprocess.Popen(command) as process:
            try:
                yield process
            finally:
                process.kill()

    with tensorops.Client(address) as client:
        reader = Reader(client)
        with training(steps=10**9):
            with serving("first"):
                seen = reader.read_until(lambda position: position > 20)
                shutil.copy(checkpoint, tmp_path / "early.pt")
            shutil.copytree(tmp_path / "first", tmp_path / "old")
            with serving("first"):
                assert reader.read_until(lambda _: True) >= seen
                seen = reader.read_until(lambda position: position > seen + 40)
            # A server that has lost its latest steps, and then one that has lost everything.
            shutil.copytree(tmp_path / "old", tmp_path / "behind")
            for folder in "behind", "empty":
                with serving(folder):
                    seen = reader.read_until(lambda position, goal=seen + 40: position > goal)

        with serving("old"):
            assert reader.read_until(lambda _: True) < step_of(checkpoint)
            with training(steps=10**9):
                reader.read_until(lambda position: position > seen + 40)

            shutil.copy(tmp_path / "early.pt", checkpoint)
            last = step_of(checkpoint) + 15
            assert reader.position() > last
            with training(steps=last) as trainer:
                reader.read_until(lambda _: trainer.poll() is not None)
                assert trainer.returncode == 0
            assert reader.position() == last
            assert len(reader.followed) > 2
            uploaded = {info.name for info in client.list_maps() if not info.options.read_only}
            assert uploaded == set(train.ROWS)
