"""A model's weights on a backend: all at once, or a block at a time."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Matrix, Tensor
from dtypesweep.formats.digest import MatrixHash, weights_digest
from dtypesweep.formats.stored_matrix import StoredMatrix
from dtypesweep.models.stored import StoredModel
from dtypesweep.spec.architecture import is_swept


@dataclass(frozen=True)
class MountedBlock:
    """Weights on a backend, by name. The swept ones are matrices, and the rest are tensors."""

    matrices: dict[str, Matrix] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.matrices or name in self.tensors

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            self.matrices.pop(name, None)
            self.tensors.pop(name, None)


class MountedWeights:
    def __init__(self, backend: Backend, model: StoredModel, hashing: bool = False) -> None:
        self.backend, self.model = backend, model
        self._hashing = hashing
        self._hashes: dict[str, MatrixHash] = {}
        # What is on the backend now, by full name.
        self.present = MountedBlock()
        self._origins: dict[str, StoredMatrix] = {}

    def _mount(self, name: str) -> None:
        if not is_swept(name):
            values = self.model.values(name)
            # The scan takes a row for each head, but Mamba-2 stores A_log as a vector.
            by_head = name.endswith("A_log") and self.model.master.architecture.heads
            self.present.tensors[name] = self.backend.upload(values.T if by_head else values)
            return
        stored = self.model.matrix(name)
        matrix = self.backend.mount(stored)
        if self._hashing and name not in self._hashes:
            self._hashes[name] = self.backend.hash_matrix(matrix)
        self.present.matrices[name], self._origins[name] = matrix, stored

    def mount_all(self) -> "MountedWeights":
        """The weights stay for as long as the backend's present scope lasts."""
        for name in self.model.master.tensors:
            self._mount(name)
        return self

    @contextmanager
    def block(self, names: Mapping[str, str]) -> Iterator[MountedBlock]:
        """Opens a scope with these weights mounted. `names` maps short names to full ones."""
        absent = [name for name in names.values() if name not in self.present]
        block = MountedBlock()
        with self.backend.scope():
            try:
                for name in absent:
                    self._mount(name)
                for short, name in names.items():
                    if is_swept(name):
                        block.matrices[short] = self.present.matrices[name]
                    else:
                        block.tensors[short] = self.present.tensors[name]
                yield block
            finally:
                # The caller's variable outlives the block, and must not keep the weights alive.
                block.discard(names)
                self.present.discard(absent)
                for name in absent:
                    self._origins.pop(name, None)

    def origin(self, matrix: Matrix) -> StoredMatrix:
        name = next(name for name, mounted in self.present.matrices.items() if mounted is matrix)
        return self._origins[name]

    def digest(self) -> str:
        """Needs `hashing`, and every matrix to have been mounted."""
        return weights_digest(self._hashes[name] for name in self.model.master.matrices)
