"""Runs a workload's stored models, and scores each token against the master's output."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.models.state_format import StateFormat
from dtypesweep.models.stored import StoredModel
from dtypesweep.verify.verdict import Status, Verdict


@dataclass(frozen=True)
class Evaluation:
    scores: Array  # SCORE records, [windows, tokens]
    digest: str
    verdict: Verdict | None
    # Why the output is not finite, where the format is the cause and the backend is not.
    overflow: str | None = None

    @property
    def outcome(self) -> tuple[Status, str | None, float | None]:
        """Gives a row's status, message and kernel error."""
        verdict = self.verdict
        if self.overflow:
            return "fail", self.overflow, None
        if verdict and verdict.failure:
            return "fail", verdict.failure, verdict.error
        error = verdict.error if verdict else None
        # A sample can miss the place where the output went wrong, but not that it did.
        if not np.isfinite(self.scores["squares"]).all():
            return "fail", "the output holds a NaN or an infinity", error
        return "pass" if verdict else "unverified", None, error


class Evaluator(ABC):
    """Scores models against `baseline`, which is usually the master weights."""

    def __init__(
        self, backend: Backend, verify: str, baseline: StoredModel, chunk_tokens: int
    ) -> None:
        self._backend, self._verify, self._master_model = backend, verify, baseline
        self._chunk_tokens = chunk_tokens
        self._master_verdict: Verdict | None = None

    def expect(self, models: Iterable[StoredModel]) -> None:
        for model in self._master_model, *models:
            self._backend.expect(model.shapes(self._chunk_tokens))

    @abstractmethod
    def run_master(self) -> Array | None:
        """Call this first. With a text, it returns the master's own scores."""

    @abstractmethod
    def _run(self, model: StoredModel, state_format: StateFormat | None) -> Evaluation: ...

    def run(self, model: StoredModel, state_format: StateFormat | None = None) -> Evaluation:
        """Every figure is measured against the master, so a wrong master fails every model."""
        evaluation = self._run(model, state_format)
        verdict, master = evaluation.verdict, self._master_verdict
        if verdict and master and master.failure and not verdict.failure:
            failure = f"with the master weights: {master.failure}"
            return replace(evaluation, verdict=replace(verdict, failure=failure))
        return evaluation
