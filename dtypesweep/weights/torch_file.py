"""What torch.save writes, as memory-mapped arrays, with no PyTorch and no code from the file."""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.errors import InputError
from dtypesweep.weights.files import element_type, reading

_STORAGES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": "bfloat16",
}
_LARGEST_PICKLE_BYTES = 16 << 20
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Opaque:
    """What a pickle may pass around but not alter: BUILD would reach into an array's memory."""

    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content

    def __setstate__(self, state: object) -> None:
        raise ValueError("its pickle tries to alter a tensor")


class _RebuildTensor(_Opaque):
    __slots__ = ()

    def __call__(self, storage: _Opaque, offset: int, shape: Any, strides: Any, *_: Any) -> _Opaque:
        values: Array = storage.content
        if min(offset, *shape, *strides, 0) < 0 or not 0 < math.prod(shape) <= len(values):
            raise ValueError(f"a tensor of shape {shape} does not fit its storage")
        size = values.itemsize
        last = offset + sum((count - 1) * step for count, step in zip(shape, strides, strict=True))
        if last >= len(values):
            raise ValueError(f"a tensor of shape {shape} runs past the end of its storage")
        steps = [step * size for step in strides]
        return _Opaque(np.ndarray(shape, values.dtype, values.view("u1"), offset * size, steps))


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, content: Array) -> None:
        self._archive, self._content = archive, content
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(names) != 1:
            raise ValueError("it holds no data.pkl")
        self._folder = names[0].removesuffix("data.pkl")
        order = "byteorder"
        if self._folder + order in archive.namelist() and bytes(self._entry(order)) != b"little":
            raise ValueError("it is not little-endian")
        program = self._entry("data.pkl")[:_LARGEST_PICKLE_BYTES].tobytes()
        # A pickle can ask for gigabytes with one wrong length or memo index.
        for opcode, argument, _ in pickletools.genops(program):
            if "PUT" in opcode.name and int(argument or 0) > len(program):
                raise ValueError("its pickle is damaged")
        super().__init__(io.BytesIO(program))

    def _entry(self, name: str) -> Array:
        info = self._archive.getinfo(self._folder + name)
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after torch.save wrote it")
        lengths = _LOCAL_HEADER.unpack_from(self._content.data, info.header_offset)
        return self._content[info.header_offset + _LOCAL_HEADER.size + sum(lengths) :][
            : info.file_size
        ]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _RebuildTensor(None)
        if module == "torch" and name in _STORAGES:
            return _Opaque(element_type(_STORAGES[name]))
        raise ValueError(f"its pickle names {f'{module}.{name}'!r}, which is not a float tensor")

    def persistent_load(self, reference: Any) -> _Opaque:
        _, storage_type, key, _, count = reference
        values = self._entry(f"data/{key}").view(storage_type.content)
        if len(values) != count:
            raise ValueError(f"storage {key!r} holds {len(values)} values, not {count}")
        return _Opaque(values)


def read_torch(path: Path) -> dict[str, Array]:
    with reading(path):
        content = np.asarray(np.memmap(path, np.uint8, "r"))
    if content[0] == pickle.PROTO[0]:
        raise InputError(f"{path} is a bare pickle, as PyTorch wrote before 1.6: save it again")
    try:
        with zipfile.ZipFile(path) as archive:
            loaded = _TensorUnpickler(archive, content).load()
        arrays = {str(name): getattr(item, "content", None) for name, item in dict.items(loaded)}
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or not a PyTorch file: {error}") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"cannot read {path}: {str(error)[:200]}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{path}: {name!r} is not a tensor; a plain state dict is needed")
    return {name: np.asarray(array) for name, array in arrays.items()}
