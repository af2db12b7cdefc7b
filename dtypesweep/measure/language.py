"""The workload of a language model: a preset or a checkpoint, on a text or on random tokens."""

from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.load import load_master
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.checkpoints.tokenizer_reader import read_tokenizer
from dtypesweep.checkpoints.tokenizer_source import has_tokenizer
from dtypesweep.errors import InputError, warn
from dtypesweep.inputs.calibration import WINDOW, Calibration, choose_windows, token_hash
from dtypesweep.inputs.text import read_text, text_windows
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import Evaluator
from dtypesweep.measure.language_evaluator import LanguageEvaluator
from dtypesweep.measure.request import Calibrating, WorkloadRequest
from dtypesweep.measure.settings import Settings
from dtypesweep.measure.workload import Workload, recipe_settings
from dtypesweep.models.language import LanguageModel, Schedule, hidden_passes
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import Recipe, StoredModel
from dtypesweep.spec import seeded
from dtypesweep.spec.master import Master


def _seed(request: WorkloadRequest, master: Master) -> int | None:
    """Gives None where nothing is drawn."""
    samples_text = request.calibrating and request.calibration_text is None
    if master.random or request.scoring.text is None or samples_text or request.rounding.stochastic:
        return request.source.seed or 0
    if request.source.seed is not None:
        raise InputError(f"{option('seed')} has nothing to draw with a checkpoint and a text")
    return None


def _tokenizer(request: WorkloadRequest, master: Master) -> Tokenizer | None:
    """Sampling does better with one, but only a text or a file cannot do without."""
    source = request.source
    is_named = request.scoring.text or request.calibration_text or source.tokenizer
    is_needed = source.needs_tokenizer and isinstance(master, Checkpoint)
    if is_named or is_needed or (request.calibrating and has_tokenizer(master)):
        return read_tokenizer(master, source.tokenizer)
    return None


def _logits_of(network: LanguageModel, tokens: Array) -> Array:
    backend, architecture = network.backend, network.architecture
    schedule = Schedule.of(backend, architecture, tokens.shape[0], tokens.shape[1], None)
    logits = np.empty((tokens.size, architecture.vocabulary), np.float32)
    with closing(hidden_passes(network, schedule, tokens)) as passes:
        for one_pass, hidden in passes:
            for _, rows in network.logit_blocks(one_pass):
                with network.holding_head():
                    block = backend.empty(rows.stop - rows.start, architecture.vocabulary)
                    network.logits(backend, hidden[rows, :], block)
                    logits[one_pass.tokens][rows] = backend.read(block)
    return logits.reshape(*tokens.shape, -1)


class LanguageWorkload(Workload):
    @staticmethod
    def read_recipe(request: WorkloadRequest, headers_only: bool = False) -> Recipe:
        source, rounding = request.source, request.rounding
        if source.d_model is not None:
            raise InputError(f"{option('d_model')} applies only to {option('model', 'smoke')}")
        master = load_master(source.model, source.seed, source.revision, headers_only)
        for message in master.warnings:
            warn(message)
        return Recipe(master, rounding.scale, rounding.fit, rounding.overrides)

    @classmethod
    def load(cls, request: WorkloadRequest) -> Self:
        scoring, calibration_path = request.scoring, request.calibration_text
        batch, length = scoring.shape(usual_length=128)
        paths = scoring.text, calibration_path
        text, calibration_text = (read_text(path) if path else None for path in paths)
        recipe = cls.read_recipe(request)
        master, vocabulary = recipe.master, recipe.master.architecture.vocabulary
        seed, tokenizer = _seed(request, master), _tokenizer(request, master)
        if text and tokenizer:
            inputs = text_windows(text, tokenizer, vocabulary, length, scoring.max_tokens)
        else:
            inputs = seeded.tokens(seed or 0, batch, length, vocabulary)
        wanted = (request.calibrating or Calibrating()).windows(master.architecture)
        calibration = Calibration(None, int(seed or 0), tokenizer=tokenizer, windows=wanted)
        if calibration_text and tokenizer:
            windows = text_windows(calibration_text, tokenizer, vocabulary, WINDOW, None)
            scored, name = inputs if text else None, str(calibration_path)
            windows = choose_windows(windows, scored, wanted, name)
            calibration = replace(calibration, tokens=windows, source=str(calibration_path))
        settings: Settings = {
            **recipe_settings(recipe),
            "seed": seed,
            "seq_len": inputs.shape[1],
            "windows": inputs.shape[0],
            "text": token_hash(inputs) if text else None,
            "bos": list(calibration.prefix),
        }
        if request.calibrating:
            settings["calibration"] = calibration.identity
        return cls(
            recipe=recipe,
            inputs=inputs,
            batch=scoring.batch,
            has_text=bool(text),
            settings=settings,
            files=[*master.files, *(tokenizer.files if tokenizer else ())],
            calibration=calibration,
            tokenizer=tokenizer,
            prefix=calibration.prefix if text else (),
        )

    def forward(self, weights: MountedWeights, x: Array) -> Array:
        if x.ndim != 2 or not x.size or x.dtype.kind not in "iu":
            raise InputError(f"x must be token ids [batch, tokens], not {x.dtype} {x.shape}")
        if x.min() < 0 or x.max() >= self.master.architecture.vocabulary:
            raise InputError(
                f"token ids must be from 0 to {self.master.architecture.vocabulary - 1}"
            )
        return _logits_of(LanguageModel(weights), x.astype(np.int32))

    def evaluator(
        self, backend: Backend, verify: str, baseline: StoredModel | None = None
    ) -> Evaluator:
        baseline = baseline or StoredModel.unrounded(self.master)
        return LanguageEvaluator(backend, self, verify, baseline)

    def figures(self, scores: Array, master_scores: Array | None) -> dict[str, Any]:
        of_language = metrics.language_metrics(scores, master_scores)
        return super().figures(scores, master_scores) | asdict(of_language)
