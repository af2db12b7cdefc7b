"""Turns each token's scores, [windows, tokens], into the figures of a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dtypesweep.arrays import Array, position_signs
from dtypesweep.backends.operators import PROBES
from dtypesweep.spec.master import Master

Interval = tuple[float, float]

# Student's t at 97.5%, for 1 to 4 degrees of freedom.
_FIRST_T = 12.706, 4.303, 3.182, 2.776
# A uniform guess has the vocabulary's size as its perplexity. This close to that is only luck.
_SHARE_OF_CHANCE = 0.9


def _student_t(freedom: int) -> float:
    """From 5 degrees of freedom on, Fisher's expansion is within 0.2%."""
    if freedom <= len(_FIRST_T):
        return _FIRST_T[freedom - 1]
    return 1.96 + 2.3723 / freedom + 2.8225 / freedom**2 + 2.5558 / freedom**3


def window_mean(values: Array) -> tuple[float | None, float | None]:
    """Gives the mean over all but each window's last position, and its standard error."""
    if values.shape[1] < 2:
        return None, None
    with np.errstate(invalid="ignore"):
        means = values[:, :-1].mean(axis=1)
        spread = float(means.std(ddof=1) / math.sqrt(len(means))) if len(means) > 1 else None
    return float(means.mean()), spread


def interval(values: Array) -> Interval | None:
    """Gives a 95% interval for the mean on more text of this kind, which takes two windows."""
    mean, stderr = window_mean(values)
    if mean is None or stderr is None or not math.isfinite(stderr):
        return None
    # A few windows can agree by luck, but no better than independent tokens would allow.
    scored = values[:, :-1]
    floor = _student_t(scored.size - 1) * float(scored.std(ddof=1)) / math.sqrt(scored.size)
    margin = max(_student_t(len(values) - 1) * stderr, floor)
    return mean - margin, mean + margin


def _exponential(ends: Interval, factor: float = 1, shift: float = 0) -> Interval:
    with np.errstate(over="ignore"):
        low, high = (np.exp(ends) * factor + shift).tolist()
    return low, high


def perplexity(scores: Array) -> tuple[float | None, float | None]:
    nll, spread = window_mean(scores["nll"])
    with np.errstate(over="ignore"):
        value = None if nll is None else float(np.exp(nll))
    return value, None if value is None or spread is None else value * spread


@dataclass(frozen=True)
class OutputMetrics:
    checksum: float
    output_norm: float
    probes: tuple[float, ...]
    format_error: float


def output_metrics(scores: Array) -> OutputMetrics:
    # A probe is a sign for each column times a sign for each token.
    token_signs = position_signs(scores.size, PROBES, first_bit=PROBES)
    with np.errstate(invalid="ignore"):
        master_norm = np.sqrt(scores["master_squares"].sum())
        return OutputMetrics(
            float(scores["sum"].sum()),
            float(np.sqrt(scores["squares"].sum())),
            tuple((scores["probes"].reshape(-1, PROBES) * token_signs).sum(0).tolist()),
            float(np.sqrt(scores["error_squares"].sum()) / (master_norm or 1)),
        )


@dataclass
class LanguageMetrics:
    top1: float | None = None
    kl: float | None = None
    kl_stderr: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None
    kl_interval: Interval | None = None
    perplexity: float | None = None
    perplexity_stderr: float | None = None
    perplexity_interval: Interval | None = None
    ppl_increase_interval: Interval | None = None


def language_metrics(scores: Array, master_scores: Array | None) -> LanguageMetrics:
    """Only a text has master scores, and so a perplexity."""
    # Rounding can leave a KL of zero a hair below it.
    kl = np.maximum(scores["kl"], 0)
    metrics = LanguageMetrics(window_mean(scores["agrees"])[0], *window_mean(kl))
    if (scored := kl[:, :-1]).size:
        with np.errstate(invalid="ignore"):
            metrics.kl_p99, metrics.kl_max = np.percentile(scored, [99, 100]).tolist()
    if ends := interval(kl):
        metrics.kl_interval = max(ends[0], 0.0), ends[1]
    if master_scores is not None:
        metrics.perplexity, metrics.perplexity_stderr = perplexity(scores)
        if ends := interval(scores["nll"]):
            metrics.perplexity_interval = _exponential(ends)
        # Paired with the master, so that the text's own variation cancels.
        if ends := interval(scores["nll"] - master_scores["nll"]):
            metrics.ppl_increase_interval = _exponential(ends, 100, -100)
    return metrics


@dataclass(frozen=True)
class Stretch:
    """Positions `first` to `last` of every window, counted from 0."""

    first: int
    last: int
    kl: float
    format_error: float


def by_position(scores: Array) -> list[Stretch]:
    """Stretches double in length, since a state forgets at about an even rate."""
    stretches, first, scored = [], 0, scores.shape[1] - 1
    while first < scored:
        stop = min(max(4, 2 * first), scored)
        stretch = scores[:, first:stop]
        error = np.sqrt(stretch["error_squares"].sum() / (stretch["master_squares"].sum() or 1))
        kl = stretch["kl"].clip(0).mean()
        stretches.append(Stretch(first, stop - 1, float(kl), float(error)))
        first = stop
    return stretches


def is_chance(master: Master, perplexity: float) -> bool:
    """Rounding a model that predicts nothing says nothing about the formats."""
    return master.random or not perplexity < _SHARE_OF_CHANCE * master.architecture.vocabulary


def master_perplexity(
    master: Master, scores: Array | None, warn: Callable[[str], None]
) -> float | None:
    """Only a text has master scores."""
    value = None if scores is None else perplexity(scores)[0]
    if value is not None and is_chance(master, value):
        cause = (
            "its weights are random" if master.random else "check the tokenizer, text and config"
        )
        warn(
            f"the master is no better than chance (perplexity {value:.6g} with a vocabulary of "
            f"{master.architecture.vocabulary}), so no choice should rest on this run: {cause}"
        )
    return value
