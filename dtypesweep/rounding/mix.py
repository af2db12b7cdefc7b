"""Chooses one option for each matrix, for the least damage in any number of bytes: a knapsack."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from dtypesweep.arrays import Array

_STEPS = 1 << 16
# A search for a KL aims at this share of it, and measures about this many mixes at most.
_AIM, _TRIES = 0.99, 6


class Mixes:
    """The best mix at every size, in equal steps from the smallest up to `most_bytes`.

    `sizes` and `damages` have an array for each matrix, with an entry for each of its options.
    """

    def __init__(
        self, sizes: Sequence[Array], damages: Sequence[Array], most_bytes: int | None
    ) -> None:
        least, most = (sum(int(pick(options)) for options in sizes) for pick in (np.min, np.max))
        extras = [options - options.min() for options in sizes]
        spare = (most if most_bytes is None else min(most, most_bytes)) - least
        # Sizes are rounded up to whole steps, so that no mix is larger than it is taken to be.
        step = max(-(-spare // _STEPS), int(np.gcd.reduce(np.concatenate(extras))), 1)
        self._steps = [-(-extra // step) for extra in extras]
        fits_all = most_bytes is None or most_bytes >= most
        room = sum(int(options.max()) for options in self._steps) if fits_all else spare // step
        # The least damage within each number of steps, and the option that each matrix takes there.
        self.damage = np.zeros(room + 1)
        self._choices = []
        for steps, damage in zip(self._steps, damages, strict=True):
            totals = np.full((len(steps), room + 1), np.inf)
            for option, (taken, cost) in enumerate(zip(steps, damage, strict=True)):
                totals[option, taken:] = self.damage[: max(room + 1 - taken, 0)] + cost
            self._choices.append(totals.argmin(0).astype(np.uint8))
            self.damage = totals.min(0)

    def options(self, room: int) -> list[int]:
        """Gives each matrix's option in the best mix within `room` steps."""
        options = []
        for steps, choices in zip(self._steps[::-1], self._choices[::-1], strict=True):
            options.append(int(choices[room]))
            room -= steps[options[-1]]
        return options[::-1]

    @property
    def largest(self) -> int:
        return len(self.damage) - 1

    def smallest_within(self, damage: float) -> int:
        """Gives the least room that is predicted to do no more damage, or else the most."""
        return min(int(np.searchsorted(-self.damage, -damage)), self.largest)


def search_smallest(
    mixes: Mixes, most_kl: float, measure: Callable[[list[int]], float]
) -> list[int]:
    """Gives the smallest mix whose measured KL is within the limit, or else the best there is.

    Each measurement corrects the predictions by its own ratio, and narrows the bracket.
    """
    failed, passed, correction = -1, mixes.largest + 1, 1.0
    measured: dict[tuple[int, ...], float] = {}
    for attempt in itertools.count():
        # Until some mix has passed, each try aims lower, so that one soon does.
        aim = _AIM if passed <= mixes.largest else _AIM ** (4**attempt)
        room = min(max(mixes.smallest_within(aim * most_kl / correction), failed + 1), passed - 1)
        options = mixes.options(room)
        if tuple(options) not in measured:
            measured[tuple(options)] = measure(options)
        kl = measured[tuple(options)]
        failed, passed = (failed, room) if kl <= most_kl else (room, passed)
        if 0 < kl < np.inf and mixes.damage[room] > 0:
            correction = kl / mixes.damage[room]
        close = _AIM**3 * most_kl <= kl <= most_kl
        if close or passed - failed <= 1 or (attempt + 1 >= _TRIES and passed <= mixes.largest):
            break
    return mixes.options(min(passed, mixes.largest))
