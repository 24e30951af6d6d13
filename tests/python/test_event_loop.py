"""An AsyncClient that polls for short calls shares its event loop."""

import asyncio
import time

import tensorops
from harness import wheel_only


async def after_short_calls(address):
    client = tensorops.AsyncClient(address)
    for _ in range(100):
        await client.is_serving()
    return client


def test_other_tasks_run_between_calls_made_back_to_back(address):
    async def run():
        async with await after_short_calls(address) as client:
            for _ in range(200):
                other = asyncio.create_task(asyncio.sleep(0))
                await client.is_serving()
                await client.is_serving()
                assert other.done()

    asyncio.run(run())


@wheel_only
def test_a_reply_that_comes_while_the_loop_is_held_up_is_in_time(address):
    async def run():
        async with await after_short_calls(address) as client:
            call = asyncio.create_task(client.with_timeout(0.7).bucketize([1.0], [0.0]))
            await asyncio.sleep(0)
            time.sleep(1)
            return (await call).tolist()

    assert asyncio.run(run()) == [1]


def test_calls_that_overlap_and_are_cancelled_leave_the_others_their_own_replies(address):
    async def run():
        async with await after_short_calls(address) as client:
            for number in range(200):
                calls = [
                    asyncio.create_task(client.bucketize([each], list(range(5))))
                    for each in range(1 + number % 3)
                ]
                for _ in range(number % 7):
                    await asyncio.sleep(0)
                if number % 2:
                    calls.pop().cancel()
                replies = await asyncio.gather(*calls)
                assert [reply.item() for reply in replies] == list(range(1, len(calls) + 1))

    asyncio.run(run())
