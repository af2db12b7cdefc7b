"""Compiles programs for one target, in parallel and through the cache."""

import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from dtypesweep.backends import cache
from dtypesweep.backends.gpu.driver import Driver, Target
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.gpu.worker import Crash, Worker
from dtypesweep.errors import BackendError
from dtypesweep.parallel import core_count

_MOST_WORKERS = 16
_EMPTY_KERNEL = 'extern "C" __global__ void nothing() {}'


@dataclass(frozen=True)
class Compiled:
    code: bytes
    log: str


class Compiler:
    def __init__(self, driver: Driver, target: Target) -> None:
        self._target, self._version = target, driver.compiler()
        self._options = driver.options(target)
        self._pool = ThreadPoolExecutor(min(core_count(), _MOST_WORKERS))
        self._jobs: dict[Program, Future[Compiled]] = {}
        self._lock = threading.Lock()
        self._unfinished = 0
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()

    def begin(self, program: Program) -> None:
        if program not in self._jobs:
            with self._lock:
                self._unfinished += 1
            self._jobs[program] = self._pool.submit(self._build, program)
            self._jobs[program].add_done_callback(self._finished)

    def get(self, program: Program) -> Compiled:
        job = self._jobs.pop(program, None)
        # What is needed now does not wait behind what is needed later.
        return self._build(program) if job is None or job.cancel() else job.result()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            for worker in self._busy:
                worker.kill()
        self._pool.shutdown()
        while self._idle:
            self._idle.pop().close()

    def _finished(self, _: Future[Compiled]) -> None:
        """A worker holds a whole compiler in memory, so with nothing queued only one is kept."""
        with self._lock:
            self._unfinished -= 1
            while len(self._idle) > max(1, self._unfinished):
                self._idle.pop().close()

    @contextmanager
    def _worker(self) -> Iterator[Worker]:
        with self._lock:
            while self._idle and not self._idle[-1].alive:
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else Worker(self._target.vendor, self._options)
            self._busy.add(worker)
        try:
            yield worker
        except BaseException:
            # It may be halfway through a reply, so it must not serve again.
            worker.close()
            raise
        finally:
            with self._lock:
                self._busy.remove(worker)
                self._idle.append(worker)

    def _build(self, program: Program) -> Compiled:
        source = program.source(self._target)
        key = hashlib.sha256("\0".join([self._version, *self._options, source]).encode())
        entry = cache.fetch(key.hexdigest())
        if entry is None:
            entry = self._compile(program, source)
            cache.store(key.hexdigest(), entry)
        log, _, code = entry.partition(b"\0")
        return Compiled(code, log.decode())

    def _compile(self, program: Program, source: str) -> bytes:
        try:
            with self._worker() as worker:
                code, log = worker.compile(source)
        except (BackendError, OSError) as error:
            message = f"cannot compile {program} for {self._target.name}: {error}"
            if isinstance(error, Crash) and self._crashes_on_nothing():
                message += "; this release does not know that target"
            raise BackendError(message) from error
        return log.replace("\0", "").encode() + b"\0" + code

    def _crashes_on_nothing(self) -> bool:
        try:
            with self._worker() as worker:
                worker.compile(_EMPTY_KERNEL)
        except (BackendError, OSError) as error:
            return isinstance(error, Crash)
        return False
