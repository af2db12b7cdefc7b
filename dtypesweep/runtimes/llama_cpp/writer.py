"""Writes a model as one GGUF file, a tensor at a time."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.storage import MASTER, Storage
from dtypesweep.runtimes.base import Group, Storages, Writer
from dtypesweep.runtimes.llama_cpp.architectures import gguf_architecture
from dtypesweep.runtimes.llama_cpp.blocks import GGML_NAMES, ggml_bytes
from dtypesweep.runtimes.llama_cpp.layout import GgufTensor, tensor_layout
from dtypesweep.runtimes.llama_cpp.limits import require_runnable
from dtypesweep.runtimes.llama_cpp.model import (
    ROPE_FACTORS,
    as_stored,
    rope_factors,
    settings,
    sizes,
    with_conv_bias,
)
from dtypesweep.runtimes.llama_cpp.vocabulary import vocabulary_of
from dtypesweep.spec.master import Master

_VALUE_TYPES = {
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    bool: gguf.GGUFValueType.BOOL,
    str: gguf.GGUFValueType.STRING,
    list: gguf.GGUFValueType.ARRAY,
}


def _padded(size: int) -> int:
    """Gives the room that a tensor takes in the file."""
    return size + -size % int(gguf.GGUF_DEFAULT_ALIGNMENT)


def _tensor_bytes(tensor: GgufTensor, storage: Storage) -> int:
    return storage.nbytes(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _file_type(storages: Storages, master: Master) -> gguf.LlamaFileType:
    """Gives the label that llama.cpp shows, after the dtype that most weights have."""
    weights: Counter[str] = Counter()
    for name, storage in storages.items():
        weights[GGML_NAMES[storage.dtype.name]] += master.tensors[name].size
    most, labels = max(weights, key=weights.__getitem__), gguf.LlamaFileType.__members__
    names = f"MOSTLY_{most}", f"MOSTLY_{most}_M", f"MOSTLY_{most}_MOE", f"ALL_{most}"
    return next(labels[name] for name in names if name in labels)


class GgufWriter(Writer):
    def __init__(self, master: Master, tokenizer: Tokenizer | None) -> None:
        """A preset has no tokenizer."""
        require_runnable(master)
        self.master = master = as_stored(master)
        self._vocabulary = tokenizer and vocabulary_of(tokenizer, master.architecture.vocabulary)
        self._layout = tensor_layout(with_conv_bias(master.architecture))
        self._rope_factors = rope_factors(master.architecture)
        if self._rope_factors is not None:
            places = np.arange(len(self._rope_factors))
            self._layout[ROPE_FACTORS] = GgufTensor(places.shape, [(ROPE_FACTORS, places)])
        self.groups: dict[Group, list[GgufTensor]] = {}
        for tensor in self._layout.values():
            names = tuple(name for name, _ in tensor.parts)
            if names[0] in master.tensors and master.spec(names[0]).swept:
                self.groups.setdefault(names, []).append(tensor)

    def group_bytes(self, group: Group, storage: Storage) -> int:
        return sum(_padded(_tensor_bytes(tensor, storage)) for tensor in self.groups[group])

    def _begin(self, writer: gguf.GGUFWriter, storages: Storages) -> None:
        model = self.master.architecture
        writer.add_name(Path(self.master.source).name.encode(errors="replace").decode())
        writer.add_file_type(_file_type(storages, self.master))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in (sizes(model) | settings(model)).items():
            writer.add_key_value(f"{writer.arch}.{key}", value, _VALUE_TYPES[type(value)])
        if self._vocabulary:
            self._vocabulary.add_to(writer)
        else:
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(model.vocabulary)
        for name, tensor in self._layout.items():
            storage = storages.get(tensor.parts[0][0], MASTER)
            kind = gguf.GGMLQuantizationType[GGML_NAMES[storage.dtype.name]]
            size = _tensor_bytes(tensor, storage)
            writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def _writer(self, path: Path) -> closing[gguf.GGUFWriter]:
        return closing(gguf.GGUFWriter(path, gguf_architecture(self.master.architecture).name))

    @cached_property
    def fixed_bytes(self) -> int:
        """The header's size does not depend on the matrices' dtypes."""
        matrices = dict.fromkeys(self.master.matrices, MASTER)
        with tempfile.TemporaryDirectory() as folder:
            with self._writer(path := Path(folder, "header")) as writer:
                self._begin(writer, matrices)
            header = path.stat().st_size
        unswept = (tensor for tensor in self._layout.values() if tensor.parts[0][0] not in matrices)
        return _padded(header) + sum(_padded(_tensor_bytes(tensor, MASTER)) for tensor in unswept)

    def run_command(self, path: Path) -> list[str]:
        if self._vocabulary is None:
            return ["llama-bench", "-m", str(path)]
        return ["llama-completion", "-m", str(path), "-p", "It was", "-n", "64"]

    def _unswept(self, name: str, rows: Array) -> Array:
        if name == ROPE_FACTORS and self._rope_factors is not None:
            return self._rope_factors
        if name not in self.master.tensors:
            return np.zeros(len(rows), np.float32)
        spec = self.master.spec(name)
        values: Array = self.master.tensors[name].read().reshape(spec.shape)[rows]
        return -np.exp(values) if spec.role == "a_log" else values

    def write(self, path: Path, storages: Storages, encode: Callable[[str], Encoded]) -> None:
        def content(name: str, rows: Array) -> Array:
            return ggml_bytes(encode(name))[rows] if name in storages else self._unswept(name, rows)

        with self._writer(path) as writer:
            self._begin(writer, storages)
            for tensor in self._layout.values():
                parts = [content(*part) for part in tensor.parts]
                writer.write_tensor_data(np.concatenate(parts) if parts[1:] else parts[0])
