"""Tells a rounding of a master's tensor from a damaged one, and from another model's."""

from collections.abc import Container, Iterable
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.errors import InputError
from dtypesweep.parallel import LARGE_BLOCK_ELEMENTS, row_blocks
from dtypesweep.runtimes.base import SavedModel
from dtypesweep.spec.master import Master, MasterTensor
from dtypesweep.spec.rescaling import Junction, column_factors, junctions, nearest_factors, rescaled
from dtypesweep.spec.tensors import HEAD, Role

# A GGUF file holds −exp(A_log), which below this is too near to zero to give it back, or to matter.
LEAST_A_LOG = -80.0
# How far a tensor may lie from the master's, as a share of its norm. Other weights lie at about
# 1.4, and the coarsest types at about 0.6. Other tensors are at worst in bfloat16.
_ROUNDED_GAP, _PLAIN_GAP = 0.9, 0.01
_COMPARED_ROWS = 64
_PLAINLY_NEARER = 0.95


def other_model(path: Path, master: Master, evidence: str) -> InputError:
    return InputError(f"{path} holds another model than {master.source}: {evidence}")


def _require_finite(saved: SavedModel, name: str) -> None:
    if not np.isfinite(saved.decoded.tensors[name].extremes).all():
        raise InputError(f"{saved.path} is damaged: {name} holds a NaN or an infinity")


def is_near(saved: SavedModel, name: str, original: MasterTensor, is_rounded: bool) -> bool:
    rows = slice(0, min(_COMPARED_ROWS, original.shape[0]))
    both = np.array([t.read(rows) for t in (saved.decoded.tensors[name], original)], np.float64)
    found, expected = (
        np.maximum(both, LEAST_A_LOG) if saved.decoded.spec(name).role == "a_log" else both
    )
    gap, size = (float(np.linalg.norm(x)) for x in (found - expected, expected))
    return gap <= (_ROUNDED_GAP if is_rounded else _PLAIN_GAP) * size + 1e-6


def _log_sizes(tensor: MasterTensor) -> Array:
    """Gives those of a vector's elements, or of a matrix's rows."""
    if tensor.shape[0] == 1:
        sizes = np.abs(tensor.read()[0])
    else:
        blocks = row_blocks(*tensor.shape, 8 * LARGE_BLOCK_ELEMENTS)
        sizes = np.concatenate([np.linalg.norm(tensor.read(rows), axis=1) for rows in blocks])
    logarithms: Array = np.log2(sizes.astype(np.float64) + np.finfo(np.float32).tiny)
    return logarithms


def _lacks(saved: SavedModel, master: Master, junction: Junction, factors: Array) -> bool:
    """Says whether a tensor that takes these channels is plainly nearer to having no factors."""
    name, rows = junction.takers[0], slice(0, _COMPARED_ROWS)
    found, plain = (each.tensors[name].read(rows).astype("f8") for each in (saved.decoded, master))

    def gap(expected: Array) -> float:
        """Coarse types shrink all weights a little, so only the direction counts."""
        size = np.vdot(found, expected) / (np.vdot(expected, expected) or 1)
        return float(np.linalg.norm(found - size * expected))

    return gap(plain) < _PLAINLY_NEARER * gap(plain * factors[junction.channels])


def _found_factors(saved: SavedModel, master: Master, role: Role) -> dict[str, Array]:
    """Gives the factors that the file's norms, or the rows of its matrices, seem to hold."""
    factors = {}
    for junction in junctions(master.architecture):
        if master.spec(maker := junction.maker).role == role and maker in saved.decoded.tensors:
            ours, theirs = (_log_sizes(each.tensors[maker]) for each in (master, saved.decoded))
            found = nearest_factors(junction.power * (ours - theirs)[-junction.count :])
            if (found != 1).any() and not _lacks(saved, master, junction, found):
                factors[maker] = found
    return factors


def unlike_tensors(
    saved: SavedModel, master: Master, rounded: Iterable[str], ignored: Container[str] = ()
) -> list[str]:
    """Names those that are not the master's, even with its outliers moved as `quantize` does."""
    for name in saved.decoded.tensors:
        _require_finite(saved, name)
    # The factors in matrices' rows take a whole reading of them, which few files need.
    roles: tuple[Role, ...] = "norm", "matrix"
    inexact = {*rounded}
    for role in roles:
        master = rescaled(master, factors := _found_factors(saved, master, role))
        # A norm in 16 bits gives its factors back only roughly.
        inexact |= column_factors(master.architecture, factors).keys()
        originals = master.tensors | {HEAD: master.tensors[master.head]}
        shared = (k for k in saved.decoded.tensors if k in originals and k not in ignored)
        if not (unlike := [k for k in shared if not is_near(saved, k, originals[k], k in inexact)]):
            break
    return unlike
