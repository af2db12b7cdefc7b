"""Processes that each round one matrix at a time.

GPTQ goes column by column, in steps too small for threads, so a large model on a host with many
cores is several times faster this way.
"""

import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import TypeVar

from dtypesweep.errors import DtypesweepWarning
from dtypesweep.parallel import core_count, host_memory_bytes, use_one_thread
from dtypesweep.spec.master import Master
from dtypesweep.spec.tensors import layer_of

Result = TypeVar("Result")

# With less than either, threads do as well.
_LEAST_WEIGHTS = 50_000_000
_LEAST_WORKERS = 4
_MOST_WORKERS = 16
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS"), "1")


def worker_count(master: Master) -> int:
    """Gives 0 where the work should stay in this process. Workers take up to half the memory."""
    weights = sum(tensor.size for tensor in master.tensors.values())
    if weights < _LEAST_WEIGHTS or not (memory := host_memory_bytes()):
        return 0
    shapes = [master.tensors[name].shape for name in master.matrices if layer_of(name) is not None]
    per_worker = max(16 * columns**2 + 32 * rows * columns for rows, columns in shapes)
    count = min(core_count(), _MOST_WORKERS, memory // 2 // per_worker)
    return count if count >= _LEAST_WORKERS else 0


def _prepare_worker() -> None:
    # The parent hears Ctrl-C too, and gives the warnings.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", DtypesweepWarning)
    use_one_thread()


def in_workers(
    tasks: Iterable[tuple[str, Callable[[], Result], bool]], count: int
) -> Iterator[tuple[str, Result]]:
    """Takes each task's name, the task, and whether it may go to a worker. Few wait at once."""
    if not count:
        yield from ((name, task()) for name, task, _ in tasks)
        return
    # Unlike the standard library's pool, this one does not run the caller's script again.
    from joblib.externals.loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(count, initializer=_prepare_worker, env=_ONE_THREAD)
    waiting: deque[tuple[str, Future[Result]]] = deque()
    try:
        for name, task, may_go in tasks:
            if may_go:
                waiting.append((name, pool.submit(task)))
            else:
                yield name, task()
            while waiting and (len(waiting) > 2 * count or waiting[0][1].done()):
                name, future = waiting.popleft()
                yield name, future.result()
        yield from ((name, future.result()) for name, future in waiting)
    except BrokenExecutor as error:
        raise MemoryError("a process that rounds matrices was killed") from error
    finally:
        pool.shutdown(kill_workers=True)
