"""Predicts the KL that each matrix would add in each storage.

A few probes round some matrices coarsely and measure the KL. Damage is then taken to grow with the
squared error in a matrix's outputs, which a sample of its rows gives for any storage. The probes
are as many for 600 layers as for 8, so the time grows only with the model's size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.formats.codec import ArraySource, Encoder
from dtypesweep.formats.storage import Storage
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import evaluator
from dtypesweep.measure.workload import Workload
from dtypesweep.models.stored import StoredModel
from dtypesweep.parallel import thread_map
from dtypesweep.rounding.calibrator import Calibrator, Task
from dtypesweep.rounding.gptq import Curvature
from dtypesweep.rounding.progress import OnProgress
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.spec.tensors import kind_of, layer_of

# Any device can encode this, at any width.
_PROBE = Storage.of("int4", "group:32")
_PROBE_WINDOWS = 16
_MIDDLE_BANDS = 6
_SAMPLED_WEIGHTS = 1 << 16
_LEAST_SAMPLED_ROWS = 16


def _band(layer: int | None, layers: int) -> int | None:
    """The first and last layer are unlike the rest, so each is probed alone."""
    if layer is None or layer in (0, layers - 1):
        return layer
    return 1 + (layer - 1) * min(_MIDDLE_BANDS, layers - 2) // (layers - 2)


def _probe_groups(master: Master, names: Sequence[str]) -> list[list[str]]:
    groups: dict[tuple[str, int | None], list[str]] = {}
    for name in names:
        key = kind_of(name), _band(layer_of(name), master.architecture.depth)
        groups.setdefault(key, []).append(name)
    return list(groups.values())


def _probe(
    backend: Backend,
    workload: Workload,
    tokens: Array,
    groups: list[list[str]],
    on_progress: OnProgress,
) -> list[float]:
    master = workload.master
    runner = evaluator(backend, replace(workload, inputs=tokens, batch=None, has_text=False), "off")
    unrounded = StoredModel.unrounded(master).storages
    models = [StoredModel(master, unrounded | dict.fromkeys(names, _PROBE)) for names in groups]
    runner.expect(models)
    runner.run_master()
    kls = []
    for model in models:
        kl = metrics.window_mean(runner.run(model).scores["kl"])[0] or 0.0
        kls.append(max(kl, 0.0))
        on_progress("Probing", len(kls), len(models))
    return kls


def _sample_rows(tensor: MasterTensor) -> ArraySource:
    rows, columns = tensor.shape
    count = min(rows, max(_LEAST_SAMPLED_ROWS, _SAMPLED_WEIGHTS // columns))
    picked = np.linspace(0, rows - 1, count).astype(int).tolist()
    return ArraySource(np.vstack([tensor.read(slice(row, row + 1)) for row in picked]), tensor.name)


def _output_errors(
    source: ArraySource, storages: Sequence[Storage], curvature: Curvature | None
) -> Array:
    """Gives each storage's squared error in the outputs, as a share of their own squares."""
    (count, columns), sample = source.shape, source.read(slice(None))
    plain = np.ones(columns) if curvature is None else curvature.plain_cost

    def error(storage: Storage) -> float:
        compensated = curvature if storage.fit == "gptq" else None
        importance = compensated.importance if compensated else None
        gaps = Encoder(source, storage, importance).rounded(slice(0, count)) - sample
        cost = compensated.compensated_cost if compensated else plain
        return float(np.square(gaps, dtype=np.float64).sum(0) @ cost)

    size = np.square(sample, dtype=np.float64).sum(0) @ plain
    errors: Array = np.array(thread_map(error, storages)) / (size or 1)
    return errors


def predict_damage(
    backend: Backend,
    workload: Workload,
    calibrator: Calibrator,
    candidates: Mapping[str, Sequence[Storage]],
    on_progress: OnProgress,
) -> dict[str, Array]:
    """Gives, for each matrix, the KL that each of its candidates would add."""
    master = workload.master

    def prepare(name: str) -> Task[Array]:
        sample = _sample_rows(master.tensors[name])
        return partial(_output_errors, sample, [_PROBE, *candidates[name]])

    errors = dict(calibrator.for_each_matrix("Calibrating", master.matrices, prepare))
    groups = _probe_groups(master, master.matrices)
    with backend.scope():
        tokens = calibrator.inputs[:: max(1, len(calibrator.inputs) // _PROBE_WINDOWS)][
            :_PROBE_WINDOWS
        ]
        kls = _probe(backend, workload, tokens, groups, on_progress)
    damage: dict[str, Array] = {}
    for names, kl in zip(groups, kls, strict=True):
        # The floor keeps a finer storage the better one, even where a probe showed no harm.
        rate = max(kl, 1e-12) / (sum(errors[name][0] for name in names) or 1)
        damage |= {name: rate * errors[name][1:] for name in names}
    return damage
