"""Operators that run on a backend and are compared with the reference, on the backend's inputs.

A bias, residual or skip term could dwarf an error, so such an operator is also run without it.
The reference decodes matrices for itself, from the host's encoding of the master.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend, Recording, Work
from dtypesweep.backends.operators import ALL, PROBES, Matrix, Operators, Scan, ScanSizes, Tensor
from dtypesweep.formats.stored_matrix import StoredMatrix
from dtypesweep.parallel import row_blocks, spans
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import DECAY_ROUNDING, SCAN_TOLERANCE, TOLERANCE
from dtypesweep.verify.expected import conv_reference, reference_rows, scan_reference
from dtypesweep.verify.verdict import Verdict

# A sample is some stretches, spread evenly from the first element to the last: (count, length).
TOKEN_SAMPLE = 3, 8
ROW_SAMPLE = 8, 64
_CHANNEL_SAMPLE = 2, 16
_SCORE_FLOOR = 1e-4


def _spread(count: int, runs: int, length: int) -> list[slice]:
    if count <= runs * length:
        return [slice(0, count)]
    starts = ((count - length) * run // (runs - 1) for run in range(runs))
    return [slice(start, start + length) for start in starts]


class Verifier(Operators):
    """`origin` gives the stored matrix behind one that is on the backend."""

    def __init__(
        self,
        backend: Backend,
        origin: Callable[[Matrix], StoredMatrix] | None = None,
        whole: bool = False,
    ) -> None:
        self._backend, self._origin, self._whole = backend, origin, whole
        self.where = ""
        self.verdict = Verdict(0.0, None)

    def _judge(self, what: str, error: float, tolerance: float = TOLERANCE) -> None:
        failure = (
            f"{what}: error {error:.3g} is over {tolerance:.3g}" if error > tolerance else None
        )
        self.verdict = Verdict(max(self.verdict.error, error), self.verdict.failure or failure)

    def _compare(self, what: str, actual: Array, expected: Array, limit: float = TOLERANCE) -> None:
        self._judge(what + self.where, reference.relative_error(actual, expected), limit)

    def runs(self, count: int, sample: tuple[int, int]) -> list[slice]:
        return [slice(0, count)] if self._whole else _spread(count, *sample)

    def _tokens(self, tensor: Tensor) -> Array:
        runs = self.runs(tensor.shape[0], TOKEN_SAMPLE)
        return np.vstack([self._backend.read(tensor[run, :]) for run in runs])

    def _read(self, tensor: Tensor, rows: slice = ALL, columns: slice = ALL) -> Array:
        return self._backend.read(tensor[rows, columns])

    def _read_optional(self, tensor: Tensor | None, columns: slice = ALL) -> Array | None:
        return None if tensor is None else self._read(tensor, ALL, columns)

    def _stored(self, matrix: Matrix) -> StoredMatrix:
        assert self._origin, "a matrix cannot be verified without its origin"
        return self._origin(matrix)

    def empty(self, rows: int, columns: int) -> Tensor:
        return self._backend.empty(rows, columns)

    def zero(self, tensor: Tensor) -> None:
        self._backend.zero(tensor)
        self._compare("zeroed state", self._tokens(tensor), np.zeros(1), 0)

    def uploaded(self, name: str, tensor: Tensor, values: Array) -> None:
        self._compare(f"upload of {name}", self._read(tensor).ravel(), values.ravel(), 0)

    def whole_layer(self, before: Array, out: Tensor, expected: Array) -> None:
        """Judges what the layer added, so that the residual stream cannot hide an error."""
        error = reference.relative_error(
            self._read(out) - reference.wide(before), expected - before
        )
        # Adding to the stream rounds once in float32, however small the addition is.
        rounding = reference.relative_error(
            expected - before + expected * 2.0**-24, expected - before
        )
        self._judge(
            f"whole layer{self.where}",
            max(error - rounding, 0.0) if error < math.inf else error,
            SCAN_TOLERANCE,
        )

    def record(self, work: Work, out: Tensor, reset: Work = lambda: None) -> Recording:
        """`out` holds what `work` gave under verification. Its recording must give that again."""
        verified = self._tokens(out)
        recording = self._backend.record(work)
        self._backend.zero(out)
        reset()
        recording.replay()
        self._compare("replay", self._tokens(out), verified)
        return recording

    def embed(self, matrix: Matrix, ids: Tensor, out: Tensor) -> None:
        self._backend.embed(matrix, ids, out)
        stored = self._stored(matrix)
        rows, places = np.unique(self._tokens(ids).view(np.int32)[:, 0], return_inverse=True)
        expected = reference_rows(stored, [slice(row, row + 1) for row in rows.tolist()])
        self._compare(f"embedding by {stored.master.name}", self._tokens(out), expected[places])

    def rmsnorm(
        self,
        x: Tensor,
        weight: Tensor | None,
        out: Tensor,
        epsilon: float,
        groups: int = 1,
        gate: Tensor | None = None,
    ) -> None:
        gates = None if gate is None else self._tokens(gate)
        expected = reference.rmsnorm(
            self._tokens(x), self._read_optional(weight), epsilon, groups, gates
        )
        self._backend.rmsnorm(x, weight, out, epsilon, groups, gate)
        self._compare("rmsnorm", self._tokens(out), expected)

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        relu: bool = False,
    ) -> None:
        stored = self._stored(matrix)
        inputs = reference.wide(self._tokens(x))
        runs = self.runs(out.shape[1], ROW_SAMPLE)
        if self._whole:
            runs = row_blocks(out.shape[1], x.shape[1])
        rows = np.r_[tuple(runs)]
        product = np.hstack(
            [
                reference.linear(inputs, reference_rows(stored, runs[span]))
                for span in spans(len(runs), 16)
            ]
        )
        expected = reference.finish_linear(
            product,
            None if bias is None else self._read(bias)[:, rows],
            None if residual is None else self._tokens(residual)[:, rows],
            relu,
        )
        if expected is not product:
            with self._backend.scope():
                bare = self.empty(*out.shape)
                self._backend.linear(x, matrix, bare)
                self._compare(
                    f"linear by {stored.master.name}", self._tokens(bare)[:, rows], product
                )
        self._backend.linear(x, matrix, out, bias, residual, relu)
        self._compare(f"linear by {stored.master.name}", self._tokens(out)[:, rows], expected)

    def conv(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state: Tensor,
        out: Tensor,
        sequences: int,
    ) -> None:
        runs = self.runs(x.shape[1], _CHANNEL_SAMPLE)
        before = [self._read(state, ALL, run) for run in runs]
        self._backend.conv(x, weight, bias, state, out, sequences)
        for run, past in zip(runs, before, strict=True):
            operands = self._read(x, ALL, run), self._read(weight, run)
            expected, past = conv_reference(
                *operands, self._read_optional(bias, run), past, sequences
            )
            self._compare("convolution", self._read(out, ALL, run), expected)
            self._compare("convolution state", self._read(state, ALL, run), past)

    def scan(self, scan: Scan[Tensor], out: Tensor) -> None:
        with self._backend.scope():
            checks = []
            for part, tokens, channels in self._scan_parts(scan):
                state, bare = self.empty(*part.state.shape), self.empty(*part.u.shape)
                self._backend.copy(part.state, state)
                self._backend.scan(replace(part, state=state, skip=None, gate=None), bare)
                checks.append((part.map(self._read), (bare, out[tokens, channels], part.state)))
            self._backend.scan(scan, out)
            for inputs, outputs in checks:
                self._compare_scan(inputs, [*map(self._read, outputs)])

    def _compare_scan(self, inputs: Scan[Array], outputs: list[Array]) -> None:
        expected = scan_reference(inputs)
        errors = [*map(reference.relative_error, outputs, expected)]
        drifts = [0.0] * len(errors)
        if SCAN_TOLERANCE < max(errors) < math.inf:
            # A state that hardly decays compounds the rounding of its decay, step after step.
            drifts = [
                *map(reference.relative_error, scan_reference(inputs, DECAY_ROUNDING), expected)
            ]
        for error, drift in zip(errors, drifts, strict=True):
            self._judge(f"scan{self.where}", error, SCAN_TOLERANCE + drift)

    def _scan_parts(self, scan: Scan[Tensor]) -> list[tuple[Scan[Tensor], slice, slice]]:
        """Some heads of one group of one sequence are a scan of their own."""
        if self._whole:
            return [(scan, ALL, ALL)]
        size = ScanSizes.of(scan)
        width, group_heads = size.channels // size.heads, size.heads // size.groups
        count = min(max(1, _CHANNEL_SAMPLE[1] // width), group_heads)
        parts = []
        for sequence, first in {(0, 0), (size.sequences - 1, size.heads - count)}:
            tokens = slice(sequence * size.length, (sequence + 1) * size.length)
            heads = slice(first, first + count)
            # Within one wide head, only its first or last channels.
            taken = min(count * width, _CHANNEL_SAMPLE[1]) if count == 1 else count * width
            start = heads.stop * width - taken if first else 0
            channels = slice(start, start + taken)
            group = first // group_heads
            states = slice(group * size.states, (group + 1) * size.states)
            state_start = sequence * size.channels + start
            state_rows = slice(state_start, state_start + taken)
            index = {
                "u": (tokens, channels),
                "gate": (tokens, channels),
                "delta": (tokens, heads),
                "a_log": (heads, ALL),
                "b": (tokens, states),
                "c": (tokens, states),
                "state": (state_rows, ALL),
                "skip": (ALL, heads),
                "delta_bias": (ALL, heads),
            }
            views = {name: tensor[index[name]] for name, tensor in scan.tensors().items()}
            parts.append((Scan(**views, delta_limit=scan.delta_limit), tokens, channels))
        return parts

    def score(self, logits: Tensor, master: Tensor, targets: Tensor) -> Array:
        scores = self._backend.score(logits, master, targets)
        for run in _spread(len(scores), 2, 1):
            y, m, ids = (self._read(tensor, run) for tensor in (logits, master, targets))
            with np.errstate(invalid="ignore"):
                expected = reference.score(y, m, ids.view(np.int32), PROBES)
            for name, values in expected.items():
                # The floor keeps float64's own rounding of a KL near zero from counting.
                gap = reference.relative_error(scores[run][name] - values, np.zeros(1))
                self._judge(
                    f"metric {name}", gap / max(float(np.linalg.norm(values)), _SCORE_FLOOR)
                )
        return scores
