"""From each token's scores, [windows, tokens], to the figures of a row."""

import math
from typing import Any

import numpy as np

from dtypesweep.arrays import Array, position_signs
from dtypesweep.backends.operators import PROBES


def window_mean(values: Array) -> tuple[float | None, float | None]:
    """The mean over all but each window's last position, and its standard error over windows."""
    if values.shape[1] < 2:
        return None, None
    with np.errstate(invalid="ignore"):
        means = values[:, :-1].mean(axis=1)
        spread = float(means.std(ddof=1) / math.sqrt(len(means))) if len(means) > 1 else None
    return float(means.mean()), spread


def perplexity(scores: Array) -> tuple[float | None, float | None]:
    nll, spread = window_mean(scores["nll"])
    with np.errstate(over="ignore"):
        value = None if nll is None else float(np.exp(nll))
    return value, None if value is None or spread is None else value * spread


def divergence(scores: Array) -> tuple[float | None, float | None]:
    # Rounding can leave a KL of zero a hair below it.
    return window_mean(np.maximum(scores["kl"], 0))


def output_metrics(scores: Array) -> dict[str, Any]:
    # A probe is a sign for each column times a sign for each token.
    token_signs = position_signs(scores.size, PROBES, first_bit=PROBES)
    with np.errstate(invalid="ignore"):
        master_norm = np.sqrt(scores["master_squares"].sum())
        return {
            "checksum": float(scores["sum"].sum()),
            "output_norm": float(np.sqrt(scores["squares"].sum())),
            "probes": tuple((scores["probes"].reshape(-1, PROBES) * token_signs).sum(0).tolist()),
            "format_error": float(np.sqrt(scores["error_squares"].sum()) / (master_norm or 1)),
        }


def language_metrics(scores: Array, has_text: bool) -> dict[str, Any]:
    metrics: dict[str, Any] = {"top1": window_mean(scores["agrees"])[0]}
    metrics["kl"], metrics["kl_stderr"] = divergence(scores)
    if has_text:
        metrics["perplexity"], metrics["perplexity_stderr"] = perplexity(scores)
    return metrics
