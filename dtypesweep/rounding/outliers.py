"""Chooses factors that move outliers out of a matrix's inputs and into its weights.

A channel's factor is a power of its inputs' size over its weights' (SmoothQuant, arXiv 2211.10438).
Compensation already spares a channel that the others predict, so the best power is searched for,
by the errors that rounding both would make in the outputs.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Tensor
from dtypesweep.formats.activations import ActivationFormat
from dtypesweep.formats.codec import ArraySource
from dtypesweep.formats.storage import Storage
from dtypesweep.measure.input_survey import squared_errors
from dtypesweep.rounding.costs import Costs
from dtypesweep.rounding.damage import rounding_cost, sample_rows
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.spec.master import Master
from dtypesweep.spec.rescaling import Junction, junctions, nearest_factors

# Powers of the inputs' whole size, and of the part that compensation leaves.
_POWERS = (0, 0), (0.125, 0), (0.25, 0), (0.5, 0), (0, 0.5)
# A smaller gain is within the error of the samples.
_LEAST_GAIN = 0.02
_SAMPLED_TOKENS, _MOST_SAMPLED_MATRICES = 256, 4
# A channel that calibration never uses, or that has no weights, counts as this share of the median.
_FLOOR = 0.01
# Beyond these, a factor could take a matrix's largest weight out of a float16 scale's range.
_ORDINARY_WEIGHTS = 2.0**-7, 2.0**6


@dataclass(frozen=True)
class Typical:
    """How a matrix is likely to be stored, and its inputs rounded."""

    storage: Storage
    inputs: ActivationFormat | None


def _log_sizes(junction: Junction, squares: Array) -> Array:
    by_channel = np.bincount(junction.channels, squares)
    floor = _FLOOR * (np.median(by_channel) or by_channel.mean() or 1)
    sizes: Array = np.log2(by_channel + floor) / 2
    return sizes


def _best_factors(
    backend: Backend,
    master: Master,
    junction: Junction,
    typical: Typical,
    costs: Costs,
    x: Array,
) -> Array:
    matrices = [master.tensors[name] for name in junction.takers if master.spec(name).swept]
    samples, squares = [], np.zeros(len(junction.channels))
    for matrix in matrices[:: -(-len(matrices) // _MOST_SAMPLED_MATRICES)]:
        with backend.scope():
            whole = backend.calibration.fetch(matrix, slice(0, matrix.shape[0]))
            own = backend.calibration.column_sums(whole, None)[0] / matrix.shape[0]
        samples.append(sample_rows(matrix).read(slice(None)))
        squares += own * len(samples[-1])
    weights = np.vstack(samples)
    importance, cost = costs.importance, costs.compensated
    # The sample's inputs, in the units of the costs.
    to_costs = costs.squares.sum() / (np.square(x, dtype=np.float64).sum() or 1)

    def loss(by_channel: Array) -> float:
        factors = by_channel[junction.channels].astype(np.float32)
        source, weighing = ArraySource(weights * factors), importance / factors**2
        total = rounding_cost(backend, source, typical.storage, weighing, cost / factors**2)
        if typical.inputs:
            with backend.scope():
                errors = squared_errors(backend, backend.upload(x / factors), typical.inputs)
            total += to_costs * errors @ (squares * factors**2)
        return float(total)

    sizes = (_log_sizes(junction, each) for each in (costs.squares, cost))
    ratios = np.array([*sizes]) - _log_sizes(junction, squares)
    tried = [nearest_factors(powers @ ratios) for powers in np.array(_POWERS)]
    losses = np.nan_to_num([*map(loss, tried)], nan=np.inf)
    losses[0] *= 1 - _LEAST_GAIN
    return tried[losses.argmin()]


def _studied(master: Master, typical: Mapping[str, Typical]) -> dict[str, Junction]:
    """Gives each junction by the first of its matrices that sees every token."""
    studied = {}
    for junction in junctions(master.architecture):
        matrices = [k for k in (*junction.takers, junction.maker) if master.spec(k).swept]
        dense = (k for k in junction.takers if k in typical and master.spec(k).expert is None)
        peaks = (max(map(abs, master.tensors[name].extremes)) for name in matrices)
        low, high = _ORDINARY_WEIGHTS
        if (first := next(dense, None)) and all(low <= peak <= high for peak in peaks):
            studied[first] = junction
    return studied


class OutlierSearch:
    """`typical` has the matrices that GPTQ rounds. Each in `left` needs `look`, then `study`."""

    def __init__(
        self, backend: Backend, master: Master, typical: Mapping[str, Typical], saved: NoSavedWork
    ) -> None:
        self._backend, self._master, self._typical, self._saved = backend, master, typical, saved
        self._junctions = _studied(master, typical)
        recalled = ((name, saved.recall(self._step(name))) for name in self._junctions)
        self._found = {name: factors for name, factors in recalled if factors is not None}
        self.left = self._junctions.keys() - self._found
        self._unseen, self._inputs = {*map(master.first_to_take, self.left)}, dict[str, Array]()

    def _step(self, name: str) -> object:
        return "factors", name, self._typical[name]

    def look(self, name: str, x: Tensor) -> None:
        if name in self._unseen:
            self._unseen.remove(name)
            self._inputs[name] = self._backend.read(x[:_SAMPLED_TOKENS, :])

    def study(self, name: str, costs: Costs) -> None:
        x = self._inputs.pop(self._master.first_to_take(name))
        known = self._junctions[name], self._typical[name], costs, x
        self._found[name] = _best_factors(self._backend, self._master, *known)
        self._saved.keep(self._step(name), self._found[name])

    def factors(self, as_written: Callable[[str, Array], Array]) -> dict[str, Array]:
        """`as_written` gives a norm's weights as the file holds them. The factors allow for it."""
        master, found = self._master, self._found.items()
        factors = {self._junctions[name].maker: own for name, own in found if (own != 1).any()}
        for maker in (name for name in factors if not master.spec(name).swept):
            weights = master.tensors[maker].read()[0]
            stored = as_written(maker, weights / factors[maker])
            ones = np.ones_like(weights)
            factors[maker] = np.divide(weights, stored, ones, where=weights * stored > 0)
        return factors
