"""The operators as kernel launches, for any vendor's driver."""

import copy
import ctypes
import math
import platform
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import astuple, replace
from typing import cast

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import (
    Backend,
    DeviceFacts,
    GenericBackend,
    Identity,
    Recording,
    Work,
)
from dtypesweep.backends.gpu import plans
from dtypesweep.backends.gpu.calibration import DeviceCalibration
from dtypesweep.backends.gpu.driver import Device, Driver
from dtypesweep.backends.gpu.encoder import DeviceEncoder
from dtypesweep.backends.gpu.layout import (
    WARP,
    AttentionOperands,
    DeviceMatrix,
    DeviceTensor,
    Epilogue,
    RoutingOperands,
    ceil_div,
    expert,
    view,
)
from dtypesweep.backends.gpu.linears import Linears
from dtypesweep.backends.gpu.masters import Masters
from dtypesweep.backends.gpu.plans import Plan, format_program
from dtypesweep.backends.gpu.programs import programs_for
from dtypesweep.backends.gpu.runtime import Operand, Runtime, over
from dtypesweep.backends.gpu.scans import ScanLaunch
from dtypesweep.backends.gpu.source import Program
from dtypesweep.backends.operators import (
    SCORE,
    Attend,
    Choices,
    ConvStep,
    ExpertStack,
    Rotary,
    Scan,
    StateRounding,
)
from dtypesweep.backends.shapes import LinearShape, Shape
from dtypesweep.backends.source import sources_digest
from dtypesweep.backends.vendors import FASTEST
from dtypesweep.errors import InputError
from dtypesweep.formats.activations import BFLOAT16, FP8, ActivationFormat
from dtypesweep.formats.codec import Encoded, MatrixSource
from dtypesweep.formats.digest import MatrixHash
from dtypesweep.formats.scalings import Scales
from dtypesweep.formats.storage import Storage
from dtypesweep.spec.blocks import Routing

_ELEMENTWISE = Program.of("elementwise")
_ROUTER_SIDE = 8
_MODEL_SHARE_OF_MEMORY = 0.8
# The rest is for the layer's other weights, and for activations.
_EXPERTS_SHARE_OF_MEMORY = 0.4
_SPARE_SHARE_OF_MEMORY = 0.3
_ROUNDING_SHARE_OF_MEMORY = 0.1
_STREAM_BLOCK_BYTES = 16 << 10
_MOST_FLUSH_BYTES = 512 << 20


def describe(device: Device) -> DeviceFacts:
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


class GpuBackend(GenericBackend[DeviceTensor, DeviceMatrix]):
    chunk_tokens = 4096
    logit_elements = 1 << 26
    makes_weights = True
    _has_coarse_linears = False

    def __init__(self, driver: Driver, device: Device, kernels: str | None, gpus: int) -> None:
        self.device = device
        if device.target.matrix_cores:
            self.kernel_sets = "portable", "matrix"
        self._kernels = kernels or device.target.default_kernels
        if self.kernels not in self.kernel_sets:
            raise InputError(
                f"{option('kernels', 'matrix')}: {device.target.name} has no matrix cores"
            )
        versions = driver.versions()
        warnings = driver.warnings(), driver.graph_warning(versions)
        self.identity = Identity(driver.vendor, describe(device), versions, *warnings, gpus)
        if self._kernels == "matrix" and not (kernels or driver.trusts_matrix_cores):
            # The system's release stands for the kernel driver, whose version HIP doesn't give.
            machine = platform.node(), platform.release(), device
            self.self_test_key = repr((*machine, versions, driver.compiler(), sources_digest()))
        self.flush_bytes = _flush_bytes(device)
        with ExitStack() as owned:
            self.runtime = Runtime(driver, device, lambda: self._masters.drop())
            owned.callback(self.runtime.close)
            self._masters = Masters(self.runtime)
            owned.callback(self._masters.drop)
            free = driver.free_bytes()
            self.model_bytes = free * _MODEL_SHARE_OF_MEMORY
            self.spare_bytes = int(free * _SPARE_SHARE_OF_MEMORY)
            self.rounding_bytes = int(free * _ROUNDING_SHARE_OF_MEMORY)
            self.expert_bytes = int(free * _EXPERTS_SHARE_OF_MEMORY)
            self.expert_activation_bytes = self.expert_bytes // 4
            self._owned = owned.pop_all()
        self._launch = self.runtime.launch
        self._encoder = DeviceEncoder(self.runtime, self._masters, device.processors)
        self.calibration = self._calibration()

    @property
    def kernels(self) -> str:
        return "matrix" if self._kernels == FASTEST else self._kernels

    @property
    def _linears(self) -> Linears:
        return Linears(self.runtime, self.device, self._kernels, self._has_coarse_linears)

    def _calibration(self) -> DeviceCalibration:
        return DeviceCalibration(self.runtime, self._masters, self.device.target, self.kernels)

    def with_kernels(self, kernels: str) -> Backend:
        twin = copy.copy(self)
        twin._kernels = kernels
        twin.calibration = twin._calibration()
        return cast(Backend, twin)

    def with_coarse_linears(self) -> Backend:
        twin = copy.copy(self)
        twin._has_coarse_linears = True
        return cast(Backend, twin)

    def close(self) -> None:
        self._owned.close()

    def trim(self) -> None:
        self.runtime.memory.trim()

    def scope(self, varying: bool | None = None) -> AbstractContextManager[object]:
        return self.runtime.memory.scope(varying)

    def record(self, work: Work) -> Recording:
        return self.runtime.capture(work)

    def expect(self, shapes: Iterable[Shape]) -> None:
        device = self.device
        if self._has_coarse_linears:
            shapes = (replace(k, is_coarse=True) if type(k) is LinearShape else k for k in shapes)
        for program in programs_for(shapes, device.target, device.processors, self._kernels):
            self.runtime.expect(program)

    def announce(self, sources: Iterable[MatrixSource]) -> None:
        self._masters.announce(sources)

    def empty(self, rows: int, columns: int) -> DeviceTensor:
        return self.runtime.empty(rows, columns)

    def upload(self, array: Array) -> DeviceTensor:
        return self.runtime.upload(array)

    def read(self, tensor: DeviceTensor) -> Array:
        with self.scope():
            if not tensor.contiguous:
                self.copy(tensor, tensor := self.empty(*tensor.shape))
            return self.runtime.get(tensor.address, tensor.shape, np.float32)

    def copy(self, source: DeviceTensor, out: DeviceTensor) -> None:
        self._each_element("copy_view", out, source, out)

    def zero(self, tensor: DeviceTensor) -> None:
        # By a kernel, because ROCm 7.0 can lose a memset that was captured in a graph.
        self._each_element("zero_view", tensor, tensor)

    def _each_element(self, kernel: str, like: DeviceTensor, *operands: Operand) -> None:
        if count := math.prod(like.shape):
            self._launch(over(_ELEMENTWISE, count), *operands, *like.shape, kernel=kernel)

    def reader(self, size: int) -> Work:
        blocks = self.empty(size // _STREAM_BLOCK_BYTES, _STREAM_BLOCK_BYTES // 4)
        self.zero(blocks)
        buffer, sink = ctypes.c_void_p(blocks.address), self.runtime.pointer(4)
        plan = Plan(Program.of("stream"), blocks.shape[0], 256)
        return lambda: self._launch(plan, buffer, 1, sink)

    def load(self, encoded: Encoded) -> DeviceMatrix:
        return self._encoder.load(encoded)

    def pack(
        self, source: MatrixSource, storage: Storage, importance: Array | None = None
    ) -> DeviceMatrix:
        return self._encoder.pack(source, storage, importance)

    def unload(self, matrix: DeviceMatrix) -> Encoded:
        return self._encoder.unload(matrix)

    def fit_scales(self, source: MatrixSource, storage: Storage, importance: Array) -> Scales:
        with self.scope():
            return self._encoder.scales(self.pack(source, storage, importance))

    def stack(
        self, matrices: Sequence[DeviceMatrix | None], biases: Sequence[DeviceTensor | None]
    ) -> ExpertStack[DeviceTensor, DeviceMatrix]:
        table = b"".join(map(bytes, map(expert, matrices, biases)))
        return ExpertStack(matrices, biases, self.upload(np.frombuffer(table, np.int32)))

    def hash_matrix(self, matrix: DeviceMatrix) -> MatrixHash:
        return self._encoder.hash(matrix)

    def embed(self, matrix: DeviceMatrix, ids: DeviceTensor, out: DeviceTensor) -> None:
        program, tokens = format_program("embed", matrix.tiling.storage), out.shape[0]
        self._launch(over(program, tokens * matrix.tiling.runs, 128), matrix, ids, out, tokens)

    def rmsnorm(
        self,
        x: DeviceTensor,
        weight: DeviceTensor | None,
        out: DeviceTensor,
        epsilon: float,
        groups: int = 1,
        gate: DeviceTensor | None = None,
    ) -> None:
        plan = Plan(Program.of("rmsnorm"), x.shape[0] * groups, 512)
        self._launch(plan, x, weight, out, groups, x.shape[1] // groups, float(epsilon))
        if gate is not None:
            self._each_element("apply_gate", out, gate, out)

    def round_activations(
        self, x: DeviceTensor, rounding: ActivationFormat, out: DeviceTensor
    ) -> None:
        program, count = Program.of("round_activations"), math.prod(x.shape)
        if rounding.by_token:
            plan, levels = Plan(program, x.shape[0], plans.BLOCK_THREADS), rounding.by_token
            self._launch(
                plan, x, out, rounding == FP8, *levels, x.shape[1], kernel="round_by_token"
            )
        elif rounding.block is None:
            plan, is_bfloat16 = over(program, count), rounding == BFLOAT16
            self._launch(plan, x, out, is_bfloat16, *x.shape, kernel="round_to_floats")
        else:
            plan = over(program, count // rounding.block * WARP)
            fields = rounding.block, rounding.float16_scale, rounding.float16_sum
            self._launch(plan, x, out, *fields, *x.shape, kernel="round_to_blocks")

    def linear(
        self,
        x: DeviceTensor,
        matrix: DeviceMatrix,
        out: DeviceTensor,
        bias: DeviceTensor | None = None,
        residual: DeviceTensor | None = None,
        relu: bool = False,
    ) -> None:
        finish = Epilogue(view(out), view(bias), view(residual), relu)
        self._linears.multiply(x, matrix, finish)

    def small_linear(self, x: DeviceTensor, weight: DeviceTensor, out: DeviceTensor) -> None:
        is_tiled = x.shape[0] >= _ROUTER_SIDE
        kernel, side = ("router_tile", _ROUTER_SIDE) if is_tiled else ("router_logit", 1)
        plan = Plan(Program.of("route"), math.prod(ceil_div(size, side) for size in out.shape), 256)
        self._launch(plan, x, weight, out, x.shape[0], *weight.shape, kernel=kernel)

    def linear_and_conv(
        self,
        x: DeviceTensor,
        matrix: DeviceMatrix,
        projected: DeviceTensor,
        bias: DeviceTensor | None,
        conv: ConvStep[DeviceTensor],
        out: DeviceTensor,
    ) -> None:
        finish = Epilogue(view(projected), view(bias))
        if not self._linears.multiply_and_convolve(x, matrix, finish, conv, out):
            super().linear_and_conv(x, matrix, projected, bias, conv, out)

    def linear_and_scan(
        self,
        x: DeviceTensor,
        matrix: DeviceMatrix,
        bias: DeviceTensor | None,
        scan: Scan[DeviceTensor],
        out: DeviceTensor,
    ) -> None:
        if not ScanLaunch(self.runtime, scan, out).after_linear(x, matrix, bias):
            super().linear_and_scan(x, matrix, bias, scan, out)

    def conv(
        self,
        x: DeviceTensor,
        weight: DeviceTensor,
        bias: DeviceTensor | None,
        state: DeviceTensor,
        out: DeviceTensor,
        sequences: int,
    ) -> None:
        channels, taps = weight.shape
        sizes = sequences, x.shape[0] // sequences, channels
        self._launch(plans.conv(taps, *sizes), x, weight, bias, state, out, *sizes)

    def scan(self, scan: Scan[DeviceTensor], out: DeviceTensor) -> None:
        ScanLaunch(self.runtime, scan, out).unrounded(self.kernels, self.device)

    def rounded_scan(
        self, scan: Scan[DeviceTensor], rounding: StateRounding, out: DeviceTensor
    ) -> None:
        ScanLaunch(self.runtime, scan, out).rounded(rounding)

    def rotary(
        self,
        x: DeviceTensor,
        out: DeviceTensor,
        rotary: Rotary,
        past: DeviceTensor | None = None,
        sequences: int = 1,
    ) -> None:
        plan = over(Program.of("rotary"), x.shape[0] * x.shape[1])
        sizes = rotary.head_width, rotary.rotated, rotary.pairing, rotary.start
        length, scaling = x.shape[0] // sequences, map(float, astuple(rotary.scaling))
        self._launch(plan, x, out, *x.shape, *sizes, float(rotary.base), past, length, *scaling)

    def attention(self, attend: Attend[DeviceTensor], out: DeviceTensor) -> None:
        width, outputs = attend.head_width, math.prod(out.shape)
        queries, kv_heads = attend.length * attend.group, attend.sequences * attend.kv_heads
        plan = plans.attention(width, queries, kv_heads, attend.window, self.device.processors)
        with self.scope():
            rows = plan.splits * queries * kv_heads
            parts = self.empty(rows, width + 2) if plan.splits > 1 else None
            inputs = attend.q, attend.k, attend.v, attend.keys, attend.values, attend.past
            sizes = attend.sequences, attend.length, attend.window, attend.kv_heads, attend.group
            views = tuple(map(view, (*inputs, out, parts)))
            operands = AttentionOperands(views, (*sizes, plan.splits), attend.scale)
            appending = over(plan.program, math.prod(attend.k.shape))
            self._launch(appending, operands, kernel="append_to_cache")
            self._launch(plan, operands)
            finishing = over(plan.program, outputs if parts else 1)
            self._launch(finishing, operands, kernel="finish_attention")

    def activate(
        self, up: DeviceTensor, gate: DeviceTensor | None, gate_factor: float, out: DeviceTensor
    ) -> None:
        self._each_element("activate", out, up, gate, float(gate_factor), out)

    def sigmoid_gate(self, gate: DeviceTensor, out: DeviceTensor) -> None:
        self._each_element("sigmoid_gate", out, gate, gate.shape[1], out)

    def scale_add(
        self, x: DeviceTensor, factor: float, residual: DeviceTensor | None, out: DeviceTensor
    ) -> None:
        self._each_element("scale_add", out, x, float(factor), residual, out)

    def route(
        self,
        x: DeviceTensor,
        router: DeviceTensor,
        correction: DeviceTensor | None,
        routing: Routing,
        out: Choices[DeviceTensor],
    ) -> None:
        program, tokens, experts = Program.of("route"), x.shape[0], router.shape[0]
        self.small_linear(x, router, out.shares)
        counts = routing.chosen, routing.groups, routing.kept_groups
        flags = routing.scoring == "sigmoid", routing.normalised
        choices = RoutingOperands((*flags, *counts), routing.factor)
        plan = Plan(program, tokens, 256)
        self._launch(plan, correction, choices, out.shares, out.experts, experts)

    def linear_by_expert(
        self,
        x: DeviceTensor,
        stack: ExpertStack[DeviceTensor, DeviceMatrix],
        experts: DeviceTensor,
        out: DeviceTensor,
    ) -> None:
        self._linears.multiply_by_expert(x, stack, experts, out)

    def add_experts(
        self,
        x: DeviceTensor,
        choices: Choices[DeviceTensor],
        residual: DeviceTensor | None,
        out: DeviceTensor,
    ) -> None:
        tokens, columns = out.shape
        plan = Plan(_ELEMENTWISE, tokens * ceil_div(columns, 4 * 256), 256)
        inputs = x, choices.experts, choices.shares, x.shape[0] // tokens, residual
        self._launch(plan, *inputs, out, columns, kernel="add_experts")

    def take_rows(self, x: DeviceTensor, ids: DeviceTensor, out: DeviceTensor) -> None:
        self._each_element("take_rows", out, x, ids, out)

    def add_rows(
        self, x: DeviceTensor, ids: DeviceTensor, shares: DeviceTensor, out: DeviceTensor
    ) -> None:
        self._each_element("add_rows", x, x, ids, shares, out)

    def score(self, logits: DeviceTensor, master: DeviceTensor, targets: DeviceTensor) -> Array:
        rows, columns = logits.shape
        with self.scope():
            scores = self.runtime.pointer(rows * SCORE.itemsize)
            plan = Plan(Program.of("score"), rows, 128)
            self._launch(plan, logits, master, targets, columns, scores)
            return self.runtime.get(scores.value, rows, SCORE)
