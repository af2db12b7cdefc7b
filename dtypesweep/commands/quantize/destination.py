"""Whether a file may be saved under a name, and whether there is room for it."""

import mimetypes
import os
import shutil
import tempfile
from pathlib import Path

from dtypesweep.arguments import option
from dtypesweep.errors import InputError
from dtypesweep.files import reading

_WEIGHTS_ENDINGS = (
    ".safetensors",
    ".pt",
    ".pth",
    ".ckpt",
    ".npz",
    ".npy",
    ".onnx",
    ".model",
    ".jinja",
    ".jsonl",
)


def require_gguf_name(path: Path) -> None:
    """Other programs go by the ending, and would take the file for what it is not."""
    ending = path.suffix.lower()
    if ending in _WEIGHTS_ENDINGS or ending in mimetypes.MimeTypes().types_map[True]:
        raise InputError(
            f"{option('save')} writes GGUF, and {path} is named as another kind of file: "
            f"name it {path.with_suffix('.gguf')}"
        )


def require_replaceable(path: Path) -> None:
    if not os.path.exists(path):
        return
    if not (os.path.isfile(path) and os.access(path, os.W_OK)):
        raise InputError(f"{option('save')}: {path} is read-only, or not a plain file")
    with reading(path), path.open("rb") as file:
        if file.read(4) not in (b"", b"GGUF"):
            raise InputError(f"{option('save')} would overwrite {path}, which is not a GGUF file")


def require_room(folder: Path, size: int) -> None:
    """Takes the room for a moment, since a quota or a limit does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            if (free := shutil.disk_usage(folder).free) < size:
                raise InputError(f"no room for {size:,} bytes in {folder}, which has {free:,} free")
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
    except OSError as error:
        raise InputError(f"cannot write {size:,} bytes in {folder}: {error.strerror}") from error
