"""How messages name an argument, and checks on the types that a Python caller can get wrong."""

import numbers
import os
from contextvars import ContextVar

from dtypesweep.errors import InputError

ON_COMMAND_LINE = ContextVar("ON_COMMAND_LINE", default=False)
_FLAGS = {"overrides": "set"}


def option(name: str, value: object = None) -> str:
    """Spells an argument as its user does: `--max-kl 0.1` in a shell, `max_kl=0.1` in Python."""
    if not ON_COMMAND_LINE.get():
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = "--" + _FLAGS.get(name, name).replace("_", "-")
    return flag if value is None else f"{flag} {value}"


def _refuse(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{option(name)} must be {wanted}, not {repr(value)[:60]}")


def check_integer(name: str, value: object, least: int, most: int) -> None:
    """Like every check here, this lets None pass."""
    if value is None:
        return
    if not isinstance(value, numbers.Integral):
        raise _refuse(name, "a whole number", value)
    if not least <= int(value) <= most:
        raise _refuse(name, f"{least} to {most}", int(value))


def check_seed(seed: object) -> None:
    check_integer("seed", seed, 0, 2**64 - 1)


def check_limit(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e300):
        raise _refuse(name, "a number, 0 or more", value)


def check_path(name: str, value: object) -> None:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if path is not None and not (isinstance(path, str) and path and "\0" not in path):
        raise _refuse(name, "a name or a path", value)


def check_callback(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise InputError(f"{name} must be a function, not {repr(value)[:60]}")
