"""Times the Python client and the server beside TensorFlow. Every figure is a median.

The contenders take turns in short rounds, so that a noisy moment falls on all of them.
"""

import argparse
import os
from pathlib import Path

import grpc
import large_call
import small_calls
import tensorflow as tf
from servers import tensorflow_server, tensorops_server


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", type=Path, required=True, help="the tensorops-server binary")
    parser.add_argument("--only", choices=["small", "large"], help="run one of the comparisons")
    arguments = parser.parse_args()

    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, TensorFlow {tf.__version__}, grpcio {grpc.__version__}")
    with tensorops_server(arguments.server) as ours:
        if arguments.only != "small":
            large_call.compare(ours)
        if arguments.only != "large":
            with tensorflow_server("threads") as threaded, tensorflow_server("asyncio") as looped:
                for in_flight in (1, 16):
                    small_calls.compare(ours, [threaded, looped], in_flight)


if __name__ == "__main__":
    main()
