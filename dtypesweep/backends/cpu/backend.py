"""The CPU backend: NumPy and BLAS in float32. Weights stay packed, and are decoded by slabs."""

import platform
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import numpy as np

from dtypesweep.arrays import Array, position_signs
from dtypesweep.backends.base import (
    DeviceFacts,
    GenericBackend,
    HostTimed,
    Identity,
    Recording,
    Work,
)
from dtypesweep.backends.cpu import attention
from dtypesweep.backends.cpu.scan import recurrence, rounded_recurrence
from dtypesweep.backends.operators import (
    PROBES,
    SCORE,
    Attend,
    Choices,
    ExpertStack,
    Rotary,
    Scan,
    StateRounding,
)
from dtypesweep.formats.activations import ActivationFormat, round_activations
from dtypesweep.formats.codec import Encoded, Encoder, MatrixSource, decode_rows, matrix_shape
from dtypesweep.formats.digest import MatrixHash, hash_matrix
from dtypesweep.formats.storage import Storage
from dtypesweep.parallel import BLOCK_ELEMENTS, core_count, row_blocks, spans, thread_map
from dtypesweep.spec.blocks import Routing

_SLAB_ELEMENTS = 1 << 22


def _processor_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _softplus(x: Array) -> Array:
    result: Array = np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))
    return result


def _silu(x: Array) -> Array:
    result: Array = x * np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    return result


def _log_mass(logits: Array) -> tuple[Array, Array]:
    """Gives each row's log-sum-exp, and its probabilities."""
    peak = logits.max(1, keepdims=True)
    weights = np.exp(logits - peak)
    mass = weights.sum(1, keepdims=True)
    weights /= mass
    return (np.log(mass) + peak)[:, 0], weights


def _among_best(values: Array, count: int) -> Array:
    """Marks each row's largest values. Of equal ones, the first wins."""
    marks: Array = np.argsort(-values, kind="stable").argsort() < count
    return marks


def _finish_scan(scan: Scan[Array], y: Array, out: Array) -> None:
    if scan.skip is not None:
        y += scan.skip.repeat(y.shape[1] // scan.skip.shape[1], axis=1) * scan.u
    out[:] = y if scan.gate is None else y * _silu(scan.gate)


def _step_sizes(scan: Scan[Array]) -> Array:
    delta = scan.delta if scan.delta_bias is None else scan.delta + scan.delta_bias
    return np.clip(_softplus(delta), *scan.delta_limit)


class CpuBackend(GenericBackend[Array, Encoded]):
    chunk_tokens = 2048
    logit_elements = 1 << 24
    flush_bytes = 1 << 28
    has_own_encoder = has_graphs = False
    computes_on_host = True

    def __init__(self) -> None:
        name, target = _processor_name(), platform.machine()
        device = DeviceFacts(name=name, target=target, cores=core_count())
        self.identity = Identity("cpu", device)

    def scope(self, varying: bool = False) -> AbstractContextManager[object]:
        return nullcontext()

    def empty(self, rows: int, columns: int) -> Array:
        return np.empty((rows, columns), np.float32)

    def upload(self, array: Array) -> Array:
        return np.array(array, ndmin=2, order="C")

    def read(self, tensor: Array) -> Array:
        return tensor.copy()

    def copy(self, source: Array, out: Array) -> None:
        out[:] = source

    def zero(self, tensor: Array) -> None:
        tensor.fill(0)

    def pack(self, source: MatrixSource, storage: Storage) -> Encoded:
        return Encoder(source, storage).encode()

    def load(self, encoded: Encoded) -> Encoded:
        return encoded

    def gram(self, left: Array, right: Array, out: Array) -> None:
        out += left.T @ right

    def hash_matrix(self, matrix: Encoded) -> MatrixHash:
        return hash_matrix(matrix)

    def record(self, work: Work) -> Recording:
        return HostTimed(work)

    def reader(self, size: int) -> Work:
        parts = np.array_split(np.ones(size // 8, np.uint64), core_count())
        return lambda: thread_map(np.max, parts)

    def embed(self, matrix: Encoded, ids: Array, out: Array) -> None:
        rows, places = np.unique(ids[:, 0], return_inverse=True)
        decoded = [decode_rows(matrix, slice(row, row + 1)) for row in rows.tolist()]
        out[:] = np.concatenate(decoded)[places]

    def rmsnorm(
        self,
        x: Array,
        weight: Array | None,
        out: Array,
        epsilon: float,
        groups: int = 1,
        gate: Array | None = None,
    ) -> None:
        grouped = x.reshape(len(x), groups, -1)
        mean_square = np.square(grouped).mean(-1, keepdims=True)
        normed = (grouped / np.sqrt(mean_square + np.float32(epsilon))).reshape(x.shape)
        normed = normed if weight is None else normed * weight
        out[:] = normed if gate is None else normed * _silu(gate)

    def round_activations(self, x: Array, rounding: ActivationFormat, out: Array) -> None:
        def round_rows(rows: slice) -> None:
            out[rows] = round_activations(x[rows], rounding)

        thread_map(round_rows, row_blocks(len(out), out.shape[1], BLOCK_ELEMENTS // 4))

    def linear(
        self,
        x: Array,
        matrix: Encoded,
        out: Array,
        bias: Array | None = None,
        residual: Array | None = None,
        relu: bool = False,
    ) -> None:
        for rows in row_blocks(*matrix_shape(matrix), _SLAB_ELEMENTS):
            sums = x @ decode_rows(matrix, rows).T
            if bias is not None:
                sums += bias[:, rows]
            if relu:
                np.maximum(sums, 0, out=sums)
            if residual is not None:
                sums += residual[:, rows]
            out[:, rows] = sums

    def conv(
        self, x: Array, weight: Array, bias: Array | None, state: Array, out: Array, sequences: int
    ) -> None:
        (channels, taps), length = weight.shape, len(x) // sequences
        past = state.reshape(sequences, taps - 1, channels)
        padded = np.concatenate([past, x.reshape(sequences, length, channels)], axis=1)
        sums = np.zeros((sequences, length, channels), np.float32)
        for tap in range(taps):
            sums += padded[:, tap : tap + length] * weight[:, tap].copy()
        if bias is not None:
            sums += bias
        state[:] = padded[:, length:].reshape(state.shape)
        out[:] = _silu(sums).reshape(x.shape)

    def scan(self, scan: Scan[Array], out: Array) -> None:
        _finish_scan(scan, recurrence(scan, _step_sizes(scan)), out)

    def rounded_scan(self, scan: Scan[Array], rounding: StateRounding, out: Array) -> None:
        _finish_scan(scan, rounded_recurrence(scan, _step_sizes(scan), rounding), out)

    def attention(self, attend: Attend[Array], out: Array) -> None:
        attention.attention(attend, out)

    def activate(self, up: Array, gate: Array | None, gate_factor: float, out: Array) -> None:
        def activate_rows(rows: slice) -> None:
            if gate is None:
                out[rows] = np.square(np.maximum(up[rows], 0))
            else:
                out[rows] = _silu(np.float32(gate_factor) * gate[rows]) * up[rows]

        thread_map(activate_rows, row_blocks(len(out), out.shape[1], BLOCK_ELEMENTS // 4))

    def scale_add(self, x: Array, factor: float, residual: Array | None, out: Array) -> None:
        out[:] = np.float32(factor) * x if residual is None else np.float32(factor) * x + residual

    def route(
        self,
        x: Array,
        router: Array,
        correction: Array | None,
        routing: Routing,
        out: Choices[Array],
    ) -> None:
        merits = logits = x @ router.T
        if routing.scoring == "sigmoid":
            merits = scores = np.exp(-_softplus(-logits))
        else:
            scores = _log_mass(logits)[1]
        merits = merits if correction is None else merits + correction
        if routing.kept_groups < routing.groups:
            grouped = merits.reshape(len(x), routing.groups, -1)
            kept = _among_best(np.sort(grouped)[..., -2:].sum(-1), routing.kept_groups)
            merits = np.where(kept[..., None], grouped, -np.inf).reshape(merits.shape)
        chosen = _among_best(merits, routing.chosen)
        out.experts.view(np.int32)[:, 0] = np.nonzero(chosen)[1]
        shares = scores * chosen
        if routing.normalised:
            shares /= shares.sum(1, keepdims=True) + np.float32(1e-20)
        out.shares[:] = shares * np.float32(routing.factor)

    def linear_by_expert(
        self, x: Array, stack: ExpertStack[Array, Encoded], experts: Array, out: Array
    ) -> None:
        for index, (matrix, bias) in enumerate(zip(stack.matrices, stack.biases, strict=True)):
            if matrix and (pairs := np.flatnonzero(experts.view(np.int32) == index)).size:
                rows = self.empty(len(pairs), out.shape[1])
                self.linear(x[pairs // (len(out) // len(x))], matrix, rows, bias)
                out[pairs] = rows

    def add_experts(
        self, x: Array, choices: Choices[Array], residual: Array | None, out: Array
    ) -> None:
        chosen = choices.experts.view(np.int32).reshape(len(out), -1)
        shares = np.take_along_axis(choices.shares, chosen, 1)
        total = np.einsum("tp,tpc->tc", shares, x.reshape(*chosen.shape, -1))
        out[:] = total if residual is None else total + residual

    def take_rows(self, x: Array, ids: Array, out: Array) -> None:
        out[:] = x[ids[:, 0]]

    def add_rows(self, x: Array, ids: Array, shares: Array, out: Array) -> None:
        out[ids[:, 0]] += shares[ids[:, 0]] * x

    def rotary(
        self, x: Array, out: Array, rotary: Rotary, past: Array | None = None, sequences: int = 1
    ) -> None:
        heads = x.reshape(sequences, len(x) // sequences, -1, rotary.head_width)
        pairs, distance = rotary.rotated // 2, rotary.pairing // 2
        frequencies = rotary.base ** (-np.arange(pairs) / distance)
        frequencies *= rotary.scaling.multipliers(frequencies)
        start = rotary.start + (0 if past is None else int(past[0, 0]))
        angles = (start + np.arange(heads.shape[1]))[:, None, None] * frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
        first, second = heads[..., :pairs], heads[..., distance : distance + pairs]
        turned = heads.copy()
        turned[..., :pairs] = first * cos - second * sin
        turned[..., distance : distance + pairs] = second * cos + first * sin
        out[:] = turned.reshape(x.shape)

    def score(self, logits: Array, master: Array, targets: Array) -> Array:
        scores = np.empty(len(logits), SCORE)
        signs = position_signs(logits.shape[1], PROBES).T.copy()

        def score_rows(rows: slice) -> None:
            y, m, record = logits[rows].astype("f8"), master[rows].astype("f8"), scores[rows]
            with np.errstate(invalid="ignore"):
                gap = m - y
                (log_mass, _), (master_log_mass, master_share) = _log_mass(y), _log_mass(m)
                record["sum"] = y.sum(1)
                for name, values in ("squares", y), ("error_squares", gap), ("master_squares", m):
                    record[name] = np.einsum("ij,ij->i", values, values)
                record["probes"] = np.einsum("ij,pj->ip", y, signs)
                record["nll"] = log_mass - np.take_along_axis(y, targets[rows], 1)[:, 0]
                mean_gap = np.einsum("ij,ij->i", master_share, gap)
                record["kl"] = mean_gap + (log_mass - master_log_mass)
                record["agrees"] = y.argmax(1) == m.argmax(1)

        thread_map(score_rows, spans(len(logits), max(1, BLOCK_ELEMENTS // 4 // logits.shape[1])))
        return scores
