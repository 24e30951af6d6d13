"""Moves a Discretization's boundaries in front of a monotone function, such as `log1p`.

The server cannot compute such a function to the last bit, but it can compare the function's input
with the float32 at which the framework's own result enters each bucket.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._dtypes import Array
from .._pipelines._bundle import Table
from ._plan import Served, Stays, lookup, step

# float32 values are numbered in ascending order, from -_INFINITY to _INFINITY.
_INFINITY = 0x7F800000
_GRID_STEP = 1 << 16
# A computed function may waver by its last bit, and so cross a boundary more than once.
_NEIGHBOURS = 2048
_MOST_EXTRA_CROSSINGS = 4096


class Moved(NamedTuple):
    """`buckets[i]` is the bucket of a number that is at or above `i` of the thresholds."""

    thresholds: Array
    buckets: Array
    nan_bucket: int

    def apply(self, x: Served) -> Served:
        """The int32 bucket of each of x's float32."""
        pieces = _bucketize(x, self.thresholds)
        buckets = self.buckets.astype(np.int32)
        if self.nan_bucket == buckets[-1]:
            is_plain = (buckets == np.arange(len(buckets))).all()
            return pieces if is_plain else lookup(Table(buckets), pieces)
        # Bucketize puts NaN with the highest numbers, and does so after a change of sign too.
        constants = {"scale": np.array([-1], np.float32), "offset": np.zeros(1, np.float32)}
        negated = step("rescale", np.float32, x.shape, input=x, **constants)
        is_nan = _bucketize(negated, np.array([np.inf], np.float32))
        last = lookup(Table(np.array([buckets[-1], self.nan_bucket], np.int32)), is_nan)
        return lookup(Table(buckets[:-1]), pieces, default_value=last)


def move_boundaries(function: Callable[[Array], Array], boundaries: Array) -> Moved:
    """For a function of each float32 alone, whose NaN falls in the last bucket.

    Raises Stays unless the function only rises or only falls, wherever it is not NaN.
    """

    def bucket(numbers: Array) -> Array:
        results = function(_floats(numbers.ravel()))
        return np.searchsorted(boundaries, results, "right").reshape(numbers.shape)

    grid = np.arange(-_INFINITY, _INFINITY + 1, _GRID_STEP)
    _require_monotone(function(_floats(grid)))
    buckets = bucket(grid)
    differs = buckets[:-1] != buckets[1:]
    low, end = grid[:-1][differs], grid[1:][differs]
    found: list[Array] = [np.zeros(0, np.int64)]
    while len(low):
        found.append(low := _next_change(bucket, low, end))
        is_open = bucket(low) != bucket(end)
        low, end = low[is_open], end[is_open]

    if not len(changes := np.unique(np.concatenate(found))):
        raise Stays("it never crosses a boundary")
    unvisited = changes
    while len(unvisited):
        around = (unvisited[:, None] + np.arange(-_NEIGHBOURS, _NEIGHBOURS + 1)).clip(
            -_INFINITY, _INFINITY
        )
        near = bucket(around)
        unvisited = np.setdiff1d(around[:, 1:][near[:, 1:] != near[:, :-1]], changes)
        changes = np.union1d(changes, unvisited)
        if len(changes) > len(boundaries) + _MOST_EXTRA_CROSSINGS:
            raise Stays("it wavers too much around a boundary")
    special = function(np.array([-0.0, 0.0, np.nan], np.float32))
    negative_zero, zero, nan = np.searchsorted(boundaries, special, "right")
    if negative_zero != zero:
        raise Stays("it tells -0.0 from 0.0")
    return Moved(_floats(changes), bucket(np.append(-_INFINITY, changes)), int(nan))


def _bucketize(x: Served, thresholds: Array) -> Served:
    keep_subnormals = bool((abs(thresholds) < np.finfo(np.float32).tiny).any()) or None
    fields = {"boundaries": thresholds, "keep_subnormals": keep_subnormals}
    return step("bucketize", np.int32, x.shape, input=x, **fields)


def _floats(numbers: Array) -> Array:
    bits = np.where(numbers < 0, -numbers | 0x80000000, numbers)
    return bits.astype(np.uint32).view(np.float32)


def _require_monotone(results: Array) -> None:
    values = results[~np.isnan(results)].astype(float).clip(-1e300, 1e300)
    rises, noise = np.diff(values), 1e-6 * np.maximum(abs(values[1:]), 1)
    if (rises > noise).any() and (rises < -noise).any():
        raise Stays("it is not monotone")


def _next_change(bucket: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """For each range, whose ends are in different buckets, where the first one's bucket ends."""
    first = bucket(low)
    while (high - low > 1).any():
        middle = (low + high) // 2
        is_same = bucket(middle) == first
        low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
    return high
