"""What the cases share: alternating rounds, medians, ratios, checks of answers, and tables."""

import itertools
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
import options
from numpy.typing import NDArray
from servers import Server

T = TypeVar("T")
Array: TypeAlias = NDArray[Any]
# What one round measured, under the titles of its columns. Ratios are of the first.
Figures: TypeAlias = dict[str, float]

WARM_UP_CALLS = 3


def case(*needs: str) -> Callable[[T], T]:
    """Marks a benchmark. Its name is the function's, with dashes, and its docstring describes it.

    `needs` are literal words, which scripts/bench explains. The first is the Python environment.
    """
    return lambda function: function


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 or value % 1 == 0 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    units = ((1e3, "ms"), (1e6, "µs"), (1e9, "ns"))
    scale, unit = next((pair for pair in units if seconds * pair[0] >= 1), units[-1])
    return f"{number(seconds * scale)} {unit}"


def print_row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else number(cell) for cell in cells), "|")


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def print_figures(title: str, rows: Mapping[str, Figures]) -> None:
    columns = dict.fromkeys(column for figures in rows.values() for column in figures)
    print_header(title, *columns)
    for name, figures in rows.items():
        print_row(name, *(figures.get(column, "") for column in columns))


def alternate(sides: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """Each side's results. Every round runs all sides, so that a slow spell falls on all of them.

    The order is reversed in every other round, so that none always follows the same one.
    """
    results: list[list[T]] = [[] for _ in sides]
    order = list(zip(sides, results, strict=True))
    for _ in range(options.rounds(rounds)):
        for side, taken in order:
            taken.append(side())
        order.reverse()
    return results


def medians(rounds: Sequence[Figures]) -> Figures:
    return {column: statistics.median(each[column] for each in rounds) for column in rounds[0]}


@dataclass(frozen=True)
class Ratio:
    """The best side whose name starts with a match of `top`, over the best one for `bottom`."""

    top: str
    bottom: str
    target: str = ""


def compare(
    title: str,
    sides: Mapping[str, Callable[[], Figures]],
    ratios: Iterable[Ratio],
    *,
    rounds: int = 5,
    best: Callable[..., str] = min,
) -> None:
    """Prints each side's medians, and each ratio's median and range over the rounds.

    `best` is `max` where the first figure is a rate.
    """
    sides = {name: side for name, side in sides.items() if options.is_wanted(f"{title}: {name}")}
    if not sides:
        return
    results = dict(zip(sides, alternate(list(sides.values()), rounds), strict=True))
    print_figures(title, {name: medians(taken) for name, taken in results.items()})
    first = {name: np.array([next(iter(r.values())) for r in results[name]]) for name in sides}
    # Two ratios may come to the same pair of sides, which then has the first one's target.
    targets: dict[tuple[str, str], str] = {}
    for ratio in ratios:
        groups = [[name for name in sides if re.match(p, name)] for p in (ratio.top, ratio.bottom)]
        if all(groups):
            top, bottom = (best(group, key=lambda name: np.median(first[name])) for group in groups)
            targets.setdefault((top, bottom), ratio.target and f"; target: {ratio.target}")
    print()
    for (top, bottom), target in targets.items():
        low, median, high = np.percentile(first[top] / first[bottom], [0, 50, 100])
        print(f"- {top} / {bottom}: {median:.2f} ({low:.2f} to {high:.2f}){target}")


def paced(rate: float, seconds: float) -> Iterator[int]:
    """Counts at `rate` a second, or as fast as the caller goes if that is slower."""
    start = time.monotonic()
    for count in itertools.count():
        due, now = start + count / rate, time.monotonic()
        if max(due, now) >= start + seconds:
            return
        if due > now:
            time.sleep(due - now)
        yield count


def wait_for_idle_threads() -> None:
    """A framework's threads spin after their work, which would count against the next side."""
    pause = 0.01
    for _ in range(100):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 20:
            return


def is_identical(given: Array, expected: Array) -> bool:
    has_same_type = (given.dtype, given.shape) == (expected.dtype, expected.shape)
    return has_same_type and given.tobytes() == expected.tobytes()


def is_close(given: Array, expected: Array) -> bool:
    """To the converters' default tolerance."""
    return given.shape == expected.shape and np.allclose(given, expected, rtol=1e-4, atol=1e-5)


@dataclass(frozen=True)
class Contender:
    """One way to make a call from this process."""

    # Gives the outputs, or None if it computes nothing.
    run: Callable[[Any], Sequence[Any] | None]
    # Gives a batch the form that `run` likes best, off the clock.
    prepare: Callable[[Any], Any] = lambda batch: batch
    # Entered around each round, off the clock.
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext
    # The server that does the work, whose time is reported too.
    server: Server | None = None


def time_calls(contender: Contender, batches: Sequence[Any]) -> tuple[Figures, list[Any]]:
    """The figures of all calls but the first few, and a copy of every call's outputs."""
    server, outputs = contender.server, list[Any]()

    def call(prepared: Any) -> tuple[float, float]:
        cpu, start = time.process_time(), time.perf_counter()
        given = contender.run(prepared)
        spent = time.perf_counter() - start, time.process_time() - cpu
        outputs.append(given and [np.asarray(output).copy() for output in given])
        return spent

    def served() -> Array:
        return np.array([server.cpu_seconds(), *server.pipeline_calls()] if server else [0, 0, 0])

    with contender.mode():
        inputs = [contender.prepare(batch) for batch in batches]
        wait_for_idle_threads()
        # The first call may connect or compile.
        call(inputs[0])
        before = served()
        spent = np.array([call(prepared) for prepared in inputs[1:]]) * 1e3
        server_cpu, in_pipelines, pipeline_calls = (served() - before) / len(spent)
    elapsed, cpu = spent[WARM_UP_CALLS - 1 :].T
    median, p90 = np.percentile(elapsed, [50, 90])
    figures = {"Median, ms": median, "p90": p90, "Caller's CPU": cpu.mean()}
    if server:
        figures["Server's CPU"] = server_cpu * 1e3
    if pipeline_calls:
        figures["In the pipeline"] = in_pipelines * 1e3
        figures["Transport, %"] = 100 * (1 - in_pipelines * 1e3 / spent[:, 0].mean())
    return figures, outputs


def compare_calls(
    title: str,
    contenders: Mapping[str, Contender],
    batches: Iterator[Any],
    answer: Callable[[Any], Sequence[Any]],
    ratios: Iterable[Ratio],
    *,
    calls: int = 20,
    rounds: int = 5,
    agree: Callable[[Array, Array], bool] = is_identical,
) -> None:
    """Compares by the time of a call. Each call has a new batch, and must agree with `answer`.

    Answers are computed after the round, so that they warm no cache for it.
    """

    def one_round(name: str) -> Figures:
        drawn = list(itertools.islice(batches, WARM_UP_CALLS + options.size(calls, 1)))
        figures, outputs = time_calls(contenders[name], drawn)
        for batch, given in zip(drawn, outputs, strict=True):
            pairs = zip(given, answer(batch), strict=True) if given is not None else ()
            if not all(agree(ours, np.asarray(expected)) for ours, expected in pairs):
                sys.exit(f"{name} gave another answer")
        return figures

    compare(title, {name: partial(one_round, name) for name in contenders}, ratios, rounds=rounds)
