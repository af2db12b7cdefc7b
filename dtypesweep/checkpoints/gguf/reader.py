"""Reads a GGUF file of a known master, in any type that the `gguf` package can decode."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.gguf.model import (
    architecture_name,
    refuse_unholdable,
    settings,
    tensor_layout,
)
from dtypesweep.checkpoints.tensor_file import TensorFile
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import HEAD, Architecture, is_swept, kind_of
from dtypesweep.spec.master import Master, MasterTensor

# How far a tensor may lie from the master's, as a share of its norm. Other weights lie at about
# 1.4, and the coarsest types at about 0.6. Unswept tensors are at worst in bfloat16.
_MATRIX_GAP, _UNSWEPT_GAP = 0.9, 0.01
_COMPARED_ROWS = 64


@dataclass(frozen=True)
class GgufModel:
    """`decoded` holds the file's weights in float32, with the maths that llama.cpp gives them."""

    path: Path
    decoded: Master
    file_bytes: int
    tensor_bytes: dict[str, int]


def _tensor(
    file: TensorFile, name: str, shape: tuple[int, ...], stored: gguf.ReaderTensor
) -> MasterTensor:
    """Reads from `file` and not from the package's mapping, which a shrinking file would crash."""
    kind, start, size = stored.tensor_type, stored.data_offset, stored.n_bytes
    row_bytes = size // shape[0] if len(shape) > 1 else size

    def read_rows(rows: slice) -> Array:
        count = rows.stop - rows.start
        content = np.frombuffer(file.read(start + rows.start * row_bytes, count * row_bytes), "u1")
        with np.errstate(all="ignore"):
            values = gguf.dequantize(content.reshape(count, -1), kind)
            return np.log(-values) if kind_of(name) == "A_log" else values

    tensor = MasterTensor(name, shape, read_rows)
    try:
        read_rows(slice(0, 1))
    except (NotImplementedError, ValueError) as error:
        raise InputError(
            f"{file.path}: {stored.name} is {kind.name}, which cannot be decoded"
        ) from error
    return tensor


def _other_model(path: Path, master: Master, evidence: str) -> InputError:
    return InputError(f"{path} holds another model than {master.source}: {evidence}")


def _architecture(reader: gguf.GGUFReader, path: Path, master: Master) -> Architecture:
    def stated(key: str) -> object:
        field = reader.get_field(key)
        return None if field is None else field.contents()

    model = master.architecture
    if (found := stated("general.architecture")) != (prefix := architecture_name(model)):
        raise _other_model(path, master, f"its architecture is {str(found)[:60]!r}, not {prefix}")
    for key, expected in settings(model).items():
        found = stated(f"{prefix}.{key}") or 0
        if not (isinstance(found, int | float) and math.isclose(found, expected, rel_tol=1e-6)):
            raise _other_model(path, master, f"its {key} is {str(found)[:60]}, not {expected}")
    tied = model.tied and all(tensor.name != "output.weight" for tensor in reader.tensors)
    return replace(model, tied=tied, conv_bias=True, mixer_epsilon=model.epsilon)


def read_gguf(path: Path, master: Master) -> GgufModel:
    refuse_unholdable(master)
    file = TensorFile(path)
    if file.read(0, 4) != b"GGUF":
        raise InputError(f"{path} is not a GGUF file")
    try:
        with np.errstate(all="ignore"):
            reader = gguf.GGUFReader(path)
            architecture = _architecture(reader, path, master)
    except InputError:
        raise
    except Exception as error:  # a damaged header can raise nearly anything
        raise InputError(f"{path} is truncated or damaged: {str(error)[:200]}") from error
    if reader.byte_order != "I":
        raise InputError(f"{path} is for a machine of the other byte order")
    held, shapes = {tensor.name: tensor for tensor in reader.tensors}, architecture.shapes()
    tensors, sizes = {}, {}
    for name, (theirs, shape) in tensor_layout(architecture).items():
        if (stored := held.pop(theirs, None)) is None:
            raise InputError(
                f"{path} has no tensor {theirs}: is it damaged, or one part of several?"
            )
        found = stored.shape.tolist()[::-1]
        if [n for n in found if n != 1] != [n for n in shape if n != 1]:
            raise _other_model(path, master, f"its {theirs} is {found}, not {list(shape)}")
        tensors[name], sizes[name] = _tensor(file, name, shapes[name], stored), stored.n_bytes
    if held:
        raise _other_model(path, master, f"it also has {next(iter(held))[:100]!r}")
    return GgufModel(
        path, Master(str(path), master.identity, architecture, tensors), file.size, sizes
    )


def require_same_weights(model: GgufModel, master: Master) -> None:
    """Tells a rounding of the master from a damaged file, and from another model of its shape."""
    for name, tensor in model.decoded.tensors.items():
        if not np.isfinite(tensor.extremes).all():
            raise InputError(f"{model.path} is damaged: {name} holds a NaN or an infinity")
        if original := master.tensors.get(master.head if name == HEAD else name):
            rows = slice(0, min(_COMPARED_ROWS, tensor.shape[0]))
            expected = original.read(rows).astype(np.float64)
            gap, size = (float(np.linalg.norm(x)) for x in (tensor.read(rows) - expected, expected))
            if gap > (_MATRIX_GAP if is_swept(name) else _UNSWEPT_GAP) * size + 1e-6:
                raise _other_model(model.path, master, f"its {name} has other values")
