"""A DLRM's features as one pipeline and as single RPCs, beside a framework in this process."""

import asyncio
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import tensorops
from measure import Array, Contender, Ratio, compare_calls
from servers import SHARED_MEMORY, Server, tensorops_server

from cases import dlrm
from cases.bare_socket import bare_socket
from cases.dlrm import KEYS_A_BAG, TABLE_NAMES, WIDTH, Batch

TCP, SHARED = "pipeline by TCP", "pipeline by shared memory"


def single_rpcs(server: Server, stack: ExitStack) -> dict[str, Contender]:
    loop = stack.enter_context(asyncio.Runner())
    client = stack.enter_context(tensorops.Client(server.address))
    looped = tensorops.AsyncClient(server.address)
    stack.callback(lambda: loop.run(looped.close()))
    boundaries = dlrm.BOUNDARIES.tolist()
    maps = [client.open_map(name) for name in TABLE_NAMES]
    async_maps = [loop.run(looped.open_map(name)) for name in TABLE_NAMES]
    ones = np.ones(KEYS_A_BAG, np.float32)

    def contenders(
        name: str, prepare: Callable[[Batch], Batch], pool: Callable[[Array], Array], **how: Any
    ) -> dict[str, Contender]:
        def one_by_one(batch: Batch) -> list[Array]:
            buckets = client.bucketize_columns(batch["dense"], boundaries)
            return [buckets, *(pool(m.batch_lookup(batch[m.name], **how).values) for m in maps)]

        async def sums(table: tensorops.AsyncMap, keys: Array) -> Array:
            return pool((await table.batch_lookup(keys, **how)).values)

        async def at_once(batch: Batch) -> list[Array]:
            buckets = looped.bucketize_columns(batch["dense"], boundaries)
            return await asyncio.gather(buckets, *(sums(m, batch[m.name]) for m in async_maps))

        # Runner.run would add the cost of setting a signal handler.
        run = loop.get_loop().run_until_complete
        return {
            f"{name}, one by one": Contender(one_by_one, prepare, server=server),
            f"{name}, all at once": Contender(lambda b: run(at_once(b)), prepare, server=server),
        }

    # NumPy sums fastest over the first axis, and by a product with ones.
    def with_bags_first(batch: Batch) -> Batch:
        return batch | {name: batch[name].T.copy() for name in TABLE_NAMES}

    def add_up(rows: Array) -> Array:
        return (ones @ rows.reshape(KEYS_A_BAG, -1)).reshape(-1, WIDTH)

    unpooled = contenders("unpooled RPCs", with_bags_first, add_up)
    return unpooled | contenders("pooled RPCs", dict, lambda sums: sums, combiner="sum")


def compare_with(
    framework: Callable[[int], dict[str, Contender]], ratios: dict[int, list[Ratio]]
) -> None:
    """`framework` gives its contenders, and `ratios` their ratios, for a number of candidates."""
    with tensorops_server() as server, ExitStack() as stack:
        dlrm.publish(server)
        client = stack.enter_context(tensorops.Client(server.address))
        sharing = stack.enter_context(tensorops.Client(server.address, shared_memory=SHARED_MEMORY))
        inline = dlrm.make_pipeline()
        ours = {
            f"{SHARED}, named": Contender(partial(dlrm.run, sharing, dlrm.NAME), server=server),
            f"{TCP}, named": Contender(partial(dlrm.run, client, dlrm.NAME), server=server),
            f"{TCP}, inline": Contender(partial(dlrm.run, client, inline), server=server),
            **single_rpcs(server, stack),
            "bare socket, one byte each way": stack.enter_context(bare_socket(1, 1)),
        }
        for candidates, theirs in ratios.items():
            batches = dlrm.batches(candidates)
            example = next(batches)
            sizes = (sum(a.nbytes for a in x) for x in (example.values(), dlrm.features(example)))
            floor = {"bare socket, the tensors' bytes": stack.enter_context(bare_socket(*sizes))}
            rpcs = Ratio("unpooled", TCP, "4" if candidates > 1 else ""), Ratio("pooled", TCP)
            contenders = ours | floor | framework(candidates)
            title = f"Candidates: {candidates}"
            compare_calls(title, contenders, batches, dlrm.features, [*theirs, *rpcs])
