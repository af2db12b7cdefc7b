"""What to compute, as small records that each command composes. Fields are named as options are."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from dtypesweep.arguments import check_integer, check_path, check_seed, option
from dtypesweep.errors import InputError, warn
from dtypesweep.formats.storage import check_fit, parse_scale
from dtypesweep.inputs.calibration import WINDOW, windows_wanted
from dtypesweep.inputs.text import STANDARD_INPUT
from dtypesweep.spec.architecture import Architecture
from dtypesweep.spec.smoke import LARGEST_WIDTH, SMOKE

PathLike = str | os.PathLike[str]
Overrides = Mapping[str, str] | Iterable[tuple[str, str]]

MOST_TOKENS = 1 << 24


@dataclass(frozen=True, kw_only=True)
class Source:
    model: PathLike = SMOKE
    revision: str | None = None
    tokenizer: PathLike | None = None
    # Whether a checkpoint's tokenizer must be found, even with no text to read.
    needs_tokenizer: bool = False
    seed: int | None = None
    d_model: int | None = None

    def __post_init__(self) -> None:
        check_integer("d_model", self.d_model, 1, LARGEST_WIDTH)
        check_seed(self.seed)
        check_path("model", "" if self.model is None else self.model)
        check_path("revision", self.revision)
        check_path("tokenizer", self.tokenizer)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    text: PathLike | None = None
    seq_len: int | None = None
    batch: int | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        check_path("text", self.text)
        check_integer("batch", self.batch, 1, MOST_TOKENS)
        check_integer("max_tokens", self.max_tokens, 2, MOST_TOKENS)
        if self.text is None and self.max_tokens is not None:
            raise InputError(f"{option('max_tokens')} applies only with {option('text')}")

    def shape(self, usual_length: int) -> tuple[int, int]:
        """Gives the batch and the length of a window."""
        check_integer("seq_len", self.seq_len, 1 if self.text is None else 2, MOST_TOKENS)
        batch, length = int(self.batch or 1), int(self.seq_len or usual_length)
        if self.text is None and batch * length > MOST_TOKENS:
            tokens = f"{option('batch')} × {option('seq_len')}"
            raise InputError(f"{tokens} is past the limit of {MOST_TOKENS} tokens")
        return batch, length


@dataclass(frozen=True, kw_only=True)
class Rounding:
    scale: str | None = None
    fit: str = "absmax"
    overrides: Overrides = ()
    # Whether anything is rounded stochastically, which draws from the seed.
    stochastic: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None:
            parse_scale(self.scale)
        check_fit(self.fit)


@dataclass(frozen=True, kw_only=True)
class Calibrating:
    # With no text, the model writes its own.
    text: PathLike | None = None
    # With no number, the model's size decides, and whether errors are carried forward.
    tokens: int | None = None
    carries_errors: bool = False

    def __post_init__(self) -> None:
        check_path("calibration", self.text)
        check_integer("calibration_tokens", self.tokens, WINDOW, MOST_TOKENS)

    def windows(self, architecture: Architecture) -> int:
        if self.tokens is None:
            return windows_wanted(architecture, self.carries_errors)
        if 4 * self.tokens < (usual := WINDOW * windows_wanted(architecture)):
            warn(f"{self.tokens} tokens are few to calibrate on, and {usual} do better")
        return int(self.tokens) // WINDOW

    @classmethod
    def to_quantize(cls, fit: str, text: PathLike | None, tokens: int | None) -> Self:
        """A mix needs calibration whatever the fit."""
        return cls(text=text, tokens=tokens, carries_errors=fit == "gptq")

    @classmethod
    def for_fit(cls, fit: str, text: PathLike | None) -> Self | None:
        calibrating = cls(text=text)
        if text is not None and fit != "gptq":
            raise InputError(f"{option('calibration')} applies only with {option('fit', 'gptq')}")
        return calibrating if fit == "gptq" else None


@dataclass(frozen=True, kw_only=True)
class WorkloadRequest:
    source: Source = field(default_factory=Source)
    scoring: Scoring = field(default_factory=Scoring)
    rounding: Rounding = field(default_factory=Rounding)
    calibrating: Calibrating | None = None

    def __post_init__(self) -> None:
        if self.source.tokenizer is not None and not (self.scoring.text or self.calibrating):
            raise InputError(f"{option('tokenizer')} applies only with {option('text')}")
        if self.scoring.text == self.calibration_text == STANDARD_INPUT:
            raise InputError("standard input can hold only one of the two texts")

    @property
    def calibration_text(self) -> PathLike | None:
        return self.calibrating.text if self.calibrating else None

    @classmethod
    def of(cls, options: Mapping[str, Any], calibrating: Calibrating | None = None) -> Self:
        """Takes each record's fields from a command's options."""

        def named(record: type) -> dict[str, Any]:
            return {k.name: options[k.name] for k in fields(record) if k.name in options}

        rounding = Rounding(**named(Rounding))
        source, scoring = Source(**named(Source)), Scoring(**named(Scoring))
        calibrating = calibrating or Calibrating.for_fit(rounding.fit, options.get("calibration"))
        return cls(source=source, scoring=scoring, rounding=rounding, calibrating=calibrating)
