"""Steers and inspects the simulator from inside a process that runs under it."""

from __future__ import annotations

import ctypes
import functools
import json
import os
from typing import Any


@functools.cache
def library() -> ctypes.CDLL:
    """Returns the stand-in runtime: the same instance that hip-python calls."""
    loaded = ctypes.CDLL(os.path.join(os.environ["HIPSIM_BUILD"], "libhipsim.so"))
    loaded.hipsim_fail.argtypes = [ctypes.c_char_p, ctypes.c_long, ctypes.c_int]
    loaded.hipsim_report.restype = ctypes.c_char_p
    return loaded


def fail(function: str, nth: int = 1, code: int = 0) -> None:
    """Fails the nth call from now (0: every call) of `function` ("*": any) with `code`."""
    library().hipsim_fail(function.encode(), nth, code)


def reset() -> None:
    """Clears call counts, the injection and any kernel fault, and rereads the settings."""
    library().hipsim_reset()


def report() -> dict[str, Any]:
    """Returns live objects, calls, kernel launches, injected failures and the last complaint."""
    parsed: dict[str, Any] = json.loads(library().hipsim_report())
    return parsed


def leaks() -> dict[str, int]:
    """Returns the kinds of object that are still alive, with their counts."""
    return {kind: count for kind, count in report()["live"].items() if count}
