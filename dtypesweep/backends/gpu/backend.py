"""The operators as kernel launches, for any vendor's driver."""

import ctypes
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend, Identity, Product, Work
from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.driver import Device, Driver
from dtypesweep.backends.gpu.layout import (
    STEP,
    TILE_ROWS,
    Epilogue,
    Matrix,
    Range,
    ScanOperands,
    Tensor,
    Tiling,
    ceil_div,
    tiled,
    view,
)
from dtypesweep.backends.gpu.masters import Masters
from dtypesweep.backends.gpu.plans import LinearPlan, Plan, format_program
from dtypesweep.backends.gpu.runtime import Captured, Runtime, over
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.operators import SCORE, Rotary, Scan, ScanSizes
from dtypesweep.errors import InputError
from dtypesweep.formats.codec import Encoded, Encoder, MatrixSource, clipped_extremes
from dtypesweep.formats.digest import MatrixHash
from dtypesweep.formats.storage import Storage

_ELEMENTWISE = Program.of("elementwise")
_STREAM_BLOCK_BYTES = 16 << 10
_MOST_FLUSH_BYTES = 512 << 20
# Several words a thread, so that a small matrix goes round the same loops as a large one.
_DIGEST_BLOCK_BYTES = 32 << 10


def describe(device: Device) -> dict[str, object]:
    return {
        "name": device.name,
        "index": device.index,
        "target": device.target.name,
        "wave": device.target.wave,
        "integrated": device.integrated,
        "memory_bytes": device.memory_bytes,
    }


def _flush_bytes(device: Device) -> int:
    # AMD's last cache is not reported, and is up to 64 times the one that is.
    size = min(128 * device.cache_bytes or _MOST_FLUSH_BYTES, _MOST_FLUSH_BYTES)
    # `bench` holds up to three times this, which must leave a small APU most of its memory.
    size = min(size, device.memory_bytes // 16)
    return ceil_div(size, _STREAM_BLOCK_BYTES) * _STREAM_BLOCK_BYTES


class GpuBackend(Backend[Tensor, Matrix]):
    piece_tokens = 4096
    logit_elements = 1 << 26

    def __init__(self, driver: Driver, device: Device, kernels: str | None, gpus: int) -> None:
        self.device = device
        if device.target.cores:
            self.kernel_choices = "portable", "matrix"
        self.kernels = kernels or driver.default_kernels(device.target)
        if self.kernels not in self.kernel_choices:
            raise InputError(f"--kernels matrix: {device.target.name} has no matrix cores")
        versions = driver.versions()
        doubts = driver.warnings(), driver.graph_warning(versions)
        self.identity = Identity(driver.vendor, describe(device), versions, *doubts, gpus)
        self.flush_bytes = _flush_bytes(device)
        with ExitStack() as owned:
            self.runtime = Runtime(driver, device, lambda: self._masters.drop())
            owned.callback(self.runtime.close)
            self._masters = Masters(self.runtime)
            owned.callback(self._masters.drop)
            self._owned = owned.pop_all()
        self._launch = self.runtime.launch

    def close(self) -> None:
        self._owned.close()

    def trim(self) -> None:
        self.runtime.memory.trim()

    def scope(self) -> AbstractContextManager[object]:
        return self.runtime.memory.scope()

    def record(self, work: Work) -> Captured:
        return self.runtime.capture(work)

    def expect(self, products: Iterable[Product]) -> None:
        for product in products:
            tiling = Tiling(product.storage, product.rows, product.columns)
            self.runtime.expect(format_program("encode", product.storage))
            if product.tokens:
                self.runtime.expect(self.plan(tiling, product.tokens).program)
            else:
                self.runtime.expect(format_program("embed", product.storage))

    def empty(self, rows: int, columns: int) -> Tensor:
        return Tensor(self.runtime.memory.take(4 * rows * columns), (rows, columns), columns)

    def upload(self, array: Array) -> Tensor:
        tensor = self.empty(*np.atleast_2d(array).shape)
        self.runtime.put(tensor.address, array)
        return tensor

    def read(self, tensor: Tensor) -> Array:
        with self.scope():
            if not tensor.contiguous:
                self.copy(tensor, tensor := self.empty(*tensor.shape))
            return self.runtime.get(tensor.address, tensor.shape, np.float32)

    def copy(self, source: Tensor, out: Tensor) -> None:
        rows, columns = out.shape
        if rows:
            plan = over(_ELEMENTWISE, rows * columns)
            self._launch(plan, source, out, rows, columns, kernel="copy_view")

    def zero(self, tensor: Tensor) -> None:
        # By a kernel, because ROCm 7.0 can lose a memset that was captured in a graph.
        if count := math.prod(tensor.shape):
            self._launch(over(_ELEMENTWISE, count), tensor, *tensor.shape, kernel="zero_view")

    def reader(self, size: int) -> Work:
        blocks = self.empty(size // _STREAM_BLOCK_BYTES, _STREAM_BLOCK_BYTES // 4)
        self.zero(blocks)
        buffer, sink = ctypes.c_void_p(blocks.address), self.runtime.pointer(4)
        plan = Plan(Program.of("stream"), blocks.shape[0], 256)
        return lambda: self._launch(plan, buffer, 1, sink)

    def _new_matrix(self, tiling: Tiling) -> Matrix:
        take = self.runtime.memory.take
        return Matrix(tiling, tuple(take(size) if size else 0 for size in tiling.sizes))

    def load(self, encoded: Encoded) -> Matrix:
        tiling, parts = tiled(encoded)
        matrix = self._new_matrix(tiling)
        for address, part in zip(matrix.addresses, parts, strict=True):
            self.runtime.put(address, part)
        return matrix

    def pack(self, source: MatrixSource, storage: Storage) -> Matrix:
        if storage.fit != "absmax":
            return self.load(Encoder(source, storage).encode())
        tiling, program = Tiling(storage, *source.shape), format_program("encode", storage)
        matrix = self._new_matrix(tiling)
        with self.scope():
            ranges = self.runtime.pointer(ctypes.sizeof(Range) * tiling.scale_count)
            master = self._masters.fetch(source)
            operands = matrix, master, Range(*clipped_extremes(source, storage))
            if storage.scale:
                plan, one_scale = over(program, tiling.scale_count), storage.scale == "tensor"
                self._launch(plan, *operands, one_scale, ranges, kernel="fit_groups")
            self._launch(over(program, tiling.tiles * TILE_ROWS * tiling.runs), *operands, ranges)
        return matrix

    def hash_matrix(self, matrix: Matrix) -> MatrixHash:
        tiling = matrix.tiling
        blocks = min(ceil_div(tiling.sizes[0], _DIGEST_BLOCK_BYTES), 8 * self.device.processors)
        plan = Plan(format_program("encode", tiling.storage), blocks, 256)
        with self.scope():
            sums = self.runtime.pointer(blocks * 3 * 8)
            scale_shape = tiling.storage.scale_shape(tiling.rows, tiling.columns)
            self._launch(plan, matrix, *scale_shape, sums, kernel="digest")
            codes, scales, offsets = self.runtime.get(sums.value, (blocks, 3), np.uint64).sum(0)
        return int(codes), int(scales), int(offsets)

    def embed(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        program, tokens = format_program("embed", matrix.tiling.storage), out.shape[0]
        self._launch(over(program, tokens * matrix.tiling.runs, 128), matrix, ids, out, tokens)

    def rmsnorm(
        self,
        x: Tensor,
        weight: Tensor | None,
        out: Tensor,
        epsilon: float,
        groups: int = 1,
        gate: Tensor | None = None,
    ) -> None:
        plan = Plan(Program.of("rmsnorm"), x.shape[0] * groups, 256)
        self._launch(plan, x, weight, out, groups, x.shape[1] // groups, float(epsilon))
        if gate is not None:
            self._launch(
                over(_ELEMENTWISE, math.prod(out.shape)), gate, out, *out.shape, kernel="apply_gate"
            )

    def plan(self, tiling: Tiling, tokens: int, kernels: str | None = None) -> LinearPlan:
        device, kernels = self.device, kernels or self.kernels
        return plans.linear(tiling, tokens, kernels, device.target, device.processors)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> None:
        tokens, rows = out.shape
        plan = self.plan(matrix.tiling, tokens)
        finish = Epilogue(view(out), view(bias), view(residual), relu)
        if plan.program.file == "linear_vector":
            fits_cache = matrix.tiling.sizes[0] <= plans.PREFETCH_BYTES
            self._launch(plan, matrix, x, finish, tokens, fits_cache)
            return
        with self.scope():
            inputs = self._split_inputs(x, plan) if self.kernels == "matrix" else (x,)
            parts = self.empty(plan.parts * tokens, rows) if plan.parts > 1 else None
            store = Epilogue(view(parts)) if parts else finish
            self._launch(plan, matrix, *inputs, store, tokens, plan.part_steps)
            if parts:
                arguments = parts, plan.parts, finish, tokens, rows
                self._launch(over(_ELEMENTWISE, tokens * rows), *arguments, kernel="sum_parts")

    def _split_inputs(self, x: Tensor, plan: LinearPlan) -> tuple[object, ...]:
        steps = ceil_div(x.shape[1], STEP)
        token_steps = ceil_div(x.shape[0], plan.block_tokens) * plan.block_tokens * steps
        terms = self.runtime.pointer(token_steps * STEP * plans.INPUT_TERMS * 2)
        sums = self.runtime.pointer(token_steps * 4)
        program = plans.split_inputs(plan.block_tokens)
        self._launch(over(program, token_steps * 16), x, *x.shape, steps, terms, sums)
        return terms, sums

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        out: Tensor,
        sequences: int,
    ) -> None:
        channels, taps = weight.shape
        sizes = sequences, x.shape[0] // sequences, channels
        self._launch(plans.conv(taps, *sizes), x, weight, bias, state, out, *sizes)

    def scan(self, scan: Scan[Tensor], out: Tensor) -> None:
        size = ScanSizes.of(scan)
        group_channels, shared_decay = size.channels // size.groups, scan.a_log.shape[1] == 1
        groups = size.sequences * size.groups
        inputs = scan.u, scan.delta, scan.a_log, scan.b, scan.c, scan.state
        operands = ScanOperands(
            tuple(map(view, (*inputs, scan.skip, scan.delta_bias, scan.gate, out))),
            (size.length, size.groups, group_channels, size.channels // size.heads),
            scan.delta_limit,
        )
        plan = plans.scan(size.states, shared_decay, size.length, groups, group_channels)
        self._launch(plan, operands)

    def rotary(self, x: Tensor, out: Tensor, rotary: Rotary) -> None:
        plan = over(Program.of("rotary"), x.shape[0] * x.shape[1])
        sizes = rotary.head_width, rotary.rotated, rotary.pairing, rotary.start
        self._launch(plan, x, out, *x.shape, *sizes, float(rotary.base))

    def score(self, logits: Tensor, master: Tensor, targets: Tensor) -> Array:
        rows, columns = logits.shape
        with self.scope():
            scores = self.runtime.pointer(rows * SCORE.itemsize)
            plan = Plan(Program.of("score"), rows, 128)
            self._launch(plan, logits, master, targets, columns, scores)
            return self.runtime.get(scores.value, rows, SCORE)
