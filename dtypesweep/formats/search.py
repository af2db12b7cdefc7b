"""Searches for the scale and offset that give each small group the least weighted squared error.

Groups are columns here, [width, groups], so that NumPy's loops are long.
"""

from collections.abc import Iterable

import numpy as np

from dtypesweep.arrays import Array
from dtypesweep.formats.elements import Element

# Where a group's extreme weight is put, in levels beyond the extreme level. Past it, it is clipped.
_OVERSHOOTS = -2.0, -1.4, -1.0, -0.7, -0.45, -0.2, 0.0, 0.2, 0.45, 0.7, 1.0, 1.4
_UNEVEN_OVERSHOOTS = -21.0, -14.0, -7.0, 0.0, 7.0, 14.0
_AFFINE_OVERSHOOTS = -0.6, -0.3, 0.0, 0.3, 0.6, 1.0
REFINEMENTS = 2
_TINY = np.float32(1e-30)


def _total(values: Array) -> Array:
    """Adds in halves, since NumPy's own order, and so a digest, could vary with the machine."""
    while len(values) > 1:
        values = values[: len(values) // 2] + values[len(values) // 2 :]
    first: Array = values[0]
    return first


def reciprocal(scales: Array) -> Array:
    """Gives 0 for a scale too small to matter."""
    usable = np.abs(scales) > _TINY
    inverse: Array = usable / np.where(usable, scales, np.float32(1))
    return inverse


def scale_ends(element: Element) -> list[float]:
    """Gives the levels at which a search with no offset tries a group's extreme weight."""
    low, high = element.extreme_levels
    if high - low >= 2**element.bits:
        return [end + np.sign(end) * over for end in (low, high) for over in _UNEVEN_OVERSHOOTS]
    return [low - over for over in _OVERSHOOTS if low - over < -1.5]


def affine_starts(element: Element) -> list[tuple[float, float]]:
    """Gives the steps to cut a group's span into, and how many go below the lowest level."""
    top = element.extreme_levels[1]
    # The overshoot goes at the top, or at the bottom.
    shares = {over: (0, 1) if over else (0,) for over in _AFFINE_OVERSHOOTS}
    return [(top + over, over * share) for over in shares for share in shares[over]]


class GroupSearch:
    """Keeps, for each group, the best scale and offset that it has been shown."""

    def __init__(self, element: Element, rows: Array, width: int, importance: Array | None) -> None:
        self._element = element
        self.weights = rows.reshape(-1, width).T.copy()
        self._importance = None
        if importance is not None:
            self._importance = np.tile(importance.reshape(-1, width).T, len(rows)).astype("f4")
        self._weighted = self._weigh(self.weights)

    def _weigh(self, values: Array) -> Array:
        return values if self._importance is None else values * self._importance

    def _scaled(self, scale: Array, offset: Array | None) -> Array:
        shifted = self.weights if offset is None else self.weights - offset
        scaled: Array = shifted * reciprocal(scale)
        return scaled

    def codes(self, scale: Array, offset: Array | None = None) -> Array:
        """Gives the codes under these scales, in the order of the rows."""
        return self._element.nearest(self._scaled(scale, offset)).T.reshape(-1)

    def best_of(self, candidates: Iterable[tuple[Array, Array | None]]) -> Array:
        """Gives, for each group, the index of the scale and offset that round it best."""
        errors = []
        for scale, offset in candidates:
            gap = self._element.nearest_levels(self._scaled(scale, offset))
            gap *= scale
            gap -= self.weights if offset is None else self.weights - offset
            errors.append(_total(self._weigh(gap) * gap))
        best: Array = np.argmin(errors, axis=0)
        return best

    def extreme(self) -> Array:
        """Gives each group's first weight of the largest magnitude, with its sign."""
        place = np.abs(self.weights).argmax(0)
        extreme: Array = np.take_along_axis(self.weights, place[None], 0)[0] + np.float32(0)
        return extreme

    def _regress_scale(self, guess: Array) -> tuple[Array, Array]:
        """Gives the best scale for the levels that a guess leads to, and the error it saves."""
        levels = self._element.nearest_levels(self._scaled(guess, None))
        product = _total(levels * self._weighted)
        scale = product * reciprocal(_total(self._weigh(levels) * levels))
        return scale, scale * product

    def scale(self) -> Array:
        """Searches with no offset. A scale's sign puts the extreme weight at either end."""
        extreme, ends = self.extreme(), scale_ends(self._element)
        found = [self._regress_scale(extreme / np.float32(end)) for end in ends]
        scales, savings = np.array(found).swapaxes(0, 1)
        best = np.take_along_axis(scales, savings.argmax(0)[None], 0)[0]
        return self._regress_scale(best)[0]

    def scale_and_offset(self, most_offset: float) -> tuple[Array, Array]:
        mass = _total(self._weigh(np.ones_like(self.weights)))
        mean = _total(self._weighted) / mass

        def regress(scale: Array, offset: Array) -> tuple[Array, Array, Array]:
            """Gives the best line through the levels that a guess leads to, and its error."""
            levels = self._element.nearest_levels(self._scaled(scale, offset))
            weighted = self._weigh(levels)
            level_sum, squares = _total(weighted), _total(weighted * levels)
            product = _total(levels * self._weighted)
            variance = squares - level_sum * level_sum / mass
            slope = (product - level_sum * mean) * reciprocal(variance)
            # Levels that are all alike show no slope.
            slope = np.where(variance > np.float32(1e-4) * squares, slope, scale)
            offset = mean - slope * level_sum / mass
            capped = offset > most_offset
            slope = np.where(capped, product * reciprocal(squares), slope)
            offset = np.where(capped, np.float32(0), offset)
            gap = levels * slope
            gap += offset
            gap -= self.weights
            return slope, offset, _total(self._weigh(gap) * gap)

        low = np.minimum(self.weights.min(0), np.float32(most_offset))
        span, found = self.weights.max(0) - low, []
        for steps, below in affine_starts(self._element):
            scale = span / np.float32(steps)
            found.append(regress(scale, low + scale * np.float32(below)))
        scales, offsets, errors = np.array(found).swapaxes(0, 1)
        best = errors.argmin(0)[None]
        scale, offset = (np.take_along_axis(tried, best, 0)[0] for tried in (scales, offsets))
        for _ in range(REFINEMENTS):
            scale, offset, _error = regress(scale, offset)
        return scale, offset
