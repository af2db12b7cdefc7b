"""Runs compiled kernels on every core, through kernels/cpu/launch.cpp, and records them."""

import ctypes
import functools
import itertools
import os
import struct
import threading
import time
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import cast

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import HostTimed, Recording, Work
from dtypesweep.backends.cpu.compiler import Compiler
from dtypesweep.backends.cpu.tiles import LANES, Tiles, aligned
from dtypesweep.backends.source import Variant
from dtypesweep.parallel import core_count

LAUNCHER = Variant("launch")
# Costs count multiply-adds. The first is worth waking a thread for, and the second is worth taking
# from the other threads.
_THREAD_COST = 1 << 22
_SHARE_COST = 1 << 16
_PROGRESS_BYTES = 128
_NAP_SECONDS = 5e-5
# A recording keeps every tensor that it wrote. Work that writes more than this is slow enough not
# to notice Python.
_RECORDED_BYTES = 1 << 26

_Kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@dataclass(frozen=True)
class Pointer:
    """An array that a kernel takes by its address alone."""

    array: Array | None


# An array is a matrix of 4-byte values, which may be absent: the kernels' `View`.
Operand = Array | None | Pointer | Tiles | int | float


class _Scratch(threading.local):
    """Each thread's own memory for kernels."""

    # One attribute, so that Ctrl-C cannot part the memory from its size and its address.
    _held: tuple[int, int, Array | None] = 0, 0, None

    def holding(self, vectors: int) -> int:
        if vectors > self._held[0]:
            memory = aligned((vectors, LANES), np.float32)
            self._held = vectors, memory.ctypes.data, memory
        return self._held[1]


_SCRATCH = _Scratch()


@functools.cache
def _helpers(process_id: int, threads: int) -> ThreadPoolExecutor:
    """Each process has its own, since a forked child inherits no threads."""
    return ThreadPoolExecutor(threads)


class Launch:
    """A kernel's call. `cost` is that of one task, and `scratch` the vectors that a task needs."""

    def __init__(
        self, kernel: int, operands: Sequence[Operand], tasks: int, cost: int, scratch: int = 0
    ) -> None:
        fields: list[int | float] = []
        for operand in operands:
            if operand is None:
                fields += 0, 0
            elif isinstance(operand, np.ndarray):
                assert operand.strides[1] == 4 or operand.shape[1] == 1 or not operand.size
                fields += operand.ctypes.data, operand.strides[0] // 4
            elif isinstance(operand, Tiles):
                fields += operand.operands
            elif isinstance(operand, Pointer):
                fields.append(0 if operand.array is None else operand.array.ctypes.data)
            else:
                fields.append(operand)
        # Keys take all 64 bits, and no integer is negative.
        layout = "".join(["d" if isinstance(field, float) else "Q" for field in fields])
        self._kernel, self._packed, self._tasks = kernel, struct.pack(layout, *fields), tasks
        # They are kept so that their memory is.
        self._operands = operands
        self.cost, self.scratch = tasks * cost, scratch

    def run_here(self) -> None:
        """Runs every task on this thread."""
        _Kernel(self._kernel)(self._packed, 0, self._tasks, _SCRATCH.holding(self.scratch))

    def words(self) -> tuple[int, ...]:
        """Gives the fields of the launcher's `Launch`."""
        packed = ctypes.c_size_t.from_buffer(ctypes.c_char_p(self._packed)).value
        least_tasks = max(1, _SHARE_COST * self._tasks // max(self.cost, 1))
        return self._kernel, packed, self._tasks, least_tasks


class Launcher:
    def __init__(self, compiler: Compiler) -> None:
        self._work = compiler.get(LAUNCHER).work
        self._work.argtypes, self._work.restype = [ctypes.c_int64] * 6, ctypes.c_int64
        self.threads = core_count()
        self._steps: list[Launch | Work] | None = None
        self._recorded_bytes = 0

    def _prepare(self, launches: Sequence[Launch]) -> Work:
        """Gives work that runs these in order."""
        count, cost = len(launches), sum(launch.cost for launch in launches)
        threads = max(1, min(self.threads, cost // _THREAD_COST))
        if threads == count == 1:
            return launches[0].run_here
        table = array("Q", [word for launch in launches for word in launch.words()])
        vectors = max(launch.scratch for launch in launches)

        def take_part(progress: "array[int]") -> None:
            addresses, index = (table.buffer_info()[0], progress.buffer_info()[0]), 0
            # Naming `launches` here keeps their operands alive for as long as this can run.
            how = len(launches), threads, _SCRATCH.holding(vectors)
            while (index := self._work(*addresses, index, *how)) < count:
                time.sleep(_NAP_SECONDS)

        def run() -> None:
            # Each run has its own, since a helper that comes after the end must find it all done.
            progress = array("Q", bytes(count * _PROGRESS_BYTES))
            for _ in range(threads - 1):
                _helpers(os.getpid(), self.threads).submit(take_part, progress)
            take_part(progress)

        return run

    def run(self, step: Launch | Work) -> None:
        """Runs a kernel, or NumPy's work, and adds it to any recording that is being made."""
        steps, self._steps = self._steps, None
        try:
            (self._prepare([step]) if isinstance(step, Launch) else step)()
        finally:
            self._steps = steps
        if steps is not None:
            steps.append(step)

    def note_tensor(self, size: int) -> None:
        self._recorded_bytes += size
        if self._recorded_bytes > _RECORDED_BYTES:
            self._steps = None

    def record(self, work: Work) -> Recording:
        """Kernels that follow each other are then replayed without coming back to Python."""
        self._steps, self._recorded_bytes = [], 0
        try:
            work()
        finally:
            steps, self._steps = self._steps, None
        if not steps:
            return HostTimed(work)
        parts: list[Work] = []
        for are_kernels, alike in itertools.groupby(steps, lambda step: isinstance(step, Launch)):
            together = [*alike]
            parts += (
                [self._prepare(cast(list[Launch], together))]
                if are_kernels
                else cast(list[Work], together)
            )
        return HostTimed(lambda: [part() for part in parts])
