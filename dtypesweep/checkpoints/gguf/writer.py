"""Writes a model as one GGUF file, a tensor at a time."""

import math
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import gguf
import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.gguf.blocks import GGML_NAMES, ggml_bytes
from dtypesweep.checkpoints.gguf.model import architecture_name, settings, tensor_layout
from dtypesweep.checkpoints.gguf.vocabulary import Vocabulary
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.storage import MASTER, Storage
from dtypesweep.spec.architecture import kind_of
from dtypesweep.spec.master import Master

# A recurrent model has no limit, but llama.cpp wants a number.
_CONTEXT_LENGTH = 1 << 20
_VALUE_TYPES = {
    int: gguf.GGUFValueType.UINT32,
    float: gguf.GGUFValueType.FLOAT32,
    bool: gguf.GGUFValueType.BOOL,
}


def padded(size: int) -> int:
    """Gives the room that a tensor takes in the file."""
    return size + -size % int(gguf.GGUF_DEFAULT_ALIGNMENT)


def _file_type(storages: Mapping[str, Storage], master: Master) -> gguf.LlamaFileType:
    """Gives the label that llama.cpp shows, after the dtype that most weights have."""
    weights: Counter[str] = Counter()
    for name, storage in storages.items():
        weights[GGML_NAMES[storage.dtype.name]] += master.tensors[name].size
    most, labels = max(weights, key=weights.__getitem__), gguf.LlamaFileType.__members__
    return next(
        labels[k] for k in (f"MOSTLY_{most}", f"MOSTLY_{most}_M", f"ALL_{most}") if k in labels
    )


class GgufFile:
    """The file that a master makes, whatever its matrices' storages. A preset has no vocabulary."""

    def __init__(self, master: Master, vocabulary: Vocabulary | None) -> None:
        self._master, self._vocabulary = master, vocabulary
        # llama.cpp always adds a bias to the convolution, so one of zeros stands for none.
        self._layout = tensor_layout(replace(master.architecture, conv_bias=True))

    def _tensor_bytes(self, name: str, storages: Mapping[str, Storage]) -> int:
        shape = self._layout[name][1]
        return storages.get(name, MASTER).nbytes(math.prod(shape[:-1]), shape[-1])

    def _begin(self, writer: gguf.GGUFWriter, storages: Mapping[str, Storage]) -> None:
        model = self._master.architecture
        writer.add_name(Path(self._master.source).name.encode(errors="replace").decode())
        writer.add_file_type(_file_type(storages, self._master))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_context_length(_CONTEXT_LENGTH)
        writer.add_feed_forward_length(0)
        writer.add_head_count(model.heads)
        for key, value in settings(model).items():
            writer.add_key_value(f"{writer.arch}.{key}", value, _VALUE_TYPES[type(value)])
        if self._vocabulary:
            self._vocabulary.add_to(writer)
        else:
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(model.vocabulary)
        for name, (theirs, shape) in self._layout.items():
            kind = gguf.GGMLQuantizationType[GGML_NAMES[storages.get(name, MASTER).dtype.name]]
            writer.add_tensor_info(
                theirs, shape, np.dtype("f4"), self._tensor_bytes(name, storages), kind
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def _writer(self, path: Path) -> closing[gguf.GGUFWriter]:
        return closing(gguf.GGUFWriter(path, architecture_name(self._master.architecture)))

    @cached_property
    def fixed_bytes(self) -> int:
        """Counts all but the matrices. The header's size does not depend on their dtypes."""
        matrices = dict.fromkeys(self._master.matrices, MASTER)
        with tempfile.TemporaryDirectory() as folder:
            with self._writer(path := Path(folder, "header")) as writer:
                self._begin(writer, matrices)
            sizes = [self._tensor_bytes(name, {}) for name in self._layout.keys() - matrices]
            return sum(map(padded, [path.stat().st_size, *sizes]))

    def size(self, storages: Mapping[str, Storage]) -> int:
        return self.fixed_bytes + sum(
            padded(self._tensor_bytes(name, storages)) for name in storages
        )

    def _unswept(self, name: str) -> Array:
        if name not in self._master.tensors:
            return np.zeros(self._layout[name][1], np.float32)
        values = self._master.tensors[name].read()
        return -np.exp(values) if kind_of(name) == "A_log" else values

    def write(
        self, path: Path, storages: Mapping[str, Storage], encode: Callable[[str], Encoded]
    ) -> None:
        with self._writer(path) as writer:
            self._begin(writer, storages)
            for name in self._layout:
                writer.write_tensor_data(
                    ggml_bytes(encode(name)) if name in storages else self._unswept(name)
                )
