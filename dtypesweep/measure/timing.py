"""Times recorded work: after a warm-up, from a cold cache, many times."""

import time
from dataclasses import dataclass

import numpy as np

from dtypesweep.backends.base import Backend, Recording

_WARM_UPS = 2
_LEAST_REPEATS = 5
_MOST_REPEATS = 30
_TRIES_PER_SAMPLE = 4
_PATIENCE_SECONDS = 1.0
_BANDWIDTH_READS = 4


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    spread: float  # from the 10th to the 90th percentile, over the median
    repeats: int


class Timer:
    """Lasts as long as the backend's scope in which it was made."""

    def __init__(self, backend: Backend, repeats: int | None = None) -> None:
        self._backend, self._repeats = backend, repeats
        self._flush = backend.reader(backend.flush_bytes)

    def measure(self, recording: Recording, runs_recorded: int = 1) -> Timing | None:
        """Gives None on a device that keeps no time, such as a simulator."""
        warm_ups = [recording.seconds() for _ in range(_WARM_UPS)]
        if not any(warm_ups):
            return None
        samples: list[float] = []
        wanted, deadline = self._repeats or _MOST_REPEATS, time.monotonic() + _PATIENCE_SECONDS
        for _ in range(_TRIES_PER_SAMPLE * wanted):
            self._flush()
            # HIP can report a short interval as slightly negative. That sample is taken again.
            if (seconds := recording.seconds()) > 0:
                samples.append(seconds / runs_recorded)
            slow = not self._repeats and time.monotonic() > deadline
            if len(samples) >= (_LEAST_REPEATS if slow else wanted):
                break
        if not samples:
            return None
        low, median, high = np.percentile(samples, [10, 50, 90]).tolist()
        return Timing(median, (high - low) / median, len(samples))

    def bandwidth(self) -> float | None:
        """Bytes a second, reading a buffer much larger than any cache."""
        size = 2 * self._backend.flush_bytes
        with self._backend.scope():
            read = self._backend.reader(size)
            recording = self._backend.record(lambda: [read() for _ in range(_BANDWIDTH_READS)])
            timing = self.measure(recording, _BANDWIDTH_READS)
        return size / timing.seconds if timing else None
