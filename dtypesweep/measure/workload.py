"""A model and its input, validated before any device is opened."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from dtypesweep.arguments import check_integer, check_path, check_seed, option
from dtypesweep.arrays import Array
from dtypesweep.checkpoints.load import load_master
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.storage import check_fit, parse_scale
from dtypesweep.inputs.text import read_text, text_windows
from dtypesweep.inputs.tokenizer import find_tokenizer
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

    def __post_init__(self) -> None:
        check_integer("seq_len", self.seq_len, 1 if self.text is None else 2, _MOST_TOKENS)
        check_integer("batch", self.batch, 1, _MOST_TOKENS)
        check_integer("max_tokens", self.max_tokens, 2, _MOST_TOKENS)
        check_integer("d_model", self.d_model, 1, LARGEST_WIDTH)
        check_seed(self.seed)
        check_path("model", "" if self.model is None else self.model)
        for name in "text", "tokenizer", "revision":
            check_path(name, getattr(self, name))
        if self.text is not None and self.model == "smoke":
            raise InputError(
                f"{option('text')} needs a language model: name one with {option('model')}"
            )
        for name in "tokenizer", "max_tokens":
            if getattr(self, name) is not None and self.text is None:
                raise InputError(f"{option(name)} applies only with {option('text')}")
        if self.scale is not None:
            parse_scale(self.scale)
        check_fit(self.fit)

    def recipe(self, headers_only: bool = False) -> Recipe:
        master = load_master(self.model, self.seed, self.d_model, self.revision, headers_only)
        for message in master.warnings:
            warn(message)
        return Recipe(master, self.scale, self.fit, self.overrides)

    def load(self) -> Workload:
        smoke = self.model == "smoke"
        length, batch = int(self.seq_len or (3 if smoke else 128)), int(self.batch or 1)
        tokens = f"{option('batch')} × {option('seq_len')}"
        if self.text is None and batch * length > _MOST_TOKENS:
            raise InputError(f"{tokens} is past the limit of {_MOST_TOKENS} tokens")
        if smoke and batch * length * int(self.d_model or DEFAULT_WIDTH) > _MOST_SMOKE_INPUTS:
            limit = f"past the limit of {_MOST_SMOKE_INPUTS}"
            raise InputError(f"{tokens} × {option('d_model')} is {limit}")
        doubts: list[str] = []
        text = None if self.text is None else read_text(self.text, doubts.append)
        recipe = self.recipe()
        master, architecture = recipe.master, recipe.master.architecture
        seed: int | None = self.seed or 0
        files = list(master.files)
        if smoke:
            seed = effective_seed(architecture.width, self.seed)
            inputs = smoke_input(batch, length, architecture.width, seed)
        elif text is None:
            inputs = seeded.tokens(self.seed or 0, batch, length, architecture.vocabulary)
        else:
            if not master.random:
                if self.seed is not None:
                    raise InputError(
                        f"{option('seed')} has nothing to draw with a checkpoint and a text"
                    )
                seed = None
            files.append(tokenizer := find_tokenizer(master, self.tokenizer, doubts.append))
            inputs = text_windows(text, tokenizer, architecture.vocabulary, length, self.max_tokens)
        for message in doubts:
            warn(message)
        settings: Settings = {
            **recipe_settings(recipe),
            "seed": seed,
            "seq_len": inputs.shape[1],
            "windows": inputs.shape[0],
            "text": text and hashlib.sha256(inputs.astype("<i4").tobytes()).hexdigest()[:16],
        }
        return Workload(
            recipe,
            inputs,
            self.batch,
            text is not None,
            settings,
            files,
            [*master.warnings, *doubts],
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
