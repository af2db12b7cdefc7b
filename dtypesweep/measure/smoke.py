"""The smoke workload: one small block on activations, which is what the default sweep runs."""

import math
from typing import Self

import numpy as np

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.cpu.backend import CpuBackend
from dtypesweep.backends.operators import Operators
from dtypesweep.errors import InputError
from dtypesweep.inputs.calibration import WINDOW, Calibration
from dtypesweep.measure.evaluate import Evaluation, Evaluator
from dtypesweep.measure.request import WorkloadRequest
from dtypesweep.measure.workload import Workload, recipe_settings
from dtypesweep.models.blocks.smoke import run_smoke
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.state_format import StateFormat
from dtypesweep.models.stored import Recipe, StoredModel
from dtypesweep.reference import blocks as reference_blocks
from dtypesweep.reference.operators import TOLERANCE, relative_error
from dtypesweep.spec import seeded
from dtypesweep.spec.smoke import DEFAULT_WIDTH, effective_seed, smoke_input, smoke_master
from dtypesweep.verify.expected import reference_layer_weights
from dtypesweep.verify.verdict import Coverage, Verdict

_MOST_INPUTS = 1 << 25
_CALIBRATION_WINDOWS = 8


def smoke_verdict(model: StoredModel, x: Array, y: Array) -> Verdict:
    error = relative_error(y, reference_blocks.smoke(x, reference_layer_weights(model, 0)))
    failure = None if error <= TOLERANCE else f"output: error {error:.3g} is over {TOLERANCE:g}"
    tokens = x.shape[0] * x.shape[1]
    return Verdict(error, failure, Coverage(1, 1, tokens, tokens))


class _SmokeEvaluator(Evaluator):
    def __init__(self, backend: Backend, x: Array, verify: str, baseline: StoredModel) -> None:
        super().__init__(backend, verify, baseline, chunk_tokens=x.shape[0] * x.shape[1])
        self._x = x

    def run_master(self) -> None:
        weights = MountedWeights(self._backend, self._master_model)
        self._master_output = run_smoke(weights, self._x)
        self._master_verdict = self._verdict(self._master_model, self._master_output)

    def _verdict(self, model: StoredModel, y: Array) -> Verdict | None:
        return None if self._verify == "off" else smoke_verdict(model, self._x, y)

    def _run(self, model: StoredModel, state_format: StateFormat | None) -> Evaluation:
        x, weights = self._x, MountedWeights(self._backend, model, hashing=True)
        y = run_smoke(weights, x)
        rows, master_rows = (output.reshape(-1, x.shape[2]) for output in (y, self._master_output))
        scores = CpuBackend().score(rows, master_rows, np.zeros((len(rows), 1), np.int32))
        return Evaluation(scores.reshape(x.shape[:2]), weights.digest(), self._verdict(model, y))


class SmokeWorkload(Workload):
    @staticmethod
    def read_recipe(request: WorkloadRequest, headers_only: bool = False) -> Recipe:
        source, rounding = request.source, request.rounding
        if source.revision is not None:
            raise InputError(f"{option('revision')} applies only to a hub id")
        master = smoke_master(source.d_model or DEFAULT_WIDTH, source.seed)
        return Recipe(master, rounding.scale or "tensor", rounding.fit, rounding.overrides)

    @classmethod
    def load(cls, request: WorkloadRequest) -> Self:
        source, (batch, length) = request.source, request.scoring.shape(usual_length=3)
        texts = {"text": request.scoring.text, "calibration": request.calibration_text}
        for name, path in (texts | {"tokenizer": source.tokenizer}).items():
            if path is not None:
                raise InputError(
                    f"{option(name)} needs a language model: name one with {option('model')}"
                )
        if batch * length * (width := int(source.d_model or DEFAULT_WIDTH)) > _MOST_INPUTS:
            sizes = " × ".join(map(option, ("batch", "seq_len", "d_model")))
            raise InputError(f"{sizes} is past the limit of {_MOST_INPUTS}")
        recipe, seed = cls.read_recipe(request), effective_seed(width, source.seed)
        calibration, settings = Calibration(None, int(source.seed or 0)), recipe_settings(recipe)
        settings |= {"seed": seed, "seq_len": length, "windows": batch, "text": None, "bos": []}
        if request.calibrating:
            settings["calibration"] = calibration.identity
        inputs = smoke_input(batch, length, width, seed)
        return cls(recipe=recipe, inputs=inputs, settings=settings, calibration=calibration)

    def forward(self, weights: MountedWeights, x: Array) -> Array:
        width = self.master.architecture.width
        if x.shape[2:] != (width,) or not x.size or x.dtype.kind not in "fiu":
            raise InputError(f"x must be numbers [batch, tokens, {width}], not {x.shape}")
        return run_smoke(weights, x.astype(np.float32))

    def evaluator(
        self, backend: Backend, verify: str, baseline: StoredModel | None = None
    ) -> Evaluator:
        baseline = baseline or StoredModel.unrounded(self.master)
        return _SmokeEvaluator(backend, self.inputs, verify, baseline)

    def run_to_calibrate(self, weights: MountedWeights, operators: Operators) -> None:
        shape = _CALIBRATION_WINDOWS, WINDOW, self.master.architecture.width
        drawn = seeded.normal(self.calibration.seed, "calibration", 0, math.prod(shape), 1)
        run_smoke(weights, drawn.reshape(shape), operators)
