"""Opening a checkpoint's files, and naming the things that are commonly mistaken for them."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dtypesweep.errors import InputError

_LARGEST_JSON_BYTES = 64 << 20
_IMPOSTORS = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself: run `git lfs pull`",
    b"GGUF": "is a GGUF file: sweep the safetensors or PyTorch weights that it was made from",
}


@contextmanager
def reading(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def refuse_impostor(path: Path) -> None:
    with reading(path), path.open("rb") as file:
        start = file.read(32)
    if not start:
        raise InputError(f"{path} is empty")
    for magic, complaint in _IMPOSTORS.items():
        if start.startswith(magic):
            raise InputError(f"{path} {complaint}")


def element_type(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")  # teaches NumPy the name, and is slow to import
    return np.dtype(name)


def _tagged_float(mapping: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(mapping["__float__"])) if mapping.keys() == {"__float__"} else mapping


def read_json_object(path: Path) -> dict[str, Any]:
    refuse_impostor(path)
    with reading(path):
        if path.stat().st_size > _LARGEST_JSON_BYTES:
            raise InputError(f"{path} is larger than {_LARGEST_JSON_BYTES >> 20} MiB")
        content = path.read_bytes()
    try:
        parsed = json.loads(content, object_hook=_tagged_float)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return parsed
