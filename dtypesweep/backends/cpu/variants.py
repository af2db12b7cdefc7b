"""Which variant of which file in kernels/cpu an operation needs."""

import functools

from dtypesweep.backends import shapes
from dtypesweep.backends.encoder_constants import (
    Definitions,
    for_blocks,
    for_element,
    for_nearest,
    for_ranges,
)
from dtypesweep.backends.source import Variant
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.elements import Element
from dtypesweep.formats.scalings import BY_RANGE
from dtypesweep.formats.storage import Storage

LINEAR, DIGEST, ROWWISE = Variant("linear"), Variant("digest"), Variant("rowwise")
CONV, SCAN, ATTENTION = Variant("conv"), Variant("scan"), Variant("attention")
SCORING, STREAM, CALIBRATION = Variant("score"), Variant("stream"), Variant("calibration")


def _format(storage: Storage) -> Definitions:
    element = storage.element
    return for_element(element) | {"SCALING": storage.scaling.device_type(element)}


@functools.cache
def decoder(storage: Storage) -> Variant:
    return Variant.of(
        "decode", **_format(storage), GROUP=storage.scaling.fixed_group(storage.element) or 0
    )


@functools.cache
def encoder(storage: Storage) -> Variant:
    own = for_ranges() if storage.scaling == BY_RANGE else for_blocks(storage)
    return Variant.of("encode", **_format(storage), **own)


@functools.cache
def round_columns(element: Element) -> Variant:
    if isinstance(element, Codebook):
        return Variant.of("round_vectors", **for_element(element))
    return Variant.of("round_columns", FORMAT=element.device_type, **for_nearest(element))


def rounded_scan(storage: Storage) -> Variant:
    return Variant.of("scan", FORMAT=storage.element.device_type)


def variants_for(shape: shapes.Shape) -> list[Variant]:
    match shape:
        case shapes.EncodeShape(storage):
            return [encoder(storage), DIGEST]
        case shapes.RoundColumnsShape(storage):
            return [round_columns(storage.element), CALIBRATION]
        case shapes.LinearShape(storage) | shapes.EmbedShape(storage):
            return [decoder(storage), LINEAR]
        case shapes.RoundedScanShape(storage):
            return [rounded_scan(storage)]
        case shapes.AttentionShape():
            return [ATTENTION]
        case shapes.ScanShape():
            return [SCAN]
    return []
