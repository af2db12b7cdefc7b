"""Which variant of which file in kernels/cpu an operation needs."""

import functools
from collections.abc import Iterable

import numpy as np

from dtypesweep.backends import shapes
from dtypesweep.backends.source import Variant
from dtypesweep.formats import fit, search
from dtypesweep.formats.scalings import BY_RANGE
from dtypesweep.formats.storage import Storage

LINEAR, DIGEST, ROWWISE = Variant("linear"), Variant("digest"), Variant("rowwise")
CONV, SCAN, ATTENTION = Variant("conv"), Variant("scan"), Variant("attention")
SCORING, STREAM = Variant("score"), Variant("stream")


def _listed(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _floats(values: Iterable[float]) -> str:
    return _listed(f"{float(np.float32(value)).hex()}f" for value in values)


def _format(storage: Storage) -> dict[str, str]:
    element = storage.element
    return {"FORMAT": element.device_type, "SCALING": storage.scaling.device_type(element)}


@functools.cache
def decoder(storage: Storage) -> Variant:
    return Variant.of(
        "decode", **_format(storage), GROUP=storage.scaling.fixed_group(storage.element) or 0
    )


@functools.cache
def encoder(storage: Storage) -> Variant:
    """The searches' constants are NumPy's, so that they stand once."""
    element, scaling = storage.element, storage.scaling
    own: dict[str, int | str]
    if scaling == BY_RANGE:
        own = {"ENCODER": '"cpu/encoders/by_range.h"', "REFINEMENTS": fit.REFINEMENTS}
        own["STRETCHES"] = _listed(stretch.hex() for stretch in fit.STRETCHES)
    else:
        own = {"ENCODER": '"cpu/encoders/blocks.h"', "REFINEMENTS": search.REFINEMENTS}
        own["LOWEST_LEVEL"], own["HIGHEST_LEVEL"] = map(str, element.extreme_levels)
        own["ENDS"] = _floats(search.scale_ends(element) or [0])
        own["STARTS"] = _listed(map(_floats, search.affine_starts(element)))
        own["NEIGHBOURS"] = _listed(scaling.neighbours)
    return Variant.of("encode", **_format(storage), **own)


def rounded_scan(storage: Storage) -> Variant:
    return Variant.of("scan", FORMAT=storage.element.device_type)


def variants_for(shape: shapes.Shape) -> list[Variant]:
    match shape:
        case shapes.EncodeShape(storage):
            return [encoder(storage), DIGEST]
        case shapes.LinearShape(storage) | shapes.EmbedShape(storage):
            return [decoder(storage), LINEAR]
        case shapes.RoundedScanShape(storage):
            return [rounded_scan(storage)]
        case shapes.AttentionShape():
            return [ATTENTION]
        case shapes.ScanShape():
            return [SCAN]
    return []
