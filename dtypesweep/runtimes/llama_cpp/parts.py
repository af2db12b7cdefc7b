"""Opens a GGUF file, which may be split into several parts."""

import re
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from dtypesweep.checkpoints.tensor_file import TensorFile
from dtypesweep.errors import InputError

# As llama-gguf-split names them. llama.cpp too finds the other parts by name.
_PART_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


@dataclass(frozen=True)
class GgufParts:
    files: list[TensorFile]
    # The first part's keys and values.
    metadata: dict[str, object]
    tensors: dict[str, tuple[TensorFile, gguf.ReaderTensor]]


def _open_part(path: Path) -> GgufParts:
    file = TensorFile(path)
    if file.read(0, 4) != b"GGUF":
        raise InputError(f"{path} is not a GGUF file")
    try:
        with np.errstate(all="ignore"):
            reader = gguf.GGUFReader(path)
            metadata = {key: field.contents() for key, field in reader.fields.items()}
    except Exception as error:  # a damaged header can raise nearly anything
        raise InputError(f"{path} is truncated or damaged: {str(error)[:200]}") from error
    if reader.byte_order != "I":
        raise InputError(f"{path} is for a machine of the other byte order")
    return GgufParts([file], metadata, {tensor.name: (file, tensor) for tensor in reader.tensors})


def open_parts(path: Path) -> GgufParts:
    """Any part stands for them all."""
    named = _open_part(path)
    if not isinstance(count := named.metadata.get("split.count"), int) or count < 2:
        return named
    if not (found := _PART_NAME.fullmatch(path.name)):
        raise InputError(
            f"{path} is one of {count} parts (split.count), and the others are found by name: "
            f"name them NAME-00001-of-{count:05}.gguf and so on"
        )
    parts = []
    for number in range(count):
        sibling = path.with_name(f"{found[1]}-{number + 1:05}-of-{count:05}.gguf")
        if not sibling.exists():
            raise InputError(
                f"{path} is one of {count} parts, and {sibling} is missing: fetch it too"
            )
        parts.append(named if sibling == path else _open_part(sibling))
        if [parts[-1].metadata.get(f"split.{key}") for key in ("no", "count")] != [number, count]:
            raise InputError(f"{sibling} is not part {number + 1} of {count}, as its name says")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufParts([part.files[0] for part in parts], parts[0].metadata, tensors)
