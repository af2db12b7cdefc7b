"""How a format's weights become the 16-bit operands of matrix cores."""

from dataclasses import dataclass
from typing import Literal

from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import K_TILE, QUARTERS, ceil_div
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.elements import NormalFloat4
from dtypesweep.formats.storage import Storage

_BFLOAT16_BITS = 8
_FLOAT16_BITS = 11


@dataclass(frozen=True)
class WeightTerms:
    """kernels/operators/linear/weight_terms.h says what each form is."""

    form: Literal["WEIGHTS", "LEVELS", "FRACTIONS", "MULTIPLES"]
    count: int
    in_float16: bool = False
    # The segments of a quarter whose offsets take a product of their own.
    summed_segments: int = 0
    # Whether only the leading terms of the weights and the inputs are multiplied.
    is_coarse: bool = False

    @property
    def input_terms(self) -> int:
        return 1 if self.is_coarse else 2 if self.in_float16 else 3

    @property
    def products(self) -> int:
        """Products of two small terms are left out."""
        return sum(range(self.input_terms, self.input_terms - self.count, -1))


def weight_terms(storage: Storage, target: Target) -> WeightTerms:
    element, float16 = storage.element, target.multiplies_float16
    if not storage.scaling.adds_bits(element):
        if element.level_bits == _FLOAT16_BITS and float16:
            return WeightTerms("WEIGHTS", 1, True)
        return WeightTerms("WEIGHTS", ceil_div(element.level_bits, _BFLOAT16_BITS))
    group = storage.group or K_TILE
    if element.level_bits <= _BFLOAT16_BITS and group % K_TILE == 0:
        return WeightTerms("LEVELS", 1, float16)
    if isinstance(element, Codebook) and float16:
        return WeightTerms("LEVELS", 1, True)
    if element.bits > _BFLOAT16_BITS or not float16:
        return WeightTerms("WEIGHTS", 3)
    if isinstance(element, NormalFloat4) and group % K_TILE == 0:
        return WeightTerms("LEVELS", 2, True)
    if (multiplier_bits := storage.scaling.multiplier_bits) is None:
        return WeightTerms("FRACTIONS", 2, True)
    count = ceil_div(element.level_bits + multiplier_bits, _FLOAT16_BITS)
    return WeightTerms("MULTIPLES", count, True, K_TILE // QUARTERS // group * element.has_offset)
