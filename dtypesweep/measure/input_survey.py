"""Runs a model, and finds what each rounding of activations would do to each matrix's inputs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Attend, Operators, Tensor
from dtypesweep.formats.activations import LARGEST_FLOAT16, ActivationFormat, round_activations
from dtypesweep.models.input_tap import InputTap
from dtypesweep.models.language import Chunk, LanguageModel, Schedule, Watcher, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import row_blocks, thread_map

# Other text may have inputs this many times larger.
HEADROOM = 2
# Below this, not even a sum of 32 inputs nears the largest float16.
_SAFE_INPUT = LARGEST_FLOAT16 / 32 / HEADROOM
# Errors are summed over about this many tokens, and overflows are sought in all.
_ERROR_TOKENS = 2048
# 32 inputs in 8 bits lose at most 5e-4 of their squares. More means that their scale underflowed.
_UNDERFLOW_SHARE = 2e-3


@dataclass(frozen=True)
class InputErrors:
    """Squares, summed over tokens: of inputs [columns], and of errors [formats, columns]."""

    squares: Array
    errors: Array


class SurveyedInputs:
    """One matrix's inputs: the squares of each column, and of its errors in each format."""

    def __init__(self, name: str, columns: int, formats: Collection[ActivationFormat]) -> None:
        self._name, self._tokens, self.largest = name, 0, 0.0
        self.squares = np.zeros(columns)
        self.errors = {rounding: np.zeros(columns) for rounding in formats}
        self.overflowing: set[ActivationFormat] = set()
        # These would overflow within the headroom.
        self.nearly_overflowing: set[ActivationFormat] = set()

    def add(self, x: Array) -> None:
        if not np.isfinite(largest := float(np.abs(x).max())):
            return  # the fault lies before this matrix
        self.largest = max(self.largest, largest)
        for rounding in self.errors if largest > _SAFE_INPUT else ():
            for factor, found in (1, self.overflowing), (HEADROOM, self.nearly_overflowing):
                if not np.isfinite(round_activations(factor * x, rounding)).all():
                    found.add(rounding)
        if self._tokens < _ERROR_TOKENS:
            self._tokens += len(x)
            sums = np.sum(thread_map(lambda rows: self._sums(x[rows]), row_blocks(*x.shape)), 0)
            for total, addition in zip([self.squares, *self.errors.values()], sums, strict=True):
                total += addition

    def _sums(self, x: Array) -> list[Array]:
        gaps = (round_activations(x, rounding) - x for rounding in self.errors)
        return [np.square(values, dtype=np.float64).sum(0) for values in (x, *gaps)]

    def error_table(self, formats: Sequence[ActivationFormat | None]) -> InputErrors:
        """None stands for float32, which has no error."""
        exact = np.zeros_like(self.squares)
        errors = [self.errors[rounding] if rounding else exact for rounding in formats]
        return InputErrors(self.squares, np.array(errors))

    def fault(self, rounding: ActivationFormat | None) -> str | None:
        """Says how the inputs lie outside the format's range, if they do."""
        if rounding is None or not rounding.has_float16_range:
            return None
        underflows = self.errors[rounding].sum() > _UNDERFLOW_SHARE * self.squares.sum()
        if not (underflows or rounding in self.overflowing):
            return None
        inputs = f"the inputs of {self._name}, of up to {self.largest:.3g},"
        verb = "overflow" if rounding in self.overflowing else "underflow"
        return f"{inputs} {verb} float16 as they are rounded to {rounding.name}"


@dataclass(frozen=True)
class Survey:
    inputs: dict[str, SurveyedInputs]
    # For each layer with attention, the largest of its keys and values.
    cached: dict[int, float] = field(default_factory=dict)


class _Surveyor(Watcher, InputTap):
    def __init__(self, weights: MountedWeights, survey: Survey) -> None:
        Watcher.__init__(self, weights.backend)
        InputTap.__init__(self, weights)
        self._survey, self._layer = survey, 0

    @contextmanager
    def layer(self, index: int, chunk: Chunk, x: Tensor) -> Iterator[Operators]:
        self._layer = index
        yield self.operators

    def attention(self, attend: Attend[Tensor], out: Tensor) -> None:
        peaks = (float(np.abs(self._backend.read(new)).max()) for new in (attend.k, attend.v))
        self._survey.cached[self._layer] = max(self._survey.cached.get(self._layer, 0), *peaks)
        self._backend.attention(attend, out)

    def add(self, name: str, x: Tensor) -> None:
        if name in self._survey.inputs:
            self._survey.inputs[name].add(self._backend.read(x))


def survey_inputs(
    backend: Backend,
    model: StoredModel,
    tokens: Array,
    formats: Mapping[str, Collection[ActivationFormat]],
) -> Survey:
    """`formats` has the formats to try for each matrix. One with no inputs comes back as zeros."""
    master, weights = model.master, MountedWeights(backend, model)
    surveyed = {k: SurveyedInputs(k, master.tensors[k].shape[1], formats[k]) for k in formats}
    surveyor = _Surveyor(weights, survey := Survey(surveyed))
    schedule = Schedule.of(backend, master.architecture, len(tokens), tokens.shape[1], None)
    with closing(hidden_passes(LanguageModel(weights, surveyor), schedule, tokens)) as passes:
        for one_pass, hidden in passes:
            for chunk in one_pass.chunks:
                surveyor.add(master.head, hidden[one_pass.rows(chunk), :])
    return survey
