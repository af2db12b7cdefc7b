"""The dtype in which a model keeps its recurrent state, and how the state is rounded to it."""

from dataclasses import dataclass

from dtypesweep.backends.operators import StateRounding
from dtypesweep.formats.registry import DType
from dtypesweep.formats.state import has_neighbours
from dtypesweep.formats.storage import Storage
from dtypesweep.spec import seeded
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.blocks import Recurrent


@dataclass(frozen=True)
class StateFormat:
    dtype: DType
    # The seed of stochastic rounding. None is rounding to nearest.
    seed: int | None = None

    @property
    def storage(self) -> Storage:
        return Storage.of(self.dtype, "channel")

    def nbytes(self, architecture: Architecture) -> int:
        """Counts one sequence's states with their scales, but not the convolution's inputs."""
        return sum(self.storage.nbytes(b.inner, b.states) for b in architecture.blocks(Recurrent))

    def rounding(self, layer: int, first_token: int) -> StateRounding:
        if self.seed is None or not has_neighbours(self.dtype.element):
            return StateRounding(self.storage)
        key = int(seeded.words(self.seed, "state", layer, layer + 1)[0])
        return StateRounding(self.storage, key, first_token)
