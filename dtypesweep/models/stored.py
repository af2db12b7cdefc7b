"""A model in a dtype: master weights, and how each matrix is to be stored."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.shapes import (
    EmbedShape,
    EncodeShape,
    LinearAndScanShape,
    LinearShape,
    Shape,
)
from dtypesweep.errors import InputError
from dtypesweep.formats.activations import ActivationFormat
from dtypesweep.formats.codec import Encoded, Encoder
from dtypesweep.formats.registry import DType, find_dtype
from dtypesweep.formats.storage import MASTER, Storage, parse_scale
from dtypesweep.formats.stored_matrix import StoredMatrix
from dtypesweep.spec.master import Master
from dtypesweep.spec.tensors import kind_of, layer_of

Rounded = Callable[[str, Storage], Encoded]

_FLOAT16 = Storage.of("float16")
# With its largest weight below this, most of a matrix would be subnormal.
_LEAST_FOR_FLOAT16 = 2.0**-10


def fallbacks_of(asked: Mapping[str, Storage], used: Mapping[str, Storage]) -> dict[str, str]:
    """Maps each kind of tensor whose rows its dtype's blocks don't divide, to its dtypes."""
    found: dict[str, dict[str, None]] = {}
    for name, storage in used.items():
        if storage.dtype.name != asked[name].dtype.name:
            found.setdefault(kind_of(name), {})[storage.dtype.name] = None
    return {kind: "/".join(dtypes) for kind, dtypes in found.items()}


class StoredModel:
    """Every swept matrix has a storage. Another tensor that has one is rounded, then widened.

    `rounded` gives the matrices of `--fit gptq`, which must be rounded before they can be mounted.
    `activations` names the matrices whose inputs are rounded. The others take float32.
    """

    def __init__(
        self,
        master: Master,
        storages: Mapping[str, Storage],
        rounded: Rounded | None = None,
        activations: Mapping[str, ActivationFormat] | None = None,
    ) -> None:
        self.master, self._asked, self._rounded = master, storages, rounded
        self.activations = activations or {}
        self.storages = {k: storages[k].for_columns(master.tensors[k].shape[1]) for k in storages}

    def with_rounded(self, rounded: Rounded) -> "StoredModel":
        return StoredModel(self.master, self._asked, rounded, self.activations)

    def with_activations(self, activations: Mapping[str, ActivationFormat]) -> "StoredModel":
        return StoredModel(self.master, self._asked, self._rounded, activations)

    @property
    def fallbacks(self) -> dict[str, str]:
        return fallbacks_of(self._asked, self.storages)

    @property
    def needing_calibration(self) -> dict[str, Storage]:
        calibrated = (name for name, storage in self.storages.items() if storage.fit == "gptq")
        return {name: self.storages[name] for name in calibrated if self.master.spec(name).swept}

    def matrix(self, name: str) -> StoredMatrix:
        tensor, storage = self.master.tensors[name], self.storages[name]
        if storage.fit != "gptq" or not self.master.spec(name).swept:
            return StoredMatrix(tensor, storage)
        assert self._rounded, "a Calibrator must round this model first"
        return StoredMatrix(tensor, storage, self._rounded(name, storage))

    @classmethod
    def unrounded(cls, master: Master) -> "StoredModel":
        return cls(master, dict.fromkeys(master.matrices, MASTER))

    @classmethod
    def nearly_unrounded(cls, master: Master) -> "StoredModel":
        """Has float16 wherever that holds a matrix, since matrix cores take it much faster."""

        def storage(name: str) -> Storage:
            largest = max(map(abs, master.tensors[name].extremes))
            return _FLOAT16 if _LEAST_FOR_FLOAT16 <= largest <= _FLOAT16.limit else MASTER

        return cls(master, {name: storage(name) for name in master.matrices})

    def tensor_bytes(self, name: str) -> int:
        tensor, storage = self.master.tensors[name], self.storages.get(name)
        return storage.nbytes(*tensor.shape) if storage else 4 * tensor.size

    @cached_property
    def weight_bytes(self) -> int:
        return sum(map(self.tensor_bytes, self.master.matrices))

    @property
    def model_bytes(self) -> int:
        others = self.master.tensors.keys() - self.master.matrices
        return self.weight_bytes + sum(map(self.tensor_bytes, others))

    @property
    def bits_per_weight(self) -> float:
        weights = sum(self.master.tensors[name].size for name in self.master.matrices)
        return 8 * self.weight_bytes / weights

    def values(self, name: str) -> Array:
        """Gives a whole tensor as it decodes, by the host's encoder."""
        tensor, storage = self.master.tensors[name], self.storages.get(name)
        if storage is None:
            return tensor.read()
        return Encoder(tensor, storage).rounded(slice(0, tensor.shape[0]))

    def shapes(self, tokens: int) -> list[Shape]:
        """Lists what a forward pass of this many tokens will ask of its matrices."""
        shapes: list[Shape] = ["round_activations"] if self.activations else []
        shapes += ["make_weights"] * any(t.origin for t in self.master.tensors.values())
        embedding, experts = self.master.architecture.embedding, self.master.architecture.experts
        for name in self.master.matrices:
            storage = self.storages[name]
            shapes.append(EncodeShape(storage))
            if name == embedding:
                shapes.append(EmbedShape(storage))
            shape = LinearShape(storage, tokens, *self.master.tensors[name].shape)
            if self.master.spec(name).expert is not None:
                block = experts[layer_of(name) or 0]
                shape = replace(shape, tokens=tokens * block.routing.chosen, experts=block.count)
            if name != embedding or name == self.master.head:
                shapes.append(shape)
        return list(dict.fromkeys(shapes))

    def fused_shapes(self, sequences: int) -> list[Shape]:
        """Lists what decoding will ask besides `shapes`."""
        shapes: list[Shape] = []
        tensors = self.master.tensors
        for name in self.master.matrices:
            storage, (rows, columns) = self.storages[name], tensors[name].shape
            if taps := tensors.get(name.removesuffix("in_proj.weight") + "conv1d.weight"):
                shapes.append(LinearShape(storage, sequences, rows, columns, None, taps.shape[1]))
            if a_log := tensors.get(name.removesuffix("dt_proj.weight") + "A_log"):
                shapes.append(LinearAndScanShape(storage, columns, a_log.shape[1]))
        return list(dict.fromkeys(shapes))


def _matches(name: str, pattern: str) -> bool:
    """A pattern may match any run of a name's parts, such as `dt_proj` or `layers.0`."""
    # A kind, as reports show it, matches too; and so does the name of Granite's stack of experts.
    names = name, kind_of(name), re.sub(r"(?<=_moe)\.experts\.\d+", "", name)
    return any(fnmatchcase(f".{alias}.", f"*.{pattern}.*") for alias in names)


def _pairs(overrides: object) -> list[tuple[str, str]]:
    entries = overrides.items() if isinstance(overrides, Mapping) else overrides
    pairs = []
    for entry in entries if isinstance(entries, Iterable) else [entries]:
        match entry:
            case [str() as pattern, str() as dtype]:
                pairs.append((pattern, find_dtype(dtype).name))
            case _:
                raise InputError(f"overrides map patterns to dtypes, and {entry!r} is no such pair")
    return pairs


class Recipe:
    """Everything about how a model is stored, apart from the dtype that is being swept."""

    def __init__(
        self,
        master: Master,
        scale: str | None = None,
        fit: str = "absmax",
        overrides: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    ) -> None:
        self.master, self.fit = master, fit
        self.scale = parse_scale("group:128" if scale is None else scale)
        self.overridden: dict[str, DType] = {}
        self.overrides = _pairs(overrides)
        for pattern, dtype in self.overrides:
            names = [name for name in master.matrices if _matches(name, pattern)]
            if not names:
                kinds = ", ".join(dict.fromkeys(map(kind_of, master.matrices)))
                raise InputError(
                    f"{option('overrides')}: {pattern!r} matches no matrix. There are {kinds}, "
                    "and whole layers such as layers.0; every other tensor is float32 already."
                )
            self.overridden |= dict.fromkeys(names, find_dtype(dtype))

    def storage(self, dtype: DType | str) -> Storage:
        return Storage.of(dtype, self.scale, self.fit)

    def asked(self, dtype: DType | str) -> dict[str, Storage]:
        """Gives each matrix's storage, before any falls back."""
        storages = dict.fromkeys(self.master.matrices, self.storage(dtype))
        return storages | {name: self.storage(other) for name, other in self.overridden.items()}

    def model(self, dtype: DType | str) -> StoredModel:
        return StoredModel(self.master, self.asked(dtype))
