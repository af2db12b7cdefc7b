"""What `quantize` and the sweep ask of a runtime. Whatever it cannot do raises InputError."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.formats.activations import ActivationFormat
from dtypesweep.formats.codec import Encoded
from dtypesweep.formats.registry import DType
from dtypesweep.formats.storage import Storage
from dtypesweep.spec.master import Master, MasterTensor

if TYPE_CHECKING:
    from dtypesweep.checkpoints.model_card import ModelCard

# Where a run that saves into a folder keeps its work.
WORK_FOLDER = ".dtypesweep-work"
# Matrices that must have one dtype, such as a stack of experts.
Group = tuple[str, ...]
Storages = Mapping[str, Storage]
# Gives matrices as they were rounded, or if they are not the master's, rounded to nearest.
Encode = Callable[[list[MasterTensor], Storage], list[Encoded]]


@dataclass(frozen=True, kw_only=True)
class WriterSource:
    master: Master
    # A preset has none.
    tokenizer: Tokenizer | None
    card: "ModelCard"
    # Whether to write a draft (MTP) layer, if the checkpoint has one.
    mtp: bool
    activations: str
    scale: str | None


@dataclass(frozen=True, kw_only=True)
class Support:
    """Whether one program loads a file. The note says why not, or what to know if it does."""

    program: str
    loads: bool
    note: str | None = None
    command: list[str] | None = None


def safe_stem(name: str) -> str:
    """A card's text must not lead out of the folder, nor look like an option."""
    return re.sub(r"[^\w.-]+", "-", name)[:60].strip(".-") or "model"


class Writer(ABC):
    """The file or folder that a master makes, whatever its matrices' storages."""

    # The master as the runtime can hold it, which is what is rounded and written.
    master: Master
    groups: Collection[Group]
    # The matrices that a budget in bits a weight counts. The others are among the fixed bytes.
    budgeted: list[str]
    # The largest key or value that its cache for attention holds.
    largest_cached: float

    @abstractmethod
    def candidates(
        self, group: Group, dtype: DType | None, fit: str, pinned: bool
    ) -> list[Storage]:
        """Gives the dtype's storage, or what it falls back to; or with none, those of a mix."""

    @abstractmethod
    def with_master(self, master: Master) -> Self:
        """Gives the writer of its master with other values, which compute the same."""

    def as_written(self, name: str, values: Array) -> Array:
        """Gives what the file would make of these values, for a tensor that is not swept."""
        return values

    @staticmethod
    def decoding_time(storage: Storage) -> float:
        """Gives the runtime's time for a weight in this storage, in any unit, where it is known."""
        return 1.0

    def require_usable(  # noqa: B027
        self, candidates: Mapping[Group, list[Storage]], dtype: str | None
    ) -> None:
        """Refuses candidates from which no file that serves its purpose can be made."""

    @abstractmethod
    def input_format(self, storage: Storage) -> ActivationFormat | None:
        """Says how the inputs of a matrix in this storage are rounded. None is not at all."""

    @property
    @abstractmethod
    def fixed_bytes(self) -> int:
        """Counts the bytes of all but the matrices, or a few more."""

    @property
    def weights(self) -> int:
        """Counts those whose bytes are the groups'."""
        return sum(self.master.tensors[name].size for name in self.budgeted)

    def matrix_bytes(self, name: str, storage: Storage) -> int:
        return storage.nbytes(*self.master.tensors[name].shape)

    def bits_per_weight(self, storages: Storages) -> float:
        size = sum(self.matrix_bytes(name, storages[name]) for name in self.budgeted)
        return 8 * size / sum(self.master.tensors[name].size for name in self.budgeted)

    @abstractmethod
    def group_bytes(self, group: Group, storage: Storage) -> int: ...

    @abstractmethod
    def draft_bytes(self, storages: Storages) -> int: ...

    @abstractmethod
    def write(self, path: Path, storages: Storages, encode: Encode) -> list[Path]:
        """Gives what it wrote: `path`, or parts that are named after it and lie beside it."""

    @abstractmethod
    def file_name(self, storages: Storages, bits_per_weight: str) -> str:
        """Gives the name that the runtime's users would expect."""

    @abstractmethod
    def run_command(self, path: Path, storages: Storages) -> list[str]: ...

    def support(self, path: Path, storages: Storages) -> list[Support]:
        """Says where it loads, if more than one program reads such files."""
        return []

    def size(self, storages: Storages) -> int:
        return self.fixed_bytes + sum(self.group_bytes(g, storages[g[0]]) for g in self.groups)


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    path: Path
    # The file's weights in float32, with the maths that the runtime gives them.
    decoded: Master
    # How the runtime rounds each matrix's inputs.
    activations: dict[str, ActivationFormat]
    # What `--activations` calls that.
    rounding: str
    # A matrix whose inputs the runtime rounds in some way that is not computed here.
    uncomputed: str | None = None
    # Of all its parts.
    file_bytes: int
    tensor_bytes: dict[str, int]


class Runtime(ABC):
    name: str
    hub_tag: str
    saves_folder = False

    @abstractmethod
    def require_dtype(self, dtype: DType) -> None: ...

    @abstractmethod
    def activations_for(self, asked: str | None, dtype: str | None, pinned: Collection[str]) -> str:
        """Gives `quantize`'s `--activations`. `pinned` names the dtypes of `--set`."""

    @abstractmethod
    def input_formats(
        self, activations: str, master: Master, storages: Storages
    ) -> dict[str, ActivationFormat] | None:
        """Says how it would round a swept model's inputs. None is for one that it has no way to."""

    @abstractmethod
    def require_destination(self, path: Path) -> None:
        """Refuses a misleading name, and to replace anything but one of its own files."""

    @abstractmethod
    def writer(self, source: WriterSource) -> Writer: ...

    @abstractmethod
    def publish(self, drafts: list[Path], path: Path) -> list[Path]:
        """Puts what its writer wrote in place, if `path` may still be replaced. Gives the parts."""

    @abstractmethod
    def read_back(self, path: Path, master: Master) -> SavedModel:
        """Reads a file that its writer has just made."""

    @abstractmethod
    def read(self, name: str, master: Master, tokenizer: Tokenizer | None) -> SavedModel:
        """Reads anyone's file, which must hold a rounding of this master."""
