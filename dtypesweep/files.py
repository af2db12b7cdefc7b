"""Reading the user's files, and naming the things that are commonly mistaken for them."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dtypesweep.errors import InputError

Json = dict[str, Any]

_LARGEST_JSON_BYTES = 64 << 20
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"GGUF": "is a GGUF file: name the weights that it was made from, and score it with --gguf",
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


def _refuse_start(start: bytes, path: Path) -> None:
    if not start:
        raise InputError(f"{path} is empty")
    for magic, complaint in _IMPOSTORS.items():
        if start.startswith(magic):
            raise InputError(f"{path} {complaint}")


def refuse_impostor(path: Path) -> bytes:
    """Returns the file's first bytes."""
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    _refuse_start(start, path)
    return start


def read_bytes(path: Path, limit: int) -> bytes:
    """Opens the file only once, since it may be a pipe."""
    with reading(path), path.open("rb") as file:
        content = file.read(limit + 1)
    _refuse_start(content, path)
    if len(content) > limit:
        raise InputError(f"{path} is larger than {limit >> 20} MiB")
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
