"""The tensors of a safetensors file."""

import json
from pathlib import Path

from dtypesweep.checkpoints.dialects import QUANTISED
from dtypesweep.checkpoints.tensor_file import FileTensor, FileTensors, OtherTensor, TensorFile
from dtypesweep.errors import InputError
from dtypesweep.files import reading

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}
_LENGTH_BYTES = 8


def read_safetensors(path: Path) -> FileTensors:
    from safetensors import SafetensorError, safe_open

    file = TensorFile(path)
    # The library checks every size and offset, but reads only through a mapping.
    try:
        with reading(path), safe_open(path, "numpy"):
            pass
    except SafetensorError as error:
        raise InputError(f"{path} is truncated or its header is wrong: {error}") from error
    header_bytes = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    header = json.loads(file.read(_LENGTH_BYTES, header_bytes))
    header.pop("__metadata__", None)
    tensors: FileTensors = {}
    for name, entry in header.items():
        shape, start = tuple(entry["shape"]), entry["data_offsets"][0]
        if entry["dtype"] not in _TYPES:
            tensors[name] = OtherTensor(f"is {entry['dtype']}, not a plain float, so {QUANTISED}")
        elif not shape or 0 in shape:
            tensors[name] = OtherTensor(f"has the unusable shape {list(shape)}")
        else:
            start += _LENGTH_BYTES + header_bytes
            tensors[name] = FileTensor.contiguous(file, start, _TYPES[entry["dtype"]], shape)
    return tensors
