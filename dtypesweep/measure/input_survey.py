"""Runs a model, and finds what each rounding of activations would do to each matrix's inputs."""

import copy
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Attend, Operators, Tensor
from dtypesweep.formats.activations import LARGEST_FLOAT16, ActivationFormat
from dtypesweep.models.input_tap import InputTap
from dtypesweep.models.language import Chunk, LanguageModel, Schedule, Watcher, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import StoredModel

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


def squared_errors(
    backend: Backend, x: Tensor, rounding: ActivationFormat, factor: float = 1
) -> Array:
    with backend.scope():
        if factor != 1:
            backend.scale_add(x, factor, None, x := backend.empty(*x.shape))
        backend.round_activations(x, rounding, rounded := backend.empty(*x.shape))
        squares: Array = backend.calibration.column_sums(x, rounded)[0]
    return squares


class SurveyedInputs:
    """One matrix's inputs: the squares of each column, and of its errors in each format."""

    def __init__(self, name: str, columns: int, formats: Collection[ActivationFormat]) -> None:
        self._name, self._tokens, self.largest = name, 0, 0.0
        self.squares = np.zeros(columns)
        self.errors = {rounding: np.zeros(columns) for rounding in formats}
        self.overflowing: set[ActivationFormat] = set()
        # These would overflow within the headroom.
        self.nearly_overflowing: set[ActivationFormat] = set()

    def add(self, backend: Backend, x: Tensor) -> None:
        squares, peaks = backend.calibration.column_sums(x, None)
        if not np.isfinite(squares).all():
            return  # the fault lies before this matrix
        self.largest = max(self.largest, largest := float(peaks.max()))
        if largest > _SAFE_INPUT:
            for rounding, factor in itertools.product(self.errors, (1, HEADROOM)):
                if not np.isfinite(squared_errors(backend, x, rounding, factor)).all():
                    (self.overflowing if factor == 1 else self.nearly_overflowing).add(rounding)
        if self._tokens < _ERROR_TOKENS:
            self._tokens += x.shape[0]
            self.squares += squares
            for rounding, total in self.errors.items():
                total += squared_errors(backend, x, rounding)

    def named(self, name: str) -> Self:
        """Gives the same findings, for another matrix that takes these inputs."""
        twin = copy.copy(self)
        twin._name = name
        return twin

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
        sums = self._backend.calibration.column_sums
        peaks = (float(sums(new, None)[1].max()) for new in (attend.k, attend.v))
        self._survey.cached[self._layer] = max(self._survey.cached.get(self._layer, 0), *peaks)
        self._backend.attention(attend, out)

    def add(self, name: str, x: Tensor) -> None:
        if name in self._survey.inputs:
            self._survey.inputs[name].add(self._backend, x)


def survey_inputs(
    backend: Backend,
    model: StoredModel,
    tokens: Array,
    formats: Mapping[str, Collection[ActivationFormat]],
) -> Survey:
    """`formats` has the formats to try for each matrix. One with no inputs comes back as zeros."""
    master, weights = model.master, MountedWeights(backend, model)
    backend.expect(["column_sums", "round_activations"])
    shared: dict[str, set[ActivationFormat]] = {}
    for name in formats:
        shared.setdefault(master.first_to_take(name), set()).update(formats[name])
    surveyed = {k: SurveyedInputs(k, master.tensors[k].shape[1], shared[k]) for k in shared}
    surveyor = _Surveyor(weights, survey := Survey(surveyed))
    schedule = Schedule.of(backend, master.architecture, len(tokens), tokens.shape[1], None)
    with closing(hidden_passes(LanguageModel(weights, surveyor), schedule, tokens)) as passes:
        for one_pass, hidden in passes:
            for chunk in one_pass.chunks:
                surveyor.add(master.head, hidden[one_pass.rows(chunk), :])
    return replace(survey, inputs={k: surveyed[master.first_to_take(k)].named(k) for k in formats})
