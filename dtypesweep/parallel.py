"""Threads over blocks of rows. NumPy releases the interpreter lock inside its loops."""

import contextvars
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Few enough that a block's temporaries stay in a core's cache.
BLOCK_ELEMENTS = 1 << 18
# For steps of many quick NumPy calls, over fewer of which threads would mostly queue for the lock.
LARGE_BLOCK_ELEMENTS = 1 << 21
# Past this, threads only queue for the interpreter lock.
_MOST_THREADS = 12
_THREAD_NAME = "dtypesweep-rows"


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def host_memory_bytes() -> int | None:
    """Gives None on a system that does not say."""
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def child_environment() -> dict[str, str]:
    """Lets a Python that is started with -P import just what this one can."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def row_blocks(rows: int, columns: int, elements: int = BLOCK_ELEMENTS) -> list[slice]:
    """Blocks that start at multiples of 8 rows, so on a whole byte at any bit width."""
    return spans(rows, max(8, elements // max(columns, 1) // 8 * 8))


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Each process has its own, since a forked child inherits no threads."""
    return ThreadPoolExecutor(min(core_count(), _MOST_THREADS), _THREAD_NAME)


def thread_stream(
    work: Callable[[Item], Result], items: Sequence[Item], ahead: int = 2 * _MOST_THREADS
) -> Iterator[Result]:
    """Gives the results in order, and works on only so many beyond the one that it has given."""
    if threading.current_thread().name.startswith(_THREAD_NAME) or len(items) < 2:
        yield from map(work, items)
        return
    started = deque[Future[Result]]()
    try:
        for item in items:
            # A copy of the caller's context takes a thread's warnings to the caller's report.
            started.append(_pool(os.getpid()).submit(contextvars.copy_context().run, work, item))
            if len(started) > ahead:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
    finally:
        for unwanted in started:
            unwanted.cancel()


def thread_map(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [*thread_stream(work, items, len(items))]


@contextmanager
def one_behind() -> Iterator[Callable[[Callable[[], object]], None]]:
    """Gives a way to start work, such as writing, on another thread, once the last is done."""
    with ThreadPoolExecutor(1) as thread:
        last: Future[object] = thread.submit(lambda: None)

        def start(work: Callable[[], object]) -> None:
            nonlocal last
            last.result()
            last = thread.submit(contextvars.copy_context().run, work)

        yield start
        last.result()
