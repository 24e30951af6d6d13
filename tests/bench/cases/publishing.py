"""What publishing one model does to the calls of another."""

import itertools
import subprocess
import tempfile
import time
from functools import partial

import numpy as np
import tensorops
from measure import Figures, Ratio, case, compare, paced
from options import BUILD, seconds, size
from servers import tensorops_server

from cases import dlrm, rankers

CALLS_A_SECOND = 200


@case("pytorch", "converters")
def publish_latency() -> None:
    """The p99 of the MLP ranker's calls while the DLRM is published, with its tables and without.

    The publisher has the lowest priority, as if it ran on another machine.
    """
    batches = itertools.cycle(list(itertools.islice(dlrm.batches(dlrm.CANDIDATES), size(200, 2))))
    with (
        tempfile.TemporaryDirectory() as folder,
        tensorops_server() as server,
        tensorops.Client(f"dns:///localhost:{server.port}") as client,
    ):
        rankers.publish(server, rankers.Ranker(rankers.MlpHead), next(batches))
        other = rankers.Ranker(rankers.DlrmHead)
        # So that the server has no equal tables to copy.
        for bag in other.bags.values():
            bag.weight.neg_()
        tensorops.convert.from_torch(other, rankers.as_tensors(next(batches)), whole=True).save(
            folder
        )
        command = ["chrt", "--idle", "0", str(BUILD / "bin/tensorops"), "-a", server.address]
        command += ["pipeline", "publish", "other", folder]

        def call_while(publisher: subprocess.Popen[bytes] | None) -> Figures:
            elapsed = []
            for _ in paced(CALLS_A_SECOND, 600 if publisher else seconds(3)):
                batch, start = next(batches), time.perf_counter()
                client.run_pipeline(rankers.NAME, batch)
                elapsed.append(time.perf_counter() - start)
                if publisher and publisher.poll() is not None:
                    break
            median, p99 = np.percentile(elapsed, [50, 99]) * 1e3
            return {"p99, ms": p99, "Median": median, "Calls": len(elapsed)}

        def publishing(*, uploads: bool) -> Figures:
            if uploads and "other" in client.list_pipelines():
                client.delete_pipeline("other", all_versions=True)
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as publisher:
                figures = call_while(publisher)
            if publisher.returncode:
                raise RuntimeError("the publish failed")
            return figures

        sides = {
            "Quiet": partial(call_while, None),
            "With new tables": partial(publishing, uploads=True),
            "With the same tables": partial(publishing, uploads=False),
        }
        ratios = [Ratio(side, "Quiet", "at most 2") for side in list(sides)[1:]]
        compare("The MLP ranker's calls", sides, ratios)
