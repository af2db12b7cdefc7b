"""What a backend offers besides the operators: memory, weights, replay and timing."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NotRequired, Self, TypedDict, cast

from dtypesweep.arrays import Array
from dtypesweep.backends.calibration import GenericCalibrationOperators
from dtypesweep.backends.operators import ExpertStack, GenericOperators, M, Matrix, T, Tensor
from dtypesweep.backends.shapes import Shape
from dtypesweep.errors import BackendError
from dtypesweep.formats.codec import Encoded, MatrixSource, scales_of
from dtypesweep.formats.digest import MatrixHash
from dtypesweep.formats.scalings import Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.formats.stored_matrix import StoredMatrix

Work = Callable[[], object]


class DeviceFacts(TypedDict):
    """A device as reports describe it."""

    name: str
    target: str
    # Only a CPU has this.
    cores: NotRequired[int]
    # Only a GPU has these.
    index: NotRequired[int]
    wave: NotRequired[int]
    integrated: NotRequired[bool]
    memory_bytes: NotRequired[int]


@dataclass(frozen=True)
class Identity:
    backend: str
    device: DeviceFacts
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


@dataclass(frozen=True)
class HostTimed(Recording):
    """Work that is simply asked for again, and timed by the host's clock."""

    work: Work

    def replay(self) -> None:
        self.work()

    def seconds(self) -> float:
        start = time.perf_counter()
        self.work()
        return time.perf_counter() - start


class GenericBackend(GenericOperators[T, M]):
    identity: Identity
    calibration: GenericCalibrationOperators[T]
    # The sets of kernels that this device can run.
    kernel_sets: tuple[str, ...] = ("portable",)
    # How much to do at once: tokens through a layer, and logits.
    chunk_tokens: int
    logit_elements: int
    # Reading this much leaves nothing else in the caches.
    flush_bytes: int
    # False where `pack` is the host's encoder, which then has nothing to be compared with.
    has_own_encoder = True
    # Whether it draws a large preset's weights for itself, and reorders and scales any.
    makes_weights = False
    # Whether `record` captures a graph, which can be updated.
    has_graphs = True
    # Whether its own products run on BLAS's threads.
    needs_blas = False
    # The most that a model may take, if all its layers must be mounted at once.
    model_bytes: float = math.inf
    # What may be held for long beside the weights, such as states or Hessians; and what GPTQ may
    # work in, for a batch of matrices.
    spare_bytes = 1 << 30
    rounding_bytes = 1 << 28
    # A layer's experts are mounted together up to this size, and beyond it one at a time.
    expert_bytes = 0
    # They then take only as many tokens at once as keep their activations within this.
    expert_activation_bytes = 1 << 26
    # Set if its matrix kernels need a self-test: text that changes whenever the verdict might.
    self_test_key: str | None = None

    @property
    def kernels(self) -> str:
        """Names the set of kernels in use."""
        return "portable"

    def with_kernels(self, kernels: str) -> "Backend":
        """Gives the same device, with another of `kernel_sets` or with FASTEST."""
        return cast(Backend, self)

    def with_coarse_linears(self) -> "Backend":
        """Gives the same device, whose linears may round both operands to 11 bits, for speed."""
        return cast(Backend, self)

    def suited_to(self, work: float) -> "Backend":
        """Gives the same device, with the kernels that suit so many multiply-adds."""
        return cast(Backend, self)

    @abstractmethod
    def copy(self, source: T, out: T) -> None: ...

    @abstractmethod
    def pack(self, source: MatrixSource, storage: Storage, importance: Array | None = None) -> M:
        """Encodes master weights. `importance` weighs each column's errors in a search."""

    @abstractmethod
    def unload(self, matrix: M) -> Encoded:
        """Gives the matrix as the host stores it."""

    def encode(
        self, source: MatrixSource, storage: Storage, importance: Array | None = None
    ) -> Encoded:
        with self.scope():
            return self.unload(self.pack(source, storage, importance))

    def fit_scales(self, source: MatrixSource, storage: Storage, importance: Array) -> Scales:
        return scales_of(self.encode(source, storage, importance), slice(None))

    @abstractmethod
    def load(self, encoded: Encoded) -> M: ...

    def mount(self, matrix: StoredMatrix) -> M:
        if matrix.rounded is None:
            return self.pack(matrix.master, matrix.storage)
        return self.load(matrix.rounded)

    def stack(self, matrices: Sequence[M | None], biases: Sequence[T | None]) -> ExpertStack[T, M]:
        """The matrices have one shape and one storage."""
        return ExpertStack(matrices, biases)

    @abstractmethod
    def hash_matrix(self, matrix: M) -> MatrixHash: ...

    @abstractmethod
    def record(self, work: Work) -> Recording:
        """May run `work` once, beforehand. The work must not read results back."""

    @abstractmethod
    def reader(self, size: int) -> Work:
        """Makes work that only reads a new buffer of `size` bytes, a multiple of 16 KiB."""

    def expect(self, shapes: Iterable[Shape]) -> None:
        """Starts compiling. What is not announced here compiles when it is first needed."""

    def announce(self, sources: Iterable[MatrixSource]) -> None:
        """Says what may be packed next, in order, so that several can be read at once."""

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


Backend = GenericBackend[Tensor, Matrix]
