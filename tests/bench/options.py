"""The command line of scripts/bench. It is read on import, so that constants can depend on it."""

import argparse
import os
import re
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
# The threads of our server, and of every peer.
CORES = len(os.sched_getaffinity(0))

parser = argparse.ArgumentParser(
    prog="scripts/bench", description="Times tensorops beside its peers, and checks the results."
)
parser.add_argument("names", nargs="*", metavar="NAME", help="a case, or every NAME-*; else all")
parser.add_argument("--list", action="store_true", help="describe the cases, and run none")
parser.add_argument("--quick", action="store_true", help="tiny sizes and one round, as a trial")
parser.add_argument("--rounds", type=int, metavar="N", help="of each comparison")
parser.add_argument("--seconds", type=float, help="of each round that goes by the clock")
parser.add_argument("--seed", type=int, default=0, help="for the cases that draw their sizes")
parser.add_argument(
    "--only",
    type=re.compile,
    default="",
    metavar="REGEX",
    help='keeps the rows whose "TITLE: NAME" matches',
)
parser.add_argument(
    "--baseline",
    default="",
    metavar="REVISION|CHECKOUT",
    help="the other build, for the cases that compare two; else the last release",
)
parser.add_argument(
    "--python", default="", metavar="PATH", help="use this one, and install and build nothing"
)
parser.add_argument("--plan", action="store_true", help=argparse.SUPPRESS)
parser.add_argument("--run", help=argparse.SUPPRESS)
arguments = parser.parse_intermixed_args()
if any(given is not None and not given > 0 for given in (arguments.rounds, arguments.seconds)):
    parser.error("--rounds and --seconds must be positive")


def size(full: T, quick: T) -> T:
    return quick if arguments.quick else full


def rounds(default: int) -> int:
    return arguments.rounds or size(default, 1)


def seconds(default: float) -> float:
    return arguments.seconds or size(default, min(default, 0.3))


def is_wanted(row: str) -> bool:
    return bool(arguments.only.search(row))
