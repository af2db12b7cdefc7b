"""Reading and writing the user's files, and naming what is commonly mistaken for them."""

import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from dtypesweep.errors import InputError

Json = dict[str, Any]

_LARGEST_JSON_BYTES = 64 << 20
_EXPORT = "export its text as JSON Lines (.jsonl) with a `text` field"
_GGUF = "is a GGUF file: name the weights that it was made from, and score it with --gguf"
ZIP = b"PK\3\4"
# How files of other kinds start.
_IMPOSTORS = {
    b"\x1f\x8b": "is compressed with gzip: unpack it first, as with gunzip",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: unpack it first",
    b"\xfd7zXZ\0": "is compressed with xz: unpack it first",
    b"BZh91AY": "is compressed with bzip2: unpack it first",
    ZIP: "is a zip archive or an office document: unpack it, or save its text as a .txt file",
    b"%PDF-": "is a PDF: save its text as a .txt file",
    b"PAR1": f"is a Parquet file: {_EXPORT}",
    b"ARROW1\0": f"is an Arrow file: {_EXPORT}",
    b"\xff\xff\xff\xff": f"is an Arrow file: {_EXPORT}",
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself: run `git lfs pull`",
    **dict.fromkeys((b"GGUF\2\0", b"GGUF\3\0"), _GGUF),
}


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def same_file(first: Path | int, second: Path | int) -> bool:
    """Each is a path, which need not exist yet, or an open descriptor."""
    with suppress(OSError):
        return os.path.samestat(os.stat(first), os.stat(second))
    if isinstance(first, int) or isinstance(second, int):
        return False
    return os.path.realpath(first) == os.path.realpath(second)


def _refuse_impostor(start: bytes, name: object) -> None:
    if not start:
        raise InputError(f"{name} is empty")
    for magic, complaint in _IMPOSTORS.items():
        if start.startswith(magic):
            raise InputError(f"{name} {complaint}")


def start_of_weights(path: Path) -> bytes:
    """Gives the file's first bytes. PyTorch's is a zip, and safetensors starts with any length."""
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    if not start.startswith(ZIP) and start[8:9] != b"{":
        _refuse_impostor(start, path)
    return start


def read_bytes(path: Path | str, limit: int, stream: IO[bytes] | None = None) -> bytes:
    """Opens the file only once, since it may be a pipe. A `stream` is one that is open already."""
    with reading(path), stream or open(path, "rb") as file:
        _refuse_impostor(content := file.read(limit + 1), path)
    if len(content) > limit:
        raise InputError(f"{path} is past the limit of {limit >> 20} MiB")
    return content


def decoded(content: bytes, name: object) -> str:
    """Reads UTF-8, -16 or -32, with any byte-order mark dropped and every line ending made \\n."""
    encoding = json.detect_encoding(content)
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding} text: save it as UTF-8 ({error})") from error


def _tagged_float(mapping: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(mapping["__float__"])) if mapping.keys() == {"__float__"} else mapping


def read_json_object(path: Path, cure: str = "") -> Json:
    """`cure` ends the message for a file that is not JSON."""
    content = read_bytes(path, _LARGEST_JSON_BYTES)
    try:
        parsed = json.loads(content, object_hook=_tagged_float)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}){cure}") from error
    if not isinstance(parsed, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return parsed


def publish(draft: Path, path: Path) -> None:
    """Puts a file in place of `path`, whole, and with its permissions."""
    if (target := path.resolve()).exists():
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def drafting(path: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Gives a path to write to, and a function that puts that file in place of `path`, whole."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".dtypesweep-") as scratch:
        yield (draft := Path(scratch, f"draft{target.suffix}")), lambda: publish(draft, target)


@contextmanager
def reserved(size: int, folder: Path | None = None) -> Iterator[IO[bytes]]:
    """Gives a temporary file whose room is taken now. Raises OSError where there is none."""
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        yield file


def require_room(folder: Path, size: int) -> None:
    try:
        if (free := shutil.disk_usage(folder).free) < size:
            raise InputError(f"no room for {size:,} bytes in {folder}, which has {free:,} free")
        with reserved(size, folder):  # since a quota or a limit does not show in the free space
            return
    except OSError as error:
        raise InputError(f"cannot write {size:,} bytes in {folder}: {error.strerror}") from error
