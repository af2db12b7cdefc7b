"""Calibration's operators as kernel launches."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.calibration import SPAN, Batch, Columns, GenericCalibrationOperators
from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.driver import Target
from dtypesweep.backends.gpu.layout import (
    WARP,
    BatchOperand,
    ColumnsOperands,
    DeviceTensor,
    ceil_div,
)
from dtypesweep.backends.gpu.masters import Masters
from dtypesweep.backends.gpu.plans import Plan
from dtypesweep.backends.gpu.runtime import Runtime, over
from dtypesweep.backends.gpu.source import Program
from dtypesweep.formats.codebooks import Codebook
from dtypesweep.formats.codec import MatrixSource
from dtypesweep.formats.elements import Element

_GRAM, _FACTOR_ROWS, _BY_COLUMN = map(Program.of, ("gram", "factor_rows", "by_column"))
_GRAM_SIDE, _SLICE_TOKENS = 128, 32

DeviceBatch = Batch[DeviceTensor]


def _operand(batch: DeviceBatch | None) -> BatchOperand:
    if batch is None:
        return BatchOperand()
    address, stride = batch.whole.address, batch.whole.stride
    return BatchOperand(address + 4 * stride * batch.rows.start, stride, stride * batch.height)


@dataclass(frozen=True)
class DeviceCalibration(GenericCalibrationOperators[DeviceTensor]):
    runtime: Runtime
    masters: Masters
    target: Target
    kernels: str

    def hold(self, source: MatrixSource) -> None:
        self.masters.fetch(source)

    def fetch(self, source: MatrixSource, rows: slice) -> DeviceTensor:
        return self.masters.fetch(source)[rows, :]

    def diagonal(self, square: DeviceTensor) -> DeviceTensor:
        return DeviceTensor(square.address, (square.shape[0], 1), square.stride + 1)

    def draw_tokens(
        self, logits: DeviceTensor, barred: DeviceTensor, uniform: DeviceTensor
    ) -> Array:
        runtime, (rows, columns) = self.runtime, logits.shape
        with runtime.memory.scope():
            plan, tokens = Plan(Program.of("draw_tokens"), rows, 256), runtime.pointer(4 * rows)
            runtime.launch(plan, logits, columns, barred, barred.shape[1], uniform, tokens)
            return runtime.get(tokens.value, rows, np.int32)

    def column_sums(self, x: DeviceTensor, other: DeviceTensor | None) -> Array:
        runtime, columns = self.runtime, x.shape[1]
        with runtime.memory.scope():
            plan = Plan(Program.of("column_sums"), ceil_div(columns, WARP), 16 * WARP)
            runtime.launch(plan, x, other, *x.shape, sums := runtime.pointer(2 * 8 * columns))
            return runtime.get(sums.value, (2, columns), np.float64)

    def gram(
        self, left: DeviceBatch, right: DeviceBatch, out: DeviceBatch, factor: float = 1.0
    ) -> None:
        if blocks := out.count * math.prod(ceil_div(size, _GRAM_SIDE) for size in out.shape):
            operands = _operand(left), _operand(right), _operand(out), float(factor), left is right
            self.runtime.launch(Plan(_GRAM, blocks, 256), *operands, left.shape[0], *out.shape)

    def _rounded_operand(self, x: DeviceTensor) -> ctypes.c_void_p:
        panels = ceil_div(x.shape[0], _SLICE_TOKENS) * ceil_div(x.shape[1], _GRAM_SIDE)
        rounded = self.runtime.pointer(panels * 2 * _SLICE_TOKENS * _GRAM_SIDE)
        plan = Plan(plans.coarse_gram(self.target).program, 2 * panels, 256)
        self.runtime.launch(plan, x, *x.shape, rounded, kernel="round_operand")
        return rounded

    def coarse_gram(self, left: DeviceTensor, right: DeviceTensor, out: DeviceTensor) -> None:
        if self.kernels != "matrix":
            super().coarse_gram(left, right, out)
            return
        blocks = math.prod(ceil_div(size, _GRAM_SIDE) for size in out.shape)
        with self.runtime.memory.scope():
            first = self._rounded_operand(left)
            second = first if left is right else self._rounded_operand(right)
            plan = plans.coarse_gram(self.target, blocks)
            self.runtime.launch(plan, first, second, out, left.shape[0], *out.shape)

    def factor_rows(self, squares: DeviceBatch, count: int, least_pivot: float) -> None:
        size, launch = squares.shape[0], self.runtime.launch
        operands, plan = (_operand(squares), size, count), Plan(_FACTOR_ROWS, squares.count, SPAN)
        launch(plan, *operands, float(least_pivot), kernel="factor_corner")
        if blocks := squares.count * ceil_div(size - count, SPAN):
            launch(Plan(_FACTOR_ROWS, blocks, SPAN), *operands)

    def take_columns(
        self, x: DeviceTensor, ids: DeviceTensor, limit: float, out: DeviceTensor
    ) -> None:
        plan = over(_BY_COLUMN, math.prod(out.shape))
        self.runtime.launch(plan, x, ids, float(limit), out, *out.shape, kernel="take_columns")

    def _round(self, element: Element, columns: Columns[DeviceTensor], *more: int) -> None:
        count, rows = columns.weights.shape
        blocks = columns.weights.count * ceil_div(rows, SPAN)
        span = ColumnsOperands((*map(_operand, columns.operands()),))
        plan = Plan(plans.round_columns(element), blocks, SPAN)
        self.runtime.launch(plan, span, count, rows, *more)

    def round_columns(self, element: Element, columns: Columns[DeviceTensor]) -> None:
        self._round(element, columns)

    def round_vectors(
        self, book: Codebook, columns: Columns[DeviceTensor], is_first_pass: bool
    ) -> None:
        self._round(book, columns, is_first_pass)

    def pack_codes(self, codes: DeviceTensor, places: DeviceTensor, bits: int) -> Array:
        runtime, size = self.runtime, ceil_div(math.prod(codes.shape) * bits, 8)
        with runtime.memory.scope():
            plan, stream = over(_BY_COLUMN, words := ceil_div(size, 4)), runtime.pointer(4 * words)
            runtime.launch(plan, codes, places, bits, *codes.shape, stream, kernel="pack_codes")
            return runtime.get(stream.value, size, np.uint8)
