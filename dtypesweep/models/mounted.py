"""A model's weights on a backend: all at once, or a few at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import ExpertStack, Matrix, Operators, Tensor
from dtypesweep.formats.digest import MatrixHash, weights_digest
from dtypesweep.formats.stored_matrix import StoredMatrix
from dtypesweep.models.stored import StoredModel

# A stack, and the name of one of its matrices.
NamedStack = tuple[str, ExpertStack[Tensor, Matrix]]


class MountedWeights:
    def __init__(self, backend: Backend, model: StoredModel, hashing: bool = False) -> None:
        self.backend, self.model = backend, model
        self._hashing = hashing
        self._hashes: dict[str, MatrixHash] = {}
        # What is on the backend now, by full name: the swept matrices, and the rest.
        self.matrices: dict[str, Matrix] = {}
        self.tensors: dict[str, Tensor] = {}
        # For a layer whose experts are all mounted: a stack for each way that a matrix of theirs
        # is stored, by its name with `*` for the expert.
        self.stacks: dict[str, list[NamedStack]] = {}
        self._origins: dict[int, StoredMatrix] = {}

    def _mount(self, name: str) -> None:
        if not (spec := self.model.master.spec(name)).swept:
            values = np.tile(self.model.values(name), spec.heads)
            # The scan takes a row for each head, but Mamba-2 stores A_log as a vector.
            by_head = spec.role == "a_log" and len(spec.shape) == 1
            self.tensors[name] = self.backend.upload(values.T if by_head else values)
            return
        stored = self.model.matrix(name)
        matrix = self.backend.mount(stored)
        if self._hashing and name not in self._hashes:
            self._hashes[name] = self.backend.hash_matrix(matrix)
        self.matrices[name], self._origins[id(matrix)] = matrix, stored

    def _announce(self, names: Iterable[str]) -> None:
        master, storages = self.model.master, self.model.storages
        absent = (name for name in names if master.spec(name).swept and name not in self.matrices)
        self.backend.announce(master.tensors[k] for k in absent if storages[k].fit != "gptq")

    def _stacks(self, names: list[str]) -> Iterator[NamedStack]:
        """`names` has the same matrix of each expert."""
        ways = [(self.model.storages[name], self.model.activations.get(name)) for name in names]
        biases = [self.tensors.get(name.removesuffix("weight") + "bias") for name in names]
        for way, example in dict(zip(ways, names, strict=True)).items():
            alike = zip(names, ways, strict=True)
            matrices = [self.matrices[name] if own == way else None for name, own in alike]
            yield example, self.backend.stack(matrices, biases)

    def _stacks_of_layer(self, index: int) -> dict[str, list[NamedStack]]:
        stacked = self.model.master.expert_matrices(index)
        return {pattern: [*self._stacks(names)] for pattern, names in stacked.items()}

    def mount_all(self) -> "MountedWeights":
        """The weights stay for as long as the backend's present scope lasts."""
        self._announce(self.model.master.tensors)
        for name in self.model.master.tensors:
            self._mount(name)
        for index in range(self.model.master.architecture.depth):
            self.stacks |= self._stacks_of_layer(index)
        return self

    @contextmanager
    def holding(self, names: Iterable[str]) -> Iterator[None]:
        """Opens a scope in which these weights are mounted."""
        absent = [name for name in names if name not in self.matrices and name not in self.tensors]
        with self.backend.scope():
            try:
                for name in absent:
                    self._mount(name)
                yield
            finally:
                for name in absent:
                    self.tensors.pop(name, None)
                    self._origins.pop(id(self.matrices.pop(name, None)), None)

    @contextmanager
    def borrowing(self, other: "MountedWeights") -> Iterator[None]:
        """Uses each matrix that another model of this master has mounted, and stores alike."""
        ours, theirs = self.model.storages, other.model.storages
        alike = [name for name in other.matrices if ours[name] == theirs[name]]
        for name in alike:
            self.matrices[name] = matrix = other.matrices[name]
            self._origins[id(matrix)] = other.origin(matrix)
        try:
            yield
        finally:
            for name in alike:
                del self._origins[id(self.matrices.pop(name))]

    @contextmanager
    def holding_layer(self, index: int, stacked: bool = True) -> Iterator[None]:
        """Experts are left to be mounted as tokens need them, unless `stacked` and they fit."""
        if self.stacks:
            # Everything is mounted already, and decoding comes here for each layer of each token.
            with self.backend.scope():
                yield
            return
        master = self.model.master
        names = master.layer(index).values()
        of_experts = {name for name in names if master.spec(name).expert is not None}
        size = sum(map(self.model.tensor_bytes, of_experts))
        fit = stacked and size <= self.backend.expert_bytes
        at_once = [name for name in names if fit or name not in of_experts]
        self._announce(dict.fromkeys([*at_once, *names]))
        with self.holding(at_once):
            try:
                self.stacks = self._stacks_of_layer(index) if fit else {}
                yield
            finally:
                self.stacks = {}

    def rounded_inputs(self, ops: Operators, x: Tensor, name: str) -> Tensor:
        """Gives `x` as the matrix of this name takes it."""
        if (rounding := self.model.activations.get(name)) is None:
            return x
        ops.round_activations(x, rounding, rounded := ops.empty(*x.shape))
        return rounded

    def origin(self, matrix: Matrix) -> StoredMatrix:
        return self._origins[id(matrix)]

    def digest(self) -> str:
        """Needs `hashing`. An expert that no token used is mounted now, since it counts too."""
        names = self.model.master.matrices
        for name in (name for name in names if name not in self._hashes):
            with self.backend.scope():
                matrix = self.backend.mount(self.model.matrix(name))
                self._hashes[name] = self.backend.hash_matrix(matrix)
        return weights_digest(self._hashes[name] for name in names)
