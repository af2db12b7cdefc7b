"""Predicts the KL that each matrix would add in each storage.

A few probes round some matrices coarsely and measure the KL. Damage is then taken to grow with the
squared error in a matrix's outputs, which a sample of its rows gives for any storage. The probes
are as many for 600 layers as for 8, so the time grows only with the model's size.

Rounding a matrix's inputs makes errors in its outputs too, which the same probes turn into KL.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.formats.codec import ArraySource, Encoder, decode
from dtypesweep.formats.storage import Storage
from dtypesweep.measure.input_survey import InputErrors
from dtypesweep.rounding.costs import Costs
from dtypesweep.rounding.probes import PROBE, probe, probe_groups, probe_windows
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.rounding.saved_work import NoSavedWork
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.spec.tensors import layer_of

_SAMPLED_WEIGHTS = 1 << 16
_LEAST_SAMPLED_ROWS = 16
_STUDIED_EXPERTS = 4


def sample_rows(tensor: MasterTensor) -> ArraySource:
    rows, columns = tensor.shape
    count = min(rows, max(_LEAST_SAMPLED_ROWS, _SAMPLED_WEIGHTS // columns))
    picked = np.linspace(0, rows - 1, count).astype(int).tolist()
    return ArraySource(np.vstack([tensor.read(slice(row, row + 1)) for row in picked]), tensor.name)


def rounding_cost(
    backend: Backend, source: ArraySource, storage: Storage, importance: Array | None, cost: Array
) -> float:
    """Gives the squared errors of rounding to nearest, each at its column's cost."""
    gaps = decode(backend.encode(source, storage, importance)) - source.read(slice(None))
    return float(np.square(gaps, dtype=np.float64).sum(0) @ cost)


def _output_errors(
    backend: Backend, source: ArraySource, storages: Sequence[Storage], costs: Costs | None
) -> Array:
    """Gives each storage's squared error in the outputs, as a share of their own squares."""
    columns, sample = source.shape[1], source.read(slice(None))
    plain = np.ones(columns) if costs is None else costs.plain

    def error(storage: Storage) -> float:
        if costs and storage.fit == "gptq":
            return rounding_cost(backend, source, storage, costs.importance, costs.compensated)
        return rounding_cost(backend, source, storage, None, plain)

    size = np.square(sample, dtype=np.float64).sum(0) @ plain
    with backend.scope():
        backend.calibration.hold(source)
        errors: Array = np.array([*map(error, storages)]) / (size or 1)
    return errors


def _errors_from_inputs(tensor: MasterTensor, inputs: InputErrors) -> Array:
    """Gives the probe's squared error in the outputs, then that of each rounding of the inputs.

    They are shares of the outputs' own squares. GPTQ's damping is left out, since beside an outlier
    it would make the probe's error seem many times what it is.
    """
    source = sample_rows(tensor)
    weights = source.read(slice(None))
    rounded = Encoder(source, PROBE).rounded(slice(0, source.shape[0]))
    squares, gaps = (np.square(x, dtype=np.float64).sum(0) for x in (weights, rounded - weights))
    errors: Array = np.append(gaps @ inputs.squares, inputs.errors @ squares)
    errors = errors / (squares @ inputs.squares or 1)
    return errors


def studied_matrices(master: Master) -> list[str]:
    """A layer's experts share a storage, so a few of them can stand for the rest."""

    def is_studied(name: str) -> bool:
        if (expert := master.spec(name).expert) is None:
            return True
        count = master.architecture.experts[layer_of(name) or 0].count
        return expert % math.ceil(count / _STUDIED_EXPERTS) == 0

    return [*filter(is_studied, master.matrices)]


def _for_every_expert(master: Master, errors: Mapping[str, Array]) -> dict[str, Array]:
    """Gives each of a layer's experts the mean of those that were studied."""
    alike: dict[str, list[Array]] = {}
    for name in (name for name in master.matrices if name in errors):
        alike.setdefault(master.in_any_expert(name), []).append(errors[name])
    means = {pattern: np.mean(rows, 0) for pattern, rows in alike.items()}
    patterns = {name: master.in_any_expert(name) for name in master.matrices}
    return {name: means[pattern] for name, pattern in patterns.items() if pattern in means}


def _damage(errors: Mapping[str, Array], names: list[str], kl: float) -> dict[str, Array]:
    """Each matrix's errors start with the probe's, which between them caused `kl`."""
    probed = {name: errors[name] for name in names if name in errors}
    # The floor keeps a finer storage the better one, even where a probe showed no harm.
    rate = max(kl, 1e-12) / (sum(row[0] for row in probed.values()) or 1)
    return {name: rate * row[1:] for name, row in probed.items()}


def predict_damage(
    backend: Backend,
    master: Master,
    calibration: Array,
    costs: Mapping[str, Costs],
    candidates: Mapping[str, Sequence[Storage]],
    input_errors: Mapping[str, InputErrors],
    on_progress: OnProgress,
    saved: NoSavedWork,
) -> dict[str, Array]:
    """Gives, for each matrix, the KL that each of its candidates would add.

    `costs` has the studied matrices, less an embedding that is only looked up.
    `input_errors` has a row for each candidate, for the studied matrices whose inputs are rounded.
    """
    studied, from_weights = studied_matrices(master), {}
    for done, name in enumerate(studied, 1):
        if (errors := saved.recall(step := ("errors", name, candidates[name]))) is None:
            sample, storages = sample_rows(master.tensors[name]), [PROBE, *candidates[name]]
            saved.keep(step, errors := _output_errors(backend, sample, storages, costs.get(name)))
            on_progress("Predicting", done, len(studied))
        from_weights[name] = errors
    from_inputs = {k: _errors_from_inputs(master.tensors[k], v) for k, v in input_errors.items()}
    from_weights, from_inputs = (_for_every_expert(master, e) for e in (from_weights, from_inputs))
    groups = probe_groups(master, master.matrices)
    windows = probe_windows(calibration, len(groups))
    kls = probe(backend, master, windows, groups, on_progress, saved)
    damage: dict[str, Array] = {}
    for names, kl in zip(groups, kls, strict=True):
        damage |= _damage(from_weights, names, kl)
        for name, more in _damage(from_inputs, names, kl).items():
            damage[name] += more
    return damage
