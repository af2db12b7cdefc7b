"""Rounds a matrix several times, with scales that differ a little, and keeps each row's best.

Rows are independent, and a short one's loss varies by several percent with the luck of its scales.
"""

from collections.abc import Sequence

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.calibration import Resident
from dtypesweep.formats.codec import Encoded, MatrixSource, assemble, codes_of, decode, scales_of
from dtypesweep.formats.scalings import Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.rounding.curvature import Curvature
from dtypesweep.rounding.gptq import round_compensated
from dtypesweep.spec.master import Master

# Each try costs a whole rounding, and a large model's long rows would gain little.
_MOST_TRIES, _AFFORDABLE_TRIES_TIMES_WEIGHTS = 8, 40_000_000
# Later tries fit their scales to weights with this much noise, as a share of the first's errors.
_NOISE = 0.15


def tries_wanted(master: Master) -> int:
    weights = sum(master.tensors[name].size for name in master.matrices)
    return max(1, min(_AFFORDABLE_TRIES_TIMES_WEIGHTS // weights, _MOST_TRIES))


def _best_rows(
    tried: Sequence[Encoded], storage: Storage, weights: Array, hessian: Array, order: Array
) -> Encoded:
    errors = (np.float64((decode(each) - weights)[:, order]) for each in tried)
    best = np.argmin([np.vecdot(own @ hessian, own) for own in errors], 0)

    def chosen(rows: slice) -> tuple[Array, Scales]:
        def picked(parts: list[Array | None]) -> Array | None:
            return None if parts[0] is None else np.choose(best[rows, None], np.array(parts))

        scales = [scales_of(each, rows) for each in tried]
        words, offsets = picked([k.words for k in scales]), picked([k.offsets for k in scales])
        codes = np.choose(best[rows, None], [codes_of(each, rows) for each in tried])
        return codes, Scales(words, offsets, tried[0].tensor_scale)

    return assemble(storage, weights.shape, chosen)


def round_best_of(
    tries: int,
    backend: Backend,
    sources: Sequence[MatrixSource],
    storage: Storage,
    curvature: Curvature,
) -> list[Encoded]:
    tried = [round_compensated(backend, sources, storage, curvature)]
    if tries == 1 or storage.scale == "tensor":
        return tried[0]
    weights = [source.read(slice(0, source.shape[0])) for source in sources]
    errors = (decode(first) - own for first, own in zip(tried[0], weights, strict=True))
    noises = [_NOISE * own.std(1, keepdims=True) for own in errors]
    for seed in range(1, tries):
        drawn = np.random.default_rng(seed).standard_normal(sources[0].shape, np.float32)
        with backend.scope():
            noisy = [
                Resident(source, backend.upload(own + noise * drawn), backend.read)
                for source, own, noise in zip(sources, weights, noises, strict=True)
            ]
            tried.append(round_compensated(backend, sources, storage, curvature, noisy))
    hessians = map(backend.read, map(curvature.hessian.member, range(len(sources))))
    members = zip(zip(*tried, strict=True), weights, hessians, curvature.order, strict=True)
    return [_best_rows(own, storage, *rest) for own, *rest in members]
