"""Files that a command writes: tried before the work begins, and replaced whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dtypesweep.errors import InputError


@contextmanager
def _writing(option: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{option}: cannot write {path}: {error.strerror}") from error


def is_stream(path: Path) -> bool:
    """Such as /dev/stdout or a named pipe, which must not be replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()


def try_folder(option: str, path: Path) -> None:
    with _writing(option, path):
        existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        tempfile.TemporaryFile(dir=existing).close()


def try_file(option: str, path: Path) -> None:
    with _writing(option, path):
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            raise InputError(f"{option}: cannot write {path}: it is a folder, or read-only")
        if not is_stream(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write(option: str, path: Path, content: bytes) -> None:
    with _writing(option, path):
        if is_stream(path):
            path.write_bytes(content)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".dtypesweep-") as scratch:
            draft = Path(scratch, target.name)
            draft.write_bytes(content)
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
