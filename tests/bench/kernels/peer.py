"""Runs and times TensorFlow's CPU kernels with as little of its runtime around them as it allows.

A round is one run of a graph whose inputs are already inside TensorFlow and whose results are not
fetched, so Python, feeding and copying out are not in the figure.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from measure import Array

THREADS = 2
# A constant is the cheapest input there is, but a graph cannot hold large ones.
LARGEST_CONSTANT_BYTES = 2**20


def _session_config() -> Any:
    # Ops run on the calling thread, which saves a hand-over, and may shard over THREADS.
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=THREADS, inter_op_parallelism_threads=-1
    )
    # The optimisers would fold a call on constants away.
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


class Graph:
    """The calls that make up one timed round."""

    def __init__(self, session: Any) -> None:
        self.session = session
        # Each call's output, or list of outputs.
        self.calls: list[Any] = []

    def resident(self, array: Array) -> Any:
        """A tensor that holds `array` inside TensorFlow."""
        if array.nbytes <= LARGEST_CONSTANT_BYTES:
            return tf.constant(array)
        source = tf.compat.v1.placeholder(tf.as_dtype(array.dtype), array.shape)
        variable = tf.Variable(source)
        self.session.run(variable.initializer, {source: array})
        return variable.read_value_no_copy()

    def results(self) -> list[Any]:
        return list(self.session.run(self.calls)) if self.calls else []

    def timer(self) -> Callable[[], float]:
        """A function that makes every call and gives the mean seconds of one."""
        run = self.session.make_callable(tf.group(self.calls))

        def time_round() -> float:
            start = time.perf_counter()
            run()
            return (time.perf_counter() - start) / len(self.calls)

        return time_round


@contextmanager
def graph() -> Iterator[Graph]:
    with tf.Graph().as_default(), tf.compat.v1.Session(config=_session_config()) as session:
        yield Graph(session)
