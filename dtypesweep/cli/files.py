"""Files that a command writes: tried before the work begins, and replaced whole or not at all."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dtypesweep.errors import InputError
from dtypesweep.files import drafting, same_file


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{option}: cannot write {path}: {error.strerror}") from error


def _own_descriptor(path: Path) -> int | None:
    """Gives standard output or error, if that is where the path leads."""
    return next((descriptor for descriptor in (1, 2) if same_file(path, descriptor)), None)


def is_stream(path: Path) -> bool:
    """Finds pipes, devices and files that the shell has opened. None may be replaced."""
    is_descriptor = path.parent.resolve() == Path("/dev/fd").resolve()
    is_special = path.exists() and not path.is_file() and not path.is_dir()
    return is_descriptor or is_special or _own_descriptor(path) is not None


def try_folder(option: str, path: Path) -> None:
    with _writing(option, path):
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=existing).close()


def try_file(option: str, path: Path) -> None:
    with _writing(option, path):
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise InputError(f"{option}: cannot write {path}: it is a folder, or read-only")
        if is_stream(path):
            path.stat()
        else:
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write(option: str, path: Path, content: bytes) -> None:
    with _writing(option, path):
        if is_stream(path):
            # Opened anew, a standard stream would keep a second position in its file.
            descriptor = _own_descriptor(path)
            sys.stdout.flush()
            with open(descriptor or path, "ab", closefd=descriptor is None) as stream:
                stream.write(content)
            return
        with drafting(path) as (draft, publish):
            draft.write_bytes(content)
            publish()
