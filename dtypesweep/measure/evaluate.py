"""Runs a workload's stored models, and scores each token against the master's output."""

import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.cpu import CpuBackend
from dtypesweep.backends.operators import SCORE, Tensor
from dtypesweep.errors import InputError
from dtypesweep.inputs.text import with_prefix
from dtypesweep.inputs.tokenizer_fit import require_fitting_tokenizer
from dtypesweep.measure.input_survey import survey_inputs
from dtypesweep.measure.workload import Workload
from dtypesweep.models.blocks.smoke import run_smoke
from dtypesweep.models.language import PASS_ELEMENTS, LanguageModel, Pass, Schedule, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.state_format import StateFormat
from dtypesweep.models.stored import StoredModel
from dtypesweep.reference import blocks as reference_blocks
from dtypesweep.reference.operators import TOLERANCE, relative_error
from dtypesweep.verify.expected import reference_layer_weights
from dtypesweep.verify.sample import VerifySample
from dtypesweep.verify.sampler import spread
from dtypesweep.verify.verdict import Coverage, Status, Verdict

# The stretches of tokens whose predictions show whether a tokenizer fits: (count, length).
_TOKENIZER_SAMPLE = 16, 8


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
    """Models are scored against the master weights, or against `baseline`."""

    def __init__(
        self, backend: Backend, workload: Workload, verify: str, baseline: StoredModel | None = None
    ) -> None:
        self._backend, self._workload, self._verify = backend, workload, verify
        self._master_verdict: Verdict | None = None
        self._master_model = baseline or StoredModel.unrounded(workload.master)
        self._piece_tokens = workload.shape[0] * workload.shape[1]

    def expect(self, models: Iterable[StoredModel]) -> None:
        for model in self._master_model, *models:
            self._backend.expect(model.shapes(self._piece_tokens))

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


def smoke_verdict(model: StoredModel, x: Array, y: Array) -> Verdict:
    error = relative_error(y, reference_blocks.smoke(x, reference_layer_weights(model, 0)))
    failure = None if error <= TOLERANCE else f"output: error {error:.3g} is over {TOLERANCE:g}"
    tokens = x.shape[0] * x.shape[1]
    return Verdict(error, failure, Coverage(1, 1, tokens, tokens))


class _SmokeEvaluator(Evaluator):
    def run_master(self) -> None:
        weights = MountedWeights(self._backend, self._master_model)
        self._master_output = run_smoke(weights, self._workload.inputs)
        self._master_verdict = self._verdict(self._master_model, self._master_output)

    def _verdict(self, model: StoredModel, y: Array) -> Verdict | None:
        return None if self._verify == "off" else smoke_verdict(model, self._workload.inputs, y)

    def _run(self, model: StoredModel, state_format: StateFormat | None) -> Evaluation:
        x, weights = self._workload.inputs, MountedWeights(self._backend, model, hashing=True)
        y = run_smoke(weights, x)
        rows, master_rows = (output.reshape(-1, x.shape[2]) for output in (y, self._master_output))
        scores = CpuBackend().score(rows, master_rows, np.zeros((len(rows), 1), np.int32))
        return Evaluation(scores.reshape(x.shape[:2]), weights.digest(), self._verdict(model, y))


def _hidden_store(tokens: int, width: int) -> Array:
    if tokens * width <= PASS_ELEMENTS:
        return np.empty((tokens, width), np.float32)
    size = 4 * tokens * width
    try:
        with tempfile.TemporaryFile() as file:
            # Reserved now, because a mapped file that runs out of disk kills the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, np.float32, "w+", shape=(tokens, width))
    except OSError as error:
        raise InputError(
            f"no room for {size:,} bytes of hidden states in {tempfile.gettempdir()} "
            f"({error.strerror}): set TMPDIR, or score fewer tokens with {option('max_tokens')}"
        ) from error


class _LanguageEvaluator(Evaluator):
    def __init__(
        self, backend: Backend, workload: Workload, verify: str, baseline: StoredModel | None = None
    ) -> None:
        super().__init__(backend, workload, verify, baseline)
        self._tokens = with_prefix(workload.inputs, workload.prefix)
        architecture = workload.master.architecture
        windows, length = self._tokens.shape
        self._schedule = Schedule.of(backend, architecture, windows, length, workload.batch)
        self._piece_tokens = self._schedule.pieces[0].stop
        self._targets = np.roll(self._tokens, -1, axis=1).reshape(-1, 1)
        self._master = LanguageModel(MountedWeights(backend, self._master_model))
        self._master_hidden = _hidden_store(windows * length, architecture.width)

    def _sampled(
        self, weights: MountedWeights, state_format: StateFormat | None = None
    ) -> tuple[LanguageModel, VerifySample | None]:
        first_run, sample = self._master_verdict is None, None
        if self._verify != "off":
            sample = VerifySample(
                weights, self._schedule, self._verify, first_run, bool(state_format)
            )
        return LanguageModel(weights, sample, state_format), sample

    def run_master(self) -> Array | None:
        network, sample = self._sampled(self._master.weights)
        scores = np.empty(self._tokens.size, SCORE)
        with closing(hidden_passes(network, self._schedule, self._tokens)) as passes:
            for one_pass, hidden in passes:
                self._master_hidden[one_pass.tokens] = self._backend.read(hidden)
                scores[one_pass.tokens] = self._score(network, one_pass, hidden)
        self._master_verdict = sample.verdict if sample else None
        self._require_fitting_tokenizer(network)
        return self._by_window(scores) if self._workload.has_text else None

    def _by_window(self, scores: Array) -> Array:
        """Leaves out BOS's own outputs, so that the same tokens are scored with it and without."""
        return scores.reshape(self._tokens.shape)[:, len(self._workload.prefix) :]

    def _require_fitting_tokenizer(self, network: LanguageModel) -> None:
        tokenizer, master = self._workload.tokenizer, self._workload.master
        if tokenizer is None or master.random or not self._workload.settings["text"]:
            return
        if not len(tokenizer.missing_ids(master.architecture.vocabulary)):
            return
        rows = spread(len(self._master_hidden), *_TOKENIZER_SAMPLE)
        with network.holding_head():
            hidden = self._backend.upload(self._master_hidden[np.r_[tuple(rows)]])
            logits = self._backend.empty(hidden.shape[0], master.architecture.vocabulary)
            network.logits(self._backend, hidden, logits)
            require_fitting_tokenizer(tokenizer, self._backend.read(logits))

    def _run(self, model: StoredModel, state_format: StateFormat | None) -> Evaluation:
        weights = MountedWeights(self._backend, model, hashing=True)
        network, sample = self._sampled(weights, state_format)
        # Between a sample's small products, BLAS's idle threads spin on cores that decoding needs.
        only_samples = self._verify == "sample" and self._backend.identity.backend != "cpu"
        with (
            # An overflow is reported as the row's failure.
            np.errstate(all="ignore") if model.activations else nullcontext(),
            threadpool_limits(1, "blas") if only_samples else nullcontext(),
            closing(hidden_passes(network, self._schedule, self._tokens)) as passes,
        ):
            scores = np.concatenate([self._score(network, *each) for each in passes])
        verdict = sample.verdict if sample else None
        scores = self._by_window(scores)
        return Evaluation(scores, weights.digest(), verdict, self._overflow(model, scores))

    def _overflow(self, model: StoredModel, scores: Array) -> str | None:
        broken = np.flatnonzero(~np.isfinite(scores["squares"]).all(1))
        if not (model.activations and broken.size):
            return None
        formats = {name: [rounding] for name, rounding in model.activations.items()}
        surveyed = survey_inputs(
            self._backend, model.with_activations({}), self._tokens[broken[:1]], formats
        ).inputs
        faults = (
            inputs.fault(model.activations[name])
            for name, inputs in surveyed.items()
            if inputs.overflowing
        )
        return next(faults, None)

    def _score(self, network: LanguageModel, one_pass: Pass, hidden: Tensor) -> Array:
        backend, vocabulary = self._backend, network.architecture.vocabulary
        scores = []
        with network.holding_head(), self._master.holding_head():
            for piece, rows in network.logit_blocks(one_pass):
                with backend.scope():
                    ops, count = network.watcher.outside_layers(piece), rows.stop - rows.start
                    logits, master_logits = (backend.empty(count, vocabulary) for _ in range(2))
                    network.logits(ops, hidden[rows, :], logits)
                    master_hidden = backend.upload(self._master_hidden[one_pass.tokens][rows])
                    self._master.logits(backend, master_hidden, master_logits)
                    targets = backend.upload(self._targets[one_pass.tokens][rows])
                    scores.append(ops.score(logits, master_logits, targets))
        return np.concatenate(scores)


def evaluator(
    backend: Backend, workload: Workload, verify: str, baseline: StoredModel | None = None
) -> Evaluator:
    kind = _SmokeEvaluator if workload.master.is_smoke else _LanguageEvaluator
    return kind(backend, workload, verify, baseline)
