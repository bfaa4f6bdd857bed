"""Prepares inputs on other threads while a network runs."""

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


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """`map`, in order and on the CPU, with `ahead` results or one a thread in the making.

    Unlike `tf.data`, it builds no graph, so a sweep can call it for each of its cells.
    """

    def on_cpu(item: Item) -> Result:
        with tf.device("CPU"):
            return function(item)

    pool = concurrent.futures.ThreadPoolExecutor(_THREADS)
    pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(on_cpu, item))
            if len(pending) > max(ahead, _THREADS):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_lists(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """The last list may be shorter."""
    rest = iter(items)
    while part := list(itertools.islice(rest, size)):
        yield part
