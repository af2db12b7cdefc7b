"""Operators that run on a backend and are compared with the reference, on the backend's inputs."""

import math
from collections.abc import Callable
from functools import partial, partialmethod

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend, Recording, Work
from dtypesweep.backends.operators import PROBES, Choices, Matrix, OperatorProxy, Tensor
from dtypesweep.formats.stored_matrix import StoredMatrix
from dtypesweep.reference import operators as reference
from dtypesweep.reference.operators import SCAN_TOLERANCE, TOLERANCE
from dtypesweep.spec.blocks import Routing
from dtypesweep.verify.operators import VERIFIERS
from dtypesweep.verify.sampler import Sampler, spread
from dtypesweep.verify.verdict import Verdict

_SCORE_FLOOR = 1e-4


class Verifier(OperatorProxy):
    """`origin` gives the stored matrix behind one that is on the backend."""

    def __init__(
        self,
        backend: Backend,
        origin: Callable[[Matrix], StoredMatrix] | None = None,
        whole: bool = False,
    ) -> None:
        super().__init__(backend)
        self._backend, self.sample = backend, Sampler(backend, whole, origin)
        self.where = ""
        self.verdict = Verdict(0.0, None)
        # What the last routing gave.
        self.shares: Tensor | None = None

    def __getattr__(self, name: str) -> object:
        return partial(self._verify, name) if name in VERIFIERS else super().__getattr__(name)

    def _verify(self, name: str, *arguments: object, **keywords: object) -> None:
        title, verify = VERIFIERS[name]
        for output in verify(self.sample, *arguments, **keywords):
            what = title if output.label == "out" else f"{title} {output.label}"
            self._judge(what + self.where, output.error(), 0 if output.exact else output.tolerance)

    # A proxy would run these in parts, and so leave the backend's own unchecked.
    linear_and_conv = partialmethod(_verify, "linear_and_conv")
    linear_and_scan = partialmethod(_verify, "linear_and_scan")

    def _judge(self, what: str, error: float, tolerance: float = TOLERANCE) -> None:
        complaint = f"{what}: error {error:.3g} is over {tolerance:.3g}"
        failure = complaint if error > tolerance else None
        self.verdict = Verdict(max(self.verdict.error, error), self.verdict.failure or failure)

    def _compare(self, what: str, actual: Array, expected: Array, limit: float = TOLERANCE) -> None:
        self._judge(what + self.where, reference.relative_error(actual, expected), limit)

    def zero(self, tensor: Tensor) -> None:
        self._backend.zero(tensor)
        self._compare("zeroed state", self.sample.tokens(tensor), np.zeros(1), 0)

    def uploaded(self, name: str, tensor: Tensor, values: Array) -> None:
        self._compare(f"upload of {name}", self.sample.read(tensor).ravel(), values.ravel(), 0)

    def whole_layer(self, before: Array, out: Tensor, expected: Array) -> None:
        """Judges what the layer added, so that the residual stream cannot hide an error."""
        added = expected - before
        error = reference.relative_error(self.sample.read(out) - reference.wide(before), added)
        # Adding to the stream rounds once in float32, however small the addition is.
        rounding = reference.relative_error(added + expected * 2.0**-24, added)
        error = max(error - rounding, 0.0) if error < math.inf else error
        self._judge(f"whole layer{self.where}", error, SCAN_TOLERANCE)

    def record(self, work: Work, out: Tensor, reset: Work = lambda: None) -> Recording:
        """`out` holds what `work` gave under verification. Its recording must give that again."""
        verified = self.sample.tokens(out)
        recording = self._backend.record(work)
        self._backend.zero(out)
        reset()
        recording.replay()
        self._compare("replay", self.sample.tokens(out), verified)
        return recording

    def route(
        self,
        x: Tensor,
        router: Tensor,
        correction: Tensor | None,
        routing: Routing,
        out: Choices[Tensor],
    ) -> None:
        self._verify("route", x, router, correction, routing, out)
        self.shares = out.shares

    def score(self, logits: Tensor, master: Tensor, targets: Tensor) -> Array:
        scores = self._backend.score(logits, master, targets)
        for run in spread(len(scores), 2, 1):
            y, m, ids = (self.sample.read(tensor, run) for tensor in (logits, master, targets))
            with np.errstate(invalid="ignore"):
                expected = reference.score(y, m, ids.view(np.int32), PROBES)
            for name, values in expected.items():
                # The floor keeps float64's own rounding of a KL near zero from counting.
                gap = reference.relative_error(scores[run][name] - values, np.zeros(1))
                size = max(float(np.linalg.norm(values)), _SCORE_FLOOR)
                self._judge(f"metric {name}", gap / size)
        return scores
