"""The definitions that kernels/formats/encoders ask for. They are NumPy's, so they stand once."""

from collections.abc import Iterable

import numpy as np

from dtypesweep.formats import codebooks, fit, search
from dtypesweep.formats.elements import Element
from dtypesweep.formats.storage import Storage

Definitions = dict[str, int | str]


def _listed(values: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, values)) + "}"


def _floats(values: Iterable[float]) -> str:
    return _listed(f"{float(np.float32(value)).hex()}f" for value in values)


def for_element(element: Element) -> Definitions:
    return {"FORMAT": element.device_type, **element.device_definitions}


def for_nearest(element: Element) -> Definitions:
    low, high = element.extreme_levels
    return {"LOWEST_LEVEL": str(low), "HIGHEST_LEVEL": str(high)}


def for_ranges() -> Definitions:
    stretches = _listed(stretch.hex() for stretch in fit.STRETCHES)
    return {"REFINEMENTS": fit.REFINEMENTS, "STRETCHES": stretches}


def for_blocks(storage: Storage) -> Definitions:
    element, scaling = storage.element, storage.scaling
    common: Definitions = {"BLOCK": scaling.block, "NEIGHBOURS": _listed(scaling.neighbours)}
    if isinstance(element, codebooks.Codebook):
        return common | {
            "GUESS_DIVISORS": _floats(element.guess_divisors),
            "LARGEST_GUESS": codebooks.LARGEST_GUESS,
            "FINENESS": codebooks.FINENESS,
            "LARGEST_SIZE": codebooks.LARGEST_SIZE,
        }
    return (
        common
        | for_nearest(element)
        | {
            "REFINEMENTS": search.REFINEMENTS,
            "ENDS": _floats(search.scale_ends(element) or [0]),
            "STARTS": _listed(map(_floats, search.affine_starts(element))),
        }
    )
