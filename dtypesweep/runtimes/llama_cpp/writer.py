"""Writes a model as a GGUF file, a tensor at a time, in parts if it is large."""

import copy
import math
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import gguf
import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.checkpoints.draft import Draft, read_draft
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.activations import LARGEST_FLOAT16
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import MASTER, Storage
from dtypesweep.parallel import LARGE_BLOCK_ELEMENTS, one_behind, spans, thread_map
from dtypesweep.runtimes.base import Encode, Group, Storages, Writer, WriterSource
from dtypesweep.runtimes.llama_cpp import naming
from dtypesweep.runtimes.llama_cpp.activations import input_format
from dtypesweep.runtimes.llama_cpp.architectures import gguf_architecture
from dtypesweep.runtimes.llama_cpp.blocks import GGML_NAMES, ggml_block, ggml_bytes
from dtypesweep.runtimes.llama_cpp.layout import GgufTensor, layout_with_draft, tensor_layout
from dtypesweep.runtimes.llama_cpp.limits import require_runnable
from dtypesweep.runtimes.llama_cpp.model import (
    ROPE_FACTORS,
    as_stored,
    rope_factors,
    settings,
    sizes,
    with_conv_bias,
)
from dtypesweep.runtimes.llama_cpp.speeds import decoding_time
from dtypesweep.runtimes.llama_cpp.vocabulary import vocabulary_of
from dtypesweep.spec.master import Master

# The hub refuses files of over 50 GB. This leaves room for a header.
_PART_BYTES = 49_500_000_000
# A part's magic number, counts, `split.*` keys and padding.
_PART_HEADER_BYTES = 160
# What a thread rearranges at once. A code takes only a byte, so it can be many.
_WEIGHTS_AT_ONCE = 3 * LARGE_BLOCK_ELEMENTS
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


def _joined(parts: list[tuple[Encoded, Array]]) -> Encoded:
    """Gives these rows of each matrix as one matrix. In a file, every row is whole blocks."""
    first = parts[0][0]
    codes = np.vstack([matrix.packed.reshape(matrix.shape[0], -1)[rows] for matrix, rows in parts])
    scales = [matrix.scales[rows] for matrix, rows in parts if matrix.scales is not None]
    shape = len(codes), first.shape[1]
    return replace(
        first, shape=shape, packed=codes.ravel(), scales=np.vstack(scales) if scales else None
    )


def _tensor_pieces(parts: list[tuple[Encoded, Array]]) -> list[Array]:
    """Gives the bytes of one tensor that has these rows of each matrix."""
    first, rows = parts[0]
    at_once = max(1, _WEIGHTS_AT_ONCE // first.shape[1])
    if len(rows) > at_once:
        pieces = [
            [(matrix, own[span])] for matrix, own in parts for span in spans(len(own), at_once)
        ]
    else:
        pieces = [parts[span] for span in spans(len(parts), at_once // len(rows))]
    return thread_map(lambda piece: ggml_bytes(_joined(piece)), pieces)


def _in_whole_blocks(storage: Storage, columns: int) -> Storage:
    """Falls back for mxfp4 too, whose last block may be short in a sweep but not in a file."""
    storage = storage.for_columns(columns)
    is_whole = columns % ggml_block(GGML_NAMES[storage.dtype.name]) == 0
    return storage if is_whole else Storage.of(storage.dtype.fallback)


def _holdable_draft(master: Master) -> Draft | None:
    """A draft changes no prediction, so the file is right without one that it cannot hold."""
    try:
        draft = read_draft(master)
    except InputError as error:
        warn(f"{error}, so the draft (MTP) layer is left out")
        return None
    if draft and not (theirs := gguf_architecture(master.architecture)).has_draft:
        warn(f"{master.source}: its draft (MTP) layer is left out, since {theirs.name} has none")
        return None
    return draft


class GgufWriter(Writer):
    # A mix leaves out mxfp4, which iq4_xs beats at the same size.
    mixed_dtypes = tuple(name for name in GGML_NAMES if name != "mxfp4")
    largest_cached = LARGEST_FLOAT16
    input_format = staticmethod(input_format)
    decoding_time = staticmethod(decoding_time)

    def __init__(self, source: WriterSource) -> None:
        if source.scale:
            raise InputError(
                f"{option('scale')} cannot apply to GGUF's types, which have their own"
            )
        require_runnable(source.master)
        self.master = master = as_stored(source.master)
        self.budgeted = master.matrices
        self._general = naming.general_keys(source.card, master)
        tokenizer, model = source.tokenizer, master.architecture
        self._vocabulary = tokenizer and vocabulary_of(tokenizer, model.vocabulary)
        self._draft = draft = _holdable_draft(source.master) if source.mtp else None
        self._layout = layout_with_draft(draft) if draft else tensor_layout(with_conv_bias(model))
        self._tensors = master.tensors | (draft.tensors if draft else {})
        self._specs = model.tensors | (draft.specs if draft else {})
        # Each matrix, to the one whose storage it has. A draft's takes its counterpart's.
        self._deciders = {name: name for name in master.matrices}
        self._deciders |= draft.counterparts if draft else {}
        self._rope_factors = rope_factors(model)
        if self._rope_factors is not None:
            places = np.arange(len(self._rope_factors))
            self._layout[ROPE_FACTORS] = GgufTensor(places.shape, [(ROPE_FACTORS, places)])
        self.groups: dict[Group, list[GgufTensor]] = {}
        for tensor in self._layout.values():
            if tensor.parts[0][0] in self._deciders:
                group = tuple(self._deciders[name] for name, _ in tensor.parts)
                self.groups.setdefault(group, []).append(tensor)

    def with_master(self, master: Master) -> Self:
        writer = copy.copy(self)
        writer.master, writer._tensors = master, self._tensors | master.tensors
        return writer

    @property
    def weights(self) -> int:
        return sum(self._tensors[name].size for name in self._deciders)

    def candidates(
        self, group: Group, dtype: DType | None, fit: str, pinned: bool
    ) -> list[Storage]:
        columns = self.master.tensors[group[0]].shape[1]
        asked = (
            Storage.of(each, fit=fit) for each in ([dtype.name] if dtype else self.mixed_dtypes)
        )
        return [*dict.fromkeys(_in_whole_blocks(storage, columns) for storage in asked)]

    def _storage(self, tensor: GgufTensor, storages: Storages) -> Storage:
        decider = self._deciders.get(tensor.parts[0][0])
        return storages[decider] if decider else MASTER

    def group_bytes(self, group: Group, storage: Storage) -> int:
        return sum(_padded(_tensor_bytes(tensor, storage)) for tensor in self.groups[group])

    def draft_bytes(self, storages: Storages) -> int:
        drafts = (
            t for t in self._layout.values() if self._draft and t.parts[0][0] in self._draft.specs
        )
        return sum(_tensor_bytes(tensor, self._storage(tensor, storages)) for tensor in drafts)

    def _keys(self) -> dict[str, object]:
        model = (self._draft or self.master).architecture
        return sizes(model) | settings(model) | ({"nextn_predict_layers": 1} if self._draft else {})

    def _begin(self, writer: gguf.GGUFWriter, storages: Storages) -> None:
        writer.add_type(gguf.GGUFType.MODEL)
        self._general.set_gguf_meta_model(writer)
        if single_type := naming.single_type(storages, self.master):
            writer.add_file_type(naming.file_type(single_type))
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in self._keys().items():
            writer.add_key_value(f"{writer.arch}.{key}", value, _VALUE_TYPES[type(value)])
        if self._vocabulary:
            self._vocabulary.add_to(writer)
        else:
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(self.master.architecture.vocabulary)
        for name, tensor in self._layout.items():
            storage = self._storage(tensor, storages)
            kind = gguf.GGMLQuantizationType[GGML_NAMES[storage.dtype.name]]
            size = _tensor_bytes(tensor, storage)
            writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

    def _writer(self, path: Path, part_bytes: int = 0) -> closing[gguf.GGUFWriter]:
        name = gguf_architecture(self.master.architecture).name
        return closing(gguf.GGUFWriter(path, name, split_max_size=part_bytes))

    @cached_property
    def fixed_bytes(self) -> int:
        """Allows for a label, which a mix lacks, and for the most parts that there can be."""
        with tempfile.TemporaryDirectory() as folder:
            with self._writer(path := Path(folder, "header")) as writer:
                self._begin(writer, dict.fromkeys(self.master.matrices, MASTER))
            header = path.stat().st_size
        unswept = (t for t in self._layout.values() if t.parts[0][0] not in self._deciders)
        # Any two parts in a row hold more than one could.
        splits = 2 * 4 * sum(tensor.size for tensor in self._tensors.values()) // _PART_BYTES
        header += (splits + 1) * _PART_HEADER_BYTES * (splits > 1)
        return _padded(header) + sum(_padded(_tensor_bytes(tensor, MASTER)) for tensor in unswept)

    def file_name(self, storages: Storages, bits_per_weight: str) -> str:
        """A name's last part may hold no point."""
        encoding = naming.single_type(storages, self.master) or f"{bits_per_weight}BPW"
        return naming.file_name(self._general, encoding.replace(".", "_"))

    def run_command(self, path: Path, storages: Storages) -> list[str]:
        if self._vocabulary is None:
            return ["llama-bench", "-m", str(path)]
        return ["llama-completion", "-m", str(path), "-p", "It was", "-n", "64"]

    def _unswept(self, name: str, rows: Array) -> Array:
        if name == ROPE_FACTORS and self._rope_factors is not None:
            return self._rope_factors
        if name not in self._tensors:
            return np.zeros(len(rows), np.float32)
        spec = self._specs[name]
        values: Array = self._tensors[name].read().reshape(spec.shape)[rows]
        return -np.exp(values) if spec.role == "a_log" else values

    def write(self, path: Path, storages: Storages, encode: Encode) -> list[Path]:
        # The package logs a warning if it is given a limit that the file is within.
        part_bytes = _PART_BYTES if self.size(storages) > _PART_BYTES else 0
        with (
            self._writer(path, part_bytes) as writer,
            one_behind() as start_writing,
            one_behind() as start_arranging,
        ):

            def write_pieces(pieces: list[Array]) -> None:
                start_writing(lambda: writer.write_tensor_data(np.concatenate(pieces)))

            def write_matrices(parts: list[tuple[Encoded, Array]]) -> None:
                write_pieces(_tensor_pieces(parts))

            self._begin(writer, storages)
            for tensor in self._layout.values():
                names, rows = zip(*tensor.parts, strict=True)
                if names[0] in self._deciders:
                    sources = [self._tensors[name] for name in names]
                    matrices = encode(sources, self._storage(tensor, storages))
                    start_arranging(partial(write_matrices, [*zip(matrices, rows, strict=True)]))
                else:
                    start_arranging(partial(write_pieces, [*map(self._unswept, names, rows)]))
        return writer.format_shard_names(path)
