"""The launches that make up a linear."""

from dataclasses import dataclass

from dtypesweep.backends.gpu import linear_plans
from dtypesweep.backends.gpu.driver import Device
from dtypesweep.backends.gpu.layout import (
    ConvOperands,
    DeviceMatrix,
    DeviceTensor,
    Epilogue,
    View,
    ceil_div,
    view,
)
from dtypesweep.backends.gpu.linear_plans import BlockPlan, InputSplit, Product, TokenPlan
from dtypesweep.backends.gpu.runtime import Operand, Runtime, over
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.operators import ConvStep


@dataclass(frozen=True)
class Linears:
    runtime: Runtime
    device: Device
    kernels: str

    def _plan(self, product: Product) -> TokenPlan | BlockPlan:
        device = self.device
        return linear_plans.linear(product, self.kernels, device.target, device.processors)

    def multiply(self, x: DeviceTensor, matrix: DeviceMatrix, finish: Epilogue) -> None:
        runtime, tokens, rows = self.runtime, x.shape[0], matrix.tiling.rows
        plan = self._plan(Product(matrix.tiling, tokens))
        if isinstance(plan, TokenPlan):
            runtime.launch(plan, matrix, x, finish, ConvOperands(), tokens, plan.argument)
            return
        with runtime.memory.scope():
            inputs = self._split(x, matrix.tiling.k_tiles, plan.inputs) if plan.inputs else x
            if plan.splits == 1:
                runtime.launch(plan, matrix, inputs, finish, tokens, plan.k_tiles_per_split)
                return
            parts = View(runtime.memory.take(4 * plan.splits * tokens * rows), rows)
            runtime.launch(plan, matrix, inputs, Epilogue(parts), tokens, plan.k_tiles_per_split)
            summing = over(Program.of("elementwise"), tokens * rows)
            runtime.launch(summing, parts, plan.splits, finish, tokens, rows, kernel="sum_parts")

    def multiply_and_convolve(
        self,
        x: DeviceTensor,
        matrix: DeviceMatrix,
        finish: Epilogue,
        conv: ConvStep[DeviceTensor],
        out: DeviceTensor,
    ) -> bool:
        """Says whether one kernel could do both. If not, it has done nothing."""
        tokens, (channels, taps) = x.shape[0], conv.weight.shape
        plan = self._plan(Product(matrix.tiling, tokens, taps))
        if not isinstance(plan, TokenPlan) or taps == 1:
            return False
        views = tuple(map(view, (conv.weight, conv.bias, conv.state, out)))
        operands = ConvOperands(views, conv.first, channels)
        self.runtime.launch(plan, matrix, x, finish, operands, tokens, plan.argument)
        return True

    def _split(self, x: DeviceTensor, k_tiles: int, split: InputSplit) -> Operand:
        token_k_tiles = ceil_div(x.shape[0], split.block_tokens) * split.block_tokens * k_tiles
        terms = self.runtime.pointer(token_k_tiles * split.bytes_per_token_k_tile)
        self.runtime.launch(over(split.program, token_k_tiles * 16), x, *x.shape, k_tiles, terms)
        return terms
