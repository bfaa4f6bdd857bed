"""Prepares inputs on other threads while a network runs."""

import collections
import concurrent.futures
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import tensorflow as tf

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(os.cpu_count() or 1, 16)
PIXELS_IN_FLIGHT = 64_000_000  # five photographs of 12 megapixels


def map_ahead(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int,
    pixels: Callable[[Item], int] = lambda item: 0,
) -> Iterator[Result]:
    """`map`, in order and on the CPU, with `ahead` results or one a thread in the making.

    Their `pixels` stay within `PIXELS_IN_FLIGHT`, and an item with more is made alone.
    Unlike `tf.data`, it builds no graph, so a sweep can call it for each of its cells.
    """

    def on_cpu(item: Item) -> Result:
        with tf.device("CPU"):
            return function(item)

    pool = concurrent.futures.ThreadPoolExecutor(_THREADS)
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
            if len(pending) > max(ahead, _THREADS):
                yield oldest()
        while pending:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)


def in_lists(
    items: Iterable[Item], size: int, pixels: Callable[[Item], int] = lambda item: 0
) -> Iterator[list[Item]]:
    """The last list may be shorter, and so may one whose `pixels` reach `PIXELS_IN_FLIGHT`."""
    part, total = [], 0
    for item in items:
        part.append(item)
        total += pixels(item)
        if len(part) == size or total >= PIXELS_IN_FLIGHT:
            yield part
            part, total = [], 0
    if part:
        yield part
