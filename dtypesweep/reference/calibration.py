"""Calibration's operators in float64."""

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.reference.operators import softmax, wide


def column_sums(x: Array, other: Array | None) -> Array:
    gaps = wide(x) if other is None else wide(x) - other
    return np.array([(gaps**2).sum(0), np.abs(gaps).max(0)])


def cumulative_probabilities(logits: Array, barred: Array) -> Array:
    is_barred = (np.arange(logits.shape[1]) == barred[:, :, None]).any(1)
    return np.cumsum(softmax(np.where(is_barred, -np.inf, wide(logits))), axis=1)


def draw_tokens(logits: Array, barred: Array, uniform: Array) -> Array:
    is_finite = np.asarray(np.isfinite(logits).all(1))
    beyond = cumulative_probabilities(np.where(is_finite[:, None], logits, 0), barred) > uniform
    return np.where(is_finite, beyond.argmax(1), -1)


def factor_rows(square: Array, count: int, least_pivot: float) -> Array:
    """Gives the square with the last rows of R, where Rᵀ R = square, and their mirror image."""
    left, factored = wide(square).copy(), wide(square).copy()
    for j in reversed(range(len(square) - count, len(square))):
        left[j, j] = max(left[j, j], least_pivot)
        factored[j, : j + 1] = factored[: j + 1, j] = row = left[j, : j + 1] / np.sqrt(left[j, j])
        left[: j + 1, : j + 1] -= np.outer(row, row)
    return factored


def compensated_targets(
    coupling: Array, weights: Array, pulls: Array, errors_before: Array, errors_after: Array
) -> Array:
    """Gives what each column is to be rounded from, when those before it have their new errors."""
    earlier, later = np.triu(wide(coupling), 1).T, np.tril(wide(coupling), -1).T
    total = pulls + earlier @ errors_after + later @ errors_before
    return wide(weights + total / coupling.diagonal()[:, None])


def nearest_levels(levels: Array, scaled: Array) -> Array:
    """`levels` has all that there are, in order."""
    return wide(levels[np.searchsorted((levels[:-1] + levels[1:]) / 2, scaled)])


def _nearest_vectors(table: Array, has_even_signs: bool, scaled: Array, costs: Array) -> Array:
    """Takes [8, rows], and what an error costs in each place. Even signs cost the cheapest one."""
    signs = np.where(scaled < 0, -1, 1)
    if has_even_signs:
        cheapest = (np.abs(scaled) * costs[:, None]).argmin(0)
        signs[cheapest, np.arange(len(cheapest))] *= signs.prod(0)
    sizes, width = np.empty_like(scaled), table.shape[1]
    for part in (slice(first, first + width) for first in range(0, len(scaled), width)):
        gaps = table[:, :, None] - (scaled * signs)[part]
        sizes[part] = table[(costs[part] @ gaps**2).argmin(0)].T
    return wide(signs * sizes)


def vector_regrets(
    table: Array,
    has_even_signs: bool,
    is_first_pass: bool,
    coupling: Array,
    weights: Array,
    scales: Array,
    pulls: Array,
    errors_before: Array,
    errors_after: Array,
) -> Array:
    """Says by how much each eight columns of each row did worse than `round_vectors` promises."""
    regrets, coupling = [], wide(coupling)
    for own in (slice(first, first + 8) for first in range(0, len(weights), 8)):
        before, after, corner = wide(errors_before[own]), errors_after[own], coupling[own, own]
        others = np.vstack([errors_after[: own.start], 0 * before, errors_before[own.stop :]])
        outside = pulls[own] + coupling[:, own].T @ others
        moved = -np.linalg.solve(np.triu(corner).T, outside + np.tril(corner, -1).T @ before)
        targets, costs = weights[own] - moved, corner.diagonal() ** (1 + is_first_pass)
        nearest = _nearest_vectors(table, has_even_signs, targets / scales[own], costs)
        best = weights[own] - nearest * scales[own]
        farther = costs @ ((after - moved) ** 2 - (best - moved) ** 2)
        old, new, found = ((e * (corner.T @ e + 2 * outside)).sum(0) for e in (before, after, best))
        if not is_first_pass:
            farther = np.where((after == before).all(0), old - found, np.fmax(farther, new - old))
        regrets.append(np.maximum(farther, 0))
    return np.array(regrets)


def bit_stream(codes: Array, bits: int) -> Array:
    each_bit = codes.reshape(-1, 1) >> np.arange(bits) & 1
    return np.packbits(each_bit, bitorder="little")
