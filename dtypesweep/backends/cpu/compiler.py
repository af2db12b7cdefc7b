"""Compiles the files of kernels/cpu for this machine, through the cache, and loads them."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.backends import cache
from dtypesweep.backends.source import KERNEL_FOLDER, Variant, sources_digest
from dtypesweep.errors import BackendError
from dtypesweep.parallel import core_count

# What to compile for. The tests choose others.
MACHINE: tuple[str, ...] = ("-mcpu=native",)
_OPTIONS = (
    *("-x", "c++", "-std=c++20", "-O2", "-g0", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fno-stack-protector", "-fvisibility=hidden", "-w"),
    # With these, zig does not look for the system's compiler or C library.
    *("-nostdlib", "-nostdinc"),
    # The kernels say where vectors are, and looking for more would only take time.
    *("-fno-slp-vectorize", "-mprefer-vector-width=512"),
)
_MOST_COMPILERS = 8


def _zig(*arguments: str, source: str) -> bytes:
    """Compiles `source` with the clang inside the ziglang package, and gives the output file."""
    if sys.platform == "win32":
        raise BackendError("on Windows they need a C library, which takes minutes to build")
    package = importlib.util.find_spec("ziglang")
    if not (package and package.origin):
        raise BackendError("the ziglang package is not installed")
    try:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cpp").write_text(source, encoding="utf-8")
            zig, caches = Path(package.origin).with_name("zig"), ("ZIG_GLOBAL", "ZIG_LOCAL")
            command = "cc", *_OPTIONS, *arguments, "kernel.cpp", "-o", "out"
            environment = os.environ | {f"{name}_CACHE_DIR": folder for name in caches}
            done = subprocess.run([zig, *command], cwd=folder, env=environment, capture_output=True)
            if done.returncode:
                log = done.stderr.decode(errors="replace").strip()[:2000]
                raise BackendError(f"the compiler exited with {done.returncode}: {log}")
            return Path(folder, "out").read_bytes()
    except OSError as error:
        raise BackendError(f"cannot run the compiler: {error}") from error


@functools.cache
def _setting(machine: tuple[str, ...]) -> str:
    """Names the sources, the compiler, the system and every feature of the processor."""
    listing = _zig(*machine, "-S", "-emit-llvm", source="void nothing() {}").decode()
    facts = (line for line in listing.splitlines() if "target" in line or "clang version" in line)
    return "\0".join([*facts, *_OPTIONS, sources_digest()])


@functools.cache
def build(variant: Variant, machine: tuple[str, ...]) -> bytes:
    """Gives a shared library."""
    source = f'{variant.preamble()}#include "cpu/{variant.file}.cpp"\n'
    key = hashlib.sha256(f"{_setting(machine)}\0{source}".encode()).hexdigest()
    if (library := cache.fetch(key)) is None:
        try:
            library = _zig(*machine, "-shared", f"-I{KERNEL_FOLDER}", source=source)
        except BackendError as error:
            cure = f"{option('kernels', 'portable')} needs no compiler"
            raise BackendError(
                f"cannot compile {str(variant)[:80]} for this CPU ({cure}): {error}"
            ) from error
        cache.store(key, library)
    return library


# A library is never unloaded, so each is loaded once in a process.
@functools.cache
def _load(library: bytes) -> ctypes.CDLL:
    """Loads a private copy, since the cache's could change under it."""
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, f"{hashlib.sha256(library).hexdigest()[:16]}.so")
            path.write_bytes(library)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise BackendError(
            f"cannot load a kernel ({error}); set TMPDIR to a folder that programs may run from"
        ) from error


class Compiler:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(core_count(), _MOST_COMPILERS))
        self._jobs: dict[Variant, Future[bytes]] = {}
        self._loaded: dict[Variant, ctypes.CDLL] = {}
        self._process_id = os.getpid()

    def begin(self, variant: Variant) -> None:
        if variant not in self._jobs and variant not in self._loaded:
            self._jobs[variant] = self._pool.submit(build, variant, MACHINE)

    def get(self, variant: Variant) -> ctypes.CDLL:
        if variant not in self._loaded:
            # A forked child has none of the threads that would finish a job.
            job = self._jobs.pop(variant, None) if os.getpid() == self._process_id else None
            # What is needed now does not wait behind what is needed later.
            library = build(variant, MACHINE) if job is None or job.cancel() else job.result()
            self._loaded[variant] = _load(library)
        return self._loaded[variant]

    def address(self, variant: Variant, function: str) -> int:
        return ctypes.c_size_t.from_buffer(getattr(self.get(variant), function)).value

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
