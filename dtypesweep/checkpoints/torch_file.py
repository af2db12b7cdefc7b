"""The tensors that torch.save wrote, however they are nested, with no PyTorch.

No code from the file runs. Whatever its pickle names, apart from tensors and OrderedDict, is
replaced by an object that only keeps what it is given.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dtypesweep.checkpoints.dialects import QUANTISED
from dtypesweep.checkpoints.tensor_file import (
    FileTensor,
    FileTensors,
    OtherTensor,
    TensorFile,
    element_type,
)
from dtypesweep.errors import InputError

_STORAGES = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": "bfloat16",
}
_LARGEST_PICKLE_BYTES = 16 << 20
_LONGEST_NAME = 1000
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Sealed:
    """What a pickle may pass around but not alter."""

    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content

    def __call__(self, *arguments: Any) -> Any:
        return self.content(*arguments)

    def __setstate__(self, state: object) -> None:
        raise ValueError("its pickle tries to alter a tensor")


class _Inert(dict[Any, Any]):
    """Stands for any other class, function or object. Its attributes become its items."""

    __slots__ = ()

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()

    def __call__(self, *_: object) -> "_Inert":
        return _Inert()

    def __hash__(self) -> int:  # type: ignore[override]  # an enum's member may be a key
        return id(self)

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def append(self, item: object) -> None:
        self[len(self)] = item

    add = append


def _rebuild_tensor(storage: _Sealed, offset: int, shape: Any, strides: Any, *_: Any) -> _Sealed:
    values = storage.content
    if isinstance(values, OtherTensor):
        return storage
    if not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise ValueError("a tensor's shape is damaged")
    if not shape or not 0 < math.prod(shape) <= values.extent:
        return _Sealed(OtherTensor(f"has the unusable shape {list(shape)}"))
    start = values.start + offset * element_type(values.type_name).itemsize
    tensor = FileTensor(values.file, start, values.type_name, tuple(shape), tuple(strides))
    if offset + tensor.extent > values.extent:
        raise ValueError(f"a tensor of shape {shape} runs past the end of its storage")
    return _Sealed(tensor)


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v3": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
}


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile, file: TensorFile) -> None:
        self._archive, self._file = archive, file
        self.not_run: list[str] = []
        names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(names) != 1:
            raise ValueError("it holds no data.pkl")
        self._folder = names[0].removesuffix("data.pkl")
        states_order = self._folder + "byteorder" in archive.namelist()
        if states_order and self._read("byteorder") != b"little":
            raise ValueError("it is not little-endian")
        program = self._read("data.pkl")
        # A pickle can ask for gigabytes with one wrong length or memo index.
        for opcode, argument, _ in pickletools.genops(program):
            if "PUT" in opcode.name and int(argument or 0) > len(program):
                raise ValueError("its pickle is damaged")
        super().__init__(io.BytesIO(program))

    def _entry(self, name: str) -> tuple[int, int]:
        """Gives where an entry's bytes start in the file, and how many there are."""
        info = self._archive.getinfo(self._folder + name)
        if info.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it was compressed after torch.save wrote it")
        lengths = _LOCAL_HEADER.unpack(self._file.read(info.header_offset, _LOCAL_HEADER.size))
        start = info.header_offset + _LOCAL_HEADER.size + sum(lengths)
        return start, max(0, min(info.file_size, self._file.size - start))

    def _read(self, name: str) -> bytes:
        start, size = self._entry(name)
        return self._file.read(start, min(size, _LARGEST_PICKLE_BYTES))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if rebuild := _REBUILDERS.get(f"{module}.{name}"):
            return _Sealed(rebuild)
        if module in ("torch", "torch.storage") and name.endswith("Storage"):
            return _Sealed(name)
        self.not_run.append(f"{module}.{name}")
        return _Inert

    def persistent_load(self, reference: Any) -> _Sealed:
        _, storage_class, key, _, count = reference
        if (type_name := _STORAGES.get(storage_class.content)) is None:
            complaint = f"is in a {storage_class.content}, not a plain float, so {QUANTISED}"
            return _Sealed(OtherTensor(complaint))
        start, size = self._entry(f"data/{key}")
        if (stored := size // element_type(type_name).itemsize) != count:
            raise ValueError(f"storage {key!r} holds {stored} values, not {count}")
        return _Sealed(FileTensor.contiguous(self._file, start, type_name, (stored,)))


def _flattened(loaded: object) -> FileTensors:
    """Each tensor is named by the keys that lead to it, joined with dots."""
    tensors: FileTensors = {}
    waiting, seen = deque([("", loaded)]), set()
    while waiting:
        name, item = waiting.popleft()
        if isinstance(item, _Sealed) and isinstance(item.content, FileTensor | OtherTensor):
            tensors[name.removeprefix(".")] = item.content
        elif isinstance(item, dict | list | tuple) and id(item) not in seen:
            seen.add(id(item))
            for key, child in dict.items(item) if isinstance(item, dict) else enumerate(item):
                if isinstance(key, str | int) and len(name) + len(str(key)) < _LONGEST_NAME:
                    waiting.append((f"{name}.{key}", child))
    return tensors


def read_torch(path: Path) -> FileTensors:
    file = TensorFile(path)
    if file.read(0, 1) == pickle.PROTO:
        raise InputError(f"{path} is a bare pickle, as PyTorch wrote before 1.6: save it again")
    try:
        with zipfile.ZipFile(path) as archive:
            unpickler = _TensorUnpickler(archive, file)
            tensors = _flattened(unpickler.load())
    except zipfile.BadZipFile as error:
        raise InputError(f"{path} is truncated or not a PyTorch file: {error}") from error
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"cannot read {path}: {str(error)[:200]}") from error
    if not tensors:
        names = [f"; it names {name[:100]!r}, which was not run" for name in unpickler.not_run]
        raise InputError(f"{path} holds no tensors{''.join(names[:1])}")
    return tensors
