"""A model's weights on a backend: all at once, or a block at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dtypesweep.arrays import Array
from dtypesweep.backends.base import AnyBackend
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.formats.digest import MatrixHash, weights_digest
from dtypesweep.formats.storage import Storage
from dtypesweep.models.model import StoredModel
from dtypesweep.weights.architecture import is_swept

Block = Mapping[str, Any]


class MountedWeights:
    def __init__(self, backend: AnyBackend, model: StoredModel, hashing: bool = False) -> None:
        self.backend, self.model = backend, model
        self._hashing = hashing
        self._hashes: dict[str, MatrixHash] = {}
        self._mounted: dict[str, Any] = {}

    def _unswept_values(self, name: str) -> Array:
        values = self.model.values(name)
        # The scan takes a row for each head, but Mamba-2 stores A_log as a vector.
        by_head = name.endswith("A_log") and self.model.master.architecture.heads
        return values.T if by_head else values

    def unswept(self) -> dict[str, Any]:
        """Those that are mounted now."""
        return {name: tensor for name, tensor in self._mounted.items() if not is_swept(name)}

    def _mount(self, name: str) -> Any:
        if not is_swept(name):
            return self.backend.upload(self._unswept_values(name))
        matrix = self.backend.pack(self.model.master.tensors[name], self.model.storages[name])
        if self._hashing and name not in self._hashes:
            self._hashes[name] = self.backend.hash_matrix(matrix)
        return matrix

    def mount_all(self) -> "MountedWeights":
        """For as long as the backend's present scope lasts."""
        self._mounted = {name: self._mount(name) for name in self.model.master.tensors}
        return self

    @contextmanager
    def block(self, names: Mapping[str, str]) -> Iterator[Block]:
        """Opens a scope, with these tensors mounted under their short names."""
        absent = [name for name in names.values() if name not in self._mounted]
        block: dict[str, Any] = {}
        with self.backend.scope():
            try:
                self._mounted |= {name: self._mount(name) for name in absent}
                block |= {short: self._mounted[name] for short, name in names.items()}
                yield block
            finally:
                # The caller's variable outlives the block, and must not keep the weights alive.
                block.clear()
                for name in absent:
                    self._mounted.pop(name, None)

    def origin(self, matrix: object) -> tuple[MatrixSource, Storage]:
        name = next(name for name, mounted in self._mounted.items() if mounted is matrix)
        return self.model.master.tensors[name], self.model.storages[name]

    def digest(self) -> str:
        """Once every matrix has been mounted, with `hashing`."""
        return weights_digest(self._hashes[name] for name in self.model.master.matrices)
