"""Reads a GGUF file of a known master, in any type that the `gguf` package can decode."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.gguf.folding import folded
from dtypesweep.checkpoints.gguf.layout import queries_and_keys, tensor_layout
from dtypesweep.checkpoints.gguf.limits import refuse_unholdable
from dtypesweep.checkpoints.gguf.model import (
    architecture_name,
    settings,
    unstated_settings,
    with_conv_bias,
)
from dtypesweep.checkpoints.tensor_file import TensorFile
from dtypesweep.errors import InputError
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.spec.tensors import HEAD, TensorSpec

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


@dataclass(frozen=True)
class _Stretch:
    """Bytes of the file that hold these places along a tensor's first axis."""

    stored: gguf.ReaderTensor
    start: int
    size: int
    places: Array


def _tensor(
    file: TensorFile, name: str, spec: TensorSpec, stretches: list[_Stretch]
) -> MasterTensor:
    """Reads from `file` and not from the package's mapping, which a shrinking file would crash."""

    def decode(stretch: _Stretch, first: int, count: int) -> Array:
        kind, each = stretch.stored.tensor_type, stretch.size // len(stretch.places)
        try:
            content = np.frombuffer(file.read(stretch.start + first * each, count * each), "u1")
            with np.errstate(all="ignore"):
                values = gguf.dequantize(content.reshape(count, -1), kind)
                return np.log(-values) if spec.role == "a_log" else values
        except InputError:
            raise
        except (NotImplementedError, ValueError) as error:
            raise InputError(
                f"{file.path}: {stretch.stored.name} is {kind.name}, which cannot be decoded"
            ) from error

    def read_rows(rows: slice) -> Array:
        wanted = rows if len(spec.shape) > 1 else slice(0, spec.shape[0])
        values = np.empty((wanted.stop - wanted.start, math.prod(spec.shape[1:])), np.float32)
        for stretch in stretches:
            held = np.flatnonzero((wanted.start <= stretch.places) & (stretch.places < wanted.stop))
            if held.size:
                decoded = decode(stretch, int(held[0]), int(held[-1] - held[0]) + 1)
                values[stretch.places[held] - wanted.start] = decoded[held - held[0]]
        return values.reshape(rows.stop - rows.start, -1)

    for stretch in stretches:
        decode(stretch, 0, 1)
    return MasterTensor(name, spec.shape, read_rows)


def _other_model(path: Path, master: Master, evidence: str) -> InputError:
    return InputError(f"{path} holds another model than {master.source}: {evidence}")


def _architecture(reader: gguf.GGUFReader, path: Path, master: Master) -> Architecture:
    def stated(key: str) -> object:
        field = reader.get_field(key)
        return None if field is None else field.contents()

    model = folded(master).architecture
    if (found := stated("general.architecture")) != (prefix := architecture_name(model)):
        raise _other_model(path, master, f"its architecture is {str(found)[:60]!r}, not {prefix}")
    for key, expected in settings(model).items():
        found = stated(f"{prefix}.{key}")
        found = unstated_settings(model).get(key, 0) if found is None else found
        if not (isinstance(found, int | float) and math.isclose(found, expected, rel_tol=1e-6)):
            raise _other_model(path, master, f"its {key} is {str(found)[:60]}, not {expected}")
    tied = model.tied and all(tensor.name != "output.weight" for tensor in reader.tensors)
    return replace(with_conv_bias(model), tied=tied, mixer_epsilon=model.epsilon)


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
    held, stretches = {tensor.name: tensor for tensor in reader.tensors}, defaultdict(list)
    for theirs, expected in tensor_layout(architecture).items():
        if (stored := held.pop(theirs, None)) is None:
            raise InputError(
                f"{path} has no tensor {theirs}: is it damaged, or one part of several?"
            )
        found = stored.shape.tolist()[::-1]
        if [n for n in found if n != 1] != [n for n in expected.shape if n != 1]:
            raise _other_model(path, master, f"its {theirs} is {found}, not {list(expected.shape)}")
        size = stored.n_bytes // len(expected.parts)
        for number, (name, places) in enumerate(expected.parts):
            stretches[name].append(
                _Stretch(stored, stored.data_offset + number * size, size, places)
            )
    if held:
        raise _other_model(path, master, f"it also has {next(iter(held))[:100]!r}")
    tensors = {k: _tensor(file, k, spec, stretches[k]) for k, spec in architecture.tensors.items()}
    sizes = {name: sum(stretch.size for stretch in stretches[name]) for name in tensors}
    return GgufModel(
        path, Master(str(path), master.identity, architecture, tensors), file.size, sizes
    )


def require_same_weights(model: GgufModel, master: Master) -> None:
    """Tells a rounding of the master from a damaged file, and from another model of its shape."""
    master = folded(master)
    # Where nothing turns, some writers reorder these rows all the same, which changes nothing.
    any_order = {
        k for k, block in queries_and_keys(master.architecture).items() if not block.rotated
    }
    for name, tensor in model.decoded.tensors.items():
        if not np.isfinite(tensor.extremes).all():
            raise InputError(f"{model.path} is damaged: {name} holds a NaN or an infinity")
        original = master.tensors.get(master.head if name == HEAD else name)
        if original and name not in any_order:
            rows = slice(0, min(_COMPARED_ROWS, tensor.shape[0]))
            expected = original.read(rows).astype(np.float64)
            gap, size = (float(np.linalg.norm(x)) for x in (tensor.read(rows) - expected, expected))
            if (
                gap
                > (_MATRIX_GAP if model.decoded.spec(name).swept else _UNSWEPT_GAP) * size + 1e-6
            ):
                raise _other_model(model.path, master, f"its {name} has other values")
