"""Compiles programs for one target, in parallel and through the cache."""

import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.backends.gpu import cache
from dtypesweep.backends.gpu.driver import Driver, Target
from dtypesweep.backends.gpu.source import Program
from dtypesweep.errors import BackendError
from dtypesweep.parallel import core_count

_LOG_CHARACTERS = 2000


@dataclass(frozen=True)
class Compiled:
    code: bytes
    log: str


class Compiler:
    def __init__(self, driver: Driver, target: Target) -> None:
        self._target, self._version = target, driver.compiler()
        self._options = driver.options(target)
        self._pool = ThreadPoolExecutor(min(core_count(), 16))
        self._jobs: dict[Program, Future[Compiled]] = {}

    def begin(self, program: Program) -> None:
        if program not in self._jobs:
            self._jobs[program] = self._pool.submit(self._build, program)

    def get(self, program: Program) -> Compiled:
        job = self._jobs.pop(program, None)
        # What is needed now does not wait behind what is needed later.
        return self._build(program) if job is None or job.cancel() else job.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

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
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "code")
            module = f"{__package__}.compile_child"
            child = subprocess.run(
                [sys.executable, "-P", "-m", module, self._target.vendor, output, *self._options],
                input=source.encode(),
                capture_output=True,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            if child.returncode == 0:
                return output.read_bytes()
        if child.returncode < 0:
            raise BackendError(
                f"the compiler crashed (signal {-child.returncode}) on target "
                f"{self._target.name}: this release probably does not know that target"
            )
        log = child.stderr.decode(errors="replace").strip()[:_LOG_CHARACTERS]
        raise BackendError(f"cannot compile {program} for {self._target.name}: {log}")
