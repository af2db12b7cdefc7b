"""The text from which calibrated rounding learns what each matrix's inputs look like."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.checkpoints.tokenizer import Tokenizer
from dtypesweep.errors import InputError, warn
from dtypesweep.spec.architecture import Architecture

WINDOW = 128
_LEAST_TOKENS = 1 << 14
_TOKENS_PER_INPUT = 8
# Carrying errors forward gains from more tokens, which a small model can afford.
_MOST_CARRYING_TOKENS = 1 << 16
_AFFORDABLE_TOKENS_TIMES_WEIGHTS = 2e11
# Hessians that need only be rough take one in this many of a sweep's windows.
_ROUGH_STRIDE = 4
# A stretch of this many tokens that two texts share is no accident.
_SHARED_TOKENS = 32


def token_hash(tokens: Array) -> str:
    return hashlib.sha256(tokens.astype("<i4").tobytes()).hexdigest()[:16]


def windows_wanted(architecture: Architecture, carries_errors: bool = False) -> int:
    shapes = [spec.shape for spec in architecture.tensors.values() if spec.swept]
    tokens = max(_LEAST_TOKENS, _TOKENS_PER_INPUT * max(columns for _, columns in shapes))
    if carries_errors:
        affordable = int(_AFFORDABLE_TOKENS_TIMES_WEIGHTS / sum(map(math.prod, shapes)))
        tokens = max(tokens, min(affordable, _MOST_CARRYING_TOKENS))
    return tokens // WINDOW


def rough_windows(windows: Array, architecture: Architecture) -> Array:
    return windows[:: max(1, _ROUGH_STRIDE * len(windows) // windows_wanted(architecture))]


@dataclass(frozen=True)
class Calibration:
    """Windows of token ids, or with none, the seed from which the model writes its own."""

    tokens: Array | None
    seed: int
    # The path of the text.
    source: str | None = None
    # What knows how a text starts and ends, if the model has one.
    tokenizer: Tokenizer | None = None
    # How many windows the model is to write.
    windows: int = 0

    @property
    def prefix(self) -> tuple[int, ...]:
        return self.tokenizer.prefix if self.tokenizer else ()

    @property
    def token_count(self) -> int:
        return self.windows * WINDOW if self.tokens is None else self.tokens.size

    @property
    def identity(self) -> str:
        return f"seed:{self.seed}" if self.tokens is None else f"text:{token_hash(self.tokens)}"


def _shares_text(window: Array, scored: bytes) -> bool:
    whole, size = window.tobytes(), _SHARED_TOKENS * window.itemsize
    starts = range(0, max(len(whole) - size, 0) + 1, size)
    return scored[:size] in whole or any(whole[start : start + size] in scored for start in starts)


def choose_windows(windows: Array, scored: Array | None, wanted: int, name: str) -> Array:
    """Picks evenly from a text, less what is also scored, which would flatter the result."""
    picked: Array = windows[np.linspace(0, len(windows) - 1, min(wanted, len(windows))).astype(int)]
    if scored is not None:
        stream = scored.tobytes()
        shared = np.array([_shares_text(window, stream) for window in picked])
        if shared.all():
            raise InputError(f"{name} is the text that is scored: calibrate on another")
        if shared.any():
            warn(f"{name}: {shared.sum()} window(s) are also in the scored text, and are left out")
        picked = picked[~shared]
    if 4 * picked.size < wanted * WINDOW:
        warn(f"{name} gives {picked.size} tokens to calibrate on, and {wanted * WINDOW} do better")
    return picked
