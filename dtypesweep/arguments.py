"""Checks on the types of arguments, which a Python caller can get wrong."""

import numbers
import os

from dtypesweep.errors import InputError, flag


def _refuse(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"{flag(name)} must be {wanted}, not {repr(value)[:60]}")


def check_integer(name: str, value: object, least: int, most: int) -> None:
    """None always passes, here and below."""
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
