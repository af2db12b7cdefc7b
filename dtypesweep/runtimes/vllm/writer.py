"""Writes a model as a whole checkpoint in compressed-tensors' format."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Self

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.dialects import is_multimodal
from dtypesweep.checkpoints.names import DRAFT, VISION
from dtypesweep.checkpoints.tensor_file import (
    FileTensor,
    FloatTensor,
    element_type,
    require_floats,
)
from dtypesweep.errors import InputError
from dtypesweep.formats.activations import LARGEST_FLOAT16
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.runtimes.base import (
    Encode,
    Group,
    Storages,
    Support,
    Writer,
    WriterSource,
    safe_stem,
)
from dtypesweep.runtimes.vllm import companions, folder, modules, schemes, shards, support
from dtypesweep.runtimes.vllm.choices import Choices
from dtypesweep.runtimes.vllm.packing import Layout, layout_bytes, module_layout, module_tensors
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.spec.types import MODEL_TYPES

# The most that a scheme's entry in the config takes, less its targets, and how many there can be.
_SCHEME_BYTES, _MOST_SCHEMES = 520, 12

NamedTensors = Iterator[tuple[str, Array]]


class _FusedTensor(MasterTensor):
    """It has the range of its whole fused module, since servers keep one nvfp4 scale for that."""

    def __init__(self, tensor: MasterTensor, module: list[MasterTensor]) -> None:
        super().__init__(tensor.name, tensor.shape, tensor.read)
        self._module = module

    @property
    def extremes(self) -> tuple[float, float]:
        lows, highs = zip(*(tensor.extremes for tensor in self._module), strict=True)
        return min(lows), max(highs)


def _with_fused_ranges(master: Master) -> Master:
    fused: dict[str, list[MasterTensor]] = {}
    for name in master.matrices:
        fused.setdefault(master.first_to_take(name), []).append(master.tensors[name])
    shared = {t.name: _FusedTensor(t, each) for each in fused.values() if each[1:] for t in each}
    return replace(master, tensors=master.tensors | shared)


def _servable(master: Master) -> Checkpoint:
    if not isinstance(master, Checkpoint):
        raise InputError(
            f"{master.source} is a preset, and has no config.json for a server to read"
        )
    if master.library != "transformers":
        raise InputError(
            f"{master.config_path} is {master.library}'s, and servers read only transformers': "
            "name the model's conversion for transformers"
        )
    return master


class FolderWriter(Writer):
    input_format = staticmethod(schemes.input_format)

    def __init__(self, source: WriterSource) -> None:
        self._source, self._checkpoint = source, (checkpoint := _servable(source.master))
        self.master = master = _with_fused_ranges(checkpoint)
        self.budgeted = modules.linears(master)
        # Servers compute in 16 bits, and hold scales and unquantised matrices in that type.
        is_half = all(checkpoint.found[name].type_name == "<f2" for name in self.budgeted)
        self._dtype = "float16" if is_half else "bfloat16"
        self.largest_cached = LARGEST_FLOAT16 if is_half else math.inf
        self._choices = choices = Choices(source, self._dtype)
        self._config = companions.plain_config(checkpoint, self._dtype)
        self._is_multimodal = is_multimodal(self._config)
        assert source.tokenizer
        self._files = companions.copied_files(checkpoint, source.tokenizer, self._is_multimodal)
        self._carried = dict(self._tensors_to_carry())
        self._stored_rows = master.architecture.stored_rows()
        self._sets, self._tables, self.groups = choices.sets, choices.tables, choices.groups
        # A budget asks often, and a group may be of hundreds of experts.
        self._group_bytes = cache(self._count_bytes)

    def _tensors_to_carry(self) -> Iterator[tuple[str, FloatTensor]]:
        """Yields those of a vision tower and of draft layers, which are copied as they are."""
        for name, tensor in self._checkpoint.stored.items():
            is_vision = self._is_multimodal and VISION.match(name)
            if is_vision or (self._source.mtp and DRAFT.search(name)):
                yield name, require_floats(tensor, name, self.master.source)

    def with_master(self, master: Master) -> Self:
        changed = (k for k in self._unswept if master.tensors[k] is not self.master.tensors[k])
        # What is measured in memory must be what the folder will hold.
        written = {
            k: MasterTensor.of(k, self.as_written(k, master.tensors[k].read())) for k in changed
        }
        writer = copy.copy(self)
        writer.master = _with_fused_ranges(replace(master, tensors=master.tensors | written))
        return writer

    def _centre(self, name: str) -> int:
        """Gives what the model adds to a tensor's stored values."""
        return MODEL_TYPES[self.master.architecture.family].is_zero_centred(name)

    def _in_stored_type(self, name: str, values: Array) -> Array:
        return (values - self._centre(name)).astype(element_type(self._unswept[name][0]))

    def as_written(self, name: str, values: Array) -> Array:
        return self._in_stored_type(name, values).astype(np.float32) + self._centre(name)

    def candidates(
        self, group: Group, dtype: DType | None, fit: str, pinned: bool
    ) -> list[Storage]:
        return self._choices.candidates(group, dtype, fit, pinned)

    def require_usable(self, candidates: Mapping[Group, list[Storage]], dtype: str | None) -> None:
        self._choices.require_usable(candidates, dtype)

    def _modules(self, name: str) -> dict[str, Array]:
        """Gives the modules that hold a matrix, each with the rows that it takes."""
        places = self._stored_rows.get(name)
        rows = np.arange(self.master.spec(name).shape[0]) if places is None else np.argsort(places)
        found = modules.modules_of(self.master, name, rows)
        return {modules.stored_name(k, self._is_multimodal): own for k, own in found.items()}

    def _layout(self, name: str, storage: Storage) -> Layout:
        columns = self.master.tensors[name].shape[1]
        return {
            f"{module}.{ending}": entry
            for module, rows in self._modules(name).items()
            for ending, entry in module_layout(storage, len(rows), columns, self._dtype).items()
        }

    def matrix_bytes(self, name: str, storage: Storage) -> int:
        return layout_bytes(self._layout(name, storage))

    @staticmethod
    def _listed_bytes(layout: Layout) -> int:
        return layout_bytes(layout) + sum(map(shards.listing_bytes, layout))

    def _count_bytes(self, group: Group, storage: Storage) -> int:
        return sum(self._listed_bytes(self._layout(name, storage)) for name in group)

    def group_bytes(self, group: Group, storage: Storage) -> int:
        return 0 if group in self._tables else self._group_bytes(group, storage)

    def draft_bytes(self, storages: Storages) -> int:
        drafts = {k: (t.type_name, t.shape) for k, t in self._carried.items() if DRAFT.search(k)}
        return layout_bytes(drafts)

    @cached_property
    def _unswept(self) -> Layout:
        """By their names in the master. They keep their type, though none is wider than float32."""
        specs, found = self.master.architecture.tensors, self._checkpoint.found
        types = {name: found[name].type_name for name, spec in specs.items() if not spec.swept}
        return {k: (kind.replace("<f8", "<f4"), specs[k].shape) for k, kind in types.items()}

    @cached_property
    def fixed_bytes(self) -> int:
        """Allows for the longest config, and for the most shards, that there can be."""
        layout = {modules.stored_name(k, self._is_multimodal): v for k, v in self._unswept.items()}
        layout |= {name: (tensor.type_name, tensor.shape) for name, tensor in self._carried.items()}
        for (name,) in self._tables:
            layout |= self._layout(name, Storage.of(self._dtype))
        size, model = self._listed_bytes(layout), self.master.architecture
        apart = [pattern for group in self._sets for pattern in modules.patterns(model, [group])]
        longest = {"quantization_config": {"config_groups": {"group": {"targets": apart}}}}
        size += len(companions.json_bytes(self._config | longest)) + _SCHEME_BYTES * _MOST_SCHEMES
        size += sum(len(ascii(k)) + len(v) + folder.ENTRY_BYTES for k, v in self._files.items())
        # Any two shards in a row hold more than one could.
        most_shards = 2 * (size + 2 * self.weights) // shards.SHARD_BYTES + 1
        return size + most_shards * shards.SHARD_OVERHEAD_BYTES

    def _of_sets(self, storages: Storages) -> dict[Group, Storage]:
        return {group: storages[group[0]] for group in self._sets}

    def support(self, path: Path, storages: Storages) -> list[Support]:
        return support.where_it_loads(self.master, self._of_sets(storages), path)

    def run_command(self, path: Path, storages: Storages) -> list[str]:
        return next(each.command for each in self.support(path, storages) if each.command)

    def file_name(self, storages: Storages, bits_per_weight: str) -> str:
        return f"{safe_stem(self._source.card.name)}-{bits_per_weight}bpw"

    def _as_stored(self, name: str) -> Array:
        """Gives a tensor that is not swept as a checkpoint holds it."""
        values = self.master.tensors[name].read().reshape(self._unswept[name][1])
        if name in self._stored_rows:
            values = values[np.argsort(self._stored_rows[name])]
        return self._in_stored_type(name, values)

    def _matrices(self, group: Group, storage: Storage, encode: Encode) -> NamedTensors:
        master, stacks = self.master, dict[str, list[Array]]()
        matrices = encode([master.tensors[name] for name in group], storage)
        for name, matrix in zip(group, matrices, strict=True):
            if modules.is_stacked_when_plain(master, name) and not schemes.is_quantised(storage):
                whole = module_tensors(matrix, np.arange(matrix.shape[0]), self._dtype)["weight"]
                stacks.setdefault(re.sub(r"experts\.\d+\.", "", name), []).append(whole)
                continue
            for module, rows in self._modules(name).items():
                tensors = module_tensors(matrix, rows, self._dtype)
                yield from ((f"{module}.{ending}", tensor) for ending, tensor in tensors.items())
        yield from ((name, np.stack(experts)) for name, experts in stacks.items())

    def _tensors(self, storages: Storages, encode: Encode) -> NamedTensors:
        for name in self._unswept:
            yield modules.stored_name(name, self._is_multimodal), self._as_stored(name)
        for group in *self._tables, *self._sets:
            yield from self._matrices(group, storages[group[0]], encode)
        for name, tensor in self._carried.items():
            assert isinstance(tensor, FileTensor)
            yield name, np.ascontiguousarray(tensor.stored())

    def write(self, path: Path, storages: Storages, encode: Encode) -> list[Path]:
        path.mkdir()
        shards.write_shards(path, self._tensors(storages, encode))
        quantisation = companions.quantization_config(self.master, self._of_sets(storages))
        config = dict(self._config)
        if quantisation["config_groups"]:
            config["quantization_config"] = quantisation
        files = self._files | {companions.CONFIG: companions.json_bytes(config)}
        for name, content in files.items():
            (path / name).parent.mkdir(exist_ok=True)
            (path / name).write_bytes(content)
        folder.write_manifest(path)
        return [path]
