"""Lets matrix cores serve by default only once they have passed a few checks on this machine.

The checks run in a process of their own, since a fault on a GPU aborts the process that caused it.
"""

import hashlib
import json
import signal
import subprocess
import sys

from dtypesweep.arguments import option
from dtypesweep.backends import cache
from dtypesweep.backends.base import Backend
from dtypesweep.backends.vendors import FASTEST
from dtypesweep.errors import BackendError, warn
from dtypesweep.parallel import child_environment
from dtypesweep.version import __version__

# This has to cover compiling on a slow, busy machine.
PATIENCE_SECONDS = 300


def _first_failure(backend: Backend) -> str:
    """Gives "" for a pass. Raises for trouble that says nothing about the matrix cores."""
    place = backend.identity.backend, str(backend.identity.device["index"])
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", "dtypesweep.verify.self_test_child", *place],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=child_environment(),
    )
    try:
        output, _ = child.communicate(timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no result in {PATIENCE_SECONDS} s"
    finally:
        # It is not waited for, since a process that is stuck in a driver may never end.
        child.kill()
    if -child.returncode in (signal.SIGABRT, signal.SIGSEGV):
        return f"its process died: {signal.strsignal(-child.returncode)}"
    if child.returncode:
        raise BackendError(f"its process exited with {child.returncode}")
    reply = json.loads(output.rpartition(b"\n")[2])
    if "error" in reply:
        raise BackendError(reply["error"])
    return str(reply["failure"])


def with_proven_kernels(backend: Backend) -> Backend:
    """Gives the same device, with the kernels that the verdict allows."""
    if backend.self_test_key is None:
        return backend
    key = hashlib.sha256(f"self-test {__version__} {backend.self_test_key}".encode()).hexdigest()
    try:
        if (verdict := cache.fetch(key)) is None:
            cache.store(key, verdict := _first_failure(backend).encode())
        if not verdict:
            return backend.with_kernels(FASTEST)
        problem = f"failed their self-test ({verdict.decode()})"
        cure = f"; to test again, delete {cache.cache_folder() / key}"
    except (BackendError, OSError, ValueError) as error:
        problem, cure = f"could not be tested ({error})", ""
    warn(
        f"this GPU's matrix cores {problem}, so the slower portable kernels are used; "
        f"`dtypesweep check` shows more, and {option('kernels', 'matrix')} uses them anyway{cure}"
    )
    return backend.with_kernels("portable")
