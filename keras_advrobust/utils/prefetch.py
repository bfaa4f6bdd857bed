"""Loads and batches inputs on other threads while a network runs."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import tensorflow as tf

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(os.cpu_count() or 1, 16)
PIXELS_IN_FLIGHT = 64_000_000  # five photographs of 12 megapixels


def parallel_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
    pixels: Callable[[Item], int] = lambda item: 0,
    max_threads: int | None = None,
) -> Iterator[Result]:
    """An ordered `map` on CPU threads. Unlike tf.data it traces no graph, so it starts at once.

    It computes up to `ahead` results in advance, or one for each thread if that is more. Their
    `pixels` stay within `PIXELS_IN_FLIGHT`, and a larger item is processed alone.
    """

    def on_cpu(item: Item) -> Result:
        with tf.device("CPU"):
            return function(item)

    threads = min(_THREADS, max_threads or _THREADS)
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    sizes: collections.deque[int] = collections.deque()

    def oldest() -> Result:
        sizes.popleft()
        return pending.popleft().result()

    try:
        for item in items:
            sizes.append(pixels(item))
            while pending and sum(sizes) > PIXELS_IN_FLIGHT:
                yield oldest()
            pending.append(pool.submit(on_cpu, item))
            if len(pending) > max(ahead, threads):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetch_batches(batches: Iterator[list[Item]]) -> Iterator[list[Item]]:
    """Makes the next batch on another thread while the current one is in use."""
    loaded = parallel_map(lambda _: next(batches, []), itertools.count(), ahead=1, max_threads=1)
    return itertools.takewhile(bool, loaded)


def batched(
    items: Iterable[Item],
    size: int,
    pixels: Callable[[Item], int] = lambda item: 0,
    length: Callable[[Item], int] = lambda item: 1,
) -> Iterator[list[Item]]:
    """A batch ends when its items' `length` reaches `size`, or their `pixels` the limit."""
    batch, total_length, total_pixels = [], 0, 0
    for item in items:
        batch.append(item)
        total_length += length(item)
        total_pixels += pixels(item)
        if total_length >= size or total_pixels >= PIXELS_IN_FLIGHT:
            yield batch
            batch, total_length, total_pixels = [], 0, 0
    if batch:
        yield batch
