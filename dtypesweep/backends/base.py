"""What a backend offers besides the operators: memory, weights, replay and timing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self

from dtypesweep.arrays import Array
from dtypesweep.backends.operators import M, Operators, Rotary, T
from dtypesweep.errors import BackendError
from dtypesweep.formats.codec import Encoded, MatrixSource
from dtypesweep.formats.digest import MatrixHash
from dtypesweep.formats.storage import Storage

Work = Callable[[], object]


@dataclass(frozen=True)
class Product:
    """A linear that is about to be run, or with no tokens, an embedding."""

    storage: Storage
    tokens: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Identity:
    backend: str
    device: dict[str, Any]
    versions: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    # A warning only for work that is recorded and replayed.
    graph_warning: str | None = None
    # How many GPUs this vendor has here.
    gpus: int = 0


class Recording(ABC):
    """Work that can be run again without the code that first asked for it."""

    @abstractmethod
    def replay(self) -> None: ...

    @abstractmethod
    def seconds(self) -> float:
        """Replays once, timed by the device. Zero where the device keeps no time."""


class Backend(Operators[T, M]):
    identity: Identity
    # The families of linear kernels that this device can run, and the one in use.
    kernel_choices: tuple[str, ...] = ("portable",)
    kernels = "portable"
    # How much to do at once: tokens through a layer, and logits.
    piece_tokens: int
    logit_elements: int
    # Reading this much leaves nothing else in the caches.
    flush_bytes: int
    # False where `pack` is the host's encoder, which then has nothing to be compared with.
    has_own_encoder = True

    @abstractmethod
    def scope(self) -> AbstractContextManager[object]:
        """Frees, as it ends, every tensor, matrix and recording made within it."""

    @abstractmethod
    def upload(self, array: Array) -> T:
        """From float32 or int32. A vector becomes one row."""

    @abstractmethod
    def read(self, tensor: T) -> Array:
        """A copy on the host."""

    @abstractmethod
    def copy(self, source: T, out: T) -> None: ...

    @abstractmethod
    def pack(self, source: MatrixSource, storage: Storage) -> M:
        """Encodes master weights."""

    @abstractmethod
    def load(self, encoded: Encoded) -> M: ...

    @abstractmethod
    def hash_matrix(self, matrix: M) -> MatrixHash: ...

    @abstractmethod
    def rotary(self, x: T, out: T, rotary: Rotary) -> None: ...

    @abstractmethod
    def record(self, work: Work) -> Recording:
        """May run `work` once, beforehand."""

    @abstractmethod
    def reader(self, size: int) -> Work:
        """Work that only reads a new buffer of `size` bytes, a multiple of 16 KiB."""

    def expect(self, products: Iterable[Product]) -> None:
        """A chance to compile ahead."""

    def trim(self) -> None:
        """Gives back memory that is held for reuse."""

    def close(self) -> None:
        """Frees everything."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        # A device that has faulted cannot be closed cleanly, and the fault is the news.
        with suppress(BackendError) if failure else nullcontext():
            self.close()


AnyBackend = Backend[Any, Any]
