"""Our side of a comparison of scores."""

from collections.abc import Iterator
from contextlib import contextmanager

import tensorops
from measure import Contender
from servers import Server

BY_NAME, BY_ADDRESS = "tensorops, to a host name", "tensorops, to an IP address"


@contextmanager
def callers(server: Server, pipeline: str) -> Iterator[dict[str, Contender]]:
    def calling(client: tensorops.Client) -> Contender:
        return Contender(
            lambda batch: [client.run_pipeline(pipeline, batch).outputs["output"]], server=server
        )

    with (
        tensorops.Client(f"localhost:{server.port}") as by_name,
        tensorops.Client(server.address) as by_address,
    ):
        yield {BY_NAME: calling(by_name), BY_ADDRESS: calling(by_address)}
