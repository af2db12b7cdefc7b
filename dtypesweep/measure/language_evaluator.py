"""Runs a language model's windows in passes, and scores each token against the master's logits."""

import tempfile
from contextlib import closing, nullcontext

import numpy as np
from threadpoolctl import threadpool_limits

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import SCORE, Tensor
from dtypesweep.errors import InputError
from dtypesweep.files import reserved
from dtypesweep.inputs.text import with_prefix
from dtypesweep.inputs.tokenizer_fit import require_fitting_tokenizer
from dtypesweep.measure.evaluate import Evaluation, Evaluator
from dtypesweep.measure.input_survey import survey_inputs
from dtypesweep.measure.workload import Workload
from dtypesweep.models.language import PASS_ELEMENTS, LanguageModel, Pass, Schedule, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.state_format import StateFormat
from dtypesweep.models.stored import StoredModel
from dtypesweep.verify.sample import VerifySample
from dtypesweep.verify.sampler import spread

# The stretches of tokens whose predictions show whether a tokenizer fits: (count, length).
_TOKENIZER_SAMPLE = 16, 8


def _hidden_store(tokens: int, width: int) -> Array:
    if tokens * width <= PASS_ELEMENTS:
        return np.empty((tokens, width), np.float32)
    size = 4 * tokens * width
    try:
        with reserved(size) as file:  # a mapped file that runs out of disk kills the process
            return np.memmap(file, np.float32, "w+", shape=(tokens, width))
    except OSError as error:
        raise InputError(
            f"no room for {size:,} bytes of hidden states in {tempfile.gettempdir()} "
            f"({error.strerror}): set TMPDIR, or score fewer tokens with {option('max_tokens')}"
        ) from error


class LanguageEvaluator(Evaluator):
    def __init__(
        self, backend: Backend, workload: Workload, verify: str, baseline: StoredModel
    ) -> None:
        self._workload, self._tokens = workload, with_prefix(workload.inputs, workload.prefix)
        architecture = workload.master.architecture
        windows, length = self._tokens.shape
        self._schedule = Schedule.of(backend, architecture, windows, length, workload.batch)
        super().__init__(backend, verify, baseline, chunk_tokens=self._schedule.chunks[0].stop)
        self._targets = np.roll(self._tokens, -1, axis=1).reshape(-1, 1)
        self._master = LanguageModel(MountedWeights(backend, self._master_model))
        self._master_hidden = _hidden_store(windows * length, architecture.width)

    def _sampled(
        self, weights: MountedWeights, state_format: StateFormat | None = None
    ) -> tuple[LanguageModel, VerifySample | None]:
        first_run, sample = self._master_verdict is None, None
        if self._verify != "off":
            rounds_state = bool(state_format)
            sample = VerifySample(weights, self._schedule, self._verify, first_run, rounds_state)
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
        only_samples = self._verify == "sample" and not self._backend.needs_blas
        with (
            # An overflow is reported as the row's failure.
            np.errstate(all="ignore") if model.activations else nullcontext(),
            threadpool_limits(1, "blas") if only_samples else nullcontext(),
            closing(hidden_passes(network, self._schedule, self._tokens)) as passes,
        ):
            scores = np.concatenate([self._score(network, *finished) for finished in passes])
        verdict = sample.verdict if sample else None
        scores = self._by_window(scores)
        return Evaluation(scores, weights.digest(), verdict, self._overflow(model, scores))

    def _overflow(self, model: StoredModel, scores: Array) -> str | None:
        broken = np.flatnonzero(~np.isfinite(scores["squares"]).all(1))
        if not (model.activations and broken.size):
            return None
        formats = {name: [rounding] for name, rounding in model.activations.items()}
        unrounded, window = model.with_activations({}), self._tokens[broken[:1]]
        surveyed = survey_inputs(self._backend, unrounded, window, formats).inputs
        faults = (v.fault(model.activations[k]) for k, v in surveyed.items() if v.overflowing)
        return next(faults, None)

    def _score(self, network: LanguageModel, one_pass: Pass, hidden: Tensor) -> Array:
        backend, vocabulary = self._backend, network.architecture.vocabulary
        scores = []
        with network.holding_head(), self._master.holding_head():
            for chunk, rows in network.logit_blocks(one_pass):
                with backend.scope():
                    ops, count = network.watcher.outside_layers(chunk), rows.stop - rows.start
                    logits, master_logits = (backend.empty(count, vocabulary) for _ in range(2))
                    network.logits(ops, hidden[rows, :], logits)
                    master_hidden = backend.upload(self._master_hidden[one_pass.tokens][rows])
                    self._master.logits(backend, master_hidden, master_logits)
                    targets = backend.upload(self._targets[one_pass.tokens][rows])
                    scores.append(ops.score(logits, master_logits, targets))
        return np.concatenate(scores)
