"""Runs each test that takes `arch` in a worker process under the simulator.

hip-python picks its libraries once for a process, and pytest's own may want the real ones.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import pytest

from tests.hipsim import control, launcher

_workers: list[ProcessPoolExecutor] = []


@pytest.fixture
def arch() -> str:
    """The target of a test that names none."""
    return "gfx942"


def _run_simulated(variables: dict[str, str], test: Callable[..., None], **arguments: Any) -> None:
    os.environ.clear()
    os.environ.update(variables)
    control.reset()
    test(**arguments)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    code = pyfuncitem.obj.__code__
    arguments = {name: pyfuncitem.funcargs[name] for name in code.co_varnames[: code.co_argcount]}
    if "arch" not in arguments:
        return None
    if not _workers:
        _workers.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
    variables = launcher.environment(str(arguments["arch"]))
    try:
        _workers[0].submit(_run_simulated, variables, pyfuncitem.obj, **arguments).result()
    except BrokenProcessPool:
        _workers.clear()
        raise
    return True
