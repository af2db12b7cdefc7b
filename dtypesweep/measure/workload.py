"""A model and its input, validated before any device is opened."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from dtypesweep.arguments import check_integer, check_path, check_seed, option
from dtypesweep.arrays import Array
from dtypesweep.checkpoints.checkpoint import Checkpoint
from dtypesweep.checkpoints.load import load_master
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.checkpoints.tokenizer_reader import read_tokenizer
from dtypesweep.checkpoints.tokenizer_source import has_tokenizer
from dtypesweep.errors import InputError, collecting_warnings, warn
from dtypesweep.formats.storage import check_fit, parse_scale
from dtypesweep.inputs.calibration import (
    WINDOW,
    Calibration,
    choose_windows,
    token_hash,
    windows_wanted,
)
from dtypesweep.inputs.text import STANDARD_INPUT, read_text, text_windows
from dtypesweep.measure.settings import Settings
from dtypesweep.models.stored import Recipe
from dtypesweep.spec import seeded
from dtypesweep.spec.master import Master
from dtypesweep.spec.smoke import DEFAULT_WIDTH, LARGEST_WIDTH, effective_seed, smoke_input

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, str] | Iterable[tuple[str, str]]

_MOST_TOKENS = 1 << 24
_MOST_SMOKE_INPUTS = 1 << 25


@dataclass(frozen=True)
class Workload:
    recipe: Recipe
    # Token ids [windows, tokens], or for smoke, activations [batch, tokens, width].
    inputs: Array
    batch: int | None
    has_text: bool
    settings: Settings
    # The files that were found and read, beyond those that the request names.
    files: list[Path]
    warnings: list[str]
    calibration: Calibration
    tokenizer: Tokenizer | None = None
    # The ids that go before each window of `inputs`, and whose outputs are not scored.
    prefix: tuple[int, ...] = ()

    @property
    def master(self) -> Master:
        return self.recipe.master

    @property
    def shape(self) -> tuple[int, int, int]:
        architecture = self.master.architecture
        return (
            self.inputs.shape[0],
            self.inputs.shape[1],
            architecture.vocabulary or architecture.width,
        )


@dataclass(frozen=True)
class WorkloadRequest:
    """The options that say what to compute, named as on the command line."""

    model: PathLike = "smoke"
    seed: int | None = None
    d_model: int | None = None
    seq_len: int | None = None
    batch: int | None = None
    text: PathLike | None = None
    tokenizer: PathLike | None = None
    revision: str | None = None
    max_tokens: int | None = None
    scale: str | None = None
    fit: str = "absmax"
    overrides: Overrides = ()
    calibration: PathLike | None = None
    # `quantize` calibrates to choose a mix, samples text to score, and writes the tokenizer.
    for_quantize: bool = False
    # `state` draws from the seed too, to round stochastically.
    rounds_stochastically: bool = False

    def __post_init__(self) -> None:
        check_integer(
            "seq_len",
            self.seq_len,
            1 if self.text is None and not self.for_quantize else 2,
            _MOST_TOKENS,
        )
        check_integer("batch", self.batch, 1, _MOST_TOKENS)
        check_integer("max_tokens", self.max_tokens, 2, _MOST_TOKENS)
        check_integer("d_model", self.d_model, 1, LARGEST_WIDTH)
        check_seed(self.seed)
        check_path("model", "" if self.model is None else self.model)
        for name in "text", "tokenizer", "revision", "calibration":
            check_path(name, getattr(self, name))
        for name in "text", "calibration":
            if getattr(self, name) is not None and self.model == "smoke":
                raise InputError(
                    f"{option(name)} needs a language model: name one with {option('model')}"
                )
        needless = {
            "tokenizer": self.text is None and (not self._calibrates or self.model == "smoke"),
            "max_tokens": self.text is None,
        }
        for name, is_needless in needless.items():
            if is_needless and getattr(self, name) is not None:
                raise InputError(f"{option(name)} applies only with {option('text')}")
        if self.calibration is not None and not self._calibrates:
            raise InputError(f"{option('calibration')} applies only with {option('fit', 'gptq')}")
        if self.text == self.calibration == STANDARD_INPUT:
            raise InputError("standard input can hold only one of the two texts")
        if self.scale is not None:
            parse_scale(self.scale)
        check_fit(self.fit)

    def recipe(self, headers_only: bool = False) -> Recipe:
        master = load_master(self.model, self.seed, self.d_model, self.revision, headers_only)
        for message in master.warnings:
            warn(message)
        return Recipe(master, self.scale, self.fit, self.overrides)

    @property
    def _calibrates(self) -> bool:
        return self.fit == "gptq" or self.for_quantize

    def _seed(self, master: Master) -> int | None:
        """Gives None where nothing is drawn."""
        if master.is_smoke:
            return effective_seed(master.architecture.width, self.seed)
        samples_text = self._calibrates and self.calibration is None
        if master.random or self.text is None or samples_text or self.rounds_stochastically:
            return self.seed or 0
        if self.seed is not None:
            raise InputError(f"{option('seed')} has nothing to draw with a checkpoint and a text")
        return None

    def _tokenizer(self, master: Master) -> Tokenizer | None:
        """Sampling does better with one, but only a text or a file cannot do without."""
        is_named = any(each is not None for each in (self.text, self.calibration, self.tokenizer))
        is_written = self.for_quantize and isinstance(master, Checkpoint)
        if is_named or is_written or (self._calibrates and has_tokenizer(master)):
            return read_tokenizer(master, self.tokenizer)
        return None

    def load(self) -> Workload:
        with collecting_warnings(warnings := list[str]()):
            return self._load(warnings)

    def _load(self, warnings: list[str]) -> Workload:
        smoke = self.model == "smoke"
        length, batch = int(self.seq_len or (3 if smoke else 128)), int(self.batch or 1)
        tokens = f"{option('batch')} × {option('seq_len')}"
        if self.text is None and batch * length > _MOST_TOKENS:
            raise InputError(f"{tokens} is past the limit of {_MOST_TOKENS} tokens")
        if smoke and batch * length * int(self.d_model or DEFAULT_WIDTH) > _MOST_SMOKE_INPUTS:
            limit = f"past the limit of {_MOST_SMOKE_INPUTS}"
            raise InputError(f"{tokens} × {option('d_model')} is {limit}")
        text, calibration_text = (
            None if path is None else read_text(path) for path in (self.text, self.calibration)
        )
        recipe = self.recipe()
        master, architecture = recipe.master, recipe.master.architecture
        seed, tokenizer = self._seed(master), self._tokenizer(master)
        if smoke:
            inputs = smoke_input(batch, length, architecture.width, seed)
        elif text and tokenizer:
            inputs = text_windows(text, tokenizer, architecture.vocabulary, length, self.max_tokens)
        else:
            inputs = seeded.tokens(self.seed or 0, batch, length, architecture.vocabulary)
        calibration = Calibration(None, int(self.seed or 0), tokenizer=tokenizer)
        if calibration_text and tokenizer:
            windows = choose_windows(
                text_windows(calibration_text, tokenizer, architecture.vocabulary, WINDOW, None),
                inputs if text else None,
                windows_wanted(architecture),
                str(self.calibration),
            )
            calibration = replace(calibration, tokens=windows, source=str(self.calibration))
        settings: Settings = {
            **recipe_settings(recipe),
            "seed": seed,
            "seq_len": inputs.shape[1],
            "windows": inputs.shape[0],
            "text": token_hash(inputs) if text else None,
            "bos": list(calibration.prefix),
        }
        if self._calibrates:
            settings["calibration"] = calibration.identity
        return Workload(
            recipe=recipe,
            inputs=inputs,
            batch=self.batch,
            has_text=bool(text),
            settings=settings,
            files=[*master.files, *(tokenizer.files if tokenizer else ())],
            warnings=warnings,
            calibration=calibration,
            tokenizer=tokenizer,
            prefix=calibration.prefix if text else (),
        )


def recipe_settings(recipe: Recipe) -> Settings:
    return {
        "model": recipe.master.identity,
        "random_weights": recipe.master.random,
        "d_model": recipe.master.architecture.width,
        "scale": recipe.scale,
        "fit": recipe.fit,
        "set": {name: dtype.name for name, dtype in sorted(recipe.held.items())},
    }
