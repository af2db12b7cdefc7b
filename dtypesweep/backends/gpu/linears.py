"""The launches that make up a linear."""

from dataclasses import dataclass

from dtypesweep.backends.gpu import linear_plans
from dtypesweep.backends.gpu.driver import Device
from dtypesweep.backends.gpu.layout import (
    K_TILE,
    ConvOperands,
    DeviceMatrix,
    DeviceTensor,
    Epilogue,
    ExpertOperands,
    View,
    ceil_div,
    view,
)
from dtypesweep.backends.gpu.linear_plans import BlockPlan, Product, TokenPlan
from dtypesweep.backends.gpu.plans import Plan
from dtypesweep.backends.gpu.runtime import Operand, Runtime, over
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.operators import ConvStep, ExpertStack

_SORTING_THREADS = 1024


@dataclass(frozen=True)
class Linears:
    runtime: Runtime
    device: Device
    kernels: str
    are_coarse: bool

    def _plan(self, product: Product) -> TokenPlan | BlockPlan:
        device = self.device
        return linear_plans.linear(product, self.kernels, device.target, device.processors)

    def multiply(self, x: DeviceTensor, matrix: DeviceMatrix, finish: Epilogue) -> None:
        product = Product(matrix.tiling, x.shape[0], is_coarse=self.are_coarse)
        self._run(product, x, matrix, finish, ExpertOperands())

    def multiply_by_expert(
        self,
        x: DeviceTensor,
        stack: ExpertStack[DeviceTensor, DeviceMatrix],
        chosen: DeviceTensor,
        out: DeviceTensor,
    ) -> None:
        assert stack.table is not None
        matrix, pairs = next(filter(None, stack.matrices)), chosen.shape[0]
        experts = ExpertOperands(stack.table.address, view(chosen), pairs=pairs)
        experts.input_pairs = pairs // x.shape[0]
        product = Product(matrix.tiling, pairs, experts=len(stack.matrices))
        self._run(product, x, matrix, Epilogue(view(out)), experts)

    def _run(
        self,
        product: Product,
        x: DeviceTensor,
        matrix: DeviceMatrix,
        finish: Epilogue,
        experts: ExpertOperands,
    ) -> None:
        runtime, tokens, rows = self.runtime, product.tokens, matrix.tiling.rows
        plan = self._plan(product)
        if isinstance(plan, TokenPlan):
            runtime.launch(plan, matrix, x, finish, ConvOperands(), experts, tokens, plan.argument)
            return
        with runtime.memory.scope():
            if product.experts:
                tokens = self._sort(product, plan.block_tokens, experts)
            inputs = self._split(x, tokens, plan, experts)
            sizes = experts, tokens, plan.k_tiles_per_split
            if plan.splits == 1:
                runtime.launch(plan, matrix, inputs, finish, *sizes)
                return
            parts = View(runtime.memory.take(4 * plan.splits * tokens * rows), rows)
            runtime.launch(plan, matrix, inputs, Epilogue(parts), *sizes)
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
        self.runtime.launch(
            plan, matrix, x, finish, operands, ExpertOperands(), tokens, plan.argument
        )
        return True

    def _sort(self, product: Product, block_tokens: int, experts: ExpertOperands) -> int:
        """Adds the sorted pairs to `experts`, and counts their places, padding included."""
        blocks, take = product.token_blocks(block_tokens), self.runtime.memory.take
        experts.block_experts, experts.sorted = take(4 * blocks), take(4 * blocks * block_tokens)
        plan = Plan(linear_plans.SORT_PAIRS, 1, _SORTING_THREADS)
        self.runtime.launch(plan, experts, product.experts, blocks, block_tokens)
        return blocks * block_tokens

    def _split(
        self, x: DeviceTensor, tokens: int, plan: BlockPlan, experts: ExpertOperands
    ) -> Operand:
        """Gives the inputs as the plan's kernel takes them."""
        if plan.inputs is None:
            return x
        k_tiles = ceil_div(x.shape[1], K_TILE)
        token_k_tiles = ceil_div(tokens, plan.block_tokens) * plan.block_tokens * k_tiles
        terms = self.runtime.pointer(token_k_tiles * plan.inputs.bytes_per_token_k_tile)
        splitting = over(plan.inputs.program, token_k_tiles * 16)
        self.runtime.launch(splitting, x, experts, tokens, x.shape[1], k_tiles, terms)
        return terms
