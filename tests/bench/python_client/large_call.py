"""Bucketize on 1Mi floats through the client and the wire, against TensorFlow in this process."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorops
from servers import Server

ROUNDS = 5
CALLS_A_ROUND = 10


def compare(server: Server) -> None:
    values = np.random.default_rng(0).normal(size=2**20).astype(np.float32)
    boundaries = np.quantile(values, np.arange(1, 1001) / 1001).astype(np.float32).tolist()
    # TensorFlow is spared the conversion of its input.
    tensor = tf.constant(values)

    def eager(input: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.Bucketize(input=input, boundaries=boundaries)

    traced = tf.function(eager)
    expected = eager(tensor).numpy()

    with tensorops.Client(server.address) as client:
        contenders: dict[str, Callable[[], object]] = {
            "tensorops": lambda: client.bucketize(values, boundaries),
            "TensorFlow, eager": lambda: eager(tensor),
            "TensorFlow, tf.function": lambda: traced(tensor),
        }
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        server_cpu = server.cpu_seconds()
        for _ in range(ROUNDS):
            for name, call in contenders.items():
                for _ in range(CALLS_A_ROUND):
                    start = time.perf_counter()
                    output = call()
                    seconds[name].append(time.perf_counter() - start)
                    if not np.array_equal(np.asarray(output), expected):
                        raise SystemExit(f"{name} gave another answer")
        server_cpu = (server.cpu_seconds() - server_cpu) / (ROUNDS * CALLS_A_ROUND)

    print("\nBucketize 1Mi normal floats, 1,000 quantile boundaries")
    medians = {name: statistics.median(samples) for name, samples in seconds.items()}
    for name, median in medians.items():
        print(f"  {name:34} {median * 1e3:6.2f} ms")
    print(f"  the tensorops server spends {server_cpu * 1e3:.2f} ms of CPU a call")
    ours = medians.pop("tensorops")
    ratio = min(medians.values()) / ours
    print(f"  tensorops is {ratio:.1f} times as fast as the better peer (target: at least 3)")
