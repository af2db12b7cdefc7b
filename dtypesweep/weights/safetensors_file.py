"""A safetensors file as memory-mapped arrays."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from dtypesweep.arrays import Array
from dtypesweep.errors import InputError
from dtypesweep.weights.files import element_type, reading

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}


def read_safetensors(path: Path) -> dict[str, Array]:
    with reading(path):
        # The library checks every size and offset, but hands out only copies.
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise InputError(f"{path} is truncated or its header is wrong: {error}") from error
        content = np.asarray(np.memmap(path, np.uint8, "r"))
    data_start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    header = json.loads(content[8:data_start].tobytes())
    header.pop("__metadata__", None)
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise InputError(f"{path}: tensor {name!r} is {entry['dtype']}, not a plain float")
        start, stop = entry["data_offsets"]
        values = content[data_start + start : data_start + stop].view(
            element_type(_TYPES[entry["dtype"]])
        )
        if not values.size or len(entry["shape"]) > 3:
            raise InputError(f"{path}: tensor {name!r} has the unusable shape {entry['shape']}")
        arrays[name] = values.reshape(entry["shape"])
    return arrays
