"""A model and its input, validated before any device is opened."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from dtypesweep.arguments import option
from dtypesweep.arrays import Array
from dtypesweep.backends.base import Backend
from dtypesweep.backends.operators import Operators
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError
from dtypesweep.inputs.calibration import Calibration
from dtypesweep.measure import metrics
from dtypesweep.measure.evaluate import Evaluator
from dtypesweep.measure.request import WorkloadRequest
from dtypesweep.measure.settings import Settings
from dtypesweep.models.mounted import MountedWeights
from dtypesweep.models.stored import Recipe, StoredModel
from dtypesweep.spec.master import Master

# NumPy takes about as long to encode and decode a weight as to use it for this many tokens.
_ENCODING_AS_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Workload(ABC):
    recipe: Recipe
    # [windows, tokens] of token ids, or [windows, tokens, width] of activations.
    inputs: Array
    settings: Settings
    calibration: Calibration
    batch: int | None = None
    has_text: bool = False
    tokenizer: Tokenizer | None = None
    # The ids that go before each window of `inputs`, and whose outputs are not scored.
    prefix: tuple[int, ...] = ()
    # The files that were found and read, beyond those that the request names.
    files: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @staticmethod
    @abstractmethod
    def read_recipe(request: WorkloadRequest, headers_only: bool = False) -> Recipe: ...

    @classmethod
    @abstractmethod
    def load(cls, request: WorkloadRequest) -> Self: ...

    @abstractmethod
    def forward(self, weights: MountedWeights, x: Array) -> Array:
        """Runs on a user's input, which it checks first."""

    @abstractmethod
    def evaluator(
        self, backend: Backend, verify: str, baseline: StoredModel | None = None
    ) -> Evaluator: ...

    def described(self, **settings: Any) -> dict[str, Any]:
        """Gives the fields with which a report starts. `settings` are the command's own."""
        settings = {**self.settings, **settings}
        return {"source": self.master.source, "settings": settings, "warnings": [*self.warnings]}

    def figures(self, scores: Array, master_scores: Array | None) -> dict[str, Any]:
        """Gives a row's figures, by their names in the report."""
        return asdict(metrics.output_metrics(scores))

    def run_to_calibrate(self, weights: MountedWeights, operators: Operators) -> None:
        """Runs on activations of its own. A model of tokens is calibrated a layer at a time."""
        raise NotImplementedError

    @property
    def work(self) -> int:
        """Estimates one dtype's multiply-adds.

        Calibration is left out, so that all commands score a model's text on the same kernels.
        """
        tokens: int = self.inputs.shape[0] * self.inputs.shape[1] + _ENCODING_AS_TOKENS
        return tokens * sum(tensor.size for tensor in self.master.tensors.values())

    @property
    def takes_tokens(self) -> bool:
        return self.inputs.ndim == 2

    def require_language(self, purpose: str) -> None:
        if not self.takes_tokens:
            raise InputError(f"{purpose} needs a language model: name one with {option('model')}")

    @property
    def master(self) -> Master:
        return self.recipe.master

    @property
    def shape(self) -> tuple[int, int, int]:
        """Gives the shape of the output."""
        (windows, length), model = self.inputs.shape[:2], self.master.architecture
        return windows, length, model.vocabulary or model.width


def recipe_settings(recipe: Recipe) -> Settings:
    return {
        "model": recipe.master.identity,
        "random_weights": recipe.master.random,
        "d_model": recipe.master.architecture.width,
        "scale": recipe.scale,
        "fit": recipe.fit,
        "set": {name: dtype.name for name, dtype in sorted(recipe.overridden.items())},
    }
