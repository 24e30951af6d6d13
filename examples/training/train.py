"""Trains a small recommender, and serves its rows after each step and its layers after some."""

import argparse
import os
import time
from contextlib import suppress
from pathlib import Path

import tensorops
import torch
from torch import nn

ROWS = {"users": 500, "movies": 300}
WIDTH, BATCH = 8, 32


class Ranker(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleDict(
            {name: nn.Embedding(rows, WIDTH, sparse=True) for name, rows in ROWS.items()}
        )
        self.layers = nn.Sequential(nn.Linear(2 * WIDTH, 16), nn.ReLU(), nn.Linear(16, 1))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, users: torch.Tensor, movies: torch.Tensor) -> dict[str, torch.Tensor]:
        """Also tells for how many steps the layers have been trained."""
        rows = torch.cat([self.tables["users"](users), self.tables["movies"](movies)], 1)
        return {"score": self.layers(rows)[:, 0], "steps": self.steps.expand_as(movies)}


class Trainer:
    """Learns made-up ratings. It knows nothing of tensorops."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        # That is the default, about which PyTorch would warn.
        torch.sparse.check_sparse_tensor_invariants.disable()
        self.model = Ranker()
        # It changes only the rows in a batch. Momentum or weight decay would change others too.
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.1)

    @property
    def step(self) -> int:
        return int(self.model.steps)

    def batch(self) -> dict[str, torch.Tensor]:
        draw = torch.Generator().manual_seed(self.step)
        return {name: torch.randint(rows, [BATCH], generator=draw) for name, rows in ROWS.items()}

    def train_step(self) -> dict[str, torch.Tensor]:
        """Gives the ids of the rows that it changed, by table."""
        self.model.steps += 1
        ids = self.batch()
        ratings = (ids["users"] % 5 == ids["movies"] % 5).float()
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(**ids)["score"], ratings).backward()
        self.optimizer.step()
        return {name: some.unique() for name, some in ids.items()}

    def weights(self, name: str) -> torch.Tensor:
        return self.model.tables[name].weight.detach()

    def save(self, path: Path) -> None:
        draft = path.with_name(path.name + ".draft")
        with draft.open("wb") as file:
            torch.save((self.model.state_dict(), self.optimizer.state_dict()), file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)

    def load(self, path: Path) -> None:
        model, optimizer = torch.load(path)
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


class Feed:
    """Keeps the server's tables equal to the trainer's, with the step as their position.

    Every `publish_every` steps, it also publishes the layers, as a version that follows the tables.
    """

    def __init__(self, client: tensorops.Client, trainer: Trainer, publish_every: int) -> None:
        self.client = client
        self.trainer = trainer
        self.publish_every = publish_every
        self.is_publish_due = True
        # Of the maps that this process loaded. Only of those does it know what they hold.
        self.map_ids: dict[str, int] = {}

    def send(self, touched: dict[str, torch.Tensor]) -> None:
        """Returns once the server has the trainer's latest step, however long that takes."""
        self.is_publish_due |= self.trainer.step % self.publish_every == 0
        while True:
            try:
                self._bring_up_to_date(touched)
                if self.is_publish_due:
                    self._publish()
                return
            except tensorops.MapAbsentError:
                self.map_ids = {}
            except (tensorops.UnavailableError, tensorops.DeadlineExceededError) as error:
                print(f"step {self.trainer.step}: waiting for the server: {error}", flush=True)
                time.sleep(0.2)

    def _bring_up_to_date(self, touched: dict[str, torch.Tensor]) -> None:
        if not self.map_ids:
            return self._reload()
        step = self.trainer.step
        changes = {
            name: tensorops.Change(
                ids, self.trainer.weights(name)[ids], expected_map_id=self.map_ids[name]
            )
            for name, ids in touched.items()
        }
        try:
            self.client.apply_changes(changes, position=step, expected_position=step - 1)
        except tensorops.PositionMismatchError:
            # At this very step, an earlier try arrived and only its reply was lost.
            if any(self.client.get_map(name).position != step for name in ROWS):
                self._reload()
        except (tensorops.MapAbsentError, tensorops.MapIdMismatchError):
            self._reload()

    def _publish(self) -> None:
        """It uploads the layers, and of the tables only the rows that its checks read."""
        model, examples = self.trainer.model, self.trainer.batch()
        bundle = tensorops.convert.from_torch(model, examples, whole=True, context=["users"])
        follow = {f"tables_{name}": name for name in ROWS}
        version = self.client.publish("rank", bundle, follow=follow)
        self.is_publish_due = False
        print(f"step {self.trainer.step}: published version {version}", flush=True)

    def _reload(self) -> None:
        """Replaces all the tables in one step. Readers go on meanwhile."""
        self.map_ids = {}
        # The server's layers may be as far behind, or ahead, as its tables were.
        self.is_publish_due = True
        step = self.trainer.step
        loaded = {
            name: self.client.load_map(
                f"{name}.next",
                torch.arange(rows),
                self.trainer.weights(name),
                replace=True,
                position=step,
            ).map_id
            for name, rows in ROWS.items()
        }
        self.client.swap_maps(
            [tensorops.SwapPair(f"{name}.next", name, map_id) for name, map_id in loaded.items()]
        )
        self.map_ids = loaded
        print(f"step {step}: loaded the whole tables", flush=True)
        for name in ROWS:
            with suppress(tensorops.MapAbsentError):
                self.client.delete_map(f"{name}.next")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="resumed from, if it exists")
    parser.add_argument("--address", default="127.0.0.1:50051")
    parser.add_argument("--steps", type=int, default=20_000, help="the step to stop at")
    parser.add_argument("--checkpoint-every", type=int, default=500, metavar="STEPS")
    parser.add_argument("--publish-every", type=int, default=1000, metavar="STEPS")
    options = parser.parse_args()

    torch.set_num_threads(1)
    trainer = Trainer()
    if options.checkpoint.exists():
        trainer.load(options.checkpoint)
    with tensorops.Client(options.address) as client:
        feed = Feed(client, trainer, options.publish_every)
        feed.send({})
        while trainer.step < options.steps:
            feed.send(trainer.train_step())
            if trainer.step % options.checkpoint_every == 0:
                trainer.save(options.checkpoint)
    print(f"step {trainer.step}: done")


if __name__ == "__main__":
    main()
