"""Predicts the KL that each matrix would add in each storage.

A few probes round some matrices coarsely and measure the KL. Damage is then taken to grow with the
squared error in a matrix's outputs, which a sample of its rows gives for any storage. The probes
are as many for 600 layers as for 8, so the time grows only with the model's size.

Rounding a matrix's inputs makes errors in its outputs too, which the same probes turn into KL.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend, Encode
from dtypesweep.formats.codec import ArraySource, Encoder, decode
from dtypesweep.formats.storage import Storage
from dtypesweep.measure.input_survey import InputErrors
from dtypesweep.parallel import thread_map
from dtypesweep.rounding.calibrator import Calibrator, Task
from dtypesweep.rounding.gptq import Curvature
from dtypesweep.rounding.probes import PROBE, probe, probe_groups, probe_windows
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.spec.master import Master, MasterTensor

_SAMPLED_WEIGHTS = 1 << 16
_LEAST_SAMPLED_ROWS = 16


def sample_rows(tensor: MasterTensor) -> ArraySource:
    rows, columns = tensor.shape
    count = min(rows, max(_LEAST_SAMPLED_ROWS, _SAMPLED_WEIGHTS // columns))
    picked = np.linspace(0, rows - 1, count).astype(int).tolist()
    return ArraySource(np.vstack([tensor.read(slice(row, row + 1)) for row in picked]), tensor.name)


def _output_errors(
    encode: Encode, source: ArraySource, storages: Sequence[Storage], curvature: Curvature | None
) -> Array:
    """Gives each storage's squared error in the outputs, as a share of their own squares."""
    columns, sample = source.shape[1], source.read(slice(None))
    plain = np.ones(columns) if curvature is None else curvature.plain_cost

    def error(storage: Storage) -> float:
        compensated = curvature if storage.fit == "gptq" else None
        importance = compensated.importance if compensated else None
        gaps = decode(encode(source, storage, importance)) - sample
        cost = compensated.compensated_cost if compensated else plain
        return float(np.square(gaps, dtype=np.float64).sum(0) @ cost)

    size = np.square(sample, dtype=np.float64).sum(0) @ plain
    errors: Array = np.array(thread_map(error, storages)) / (size or 1)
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


def _damage(errors: Mapping[str, Array], names: list[str], kl: float) -> dict[str, Array]:
    """Each matrix's errors start with the probe's, which between them caused `kl`."""
    probed = {name: errors[name] for name in names if name in errors}
    # The floor keeps a finer storage the better one, even where a probe showed no harm.
    rate = max(kl, 1e-12) / (sum(row[0] for row in probed.values()) or 1)
    return {name: rate * row[1:] for name, row in probed.items()}


def predict_damage(
    backend: Backend,
    master: Master,
    calibrator: Calibrator,
    candidates: Mapping[str, Sequence[Storage]],
    input_errors: Mapping[str, InputErrors],
    on_progress: OnProgress,
) -> dict[str, Array]:
    """Gives, for each matrix, the KL that each of its candidates would add.

    `input_errors` has a row for each candidate, for those matrices whose inputs are rounded.
    """
    saved = calibrator.saved

    def prepare(name: str) -> Task[Array]:
        sample = sample_rows(master.tensors[name])
        return partial(_output_errors, backend.encode, sample, [PROBE, *candidates[name]])

    steps = {name: ("errors", name, candidates[name]) for name in master.matrices}
    recalled = ((name, saved.recall(step)) for name, step in steps.items())
    from_weights = {name: errors for name, errors in recalled if errors is not None}
    for name, errors in calibrator.for_each_matrix(
        "Calibrating", steps.keys() - from_weights, prepare
    ):
        saved.keep(steps[name], errors)
        from_weights[name] = errors
    from_inputs = {k: _errors_from_inputs(master.tensors[k], v) for k, v in input_errors.items()}
    groups = probe_groups(master, master.matrices)
    kls = probe(backend, master, probe_windows(calibrator.inputs), groups, on_progress, saved)
    damage: dict[str, Array] = {}
    for names, kl in zip(groups, kls, strict=True):
        damage |= _damage(from_weights, names, kl)
        for name, more in _damage(from_inputs, names, kl).items():
            damage[name] += more
    return damage
